//! Decides AlterConfigs, which replaces all the settings of a resource, and IncrementalAlterConfigs, which changes
//! some.

use std::collections::BTreeSet;

use super::{Operation, Proposal, check_topic_name, internal_topics};
use crate::config::{
    DEAD_LETTER_TOPIC, DescribedSetting, Kind, Overrides, SettingError, SourcedValue, TopicSettings,
    check_broker_override, check_group_override, check_group_timeouts, check_topic_override,
};
use crate::metadata::{BrokerOverrides, GroupOverrides, Override, TopicOverrides};
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::config_operation::{APPEND, DELETE, SET, SUBTRACT};
use crate::protocol::wire::{
    AlterConfigsRequest, AlterConfigsResponse, AlteredResource, ApiError, ConfigChange, ErrorCode,
    IncrementalAlterConfigsRequest, ResourceToChange, resource_type,
};
use crate::util::lists::repeated;
use crate::util::text::items;

/// The most groups that have settings of their own, and the longest id of such a group. Every node holds them all in
/// memory.
const MAX_GROUPS_WITH_SETTINGS: usize = 100_000;
const MAX_GROUP_ID_BYTES: usize = 1024;

impl Operation for AlterConfigsRequest {
    type Reply = AlterConfigsResponse;

    fn decide(self, proposal: &mut Proposal<'_>) -> AlterConfigsResponse {
        let resources = self.resources.into_iter().map(|resource| ResourceToChange {
            resource_type: resource.resource_type,
            resource_name: resource.resource_name,
            configs: (resource.configs.into_iter())
                .map(|config| ConfigChange {
                    name: config.name,
                    config_operation: SET,
                    value: config.value,
                })
                .collect(),
        });
        alter_all(
            &resources.collect::<Vec<_>>(),
            UnnamedSettings::Reset,
            self.validate_only,
            proposal,
        )
    }
}

impl Operation for IncrementalAlterConfigsRequest {
    type Reply = AlterConfigsResponse;

    fn decide(self, proposal: &mut Proposal<'_>) -> AlterConfigsResponse {
        alter_all(
            &self.resources,
            UnnamedSettings::Keep,
            self.validate_only,
            proposal,
        )
    }
}

/// Says what happens to the settings of a resource that the request does not name.
#[derive(Clone, Copy)]
enum UnnamedSettings {
    /// They return to their defaults, as in AlterConfigs.
    Reset,
    /// They stay as they are, as in IncrementalAlterConfigs.
    Keep,
}

impl UnnamedSettings {
    /// Returns the settings to which the request's changes are applied.
    fn starting_point(self, current: &Overrides) -> Overrides {
        match self {
            Self::Reset => Overrides::new(),
            Self::Keep => current.clone(),
        }
    }
}

fn alter_all(
    resources: &[ResourceToChange],
    unnamed: UnnamedSettings,
    validate_only: bool,
    proposal: &mut Proposal<'_>,
) -> AlterConfigsResponse {
    let duplicates = repeated(
        resources
            .iter()
            .map(|resource| (resource.resource_type, &resource.resource_name)),
    );
    let mut answered = BTreeSet::new();
    let mut responses = Vec::new();
    for resource in resources {
        let key = (resource.resource_type, &resource.resource_name);
        if answered.insert(key) {
            let error = match duplicates.contains(&key) {
                true => {
                    Some(ErrorCode::INVALID_REQUEST.because("the request names this resource more than once"))
                }
                false => alter(resource, unnamed, proposal).err(),
            };
            let (error_code, error_message) = ApiError::parts(error);
            responses.push(AlteredResource {
                error_code,
                error_message,
                resource_type: resource.resource_type,
                resource_name: resource.resource_name.clone(),
            });
        }
    }
    if validate_only {
        proposal.records.clear();
    }
    AlterConfigsResponse {
        throttle_time_ms: 0,
        responses,
    }
}

