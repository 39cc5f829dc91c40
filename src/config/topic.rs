//! Declares and checks the topic settings, and works out the values that apply to one topic.

use std::collections::BTreeMap;

use super::{Kind, Setting, SettingError, Settings, TOPIC_SWITCHES, TieringSettings};
use crate::protocol::batch::Compression;

/// Settings that were altered through the Kafka protocol, as values by name.
pub type Overrides = BTreeMap<String, String>;

/// A topic setting that has an effect.
pub struct TopicSetting {
    pub name: &'static str,
    /// The broker setting that supplies the default, the range and the help text. That broker setting can be altered
    /// while the node runs.
    pub broker_name: &'static str,
}

/// A Kafka topic setting that has no effect in Raudal. Tools copy such settings from one topic to another, so they are
/// accepted, stored and reported.
pub struct InertSetting {
    pub name: &'static str,
    pub kind: Kind,
    /// Kafka's default.
    pub default: &'static str,
}

#[rustfmt::skip]
pub const TOPIC_SETTINGS: &[TopicSetting] = &[
    TopicSetting { name: "cleanup.policy", broker_name: "log.cleanup.policy" },
    TopicSetting { name: "compression.type", broker_name: "compression.type" },
    TopicSetting { name: "delete.retention.ms", broker_name: "log.cleaner.delete.retention.ms" },
    TopicSetting { name: "flush.messages", broker_name: "log.flush.interval.messages" },
    TopicSetting { name: "flush.ms", broker_name: "log.flush.interval.ms" },
    TopicSetting { name: "index.interval.bytes", broker_name: "log.index.interval.bytes" },
    TopicSetting { name: "local.retention.bytes", broker_name: "log.local.retention.bytes" },
    TopicSetting { name: "local.retention.ms", broker_name: "log.local.retention.ms" },
    TopicSetting { name: "max.compaction.lag.ms", broker_name: "log.cleaner.max.compaction.lag.ms" },
    TopicSetting { name: "max.decompressed.message.bytes", broker_name: "max.decompressed.message.bytes" },
    TopicSetting { name: "max.message.bytes", broker_name: "message.max.bytes" },
    TopicSetting { name: "message.timestamp.after.max.ms", broker_name: "log.message.timestamp.after.max.ms" },
    TopicSetting { name: "message.timestamp.before.max.ms", broker_name: "log.message.timestamp.before.max.ms" },
    TopicSetting { name: "message.timestamp.type", broker_name: "log.message.timestamp.type" },
    TopicSetting { name: "min.cleanable.dirty.ratio", broker_name: "log.cleaner.min.cleanable.ratio" },
    TopicSetting { name: "min.compaction.lag.ms", broker_name: "log.cleaner.min.compaction.lag.ms" },
    TopicSetting { name: "min.insync.replicas", broker_name: "min.insync.replicas" },
    TopicSetting { name: "remote.copy.lag.bytes", broker_name: "log.remote.copy.lag.bytes" },
    TopicSetting { name: "remote.copy.lag.ms", broker_name: "log.remote.copy.lag.ms" },
    TopicSetting { name: "retention.bytes", broker_name: "log.retention.bytes" },
    TopicSetting { name: "retention.ms", broker_name: "log.retention.ms" },
    TopicSetting { name: "segment.bytes", broker_name: "log.segment.bytes" },
    TopicSetting { name: "segment.ms", broker_name: "log.roll.ms" },
    TopicSetting { name: "unclean.leader.election.enable", broker_name: "unclean.leader.election.enable" },
];
/// The broker settings, besides those of [`TOPIC_SETTINGS`], that can be altered while the node runs.
const ALTERABLE: &[&str] = &[
    "errors.deadletterqueue.auto.create.topics.enable",
    "errors.deadletterqueue.topic.name.prefix",
    "max.connection.creation.rate",
    "leader.replication.throttled.rate",
    "follower.replication.throttled.rate",
    "replica.alter.log.dirs.io.max.bytes.per.second",
];

