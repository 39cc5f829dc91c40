//! A group member that speaks the consumer protocol of KIP-848, one heartbeat at a time.

use raudal::protocol::wire::*;

use super::{Connection, FOREVER_MS, Group, OK, Topic, fresh_name, sorted, wait_for};

pub struct ConsumerMember {
    pub connection: Connection,
    /// The member's next heartbeat. It reports that the member owns the partitions that the coordinator last assigned.
    pub request: ConsumerGroupHeartbeatRequest,
}

impl Group {
    /// Returns a member that subscribes to `topics` and has not joined yet.
    pub fn consumer(&self, topics: &[&Topic]) -> ConsumerMember {
        let request = ConsumerGroupHeartbeatRequest {
            group_id: self.id.clone(),
            member_id: fresh_name().replace("topic", "member"),
            rebalance_timeout_ms: FOREVER_MS,
            subscribed_topic_names: Some(topics.iter().map(|topic| topic.name.clone()).collect()),
            topic_partitions: Some(Vec::new()),
            ..Default::default()
        };
        ConsumerMember {
            connection: self.connect(),
            request,
        }
    }

    pub fn static_consumer(&self, topic: &Topic, instance: &str) -> ConsumerMember {
        let mut member = self.consumer(&[topic]);
        member.request.instance_id = Some(instance.into());
        member
    }

    /// Sends heartbeats for `members` until the group is stable.
    #[track_caller]
    pub fn settle(&mut self, members: &mut [&mut ConsumerMember]) {
        wait_for("the group to settle", || {
            for member in members.iter_mut() {
                member.heartbeat();
            }
            (self.status() == "consumer Stable").then_some(())
        });
    }
}

impl ConsumerMember {
    /// Returns the member id and the member epoch, as an offset commit needs them.
    pub fn identity(&self) -> (&str, i32) {
        (&self.request.member_id, self.request.member_epoch)
    }

    /// Sends a heartbeat that `change` has edited, and returns the response without updating the member.
    #[track_caller]
    pub fn try_heartbeat(
        &mut self,
        change: impl FnOnce(&mut ConsumerGroupHeartbeatRequest),
    ) -> ConsumerGroupHeartbeatResponse {
        let mut request = self.request.clone();
        change(&mut request);
        self.connection.call(&request)
    }

    /// Returns the error code of a heartbeat with this member epoch.
    #[track_caller]
    pub fn error_at(&mut self, epoch: i32) -> ErrorCode {
        self.try_heartbeat(|request| request.member_epoch = epoch)
            .error_code
    }

    /// Sends a heartbeat, which must succeed, and adopts the epoch and the assignment in the response.
    #[track_caller]
    pub fn heartbeat(&mut self) -> ConsumerGroupHeartbeatResponse {
        let reply = self.try_heartbeat(|_| ());
        assert_eq!(reply.error_code, OK, "{:?}", reply.error_message);
        self.request.member_epoch = reply.member_epoch;
        if let Some(assignment) = &reply.assignment {
            self.request.topic_partitions = Some(assignment.topic_partitions.clone());
        }
        reply
    }

    #[track_caller]
    pub fn joined(mut self) -> Self {
        self.heartbeat();
        self
    }

    /// Leaves the group. `epoch` is -1 to leave for good, or -2 for a static member that will return.
    #[track_caller]
    pub fn leave(&mut self, epoch: i32) {
        let reply = self.try_heartbeat(|request| request.member_epoch = epoch);
        assert_eq!((reply.error_code, reply.member_epoch), (OK, epoch));
    }

    pub fn owned(&self, topic: &Topic) -> Vec<i32> {
        let topics = self.request.topic_partitions.iter().flatten();
        sorted(
            topics
                .filter(|entry| entry.topic_id == topic.id)
                .flat_map(|entry| entry.partitions.clone()),
        )
    }

    #[track_caller]
    pub fn wait_to_own(&mut self, topic: &Topic, partitions: &[i32]) {
        wait_for(&format!("the member to own {partitions:?}"), || {
            self.heartbeat();
            (self.owned(topic) == partitions).then_some(())
        });
    }
}