fn alter(
    resource: &ResourceToChange,
    unnamed: UnnamedSettings,
    proposal: &mut Proposal<'_>,
) -> Result<(), ApiError> {
    match resource.resource_type {
        resource_type::TOPIC => alter_topic(resource, unnamed, proposal),
        resource_type::BROKER => alter_broker(resource, unnamed, proposal),
        resource_type::GROUP => alter_group(resource, unnamed, proposal),
        other => {
            Err(ErrorCode::INVALID_REQUEST
                .because(format!("resources of type {other} have no settings here")))
        }
    }
}

fn alter_topic(
    resource: &ResourceToChange,
    unnamed: UnnamedSettings,
    proposal: &mut Proposal<'_>,
) -> Result<(), ApiError> {
    let name = resource.resource_name.as_str();
    let layers = proposal.layers();
    let defaults = layers.describe_topic(&Overrides::new());
    // The changes are checked before the topic is, because Kafka reports an invalid change ahead of a missing topic.
    let topic = proposal.draft.topics.get(name);
    let before = topic
        .map(|topic| unnamed.starting_point(&topic.overrides))
        .unwrap_or_default();
    let overrides = apply_changes(before, &resource.configs, &defaults, check_topic_override)?;
    if name.is_empty() {
        return Err(ErrorCode::INVALID_REQUEST.because("the defaults for topics are broker settings"));
    }
    check_topic_name(name)?;
    let unknown = || ErrorCode::UNKNOWN_TOPIC_OR_PARTITION.because(format!("there is no topic '{name}'"));
    let topic = topic.ok_or_else(unknown)?;
    TopicSettings::new(&layers.settings(), &overrides).check()?;
    proposal.check_tiering(&topic.overrides, &overrides)?;
    internal_topics::check_overrides(topic, &overrides)?;
    proposal.add(TopicOverrides {
        id: topic.id,
        settings: Override::list(&overrides),
    });
    // Even with an empty edit, `change_topic` runs `ReplicationSettings::reconcile` on each partition, so that a new
    // `min.insync.replicas` or `unclean.leader.election.enable` takes effect at once.
    proposal.change_topic(&proposal.draft.topics[name].clone(), |_, _| {});
    Ok(())
}

/// Alters the settings of the whole node of which the named broker is a shard. An empty name stands for the cluster.
fn alter_broker(
    resource: &ResourceToChange,
    unnamed: UnnamedSettings,
    proposal: &mut Proposal<'_>,
) -> Result<(), ApiError> {
    let name = resource.resource_name.as_str();
    let image = &proposal.draft;
    let broker = name
        .parse()
        .ok()
        .map(BrokerId)
        .filter(|&broker| image.has_broker(broker));
    let node = broker.and_then(BrokerId::split).map(|(node, _)| node);
    if node.is_none() && !name.is_empty() {
        return Err(ErrorCode::INVALID_REQUEST.because(format!("there is no broker '{name}'")));
    }
    let defaults = proposal.layers().describe_topic(&Overrides::new());
    let before = unnamed.starting_point(image.broker_overrides(node));
    let overrides = apply_changes(before, &resource.configs, &defaults, check_broker_override)?;
    proposal.add(BrokerOverrides {
        node,
        settings: Override::list(&overrides),
    });
    // The defaults of `min.insync.replicas` or `unclean.leader.election.enable` may have changed.
    proposal.reconcile_affected_topics(|partition| partition.replicas.len() > 1 || !partition.has_leader());
    Ok(())
}

