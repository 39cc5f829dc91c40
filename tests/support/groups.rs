//! A connection to a group's coordinator, for committing and fetching offsets and for describing and deleting the
//! group.

use raudal::protocol::ids::{BrokerId, Offset};
use raudal::protocol::wire::*;

use super::{Connection, Node, Stop, Topic, fresh_name, newest, wait_for};

pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
pub const OK: ErrorCode = ErrorCode::NONE;

/// Returns the `--set` flags for `settings`, each `NAME=VALUE`, and for the defaults that keep group tests quick.
pub fn quick_group_flags<'a>(settings: &[&'a str]) -> Vec<&'a str> {
    let usual = [
        "group.initial.rebalance.delay.ms=0",
        "group.min.session.timeout.ms=100",
        "offsets.topic.num.partitions=4",
    ];
    let given = |usual: &str| {
        settings
            .iter()
            .any(|given| given.split('=').next() == usual.split('=').next())
    };
    let all = usual
        .into_iter()
        .filter(|usual| !given(usual))
        .chain(settings.iter().copied());
    all.flat_map(|setting| ["--set", setting]).collect()
}

impl Node {
    /// Starts a node with the settings that keep group tests quick.
    pub fn for_groups(shards: usize, settings: &[&str]) -> Self {
        Self::start(shards, &quick_group_flags(settings))
    }

    /// Kills the node, starts it again with `shards` shards, and reconnects `group` to its new coordinator.
    pub fn crash_and_reconnect(&mut self, group: &mut Group, shards: usize) {
        self.stop(Stop::Kill);
        self.start_again(shards, &quick_group_flags(&[]));
        *group = self.group_named(&group.id);
    }

    /// Returns a group with a new name.
    pub fn group(&self) -> Group {
        self.group_named(&fresh_name().replace("topic", "group"))
    }

    /// Connects to the group's coordinator, and waits until that has loaded its state.
    pub fn group_named(&self, id: &str) -> Group {
        let request = FindCoordinatorRequest {
            coordinator_keys: vec![id.into()],
            ..Default::default()
        };
        let found = self.connect().call(&request).coordinators.remove(0);
        assert_eq!(found.error_code, OK);
        let mut group = self.group_at(id, found.node_id);
        wait_for("the coordinator to load", || {
            (group.fetch(None).error_code == OK).then_some(())
        });
        group
    }

    /// Connects to `broker` for requests about the group, whether that broker is its coordinator or not.
    pub fn group_at(&self, id: &str, broker: BrokerId) -> Group {
        Group {
            id: id.into(),
            broker,
            connection: self.connect_to(broker),
        }
    }
}

pub struct Group {
    pub id: String,
    pub broker: BrokerId,
    pub connection: Connection,
}

impl Group {
    /// Opens another connection to the same broker.
    pub fn connect(&self) -> Connection {
        Connection::open(self.connection.stream.peer_addr().unwrap().port())
    }

    /// Returns a request that commits each pair of a partition index and an offset, from a client that is not a member.
    pub fn commit_request(&self, topic: &Topic, offsets: &[(i32, i64)]) -> OffsetCommitRequest {
        let partition = |&(partition_index, offset): &(i32, i64)| CommitPartition {
            partition_index,
            committed_offset: Offset(offset),
            ..Default::default()
        };
        let partitions = offsets.iter().map(partition).collect();
        let topics = vec![CommitTopic {
            name: topic.name.clone(),
            topic_id: topic.id,
            partitions,
        }];
        OffsetCommitRequest {
            group_id: self.id.clone(),
            topics,
            ..Default::default()
        }
    }

    /// Sends an OffsetCommit request, and returns each partition's error code in order of index.
    #[track_caller]
    pub fn commit_in(&mut self, version: i16, request: &OffsetCommitRequest) -> Vec<ErrorCode> {
        outcomes(self.connection.call_in(version, request).topics)
    }

    /// Commits an offset of partition 0 as the member with this id and generation or epoch.
    #[track_caller]
    pub fn commit_as(&mut self, (member_id, epoch): (&str, i32), topic: &Topic, offset: i64) -> ErrorCode {
        let mut request = self.commit_request(topic, &[(0, offset)]);
        request.member_id = member_id.into();
        request.generation_id_or_member_epoch = epoch;
        self.commit_in(newest::<OffsetCommitRequest>(), &request)[0]
    }

    /// Commits offsets as a client that is not a member. The commit must succeed.
    #[track_caller]
    pub fn commit(&mut self, topic: &Topic, offsets: &[(i32, i64)]) {
        let request = self.commit_request(topic, offsets);
        assert_eq!(
            self.commit_in(newest::<OffsetCommitRequest>(), &request),
            vec![OK; offsets.len()]
        );
    }

