//! Decides AlterConfigs, which replaces all of a resource's values, and IncrementalAlterConfigs.

use std::collections::BTreeSet;

use super::{Operation, Proposal, check_topic_name, internal_topics};
use crate::config::{
    Described, Kind, Overrides, SettingError, TopicSettings, check_broker_override, check_topic_override,
};
use crate::metadata::{BrokerOverrides, Override, TopicOverrides};
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::config_operation::{APPEND, DELETE, SET, SUBTRACT};
use crate::protocol::wire::{
    AlterConfigsRequest, AlterConfigsResponse, AlteredResource, ApiError, ConfigChange, ErrorCode,
    IncrementalAlterConfigsRequest, ResourceToChange, resource_type,
};
use crate::util::lists::repeated;
use crate::util::text::items;

impl Operation for AlterConfigsRequest {
    type Reply = AlterConfigsResponse;

    fn decide(self, proposal: &mut Proposal<'_>) -> AlterConfigsResponse {
        let resources = self.resources.into_iter().map(|resource| ResourceToChange {
            resource_type: resource.resource_type,
            resource_name: resource.resource_name,
            configs: (resource.configs.into_iter())
                .map(|config| ConfigChange { name: config.name, config_operation: SET, value: config.value })
                .collect(),
        });
        alter_all(&resources.collect::<Vec<_>>(), false, self.validate_only, proposal)
    }
}

impl Operation for IncrementalAlterConfigsRequest {
    type Reply = AlterConfigsResponse;

    fn decide(self, proposal: &mut Proposal<'_>) -> AlterConfigsResponse {
        alter_all(&self.resources, true, self.validate_only, proposal)
    }
}

fn alter_all(
    resources: &[ResourceToChange],
    keeps_others: bool,
    validate_only: bool,
    proposal: &mut Proposal<'_>,
) -> AlterConfigsResponse {
    let twice = repeated(resources.iter().map(|resource| (resource.resource_type, &resource.resource_name)));
    let mut answered = BTreeSet::new();
    let mut responses = Vec::new();
    for resource in resources {
        let key = (resource.resource_type, &resource.resource_name);
        if answered.insert(key) {
            let error = match twice.contains(&key) {
                true => {
                    Some(ErrorCode::INVALID_REQUEST.because("the request names this resource more than once"))
                }
                false => alter(resource, keeps_others, proposal).err(),
            };
            let (error_code, error_message) = ApiError::parts(error);
            responses.push(AlteredResource {
                error_code,
                error_message,
                resource_type: key.0,
                resource_name: key.1.clone(),
            });
        }
    }
    if validate_only {
        proposal.records.clear();
    }
    AlterConfigsResponse { throttle_time_ms: 0, responses }
}

fn alter(
    resource: &ResourceToChange,
    keeps_others: bool,
    proposal: &mut Proposal<'_>,
) -> Result<(), ApiError> {
    let name = resource.resource_name.as_str();
    let image = &proposal.draft;
    let layers = proposal.layers();
    let kept = |overrides: &Overrides| if keeps_others { overrides.clone() } else { Overrides::new() };
    let defaults = layers.describe_topic(&Overrides::new());
    match resource.resource_type {
        resource_type::TOPIC => {
            // As in Kafka, a fault in the changes is named before a missing topic.
            let topic = image.topics.get(name);
            let before = topic.map(|topic| kept(&topic.overrides)).unwrap_or_default();
            let overrides = change(before, &resource.configs, &defaults, check_topic_override)?;
            if name.is_empty() {
                return Err(ErrorCode::INVALID_REQUEST.because("the defaults for topics are broker settings"));
            }
            check_topic_name(name)?;
            let unknown =
                || ErrorCode::UNKNOWN_TOPIC_OR_PARTITION.because(format!("there is no topic '{name}'"));
            let topic = topic.ok_or_else(unknown)?;
            TopicSettings::new(&layers.settings(), &overrides).check()?;
            internal_topics::check_overrides(topic, &overrides)?;
            proposal.add(TopicOverrides { id: topic.id, settings: Override::list(&overrides) });
            proposal.change_topic(&proposal.draft.topics[name].clone(), |_, _| {});
        }
        resource_type::BROKER => {
            let broker = name.parse().ok().map(BrokerId).filter(|&broker| image.has_broker(broker));
            let node = broker.and_then(BrokerId::split).map(|(node, _)| node);
            if node.is_none() && !name.is_empty() {
                return Err(ErrorCode::INVALID_REQUEST.because(format!("there is no broker '{name}'")));
            }
            let overrides = change(
                kept(image.broker_overrides(node)),
                &resource.configs,
                &defaults,
                check_broker_override,
            )?;
            proposal.add(BrokerOverrides { node, settings: Override::list(&overrides) });
            proposal.change_all(|partition| partition.replicas.len() > 1, |_, _| {});
        }
        other => {
            return Err(ErrorCode::INVALID_REQUEST
                .because(format!("resources of type {other} have no settings here")));
        }
    }
    Ok(())
}

fn change(
    mut overrides: Overrides,
    changes: &[ConfigChange],
    defaults: &[Described],
    check: fn(&str, &str) -> Result<String, SettingError>,
) -> Result<Overrides, ApiError> {
    let refuse = |reason: String| ErrorCode::INVALID_REQUEST.because(reason);
    if let Some(name) = repeated(changes.iter().map(|change| &change.name)).first() {
        return Err(refuse(format!("the request names {name} more than once")));
    }
    for ConfigChange { name, config_operation, value } in changes {
        if *config_operation == DELETE {
            overrides.remove(name);
            continue;
        }
        let value = value.as_deref().ok_or_else(|| refuse(format!("{name} has no value")))?;
        let value = match *config_operation {
            SET => value.to_owned(),
            APPEND | SUBTRACT => {
                let is_named = |list: &&Described| list.name == name || list.sources[0].1 == name;
                let Some(list) = defaults.iter().filter(|setting| setting.kind == Kind::List).find(is_named)
                else {
                    return Err(ErrorCode::INVALID_CONFIG.because(format!("{name} is not a list")));
                };
                let given: BTreeSet<_> = items(value).collect();
                let others = items(overrides.get(name).unwrap_or(&list.sources[0].2))
                    .filter(|item| !given.contains(item));
                let added = items(value).filter(|_| *config_operation == APPEND);
                others.chain(added).collect::<Vec<_>>().join(",")
            }
            other => return Err(refuse(format!("{other} is not an operation on a setting"))),
        };
        overrides.insert(name.clone(), check(name, &value)?);
    }
    Ok(overrides)
}

impl From<SettingError> for ApiError {
    fn from(error: SettingError) -> Self {
        let is_fixed = matches!(error, SettingError::Fixed(_));
        (if is_fixed { ErrorCode::INVALID_REQUEST } else { ErrorCode::INVALID_CONFIG })
            .because(error.to_string())
    }
}
