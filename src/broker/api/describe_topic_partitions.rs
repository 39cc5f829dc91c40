//! DescribeTopicPartitions describes topics in the order of their names, one page of partitions at a time. The
//! response's cursor says where the next page starts.

use std::collections::BTreeSet;

use crate::broker::session::{CloseReason, ELEMENT_BYTES, RequestContext};
use crate::broker::state::Shard;
use crate::metadata::controller::check_topic_name;
use crate::metadata::{Image, Partition};
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::{
    Cursor, DescribeTopicPartitionsRequest, DescribeTopicPartitionsResponse, DescribedPartition,
    DescribedTopic, ErrorCode,
};
use crate::runtime::env::Env;
use crate::security::acl::{Operation, ResourceType};

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: DescribeTopicPartitionsRequest,
    context: &RequestContext<'_, E>,
) -> Result<DescribeTopicPartitionsResponse, CloseReason> {
    let limit = request
        .response_partition_limit
        .clamp(1, shard.config.settings.max_described_partitions);
    let authorizer = context.authorizer;
    let mut remaining_in_page = limit as usize;
    let partitions = remaining_in_page.min(shard.metadata.published_image().partition_count);
    context.charge_memory(partitions * ELEMENT_BYTES).await?;
    let image = shard.metadata.published_image();
    let mut names: BTreeSet<&str> = request.topics.iter().map(|topic| topic.name.as_str()).collect();
    let refused = |name: &str, error_code| DescribedTopic {
        error_code,
        name: Some(name.to_owned()),
        ..Default::default()
    };
    let mut response = DescribeTopicPartitionsResponse::default();
    let is_invalid = |cursor: &Cursor| {
        let is_on_unrequested_topic = !names.is_empty() && !names.contains(cursor.topic_name.as_str());
        cursor.partition_index < 0 || is_on_unrequested_topic
    };
    if request.cursor.as_ref().is_some_and(is_invalid) {
        response
            .topics
            .extend(names.iter().map(|name| refused(name, ErrorCode::INVALID_REQUEST)));
        return Ok(response);
    }
    // A request without topics asks for all those that the client may describe.
    if names.is_empty() {
        names.extend(
            image
                .topics
                .keys()
                .map(AsRef::as_ref)
                .filter(|name| authorizer.may_describe_topic(name)),
        );
    }
    let cursor = request.cursor.clone().unwrap_or_default();
    for &name in names.range(cursor.topic_name.as_str()..) {
        if remaining_in_page == 0 {
            response.next_cursor = Some(Cursor {
                topic_name: name.to_owned(),
                partition_index: 0,
            });
            break;
        }
        if let Err(code) = authorizer.authorize(Operation::Describe, ResourceType::Topic, name) {
            response.topics.push(refused(name, code));
            continue;
        }
        let Some(topic) = image.topics.get(name) else {
            let code = check_topic_name(name)
                .map_or_else(|error| error.code, |()| ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
            response.topics.push(refused(name, code));
            continue;
        };
        let first = if name == cursor.topic_name {
            cursor.partition_index as usize
        } else {
            0
        };
        let partitions: Vec<_> = (0..)
            .zip(&topic.partitions)
            .skip(first)
            .take(remaining_in_page)
            .map(|(index, partition)| describe_partition(shard, index, partition, &image))
            .collect();
        let next = first + partitions.len();
        remaining_in_page -= partitions.len();
        response.topics.push(DescribedTopic {
            name: Some(name.to_owned()),
            topic_id: topic.id,
            is_internal: topic.is_internal(),
            partitions,
            topic_authorized_operations: authorizer.authorized_operations(true, ResourceType::Topic, name),
            ..Default::default()
        });
        if next < topic.partitions.len() {
            response.next_cursor = Some(Cursor {
                topic_name: name.to_owned(),
                partition_index: next as i32,
            });
            break;
        }
    }
    Ok(response)
}

/// Describes one partition. If the metadata names this node as the leader but the node has no lease for the partition,
/// another node may have taken over, so no leader is named.
fn describe_partition<E: Env>(
    shard: &Shard<E>,
    partition_index: i32,
    partition: &Partition,
    image: &Image,
) -> DescribedPartition {
    DescribedPartition {
        partition_index,
        leader_id: if shard.replicas.may_be_replaced_in(partition) {
            BrokerId::NONE
        } else {
            partition.leader_broker()
        },
        leader_epoch: partition.leader_epoch,
        replica_nodes: partition.replica_brokers(),
        isr_nodes: partition.brokers_on(&partition.isr),
        eligible_leader_replicas: Some(partition.brokers_on(&partition.elr)),
        last_known_elr: Some(partition.brokers_on(&partition.last_known_elr)),
        offline_replicas: image.offline_brokers(partition),
        ..Default::default()
    }
}
