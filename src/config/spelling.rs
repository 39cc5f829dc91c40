//! Accepts the extra ways in which an operator may write a broker setting: with a unit such as `7d`, or under Kafka's
//! alternative names in hours and minutes. These work in flags and files, but not through the Kafka protocol.

use super::{Setting, SettingError, Settings, units};
use crate::util::text::parse_key_value;
use crate::util::words::{format_duration, format_size};

/// Another name for a setting, whose value is in a coarser unit than milliseconds.
struct Alias {
    name: &'static str,
    setting: &'static str,
    unit_ms: i64,
}

/// Among the aliases of one setting, the finer unit must come later, since [`precedence`] follows this order.
const ALIASES: [Alias; 3] = [
    Alias {
        name: "log.retention.hours",
        setting: "log.retention.ms",
        unit_ms: 3_600_000,
    },
    Alias {
        name: "log.retention.minutes",
        setting: "log.retention.ms",
        unit_ms: 60_000,
    },
    Alias {
        name: "log.roll.hours",
        setting: "log.roll.ms",
        unit_ms: 3_600_000,
    },
];

/// A setting whose name contains one of these is measured in bytes.
const SIZE_NAME_PARTS: [&str; 4] = [".bytes", ".buffer.size", ".receive.size", ".throttled.rate"];

/// The reason why [`assign`] rejects a name or a value.
#[derive(Debug, thiserror::Error)]
pub enum AssignError {
    #[error(transparent)]
    Setting(#[from] SettingError),
    #[error("{name}: {expected}, not '{text}'")]
    Unit {
        name: String,
        text: String,
        expected: &'static str,
    },
    /// The value is invalid once converted, so the message also quotes what the operator wrote.
    #[error("{name}={text}: {error}")]
    Converted {
        name: String,
        text: String,
        error: SettingError,
    },
}

/// Lets the command line, whose errors are plain messages, use `?`.
impl From<AssignError> for String {
    fn from(error: AssignError) -> Self {
        error.to_string()
    }
}

/// Returns every name that [`assign`] accepts.
pub(super) fn names() -> impl Iterator<Item = &'static str> {
    Settings::ALL
        .iter()
        .map(|setting| setting.name)
        .chain(ALIASES.map(|alias| alias.name))
}

/// Returns the setting that `name` stands for, which is its own name or an alias.
pub(super) fn setting_of(name: &str) -> Option<&'static Setting> {
    let alias = ALIASES.iter().find(|alias| alias.name == name);
    let name = alias.map_or(name, |alias| alias.setting);
    Settings::ALL.iter().find(|setting| setting.name == name)
}

/// Returns a sort key for a setting's name. When the settings from one source are assigned in this order, a value in
/// milliseconds overrides one in minutes, which overrides one in hours, as in Kafka.
pub fn precedence(name: &str) -> usize {
    ALIASES
        .iter()
        .position(|alias| alias.name == name)
        .unwrap_or(ALIASES.len())
}

/// Sets the setting that `name` stands for, after converting an alias or a unit.
pub fn assign(settings: &mut Settings, name: &str, text: &str) -> Result<(), AssignError> {
    let text = text.trim();
    let alias = ALIASES.iter().find(|alias| alias.name == name);
    let setting = alias.map_or(name, |alias| alias.setting);
    let value = match alias {
        Some(alias) => alias_in_ms(alias, text)?.to_string(),
        None => {
            Setting::named(name).map_err(|_| SettingError::unknown(name, names()))?;
            without_unit(name, text).map_err(|expected| AssignError::Unit {
                name: name.to_owned(),
                text: text.to_owned(),
                expected,
            })?
        }
    };
    let is_converted = alias.is_some() || value != text;
    settings.set(setting, &value).map_err(|error| {
        if is_converted {
            AssignError::Converted {
                name: name.to_owned(),
                text: text.to_owned(),
                error,
            }
        } else {
            AssignError::Setting(error)
        }
    })
}

