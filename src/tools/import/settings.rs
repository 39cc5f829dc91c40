//! Chooses which of Kafka's stored settings are carried over, and tells of all else that its metadata holds.

use std::collections::BTreeSet;

use super::Report;
use super::kraft::{BROKER_RESOURCE, Foreign, Metadata, TOPIC_RESOURCE};
use crate::config::{Overrides, SettingError, check_broker_override, check_topic_override};
use crate::protocol::ids::BrokerId;

const GROUP_RESOURCE: i8 = 32;

type Check = fn(&str, &str) -> Result<String, SettingError>;

/// The value of a setting that Raudal lacks is never shown, since it may be a password.
fn supported(given: &Overrides, check: Check, owner: &str, report: &mut Report) -> Overrides {
    let checked = given.iter().filter_map(|(name, value)| {
        let stored = check(name, value)
            .inspect_err(|error| report.warn(format!("left out a setting, since {error}"), owner));
        Some((name.clone(), stored.ok()?))
    });
    checked.collect()
}

pub fn of_topic(metadata: &Metadata, name: &str, report: &mut Report) -> Overrides {
    let given = metadata.settings.get(&(TOPIC_RESOURCE, name.to_owned()));
    given.map(|given| supported(given, check_topic_override, name, report)).unwrap_or_default()
}

/// What was altered for the whole cluster, and for the only broker if there is just one. That broker's own
/// values then hold for the cluster, so that nodes that are added later treat its topics alike.
pub fn of_brokers(metadata: &Metadata, brokers: &[BrokerId], report: &mut Report) -> Overrides {
    let mut kept = Overrides::new();
    for ((kind, name), given) in metadata.settings.iter().filter(|(_, given)| !given.is_empty()) {
        match (*kind, brokers) {
            (TOPIC_RESOURCE, _) => {}
            (BROKER_RESOURCE, _) if name.is_empty() => {
                kept = supported(given, check_broker_override, "the cluster", report);
                // Kafka stores this by itself. Kept, it would hold a cluster of three below its default of 2.
                kept.retain(|name, value| (name.as_str(), value.as_str()) != ("min.insync.replicas", "1"));
            }
            (BROKER_RESOURCE, [only]) if *name == only.to_string() => {
                kept.extend(supported(given, check_broker_override, &format!("broker {name}"), report));
            }
            (BROKER_RESOURCE, _) => report.warn("left out the settings of single brokers", name),
            (GROUP_RESOURCE, _) => report.warn("left out the settings of groups, which Raudal lacks", name),
            _ => report.warn("left out the settings of what is neither a topic nor a broker", name),
        }
    }
    kept
}

pub fn warn_of_the_rest(metadata: &Metadata, report: &mut Report) {
    let distinct: BTreeSet<_> =
        metadata.foreign.iter().map(|((kind, _), description)| (kind, description)).collect();
    for (kind, description) in distinct {
        let problem = match kind {
            Foreign::Token => "left out delegation tokens, which Raudal lacks",
            Foreign::UnknownRecord => "left out metadata records that Kafka 4.4 does not have",
        };
        report.warn(problem, description);
    }
}
