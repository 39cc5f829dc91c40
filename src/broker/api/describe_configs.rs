//! DescribeConfigs lists the settings of topics, of groups and of this node, each with the source of its value.

use std::collections::BTreeSet;

use super::broker_loggers;
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::config::{DescribedSetting, Source, SourcedValue, StartupSetting};
use crate::metadata::controller::check_topic_name;
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::{
    ApiError, ConfigResource, ConfigSynonym, DescribeConfigsRequest, DescribeConfigsResponse,
    DescribedConfig, DescribedResource, ErrorCode, resource_type,
};
use crate::runtime::env::Env;

const RACK: &str = "broker.rack";

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: DescribeConfigsRequest,
    context: &RequestContext<'_, E>,
) -> Result<DescribeConfigsResponse, CloseReason> {
    let mut results = Vec::new();
    let mut is_too_large = false;
    // A repeated resource is described only once. Otherwise a small request could ask for a huge response.
    let mut answered = BTreeSet::new();
    for resource in &request.resources {
        if !answered.insert((resource.resource_type, &resource.resource_name)) {
            continue;
        }
        let described = if is_too_large {
            Err(too_large())
        } else {
            describe_resource(shard, resource, &request)
        };
        // The description of one resource is small, so it is safe to build it first and charge for it afterwards.
        let bytes = described.iter().flatten().map(memory_bytes).sum();
        let (configs, error) = match context.charge_memory(bytes).await {
            Ok(()) => described.map_or_else(|error| (vec![], Some(error)), |configs| (configs, None)),
            Err(CloseReason::TooLarge(_)) => {
                is_too_large = true;
                (vec![], Some(too_large()))
            }
            Err(other) => return Err(other),
        };
        let (error_code, error_message) = ApiError::parts(error);
        results.push(DescribedResource {
            error_code,
            error_message,
            resource_type: resource.resource_type,
            resource_name: resource.resource_name.clone(),
            configs,
        });
        E::yield_if_needed().await;
    }
    Ok(DescribeConfigsResponse {
        throttle_time_ms: 0,
        results,
    })
}

fn too_large() -> ApiError {
    ErrorCode::POLICY_VIOLATION
        .because("the reply has reached raudal.handling.max.bytes; describe fewer resources at once")
}

/// Returns the memory that one setting takes. Each string counts twice, because it is held both in the response and in
/// the response's encoding.
fn memory_bytes(config: &DescribedConfig) -> usize {
    let text = |name: &str, value: &Option<String>| 2 * (name.len() + value.as_ref().map_or(0, String::len));
    let synonyms = config
        .synonyms
        .iter()
        .map(|synonym| size_of_val(synonym) + text(&synonym.name, &synonym.value));
    size_of_val(config)
        + text(&config.name, &config.value)
        + text("", &config.documentation)
        + synonyms.sum::<usize>()
}

/// Describes the settings that the request lists for `resource`, or all of the resource's settings if it lists none.
fn describe_resource<E: Env>(
    shard: &Shard<E>,
    resource: &ConfigResource,
    request: &DescribeConfigsRequest,
) -> Result<Vec<DescribedConfig>, ApiError> {
    if resource.resource_type == resource_type::BROKER_LOGGER {
        return broker_loggers::describe(shard, resource);
    }
    let settings = settings_of(shard, resource)?;
    let keys = resource.configuration_keys.as_deref().unwrap_or_default();
    let is_asked = |name: &str| keys.is_empty() || keys.iter().any(|key| key == name);
    let asked = settings.iter().filter(|setting| is_asked(setting.name));
    let mut configs: Vec<_> = asked.map(|setting| describe(setting, request)).collect();
    if resource.resource_type == resource_type::BROKER && !resource.resource_name.is_empty() {
        let is_new = |name: &str| settings.iter().all(|setting| setting.name != name);
        let others = startup_configs(shard, request);
        configs.extend(others.filter(|config| is_asked(&config.name) && is_new(&config.name)));
    }
    Ok(configs)
}

