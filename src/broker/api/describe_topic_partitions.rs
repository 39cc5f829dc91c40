//! DescribeTopicPartitions: topics in order of name, a page of partitions at a time.

use std::collections::BTreeSet;

use super::Close;
use crate::broker::session::{Call, ELEMENT_BYTES};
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

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: DescribeTopicPartitionsRequest,
    call: &Call<'_, E>,
) -> Result<DescribeTopicPartitionsResponse, Close> {
    let limit = request.response_partition_limit.clamp(1, shard.config.settings.max_described_partitions);
    let rights = call.rights;
    let mut room = limit as usize;
    let partitions = room.min(shard.metadata.published_image().partition_count);
    call.make_room(partitions * ELEMENT_BYTES).await?;
    let image = shard.metadata.published_image();
    let mut names: BTreeSet<&str> = request.topics.iter().map(|topic| topic.name.as_str()).collect();
    let refused = |name: &str, error_code| DescribedTopic {
        error_code,
        name: Some(name.to_owned()),
        ..Default::default()
    };
    let mut response = DescribeTopicPartitionsResponse::default();
    let is_astray = |cursor: &Cursor| {
        cursor.partition_index < 0 || !names.is_empty() && !names.contains(cursor.topic_name.as_str())
    };
    if request.cursor.as_ref().is_some_and(is_astray) {
        response.topics.extend(names.iter().map(|name| refused(name, ErrorCode::INVALID_REQUEST)));
        return Ok(response);
    }
    if names.is_empty() {
        names.extend(image.topics.keys().map(AsRef::as_ref).filter(|name| rights.may_see_topic(name)));
    }
    let cursor = request.cursor.clone().unwrap_or_default();
    for &name in names.range(cursor.topic_name.as_str()..) {
        if room == 0 {
            response.next_cursor = Some(Cursor { topic_name: name.to_owned(), partition_index: 0 });
            break;
        }
        if let Err(code) = rights.need(Operation::Describe, ResourceType::Topic, name) {
            response.topics.push(refused(name, code));
            continue;
        }
        let Some(topic) = image.topics.get(name) else {
            let code = check_topic_name(name)
                .map_or_else(|error| error.code, |()| ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
            response.topics.push(refused(name, code));
            continue;
        };
        let first = if name == cursor.topic_name { cursor.partition_index as usize } else { 0 };
        let partitions: Vec<_> = (0..)
            .zip(&topic.partitions)
            .skip(first)
            .take(room)
            .map(|it| describe(shard, it, &image))
            .collect();
        let next = first + partitions.len();
        room -= partitions.len();
        response.topics.push(DescribedTopic {
            name: Some(name.to_owned()),
            topic_id: topic.id,
            is_internal: topic.is_internal(),
            partitions,
            topic_authorized_operations: rights.operations_if(true, ResourceType::Topic, name),
            ..Default::default()
        });
        if next < topic.partitions.len() {
            response.next_cursor = Some(Cursor { topic_name: name.to_owned(), partition_index: next as i32 });
            break;
        }
    }
    Ok(response)
}

fn describe<E: Env>(
    shard: &Shard<E>,
    (partition_index, partition): (i32, &Partition),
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
