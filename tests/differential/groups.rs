//! Generates requests about one group. The group has at most one member, so that no request waits for another.

use raudal::protocol::ids::{LeaderEpoch, Offset};
use raudal::protocol::wire::*;

use crate::support::{FOREVER_MS, OK, bytes};
use crate::world::{Step, World};

pub const CLASSIC: &[Step] = &[
    ("FindCoordinator", find_coordinator),
    ("JoinGroup", join),
    ("JoinGroup", join),
    ("JoinGroup", join),
    ("SyncGroup", sync),
    ("SyncGroup", sync),
    ("SyncGroup", sync),
    ("Heartbeat", heartbeat),
    ("LeaveGroup", leave),
    ("OffsetCommit", commit),
    ("OffsetCommit", commit),
    ("OffsetFetch", fetch_offsets),
    ("OffsetDelete", delete_offsets),
    ("DescribeGroups", describe),
    ("ConsumerGroupDescribe", describe_consumers),
    ("ListGroups", list),
    ("DeleteGroups", delete),
    ("DeleteGroups", refused_join),
];

pub const CONSUMER: &[Step] = &[
    ("ConsumerGroupHeartbeat", consumer_heartbeat),
    ("ConsumerGroupHeartbeat", consumer_heartbeat),
    ("ConsumerGroupHeartbeat", consumer_heartbeat),
    ("ConsumerGroupHeartbeat", consumer_heartbeat),
    ("Heartbeat", heartbeat),
    ("OffsetCommit", commit),
    ("OffsetCommit", commit),
    ("OffsetFetch", fetch_offsets),
    ("OffsetDelete", delete_offsets),
    ("DescribeGroups", describe),
    ("ConsumerGroupDescribe", describe_consumers),
    ("ListGroups", list),
    ("DeleteGroups", delete),
];

#[derive(Default)]
pub struct Member {
    /// The member id, which is empty until the coordinator has assigned one.
    id: String,
    instance: Option<String>,
    /// The member epoch, or the generation in the classic protocol.
    epoch: i32,
    owned: Vec<TopicPartitions>,
}

impl World {
    /// Returns the episode's group id, or sometimes a missing or an empty one. All episodes share the empty id, so use
    /// this only for requests that cannot create a group.
    pub fn group_or_none(&mut self) -> String {
        self.mostly(self.name("g"), &[self.name("missing"), String::new()])
    }

    fn identity(&mut self) -> (String, i32) {
        let id = self.member.id.clone();
        let epoch = self.member.epoch;
        self.mostly(
            (id.clone(), epoch),
            &[("stranger".into(), epoch), (id, epoch + 50)],
        )
    }

    fn instance(&mut self) -> Option<String> {
        self.mostly(self.member.instance.clone(), &[Some("other".into())])
    }
}

fn find_coordinator(w: &mut World) {
    let key = w.group_or_none();
    let key_type = w.pick(&[0, 1]);
    let key_type = w.mostly(key_type, &[9]);
    w.call(&FindCoordinatorRequest {
        key: key.clone(),
        key_type,
        coordinator_keys: vec![key, w.name("other")],
    });
}

fn join(w: &mut World) {
    let is_static = if w.member.id.is_empty() {
        w.random.u8(..3) == 0
    } else {
        w.member.instance.is_some()
    };
    let version = w.random.i16(if is_static { 5 } else { 0 }..=9);
    // A static member may also come back without its id.
    let id = if is_static && w.random.u8(..3) == 0 {
        String::new()
    } else {
        w.member.id.clone()
    };
    let protocol = GroupProtocol {
        name: w.pick(&["p", "p", "p", "q"]).into(),
        metadata: bytes(w.pick(&["m", "m", "n"])),
    };
    // Kafka keeps a group that a refused join has created, and a node does not. `refused_join` covers that difference.
    if w.member.epoch <= 0 {
        w.forbid_faults();
    }
    let request = JoinGroupRequest {
        group_id: w.mostly(w.name("g"), &[String::new()]),
        session_timeout_ms: w.mostly(FOREVER_MS, &[1, i32::MAX]),
        rebalance_timeout_ms: FOREVER_MS,
        member_id: w.mostly(id, &["stranger".into()]),
        group_instance_id: is_static.then(|| "instance".into()),
        protocol_type: w.mostly("test", &["", "other"]).into(),
        protocols: w.mostly(vec![protocol], &[Vec::new()]),
        reason: None,
    };
    let Some(reply) = w.call_in(version, &request, &[]) else {
        return;
    };
    if [OK, ErrorCode::MEMBER_ID_REQUIRED].contains(&reply.error_code) {
        let id = reply.member_id;
        let instance = request.group_instance_id;
        w.member = Member {
            id,
            instance,
            epoch: reply.generation_id,
            owned: Vec::new(),
        };
    } else if reply.error_code == ErrorCode::UNKNOWN_MEMBER_ID && request.member_id == w.member.id {
        w.member = Member::default();
    }
}

