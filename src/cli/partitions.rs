//! Checks a partition's number and looks up its offsets, for the commands that work on single partitions.

use crate::client::{self, Cluster, Topic, check};
use crate::protocol::ids::{BrokerId, Offset};
use crate::protocol::wire::{ErrorCode, ListOffsetsPartition, ListOffsetsRequest, ListOffsetsTopic};

/// Returns `partition` if the topic has it, and otherwise an error that names the topic's last partition.
pub fn check_partition(topic: &Topic, partition: usize) -> Result<usize, String> {
    let last = topic.leaders.len() - 1;
    if partition > last {
        return Err(format!(
            "topic {} has no partition {partition}: its last is {last}",
            topic.name
        ));
    }
    Ok(partition)
}

/// Asks `leader` once for one partition's offset at `timestamp`. Each partition gets a request of its own, so
/// that an offline partition does not fail the others.
pub fn list_offset(
    cluster: &mut Cluster,
    topic: &str,
    partition_index: i32,
    leader: BrokerId,
    timestamp: i64,
) -> client::Result<Offset> {
    let partitions = vec![ListOffsetsPartition {
        partition_index,
        timestamp,
        ..Default::default()
    }];
    let topics = vec![ListOffsetsTopic {
        name: topic.to_owned(),
        partitions,
    }];
    let request = ListOffsetsRequest {
        replica_id: BrokerId::NONE,
        topics,
        ..Default::default()
    };
    let mut response = cluster.broker(leader)?.call(&request)?;
    let listed = response.topics.pop().and_then(|mut topic| topic.partitions.pop());
    let code = listed
        .as_ref()
        .map_or(ErrorCode::UNKNOWN_SERVER_ERROR, |listed| listed.error_code);
    check(code, None, || {
        format!("list the offsets of {topic}-{partition_index}")
    })?;
    Ok(listed.map_or(Offset::NONE, |listed| listed.offset))
}
