//! A member of a group that speaks the classic protocol, one request at a time.

use raudal::protocol::wire::consumer_protocol::{self, NamedPartitions, Subscription};
use raudal::protocol::wire::*;

use super::{Connection, FOREVER_MS, Group, OK, Topic, newest, wait_for};

pub struct ClassicMember {
    pub connection: Connection,
    /// What the member joins with. The other requests take their names from it.
    pub request: JoinGroupRequest,
    pub generation: i32,
    /// The protocol that the last join chose.
    pub protocol: Option<String>,
    /// Caps the version of every request.
    pub max_version: i16,
}

pub fn bytes(text: &str) -> Bytes {
    Bytes(text.into())
}

/// Protocols whose metadata is their own name.
pub fn protocols(names: &[&str]) -> Vec<GroupProtocol> {
    names.iter().map(|&name| GroupProtocol { name: name.into(), metadata: bytes(name) }).collect()
}

fn named(topic: &Topic, partitions: &[i32]) -> Vec<NamedPartitions> {
    let named = NamedPartitions { topic: topic.name.clone(), partitions: partitions.into() };
    if partitions.is_empty() { Vec::new() } else { vec![named] }
}

impl Group {
    /// A member of the protocol type `connect` that has not joined yet, and that never times out.
    pub fn worker(&self) -> ClassicMember {
        let request = JoinGroupRequest {
            group_id: self.id.clone(),
            session_timeout_ms: FOREVER_MS,
            rebalance_timeout_ms: FOREVER_MS,
            protocol_type: "connect".into(),
            protocols: protocols(&["eager"]),
            ..Default::default()
        };
        ClassicMember {
            connection: self.connect(),
            request,
            generation: -1,
            protocol: None,
            max_version: i16::MAX,
        }
    }

    pub fn static_worker(&self, instance: &str) -> ClassicMember {
        let mut member = self.worker();
        member.request.group_instance_id = Some(instance.into());
        member
    }

    pub fn classic_consumer(&self, topic: &Topic) -> ClassicMember {
        let mut member = self.worker();
        member.subscribe(topic, &[]);
        member
    }
}

impl ClassicMember {
    pub fn id(&self) -> String {
        self.request.member_id.clone()
    }

    pub fn identity(&self) -> (&str, i32) {
        (&self.request.member_id, self.generation)
    }

    fn version<R: Request>(&self) -> i16 {
        newest::<R>().min(self.max_version)
    }

    /// Makes the next join that of a consumer of `topic`, which holds `owned`.
    pub fn subscribe(&mut self, topic: &Topic, owned: &[i32]) {
        let subscription = Subscription {
            topics: vec![topic.name.clone()],
            owned_partitions: named(topic, owned),
            generation_id: self.generation,
            ..Default::default()
        };
        let metadata = consumer_protocol::encode(&subscription, consumer_protocol::LATEST_VERSION);
        self.request.protocol_type = consumer_protocol::PROTOCOL_TYPE.into();
        self.request.protocols = vec![GroupProtocol { name: "range".into(), metadata }];
    }

    /// Sends one JoinGroup and waits for whatever answers it.
    #[track_caller]
    pub fn try_join(&mut self) -> JoinGroupResponse {
        self.connection.call_in(self.version::<JoinGroupRequest>(), &self.request)
    }

    /// Gets a member id without joining.
    #[track_caller]
    pub fn enrol(&mut self) {
        let reply = self.try_join();
        assert_eq!((reply.error_code, reply.generation_id), (ErrorCode::MEMBER_ID_REQUIRED, -1));
        self.request.member_id = reply.member_id;
    }

    #[track_caller]
    pub fn start_join(&mut self) {
        if self.id().is_empty() && self.request.group_instance_id.is_none() && self.max_version >= 4 {
            self.enrol();
        }
        self.connection.send(self.version::<JoinGroupRequest>(), &self.request, &[]);
    }

    #[track_caller]
    pub fn finish_join(&mut self) -> JoinGroupResponse {
        let reply = self.connection.receive::<JoinGroupRequest>();
        assert_eq!(reply.error_code, OK);
        (self.request.member_id, self.generation) = (reply.member_id.clone(), reply.generation_id);
        self.protocol.clone_from(&reply.protocol_name);
        reply
    }

    #[track_caller]
    pub fn join(&mut self) -> JoinGroupResponse {
        self.start_join();
        self.finish_join()
    }

