//! Metadata: brokers, topics and leaders. It creates the missing topics that it may.

use std::collections::{BTreeMap, BTreeSet};

use super::{Close, create_topics};
use crate::broker::session::{Call, ELEMENT_BYTES, PARTITION_BYTES, Rights};
use crate::broker::state::Shard;
use crate::metadata::controller::{check_not_reserved, check_topic_name};
use crate::metadata::{INTERNAL_TOPICS, Image, Topic};
use crate::protocol::ids::{BrokerId, Uuid};
use crate::protocol::wire::{
    CreateTopicsRequest, ErrorCode, MetadataPartition, MetadataRequest, MetadataResponse, MetadataTopic,
    NewTopic,
};
use crate::runtime::env::Env;
use crate::security::acl::{CLUSTER_NAME, Operation, ResourceType};
use crate::security::listener::ListenerConfig;

const FIRST_WITH_LOOKUP_BY_ID: i16 = 12;

/// A topic, or the answer that refuses it.
type Found<'a> = Result<&'a Topic, MetadataTopic>;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: MetadataRequest,
    call: &Call<'_, E>,
) -> Result<MetadataResponse, Close> {
    let &Call { version, peer, door, rights, .. } = call;
    let wanted = request.topics.as_deref().filter(|topics| version > 0 || !topics.is_empty());
    // As in Kafka, one topic id makes the whole request a lookup by id.
    let ids: BTreeSet<_> =
        wanted.into_iter().flatten().map(|topic| topic.topic_id).filter(|&id| id != Uuid::NONE).collect();
    let names: BTreeSet<_> =
        wanted.into_iter().flatten().map(|topic| topic.name.as_deref().unwrap_or_default()).collect();
    let may_create =
        ids.is_empty() && request.allow_auto_topic_creation && shard.config.settings.auto_create_topics;
    let refusals = if may_create { create_missing(shard, &names, call).await? } else { BTreeMap::new() };

    let listed_topics = if wanted.is_none() { shard.metadata.published_image().topics.len() } else { 0 };
    call.make_room(listed_topics * ELEMENT_BYTES).await?;
    let image = shard.metadata.published_image();
    let found: Vec<Found<'_>> = if wanted.is_none() {
        image
            .topics
            .values()
            .filter(|topic| rights.may_see_topic(&topic.name))
            .map(|topic| Ok(&**topic))
            .collect()
    } else if ids.is_empty() {
        find_by_name(&image, &names, &refusals, &rights)
    } else {
        find_by_id(&image, &ids, version, &rights)
    };

    call.make_room(found.iter().flatten().map(|topic| topic.partitions.len() * PARTITION_BYTES).sum())
        .await?;
    let is_doubtful = |topic: &Found<'_>| {
        !topic.as_ref().is_ok_and(|topic| {
            topic.partitions.iter().all(|partition| shard.replicas.knows_current_leader(partition))
        })
    };
    peer.doubts.note(shard, || found.iter().any(is_doubtful));

    let operations = |topic: &Topic| {
        rights.operations_if(request.include_topic_authorized_operations, ResourceType::Topic, &topic.name)
    };
    let mut topics = Vec::new();
    for topic in found {
        topics.push(
            topic.map_or_else(
                |refusal| refusal,
                |topic| describe(shard, topic, &image, door, operations(topic)),
            ),
        );
        E::yield_if_needed().await;
    }
    // If a transactional producer's cached group coordinator leaves the list before a connection to it has
    // failed, librdkafka waits for that broker for ever. Kafka is slow enough to fence for this to be rare.
    let is_listed = |node| {
        node == shard.config.node_id
            || image.is_live(node)
            || peer.is_librdkafka.get() && shard.metadata.was_recently_live(node, E::now())
    };
    let listed = image.all_shards().filter(|replica| is_listed(replica.node));
    Ok(MetadataResponse {
        brokers: listed.filter_map(|replica| image.endpoint(replica.broker(), door)).collect(),
        cluster_id: Some(image.cluster_id.to_string()),
        controller_id: image.admin_broker(shard.config.node_id, door),
        topics,
        cluster_authorized_operations: rights.operations_if(
            request.include_cluster_authorized_operations,
            ResourceType::Cluster,
            CLUSTER_NAME,
        ),
        ..Default::default()
    })
}

