//! Simulated group members, which react to each reply as Kafka's clients do.

use std::collections::{BTreeMap, BTreeSet};

use super::{Broker, GROUP, Partition, SESSION_MS, TOPICS, caller, topic_id, topic_named};
use crate::coordinator::group::{DelayedResponse, WaiterId, check_heartbeat};
use crate::protocol::wire::consumer_protocol::{
    self, Assignment, NamedPartitions, PROTOCOL_TYPE, Subscription,
};
use crate::protocol::wire::special_epoch::{JOIN, LEAVE, LEAVE_STATIC};
use crate::protocol::wire::{
    ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, ErrorCode, GroupProtocol,
    HeartbeatRequest, JoinGroupRequest, JoinGroupResponse, JoinedMember, LeavingMember, MemberAssignment,
    SyncGroupRequest, TopicPartitions,
};

const REBALANCE_MS: i32 = 5000;
const ASSIGNOR: &str = "spread";

/// The protocol that a member uses: classic with an eager or a cooperative assignor, or the consumer protocol.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Kind {
    #[default]
    Eager,
    Cooperative,
    Consumer,
}

/// The coordinator's reaction to a member's request.
#[derive(Debug)]
pub enum Reply {
    /// The JoinGroup or SyncGroup is waiting for its response.
    Later(WaiterId),
    Delayed(DelayedResponse),
    Heartbeat(ConsumerGroupHeartbeatResponse),
    Code(ErrorCode),
}

/// The next request of a classic member.
#[derive(Debug, Default)]
enum Phase {
    #[default]
    Join,
    /// A SyncGroup. The leader has the assignment to send, and the number of partitions that existed when it was
    /// computed.
    Sync(Vec<MemberAssignment>, Option<usize>),
    Heartbeat,
}

#[derive(Debug, Default)]
pub struct Member {
    kind: Kind,
    instance_id: Option<String>,
    pub id: String,
    pub epoch: i32,
    pub topics: BTreeSet<usize>,
    /// The partitions that the member is reading.
    pub owned: BTreeSet<Partition>,
    phase: Phase,
    is_leader: bool,
    /// The number of partitions that existed when the member last computed an assignment.
    pub partitions_seen: usize,
    /// In the consumer protocol, the last assignment that the member received.
    given: BTreeSet<Partition>,
    /// In the consumer protocol, the owned partitions that the member last reported.
    reported: Option<BTreeSet<Partition>>,
    /// In the consumer protocol, whether the member may omit unchanged fields from its next heartbeat.
    has_sent_all_fields: bool,
}

fn with_topic_names(partitions: &BTreeSet<Partition>) -> Vec<NamedPartitions> {
    partitions
        .iter()
        .map(|&(topic, index)| NamedPartitions {
            topic: TOPICS[topic].to_owned(),
            partitions: vec![index],
        })
        .collect()
}

fn with_topic_ids(topics: &[NamedPartitions]) -> BTreeSet<Partition> {
    topics
        .iter()
        .flat_map(|listed| {
            listed
                .partitions
                .iter()
                .map(|&index| (topic_named(&listed.topic), index))
        })
        .collect()
}

/// Assigns each topic's partitions round-robin. A partition that must change owners goes to nobody until its owner has
/// revoked it.
fn assign(members: &[JoinedMember], broker: &Broker) -> Vec<MemberAssignment> {
    let subscriptions: Vec<Subscription> = members
        .iter()
        .map(|member| consumer_protocol::decode(&member.metadata).unwrap().0)
        .collect();
    let claims: Vec<_> = subscriptions
        .iter()
        .map(|subscription| with_topic_ids(&subscription.owned_partitions))
        .collect();
    let mut shares = BTreeMap::<usize, BTreeSet<_>>::new();
    for (topic, name) in TOPICS.iter().enumerate() {
        let readers = (0..members.len()).filter(|&position| {
            subscriptions[position]
                .topics
                .iter()
                .any(|subscribed| subscribed == name)
        });
        for (partition, reader) in broker.partitions(topic).zip(readers.cycle()) {
            if claims
                .iter()
                .enumerate()
                .all(|(position, claim)| position == reader || !claim.contains(&partition))
            {
                shares.entry(reader).or_default().insert(partition);
            }
        }
    }
    let assignments = members.iter().enumerate().map(|(position, member)| {
        let assigned_partitions = with_topic_names(shares.entry(position).or_default());
        let assignment = consumer_protocol::encode(
            &Assignment {
                assigned_partitions,
                user_data: None,
            },
            3,
        );
        MemberAssignment {
            member_id: member.member_id.clone(),
            assignment,
        }
    });
    assignments.collect()
}

