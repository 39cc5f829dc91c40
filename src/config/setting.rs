//! Describes one broker setting, and parses and prints its values.

use std::ops::RangeInclusive;

use super::Settings;
use crate::util::text::items;
use crate::util::words::nearest_name;

/// The type of a setting's value. The discriminants are the type codes of DescribeConfigs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Boolean = 1,
    String = 2,
    Int = 3,
    Long = 5,
    /// A ratio from 0 to 1, held in millionths.
    Double = 6,
    List = 7,
}

/// The declaration of one broker setting. Whatever its [`Kind`], its default, its range and its values are held as
/// `i64`, unless it takes any text.
#[derive(Debug)]
pub struct Setting {
    pub name: &'static str,
    /// The command-line flag, if the setting has one of its own. Every setting can also be given with `--set`.
    pub flag: Option<&'static str>,
    pub kind: Kind,
    pub default: i64,
    pub range: RangeInclusive<i64>,
    /// The allowed words of a `String` or a `List`. A `String` is held as its word's index, and a `List` as one bit for
    /// each word.
    pub words: &'static [&'static str],
    pub help: &'static str,
    /// Reads this setting's field of [`Settings`].
    pub(super) get: fn(&Settings) -> i64,
    /// Writes this setting's field of [`Settings`].
    pub(super) put: fn(&mut Settings, i64),
    /// For a setting that takes any text, this replaces `default`, `range`, `get` and `put`.
    pub(super) text: Option<TextField>,
}

/// The default of a setting that takes any text, and its field of [`Settings`].
#[derive(Debug)]
pub(super) struct TextField {
    pub default: &'static str,
    pub get: fn(&Settings) -> &str,
    pub put: fn(&mut Settings, String),
}

const MAX_TEXT_BYTES: usize = 255;

/// The reason why a setting cannot be set.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SettingError {
    #[error("{name} is not a setting that Raudal supports{}", .nearest.map(|name| format!("; did you mean {name}?")).unwrap_or_default())]
    Unknown {
        name: String,
        nearest: Option<&'static str>,
    },
    #[error("{name} must be {expected}, not '{value}'")]
    Value {
        name: String,
        value: String,
        expected: String,
    },
    #[error("{0} can be set only when the node starts")]
    NotAlterable(&'static str),
}

impl SettingError {
    /// Returns the error for an unknown name. It suggests the closest of the `known` names, if any is close.
    pub(super) fn unknown(name: &str, known: impl Iterator<Item = &'static str>) -> Self {
        Self::Unknown {
            name: name.to_owned(),
            nearest: nearest_name(name, known),
        }
    }
}

impl Setting {
    pub(super) const fn of_text(name: &'static str, help: &'static str, field: TextField) -> Self {
        Self {
            name,
            flag: None,
            kind: Kind::String,
            default: 0,
            range: 0..=0,
            words: &[],
            help,
            get: |_| 0,
            put: |_, _| {},
            text: Some(field),
        }
    }

    /// Looks a broker setting up by its Kafka name.
    pub fn named(name: &str) -> Result<&'static Self, SettingError> {
        let known = Settings::ALL.iter();
        let unknown = || SettingError::unknown(name, known.clone().map(|setting| setting.name));
        known
            .clone()
            .find(|setting| setting.name == name)
            .ok_or_else(unknown)
    }

    /// Parses and checks a value. `name` is what an error calls the setting, which for a topic setting differs from
    /// `self.name`.
    pub(super) fn parse(&self, name: &str, text: &str) -> Result<i64, SettingError> {
        let value = match self.kind {
            Kind::String => self.word_index(text).map(|index| index as i64),
            Kind::List => items(text).try_fold(0, |bits, item| Some(bits | (1 << self.word_index(item)?))),
            Kind::Double => {
                let ratio = text
                    .trim()
                    .parse::<f64>()
                    .ok()
                    .filter(|ratio| (0.0..=1.0).contains(ratio));
                ratio.map(|ratio| (ratio * 1e6).round() as i64)
            }
            Kind::Boolean => text
                .trim()
                .to_ascii_lowercase()
                .parse::<bool>()
                .ok()
                .map(i64::from),
            Kind::Int | Kind::Long => text
                .trim()
                .parse()
                .ok()
                .filter(|value| self.range.contains(value)),
        };
        value.ok_or_else(|| self.wrong_value(name, text))
    }

    fn wrong_value(&self, name: &str, text: &str) -> SettingError {
        SettingError::Value {
            name: name.into(),
            value: text.into(),
            expected: self.expected(),
        }
    }

    /// Parses and checks a value, and writes it to this setting's field of `settings`.
    pub(super) fn store(&self, settings: &mut Settings, text: &str) -> Result<(), SettingError> {
        match &self.text {
            None => (self.put)(settings, self.parse(self.name, text)?),
            Some(field) if text.len() <= MAX_TEXT_BYTES => (field.put)(settings, text.trim().to_owned()),
            Some(_) => return Err(self.wrong_value(self.name, text)),
        }
        Ok(())
    }

    fn word_index(&self, text: &str) -> Option<usize> {
        self.words.iter().position(|word| *word == text.trim())
    }

    /// Describes the valid values, for an error message.
    pub fn expected(&self) -> String {
        match (self.kind, self.range.start(), *self.range.end()) {
            _ if self.text.is_some() => format!("a text of up to {MAX_TEXT_BYTES} bytes"),
            (Kind::Boolean, ..) => "true or false".to_owned(),
            (Kind::String, ..) => format!("one of {}", self.words.join(", ")),
            (Kind::List, ..) => format!("a list of {}", self.words.join(" and ")),
            (Kind::Double, ..) => "a number from 0 to 1".to_owned(),
            (_, min, i64::MAX) => format!("a whole number from {min} up"),
            (_, min, max) => format!("a whole number from {min} to {max}"),
        }
    }

    /// Returns a value in the text form that `parse` accepts.
    pub fn format_value(&self, value: i64) -> String {
        match self.kind {
            Kind::Boolean => (value != 0).to_string(),
            Kind::String => self.words[value as usize].to_owned(),
            Kind::List => {
                let chosen = self
                    .words
                    .iter()
                    .enumerate()
                    .filter(|(bit, _)| (value >> bit) & 1 == 1);
                chosen.map(|(_, word)| *word).collect::<Vec<_>>().join(",")
            }
            Kind::Double => (value as f64 / 1e6).to_string(),
            Kind::Int | Kind::Long => value.to_string(),
        }
    }

    /// Returns this setting's current value in `settings`.
    pub fn value_in(&self, settings: &Settings) -> i64 {
        (self.get)(settings)
    }

    /// Returns this setting's current value in `settings`, as it is written.
    pub fn text_in(&self, settings: &Settings) -> String {
        match &self.text {
            Some(field) => (field.get)(settings).to_owned(),
            None => self.format_value(self.value_in(settings)),
        }
    }

    /// Returns the default, as it is written.
    pub fn default_text(&self) -> String {
        match &self.text {
            Some(field) => field.default.to_owned(),
            None => self.format_value(self.default),
        }
    }
}