/// Parses `KEY=VALUE` for a setting that a command sends to a broker. The Kafka protocol has no units, so a value such as
/// `7d` is converted here. The broker checks the name and the range.
pub fn parse_assignment(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = parse_key_value(text)?;
    let value = without_unit(&name, &value)?;
    Ok((name, value))
}

/// Returns a setting's number of milliseconds or bytes in a larger unit, such as "7.0 days", if it has enough for one.
pub fn with_unit(name: &str, value: &str) -> Option<String> {
    // Kafka's settings use the largest integer for "no limit".
    let number = value.parse::<i64>().ok().filter(|&number| number < i64::MAX)? as f64;
    if name.ends_with(".ms") {
        (number >= 1000.0).then(|| format_duration(number / 1000.0))
    } else {
        (is_size(name) && number >= 1024.0).then(|| format_size(number))
    }
}

fn is_size(name: &str) -> bool {
    SIZE_NAME_PARTS.iter().any(|part| name.contains(part))
}

/// Converts the value of an alias into milliseconds.
fn alias_in_ms(alias: &Alias, text: &str) -> Result<i64, SettingError> {
    let count: i64 = text.parse().map_err(|_| SettingError::Value {
        name: alias.name.to_owned(),
        value: text.to_owned(),
        expected: "a whole number".to_owned(),
    })?;
    // Any negative time means no limit, which the setting itself writes as -1.
    Ok(count.saturating_mul(alias.unit_ms).max(-1))
}

/// Converts a value with a unit into plain milliseconds or bytes, according to the setting's name. A time is rounded to
/// the nearest millisecond. Any other value is returned unchanged.
fn without_unit(name: &str, text: &str) -> Result<String, &'static str> {
    let has_unit = text.ends_with(char::is_alphabetic);
    Ok(if has_unit && name.ends_with(".ms") {
        ((units::duration(text)?.as_micros() + 500) / 1000).to_string()
    } else if has_unit && is_size(name) {
        units::size(text)?.to_string()
    } else {
        text.to_owned()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assigned(name: &str, text: &str, setting: &str) -> Result<i64, String> {
        let mut settings = Settings::default();
        assign(&mut settings, name, text)?;
        Ok(Setting::named(setting).unwrap().value_in(&settings))
    }

    #[test]
    fn a_size_or_a_time_takes_its_own_kind_of_unit() {
        let value = |name, text| assigned(name, text, name);
        assert_eq!(value("log.segment.bytes", "1GiB"), Ok(1 << 30));
        assert_eq!(value("log.roll.ms", " 7d "), Ok(604_800_000));
        assert_eq!(value("log.roll.ms", "250"), Ok(250));
        assert_eq!(value("log.roll.ms", "9223372036854775807"), Ok(i64::MAX));
        assert!(
            value("log.roll.ms", "1GiB")
                .unwrap_err()
                .contains("expected a time")
        );
        assert!(
            value("log.segment.bytes", "7d")
                .unwrap_err()
                .contains("expected a size")
        );
        assert!(
            value("log.segment.bytes", "4GiB")
                .unwrap_err()
                .starts_with("log.segment.bytes=4GiB: ")
        );
        assert_eq!(value("leader.replication.throttled.rate", "1MB"), Ok(1_000_000));
        assert_eq!(value("sasl.server.max.receive.size", "64KiB"), Ok(64 << 10));
        assert!(value("num.partitions", "1KB").is_err() && value("group.max.size", "1KB").is_err());
    }

    #[test]
    fn hours_and_minutes_become_milliseconds() {
        assert_eq!(assigned("log.roll.hours", "2", "log.roll.ms"), Ok(7_200_000));
        assert_eq!(
            assigned("log.retention.minutes", "2", "log.retention.ms"),
            Ok(120_000)
        );
        assert_eq!(assigned("log.retention.hours", "-1", "log.retention.ms"), Ok(-1));
        assert!(assigned("log.roll.hours", "-1", "log.roll.ms").is_err());
        assert!(
            assigned("log.roll.hour", "1", "")
                .unwrap_err()
                .ends_with("did you mean log.roll.hours?")
        );
    }
}