impl Member {
    pub fn new(kind: Kind, instance_id: Option<String>, topics: BTreeSet<usize>) -> Self {
        Self {
            kind,
            instance_id,
            topics,
            ..Self::default()
        }
    }

    pub fn subscribe(&mut self, topics: BTreeSet<usize>) {
        self.topics = topics;
        self.phase = Phase::Join;
        self.has_sent_all_fields = false;
    }

    pub fn may_commit(&self) -> bool {
        self.kind == Kind::Consumer || matches!(self.phase, Phase::Heartbeat)
    }

    /// Makes a consumer-protocol member stop reading the partitions that it was told to revoke.
    pub fn revoke(&mut self) {
        if self.kind == Kind::Consumer {
            self.owned = self.given.clone();
        }
    }

    fn topic_names(&self) -> Vec<String> {
        self.topics
            .iter()
            .map(|&topic| TOPICS[topic].to_owned())
            .collect()
    }

    /// Sends the member's next request.
    pub fn send(&mut self, broker: &mut Broker) -> Reply {
        if self.kind == Kind::Consumer {
            return self.consumer_heartbeat(self.epoch, broker);
        }
        let group_id = GROUP.to_owned();
        let member_id = self.id.clone();
        let generation_id = self.epoch;
        let group_instance_id = self.instance_id.clone();
        let has_grown = self.is_leader && self.partitions_seen != broker.image.partition_count;
        match &self.phase {
            Phase::Heartbeat if !has_grown => {
                let request = HeartbeatRequest {
                    group_id,
                    generation_id,
                    member_id,
                    group_instance_id,
                };
                Reply::Code(
                    broker
                        .run(|groups, context| groups.heartbeat(&request, context))
                        .err()
                        .unwrap_or_default(),
                )
            }
            Phase::Sync(assignments, _) => {
                let request = SyncGroupRequest {
                    group_id,
                    generation_id,
                    member_id,
                    group_instance_id,
                    protocol_type: Some(PROTOCOL_TYPE.to_owned()),
                    protocol_name: Some(ASSIGNOR.to_owned()),
                    assignments: assignments.clone(),
                };
                let waiter = broker.new_waiter();
                broker.run(|groups, context| groups.sync_group(&request, waiter, context));
                Reply::Later(waiter)
            }
            _ => self.join(broker),
        }
    }

    fn join(&mut self, broker: &mut Broker) -> Reply {
        self.phase = Phase::Join;
        self.owned.retain(|_| self.kind == Kind::Cooperative);
        let subscription = Subscription {
            topics: self.topic_names(),
            owned_partitions: with_topic_names(&self.owned),
            ..Default::default()
        };
        let metadata = consumer_protocol::encode(&subscription, 3);
        let request = JoinGroupRequest {
            group_id: GROUP.to_owned(),
            session_timeout_ms: SESSION_MS,
            rebalance_timeout_ms: REBALANCE_MS,
            member_id: self.id.clone(),
            group_instance_id: self.instance_id.clone(),
            protocol_type: PROTOCOL_TYPE.to_owned(),
            protocols: vec![GroupProtocol {
                name: ASSIGNOR.to_owned(),
                metadata,
            }],
            reason: None,
        };
        let waiter = broker.new_waiter();
        broker.run(|groups, context| groups.join_group(&request, caller(9), waiter, context));
        Reply::Later(waiter)
    }

    fn consumer_heartbeat(&mut self, member_epoch: i32, broker: &mut Broker) -> Reply {
        if self.id.is_empty() {
            self.id = format!("member-{}", broker.random.u32(..));
        }
        let sends_all_fields = !std::mem::replace(&mut self.has_sent_all_fields, true);
        let has_owned_changed = self.reported.replace(self.owned.clone()).as_ref() != Some(&self.owned);
        let owned = self.owned.iter().map(|&(topic, index)| TopicPartitions {
            topic_id: topic_id(topic),
            partitions: vec![index],
        });
        // A member with two topics subscribes by regular expression, so that the tests cover both kinds of
        // subscription.
        let (names, regex) = match self.topics.len() {
            2 => (Vec::new(), self.topic_names().join("|")),
            _ => (self.topic_names(), String::new()),
        };
        let request = ConsumerGroupHeartbeatRequest {
            group_id: GROUP.to_owned(),
            member_id: self.id.clone(),
            member_epoch,
            instance_id: self.instance_id.clone(),
            rack_id: None,
            rebalance_timeout_ms: if sends_all_fields { REBALANCE_MS } else { -1 },
            subscribed_topic_names: sends_all_fields.then_some(names),
            subscribed_topic_regex: sends_all_fields.then_some(regex),
            server_assignor: (sends_all_fields && self.topics.len() == 1).then(|| "range".to_owned()),
            topic_partitions: (sends_all_fields || has_owned_changed).then(|| owned.collect()),
        };
        assert!(check_heartbeat(&request, 1).is_ok());
        broker
            .run(|groups, context| groups.consumer_heartbeat(&request, caller(1), context))
            .map_or_else(|error| Reply::Code(error.code), Reply::Heartbeat)
    }

