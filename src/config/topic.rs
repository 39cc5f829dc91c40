//! Topic settings, and how any setting is described with the sources of its value.

use std::collections::BTreeMap;

use super::{Kind, NodeConfig, Setting, SettingError, Settings};
use crate::ids::BrokerId;

/// A topic's own values, by the setting's topic name.
pub type Overrides = BTreeMap<String, String>;

/// Each topic setting, with the broker setting that gives its default, range and meaning.
const TOPIC_SETTINGS: &[(&str, &str)] = &[
    ("index.interval.bytes", "log.index.interval.bytes"),
    ("max.message.bytes", "message.max.bytes"),
    ("segment.bytes", "log.segment.bytes"),
    ("segment.ms", "log.roll.ms"),
];

/// Kafka's topic settings that have one true value here. Tools read them, and may set that value.
const FIXED: &[(&str, &str, Kind, &str)] = &[
    ("cleanup.policy", "delete", Kind::List, "Logs are not compacted."),
    ("compression.type", "producer", Kind::String, "Batches are stored as sent."),
    ("message.timestamp.type", "CreateTime", Kind::String, "Records keep their producer's timestamp."),
    ("min.insync.replicas", "1", Kind::Int, "A node keeps one copy."),
    ("retention.bytes", "-1", Kind::Long, "Records stay until their topic is deleted."),
    ("retention.ms", "-1", Kind::Long, "Records stay until their topic is deleted."),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TopicSettings {
    pub segment_bytes: u64,
    pub segment_ms: i64,
    pub max_message_bytes: usize,
    pub index_interval_bytes: u64,
}

impl TopicSettings {
    /// `overrides` have passed [`check_topic_override`].
    pub fn new(broker: &Settings, overrides: &Overrides) -> Self {
        let mut settings = broker.clone();
        for (name, broker_name) in TOPIC_SETTINGS {
            if let Some(Err(error)) = overrides.get(*name).map(|value| settings.set(broker_name, value)) {
                tracing::warn!("ignoring a stored topic setting: {error}");
            }
        }
        let Settings { segment_bytes, segment_ms, max_message_bytes, index_interval_bytes, .. } = settings;
        Self { segment_bytes, segment_ms, max_message_bytes, index_interval_bytes }
    }
}

/// Checks one topic setting, and returns its value in the form to store.
pub fn check_topic_override(name: &str, value: &str) -> Result<String, SettingError> {
    if let Some((_, broker_name)) = TOPIC_SETTINGS.iter().find(|(known, _)| *known == name) {
        let setting = Setting::named(broker_name)?;
        return Ok(setting.show(setting.parse(name, value)?));
    }
    match FIXED.iter().find(|(known, ..)| *known == name) {
        Some((_, only, ..)) if *only == value.trim() => Ok((*only).to_owned()),
        Some((_, only, ..)) => Err(SettingError::Value {
            name: name.to_owned(),
            value: value.to_owned(),
            expected: format!("{only}, the only value that Raudal supports"),
        }),
        None => {
            let known =
                TOPIC_SETTINGS.iter().map(|setting| setting.0).chain(FIXED.iter().map(|fixed| fixed.0));
            Err(SettingError::unknown(name, known))
        }
    }
}

/// The discriminants are DescribeConfigs' source codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Topic = 1,
    Broker = 4,
    Default = 5,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Described {
    pub name: &'static str,
    pub kind: Kind,
    pub help: &'static str,
    /// Each place that gives a value, with the name it goes by there. The first wins. Never empty.
    pub sources: Vec<(Source, &'static str, String)>,
}

fn describe(setting: &'static Setting, settings: &Settings) -> Described {
    let value = setting.value_in(settings);
    let mut sources = vec![(Source::Default, setting.name, setting.show(setting.default))];
    if settings.is_given(setting.name) {
        sources.insert(0, (Source::Broker, setting.name, setting.show(value)));
    }
    Described { name: setting.name, kind: setting.kind, help: setting.help, sources }
}

pub fn describe_topic(broker: &Settings, overrides: &Overrides) -> Vec<Described> {
    let adjustable = TOPIC_SETTINGS.iter().filter_map(|&(name, broker_name)| {
        Some(Described { name, ..describe(Setting::named(broker_name).ok()?, broker) })
    });
    let fixed = FIXED.iter().map(|&(name, value, kind, help)| {
        let sources = vec![(Source::Default, name, value.to_owned())];
        Described { name, kind, help, sources }
    });
    let mut all: Vec<_> = adjustable.chain(fixed).collect();
    for described in &mut all {
        if let Some(value) = overrides.get(described.name) {
            described.sources.insert(0, (Source::Topic, described.name, value.clone()));
        }
    }
    all
}

pub fn describe_broker(config: &NodeConfig, broker: BrokerId) -> Vec<Described> {
    let identity = [
        ("broker.id", Kind::Int, "The id of the shard that answers.", broker.to_string()),
        ("node.id", Kind::Int, "The id of the node that answers.", config.node_id.to_string()),
        ("log.dirs", Kind::List, "The data directory.", config.data_dir.display().to_string()),
    ];
    let identity = identity.into_iter().map(|(name, kind, help, value)| {
        let sources = vec![(Source::Broker, name, value)];
        Described { name, kind, help, sources }
    });
    identity.chain(Settings::ALL.iter().map(|setting| describe(setting, &config.settings))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topic_value_beats_a_broker_value_beats_the_default() {
        let mut broker = Settings::default();
        broker.set("log.roll.ms", "5").unwrap();
        broker.set("message.max.bytes", "77").unwrap();
        let overrides = Overrides::from([("segment.ms".to_owned(), "9".to_owned())]);
        let settings = TopicSettings::new(&broker, &overrides);
        assert_eq!(
            (settings.segment_ms, settings.max_message_bytes, settings.segment_bytes),
            (9, 77, 1 << 30)
        );
        let described = describe_topic(&broker, &overrides);
        assert_eq!(described.len(), TOPIC_SETTINGS.len() + FIXED.len());
        let sources = &described.iter().find(|described| described.name == "segment.ms").unwrap().sources;
        let sources: Vec<_> = sources.iter().map(|(source, _, value)| (*source, value.as_str())).collect();
        assert_eq!(sources, [(Source::Topic, "9"), (Source::Broker, "5"), (Source::Default, "604800000")]);
    }

    #[test]
    fn a_setting_that_would_do_nothing_is_refused() {
        assert_eq!(check_topic_override("retention.ms", " -1"), Ok("-1".to_owned()));
        assert!(check_topic_override("cleanup.policy", "compact").is_err());
        assert!(
            check_topic_override("segment.byte", "1").unwrap_err().to_string().contains("segment.bytes?")
        );
    }
}