pub const INERT_SETTINGS: &[InertSetting] = &[
    InertSetting {
        name: "compression.gzip.level",
        kind: Kind::Int,
        default: "-1",
    },
    InertSetting {
        name: "compression.lz4.level",
        kind: Kind::Int,
        default: "9",
    },
    InertSetting {
        name: "compression.zstd.level",
        kind: Kind::Int,
        default: "3",
    },
    InertSetting {
        name: "file.delete.delay.ms",
        kind: Kind::Long,
        default: "60000",
    },
    InertSetting {
        name: "follower.replication.throttled.replicas",
        kind: Kind::List,
        default: "",
    },
    InertSetting {
        name: "leader.replication.throttled.replicas",
        kind: Kind::List,
        default: "",
    },
    InertSetting {
        name: "preallocate",
        kind: Kind::Boolean,
        default: "false",
    },
    InertSetting {
        name: "segment.index.bytes",
        kind: Kind::Int,
        default: "10485760",
    },
    InertSetting {
        name: "segment.jitter.ms",
        kind: Kind::Long,
        default: "0",
    },
];
/// The longest value of an inert list setting, which is the longest string that the protocol can carry.
const MAX_INERT_LIST_BYTES: usize = i16::MAX as usize;

/// What a producer's batch may decompress to in a topic whose size limits call for no more. It is also what nodes of the
/// first protocol version can read by default.
pub const USUAL_DECOMPRESSED_BATCH_BYTES: usize = 64 << 20;

/// The settings in force for one topic, in the form that its logs use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TopicSettings {
    pub segment_bytes: u64,
    pub segment_ms: i64,
    pub max_message_bytes: usize,
    /// The value of `max.decompressed.message.bytes`.
    pub max_decompressed_record_bytes: usize,
    /// The most that a producer's batch may decompress to.
    pub max_decompressed_batch_bytes: usize,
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
    pub tiering: TieringSettings,
    pub time_in_backup: TimeInBackup,
}

/// The time that a restored topic's records have spent in their backup. It is empty for any other topic.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TimeInBackup {
    pub from_ms: i64,
    pub to_ms: i64,
}

impl TimeInBackup {
    /// Lengthens `retention_ms` by this time, for as long as restored records may be left. Otherwise the records of an
    /// old backup would be deleted as soon as they were restored.
    pub fn extend(self, retention_ms: i64, now_ms: i64) -> i64 {
        if now_ms < self.to_ms.saturating_add(retention_ms) {
            retention_ms.saturating_add(self.to_ms.saturating_sub(self.from_ms).max(0))
        } else {
            retention_ms
        }
    }
}

impl TopicSettings {
    /// Applies a topic's `overrides` on top of the broker's settings. The overrides must have passed
    /// [`check_topic_override`].
    pub fn new(broker: &Settings, overrides: &Overrides) -> Self {
        let named = TOPIC_SETTINGS
            .iter()
            .filter_map(|setting| Some((setting.broker_name, overrides.get(setting.name)?)));
        let merged = overlay(broker, named);
        Self {
            segment_bytes: merged.segment_bytes,
            segment_ms: merged.segment_ms,
            max_message_bytes: merged.max_message_bytes,
            max_decompressed_record_bytes: merged.max_decompressed_record_bytes,
            max_decompressed_batch_bytes: max_decompressed_batch_bytes(&merged),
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
            tiering: TieringSettings::new(&merged, overrides),
            time_in_backup: TimeInBackup::default(),
        }
    }

    /// Checks that the settings are consistent with each other.
    pub fn check(&self) -> Result<(), SettingError> {
        if self.min_compaction_lag_ms > self.max_compaction_lag_ms {
            let expected = format!(
                "at most max.compaction.lag.ms, which is {}",
                self.max_compaction_lag_ms
            );
            let name = "min.compaction.lag.ms".to_owned();
            let value = self.min_compaction_lag_ms.to_string();
            return Err(SettingError::Value {
                name,
                value,
                expected,
            });
        }
        self.check_tiering()
    }
}

