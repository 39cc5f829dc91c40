//! Simulated members, which do what Kafka's clients do with each reply.

use std::collections::{BTreeMap, BTreeSet};

use super::{Broker, GROUP, Partition, SESSION_MS, TOPICS, caller, topic_id, topic_named};
use crate::coordinator::group::{Answer, Ticket, check_heartbeat};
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

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Kind {
    #[default]
    Eager,
    Cooperative,
    Consumer,
}

#[derive(Debug)]
pub enum Reply {
    Later(Ticket),
    Answer(Answer),
    Heartbeat(ConsumerGroupHeartbeatResponse),
    Code(ErrorCode),
}

/// The next request of a classic member.
#[derive(Debug, Default)]
enum Phase {
    #[default]
    Join,
    /// With the number of partitions that a leader has shared out.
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
    /// What it reads.
    pub owned: BTreeSet<Partition>,
    phase: Phase,
    is_leader: bool,
    /// How many partitions there were when it last assigned.
    pub partitions_seen: usize,
    /// In the consumer protocol: what it may keep, and what the coordinator is known to have heard.
    given: BTreeSet<Partition>,
    reported: Option<BTreeSet<Partition>>,
    has_told_all: bool,
}

fn named(partitions: &BTreeSet<Partition>) -> Vec<NamedPartitions> {
    partitions
        .iter()
        .map(|&(topic, index)| NamedPartitions { topic: TOPICS[topic].to_owned(), partitions: vec![index] })
        .collect()
}

fn numbered(topics: &[NamedPartitions]) -> BTreeSet<Partition> {
    topics.iter().flat_map(|it| it.partitions.iter().map(|&index| (topic_named(&it.topic), index))).collect()
}

/// Deals each topic out in turn. What must change hands goes to nobody until its owner has let go.
fn assign(members: &[JoinedMember], broker: &Broker) -> Vec<MemberAssignment> {
    let wishes: Vec<Subscription> =
        members.iter().map(|it| consumer_protocol::decode(&it.metadata).unwrap().0).collect();
    let claims: Vec<_> = wishes.iter().map(|it| numbered(&it.owned_partitions)).collect();
    let mut shares = BTreeMap::<usize, BTreeSet<_>>::new();
    for (topic, name) in TOPICS.iter().enumerate() {
        let readers = (0..members.len()).filter(|&place| wishes[place].topics.iter().any(|it| it == name));
        for (partition, reader) in broker.partitions(topic).zip(readers.cycle()) {
            if claims.iter().enumerate().all(|(place, claim)| place == reader || !claim.contains(&partition))
            {
                shares.entry(reader).or_default().insert(partition);
            }
        }
    }
    let assignments = members.iter().enumerate().map(|(place, member)| {
        let assigned_partitions = named(shares.entry(place).or_default());
        let assignment = consumer_protocol::encode(&Assignment { assigned_partitions, user_data: None }, 3);
        MemberAssignment { member_id: member.member_id.clone(), assignment }
    });
    assignments.collect()
}

impl Member {
    pub fn new(kind: Kind, instance_id: Option<String>, topics: BTreeSet<usize>) -> Self {
        Self { kind, instance_id, topics, ..Self::default() }
    }

    pub fn subscribe(&mut self, topics: BTreeSet<usize>) {
        (self.topics, self.phase, self.has_told_all) = (topics, Phase::Join, false);
    }

    pub fn may_commit(&self) -> bool {
        self.kind == Kind::Consumer || matches!(self.phase, Phase::Heartbeat)
    }

    /// Stops reading what a consumer-protocol member has been told to give up.
    pub fn revoke(&mut self) {
        if self.kind == Kind::Consumer {
            self.owned = self.given.clone();
        }
    }

