//! The macros that turn a message's declaration into its type, its decoder and its encoder.

/// Declares structures with a wire form.
///
/// A field is `name: Type [versions] = default`. Without versions it is in all of them, and outside
/// them it decodes as its default. Tagged fields follow in a block of their own, in order of tag.
macro_rules! structs {
    ($(
        $(#[$meta:meta])*
        $name:ident {
            $($(#[$doc:meta])* $field:ident: $type:ty $([$versions:expr])? $(= $default:expr)?),* $(,)?
        } $(+ {
            $($(#[$tagged_doc:meta])* $tag:literal => $tagged:ident: $tagged_type:ty [$tagged_versions:expr] $(= $tagged_default:expr)?),* $(,)?
        })?
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name {
            $($(#[$doc])* pub $field: $type,)*
            $($($(#[$tagged_doc])* pub $tagged: $tagged_type,)*)?
        }

        impl Default for $name {
            #[inline]
            fn default() -> Self {
                Self {
                    $($field: $crate::protocol::wire::structs!(@default $type $(, $default)?),)*
                    $($($tagged: $crate::protocol::wire::structs!(@default $tagged_type $(, $tagged_default)?),)*)?
                }
            }
        }

        impl $crate::protocol::wire::Wire for $name {
            fn read(&mut self, from: &mut $crate::protocol::wire::Reader<'_>) -> Result<(), $crate::protocol::wire::DecodeError> {
                $(if $crate::protocol::wire::structs!(@within from.version $(, $versions)?) {
                    self.$field.read(from)?;
                } else {
                    self.$field = $crate::protocol::wire::structs!(@default $type $(, $default)?);
                })*
                $($(self.$tagged = $crate::protocol::wire::structs!(@default $tagged_type $(, $tagged_default)?);)*)?
                from.tagged_fields(|_tag, _field| {
                    $($(if _tag == $tag && ($tagged_versions).contains(&_field.version) {
                        self.$tagged.read(_field)?;
                    })*)?
                    Ok(())
                })
            }

            fn write(&self, to: &mut $crate::protocol::wire::Writer<'_>) {
                $(if $crate::protocol::wire::structs!(@within to.version $(, $versions)?) {
                    self.$field.write(to);
                })*
                if to.flexible {
                    $($(let $tagged = ($tagged_versions).contains(&to.version)
                        && self.$tagged != $crate::protocol::wire::structs!(@default $tagged_type $(, $tagged_default)?);)*)?
                    to.varint(0 $($(+ u32::from($tagged))*)?);
                    $($(if $tagged {
                        to.tagged_field($tag, &self.$tagged);
                    })*)?
                }
            }
        }

        // The `for<'a>` makes this apply only where every field can be sampled, instead of failing.
        #[cfg(any(test, fuzzing))]
        impl $crate::protocol::wire::sample::Sample for $name
        where
            $(for<'a> $type: $crate::protocol::wire::sample::Sample,)*
            $($(for<'a> $tagged_type: $crate::protocol::wire::sample::Sample,)*)?
        {
            fn sample(_source: &mut $crate::protocol::wire::sample::Source) -> Self {
                let mut _value = Self::default();
                $(if $crate::protocol::wire::structs!(@within _source.version $(, $versions)?) {
                    _value.$field = _source.draw();
                })*
                $($(if ($tagged_versions).contains(&_source.version) && _source.random.bool() {
                    _value.$tagged = _source.draw();
                })*)?
                _value
            }

            // Inline, so that the fuzzer, which never calls it, does not compile it.
            #[inline]
            fn fields(&self, _frame: &[u8]) -> serde_json::Value {
                serde_json::json!({
                    $(stringify!($field): self.$field.fields(_frame),)*
                    $($(stringify!($tagged): self.$tagged.fields(_frame),)*)?
                })
            }
        }
    )*};
    (@default $type:ty) => { <$type>::default() };
    (@default $type:ty, $default:expr) => { $default };
    (@within $version:expr) => { true };
    (@within $version:expr, $versions:expr) => { ($versions).contains(&$version) };
}
pub(crate) use structs;

/// Declares an enum with one variant for each of some structures. On the wire, its number comes first.
macro_rules! one_of {
    ($(#[$meta:meta])* $name:ident, $what:literal { 0 => $first:ident, $($number:literal => $kind:ident,)* }) => {
        $crate::protocol::wire::one_of!(@all $(#[$meta])* $name, $what { 0 => $first, $($number => $kind,)* });

        impl Default for $name {
            fn default() -> Self {
                Self::$first($first::default())
            }
        }
    };
    (@all $(#[$meta:meta])* $name:ident, $what:literal { $($number:literal => $kind:ident,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        pub enum $name {
            $($kind($kind),)*
        }

        $(impl From<$kind> for $name {
            fn from(value: $kind) -> Self {
                Self::$kind(value)
            }
        })*

        impl $crate::protocol::wire::Wire for $name {
            fn read(&mut self, from: &mut $crate::protocol::wire::Reader<'_>) -> Result<(), $crate::protocol::wire::DecodeError> {
                *self = match from.value::<u8>()? {
                    $($number => Self::$kind(from.value()?),)*
                    _ => return Err($crate::protocol::wire::DecodeError::Unknown($what)),
                };
                Ok(())
            }

            fn write(&self, to: &mut $crate::protocol::wire::Writer<'_>) {
                match self {
                    $(Self::$kind(value) => {
                        to.bytes(&[$number]);
                        value.write(to);
                    })*
                }
            }
        }
    };
}
pub(crate) use one_of;

/// Pairs a request with its key, its response, its versions and the first of them that is flexible.
macro_rules! api {
    ($name:ident = $key:literal, $request:ty => $response:ty, versions $versions:expr, flexible $flexible:literal) => {
        impl $crate::protocol::wire::Request for $request {
            const NAME: &'static str = stringify!($name);
            const KEY: i16 = $key;
            const VERSIONS: std::ops::RangeInclusive<i16> = $versions;
            const FIRST_FLEXIBLE: i16 = $flexible;
            type Response = $response;
        }
    };
}
pub(crate) use api;
