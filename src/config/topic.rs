//! Declares and checks the topic settings, and works out the values that apply to one topic.

use std::collections::BTreeMap;

use super::{Kind, Setting, SettingError, Settings};
use crate::protocol::batch::Compression;

/// Settings that were altered through the Kafka protocol, as values by name.
pub type Overrides = BTreeMap<String, String>;

/// The name of each topic setting, and that of the broker setting that supplies its default, range and help text. These
/// broker settings can be altered while the node runs.
pub const TOPIC_SETTINGS: &[(&str, &str)] = &[
    ("cleanup.policy", "log.cleanup.policy"),
    ("compression.type", "compression.type"),
    ("delete.retention.ms", "log.cleaner.delete.retention.ms"),
    ("flush.messages", "log.flush.interval.messages"),
    ("flush.ms", "log.flush.interval.ms"),
    ("index.interval.bytes", "log.index.interval.bytes"),
    ("max.compaction.lag.ms", "log.cleaner.max.compaction.lag.ms"),
    ("max.message.bytes", "message.max.bytes"),
    ("message.timestamp.after.max.ms", "log.message.timestamp.after.max.ms"),
    ("message.timestamp.before.max.ms", "log.message.timestamp.before.max.ms"),
    ("message.timestamp.type", "log.message.timestamp.type"),
    ("min.cleanable.dirty.ratio", "log.cleaner.min.cleanable.ratio"),
    ("min.compaction.lag.ms", "log.cleaner.min.compaction.lag.ms"),
    ("min.insync.replicas", "min.insync.replicas"),
    ("retention.bytes", "log.retention.bytes"),
    ("retention.ms", "log.retention.ms"),
    ("segment.bytes", "log.segment.bytes"),
    ("segment.ms", "log.roll.ms"),
    ("unclean.leader.election.enable", "unclean.leader.election.enable"),
];
/// The other broker settings that can be altered while the node runs.
const THROTTLES: [&str; 2] = ["leader.replication.throttled.rate", "follower.replication.throttled.rate"];

/// The Kafka topic settings that have no effect in Raudal, each with its type and Kafka's default. Tools copy them from
/// one topic to another, so they are accepted, stored and reported.
pub const INERT_SETTINGS: &[(&str, Kind, &str)] = &[
    ("compression.gzip.level", Kind::Int, "-1"),
    ("compression.lz4.level", Kind::Int, "9"),
    ("compression.zstd.level", Kind::Int, "3"),
    ("file.delete.delay.ms", Kind::Long, "60000"),
    ("follower.replication.throttled.replicas", Kind::List, ""),
    ("leader.replication.throttled.replicas", Kind::List, ""),
    ("local.retention.bytes", Kind::Long, "-2"),
    ("local.retention.ms", Kind::Long, "-2"),
    ("preallocate", Kind::Boolean, "false"),
    ("remote.log.copy.disable", Kind::Boolean, "false"),
    ("remote.log.delete.on.disable", Kind::Boolean, "false"),
    (REMOTE_STORAGE, Kind::Boolean, "false"),
    ("segment.index.bytes", Kind::Int, "10485760"),
    ("segment.jitter.ms", Kind::Long, "0"),
];
/// A user who turns this setting on expects records to outlive their local copy. Ignoring it would lose those records,
/// so only `false` is accepted.
const REMOTE_STORAGE: &str = "remote.storage.enable";
/// The longest value of an inert list setting, which is the longest string that the protocol can carry.
const MAX_INERT_LIST_BYTES: usize = i16::MAX as usize;

