//! Describes and alters the config resource `BROKER_LOGGER`, whose settings are the levels of this node's loggers. As in
//! Kafka, the levels are not in the metadata, and last until the node stops.

use crate::broker::session::RequestContext;
use crate::broker::state::Shard;
use crate::config::loggers::{self, Level, ROOT};
use crate::metadata::audit::{Action, Change, FieldChange, Kind};
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::{
    AlteredResource, ApiError, ConfigChange, ConfigResource, DescribedConfig, ErrorCode, ResourceToChange,
    config_operation, config_source,
};
use crate::runtime::env::Env;
use crate::util::lists::repeated;

/// Fails unless `name` is the id of one of this node's brokers.
fn check_is_local<E: Env>(shard: &Shard<E>, name: &str) -> Result<(), ApiError> {
    let broker = name.parse().ok().map(BrokerId);
    let known = broker.filter(|&broker| shard.metadata.published_image().has_broker(broker));
    match known.and_then(BrokerId::split) {
        Some((node, _)) if node == shard.config.node_id => Ok(()),
        _ => Err(ErrorCode::INVALID_REQUEST.because(format!("'{name}' is not a broker of this node"))),
    }
}

pub(super) fn describe<E: Env>(
    shard: &Shard<E>,
    resource: &ConfigResource,
) -> Result<Vec<DescribedConfig>, ApiError> {
    check_is_local(shard, &resource.resource_name)?;
    let keys = resource.configuration_keys.as_deref().unwrap_or_default();
    let is_asked = |logger: &&str| keys.is_empty() || keys.iter().any(|key| key == logger);
    let describe = |logger: &str| DescribedConfig {
        name: logger.to_owned(),
        value: Some(loggers::level(logger).to_string()),
        config_source: config_source::DYNAMIC_BROKER_LOGGER,
        ..Default::default()
    };
    Ok(loggers::ALL.into_iter().filter(is_asked).map(describe).collect())
}

/// Makes all the changes that `resource` lists, or none.
pub(super) async fn alter<E: Env>(
    resource: ResourceToChange,
    validate_only: bool,
    context: &RequestContext<'_, E>,
) -> AlteredResource {
    let levels = check(context.shard, &resource);
    if !validate_only && let Ok(levels) = &levels {
        let fields = levels.iter().filter_map(|&(logger, new)| {
            let old = loggers::own_level(logger);
            (old != new).then(|| FieldChange::new(logger, old, new))
        });
        let change = Change::new(Kind::Node, context.shard.config.node_id, Action::SetLogLevel);
        // An operator needs more of the log most when the cluster is in trouble, so this does not need a controller.
        (context.record_or_log(change.with_fields(fields).unless_empty().as_slice())).await;
        for &(logger, level) in levels {
            loggers::set_level(logger, level);
        }
    }
    let (error_code, error_message) = ApiError::parts(levels.err());
    AlteredResource {
        error_code,
        error_message,
        resource_type: resource.resource_type,
        resource_name: resource.resource_name,
    }
}

/// Returns each logger that `resource` names with its new level, which is `None` if it is to follow the root logger.
fn check<E: Env>(
    shard: &Shard<E>,
    resource: &ResourceToChange,
) -> Result<Vec<(&'static str, Option<Level>)>, ApiError> {
    check_is_local(shard, &resource.resource_name)?;
    if let Some(name) = repeated(resource.configs.iter().map(|change| &change.name)).first() {
        return Err(ErrorCode::INVALID_REQUEST.because(format!("the request names {name} more than once")));
    }
    resource.configs.iter().map(check_change).collect()
}

fn check_change(change: &ConfigChange) -> Result<(&'static str, Option<Level>), ApiError> {
    let name = &change.name;
    let logger = loggers::ALL
        .into_iter()
        .find(|logger| logger == name)
        .ok_or_else(|| {
            let known = loggers::ALL.join(", ");
            ErrorCode::INVALID_CONFIG.because(format!("there is no logger {name}; the loggers are {known}"))
        })?;
    match change.config_operation {
        config_operation::SET => match change.value.as_deref().unwrap_or_default().parse() {
            Ok(level) => Ok((logger, Some(level))),
            Err(reason) => Err(ErrorCode::INVALID_CONFIG.because(reason)),
        },
        config_operation::DELETE if logger != ROOT => Ok((logger, None)),
        config_operation::DELETE => Err(ErrorCode::INVALID_REQUEST.because("the root logger needs a level")),
        _ => Err(ErrorCode::INVALID_REQUEST.because("a log level can only be set or deleted")),
    }
}