    /// Returns an OffsetFetch request for some partitions of a topic, or for all offsets. It is valid in every version.
    pub fn fetch_request(&self, wanted: Option<(&Topic, &[i32])>) -> OffsetFetchRequest {
        let topics = wanted.map(|(topic, indexes)| {
            let name = topic.name.clone();
            let partition_indexes = indexes.into();
            vec![OffsetFetchTopic {
                name,
                topic_id: topic.id,
                partition_indexes,
            }]
        });
        let group = OffsetFetchGroup {
            group_id: self.id.clone(),
            topics: topics.clone(),
            ..Default::default()
        };
        OffsetFetchRequest {
            group_id: self.id.clone(),
            topics,
            groups: vec![group],
            require_stable: false,
        }
    }

    #[track_caller]
    pub fn fetch_in(&mut self, version: i16, request: &OffsetFetchRequest) -> CommittedGroup {
        let OffsetFetchResponse {
            topics,
            error_code,
            mut groups,
            ..
        } = self.connection.call_in(version, request);
        groups.pop().unwrap_or(CommittedGroup {
            group_id: self.id.clone(),
            topics,
            error_code,
        })
    }

    /// Fetches offsets in version 9, the last one that identifies topics by name.
    #[track_caller]
    pub fn fetch(&mut self, wanted: Option<(&Topic, &[i32])>) -> CommittedGroup {
        self.fetch_in(9, &self.fetch_request(wanted))
    }

    /// Returns each partition index and offset that the group has committed for `topic`, sorted.
    #[track_caller]
    pub fn offsets(&mut self, topic: &Topic) -> Vec<(i32, i64)> {
        let all = self.fetch(None);
        assert_eq!(all.error_code, OK);
        let partitions = all
            .topics
            .iter()
            .filter(|entry| entry.name == topic.name)
            .flat_map(|entry| &entry.partitions);
        sorted(partitions.map(|found| (found.partition_index, found.committed_offset.0)))
    }

    /// Sends an OffsetDelete request. Returns each partition's error code, or the error for the whole group.
    #[track_caller]
    pub fn delete_offsets(&mut self, topic: &Topic, indexes: &[i32]) -> Result<Vec<ErrorCode>, ErrorCode> {
        let partitions = indexes
            .iter()
            .map(|&partition_index| OffsetDeletePartition { partition_index });
        let topics = vec![OffsetDeleteTopic {
            name: topic.name.clone(),
            partitions: partitions.collect(),
        }];
        let reply = self.connection.call(&OffsetDeleteRequest {
            group_id: self.id.clone(),
            topics,
        });
        if reply.error_code.is_error() {
            Err(reply.error_code)
        } else {
            Ok(outcomes(reply.topics))
        }
    }

    #[track_caller]
    pub fn describe_in(&mut self, version: i16) -> DescribedGroup {
        let request = DescribeGroupsRequest {
            groups: vec![self.id.clone()],
            ..Default::default()
        };
        self.connection.call_in(version, &request).groups.remove(0)
    }

    #[track_caller]
    pub fn describe(&mut self) -> DescribedGroup {
        self.describe_in(newest::<DescribeGroupsRequest>())
    }

    #[track_caller]
    pub fn describe_consumers(&mut self) -> DescribedConsumerGroup {
        let request = ConsumerGroupDescribeRequest {
            group_ids: vec![self.id.clone()],
            ..Default::default()
        };
        self.connection.call(&request).groups.remove(0)
    }

    /// Sends a ListGroups request, and returns this group's entry if it has one.
    #[track_caller]
    pub fn listed_in(&mut self, version: i16, request: &ListGroupsRequest) -> Option<ListedGroup> {
        let reply = self.connection.call_in(version, request);
        assert_eq!(reply.error_code, OK);
        reply.groups.into_iter().find(|listed| listed.group_id == self.id)
    }

    /// Returns the group's type and state from ListGroups, such as `classic Stable`, or `absent` if it is not listed.
    #[track_caller]
    pub fn status(&mut self) -> String {
        let listed = self.listed_in(newest::<ListGroupsRequest>(), &ListGroupsRequest::default());
        listed.map_or("absent".into(), |listed| {
            format!("{} {}", listed.group_type, listed.group_state)
        })
    }

    #[track_caller]
    pub fn wait_for_status(&mut self, status: &str) {
        wait_for(&format!("the group to be {status}"), || {
            (self.status() == status).then_some(())
        });
    }

    #[track_caller]
    pub fn delete_in(&mut self, version: i16) -> ErrorCode {
        let request = DeleteGroupsRequest {
            groups_names: vec![self.id.clone()],
        };
        self.connection.call_in(version, &request).results[0].error_code
    }

    #[track_caller]
    pub fn delete(&mut self) -> ErrorCode {
        self.delete_in(newest::<DeleteGroupsRequest>())
    }
}

pub fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort();
    items
}

fn outcomes(topics: Vec<TopicOutcome>) -> Vec<ErrorCode> {
    let mut partitions: Vec<_> = topics.into_iter().flat_map(|topic| topic.partitions).collect();
    partitions.sort_by_key(|partition| partition.partition_index);
    partitions.iter().map(|partition| partition.error_code).collect()
}
