//! A member of a share group, one heartbeat at a time, and the requests that administer such a group.

use raudal::protocol::ids::Offset;
use raudal::protocol::wire::*;

use super::{Connection, Group, OK, Topic, fresh_name, wait_for};

pub struct ShareMember {
    pub connection: Connection,
    /// The member's next heartbeat.
    pub request: ShareGroupHeartbeatRequest,
    pub assignment: Vec<TopicPartitions>,
}

impl Group {
    /// Returns a member of a share group that subscribes to `topics` and has not joined yet.
    pub fn share_member(&self, topics: &[&Topic]) -> ShareMember {
        let request = ShareGroupHeartbeatRequest {
            group_id: self.id.clone(),
            member_id: fresh_name().replace("topic", "member"),
            subscribed_topic_names: Some(topics.iter().map(|topic| topic.name.clone()).collect()),
            ..Default::default()
        };
        ShareMember {
            connection: self.connect(),
            request,
            assignment: Vec::new(),
        }
    }

    #[track_caller]
    pub fn describe_share_group(&mut self) -> DescribedShareGroup {
        let request = ShareGroupDescribeRequest {
            group_ids: vec![self.id.clone()],
            ..Default::default()
        };
        self.connection.call(&request).groups.remove(0)
    }

    /// Describes every partition in which the share group has state.
    #[track_caller]
    pub fn share_partitions(&mut self) -> Vec<SharePartitionOffset> {
        let groups = vec![ShareGroupToDescribe {
            group_id: self.id.clone(),
            topics: None,
        }];
        let described = self
            .connection
            .call(&DescribeShareGroupOffsetsRequest { groups })
            .groups
            .remove(0);
        assert_eq!(described.error_code, OK);
        described
            .topics
            .into_iter()
            .flat_map(|topic| topic.partitions)
            .collect()
    }

    /// Returns the index, the start offset and the lag of every partition in which the share group has state.
    #[track_caller]
    pub fn share_offsets(&mut self) -> Vec<(i32, i64, i64)> {
        let partitions = wait_for("the leaders to answer", || {
            Some(self.share_partitions()).filter(|all| all.iter().all(|it| it.error_code == OK))
        });
        partitions
            .iter()
            .map(|it| (it.partition_index, it.start_offset.0, it.lag))
            .collect()
    }

    /// Returns a request that sets each pair of a partition index and a start offset.
    pub fn alter_share_request(
        &self,
        topic: &Topic,
        offsets: &[(i32, i64)],
    ) -> AlterShareGroupOffsetsRequest {
        let partition = |&(partition_index, offset): &(i32, i64)| SharePartitionToAlter {
            partition_index,
            start_offset: Offset(offset),
        };
        AlterShareGroupOffsetsRequest {
            group_id: self.id.clone(),
            topics: vec![ShareTopicToAlter {
                topic_name: topic.name.clone(),
                partitions: offsets.iter().map(partition).collect(),
            }],
        }
    }

    /// Sets start offsets, and returns the first error.
    #[track_caller]
    pub fn alter_share_offsets(&mut self, topic: &Topic, offsets: &[(i32, i64)]) -> ErrorCode {
        let reply = self.connection.call(&self.alter_share_request(topic, offsets));
        let partitions = reply.responses.iter().flat_map(|topic| &topic.partitions);
        let mut codes = partitions.map(|partition| partition.error_code);
        codes.find(|code| code.is_error()).unwrap_or(reply.error_code)
    }

    pub fn delete_share_request(&self, topic: &Topic) -> DeleteShareGroupOffsetsRequest {
        DeleteShareGroupOffsetsRequest {
            group_id: self.id.clone(),
            topics: vec![ShareTopicToDelete {
                topic_name: topic.name.clone(),
            }],
        }
    }

    #[track_caller]
    pub fn delete_share_offsets(&mut self, topic: &Topic) -> ErrorCode {
        let reply = self.connection.call(&self.delete_share_request(topic));
        reply
            .responses
            .first()
            .map_or(reply.error_code, |topic| topic.error_code)
    }
}

impl ShareMember {
    /// Returns the error code of a heartbeat with this member epoch.
    #[track_caller]
    pub fn error_at(&mut self, member_epoch: i32) -> ErrorCode {
        let request = ShareGroupHeartbeatRequest {
            member_epoch,
            ..self.request.clone()
        };
        self.connection.call(&request).error_code
    }

    /// Sends a heartbeat, which must succeed, and adopts the epoch and the assignment in the response.
    #[track_caller]
    pub fn heartbeat(&mut self) -> ShareGroupHeartbeatResponse {
        let reply = self.connection.call(&self.request);
        assert_eq!(reply.error_code, OK, "{:?}", reply.error_message);
        self.request.member_epoch = reply.member_epoch;
        self.request.subscribed_topic_names = None;
        if let Some(assignment) = &reply.assignment {
            self.assignment = assignment.topic_partitions.clone();
        }
        reply
    }

    /// Returns the indexes of the assigned partitions, of all topics.
    pub fn partitions(&self) -> Vec<i32> {
        self.assignment
            .iter()
            .flat_map(|topic| topic.partitions.clone())
            .collect()
    }

    /// Sends heartbeats until the member has `count` partitions.
    #[track_caller]
    pub fn assigned(mut self, count: usize) -> Self {
        wait_for(&format!("the member to get {count} partitions"), || {
            self.heartbeat();
            (self.partitions().len() == count).then_some(())
        });
        self
    }

    #[track_caller]
    pub fn leave(mut self) {
        assert_eq!(self.error_at(special_epoch::LEAVE), OK);
    }
}