fn refused_join(w: &mut World) {
    let group_id = w.name("refused");
    w.quietly(&JoinGroupRequest {
        group_id: group_id.clone(),
        session_timeout_ms: FOREVER_MS,
        ..Default::default()
    });
    w.call(&DeleteGroupsRequest {
        groups_names: vec![group_id],
    });
}

pub fn sync(w: &mut World) {
    let (member_id, generation_id) = w.identity();
    let request = SyncGroupRequest {
        group_id: w.group_or_none(),
        generation_id,
        group_instance_id: w.instance(),
        protocol_type: w.mostly(Some("test".into()), &[None, Some("other".into())]),
        protocol_name: w.mostly(Some("p".into()), &[None, Some("other".into())]),
        assignments: w.mostly(
            vec![MemberAssignment {
                member_id: member_id.clone(),
                assignment: bytes("share"),
            }],
            &[Vec::new()],
        ),
        member_id,
    };
    w.call(&request);
}

pub fn heartbeat(w: &mut World) {
    let (member_id, generation_id) = w.identity();
    let group_id = w.group_or_none();
    let group_instance_id = w.instance();
    w.call(&HeartbeatRequest {
        group_id,
        generation_id,
        member_id,
        group_instance_id,
    });
}

fn leave(w: &mut World) {
    let member_id = w.identity().0;
    let group_id = w.group_or_none();
    let members = vec![LeavingMember {
        member_id: member_id.clone(),
        group_instance_id: w.instance(),
        reason: None,
    }];
    let Some(reply) = w.call(&LeaveGroupRequest {
        group_id,
        member_id,
        members,
    }) else {
        return;
    };
    if reply.error_code == OK && reply.members.iter().all(|member| member.error_code == OK) {
        w.member = Member::default();
    }
}

fn consumer_heartbeat(w: &mut World) {
    let joins = w.member.id.is_empty() || w.random.u8(..10) == 0;
    let own_id = String::from("member");
    let own_epoch = w.member.epoch;
    if w.member.id.is_empty() {
        w.member.instance = w.pick(&[None, None, Some("instance".into())]);
    }
    let epoch = if joins {
        0
    } else {
        w.pick(&[own_epoch, own_epoch, own_epoch, own_epoch, own_epoch, -1, -2])
    };
    let topics = Some(
        w.pick(&[&["a"][..], &["a", "b"], &["b", "missing"]])
            .iter()
            .map(|short| w.name(short))
            .collect(),
    );
    let topics = if joins {
        w.mostly(topics, &[None])
    } else {
        w.pick(&[None, None, topics])
    };
    let owned = Some(if joins { Vec::new() } else { w.member.owned.clone() });
    let request = ConsumerGroupHeartbeatRequest {
        group_id: w.mostly(w.name("g"), &[String::new()]),
        member_id: if joins {
            own_id
        } else {
            w.mostly(own_id, &["stranger".into(), String::new()])
        },
        member_epoch: w.mostly(epoch, &[own_epoch + 50, -3]),
        instance_id: w.mostly(w.member.instance.clone(), &[Some(String::new())]),
        rack_id: w.mostly(None, &[Some(String::new())]),
        rebalance_timeout_ms: w.mostly(FOREVER_MS, &[-1]),
        subscribed_topic_names: topics,
        subscribed_topic_regex: w.mostly(None, &[Some("(".into())]),
        server_assignor: w.mostly(None, &[Some("range".into()), Some("unknown".into())]),
        topic_partitions: w.mostly(owned, &[None]),
    };
    let Some(reply) = w.call(&request).filter(|reply| reply.error_code == OK) else {
        return;
    };
    if joins {
        w.member.owned.clear();
    }
    match reply.member_epoch {
        -1 => w.member = Member::default(),
        epoch => (w.member.id, w.member.epoch) = (request.member_id, epoch),
    }
    if let Some(assignment) = reply.assignment {
        w.member.owned = assignment.topic_partitions;
    }
}