/// Alters the settings of a group. As in Kafka, the group need not exist, and its settings outlast it.
fn alter_group(
    resource: &ResourceToChange,
    unnamed: UnnamedSettings,
    proposal: &mut Proposal<'_>,
) -> Result<(), ApiError> {
    let id = resource.resource_name.as_str();
    let (image, broker) = (&proposal.draft, proposal.settings);
    if !(1..=MAX_GROUP_ID_BYTES).contains(&id.len()) {
        return Err(ErrorCode::INVALID_REQUEST.because(format!(
            "the id of a group with settings must have from 1 to {MAX_GROUP_ID_BYTES} bytes"
        )));
    }
    let before = image.overrides_of_group(id);
    let check = |name: &str, value: &str| check_group_override(broker, name, value);
    let overrides = apply_changes(unnamed.starting_point(before), &resource.configs, &[], check)?;
    check_group_timeouts(broker, &overrides)?;
    if let Some(name) = overrides.get(DEAD_LETTER_TOPIC).filter(|name| !name.is_empty()) {
        check_topic_name(name).map_err(|error| {
            ErrorCode::INVALID_CONFIG.because(format!("{DEAD_LETTER_TOPIC} is wrong: {}", error.reason))
        })?;
    }
    if overrides == *before {
        return Ok(());
    }
    if !image.has_share_groups() {
        return Err(ErrorCode::INVALID_REQUEST.because(
            "groups can have settings only once every node of the cluster has been upgraded and has run",
        ));
    }
    if before.is_empty() && image.group_overrides.len() >= MAX_GROUPS_WITH_SETTINGS {
        return Err(ErrorCode::POLICY_VIOLATION.because(format!(
            "at most {MAX_GROUPS_WITH_SETTINGS} groups may have settings; delete those of groups that are not in use"
        )));
    }
    proposal.add(GroupOverrides {
        group_id: id.to_owned(),
        settings: Override::list(&overrides),
    });
    Ok(())
}

/// Returns `overrides` with `changes` applied. `check` validates a setting's new value, and returns the form to store.
fn apply_changes(
    mut overrides: Overrides,
    changes: &[ConfigChange],
    defaults: &[DescribedSetting],
    check: impl Fn(&str, &str) -> Result<String, SettingError>,
) -> Result<Overrides, ApiError> {
    let refuse = |reason: String| ErrorCode::INVALID_REQUEST.because(reason);
    if let Some(name) = repeated(changes.iter().map(|change| &change.name)).first() {
        return Err(refuse(format!("the request names {name} more than once")));
    }
    for ConfigChange {
        name,
        config_operation,
        value,
    } in changes
    {
        if *config_operation == DELETE {
            overrides.remove(name);
            continue;
        }
        let value = value
            .as_deref()
            .ok_or_else(|| refuse(format!("{name} has no value")))?;
        let value = match *config_operation {
            SET => value.to_owned(),
            APPEND | SUBTRACT => {
                let default = default_of_list(name, defaults)?;
                let given: BTreeSet<_> = items(value).collect();
                let mut list: Vec<_> = items(overrides.get(name).unwrap_or(default))
                    .filter(|item| !given.contains(item))
                    .collect();
                if *config_operation == APPEND {
                    list.extend(items(value));
                }
                list.join(",")
            }
            other => return Err(refuse(format!("{other} is not an operation on a setting"))),
        };
        overrides.insert(name.clone(), check(name, &value)?);
    }
    Ok(overrides)
}

/// Returns the default value of a setting that is a list. `name` may be its name as a topic setting or as a broker
/// setting.
fn default_of_list<'a>(name: &str, defaults: &'a [DescribedSetting]) -> Result<&'a String, ApiError> {
    for setting in defaults.iter().filter(|setting| setting.kind == Kind::List) {
        let SourcedValue {
            name: broker_setting_name,
            value: default,
            ..
        } = &setting.sources[0];
        if setting.name == name || *broker_setting_name == name {
            return Ok(default);
        }
    }
    Err(ErrorCode::INVALID_CONFIG.because(format!("{name} is not a list")))
}

impl From<SettingError> for ApiError {
    fn from(error: SettingError) -> Self {
        let is_fixed = matches!(error, SettingError::NotAlterable(_));
        let code = if is_fixed {
            ErrorCode::INVALID_REQUEST
        } else {
            ErrorCode::INVALID_CONFIG
        };
        code.because(error.to_string())
    }
}