/// The settings in force for one topic, in the form that its logs use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TopicSettings {
    pub segment_bytes: u64,
    pub segment_ms: i64,
    pub max_message_bytes: usize,
    pub index_interval_bytes: u64,
    /// Whether `cleanup.policy` includes `delete`.
    pub deletes: bool,
    /// How long records are kept, or `None` for no limit.
    pub retention_ms: Option<i64>,
    /// How much of each partition is kept, or `None` for no limit.
    pub retention_bytes: Option<u64>,
    /// Whether `cleanup.policy` includes `compact`.
    pub compacts: bool,
    pub min_dirty_ratio: f64,
    /// The value of `delete.retention.ms`.
    pub tombstone_retention_ms: i64,
    pub min_compaction_lag_ms: i64,
    pub max_compaction_lag_ms: i64,
    /// The codec to store batches in, or `None` to keep the producer's.
    pub compression: Option<Compression>,
    /// Whether `message.timestamp.type` is `LogAppendTime`.
    pub stamps_append_time: bool,
    /// The value of `message.timestamp.before.max.ms`.
    pub max_timestamp_lag_ms: i64,
    /// The value of `message.timestamp.after.max.ms`.
    pub max_timestamp_lead_ms: i64,
    /// The value of `flush.messages`.
    pub flush_records: i64,
    pub flush_ms: u64,
    /// The value of `min.insync.replicas`.
    pub min_isr: usize,
    /// The value of `unclean.leader.election.enable`.
    pub may_elect_unclean: bool,
}

impl TopicSettings {
    /// Applies a topic's `overrides` on top of the broker's settings. The overrides must have passed
    /// [`check_topic_override`].
    pub fn new(broker: &Settings, overrides: &Overrides) -> Self {
        let named = TOPIC_SETTINGS
            .iter()
            .filter_map(|(name, broker_name)| Some((*broker_name, overrides.get(*name)?)));
        let merged = overlay(broker, named);
        Self {
            segment_bytes: merged.segment_bytes,
            segment_ms: merged.segment_ms,
            max_message_bytes: merged.max_message_bytes,
            index_interval_bytes: merged.index_interval_bytes,
            // `log.cleanup.policy` holds one bit for each of its words, in the order "compact", "delete".
            compacts: merged.cleanup_policy & 1 != 0,
            deletes: merged.cleanup_policy & 2 != 0,
            retention_ms: Some(merged.retention_ms).filter(|ms| *ms >= 0),
            retention_bytes: merged.retention_bytes.try_into().ok(),
            min_dirty_ratio: merged.min_dirty_millionths as f64 / 1e6,
            tombstone_retention_ms: merged.tombstone_retention_ms,
            min_compaction_lag_ms: merged.min_compaction_lag_ms,
            max_compaction_lag_ms: merged.max_compaction_lag_ms,
            // The words of `compression.type` are in the order of `Compression::ALL`, followed by "producer".
            compression: Compression::ALL.get(merged.compression_type).copied(),
            stamps_append_time: merged.stamps_append_time,
            max_timestamp_lag_ms: merged.max_timestamp_lag_ms,
            max_timestamp_lead_ms: merged.max_timestamp_lead_ms,
            flush_records: merged.flush_records,
            flush_ms: merged.flush_ms,
            min_isr: merged.min_in_sync_replicas,
            may_elect_unclean: merged.may_elect_unclean,
        }
    }

    /// Checks that the settings are consistent with each other.
    pub fn check(&self) -> Result<(), SettingError> {
        if self.min_compaction_lag_ms > self.max_compaction_lag_ms {
            let expected = format!("at most max.compaction.lag.ms, which is {}", self.max_compaction_lag_ms);
            let name = "min.compaction.lag.ms".to_owned();
            let value = self.min_compaction_lag_ms.to_string();
            return Err(SettingError::Value { name, value, expected });
        }
        Ok(())
    }
}

/// Returns `base` with the named broker settings replaced. An invalid stored value is logged and skipped.
pub(super) fn overlay<'a>(base: &Settings, values: impl Iterator<Item = (&'a str, &'a String)>) -> Settings {
    let mut settings = base.clone();
    for (name, value) in values {
        if let Err(error) = settings.set(name, value) {
            tracing::warn!("ignoring a stored setting: {error}");
        }
    }
    settings
}

