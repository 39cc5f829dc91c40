//! Reads, alters and deletes a share group's start offsets. No call here retries.

use std::collections::BTreeMap;

use crate::client::groups::single_entry;
use crate::client::{Cluster, Connection, Offsets, PartitionName, Result, check};
use crate::protocol::ids::Offset;
use crate::protocol::wire::{
    AlterShareGroupOffsetsRequest, DeleteShareGroupOffsetsRequest, DescribeShareGroupOffsetsRequest,
    ErrorCode, ShareGroupToDescribe, SharePartitionOffset, SharePartitionToAlter, ShareTopicToAlter,
    ShareTopicToDelete,
};

/// The state of a share group in each partition that it has been assigned, or the error in reading it.
pub type SharePartitions = BTreeMap<PartitionName, SharePartitionOffset>;

/// Returns the start offsets that are set, by topic. Fails if any partition could not be read.
pub fn start_offsets(partitions: &SharePartitions) -> Result<BTreeMap<String, Offsets>> {
    let mut offsets = BTreeMap::<_, Offsets>::new();
    for (name, state) in partitions {
        check(state.error_code, state.error_message.as_deref(), || {
            format!("read the start offset in {name}")
        })?;
        if state.start_offset != Offset::NONE {
            let of_topic = offsets.entry(name.topic.clone()).or_default();
            of_topic.insert(name.partition, state.start_offset);
        }
    }
    Ok(offsets)
}

impl Connection {
    /// Works like [`Cluster::share_partitions`], on a connection to the group's coordinator.
    pub fn share_partitions(&mut self, group: &str) -> Result<SharePartitions> {
        let request = DescribeShareGroupOffsetsRequest {
            groups: vec![ShareGroupToDescribe {
                group_id: group.to_owned(),
                topics: None,
            }],
        };
        let found = single_entry(self.call(&request)?.groups, self, group)?;
        check(found.error_code, found.error_message.as_deref(), || {
            format!("read the offsets of share group {group}")
        })?;
        let mut partitions = SharePartitions::new();
        for topic in found.topics {
            for state in topic.partitions {
                partitions.insert(
                    PartitionName::new(&topic.topic_name, state.partition_index),
                    state,
                );
            }
        }
        Ok(partitions)
    }
}

impl Cluster {
    pub fn share_partitions(&mut self, group: &str) -> Result<SharePartitions> {
        self.with_coordinator(group, |coordinator| coordinator.share_partitions(group))
    }

    /// Sets start offsets, which makes every record from there on available again. A missing group is created.
    pub fn alter_start_offsets(&mut self, group: &str, offsets: &BTreeMap<&str, Offsets>) -> Result<()> {
        let partition = |(&partition_index, &start_offset)| SharePartitionToAlter {
            partition_index,
            start_offset,
        };
        let topics = offsets.iter().map(|(&name, offsets)| ShareTopicToAlter {
            topic_name: name.to_owned(),
            partitions: offsets.iter().map(partition).collect(),
        });
        let request = AlterShareGroupOffsetsRequest {
            group_id: group.to_owned(),
            topics: topics.collect(),
        };
        let action = || format!("set the start offsets of share group {group}");
        self.with_coordinator(group, |coordinator| {
            let response = coordinator.call(&request)?;
            check_empty_group(response.error_code, response.error_message.as_deref(), action)?;
            let mut partitions = response.responses.iter().flat_map(|topic| &topic.partitions);
            partitions
                .try_for_each(|answer| check(answer.error_code, answer.error_message.as_deref(), action))
        })
    }

    /// Deletes all that the group knows of a topic.
    pub fn delete_start_offsets(&mut self, group: &str, topic: &str) -> Result<()> {
        let request = DeleteShareGroupOffsetsRequest {
            group_id: group.to_owned(),
            topics: vec![ShareTopicToDelete {
                topic_name: topic.to_owned(),
            }],
        };
        let action = || format!("delete the offsets of topic {topic} from share group {group}");
        self.with_coordinator(group, |coordinator| {
            let response = coordinator.call(&request)?;
            check_empty_group(response.error_code, response.error_message.as_deref(), action)?;
            let mut topics = response.responses.iter();
            topics.try_for_each(|answer| check(answer.error_code, answer.error_message.as_deref(), action))
        })
    }
}

/// Works like [`check`] for a request that needs a group without members.
fn check_empty_group(code: ErrorCode, reason: Option<&str>, action: impl FnOnce() -> String) -> Result<()> {
    let advice = (code == ErrorCode::NON_EMPTY_GROUP).then_some("stop its members first");
    check(code, advice.or(reason), action)
}
