//! Makes each topic keep its records for as long as it did in Kafka, also on a node that is started with no settings.
//!
//! Kafka's log directories do not hold what its `server.properties` said. Where that is not known, nothing is deleted.

use std::path::Path;

use super::kraft::{BROKER_RESOURCE, Metadata};
use super::{ImportError, Report, Result};
use crate::config::{
    Overrides, Property, Setting, Settings, TOPIC_SETTINGS, TopicSettings, read_properties, spelling,
};
use crate::protocol::ids::BrokerId;

/// The topic settings that decide when a record is deleted.
const RETENTION_SETTINGS: [&str; 5] =
    ["cleanup.policy", "delete.retention.ms", "min.compaction.lag.ms", "retention.bytes", "retention.ms"];
const OTHER_SPELLINGS: [&str; 2] = ["log.retention.hours", "log.retention.minutes"];

/// Each as a topic's name for it and a broker's.
fn retention_settings() -> impl Iterator<Item = (&'static str, &'static str)> {
    TOPIC_SETTINGS.iter().copied().filter(|(name, _)| RETENTION_SETTINGS.contains(name))
}

fn is_about_retention(broker_name: &str) -> bool {
    OTHER_SPELLINGS.contains(&broker_name) || retention_settings().any(|(_, known)| known == broker_name)
}

/// What held for a topic that had no retention settings of its own.
pub struct DefaultRetention {
    /// Topic settings that stand for the lines of `server.properties` that change a default.
    from_file: Overrides,
    /// The limits that cannot be known, and why.
    unknown: Vec<&'static str>,
    why_unknown: &'static str,
}

impl DefaultRetention {
    /// `cluster` has the broker settings that are imported. They beat the file, as they did in Kafka.
    pub fn new(
        file: Option<&Path>,
        cluster: &Overrides,
        metadata: &Metadata,
        brokers: &[BrokerId],
    ) -> Result<Self> {
        let started = file.map(read).transpose().map_err(ImportError::Refused)?.unwrap_or_default();
        let not_altered = retention_settings().filter(|(_, broker_name)| !cluster.contains_key(*broker_name));
        let from_file = not_altered.filter_map(|(name, broker_name)| {
            let setting = Setting::named(broker_name).ok()?;
            let value = setting.value_in(&started);
            (value != setting.default).then(|| (name.to_owned(), setting.show(value)))
        });
        let has_own_retention = |broker: &BrokerId| {
            let own = metadata.settings.get(&(BROKER_RESOURCE, broker.to_string()));
            own.is_some_and(|own| own.keys().any(|name| is_about_retention(name)))
        };
        let (unknown, why_unknown) = if brokers.len() > 1 && brokers.iter().any(has_own_retention) {
            (vec!["retention.bytes", "retention.ms"], "Kafka's brokers each had their own retention")
        } else if file.is_none() && !cluster.contains_key("log.retention.ms") {
            (vec!["retention.ms"], "no --config names the server.properties with Kafka's retention")
        } else {
            Default::default()
        };
        Ok(Self { from_file: from_file.collect(), unknown, why_unknown })
    }

    /// Adds to a topic's own settings. `defaults` are those of a node that is started with none.
    pub fn apply(&self, topic: &str, own: &mut Overrides, defaults: &Settings, report: &mut Report) {
        let unknown: Vec<_> = self.unknown.iter().filter(|name| !own.contains_key(**name)).collect();
        for (name, value) in &self.from_file {
            own.entry(name.clone()).or_insert_with(|| value.clone());
        }
        if !unknown.is_empty() && TopicSettings::new(defaults, own).deletes {
            own.extend(unknown.into_iter().map(|name| (name.to_string(), "-1".to_owned())));
            let why = self.why_unknown;
            report
                .warn(format!("{why}, so topics keep their records until you set their retention.ms"), topic);
        }
    }
}

/// Reads only the lines about retention, so that the file may hold others that a node would refuse.
fn read(path: &Path) -> std::result::Result<Settings, String> {
    let mut properties = read_properties(path)?;
    let mut settings = Settings::default();
    // Another file would pass for one that leaves retention at seven days, and older records would be deleted.
    let is_of_broker = |line: &Property| {
        is_about_retention(&line.name) || line.name == "process.roles" && line.value.contains("broker")
    };
    if !properties.iter().any(is_of_broker) {
        return Err(format!(
            "{} has no retention setting and no process.roles=broker; name the server.properties of a broker",
            path.display()
        ));
    }
    properties.sort_by_key(|property| spelling::precedence(&property.name));
    for property in properties.iter().filter(|property| is_about_retention(&property.name)) {
        spelling::assign(&mut settings, &property.name, &property.value)
            .map_err(|error| property.error(error))?;
    }
    Ok(settings)
}