/// Returns the most that a producer's batch may decompress to, given a topic's `merged` settings. A batch is
/// decompressed into memory as a whole, so there must be such a limit, although Kafka has none.
fn max_decompressed_batch_bytes(merged: &Settings) -> usize {
    if merged.is_given("raudal.max.decompressed.bytes") {
        return merged.max_decompressed_bytes;
    }
    // Kafka's default means that records have no limit of their own, and not that records of 2 GiB are expected.
    let record_bytes = Some(merged.max_decompressed_record_bytes)
        .filter(|&bytes| bytes != Settings::default().max_decompressed_record_bytes);
    let largest_bytes = merged.max_message_bytes.max(record_bytes.unwrap_or(0));
    // The factor leaves space for other records beside the largest one.
    (2 * largest_bytes)
        .max(USUAL_DECOMPRESSED_BATCH_BYTES)
        .min(merged.max_decompressed_bytes)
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
    if let Some(TopicSetting { broker_name, .. }) = TOPIC_SETTINGS.iter().find(|known| known.name == name) {
        let setting = Setting::named(broker_name)?;
        return Ok(setting.format_value(setting.parse(name, value)?));
    }
    let switches = TOPIC_SWITCHES.iter().map(|known| (known.name, Kind::Boolean));
    let others = switches.chain(INERT_SETTINGS.iter().map(|known| (known.name, known.kind)));
    let Some((_, kind)) = others.clone().find(|(known, _)| *known == name) else {
        let known = TOPIC_SETTINGS
            .iter()
            .map(|known| known.name)
            .chain(others.map(|(known, _)| known));
        return Err(SettingError::unknown(name, known));
    };
    let text = value.trim().to_ascii_lowercase();
    let (is_valid, expected) = match kind {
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
    let mut settings = Settings::default();
    settings.set(name, value)?;
    Ok(setting.text_in(&settings))
}

impl Setting {
    /// Returns whether the setting can be altered while the node runs.
    pub fn is_alterable(&self) -> bool {
        ALTERABLE.contains(&self.name)
            || TOPIC_SETTINGS
                .iter()
                .any(|setting| setting.broker_name == self.name)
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
        let policy = |value| {
            (
                with("cleanup.policy", value).compacts,
                with("cleanup.policy", value).deletes,
            )
        };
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
    fn a_topics_size_limits_raise_what_its_batches_may_decompress_to_unless_the_operator_has_set_that() {
        let limit_mib = |broker: &Settings, name, bytes: usize| {
            TopicSettings::new(broker, &overrides(name, &bytes.to_string())).max_decompressed_batch_bytes
                >> 20
        };
        let mut broker = Settings::default();
        assert_eq!(
            limit_mib(&broker, "max.decompressed.message.bytes", 2_147_483_639),
            64
        );
        for name in ["max.message.bytes", "max.decompressed.message.bytes"] {
            let limits = [1, 100, 2000].map(|mib| limit_mib(&broker, name, mib << 20));
            assert_eq!(limits, [64, 200, 256], "{name}");
        }
        broker.set("raudal.max.decompressed.bytes", "134217728").unwrap();
        let limits = [1, 100].map(|mib| limit_mib(&broker, "max.message.bytes", mib << 20));
        assert_eq!(limits, [128, 128]);
    }

    #[test]
    fn time_in_a_backup_lengthens_retention_until_the_restored_records_have_expired() {
        let time = TimeInBackup {
            from_ms: 1000,
            to_ms: 5000,
        };
        let retentions = [5000, 5099, 5100].map(|now_ms| time.extend(100, now_ms));
        assert_eq!(retentions, [4100, 4100, 100]);
        assert_eq!(TimeInBackup::default().extend(100, 50), 100);
    }

    #[test]
    fn an_unknown_name_or_a_wrong_value_is_refused() {
        assert_eq!(check_topic_override("retention.ms", " -1"), Ok("-1".to_owned()));
        assert_eq!(check_topic_override("preallocate", "TRUE"), Ok("true".to_owned()));
        for (name, value) in [
            ("cleanup.policy", "shrink"),
            ("min.cleanable.dirty.ratio", "NaN"),
            ("remote.storage.enable", "yes"),
        ] {
            assert!(check_topic_override(name, value).is_err(), "{name}");
        }
        assert!(
            check_topic_override("segment.byte", "1")
                .unwrap_err()
                .to_string()
                .contains("segment.bytes?")
        );
        assert_eq!(
            check_broker_override("num.partitions", "2"),
            Err(SettingError::NotAlterable("num.partitions"))
        );
    }
}