    fn topic_names(&self) -> Vec<String> {
        self.topics.iter().map(|&topic| TOPICS[topic].to_owned()).collect()
    }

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
                let request = HeartbeatRequest { group_id, generation_id, member_id, group_instance_id };
                Reply::Code(
                    broker.run(|groups, turn| groups.heartbeat(&request, turn)).err().unwrap_or_default(),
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
                let ticket = broker.ticket();
                broker.run(|groups, turn| groups.sync(&request, ticket, turn));
                Reply::Later(ticket)
            }
            _ => self.join(broker),
        }
    }

    fn join(&mut self, broker: &mut Broker) -> Reply {
        self.phase = Phase::Join;
        self.owned.retain(|_| self.kind == Kind::Cooperative);
        let subscription = Subscription {
            topics: self.topic_names(),
            owned_partitions: named(&self.owned),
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
            protocols: vec![GroupProtocol { name: ASSIGNOR.to_owned(), metadata }],
            reason: None,
        };
        let ticket = broker.ticket();
        broker.run(|groups, turn| groups.join(&request, caller(9), ticket, turn));
        Reply::Later(ticket)
    }

    fn consumer_heartbeat(&mut self, member_epoch: i32, broker: &mut Broker) -> Reply {
        if self.id.is_empty() {
            self.id = format!("member-{}", broker.random.u32(..));
        }
        let tells_all = !std::mem::replace(&mut self.has_told_all, true);
        let has_news = self.reported.replace(self.owned.clone()).as_ref() != Some(&self.owned);
        let owned = self
            .owned
            .iter()
            .map(|&(topic, index)| TopicPartitions { topic_id: topic_id(topic), partitions: vec![index] });
        // So that both forms of subscription are used.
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
            rebalance_timeout_ms: if tells_all { REBALANCE_MS } else { -1 },
            subscribed_topic_names: tells_all.then_some(names),
            subscribed_topic_regex: tells_all.then_some(regex),
            server_assignor: (tells_all && self.topics.len() == 1).then(|| "range".to_owned()),
            topic_partitions: (tells_all || has_news).then(|| owned.collect()),
        };
        assert!(check_heartbeat(&request, 1).is_ok());
        broker
            .run(|groups, turn| groups.consumer_heartbeat(&request, caller(1), turn))
            .map_or_else(|error| Reply::Code(error.code), Reply::Heartbeat)
    }

    /// A classic static member goes without a word.
    pub fn leave(mut self, broker: &mut Broker) {
        match (self.kind, self.instance_id.is_some()) {
            (Kind::Consumer, is_static) => {
                drop(self.consumer_heartbeat(if is_static { LEAVE_STATIC } else { LEAVE }, broker))
            }
            (_, false) => {
                let leaving = vec![LeavingMember { member_id: self.id, ..Default::default() }];
                broker.run(|groups, turn| groups.leave(GROUP, leaving, turn));
            }
            (_, true) => {}
        }
    }

    /// Says whether the reply has told it what to read.
    pub fn hear(&mut self, reply: Reply, broker: &Broker) -> bool {
        match reply {
            Reply::Later(_) => unreachable!("a member waits for its answer"),
            Reply::Code(ErrorCode::NONE) => {}
            Reply::Code(code) => self.fail(code),
            Reply::Answer(Answer::Join(joined)) => self.joined(joined, broker),
            Reply::Answer(Answer::Sync(synced)) if synced.error_code.is_error() => {
                self.fail(synced.error_code)
            }
            Reply::Answer(Answer::Sync(synced)) => {
                let (assignment, _) =
                    consumer_protocol::decode::<Assignment>(&synced.assignment).unwrap_or_default();
                let before = std::mem::replace(&mut self.owned, numbered(&assignment.assigned_partitions));
                if let Phase::Sync(_, Some(seen)) = self.phase {
                    self.partitions_seen = seen;
                }
                self.phase = if before.is_subset(&self.owned) { Phase::Heartbeat } else { Phase::Join };
                return true;
            }
            Reply::Heartbeat(response) => {
                self.epoch = response.member_epoch;
                let Some(assignment) = response.assignment else { return false };
                let given = assignment.topic_partitions.iter().flat_map(|it| {
                    it.partitions.iter().map(|&index| (usize::from(it.topic_id.0[0]) - 1, index))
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
                (self.id, self.epoch) = (joined.member_id, joined.generation_id);
                self.phase = match self.is_leader && !joined.skip_assignment {
                    true => Phase::Sync(assign(&joined.members, broker), Some(broker.image.partition_count)),
                    false => Phase::Sync(Vec::new(), None),
                };
            }
            code => self.fail(code),
        }
    }

    fn fail(&mut self, code: ErrorCode) {
        self.has_told_all = false;
        match code {
            // A reply that was lost.
            ErrorCode::NOT_COORDINATOR if matches!(self.phase, Phase::Heartbeat) => {}
            ErrorCode::NOT_COORDINATOR | ErrorCode::REBALANCE_IN_PROGRESS => self.phase = Phase::Join,
            ErrorCode::STALE_MEMBER_EPOCH => {}
            ErrorCode::ILLEGAL_GENERATION | ErrorCode::FENCED_MEMBER_EPOCH => self.start_over(),
            ErrorCode::UNKNOWN_MEMBER_ID if self.kind == Kind::Consumer => self.start_over(),
            // All but the first end a real process, which is then started again.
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
        (self.epoch, self.phase, self.owned, self.given) =
            (JOIN, Phase::Join, BTreeSet::new(), BTreeSet::new());
    }
}
