//! A group member that speaks the classic protocol, one request at a time.

use bytes::Bytes;
use raudal::protocol::wire::consumer_protocol::{self, NamedPartitions, Subscription};
use raudal::protocol::wire::*;

use super::{Connection, FOREVER_MS, Group, OK, Topic, newest, wait_for};

pub struct ClassicMember {
    pub connection: Connection,
    /// The member's next JoinGroup request. Its other requests take the group id and member id from here.
    pub request: JoinGroupRequest,
    pub generation: i32,
    /// The protocol that the coordinator chose at the last join.
    pub protocol: Option<String>,
    /// The highest version in which the member sends any request.
    pub max_version: i16,
}

pub fn bytes(text: &str) -> Bytes {
    Bytes::from(text.to_owned())
}

/// Returns group protocols with these names. Each has its own name as its metadata.
pub fn protocols(names: &[&str]) -> Vec<GroupProtocol> {
    names
        .iter()
        .map(|&name| GroupProtocol {
            name: name.into(),
            metadata: bytes(name),
        })
        .collect()
}

fn named(topic: &Topic, partitions: &[i32]) -> Vec<NamedPartitions> {
    let named = NamedPartitions {
        topic: topic.name.clone(),
        partitions: partitions.into(),
    };
    if partitions.is_empty() {
        Vec::new()
    } else {
        vec![named]
    }
}

impl Group {
    /// Returns a member with the protocol type `connect`, which has not joined yet and never times out.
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

    /// Returns a [`Self::worker`] that is a static member with this instance id.
    pub fn static_worker(&self, instance: &str) -> ClassicMember {
        let mut member = self.worker();
        member.request.group_instance_id = Some(instance.into());
        member
    }

    /// Returns a consumer of `topic` that has not joined yet.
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

    /// Returns the member id and the generation, as an offset commit needs them.
    pub fn identity(&self) -> (&str, i32) {
        (&self.request.member_id, self.generation)
    }

    fn version<R: Request>(&self) -> i16 {
        newest::<R>().min(self.max_version)
    }

    /// Makes the member's next join that of a consumer of `topic` that currently owns the partitions in `owned`.
    pub fn subscribe(&mut self, topic: &Topic, owned: &[i32]) {
        let subscription = Subscription {
            topics: vec![topic.name.clone()],
            owned_partitions: named(topic, owned),
            generation_id: self.generation,
            ..Default::default()
        };
        let metadata = consumer_protocol::encode(&subscription, consumer_protocol::LATEST_VERSION);
        self.request.protocol_type = consumer_protocol::PROTOCOL_TYPE.into();
        self.request.protocols = vec![GroupProtocol {
            name: "range".into(),
            metadata,
        }];
    }

    /// Sends one JoinGroup request and returns the response, even if it is an error.
    #[track_caller]
    pub fn try_join(&mut self) -> JoinGroupResponse {
        self.connection
            .call_in(self.version::<JoinGroupRequest>(), &self.request)
    }

    /// Gets a member id from the coordinator without joining, through the `MEMBER_ID_REQUIRED` response.
    #[track_caller]
    pub fn request_member_id(&mut self) {
        let reply = self.try_join();
        assert_eq!(
            (reply.error_code, reply.generation_id),
            (ErrorCode::MEMBER_ID_REQUIRED, -1)
        );
        self.request.member_id = reply.member_id;
    }

    /// Sends a JoinGroup request without waiting for the response. Gets a member id first if one is needed.
    #[track_caller]
    pub fn start_join(&mut self) {
        if self.id().is_empty() && self.request.group_instance_id.is_none() && self.max_version >= 4 {
            self.request_member_id();
        }
        self.connection
            .send(self.version::<JoinGroupRequest>(), &self.request, &[]);
    }

    /// Waits for the JoinGroup response, which must be a success, and adopts its member id and generation.
    #[track_caller]
    pub fn finish_join(&mut self) -> JoinGroupResponse {
        let reply = self.connection.receive::<JoinGroupRequest>();
        assert_eq!(reply.error_code, OK);
        self.request.member_id = reply.member_id.clone();
        self.generation = reply.generation_id;
        self.protocol.clone_from(&reply.protocol_name);
        reply
    }

    #[track_caller]
    pub fn join(&mut self) -> JoinGroupResponse {
        self.start_join();
        self.finish_join()
    }

    /// Returns a SyncGroup request. `assignments` has each member's id and assignment, and only the leader gives any.
    pub fn sync_request(&self, assignments: &[(&str, Bytes)]) -> SyncGroupRequest {
        let assignment = |(id, assignment): &(&str, Bytes)| MemberAssignment {
            member_id: id.to_string(),
            assignment: assignment.clone(),
        };
        SyncGroupRequest {
            group_id: self.request.group_id.clone(),
            generation_id: self.generation,
            member_id: self.id(),
            group_instance_id: self.request.group_instance_id.clone(),
            protocol_type: Some(self.request.protocol_type.clone()),
            protocol_name: self.protocol.clone(),
            assignments: assignments.iter().map(assignment).collect(),
        }
    }

