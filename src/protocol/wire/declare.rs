//! The macros that generate a message's type, decoder and encoder from its declaration.
//!
//! To add a Kafka API, declare its request and response with `structs!` in a file under `messages`, and pair
//! them with `api!`. Then list it in `for_each_api!` in `sample.rs`, so that the codec's tests cover it.

/// Declares structs that can be encoded and decoded. Each gets public fields, and implements `Wire`, `Default`,
/// `Clone`, `Debug` and `PartialEq`.
///
/// ```text
/// structs! {
///     ExampleRequest {
///         group_id: String,                  // in every version
///         rack: Option<String> [3..],        // nullable, and only from version 3 on
///         timeout_ms: i32 [1..=4] = -1,      // in versions 1 to 4, and -1 in the others
///     } + {
///         0 => reason: String [5..],         // the tagged field with tag 0, from version 5 on
///     }
/// }
/// ```
///
/// - Fields are encoded in the order of their declaration, so reordering them changes the format.
/// - A field's type is anything that implements `Wire`, such as another struct or a `Vec` of them.
/// - In a version outside its range, a field is not written, and decodes as its default. That is the value after
///   `=`, or else the type's own default.
/// - The optional block after `+` lists the tagged fields, in rising order of tag. Each needs a version range. They
///   exist only in flexible versions, and are written only if they differ from their default. A reader skips tags
///   that it does not know, so a tagged field can be added without breaking older readers.
/// - Structs and fields may have doc comments and other attributes.
///
/// The rules that start with `@` are the macro's own helpers.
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

        // Tests draw random values of the struct. A plain bound on a field's type that does not implement `Sample`
        // would fail to compile. With `for<'a>`, the impl just does not apply to such a struct.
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

            // An inline function is compiled only where it is called. The fuzzer never calls `fields`, so `#[inline]`
            // shortens its build.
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

/// Declares an enum that holds one of several structs, for Raudal's own messages and records. It is encoded as one
/// byte with the variant's number, followed by the struct.
///
/// ```text
/// one_of!(Shape, "kind of shape" {
///     0 => Circle,
///     1 => Square,
/// });
/// ```
///
/// This declares `Shape::Circle(Circle)` and `Shape::Square(Square)`, and a `From` for each struct. The structs
/// must implement `Wire`, usually through `structs!`. The first variant must have the number 0, and is the default.
/// Any other number than those listed fails to decode, here with the error "unknown kind of shape".
///
/// The numbers are part of the format. Give a new variant the next free number, and never change or reuse one.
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

/// Implements `Request` for a request struct, which ties it to its API key, its response and its versions.
///
/// ```text
/// api!(Produce = 0, ProduceRequest => ProduceResponse, versions 0..=13, flexible 9);
/// ```
///
/// `flexible` is the first flexible version. For an API that has none, give a number above its last version. Add
/// `unthrottled` at the end if the response has no `throttle_time_ms`.
macro_rules! api {
    ($name:ident = $key:literal, $request:ty => $response:ty, versions $versions:expr, flexible $flexible:literal $(, $unthrottled:ident)?) => {
        impl $crate::protocol::wire::Request for $request {
            const NAME: &'static str = stringify!($name);
            const KEY: i16 = $key;
            const VERSIONS: std::ops::RangeInclusive<i16> = $versions;
            const FIRST_FLEXIBLE: i16 = $flexible;
            type Response = $response;

            fn throttle_time_ms(_response: &mut $response) -> Option<&mut i32> {
                api!(@throttle_time _response $($unthrottled)?)
            }
        }
    };
    (@throttle_time $response:ident) => { Some(&mut $response.throttle_time_ms) };
    (@throttle_time $response:ident unthrottled) => { None };
}
pub(crate) use api;
