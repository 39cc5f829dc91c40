//! Topic settings: where each value comes from, and what a log is given.

use std::collections::BTreeMap;

use super::{Kind, NodeConfig, Setting, SettingError, Settings};
use crate::protocol::batch::Compression;
use crate::protocol::ids::BrokerId;

/// Values that were set through the protocol, by name.
pub type Overrides = BTreeMap<String, String>;

/// Each topic setting, with the broker setting that gives its default, range and meaning. These are
/// broker settings that can be altered while the node runs.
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

/// Kafka's topic settings that mean nothing here, with its defaults. Tools copy them from topic to
/// topic, so they are stored and reported.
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
/// Whoever turns this on expects records to outlive their local copy, so it may only be off.
const REMOTE_STORAGE: &str = "remote.storage.enable";
const MAX_INERT_LIST_BYTES: usize = i16::MAX as usize;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TopicSettings {
    pub segment_bytes: u64,
    pub segment_ms: i64,
    pub max_message_bytes: usize,
    pub index_interval_bytes: u64,
    pub deletes: bool,
    pub retention_ms: Option<i64>,
    pub retention_bytes: Option<u64>,
    pub compacts: bool,
    pub min_dirty_ratio: f64,
    pub tombstone_retention_ms: i64,
    pub min_compaction_lag_ms: i64,
    pub max_compaction_lag_ms: i64,
    /// `None` keeps the producer's codec.
    pub compression: Option<Compression>,
    pub stamps_append_time: bool,
    pub max_timestamp_lag_ms: i64,
    pub max_timestamp_lead_ms: i64,
    pub flush_records: i64,
    pub flush_ms: u64,
    pub min_in_sync: usize,
    pub may_elect_unclean: bool,
}

impl TopicSettings {
    /// `overrides` have passed [`check_topic_override`].
    pub fn new(broker: &Settings, overrides: &Overrides) -> Self {
        let named = TOPIC_SETTINGS
            .iter()
            .filter_map(|(name, broker_name)| Some((*broker_name, overrides.get(*name)?)));
        let all = overlay(broker, named);
        Self {
            segment_bytes: all.segment_bytes,
            segment_ms: all.segment_ms,
            max_message_bytes: all.max_message_bytes,
            index_interval_bytes: all.index_interval_bytes,
            compacts: all.cleanup_policy & 1 != 0,
            deletes: all.cleanup_policy & 2 != 0,
            retention_ms: Some(all.retention_ms).filter(|ms| *ms >= 0),
            retention_bytes: all.retention_bytes.try_into().ok(),
            min_dirty_ratio: all.min_dirty_millionths as f64 / 1e6,
            tombstone_retention_ms: all.tombstone_retention_ms,
            min_compaction_lag_ms: all.min_compaction_lag_ms,
            max_compaction_lag_ms: all.max_compaction_lag_ms,
            compression: Compression::ALL.get(all.compression_type).copied(),
            stamps_append_time: all.stamps_append_time,
            max_timestamp_lag_ms: all.max_timestamp_lag_ms,
            max_timestamp_lead_ms: all.max_timestamp_lead_ms,
            flush_records: all.flush_records,
            flush_ms: all.flush_ms,
            min_in_sync: all.min_in_sync_replicas,
            may_elect_unclean: all.may_elect_unclean,
        }
    }

    /// Checks what no single value can show.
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

fn overlay<'a>(base: &Settings, values: impl Iterator<Item = (&'a str, &'a String)>) -> Settings {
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
        return Ok(setting.show(setting.parse(name, value)?));
    }
    let Some((_, kind, _)) = INERT_SETTINGS.iter().find(|(known, ..)| *known == name) else {
        let known =
            TOPIC_SETTINGS.iter().map(|setting| setting.0).chain(INERT_SETTINGS.iter().map(|inert| inert.0));
        return Err(SettingError::unknown(name, known));
    };
    let text = value.trim().to_ascii_lowercase();
    let (is_valid, expected) = match kind {
        _ if name == REMOTE_STORAGE => (text == "false", "false, since there is no remote storage"),
        Kind::Boolean => (text.parse::<bool>().is_ok(), "true or false"),
        Kind::List => (text.len() <= MAX_INERT_LIST_BYTES, "a shorter list"),
        _ => (text.parse::<i64>().is_ok(), "a whole number"),
    };
    let refusal =
        || SettingError::Value { name: name.into(), value: value.into(), expected: expected.into() };
    is_valid.then_some(text).ok_or_else(refusal)
}

/// Checks one broker setting that is to be altered while the node runs.
pub fn check_broker_override(name: &str, value: &str) -> Result<String, SettingError> {
    let setting = Setting::named(name)?;
    if !setting.is_alterable() {
        return Err(SettingError::Fixed(setting.name));
    }
    Ok(setting.show(setting.parse(name, value)?))
}

