//! A test harness that gives a group coordinator a simulated clock, topics and a log.

mod loading;
mod members;
mod model;
mod offsets;
mod revocation;
mod share;
mod subscriptions;

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Caller, Coordinator, DelayedResponse, OperationContext, Record, WaiterId};
use crate::config::Settings;
use crate::coordinator::state_machine::{ContextInputs, Sweep};
use crate::metadata::{Image, PartitionChange, TopicCreation};
use crate::protocol::ids::{Offset, PartitionIndex, Uuid};
use crate::protocol::wire::{CommitPartition, CommitTopic, ErrorCode, OffsetCommitRequest, OffsetFetchGroup};

const GROUP: &str = "readers";
const TOPICS: [&str; 3] = ["a", "b", "c"];
const SESSION_MS: i32 = 3000;
const RETENTION_MS: i64 = 600_000;

/// A topic's index in [`TOPICS`], and a partition index.
type Partition = (usize, i32);

fn topic_id(topic: usize) -> Uuid {
    Uuid([topic as u8 + 1; 16])
}

fn topic_named(name: &str) -> usize {
    TOPICS.iter().position(|topic| *topic == name).unwrap()
}

fn caller(version: i16) -> Caller<'static> {
    Caller {
        version,
        client_id: "test",
        address: Ipv4Addr::LOCALHOST.into(),
        acl_identity: None,
    }
}

fn commit_request(
    member_id: &str,
    epoch: i32,
    (topic, partition_index): Partition,
    offset: i64,
) -> OffsetCommitRequest {
    let partitions = vec![CommitPartition {
        partition_index,
        committed_offset: Offset(offset),
        ..Default::default()
    }];
    OffsetCommitRequest {
        group_id: GROUP.to_owned(),
        generation_id_or_member_epoch: epoch,
        member_id: member_id.to_owned(),
        topics: vec![CommitTopic {
            name: TOPICS[topic].to_owned(),
            partitions,
            ..Default::default()
        }],
        ..Default::default()
    }
}

/// An encoded record in the simulated log.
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
    /// The log, with one batch for each operation that wrote records.
    log: Vec<Vec<Stored>>,
    last_waiter_id: u64,
    unanswered: BTreeSet<WaiterId>,
    responses: Vec<(WaiterId, DelayedResponse)>,
}

impl Broker {
    /// Creates a broker whose topics each have two partitions.
    fn new(seed: u64) -> Self {
        let mut settings = Settings::default();
        settings.min_session_timeout_ms = SESSION_MS;
        settings.consumer_session_timeout_ms = SESSION_MS;
        settings.initial_rebalance_delay_ms = 0;
        settings.offsets_retention_minutes = RETENTION_MS / 60_000;
        let mut broker = Self {
            coordinator: Coordinator::default(),
            image: Arc::default(),
            settings,
            random: fastrand::Rng::with_seed(seed),
            start: Instant::now(),
            now_ms: 0,
            log: Vec::new(),
            last_waiter_id: 0,
            unanswered: BTreeSet::new(),
            responses: Vec::new(),
        };
        for (topic, name) in TOPICS.iter().enumerate() {
            broker.change_metadata(TopicCreation::new(topic_id(topic), name, &Default::default()));
            (0..2).for_each(|_| broker.add_partition(topic));
        }
        broker
    }

    fn change_metadata(&mut self, record: impl Into<crate::metadata::Record>) {
        Arc::make_mut(&mut self.image).replay(&record.into()).unwrap();
    }

    fn partitions(&self, topic: usize) -> impl Iterator<Item = Partition> + use<> {
        (0..self.image.topics[TOPICS[topic]].partitions.len() as i32).map(move |index| (topic, index))
    }

    /// Adds a partition to a topic.
    fn add_partition(&mut self, topic: usize) {
        let index = PartitionIndex::at(self.partitions(topic).count());
        let partition = crate::metadata::Partition {
            replicas: vec![Default::default()],
            ..Default::default()
        };
        self.change_metadata(PartitionChange {
            topic_id: topic_id(topic),
            index,
            partition,
        });
    }

    /// Runs one operation, appends its records to the log, and collects its responses.
    fn run<T>(&mut self, operation: impl FnOnce(&mut Coordinator, &mut OperationContext<'_>) -> T) -> T {
        let mut random = || self.random.u64(..);
        let mut context = OperationContext::new(ContextInputs {
            now: self.start + Duration::from_millis(self.now_ms as u64),
            wall_ms: self.now_ms,
            image: &self.image,
            settings: &self.settings,
            random: &mut random,
            used_bytes: self.coordinator.bytes(),
            producer: None,
        });
        let reply = operation(&mut self.coordinator, &mut context);
        let batch = context.records.iter().map(|record| {
            let mut key = Vec::new();
            let mut value = Vec::new();
            let has_value = record.encode(&mut key, &mut value);
            Stored {
                key,
                value: has_value.then_some(value),
                timestamp_ms: self.now_ms,
            }
        });
        self.log
            .extend(Some(batch.collect::<Vec<_>>()).filter(|batch| !batch.is_empty()));
        for (waiter, response) in context.responses {
            assert!(self.unanswered.remove(&waiter), "{waiter:?} is answered twice");
            self.responses.push((waiter, response));
        }
        reply
    }

    fn new_waiter(&mut self) -> WaiterId {
        self.last_waiter_id += 1;
        self.unanswered.insert(WaiterId(self.last_waiter_id));
        WaiterId(self.last_waiter_id)
    }

    /// Advances the clock, and runs the ticks that are due.
    fn advance_clock(&mut self, millis: i64) {
        self.now_ms += millis;
        assert!(
            (0..5).any(|_| !self.run(Coordinator::tick)),
            "a deadline is due again at once"
        );
    }

    fn sweep(&mut self, sweep: Sweep<'_>) {
        self.run(|coordinator, context| coordinator.sweep(sweep, None, context));
    }

    /// Replaces the coordinator with one that is loaded from the log.
    fn restart(&mut self) {
        self.coordinator = Coordinator::default();
        self.unanswered.clear();
        for Stored {
            key,
            value,
            timestamp_ms,
        } in self.log.concat()
        {
            let record = Record::decode(&key, value.as_deref()).unwrap().unwrap();
            self.run(|coordinator, context| coordinator.replay(&record, timestamp_ms, context));
        }
    }

    /// Keeps only the last record of each key within a range of batches. A range that starts after the first batch
    /// simulates a load that has already read the earlier batches when the log cleaner compacts the rest.
    fn compact(&mut self, batches: std::ops::Range<usize>, drops_tombstones: bool) {
        let mut seen = BTreeSet::new();
        for batch in self.log[batches].iter_mut().rev() {
            batch.reverse();
            batch.retain(|record| {
                seen.insert(record.key.clone()) && (record.value.is_some() || !drops_tombstones)
            });
            batch.reverse();
        }
    }

    fn commit(&mut self, request: &OffsetCommitRequest) -> ErrorCode {
        self.run(|coordinator, context| coordinator.commit_offsets(request, 9, context))[0].partitions[0]
            .error_code
    }

    fn offsets(&self) -> Vec<(Partition, i64)> {
        let request = OffsetFetchGroup {
            group_id: GROUP.to_owned(),
            topics: None,
            ..Default::default()
        };
        let topics = self.coordinator.fetch_offsets(&request, 9, &self.image).unwrap();
        let offsets = topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|found| {
                (
                    (topic_named(&topic.name), found.partition_index),
                    found.committed_offset.0,
                )
            })
        });
        offsets.collect()
    }
}
