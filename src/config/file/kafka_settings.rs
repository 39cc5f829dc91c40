//! Kafka's own declaration of its broker settings, and what Raudal does with a value that only Kafka allows.
//!
//! `tests/clients/java/BrokerSettings.java` prints `kafka_settings.tsv` from Kafka's jars. Its columns are the name, the
//! type, the default, and the lowest and highest value of a number.

use super::{Origin, Property};
use crate::config::{Kind, Setting};

const TABLE: &str = include_str!("kafka_settings.tsv");
/// Kafka's types, in the order of their codes in DescribeConfigs, which start at 1.
const TYPES: [&str; 9] = [
    "BOOLEAN", "STRING", "INT", "SHORT", "LONG", "DOUBLE", "LIST", "CLASS", "PASSWORD",
];
/// The settings for which Kafka takes a negative value to mean no limit.
const UNLIMITED_IF_NEGATIVE: [&str; 2] = ["connections.max.idle.ms", "sasl.server.max.receive.size"];
/// Kafka's default for this setting means never. Raudal's background task also writes checkpoints, so it must go on.
const SYNC_INTERVAL: &str = "log.flush.scheduler.interval.ms";

/// One row of the table.
pub(super) struct KafkaSetting {
    pub name: &'static str,
    pub type_name: &'static str,
    min: Option<i64>,
    max: Option<i64>,
}

pub(super) fn all() -> impl Iterator<Item = KafkaSetting> {
    TABLE.lines().filter_map(|row| {
        let mut columns = row.split('\t');
        Some(KafkaSetting {
            name: columns.next()?,
            type_name: columns.next()?,
            min: columns.nth(1)?.parse().ok(),
            max: columns.next()?.parse().ok(),
        })
    })
}

/// Returns the setting that `name` stands for, with or without a listener's prefix.
pub(super) fn named(name: &str) -> Option<KafkaSetting> {
    let has_prefix = name.starts_with("listener.name.");
    all().find(|setting| {
        let prefix = name.strip_suffix(setting.name);
        prefix.is_some_and(|prefix| prefix.is_empty() || has_prefix && prefix.ends_with('.'))
    })
}

/// Returns the code of the setting's type in DescribeConfigs. A setting that Kafka does not declare is a string.
pub(super) fn type_code(name: &str) -> i8 {
    let index = named(name).and_then(|setting| TYPES.iter().position(|known| *known == setting.type_name));
    index.map_or(Kind::String as i8, |index| index as i8 + 1)
}

/// What takes the place of a value that Kafka allows and Raudal does not.
pub(super) enum Substitute {
    Value(i64),
    /// The entry is ignored.
    Nothing,
}

/// Returns the substitute for a value that `setting` has rejected, or `None` if Kafka would reject it too. A flag gets
/// no substitute, since it was written for Raudal.
pub(super) fn substitute(setting: &Setting, property: &Property) -> Option<Substitute> {
    let is_number = matches!(setting.kind, Kind::Int | Kind::Long);
    if !is_number || property.name != setting.name || property.origin == Origin::Flag {
        return None;
    }
    let kafka = named(setting.name)?;
    let value = if kafka.type_name == "DOUBLE" {
        // The conversion saturates, which turns Kafka's default of the largest double into the largest integer.
        let number = property.value.parse::<f64>().ok();
        number.filter(|number| !number.is_nan())? as i64
    } else {
        property.value.parse().ok()?
    };
    let kafka_min = kafka.min?;
    if !(kafka_min..=kafka.max?).contains(&value) {
        return None;
    }
    let (min, max) = (*setting.range.start(), *setting.range.end());
    // Where Kafka checks no lower bound, zero or less has no meaning, and the smallest interval or size would be a
    // harmful guess.
    let is_meaningless = kafka_min < -1 && value <= 0 && min > 0;
    Some(if value < 0 && UNLIMITED_IF_NEGATIVE.contains(&setting.name) {
        Substitute::Value(max)
    } else if is_meaningless || setting.name == SYNC_INTERVAL {
        Substitute::Nothing
    } else {
        Substitute::Value(value.clamp(min, max))
    })
}
