//! Sets up a share group with dead letters, and checks what it does with the records of one partition. No record may be
//! held by two consumers at once or come again after its acknowledgement was answered, and each must end up accepted or
//! among the dead letters.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::client::{back_off, retry};
use super::scenario::{DEAD_LETTERS, PLAIN};
use super::{Cluster, Partition, Sim, milestones};
use crate::config::Settings;
use crate::protocol::batch::{Header, RecordIter, batches};
use crate::protocol::ids::{LeaderEpoch, Offset, Uuid};
use crate::protocol::wire::acknowledge_type::{ACCEPT, REJECT, RENEW};
use crate::protocol::wire::*;
use crate::runtime::env::Runtime;

pub const GROUP: &str = "workers";
pub const QUEUE: Partition = Partition {
    topic: PLAIN,
    index: 0,
};
const DEAD_LETTER_PARTITION: Partition = Partition {
    topic: DEAD_LETTERS,
    index: 0,
};
pub const LOCK_DURATION: Duration = Duration::from_millis(1500);

/// Gives a node settings under which locks expire and deliveries are used up within a short run.
pub fn shorten_deliveries(settings: &mut Settings) {
    settings.min_lock_duration_ms = LOCK_DURATION.as_millis() as i32;
    settings.lock_duration_ms = settings.min_lock_duration_ms;
    settings.delivery_limit = 3;
}

/// A consumer, and the leader epoch in which its session began.
#[derive(Clone, Copy)]
pub struct Holder {
    pub consumer: usize,
    pub leader_epoch: LeaderEpoch,
}

/// A lock that its consumer has not given up.
struct Lock {
    holder: Holder,
    /// The lock lasts at least until then, even on a node whose clock runs fast.
    until: Instant,
}

/// An acceptance or a rejection that was answered without an error.
struct Settlement {
    outcome: i8,
    answered_at: Instant,
}

/// What the share consumers have learned about each offset.
#[derive(Default)]
pub struct QueueHistory {
    locks: BTreeMap<Offset, Lock>,
    /// The offsets that some consumer has tried to accept, whether or not that was answered.
    maybe_accepted: BTreeSet<Offset>,
    settled: BTreeMap<Offset, Settlement>,
}

impl QueueHistory {
    /// Records the offsets that a fetch has acquired. Panics if one was settled before the fetch was sent. Returns one
    /// that another consumer holds since the same leader epoch, if there is any.
    pub fn record_acquired(
        &mut self,
        holder: Holder,
        offsets: &[Offset],
        sent_at: Instant,
    ) -> Option<Offset> {
        let mut held_twice = None;
        for &offset in offsets {
            assert!(
                (self.settled.get(&offset)).is_none_or(|settled| settled.answered_at >= sent_at),
                "delivered again: offset {offset} came after its acknowledgement was answered"
            );
            let until = sent_at + LOCK_DURATION * 9 / 10;
            let before = self.locks.insert(offset, Lock { holder, until });
            let is_held =
                |lock: Lock| lock.holder.leader_epoch == holder.leader_epoch && Sim::now() < lock.until;
            held_twice = held_twice.or(before.is_some_and(is_held).then_some(offset));
        }
        held_twice
    }

    /// Records acknowledgements that are about to be sent.
    pub fn record_sent(&mut self, holder: Holder, outcomes: &[(Offset, i8)]) {
        for &(offset, outcome) in outcomes.iter().filter(|(_, outcome)| *outcome != RENEW) {
            if (self.locks.get(&offset)).is_some_and(|lock| lock.holder.consumer == holder.consumer) {
                self.locks.remove(&offset);
            }
            self.maybe_accepted.extend((outcome == ACCEPT).then_some(offset));
        }
    }

    /// Records acknowledgements that were answered without an error. Panics if an offset was settled before.
    pub fn record_answered(&mut self, outcomes: &[(Offset, i8)]) {
        for &(offset, outcome) in outcomes
            .iter()
            .filter(|(_, outcome)| [ACCEPT, REJECT].contains(outcome))
        {
            let answered_at = Sim::now();
            let before = self.settled.insert(offset, Settlement { outcome, answered_at });
            assert!(
                before.is_none(),
                "delivered again: offset {offset} was acknowledged twice"
            );
        }
    }

