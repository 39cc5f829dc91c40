//! Metadata describes the brokers, and the topics with their partitions' leaders. It also creates requested topics that
//! do not exist, if the request, the settings and the ACLs allow that.

use std::collections::{BTreeMap, BTreeSet};

use super::create_topics;
use crate::broker::session::{
    Authorizer, CloseReason, ELEMENT_BYTES, OverQuota, PARTITION_BYTES, RequestContext,
};
use crate::broker::state::Shard;
use crate::metadata::controller::{check_not_reserved, check_topic_name};
use crate::metadata::{INTERNAL_TOPICS, Image, Topic};
use crate::protocol::ids::{BrokerId, Uuid};
use crate::protocol::wire::{
    CreateTopicsRequest, Endpoint, ErrorCode, MetadataPartition, MetadataRequest, MetadataResponse,
    MetadataTopic, NewTopic,
};
use crate::runtime::env::Env;
use crate::security::acl::{CLUSTER_NAME, Operation, ResourceType};
use crate::security::listener::ListenerConfig;

const FIRST_WITH_LOOKUP_BY_ID: i16 = 12;

/// A topic that was found, or the response entry that reports why it was not.
type TopicLookup<'a> = Result<&'a Topic, MetadataTopic>;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: MetadataRequest,
    context: &RequestContext<'_, E>,
) -> Result<MetadataResponse, CloseReason> {
    let &RequestContext {
        version,
        client,
        listener,
        authorizer,
        ..
    } = context;
    // `None` asks for all topics. So does an empty list in version 0.
    let requested = request
        .topics
        .as_deref()
        .filter(|topics| version > 0 || !topics.is_empty());
    // As in Kafka, a single topic id makes the whole request a lookup by id.
    let ids: BTreeSet<_> = requested
        .into_iter()
        .flatten()
        .map(|topic| topic.topic_id)
        .filter(|&id| id != Uuid::NONE)
        .collect();
    let names: BTreeSet<_> = requested
        .into_iter()
        .flatten()
        .map(|topic| topic.name.as_deref().unwrap_or_default())
        .collect();
    let may_create =
        ids.is_empty() && request.allow_auto_topic_creation && shard.config.settings.auto_create_topics;
    let creation_errors = if may_create {
        create_missing(shard, &names, context).await?
    } else {
        BTreeMap::new()
    };

    let listed_topics = if requested.is_none() {
        shard.metadata.published_image().topics.len()
    } else {
        0
    };
    context.charge_memory(listed_topics * ELEMENT_BYTES).await?;
    let image = shard.metadata.published_image();
    let found: Vec<TopicLookup<'_>> = if requested.is_none() {
        image
            .topics
            .values()
            .filter(|topic| authorizer.may_describe_topic(&topic.name))
            .map(|topic| Ok(&**topic))
            .collect()
    } else if ids.is_empty() {
        find_by_name(&image, &names, &creation_errors, &authorizer)
    } else {
        find_by_id(&image, &ids, version, &authorizer)
    };

    let partition_count: usize = found.iter().flatten().map(|topic| topic.partitions.len()).sum();
    context.charge_memory(partition_count * PARTITION_BYTES).await?;
    client
        .stale_metadata
        .record_response(shard, || found.iter().any(|topic| may_be_stale(shard, topic)));

    let operations = |topic: &Topic| {
        authorizer.authorized_operations(
            request.include_topic_authorized_operations,
            ResourceType::Topic,
            &topic.name,
        )
    };
    let mut topics = Vec::new();
    for topic in found {
        topics.push(match topic {
            Ok(topic) => describe_topic(shard, topic, &image, listener, operations(topic)),
            Err(error_entry) => error_entry,
        });
        E::yield_if_needed().await;
    }
    Ok(MetadataResponse {
        brokers: list_brokers(shard, &image, context),
        cluster_id: Some(image.reported_cluster_id()),
        controller_id: image.admin_broker(shard.config.node_id, listener),
        topics,
        cluster_authorized_operations: authorizer.authorized_operations(
            request.include_cluster_authorized_operations,
            ResourceType::Cluster,
            CLUSTER_NAME,
        ),
        ..Default::default()
    })
}

/// Returns the address, on the client's listener, of every shard of this node and of the other live nodes.
fn list_brokers<E: Env>(shard: &Shard<E>, image: &Image, context: &RequestContext<'_, E>) -> Vec<Endpoint> {
    // librdkafka is also told of nodes that were live until recently. If a transactional producer's cached group
    // coordinator leaves the list before a connection to it has failed, librdkafka waits for that broker forever. Kafka
    // fences brokers so slowly that this is rare there.
    let is_listed = |node| {
        node == shard.config.node_id
            || image.is_live(node)
            || (context.client.is_librdkafka.get() && shard.metadata.was_recently_live(node, E::now()))
    };
    let listed = image.all_shards().filter(|listed| is_listed(listed.node));
    listed
        .filter_map(|listed| image.endpoint(listed.broker(), context.listener))
        .collect()
}

/// Returns whether this node, which has no lease, could be wrong about the topic's leaders. A failed lookup also
/// counts, because the topic may have been created without this node learning of it.
fn may_be_stale<E: Env>(shard: &Shard<E>, topic: &TopicLookup<'_>) -> bool {
    match topic {
        Ok(topic) => !topic
            .partitions
            .iter()
            .all(|partition| shard.replicas.knows_current_leader(partition)),
        Err(_) => true,
    }
}