fn find_by_name<'a>(
    image: &'a Image,
    names: &BTreeSet<&str>,
    refusals: &BTreeMap<String, ErrorCode>,
    rights: &Rights<'_>,
) -> Vec<Found<'a>> {
    let find = |name: &str| {
        rights.need(Operation::Describe, ResourceType::Topic, name)?;
        let refusal = || check_topic_name(name).err().map(|error| error.code).or(refusals.get(name).copied());
        image.topics.get(name).ok_or_else(|| refusal().unwrap_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION))
    };
    let refuse = |name: &str, error_code| MetadataTopic {
        error_code,
        name: Some(name.to_owned()),
        ..Default::default()
    };
    names.iter().map(|&name| find(name).map(AsRef::as_ref).map_err(|code| refuse(name, code))).collect()
}

fn find_by_id<'a>(
    image: &'a Image,
    ids: &BTreeSet<Uuid>,
    version: i16,
    rights: &Rights<'_>,
) -> Vec<Found<'a>> {
    if version < FIRST_WITH_LOOKUP_BY_ID {
        let error_code = ErrorCode::INVALID_REQUEST;
        let name = Some(String::new());
        ids.iter()
            .map(|&topic_id| {
                Err(MetadataTopic { error_code, name: name.clone(), topic_id, ..Default::default() })
            })
            .collect()
    } else {
        let find = |id| {
            rights.need_on_topic(Operation::Describe, "", Some(id))?;
            image.topic_by_id(id).map(AsRef::as_ref).ok_or(ErrorCode::UNKNOWN_TOPIC_ID)
        };
        let refuse = |topic_id, error_code| MetadataTopic { error_code, topic_id, ..Default::default() };
        ids.iter().map(|&id| find(id).map_err(|code| refuse(id, code))).collect()
    }
}

/// Returns why a topic could not be created, for those where a retry would not help.
async fn create_missing<E: Env>(
    shard: &Shard<E>,
    names: &BTreeSet<&str>,
    call: &Call<'_, E>,
) -> Result<BTreeMap<String, ErrorCode>, Close> {
    let rights = &call.rights;
    let absent = names.iter().copied().filter(|name| !rights.has_topic(name) && rights.may_see_topic(name));
    let (names, denied): (Vec<_>, Vec<_>) = absent.partition(|name| rights.need_to_create(name).is_ok());
    let mut refusals: BTreeMap<_, _> =
        denied.into_iter().map(|name| (name.to_owned(), ErrorCode::TOPIC_AUTHORIZATION_FAILED)).collect();
    for internal in INTERNAL_TOPICS.into_iter().filter(|name| names.contains(name)) {
        shard.controller.create_internal_topic(&shard.metadata, internal).await;
    }
    let image = shard.metadata.published_image();
    let missing = names.iter().filter(|&&name| {
        !image.topics.contains_key(name) && check_topic_name(name).and(check_not_reserved(name)).is_ok()
    });
    let new = |name: &&str| NewTopic {
        name: (*name).to_owned(),
        num_partitions: -1,
        replication_factor: -1,
        ..Default::default()
    };
    let topics: Vec<_> = missing.map(new).collect();
    if topics.is_empty() {
        return Ok(refusals);
    }
    call.make_room(create_topics::reply_bytes(topics.len())).await?;
    let created = shard
        .controller
        .call(&CreateTopicsRequest { topics, ..Default::default() })
        .await
        .unwrap_or_default();
    let lasting = [
        ErrorCode::INVALID_TOPIC_EXCEPTION,
        ErrorCode::INVALID_REPLICATION_FACTOR,
        ErrorCode::POLICY_VIOLATION,
    ];
    let refused = created.topics.into_iter().filter(|topic| lasting.contains(&topic.error_code));
    refusals.extend(refused.map(|topic| (topic.name, topic.error_code)));
    Ok(refusals)
}

fn describe<E: Env>(
    shard: &Shard<E>,
    topic: &Topic,
    image: &Image,
    door: &ListenerConfig,
    topic_authorized_operations: i32,
) -> MetadataTopic {
    let partitions = (0..).zip(&topic.partitions).map(|(partition_index, partition)| {
        let (error_code, leader_id) =
            match image.nodes.get(&partition.leader).map(|node| node.addresses_for(door)) {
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