    /// Leaves the group. A classic static member sends no request, like a real one.
    pub fn leave(mut self, broker: &mut Broker) {
        match (self.kind, self.instance_id.is_some()) {
            (Kind::Consumer, is_static) => {
                drop(self.consumer_heartbeat(if is_static { LEAVE_STATIC } else { LEAVE }, broker))
            }
            (_, false) => {
                let leaving = vec![LeavingMember {
                    member_id: self.id,
                    ..Default::default()
                }];
                broker.run(|groups, context| groups.leave_group(GROUP, leaving, context));
            }
            (_, true) => {}
        }
    }

    /// Handles a reply, and returns whether the member now owns exactly the assignment in that reply.
    pub fn handle_reply(&mut self, reply: Reply, broker: &Broker) -> bool {
        match reply {
            Reply::Later(_) => unreachable!("a member waits for its answer"),
            Reply::Code(ErrorCode::NONE) => {}
            Reply::Code(code) => self.fail(code),
            Reply::Delayed(DelayedResponse::Join(joined)) => self.joined(joined, broker),
            Reply::Delayed(DelayedResponse::Sync(synced)) if synced.error_code.is_error() => {
                self.fail(synced.error_code)
            }
            Reply::Delayed(DelayedResponse::Sync(synced)) => {
                let (assignment, _) =
                    consumer_protocol::decode::<Assignment>(&synced.assignment).unwrap_or_default();
                let before =
                    std::mem::replace(&mut self.owned, with_topic_ids(&assignment.assigned_partitions));
                if let Phase::Sync(_, Some(seen)) = self.phase {
                    self.partitions_seen = seen;
                }
                self.phase = if before.is_subset(&self.owned) {
                    Phase::Heartbeat
                } else {
                    Phase::Join
                };
                return true;
            }
            Reply::Heartbeat(response) => {
                self.epoch = response.member_epoch;
                let Some(assignment) = response.assignment else {
                    return false;
                };
                let given = assignment.topic_partitions.iter().flat_map(|topic| {
                    topic
                        .partitions
                        .iter()
                        .map(|&index| (usize::from(topic.topic_id.0[0]) - 1, index))
                });
                self.given = given.collect();
                self.owned.extend(&self.given);
                return self.owned == self.given;
            }
        }
        false
    }

    fn joined(&mut self, joined: JoinGroupResponse, broker: &Broker) {
        match joined.error_code {
            ErrorCode::MEMBER_ID_REQUIRED => self.id = joined.member_id,
            ErrorCode::NONE => {
                self.is_leader = joined.leader == joined.member_id;
                self.id = joined.member_id;
                self.epoch = joined.generation_id;
                self.phase = match self.is_leader && !joined.skip_assignment {
                    true => Phase::Sync(
                        assign(&joined.members, broker),
                        Some(broker.image.partition_count),
                    ),
                    false => Phase::Sync(Vec::new(), None),
                };
            }
            code => self.fail(code),
        }
    }

    fn fail(&mut self, code: ErrorCode) {
        self.has_sent_all_fields = false;
        match code {
            // The tests use this error to simulate a lost reply.
            ErrorCode::NOT_COORDINATOR if matches!(self.phase, Phase::Heartbeat) => {}
            ErrorCode::NOT_COORDINATOR | ErrorCode::REBALANCE_IN_PROGRESS => self.phase = Phase::Join,
            ErrorCode::STALE_MEMBER_EPOCH => {}
            ErrorCode::ILLEGAL_GENERATION | ErrorCode::FENCED_MEMBER_EPOCH => self.start_over(),
            ErrorCode::UNKNOWN_MEMBER_ID if self.kind == Kind::Consumer => self.start_over(),
            // All of these but `UNKNOWN_MEMBER_ID` are fatal to a real client, whose process is then restarted.
            ErrorCode::UNKNOWN_MEMBER_ID
            | ErrorCode::FENCED_INSTANCE_ID
            | ErrorCode::UNRELEASED_INSTANCE_ID
            | ErrorCode::GROUP_ID_NOT_FOUND => {
                self.id.clear();
                self.start_over();
            }
            code => panic!("{self:?} did not expect {code:?}"),
        }
    }

    fn start_over(&mut self) {
        self.epoch = JOIN;
        self.phase = Phase::Join;
        self.owned = BTreeSet::new();
        self.given = BTreeSet::new();
    }
}
