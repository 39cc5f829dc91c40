//! Finds a group's coordinator, and reads, commits and deletes the group's offsets. No call here retries.

use std::collections::BTreeMap;

use super::{Cluster, Connection, Result, Topic, check};
use crate::protocol::ids::{BrokerId, Offset};
use crate::protocol::wire::{
    CommitPartition, CommitTopic, ErrorCode, FindCoordinatorRequest, OffsetCommitRequest,
    OffsetDeletePartition, OffsetDeleteRequest, OffsetDeleteTopic, OffsetFetchRequest, TopicOutcome,
};

/// The last versions of these two requests that name a single group, and not a list of groups.
const FIND_COORDINATOR_VERSION: i16 = 3;
const OFFSET_FETCH_VERSION: i16 = 7;

/// The group member that an offset commit comes from.
#[derive(Clone, Copy)]
pub struct Committer<'a> {
    pub member_id: &'a str,
    pub member_epoch: i32,
}

/// The committer of a tool that is not a member of the group.
pub const NO_MEMBER: Committer<'static> = Committer {
    member_id: "",
    member_epoch: -1,
};

/// One topic's offsets, by partition.
pub type Offsets = BTreeMap<i32, Offset>;

impl Cluster {
    /// Returns the group's coordinator, from the cache or else by FindCoordinator.
    pub fn coordinator(&mut self, group: &str) -> Result<BrokerId> {
        if let Some(&known) = self.coordinators.get(group) {
            return Ok(known);
        }
        let request = FindCoordinatorRequest {
            key: group.to_owned(),
            ..Default::default()
        };
        let found = self
            .any_broker()?
            .call_up_to(&request, FIND_COORDINATOR_VERSION)?;
        check(found.error_code, found.error_message.as_deref(), || {
            format!("find the coordinator of group {group}")
        })?;
        self.set_address(found.node_id, &found.host, found.port);
        self.coordinators.insert(group.to_owned(), found.node_id);
        Ok(found.node_id)
    }

    /// Runs `call` on the connection to the group's coordinator. A failure clears the cached coordinator,
    /// because the group may have moved.
    pub fn with_coordinator<T>(
        &mut self,
        group: &str,
        call: impl FnOnce(&mut Connection) -> Result<T>,
    ) -> Result<T> {
        let coordinator = self.coordinator(group)?;
        let result = self.broker(coordinator).and_then(call);
        if result.is_err() {
            self.coordinators.remove(group);
        }
        result
    }

    /// Returns all of the group's committed offsets, by topic.
    pub fn committed_offsets(&mut self, group: &str) -> Result<BTreeMap<String, Offsets>> {
        self.with_coordinator(group, |coordinator| coordinator.committed_offsets(group))
    }

    /// Commits offsets for the group. A caller outside the group passes [`NO_MEMBER`].
    pub fn commit_offsets<'a>(
        &mut self,
        group: &str,
        committer: Committer<'_>,
        offsets: impl IntoIterator<Item = (&'a Topic, &'a Offsets)>,
    ) -> Result<()> {
        let partition = |(&partition_index, &committed_offset)| CommitPartition {
            partition_index,
            committed_offset,
            ..Default::default()
        };
        let topics = offsets.into_iter().map(|(topic, offsets)| CommitTopic {
            name: topic.name.clone(),
            topic_id: topic.id,
            partitions: offsets.iter().map(partition).collect(),
        });
        let request = OffsetCommitRequest {
            group_id: group.to_owned(),
            generation_id_or_member_epoch: committer.member_epoch,
            member_id: committer.member_id.to_owned(),
            topics: topics.collect(),
            ..Default::default()
        };
        self.with_coordinator(group, |coordinator| {
            let code = first_error(&coordinator.call(&request)?.topics);
            let reason = (code == ErrorCode::UNKNOWN_MEMBER_ID)
                .then_some("only its current members may commit while it has any");
            check(code, reason, || format!("commit the offsets of group {group}"))
        })
    }

    /// Deletes the group's committed offsets of the given partitions.
    pub fn delete_offsets(&mut self, group: &str, topic: &str, partitions: &[i32]) -> Result<()> {
        let partitions = partitions
            .iter()
            .map(|&partition_index| OffsetDeletePartition { partition_index });
        let topics = vec![OffsetDeleteTopic {
            name: topic.to_owned(),
            partitions: partitions.collect(),
        }];
        let request = OffsetDeleteRequest {
            group_id: group.to_owned(),
            topics,
        };
        self.with_coordinator(group, |coordinator| {
            let response = coordinator.call(&request)?;
            [response.error_code, first_error(&response.topics)]
                .into_iter()
                .try_for_each(|code| {
                    let is_used = matches!(
                        code,
                        ErrorCode::GROUP_SUBSCRIBED_TO_TOPIC | ErrorCode::NON_EMPTY_GROUP
                    );
                    check(
                        code,
                        is_used.then_some("stop the members that read it first"),
                        || format!("delete the offsets of topic {topic} from group {group}"),
                    )
                })
        })
    }
}

impl Connection {
    /// Works like [`Cluster::committed_offsets`], on a connection to the group's coordinator.
    pub fn committed_offsets(&mut self, group: &str) -> Result<BTreeMap<String, Offsets>> {
        let action = || format!("read the offsets of group {group}");
        let request = OffsetFetchRequest {
            group_id: group.to_owned(),
            topics: None,
            ..Default::default()
        };
        let response = self.call_up_to(&request, OFFSET_FETCH_VERSION)?;
        check(response.error_code, None, action)?;
        let mut committed = BTreeMap::<_, Offsets>::new();
        for topic in response.topics {
            for partition in topic.partitions {
                check(partition.error_code, None, action)?;
                if partition.committed_offset != Offset::NONE {
                    let offsets = committed.entry(topic.name.clone()).or_default();
                    offsets.insert(partition.partition_index, partition.committed_offset);
                }
            }
        }
        Ok(committed)
    }
}

/// Returns the first error code of any partition, or `NONE`.
pub fn first_error(topics: &[TopicOutcome]) -> ErrorCode {
    let mut codes = topics
        .iter()
        .flat_map(|topic| &topic.partitions)
        .map(|partition| partition.error_code);
    codes.find(|code| code.is_error()).unwrap_or(ErrorCode::NONE)
}