    pub fn start_sync(&mut self, assignments: &[(&str, Bytes)]) {
        self.connection.send(
            self.version::<SyncGroupRequest>(),
            &self.sync_request(assignments),
            &[],
        );
    }

    #[track_caller]
    pub fn finish_sync(&mut self) -> Result<Bytes, ErrorCode> {
        let reply = self.connection.receive::<SyncGroupRequest>();
        if reply.error_code.is_error() {
            Err(reply.error_code)
        } else {
            Ok(reply.assignment)
        }
    }

    #[track_caller]
    pub fn sync(&mut self, assignments: &[(&str, Bytes)]) -> Result<Bytes, ErrorCode> {
        self.start_sync(assignments);
        self.finish_sync()
    }

    /// Syncs as a consumer that is not the leader, and returns the partitions that it is assigned.
    #[track_caller]
    pub fn sync_partitions(&mut self) -> Vec<i32> {
        let assignment = self.sync(&[]).unwrap();
        let (assignment, _) =
            consumer_protocol::decode::<consumer_protocol::Assignment>(&assignment).unwrap();
        super::sorted(
            assignment
                .assigned_partitions
                .into_iter()
                .flat_map(|topic| topic.partitions),
        )
    }

    #[track_caller]
    pub fn heartbeat(&mut self) -> ErrorCode {
        let SyncGroupRequest {
            group_id,
            generation_id,
            member_id,
            group_instance_id,
            ..
        } = self.sync_request(&[]);
        let request = HeartbeatRequest {
            group_id,
            generation_id,
            member_id,
            group_instance_id,
        };
        self.connection
            .call_in(self.version::<HeartbeatRequest>(), &request)
            .error_code
    }

    /// Sends heartbeats until one is answered with `REBALANCE_IN_PROGRESS`.
    #[track_caller]
    pub fn wait_for_rebalance(&mut self) {
        let error = wait_for("a rebalance", || {
            Some(self.heartbeat()).filter(|code| code.is_error())
        });
        assert_eq!(error, ErrorCode::REBALANCE_IN_PROGRESS);
    }

    /// Leaves the group. Returns the error code of the whole request if that failed, and otherwise the member's own.
    #[track_caller]
    pub fn leave(&mut self) -> ErrorCode {
        let group_instance_id = self.request.group_instance_id.clone();
        let members = vec![LeavingMember {
            member_id: self.id(),
            group_instance_id,
            reason: None,
        }];
        let request = LeaveGroupRequest {
            group_id: self.request.group_id.clone(),
            member_id: self.id(),
            members,
        };
        let reply = self
            .connection
            .call_in(self.version::<LeaveGroupRequest>(), &request);
        match reply.members.first() {
            Some(member) if reply.error_code == OK => member.error_code,
            _ => reply.error_code,
        }
    }

    /// Joins an empty group and gives itself `assignment`.
    #[track_caller]
    pub fn alone_with(mut self, assignment: Bytes) -> Self {
        self.join();
        assert_eq!(self.sync(&[(&self.id(), assignment.clone())]), Ok(assignment));
        self
    }

    /// Joins an empty group with an arbitrary assignment.
    #[track_caller]
    pub fn alone(self) -> Self {
        self.alone_with(bytes("all"))
    }

    /// Joins an empty group as a consumer, and assigns itself `partitions`.
    #[track_caller]
    pub fn owning(self, topic: &Topic, partitions: &[i32]) -> Self {
        let assignment = consumer_protocol::Assignment {
            assigned_partitions: named(topic, partitions),
            user_data: None,
        };
        self.alone_with(consumer_protocol::encode(
            &assignment,
            consumer_protocol::LATEST_VERSION,
        ))
    }

    /// Lets `other` join the group in which this member is alone. Returns both JoinGroup responses, before either has
    /// synced.
    #[track_caller]
    pub fn admit(&mut self, other: &mut Self) -> [JoinGroupResponse; 2] {
        other.start_join();
        self.wait_for_rebalance();
        [self.join(), other.finish_join()]
    }

    /// Forms a stable group of this member as the leader and `other`, with the assignments `first` and `second`.
    #[track_caller]
    pub fn with(self, mut other: Self) -> (Self, Self) {
        let mut leader = self.alone();
        leader.admit(&mut other);
        other.start_sync(&[]);
        let assignments = [(&*leader.id(), bytes("first")), (&*other.id(), bytes("second"))];
        assert_eq!(
            (leader.sync(&assignments), other.finish_sync()),
            (Ok(bytes("first")), Ok(bytes("second")))
        );
        (leader, other)
    }
}
