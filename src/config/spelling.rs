//! How an operator may spell a broker setting: with a unit, or by Kafka's names in hours and minutes.
//! The Kafka protocol takes neither.

use super::{Setting, SettingError, Settings, units};

/// Another name, the setting that it stands for, and its unit in milliseconds. The finer unit comes later.
const ALIASES: [(&str, &str, i64); 3] = [
    ("log.retention.hours", "log.retention.ms", 3_600_000),
    ("log.retention.minutes", "log.retention.ms", 60_000),
    ("log.roll.hours", "log.roll.ms", 3_600_000),
];

/// A setting that counts bytes has one of these in its name.
const SIZES: [&str; 4] = [".bytes", ".buffer.size", ".receive.size", ".throttled.rate"];

/// Every name that [`assign`] takes.
pub(super) fn names() -> impl Iterator<Item = &'static str> {
    Settings::ALL.iter().map(|setting| setting.name).chain(ALIASES.map(|(alias, ..)| alias))
}

/// Assigning one source's settings in this order lets milliseconds beat minutes, and minutes beat hours.
pub fn precedence(name: &str) -> usize {
    ALIASES.iter().position(|(alias, ..)| *alias == name).unwrap_or(ALIASES.len())
}

pub fn assign(settings: &mut Settings, name: &str, text: &str) -> Result<(), String> {
    let text = text.trim();
    let (setting, value) = match ALIASES.iter().find(|(alias, ..)| *alias == name) {
        Some(&(_, setting, unit_ms)) => {
            let count: i64 =
                text.parse().map_err(|_| format!("{name} must be a whole number, not '{text}'"))?;
            // Any negative time means no limit.
            (setting, count.saturating_mul(unit_ms).max(-1).to_string())
        }
        None => {
            Setting::named(name).map_err(|_| SettingError::unknown(name, names()).to_string())?;
            (name, without_unit(name, text).map_err(|expected| format!("{name}: {expected}, not '{text}'"))?)
        }
    };
    settings.set(setting, &value).map_err(|error| {
        if (setting, &*value) == (name, text) { error.to_string() } else { format!("{name}={text}: {error}") }
    })
}

/// A setting's name tells what it measures.
fn without_unit(name: &str, text: &str) -> Result<String, &'static str> {
    let has_unit = text.ends_with(char::is_alphabetic);
    Ok(if has_unit && name.ends_with(".ms") {
        ((units::duration(text)?.as_micros() + 500) / 1000).to_string()
    } else if has_unit && SIZES.iter().any(|part| name.contains(part)) {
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
        assign(&mut settings, name, text).map(|()| Setting::named(setting).unwrap().value_in(&settings))
    }

    #[test]
    fn a_size_or_a_time_takes_its_own_kind_of_unit() {
        let value = |name, text| assigned(name, text, name);
        assert_eq!(value("log.segment.bytes", "1GiB"), Ok(1 << 30));
        assert_eq!(value("log.roll.ms", " 7d "), Ok(604_800_000));
        assert_eq!(value("log.roll.ms", "250"), Ok(250));
        assert_eq!(value("log.roll.ms", "9223372036854775807"), Ok(i64::MAX));
        assert!(value("log.roll.ms", "1GiB").unwrap_err().contains("expected a time"));
        assert!(value("log.segment.bytes", "7d").unwrap_err().contains("expected a size"));
        assert!(value("log.segment.bytes", "4GiB").unwrap_err().starts_with("log.segment.bytes=4GiB: "));
        assert_eq!(value("leader.replication.throttled.rate", "1MB"), Ok(1_000_000));
        assert_eq!(value("sasl.server.max.receive.size", "64KiB"), Ok(64 << 10));
        assert!(value("num.partitions", "1KB").is_err() && value("group.max.size", "1KB").is_err());
    }

    #[test]
    fn hours_and_minutes_become_milliseconds() {
        assert_eq!(assigned("log.roll.hours", "2", "log.roll.ms"), Ok(7_200_000));
        assert_eq!(assigned("log.retention.minutes", "2", "log.retention.ms"), Ok(120_000));
        assert_eq!(assigned("log.retention.hours", "-1", "log.retention.ms"), Ok(-1));
        assert!(assigned("log.roll.hours", "-1", "log.roll.ms").is_err());
        assert!(assigned("log.roll.hour", "1", "").unwrap_err().ends_with("did you mean log.roll.hours?"));
    }
}