/// Describes the node's rack, and what else it took from its configuration besides the table of broker settings.
fn startup_configs<E: Env>(
    shard: &Shard<E>,
    request: &DescribeConfigsRequest,
) -> impl Iterator<Item = DescribedConfig> {
    let describe = |name: &str, value: Option<String>, source: Source, is_sensitive| {
        let synonym = ConfigSynonym {
            name: name.to_owned(),
            value: value.clone(),
            source: source as i8,
        };
        let has_synonym = request.include_synonyms && source != Source::Default;
        DescribedConfig {
            name: name.to_owned(),
            value,
            read_only: true,
            config_source: source as i8,
            is_sensitive,
            synonyms: has_synonym.then_some(synonym).into_iter().collect(),
            config_type: StartupSetting::type_code(name),
            documentation: None,
        }
    };
    let image = shard.metadata.published_image();
    let rack = image
        .nodes
        .get(&shard.config.node_id)
        .and_then(|node| node.reported_rack());
    let source = if rack.is_some() {
        Source::Broker
    } else {
        Source::Default
    };
    let rack = describe(RACK, rack, source, false);
    let others = shard
        .config
        .startup_settings
        .iter()
        .filter(|setting| setting.name != RACK);
    let others = others.map(move |StartupSetting { name, value, .. }| {
        describe(name, value.clone(), Source::Broker, value.is_none())
    });
    others.chain([rack])
}

/// Returns all the settings of a topic, of a group, of one of this node's brokers, or, for an empty broker name, the
/// cluster's defaults.
fn settings_of<E: Env>(
    shard: &Shard<E>,
    resource: &ConfigResource,
) -> Result<Vec<DescribedSetting>, ApiError> {
    let name = resource.resource_name.as_str();
    let image = shard.metadata.published_image();
    let layers = image.layers(shard.config.node_id, &shard.config.settings);
    match resource.resource_type {
        resource_type::TOPIC => {
            check_topic_name(name)?;
            let unknown =
                || ErrorCode::UNKNOWN_TOPIC_OR_PARTITION.because(format!("there is no topic '{name}'"));
            Ok(layers.describe_topic(&image.topics.get(name).ok_or_else(unknown)?.overrides))
        }
        resource_type::GROUP if name.is_empty() => {
            Err(ErrorCode::INVALID_REQUEST.because("the group id is empty"))
        }
        resource_type::GROUP => Ok(layers.describe_group(image.overrides_of_group(name))),
        resource_type::BROKER if name.is_empty() => Ok(layers.describe_cluster()),
        resource_type::BROKER => match name.parse().ok().map(BrokerId).filter(|id| image.has_broker(*id)) {
            Some(broker)
                if broker
                    .split()
                    .is_some_and(|(node, _)| node == shard.config.node_id) =>
            {
                Ok(layers.describe_broker(&shard.config, broker))
            }
            _ => Err(ErrorCode::INVALID_REQUEST.because(format!("'{name}' is not a broker of this node"))),
        },
        other => {
            Err(ErrorCode::INVALID_REQUEST
                .because(format!("resources of type {other} have no settings here")))
        }
    }
}

/// Converts a setting for the response. Its sources are in order of precedence, so the first gives the effective value.
fn describe(setting: &DescribedSetting, request: &DescribeConfigsRequest) -> DescribedConfig {
    let sources = setting.sources.iter();
    let mut synonyms = sources
        .map(|SourcedValue { source, name, value }| ConfigSynonym {
            name: (*name).to_owned(),
            value: Some(value.clone()),
            source: *source as i8,
        })
        .collect::<Vec<_>>();
    let ConfigSynonym { value, source, .. } = synonyms[0].clone();
    if !request.include_synonyms {
        synonyms = Vec::new();
    }
    DescribedConfig {
        name: setting.name.to_owned(),
        value,
        read_only: !setting.is_alterable,
        config_source: source,
        is_sensitive: false,
        synonyms,
        config_type: setting.kind as i8,
        documentation: request.include_documentation.then(|| setting.help.to_owned()),
    }
}