/// Looks topics up by name. `creation_errors` says why missing topics could not be created.
fn find_by_name<'a>(
    image: &'a Image,
    names: &BTreeSet<&str>,
    creation_errors: &BTreeMap<String, ErrorCode>,
    authorizer: &Authorizer<'_>,
) -> Vec<TopicLookup<'a>> {
    let find = |name: &str| {
        authorizer.authorize(Operation::Describe, ResourceType::Topic, name)?;
        image
            .topics
            .get(name)
            .ok_or_else(|| match check_topic_name(name) {
                Err(error) => error.code,
                Ok(()) => creation_errors
                    .get(name)
                    .copied()
                    .unwrap_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION),
            })
    };
    let refuse = |name: &str, error_code| MetadataTopic {
        error_code,
        name: Some(name.to_owned()),
        ..Default::default()
    };
    names
        .iter()
        .map(|&name| find(name).map(AsRef::as_ref).map_err(|code| refuse(name, code)))
        .collect()
}

fn find_by_id<'a>(
    image: &'a Image,
    ids: &BTreeSet<Uuid>,
    version: i16,
    authorizer: &Authorizer<'_>,
) -> Vec<TopicLookup<'a>> {
    if version < FIRST_WITH_LOOKUP_BY_ID {
        let error_code = ErrorCode::INVALID_REQUEST;
        let name = Some(String::new());
        ids.iter()
            .map(|&topic_id| {
                Err(MetadataTopic {
                    error_code,
                    name: name.clone(),
                    topic_id,
                    ..Default::default()
                })
            })
            .collect()
    } else {
        let find = |id| {
            authorizer.authorize_on_topic(Operation::Describe, "", Some(id))?;
            image
                .topic_by_id(id)
                .map(AsRef::as_ref)
                .ok_or(ErrorCode::UNKNOWN_TOPIC_ID)
        };
        let refuse = |topic_id, error_code| MetadataTopic {
            error_code,
            topic_id,
            ..Default::default()
        };
        ids.iter()
            .map(|&id| find(id).map_err(|code| refuse(id, code)))
            .collect()
    }
}

/// Creates those of the named topics that do not exist, with default settings. Returns the error for each topic whose
/// creation failed in a way that a retry would not fix.
async fn create_missing<E: Env>(
    shard: &Shard<E>,
    names: &BTreeSet<&str>,
    context: &RequestContext<'_, E>,
) -> Result<BTreeMap<String, ErrorCode>, CloseReason> {
    let authorizer = &context.authorizer;
    let absent = names
        .iter()
        .copied()
        .filter(|name| !authorizer.topic_exists(name) && authorizer.may_describe_topic(name));
    let (names, denied): (Vec<_>, Vec<_>) =
        absent.partition(|name| authorizer.authorize_topic_creation(name).is_ok());
    let mut creation_errors: BTreeMap<_, _> = denied
        .into_iter()
        .map(|name| (name.to_owned(), ErrorCode::TOPIC_AUTHORIZATION_FAILED))
        .collect();
    for internal in INTERNAL_TOPICS.into_iter().filter(|name| names.contains(name)) {
        shard
            .controller
            .create_internal_topic(&shard.metadata, internal)
            .await;
    }
    let image = shard.metadata.published_image();
    let missing = names.iter().filter(|&&name| {
        !image.topics.contains_key(name) && check_topic_name(name).and(check_not_reserved(name)).is_ok()
    });
    let new_topic = |name: &&str| NewTopic {
        name: (*name).to_owned(),
        num_partitions: -1,
        replication_factor: -1,
        ..Default::default()
    };
    let topics: Vec<_> = missing.map(new_topic).collect();
    if topics.is_empty() {
        return Ok(creation_errors);
    }
    let request = CreateTopicsRequest {
        topics,
        ..Default::default()
    };
    let created = create_topics::create(shard, request, OverQuota::LeaveOut, context).await?;
    let permanent_errors = [
        ErrorCode::INVALID_TOPIC_EXCEPTION,
        ErrorCode::INVALID_REPLICATION_FACTOR,
        ErrorCode::POLICY_VIOLATION,
    ];
    let refused = created
        .topics
        .into_iter()
        .filter(|topic| permanent_errors.contains(&topic.error_code));
    creation_errors.extend(refused.map(|topic| (topic.name, topic.error_code)));
    Ok(creation_errors)
}

/// Describes a topic. A partition's leader is not named if it lacks the client's listener. Nor is it named if it is
/// this node and the node has no lease for the partition, because another node may then have taken over.
fn describe_topic<E: Env>(
    shard: &Shard<E>,
    topic: &Topic,
    image: &Image,
    listener: &ListenerConfig,
    topic_authorized_operations: i32,
) -> MetadataTopic {
    let partitions = (0..).zip(&topic.partitions).map(|(partition_index, partition)| {
        let (error_code, leader_id) = match image
            .nodes
            .get(&partition.leader)
            .map(|node| node.addresses_for(listener))
        {
            _ if shard.replicas.may_be_replaced_in(partition) => {
                (ErrorCode::LEADER_NOT_AVAILABLE, BrokerId::NONE)
            }
            Some(Some(_)) => (ErrorCode::NONE, partition.leader_broker()),
            Some(None) => (ErrorCode::LISTENER_NOT_FOUND, BrokerId::NONE),
            None => (ErrorCode::LEADER_NOT_AVAILABLE, BrokerId::NONE),
        };
        MetadataPartition {
            error_code,
            partition_index,
            leader_id,
            leader_epoch: partition.leader_epoch,
            replica_nodes: partition.replica_brokers(),
            isr_nodes: partition.brokers_on(&partition.isr),
            offline_replicas: image.offline_brokers(partition),
        }
    });
    MetadataTopic {
        name: Some(topic.name.to_string()),
        topic_id: topic.id,
        is_internal: topic.is_internal(),
        partitions: partitions.collect(),
        topic_authorized_operations,
        ..Default::default()
    }
}
