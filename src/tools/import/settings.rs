//! Chooses which of Kafka's dynamic settings are imported, and warns of the metadata that is left out.

use std::collections::BTreeSet;

use super::Report;
use super::kraft::{BROKER_RESOURCE, Metadata, TOPIC_RESOURCE, Unsupported};
use crate::config::{
    Overrides, REMOTE_STORAGE_ENABLE, SettingError, Settings, check_broker_override, check_group_override,
    check_topic_override, is_tiered,
};
use crate::metadata::{GroupOverrides, Override, Record};
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::resource_type::GROUP;

/// Validates a setting's name and value, and returns the value to store.
type CheckOverride = fn(&str, &str) -> Result<String, SettingError>;

/// Returns the settings in `given` that Raudal accepts, and warns of the others. The warning never shows the value of a
/// setting that Raudal lacks, because that may be a password.
fn supported(given: &Overrides, check: CheckOverride, owner: &str, report: &mut Report) -> Overrides {
    let checked = given.iter().filter_map(|(name, value)| {
        let stored = check(name, value)
            .inspect_err(|error| report.warn(format!("left out a setting, since {error}"), owner));
        Some((name.clone(), stored.ok()?))
    });
    checked.collect()
}

/// Returns the settings of one topic that are imported.
pub fn topic_overrides(metadata: &Metadata, name: &str, report: &mut Report) -> Overrides {
    let given = metadata.settings.get(&(TOPIC_RESOURCE, name.to_owned()));
    let mut overrides = given
        .map(|given| supported(given, check_topic_override, name, report))
        .unwrap_or_default();
    // Kafka's remote segments are not imported, and the new node may have no object store.
    if is_tiered(&overrides) {
        overrides.remove(REMOTE_STORAGE_ENABLE);
        report.warn(
            format!("left out {REMOTE_STORAGE_ENABLE}; set it again on a node with --object-store"),
            name,
        );
    }
    overrides
}

/// Returns the broker settings that are imported: the cluster-wide ones, and the broker's own if only one broker is
/// imported. That broker's values then apply to the whole cluster, so that nodes added later treat its topics in the
/// same way.
pub fn broker_overrides(metadata: &Metadata, brokers: &[BrokerId], report: &mut Report) -> Overrides {
    let mut kept = Overrides::new();
    for ((kind, name), given) in metadata.settings.iter().filter(|(_, given)| !given.is_empty()) {
        match (*kind, brokers) {
            (TOPIC_RESOURCE | GROUP, _) => {}
            (BROKER_RESOURCE, _) if name.is_empty() => {
                kept = supported(given, check_broker_override, "the cluster", report);
                // Kafka stores `min.insync.replicas=1` without being asked. If that value were imported, it would
                // override the default of 2 that Raudal gives a cluster of three nodes.
                kept.retain(|name, value| (name.as_str(), value.as_str()) != ("min.insync.replicas", "1"));
            }
            (BROKER_RESOURCE, [only]) if *name == only.to_string() => {
                kept.extend(supported(
                    given,
                    check_broker_override,
                    &format!("broker {name}"),
                    report,
                ));
            }
            (BROKER_RESOURCE, _) => report.warn("left out the settings of single brokers", name),
            _ => report.warn(
                "left out the settings of what is not a topic, a group or a broker",
                name,
            ),
        }
    }
    kept
}

/// Returns the records for the settings of groups.
pub fn group_records(metadata: &Metadata, report: &mut Report) -> Vec<Record> {
    let check: CheckOverride = |name, value| check_group_override(&Settings::default(), name, value);
    let mut records = Vec::new();
    for ((_, id), given) in metadata.settings.iter().filter(|((kind, _), _)| *kind == GROUP) {
        let settings = Override::list(&supported(given, check, &format!("group {id}"), report));
        let group_id = id.clone();
        records.extend((!settings.is_empty()).then(|| GroupOverrides { group_id, settings }.into()));
    }
    records
}

/// Warns of the delegation tokens and the unknown records in Kafka's metadata.
pub fn warn_of_unsupported(metadata: &Metadata, report: &mut Report) {
    let distinct: BTreeSet<_> = metadata
        .unsupported
        .iter()
        .map(|((kind, _), description)| (kind, description))
        .collect();
    for (kind, description) in distinct {
        let problem = match kind {
            Unsupported::DelegationToken => "left out delegation tokens, which Raudal lacks",
            Unsupported::UnknownRecord => "left out metadata records that Kafka 4.4 does not have",
        };
        report.warn(problem, description);
    }
}
