//! Makes each topic keep its records for as long as it did in Kafka, even on a node that is started with no settings.
//!
//! Kafka's log directories do not record the defaults from its `server.properties`. If a default limit is not known,
//! each topic that deletes records and has no such limit of its own gets the value -1, which means unlimited.

use std::path::Path;

use super::kraft::{BROKER_RESOURCE, Metadata};
use super::{ImportError, Report, Result};
use crate::config::{
    Overrides, Property, Setting, Settings, TOPIC_SETTINGS, TopicSetting, TopicSettings, read_properties,
    spelling,
};
use crate::protocol::ids::BrokerId;

/// The topic settings that decide when a record is deleted.
const RETENTION_SETTINGS: [&str; 5] = [
    "cleanup.policy",
    "delete.retention.ms",
    "min.compaction.lag.ms",
    "retention.bytes",
    "retention.ms",
];
/// Broker settings that give `log.retention.ms` in other units.
const OTHER_SPELLINGS: [&str; 2] = ["log.retention.hours", "log.retention.minutes"];

fn retention_settings() -> impl Iterator<Item = &'static TopicSetting> {
    TOPIC_SETTINGS
        .iter()
        .filter(|setting| RETENTION_SETTINGS.contains(&setting.name))
}

fn is_about_retention(broker_name: &str) -> bool {
    OTHER_SPELLINGS.contains(&broker_name)
        || retention_settings().any(|known| known.broker_name == broker_name)
}

/// The retention that applied in Kafka to a topic without retention settings of its own.
pub struct DefaultRetention {
    /// The retention settings in which `server.properties` differs from the defaults, under their names for topics.
    from_file: Overrides,
    /// The topic settings whose value in Kafka cannot be known.
    unknown: Vec<&'static str>,
    why_unknown: &'static str,
    is_policy_unknown: bool,
}

impl DefaultRetention {
    /// Works out the default retention from Kafka's `server.properties` in `file`, if it was given. `cluster` has the
    /// dynamic broker settings that are imported, which take precedence over the file as they did in Kafka.
    pub fn new(
        file: Option<&Path>,
        cluster: &Overrides,
        metadata: &Metadata,
        brokers: &[BrokerId],
    ) -> Result<Self> {
        let file_settings = file.map(read_retention_settings).transpose()?.unwrap_or_default();
        let not_altered = retention_settings().filter(|setting| !cluster.contains_key(setting.broker_name));
        let from_file = not_altered.filter_map(|&TopicSetting { name, broker_name }| {
            let setting = Setting::named(broker_name).ok()?;
            let value = setting.value_in(&file_settings);
            (value != setting.default).then(|| (name.to_owned(), setting.format_value(value)))
        });
        let has_own_retention = |broker: &BrokerId| {
            let overrides = metadata.settings.get(&(BROKER_RESOURCE, broker.to_string()));
            overrides.is_some_and(|overrides| overrides.keys().any(|name| is_about_retention(name)))
        };
        let mut unknown = Vec::new();
        let mut why_unknown = "";
        if brokers.len() > 1 && brokers.iter().any(has_own_retention) {
            unknown = vec!["retention.bytes", "retention.ms"];
            why_unknown = "Kafka's brokers each had their own retention";
        } else if file.is_none() && !cluster.contains_key("log.retention.ms") {
            unknown = vec!["retention.ms"];
            why_unknown = "no --config names the server.properties with Kafka's retention";
        }
        Ok(Self {
            from_file: from_file.collect(),
            unknown,
            why_unknown,
            is_policy_unknown: file.is_none() && !cluster.contains_key("log.cleanup.policy"),
        })
    }

    /// Checks a topic that Kafka has compacted. If only Kafka's `server.properties` can have asked for that, the topic
    /// would get the policy `delete` here, and could lose the latest records of its keys.
    pub fn check_compacted(&self, topic: &str, overrides: &Overrides) -> Result<()> {
        if self.is_policy_unknown && !overrides.contains_key("cleanup.policy") {
            return Err(ImportError::Refused(format!(
                "Kafka has compacted {topic}, which has no cleanup.policy of its own; name Kafka's server.properties with --config"
            )));
        }
        Ok(())
    }

    /// Adds the default retention to a topic's `overrides`, where the topic has no value of its own. A limit that is
    /// unknown is set to -1, which means unlimited. `defaults` are the settings of a node that is started with none.
    pub fn apply(&self, topic: &str, overrides: &mut Overrides, defaults: &Settings, report: &mut Report) {
        let unknown: Vec<_> = self
            .unknown
            .iter()
            .filter(|name| !overrides.contains_key(**name))
            .collect();
        for (name, value) in &self.from_file {
            overrides.entry(name.clone()).or_insert_with(|| value.clone());
        }
        if !unknown.is_empty() && TopicSettings::new(defaults, overrides).deletes {
            overrides.extend(
                unknown
                    .into_iter()
                    .map(|name| (name.to_string(), "-1".to_owned())),
            );
            let why = self.why_unknown;
            report.warn(
                format!("{why}, so topics keep their records until you set their retention.ms"),
                topic,
            );
        }
    }
}

/// Reads the retention settings from Kafka's `server.properties`. Other lines are ignored, so that the file may hold
/// settings that a node would refuse.
fn read_retention_settings(path: &Path) -> Result<Settings> {
    let mut properties = read_properties(path).map_err(|error| ImportError::Refused(error.to_string()))?;
    let mut settings = Settings::default();
    // The file must look like a broker's. Any other file would be taken to leave retention at the default of seven
    // days, and older records would be deleted.
    let is_broker_property = |line: &Property| {
        is_about_retention(&line.name) || line.name == "process.roles" && line.value.contains("broker")
    };
    if !properties.iter().any(is_broker_property) {
        return Err(ImportError::Refused(format!(
            "{} has no retention setting and no process.roles=broker; name the server.properties of a broker",
            path.display()
        )));
    }
    properties.sort_by_key(|property| spelling::precedence(&property.name));
    for property in properties
        .iter()
        .filter(|property| is_about_retention(&property.name))
    {
        spelling::assign(&mut settings, &property.name, &property.value)
            .map_err(|error| ImportError::Refused(property.error(error).to_string()))?;
    }
    Ok(settings)
}