    pub fn sync_request(&self, shares: &[(&str, Bytes)]) -> SyncGroupRequest {
        let share = |(id, share): &(&str, Bytes)| MemberAssignment {
            member_id: id.to_string(),
            assignment: share.clone(),
        };
        SyncGroupRequest {
            group_id: self.request.group_id.clone(),
            generation_id: self.generation,
            member_id: self.id(),
            group_instance_id: self.request.group_instance_id.clone(),
            protocol_type: Some(self.request.protocol_type.clone()),
            protocol_name: self.protocol.clone(),
            assignments: shares.iter().map(share).collect(),
        }
    }

    pub fn start_sync(&mut self, shares: &[(&str, Bytes)]) {
        self.connection.send(self.version::<SyncGroupRequest>(), &self.sync_request(shares), &[]);
    }

    #[track_caller]
    pub fn finish_sync(&mut self) -> Result<Bytes, ErrorCode> {
        let reply = self.connection.receive::<SyncGroupRequest>();
        if reply.error_code.is_error() { Err(reply.error_code) } else { Ok(reply.assignment) }
    }

    #[track_caller]
    pub fn sync(&mut self, shares: &[(&str, Bytes)]) -> Result<Bytes, ErrorCode> {
        self.start_sync(shares);
        self.finish_sync()
    }

    /// Syncs as a consumer that assigns nothing, and gives the partitions that it gets.
    #[track_caller]
    pub fn sync_partitions(&mut self) -> Vec<i32> {
        let share = self.sync(&[]).unwrap();
        let (share, _) = consumer_protocol::decode::<consumer_protocol::Assignment>(&share).unwrap();
        super::sorted(share.assigned_partitions.into_iter().flat_map(|topic| topic.partitions))
    }

    #[track_caller]
    pub fn heartbeat(&mut self) -> ErrorCode {
        let SyncGroupRequest { group_id, generation_id, member_id, group_instance_id, .. } =
            self.sync_request(&[]);
        let request = HeartbeatRequest { group_id, generation_id, member_id, group_instance_id };
        self.connection.call_in(self.version::<HeartbeatRequest>(), &request).error_code
    }

    #[track_caller]
    pub fn wait_for_rebalance(&mut self) {
        let error = wait_for("a rebalance", || Some(self.heartbeat()).filter(|code| code.is_error()));
        assert_eq!(error, ErrorCode::REBALANCE_IN_PROGRESS);
    }

    /// The error for the request, or else that for the member.
    #[track_caller]
    pub fn leave(&mut self) -> ErrorCode {
        let group_instance_id = self.request.group_instance_id.clone();
        let members = vec![LeavingMember { member_id: self.id(), group_instance_id, reason: None }];
        let request =
            LeaveGroupRequest { group_id: self.request.group_id.clone(), member_id: self.id(), members };
        let reply = self.connection.call_in(self.version::<LeaveGroupRequest>(), &request);
        reply.members.first().filter(|_| reply.error_code == OK).map_or(reply.error_code, |m| m.error_code)
    }

    /// Joins an empty group and gives itself `share`.
    #[track_caller]
    pub fn alone_with(mut self, share: Bytes) -> Self {
        self.join();
        assert_eq!(self.sync(&[(&self.id(), share.clone())]), Ok(share));
        self
    }

    #[track_caller]
    pub fn alone(self) -> Self {
        self.alone_with(bytes("all"))
    }

    /// Joins an empty group as a consumer that takes `partitions`.
    #[track_caller]
    pub fn owning(self, topic: &Topic, partitions: &[i32]) -> Self {
        let share =
            consumer_protocol::Assignment { assigned_partitions: named(topic, partitions), user_data: None };
        self.alone_with(consumer_protocol::encode(&share, consumer_protocol::LATEST_VERSION))
    }

    /// Lets `other` into the group that this member leads alone, up to where both have yet to sync.
    #[track_caller]
    pub fn admit(&mut self, other: &mut Self) -> [JoinGroupResponse; 2] {
        other.start_join();
        self.wait_for_rebalance();
        [self.join(), other.finish_join()]
    }

    /// Makes a stable group of two, whose shares are `first` and `second`.
    #[track_caller]
    pub fn with(self, mut other: Self) -> (Self, Self) {
        let mut leader = self.alone();
        leader.admit(&mut other);
        other.start_sync(&[]);
        let shares = [(&*leader.id(), bytes("first")), (&*other.id(), bytes("second"))];
        assert_eq!((leader.sync(&shares), other.finish_sync()), (Ok(bytes("first")), Ok(bytes("second"))));
        (leader, other)
    }
}