pub fn commit(w: &mut World) {
    let (name, topic_id, partition_index) = w.partition();
    let partitions = vec![CommitPartition {
        partition_index,
        committed_offset: Offset(w.random.i64(-2..100)),
        committed_leader_epoch: LeaderEpoch(w.pick(&[-1, 0, 4])),
        committed_metadata: w.mostly(Some("note".into()), &[None, Some("x".repeat(4097))]),
    }];
    let identities = [w.identity(), w.identity(), (String::new(), -1)];
    let (member_id, generation_id_or_member_epoch) = w.pick(&identities);
    let request = OffsetCommitRequest {
        group_id: w.name("g"),
        generation_id_or_member_epoch,
        group_instance_id: w.instance().filter(|_| !member_id.is_empty()),
        member_id,
        topics: vec![CommitTopic {
            name,
            topic_id,
            partitions,
        }],
        ..Default::default()
    };
    w.call(&request);
}

pub fn fetch_offsets(w: &mut World) {
    let version = w.version::<OffsetFetchRequest>();
    let group_id = w.group_or_none();
    let (name, topic_id, index) = w.partition();
    let topics = vec![OffsetFetchTopic {
        name,
        topic_id,
        partition_indexes: vec![index],
    }];
    let topics = Some(topics).filter(|_| version < 2 || w.random.bool());
    let (id, epoch) = w.identity();
    let (member_id, member_epoch) = w.pick(&[(None, -1), (Some(id), epoch)]);
    let groups = vec![OffsetFetchGroup {
        group_id: group_id.clone(),
        member_id,
        member_epoch,
        topics: topics.clone(),
    }];
    let require_stable = w.random.bool();
    w.call_in(
        version,
        &OffsetFetchRequest {
            group_id,
            topics,
            groups,
            require_stable,
        },
        &[],
    );
}

pub fn delete_offsets(w: &mut World) {
    let group_id = w.group_or_none();
    let (name, _, partition_index) = w.partition();
    let topics = vec![OffsetDeleteTopic {
        name,
        partitions: vec![OffsetDeletePartition { partition_index }],
    }];
    w.call(&OffsetDeleteRequest { group_id, topics });
}

pub fn describe(w: &mut World) {
    let request = DescribeGroupsRequest {
        groups: vec![w.group_or_none()],
        include_authorized_operations: w.random.bool(),
    };
    w.call(&request);
}

pub fn describe_consumers(w: &mut World) {
    let group_ids = vec![w.group_or_none()];
    let include_authorized_operations = w.random.bool();
    w.call(&ConsumerGroupDescribeRequest {
        group_ids,
        include_authorized_operations,
    });
}

pub fn list(w: &mut World) {
    let mut filter =
        |words: &[&str]| Vec::from_iter(Some(w.pick(words).to_owned()).filter(|_| w.random.bool()));
    let states_filter = filter(&["Empty", "stable", "Unheard"]);
    let types_filter = filter(&["classic", "Consumer", "unheard"]);
    w.call(&ListGroupsRequest {
        states_filter,
        types_filter,
    });
}

pub fn delete(w: &mut World) {
    let groups_names = vec![w.group_or_none()];
    w.call(&DeleteGroupsRequest { groups_names });
}