impl Setting {
    pub fn is_alterable(&self) -> bool {
        THROTTLES.contains(&self.name)
            || TOPIC_SETTINGS.iter().any(|(_, broker_name)| *broker_name == self.name)
    }
}

/// The discriminants are DescribeConfigs' source codes, and the lower one wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Topic = 1,
    Node = 2,
    Cluster = 3,
    Broker = 4,
    Default = 5,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Described {
    pub name: &'static str,
    pub kind: Kind,
    pub help: &'static str,
    pub is_alterable: bool,
    /// Each place that gives a value, with the name it goes by there. The first wins. Never empty.
    pub sources: Vec<(Source, &'static str, String)>,
}

/// A node's broker settings: those it started with, and those altered since for the cluster and for it.
#[derive(Clone, Copy)]
pub struct Layers<'a> {
    pub started: &'a Settings,
    pub cluster: &'a Overrides,
    pub node: &'a Overrides,
}

impl Layers<'_> {
    pub fn settings(&self) -> Settings {
        overlay(
            self.started,
            self.cluster.iter().chain(self.node).map(|(name, value)| (name.as_str(), value)),
        )
    }

    fn describe(&self, setting: &'static Setting) -> Described {
        let Setting { name, kind, help, .. } = *setting;
        let values = [
            (Source::Node, self.node.get(name).cloned()),
            (Source::Cluster, self.cluster.get(name).cloned()),
            (
                Source::Broker,
                self.started.is_given(name).then(|| setting.show(setting.value_in(self.started))),
            ),
            (Source::Default, Some(setting.show(setting.default))),
        ];
        let sources = values.into_iter().filter_map(|(source, value)| Some((source, name, value?))).collect();
        Described { name, kind, help, is_alterable: setting.is_alterable(), sources }
    }

    pub fn describe_topic(&self, overrides: &Overrides) -> Vec<Described> {
        let effective = TOPIC_SETTINGS.iter().filter_map(|&(name, broker_name)| {
            Some(Described { name, ..self.describe(Setting::named(broker_name).ok()?) })
        });
        let inert = INERT_SETTINGS.iter().map(|&(name, kind, value)| {
            let sources = vec![(Source::Default, name, value.to_owned())];
            Described { name, kind, help: "Has no effect in Raudal.", is_alterable: true, sources }
        });
        let mut all: Vec<_> = effective.chain(inert).collect();
        for described in &mut all {
            if let Some(value) = overrides.get(described.name) {
                described.sources.insert(0, (Source::Topic, described.name, value.clone()));
            }
        }
        all
    }

    /// The settings that have been altered for the whole cluster.
    pub fn describe_cluster(&self) -> Vec<Described> {
        let layers = Layers { node: &Overrides::new(), ..*self };
        self.cluster.keys().filter_map(|name| Some(layers.describe(Setting::named(name).ok()?))).collect()
    }

    pub fn describe_broker(&self, config: &NodeConfig, broker: BrokerId) -> Vec<Described> {
        let identity = [
            ("broker.id", Kind::Int, "The id of the shard that answers.", broker.to_string()),
            ("node.id", Kind::Int, "The id of the node that answers.", config.node_id.to_string()),
            ("log.dirs", Kind::List, "The data directory.", config.data_dir.display().to_string()),
        ];
        let identity = identity.into_iter().map(|(name, kind, help, value)| {
            let sources = vec![(Source::Broker, name, value)];
            Described { name, kind, help, is_alterable: false, sources }
        });
        identity.chain(Settings::ALL.iter().map(|setting| self.describe(setting))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn overrides(name: &str, value: &str) -> Overrides {
        Overrides::from([(name.to_owned(), value.to_owned())])
    }

    #[test]
    fn a_topic_value_beats_the_nodes_the_clusters_the_flags_and_the_default() {
        let mut started = Settings::default();
        started.set("log.roll.ms", "5").unwrap();
        let cluster = overrides("log.roll.ms", "6");
        let node = overrides("log.roll.ms", "7");
        let layers = Layers { started: &started, cluster: &cluster, node: &node };
        let own = overrides("segment.ms", "9");
        assert_eq!(TopicSettings::new(&layers.settings(), &own).segment_ms, 9);
        assert_eq!(TopicSettings::new(&layers.settings(), &Overrides::new()).segment_ms, 7);
        let described = layers.describe_topic(&own);
        assert_eq!(described.len(), TOPIC_SETTINGS.len() + INERT_SETTINGS.len());
        let sources = &described.iter().find(|described| described.name == "segment.ms").unwrap().sources;
        let sources: Vec<_> =
            sources.iter().map(|(source, _, value)| (*source as i8, value.as_str())).collect();
        assert_eq!(sources, [(1, "9"), (2, "7"), (3, "6"), (4, "5"), (5, "604800000")]);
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
        assert_eq!(check_broker_override("num.partitions", "2"), Err(SettingError::Fixed("num.partitions")));
    }
}