    /// Records that a consumer's session has ended.
    pub fn release_all_of(&mut self, consumer: usize) {
        self.locks.retain(|_, lock| lock.holder.consumer != consumer);
    }

    /// Panics unless each offset below `end` has the fate that its acknowledgement asked for.
    fn check_fates(&self, end: Offset, dead_letters: &BTreeSet<Offset>) {
        for offset in (0..end.0).map(Offset) {
            let is_dead = dead_letters.contains(&offset);
            match self.settled.get(&offset).map(|settled| settled.outcome) {
                Some(ACCEPT) => assert!(!is_dead, "offset {offset} was accepted, and is a dead letter"),
                Some(_) => assert!(
                    is_dead,
                    "dropped: offset {offset} was rejected, and is no dead letter"
                ),
                None => assert!(
                    is_dead || self.maybe_accepted.contains(&offset),
                    "dropped: offset {offset} was neither accepted nor made a dead letter"
                ),
            }
        }
    }
}

impl Cluster {
    /// Gives the group its settings, and creates its dead-letter topic. A node that knows the topics which are created
    /// after this also knows both of these.
    pub(super) async fn set_up_queue(&self) {
        let settings = [
            ("share.auto.offset.reset", "earliest"),
            ("errors.deadletterqueue.topic.name", DEAD_LETTERS),
        ];
        let configs = settings.map(|(name, value)| ConfigChange {
            name: name.into(),
            config_operation: config_operation::SET,
            value: Some(value.into()),
        });
        let request = IncrementalAlterConfigsRequest {
            resources: vec![ResourceToChange {
                resource_type: resource_type::GROUP,
                resource_name: GROUP.into(),
                configs: configs.into(),
            }],
            validate_only: false,
        };
        while (self.call_any_node(&request).await)
            .is_none_or(|reply| reply.responses[0].error_code.is_error())
        {
            back_off().await;
        }
        self.create_topic(DEAD_LETTERS, 1).await;
    }

    /// Waits until the group is done with every record that is known to be committed, and checks their fates.
    pub(super) async fn verify_queue(&self) {
        let end = self.history.borrow().committed_end(QUEUE);
        while self.queue_start_offset().await.is_none_or(|start| start < end) {
            back_off().await;
        }
        let dead_letters = retry(async || self.read_dead_letters().await).await;
        if !dead_letters.is_empty() {
            milestones::record("dead letters read", dead_letters.len());
        }
        self.queue.borrow().check_fates(end, &dead_letters);
    }

    async fn queue_start_offset(&self) -> Option<Offset> {
        let groups = vec![ShareGroupToDescribe {
            group_id: GROUP.into(),
            topics: None,
        }];
        let mut coordinator = self.connect_to_coordinator(GROUP.into(), 0).await?;
        let mut described = coordinator
            .call(&DescribeShareGroupOffsetsRequest { groups })
            .await?;
        let partitions = described.groups.pop()?.topics.pop()?.partitions;
        let partition = partitions.iter().find(|it| it.partition_index == QUEUE.index)?;
        (!partition.error_code.is_error()).then_some(partition.start_offset)
    }

    /// Returns the offsets that the dead letters name.
    async fn read_dead_letters(&self) -> Option<BTreeSet<Offset>> {
        let mut leader = self.connect_to_leader(DEAD_LETTER_PARTITION).await?;
        let end = leader
            .offset_at(DEAD_LETTER_PARTITION, special_timestamp::LATEST)
            .await?;
        let mut named = BTreeSet::new();
        let mut next = Offset(0);
        while next < end {
            let bytes = leader.fetch_some(DEAD_LETTERS, Uuid::NONE, next).await?;
            for (header, batch) in batches(&bytes).map_while(Result::ok) {
                for record in RecordIter::new(&header, &batch[Header::LEN..]).map(Result::unwrap) {
                    let (_, text) = (record.headers())
                        .find(|(name, _)| name == b"__dlq.errors.offset")
                        .unwrap();
                    named.insert(Offset(str::from_utf8(text.unwrap()).unwrap().parse().unwrap()));
                }
                next = header.next_offset();
            }
        }
        Some(named)
    }
}
