//! A coordinator with a clock, topics and a log of its own, for the tests to drive.

mod handover;
mod loading;
mod members;
mod model;
mod offsets;

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Answer, Caller, Coordinator, Record, Ticket, Turn};
use crate::config::Settings;
use crate::coordinator::state_machine::Sweep;
use crate::metadata::{Image, PartitionChange, TopicCreation};
use crate::protocol::ids::{Offset, Uuid};
use crate::protocol::wire::{CommitPartition, CommitTopic, ErrorCode, OffsetCommitRequest, OffsetFetchGroup};

const GROUP: &str = "readers";
const TOPICS: [&str; 3] = ["a", "b", "c"];
const SESSION_MS: i32 = 3000;
const RETENTION_MS: i64 = 600_000;

/// A topic's place in [`TOPICS`], and an index.
type Partition = (usize, i32);

fn topic_id(topic: usize) -> Uuid {
    Uuid([topic as u8 + 1; 16])
}

fn topic_named(name: &str) -> usize {
    TOPICS.iter().position(|topic| *topic == name).unwrap()
}

fn caller(version: i16) -> Caller<'static> {
    Caller { version, client_id: "test", address: Ipv4Addr::LOCALHOST.into(), limited: None }
}

fn commit_request(
    member_id: &str,
    epoch: i32,
    (topic, partition_index): Partition,
    offset: i64,
) -> OffsetCommitRequest {
    let partitions =
        vec![CommitPartition { partition_index, committed_offset: Offset(offset), ..Default::default() }];
    OffsetCommitRequest {
        group_id: GROUP.to_owned(),
        generation_id_or_member_epoch: epoch,
        member_id: member_id.to_owned(),
        topics: vec![CommitTopic { name: TOPICS[topic].to_owned(), partitions, ..Default::default() }],
        ..Default::default()
    }
}

#[derive(Clone)]
struct Stored {
    key: Vec<u8>,
    value: Option<Vec<u8>>,
    timestamp_ms: i64,
}

struct Broker {
    coordinator: Coordinator,
    image: Arc<Image>,
    settings: Settings,
    random: fastrand::Rng,
    start: Instant,
    now_ms: i64,
    /// One batch for each operation that left records.
    log: Vec<Vec<Stored>>,
    last_ticket: u64,
    unanswered: BTreeSet<Ticket>,
    answers: Vec<(Ticket, Answer)>,
}

impl Broker {
    /// Every topic starts with two partitions.
    fn new(seed: u64) -> Self {
        let mut settings = Settings::default();
        (settings.min_session_timeout_ms, settings.consumer_session_timeout_ms) = (SESSION_MS, SESSION_MS);
        (settings.initial_rebalance_delay_ms, settings.offsets_retention_minutes) =
            (0, RETENTION_MS / 60_000);
        let (coordinator, image, now_ms, log, last_ticket, unanswered, answers) = Default::default();
        let random = fastrand::Rng::with_seed(seed);
        let start = Instant::now();
        let mut broker = Self {
            coordinator,
            image,
            settings,
            random,
            start,
            now_ms,
            log,
            last_ticket,
            unanswered,
            answers,
        };
        for (topic, name) in TOPICS.iter().enumerate() {
            broker.change_metadata(TopicCreation::new(topic_id(topic), name, &Default::default()));
            (0..2).for_each(|_| broker.grow(topic));
        }
        broker
    }

    fn change_metadata(&mut self, record: impl Into<crate::metadata::Record>) {
        Arc::make_mut(&mut self.image).replay(&record.into()).unwrap();
    }

    fn partitions(&self, topic: usize) -> impl Iterator<Item = Partition> + use<> {
        (0..self.image.topics[TOPICS[topic]].partitions.len() as i32).map(move |index| (topic, index))
    }

    fn grow(&mut self, topic: usize) {
        let index = self.partitions(topic).count() as u32;
        let partition =
            crate::metadata::Partition { replicas: vec![Default::default()], ..Default::default() };
        self.change_metadata(PartitionChange { topic_id: topic_id(topic), index, partition });
    }

    fn run<T>(&mut self, operation: impl FnOnce(&mut Coordinator, &mut Turn<'_>) -> T) -> T {
        let time = (self.start + Duration::from_millis(self.now_ms as u64), self.now_ms);
        let mut random = || self.random.u64(..);
        let mut turn = Turn::new(time, &self.image, &self.settings, &mut random, self.coordinator.bytes());
        let reply = operation(&mut self.coordinator, &mut turn);
        let batch = turn.effects.records.iter().map(|record| {
            let (mut key, mut value) = Default::default();
            let has_value = record.encode(&mut key, &mut value);
            Stored { key, value: has_value.then_some(value), timestamp_ms: self.now_ms }
        });
        self.log.extend(Some(batch.collect::<Vec<_>>()).filter(|batch| !batch.is_empty()));
        for (ticket, answer) in turn.effects.answers {
            assert!(self.unanswered.remove(&ticket), "{ticket:?} is answered twice");
            self.answers.push((ticket, answer));
        }
        reply
    }

    fn ticket(&mut self) -> Ticket {
        self.last_ticket += 1;
        self.unanswered.insert(Ticket(self.last_ticket));
        Ticket(self.last_ticket)
    }

    fn pass(&mut self, millis: i64) {
        self.now_ms += millis;
        assert!((0..5).any(|_| !self.run(Coordinator::tick)), "a deadline comes round without a pause");
    }

    fn sweep(&mut self, sweep: Sweep) {
        self.run(|coordinator, turn| coordinator.sweep(sweep, None, turn));
    }

    fn restart(&mut self) {
        self.coordinator = Coordinator::default();
        self.unanswered.clear();
        for Stored { key, value, timestamp_ms } in self.log.concat() {
            let record = Record::decode(&key, value.as_deref()).unwrap().unwrap();
            self.run(|coordinator, turn| coordinator.replay(&record, timestamp_ms, turn));
        }
    }

    /// Keeps the last record of each key in a range of batches. A range that starts after the first
    /// batch is what a load sees when the cleaner overtakes it.
    fn compact(&mut self, batches: std::ops::Range<usize>, drops_tombstones: bool) {
        let mut seen = BTreeSet::new();
        for batch in self.log[batches].iter_mut().rev() {
            batch.reverse();
            batch.retain(|it| seen.insert(it.key.clone()) && (it.value.is_some() || !drops_tombstones));
            batch.reverse();
        }
    }

    fn commit(&mut self, request: &OffsetCommitRequest) -> ErrorCode {
        self.run(|coordinator, turn| coordinator.commit(request, 9, turn))[0].partitions[0].error_code
    }

    fn offsets(&self) -> Vec<(Partition, i64)> {
        let request = OffsetFetchGroup { group_id: GROUP.to_owned(), topics: None, ..Default::default() };
        let topics = self.coordinator.fetch_offsets(&request, 9, &self.image).unwrap();
        let offsets = topics.iter().flat_map(|topic| {
            topic
                .partitions
                .iter()
                .map(|it| ((topic_named(&topic.name), it.partition_index), it.committed_offset.0))
        });
        offsets.collect()
    }
}
