//! DescribeForBackup returns the metadata that a backup keeps, from one image that has every acknowledged change.

use super::{ClusterDescription, DescribeForBackupRequest, DescribeForBackupResponse, TopicDescription};
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::config::{Overrides, Settings};
use crate::metadata::controller::{Access, ReserveProducerIds};
use crate::metadata::{CredentialChange, GroupOverrides, Image, Override, QuotaChange, Topic};
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::Env;

/// The topic settings whose defaults a backup keeps. Under other defaults, a cluster could delete restored records.
const RETENTION_SETTINGS: [&str; 3] = ["cleanup.policy", "retention.bytes", "retention.ms"];
/// The memory charge for one topic, group, user, ACL or quota in the response.
const ENTRY_BYTES: usize = 512;
const PARTITION_BYTES: usize = 8;

pub async fn handle<E: Env>(
    shard: &Shard<E>,
    request: DescribeForBackupRequest,
    context: &RequestContext<'_, E>,
) -> Result<DescribeForBackupResponse, CloseReason> {
    // This node may be behind the controller. Once it has applied a record of its own, it also has all earlier ones. A
    // block of producer ids is the cheapest record to ask for.
    if let Err(error) = shard.controller.call(&ReserveProducerIds {}).await {
        return Ok(DescribeForBackupResponse {
            error_code: error.code,
            error_message: Some(error.reason),
            ..Default::default()
        });
    }
    let image = shard.metadata.published_image();
    let may_read_hashes = (context.client.identity.get())
        .is_some_and(|identity| shard.config.security.may_read_password_hashes(identity));
    if request.includes_access && !may_read_hashes && image.users.names().next().is_some() {
        let reason =
            "a node without --acls gives its password hashes only to a --superuser, or over loopback";
        return Ok(DescribeForBackupResponse {
            error_code: ErrorCode::CLUSTER_AUTHORIZATION_FAILED,
            error_message: Some(reason.into()),
            ..Default::default()
        });
    }
    let access_entries =
        image.users.len() + image.acls.len() + image.quotas.len() + image.group_overrides.len();
    let entries = image.topics.len() + usize::from(request.includes_access) * access_entries;
    context
        .charge_memory(entries * ENTRY_BYTES + image.partition_count * PARTITION_BYTES)
        .await?;
    let defaults = image
        .layers(shard.config.node_id, &shard.config.settings)
        .settings();
    let mut topics = Vec::new();
    for topic in image.topics.values() {
        topics.push(describe_topic(topic, &defaults, E::wall_ms()));
        E::yield_if_needed().await;
    }
    let cluster = ClusterDescription {
        id: image.cluster_id,
        next_producer_id: image.next_producer_id,
        settings: Override::list(image.broker_overrides(None)),
        retention_defaults: retention_defaults(shard, &image),
        access: if request.includes_access {
            describe_access(&image)
        } else {
            Access::default()
        },
        group_settings: match request.includes_access {
            true => describe_group_settings(&image),
            false => Vec::new(),
        },
    };
    let nodes = (image.nodes.values()).filter(|node| !node.is_fenced && node.takes_replicas());
    Ok(DescribeForBackupResponse {
        cluster,
        topics,
        node_count: nodes.count() as i32,
        enforces_acls: shard.config.security.has_acls,
        ..Default::default()
    })
}

fn describe_topic(topic: &Topic, defaults: &Settings, now_ms: i64) -> TopicDescription {
    let extra_retention_ms = topic.restore.as_ref().and_then(|_| {
        let settings = topic.log_settings(defaults);
        (settings.retention_ms).map(|ms| settings.time_in_backup.extend(ms, now_ms) - ms)
    });
    let partitions = || topic.partitions.iter();
    let replica_counts = partitions().map(|partition| partition.target_replicas().count());
    TopicDescription {
        id: topic.id,
        name: topic.name.to_string(),
        settings: Override::list(&topic.overrides),
        replication_factor: replica_counts.max().unwrap_or(1) as i16,
        leaders: partitions().map(|partition| partition.leader_broker()).collect(),
        restore: topic.restore.clone(),
        extra_retention_ms: extra_retention_ms.unwrap_or(0),
    }
}

fn retention_defaults<E: Env>(shard: &Shard<E>, image: &Image) -> Vec<Override> {
    let layers = image.layers(shard.config.node_id, &shard.config.settings);
    let settings = layers.describe_topic(&Overrides::new()).into_iter();
    let kept = settings.filter(|setting| RETENTION_SETTINGS.contains(&setting.name));
    kept.map(|mut setting| Override {
        name: setting.name.to_owned(),
        value: setting.sources.swap_remove(0).value,
    })
    .collect()
}

fn describe_group_settings(image: &Image) -> Vec<GroupOverrides> {
    let groups = image
        .group_overrides
        .iter()
        .map(|(id, overrides)| GroupOverrides {
            group_id: id.to_string(),
            settings: Override::list(overrides),
        });
    groups.collect()
}

fn describe_access(image: &Image) -> Access {
    let credentials = (image.users.iter()).map(|(user, mechanism, credential)| CredentialChange {
        user: user.to_owned(),
        mechanism,
        credential: Some(credential.clone()),
    });
    let quotas = (image.quotas.iter()).map(|(entity, rates)| QuotaChange { entity, rates });
    Access {
        credentials: credentials.collect(),
        acls: image.acls.iter().cloned().collect(),
        quotas: quotas.collect(),
    }
}
