//! A macro for the enums that have a numeric code on the wire and a name in text, as many of Kafka's do.

/// Declares an enum with conversions to and from its code and its name, and with a wire encoding. The literal after the
/// enum's name describes it in decoding errors. The first variant is the default, which exists only because decoding
/// starts from a default value.
macro_rules! coded {
    ($(#[$meta:meta])* $name:ident, $what:literal { $($variant:ident = $code:literal $text:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name {
            $($variant = $code,)*
        }

        impl $name {
            pub const ALL: &'static [Self] = &[$(Self::$variant,)*];

            pub const fn code(self) -> i8 {
                self as i8
            }

            pub fn from_code(code: i8) -> Option<Self> {
                Self::ALL.iter().copied().find(|known| known.code() == code)
            }

            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }

            pub fn from_name(name: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|known| known.name() == name)
            }
        }

        impl Default for $name {
            fn default() -> Self {
                Self::ALL[0]
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.name())
            }
        }

        impl $crate::protocol::wire::Wire for $name {
            fn read(&mut self, from: &mut $crate::protocol::wire::Reader<'_>) -> Result<(), $crate::protocol::wire::DecodeError> {
                *self = Self::from_code(from.value()?).ok_or($crate::protocol::wire::DecodeError::Unknown($what))?;
                Ok(())
            }

            fn write(&self, to: &mut $crate::protocol::wire::Writer<'_>) {
                $crate::protocol::wire::Wire::write(&self.code(), to);
            }
        }
    };
}
pub(crate) use coded;