/// Checks one topic setting, and returns its value in the form to store.
pub fn check_topic_override(name: &str, value: &str) -> Result<String, SettingError> {
    if let Some((_, broker_name)) = TOPIC_SETTINGS.iter().find(|(known, _)| *known == name) {
        let setting = Setting::named(broker_name)?;
        return Ok(setting.format_value(setting.parse(name, value)?));
    }
    let Some((_, kind, _)) = INERT_SETTINGS.iter().find(|(known, ..)| *known == name) else {
        let known =
            TOPIC_SETTINGS.iter().map(|(name, _)| *name).chain(INERT_SETTINGS.iter().map(|(name, ..)| *name));
        return Err(SettingError::unknown(name, known));
    };
    let text = value.trim().to_ascii_lowercase();
    let (is_valid, expected) = match kind {
        _ if name == REMOTE_STORAGE => (text == "false", "false, since there is no remote storage"),
        Kind::Boolean => (text.parse::<bool>().is_ok(), "true or false"),
        Kind::List => (text.len() <= MAX_INERT_LIST_BYTES, "a shorter list"),
        _ => (text.parse::<i64>().is_ok(), "a whole number"),
    };
    if !is_valid {
        return Err(SettingError::Value {
            name: name.into(),
            value: value.into(),
            expected: expected.into(),
        });
    }
    Ok(text)
}

/// Checks a broker setting that is to be altered while the node runs, and returns its value in the form to store.
pub fn check_broker_override(name: &str, value: &str) -> Result<String, SettingError> {
    let setting = Setting::named(name)?;
    if !setting.is_alterable() {
        return Err(SettingError::NotAlterable(setting.name));
    }
    Ok(setting.format_value(setting.parse(name, value)?))
}

impl Setting {
    /// Returns whether the setting can be altered while the node runs.
    pub fn is_alterable(&self) -> bool {
        THROTTLES.contains(&self.name)
            || TOPIC_SETTINGS.iter().any(|(_, broker_name)| *broker_name == self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn overrides(name: &str, value: &str) -> Overrides {
        Overrides::from([(name.to_owned(), value.to_owned())])
    }

    #[test]
    fn named_values_reach_the_log_as_what_they_name() {
        let with = |name, value| TopicSettings::new(&Settings::default(), &overrides(name, value));
        let policy = |value| (with("cleanup.policy", value).compacts, with("cleanup.policy", value).deletes);
        assert_eq!(
            ["compact", "delete", "delete, compact"].map(policy),
            [(true, false), (false, true), (true, true)]
        );
        let codec = |value| with("compression.type", value).compression;
        assert_eq!(
            ["producer", "uncompressed", "lz4"].map(codec),
            [None, Some(Compression::None), Some(Compression::Lz4)]
        );
        assert!(with("message.timestamp.type", "LogAppendTime").stamps_append_time);
        assert_eq!(with("min.cleanable.dirty.ratio", "0.25").min_dirty_ratio, 0.25);
    }

    #[test]
    fn an_unknown_name_or_a_wrong_value_is_refused() {
        assert_eq!(check_topic_override("retention.ms", " -1"), Ok("-1".to_owned()));
        assert_eq!(check_topic_override("preallocate", "TRUE"), Ok("true".to_owned()));
        for (name, value) in
            [("cleanup.policy", "shrink"), ("min.cleanable.dirty.ratio", "NaN"), (REMOTE_STORAGE, "true")]
        {
            assert!(check_topic_override(name, value).is_err(), "{name}");
        }
        assert!(
            check_topic_override("segment.byte", "1").unwrap_err().to_string().contains("segment.bytes?")
        );
        assert_eq!(
            check_broker_override("num.partitions", "2"),
            Err(SettingError::NotAlterable("num.partitions"))
        );
    }
}
