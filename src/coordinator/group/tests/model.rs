//! A randomized test in which members of both protocols join, leave, die and commit, while replies are lost and the
//! coordinator restarts.
//!
//! `RAUDAL_TEST_SEEDS=10000` runs more seeds. A failure names its seed.

use std::collections::{BTreeMap, BTreeSet};

use super::members::{Kind, Member, Reply};
use super::{Broker, GROUP, Partition, RETENTION_MS, TOPICS, commit_request};
use crate::coordinator::group::{DelayedResponse, Membership};
use crate::coordinator::state_machine::Sweep;
use crate::protocol::wire::{DescribedConsumerGroup, DescribedGroup, ErrorCode, OffsetCommitRequest};

const SLOTS: usize = 5;
const MIXES: [&[Kind]; 6] = [
    &[Kind::Eager],
    &[Kind::Cooperative],
    &[Kind::Consumer],
    &[Kind::Eager, Kind::Consumer],
    &[Kind::Cooperative, Kind::Cooperative, Kind::Consumer],
    &[Kind::Eager, Kind::Cooperative, Kind::Consumer],
];

/// A slot for one member at a time. A static member that restarts in the slot keeps its instance id.
#[derive(Debug, Default)]
struct Slot {
    member: Option<Member>,
    is_static: bool,
    partitions_seen: usize,
    /// The outstanding reply, with the number of batches that must be committed before it is delivered.
    reply: Option<(Reply, usize)>,
    /// The step at which the member last sent a request.
    sent_at: usize,
    /// The step at which the member sent the request that got it its partitions.
    granted_at: usize,
    /// The last step at which the coordinator did not count the member as part of the group.
    dropped_at: usize,
}

impl Slot {
    /// Returns whether the member reads `partition` with the coordinator's consent. A member that was removed keeps
    /// reading until it finds out, and the coordinator can only refuse its commits.
    fn is_valid_owner(&self, partition: &Partition) -> bool {
        self.granted_at > self.dropped_at
            && self
                .member
                .as_ref()
                .is_some_and(|member| member.owned.contains(partition))
    }
}

/// Counts the events of a run, to check that the test exercises them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Tally {
    commits: usize,
    fenced_commits: usize,
    lost_batches: usize,
    migrations: usize,
}

struct World {
    broker: Broker,
    random: fastrand::Rng,
    kinds: &'static [Kind],
    slots: [Slot; SLOTS],
    step: usize,
    committed_batches: usize,
    /// Each accepted commit: the number of batches that must survive for it to last, its partition and its offset.
    accepted: Vec<(usize, Partition, i64)>,
    /// Commits that may be delivered again much later, each with its member's slot and its partition.
    delayed_commits: Vec<(usize, Partition, OffsetCommitRequest)>,
    is_consumer_group: bool,
    tally: Tally,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut broker = Broker::new(!seed);
        let mut random = fastrand::Rng::with_seed(seed);
        broker.settings.initial_rebalance_delay_ms = random.i32(0..2) * 500;
        let slots = std::array::from_fn(|_| Slot {
            is_static: random.u8(..3) == 0,
            ..Slot::default()
        });
        Self {
            broker,
            random,
            kinds: MIXES[seed as usize % MIXES.len()],
            slots,
            step: 0,
            committed_batches: 0,
            accepted: Vec::new(),
            delayed_commits: Vec::new(),
            is_consumer_group: false,
            tally: Tally::default(),
        }
    }

    fn membership(&self) -> Option<&Membership> {
        self.broker
            .coordinator
            .groups
            .get(GROUP)
            .map(|group| &group.membership)
    }

    /// Returns the generation or epoch that the coordinator has for a member.
    fn epoch_of(&self, id: &str) -> Option<i32> {
        match self.membership()? {
            Membership::Classic(classic) => classic.members.get(id).map(|_| classic.generation),
            Membership::Consumer(consumer) => consumer.members.get(id).map(|member| member.epoch),
            Membership::Share(_) => None,
        }
    }

    fn partitions(&self) -> Vec<Partition> {
        (0..TOPICS.len())
            .flat_map(|topic| self.broker.partitions(topic))
            .collect()
    }

    fn readers(&self, partition: Partition) -> Vec<usize> {
        (0..SLOTS)
            .filter(|&position| self.slots[position].is_valid_owner(&partition))
            .collect()
    }

    fn some_topics(&mut self) -> BTreeSet<usize> {
        [0].into_iter()
            .chain((1..TOPICS.len()).filter(|_| self.random.u8(..4) > 0))
            .collect()
    }

    fn start(&mut self, position: usize) {
        let kind = self.kinds[self.random.usize(..self.kinds.len())];
        let topics = self.some_topics();
        let slot = &mut self.slots[position];
        let mut member = Member::new(kind, slot.is_static.then(|| format!("slot-{position}")), topics);
        // A restarted static leader does not compute an assignment, so a real one misses partitions that were added
        // while it was down. Keeping the count lets the simulated member notice them.
        member.partitions_seen = slot.partitions_seen;
        slot.member = Some(member);
    }

    fn stop(&mut self, position: usize) -> Option<Member> {
        self.slots[position].reply = None;
        self.slots[position].member.take()
    }

    /// Lets a member handle its reply if that is ready, or else send its next request. With `is_lossy`, an outstanding
    /// reply is lost.
    fn act(&mut self, position: usize, is_lossy: bool) {
        let slot = &mut self.slots[position];
        let Some(member) = &mut slot.member else { return };
        if self.random.u8(..3) == 0 && slot.reply.is_none() {
            member.revoke();
        }
        let is_ready =
            |(reply, end): &mut _| !matches!(reply, Reply::Later(_)) && *end <= self.committed_batches;
        if is_lossy && slot.reply.take().is_some() {
            member.handle_reply(Reply::Code(ErrorCode::NOT_COORDINATOR), &self.broker);
        } else if let Some((reply, _)) = slot.reply.take_if(is_ready) {
            if member.handle_reply(reply, &self.broker) {
                slot.granted_at = slot.sent_at;
                slot.partitions_seen = member.partitions_seen;
            }
        } else if slot.reply.is_none() {
            slot.reply = Some((member.send(&mut self.broker), self.broker.log.len()));
            slot.sent_at = self.step;
        }
    }

    fn commit_own(&mut self, position: usize, partition: Partition) -> bool {
        let reads = |member: &&Member| member.may_commit() && member.owned.contains(&partition);
        let Some(member) = self.slots[position].member.as_ref().filter(reads) else {
            return false;
        };
        let request = commit_request(&member.id, member.epoch, partition, self.step as i64);
        let is_accepted = self.commit(position, partition, &request, false);
        self.delayed_commits.push((position, partition, request));
        is_accepted
    }

    fn commit(
        &mut self,
        position: usize,
        partition: Partition,
        request: &OffsetCommitRequest,
        is_delayed: bool,
    ) -> bool {
        if self.broker.commit(request).is_error() {
            self.tally.fenced_commits += 1;
            return false;
        }
        // A member can give up a partition without changing its epoch. The coordinator then cannot tell that a delayed
        // commit is from before that, so accepting the commit is not a failure.
        let is_undetectable =
            is_delayed && self.epoch_of(&request.member_id) == Some(request.generation_id_or_member_epoch);
        let is_alone = self.readers(partition).iter().all(|&reader| reader == position);
        assert!(
            is_alone || is_undetectable,
            "a stale commit is accepted: {request:?} in {:?}",
            self.slots
        );
        self.accepted.push((
            self.broker.log.len(),
            partition,
            request.topics[0].partitions[0].committed_offset.0,
        ));
        self.tally.commits += 1;
        true
    }

    /// Describes the stored state of the members. A classic group is left out unless it is stable, because a rebalance
    /// is not stored.
    fn described(&self) -> (Option<DescribedConsumerGroup>, Option<DescribedGroup>) {
        let Broker {
            coordinator, image, ..
        } = &self.broker;
        let classic = coordinator
            .describe_classic(GROUP)
            .ok()
            .filter(|group| group.group_state == "Stable");
        (coordinator.describe_consumer(GROUP, image).ok(), classic)
    }

    /// Restarts the coordinator from a log that may have lost uncommitted batches and been compacted, and checks that
    /// the coordinator has every accepted commit whose batch survived.
    fn restart(&mut self) {
        let live = self.described();
        let batches = self.broker.log.len();
        let kept = self.random.usize(self.committed_batches..=batches);
        self.broker.log.truncate(kept);
        self.accepted.retain(|(end, ..)| *end <= kept);
        self.committed_batches = kept;
        self.tally.lost_batches = self.tally.lost_batches + batches - kept;
        let end = self.random.usize(..=kept);
        match self.random.u8(..4) {
            0 => self.broker.compact(0..end, self.random.bool()),
            1 => self.broker.compact(self.random.usize(..=end)..kept, false),
            _ => {}
        }
        self.broker.restart();
        if kept == batches {
            let loaded = self.described();
            assert!(
                live.0 == loaded.0 && (live.1.is_none() || live.1 == loaded.1),
                "{live:#?} loads as {loaded:#?}"
            );
        }
        for (reply, end) in self.slots.iter_mut().filter_map(|slot| slot.reply.as_mut()) {
            if matches!(reply, Reply::Later(_)) || *end > kept {
                *reply = Reply::Code(ErrorCode::NOT_COORDINATOR);
                *end = 0;
            }
        }
        let expected: BTreeMap<_, _> = self
            .accepted
            .iter()
            .map(|&(_, partition, offset)| (partition, offset))
            .collect();
        assert_eq!(
            self.broker.offsets(),
            Vec::from_iter(expected),
            "a commit is lost"
        );
    }

    /// Delivers the delayed responses to their members, and checks that no partition has two owners.
    fn end_step(&mut self) {
        let responses = std::mem::take(&mut self.broker.responses);
        let joins = responses.iter().filter_map(|(_, response)| match response {
            DelayedResponse::Join(joined) if !joined.skip_assignment => Some(joined),
            _ => None,
        });
        // A generation starts without the static members that were too slow to join it.
        let mut absent: BTreeSet<_> = joins
            .clone()
            .flat_map(|joined| &joined.members)
            .filter(|member| member.group_instance_id.is_some())
            .map(|member| &member.member_id)
            .collect();
        joins.for_each(|joined| _ = absent.remove(&joined.member_id));
        for position in 0..SLOTS {
            let id = self.slots[position].member.as_ref().map(|member| &member.id);
            let is_dropped = id.is_none_or(|id| absent.contains(id) || self.epoch_of(id).is_none());
            let slot = &mut self.slots[position];
            slot.dropped_at = if is_dropped { self.step } else { slot.dropped_at };
            if let Some((Reply::Later(awaited), _)) = slot.reply
                && let Some((_, response)) = responses.iter().find(|(waiter, _)| *waiter == awaited)
            {
                slot.reply = Some((Reply::Delayed(response.clone()), self.broker.log.len()));
            }
        }
        for partition in self.partitions() {
            assert!(
                self.readers(partition).len() < 2,
                "{partition:?} has two owners: {:?}",
                self.slots
            );
        }
        let is_consumer_group = matches!(self.membership(), Some(Membership::Consumer(_)));
        self.tally.migrations += usize::from(
            std::mem::replace(&mut self.is_consumer_group, is_consumer_group) != is_consumer_group,
        );
        self.step += 1;
    }

    /// Performs one random action or fault.
    fn random_step(&mut self) {
        let position = self.random.usize(..SLOTS);
        match self.random.u32(..200) {
            0..10 if self.slots[position].member.is_none() => self.start(position),
            0 => drop(self.stop(position)),
            1 | 2 => self
                .stop(position)
                .into_iter()
                .for_each(|member| member.leave(&mut self.broker)),
            10 => {
                let topics = self.some_topics();
                let Slot { member, reply, .. } = &mut self.slots[position];
                member
                    .iter_mut()
                    .filter(|_| reply.is_none())
                    .for_each(|member| member.subscribe(topics.clone()));
            }
            11 if self.broker.image.partition_count < 12 => {
                self.broker.add_partition(position % TOPICS.len())
            }
            12 | 13 => self.restart(),
            14 => self.broker.advance_clock(self.random.i64(0..2500)),
            15..20 => self.act(position, true),
            20..23 if !self.delayed_commits.is_empty() => {
                let (position, partition, request) = self
                    .delayed_commits
                    .swap_remove(self.random.usize(..self.delayed_commits.len()));
                self.commit(position, partition, &request, true);
            }
            23..40 => {
                let owned = self.slots[position]
                    .member
                    .iter()
                    .flat_map(|member| member.owned.clone());
                let chosen = self.random.choice(owned.collect::<Vec<_>>());
                chosen.map(|partition| self.commit_own(position, partition));
            }
            40..55 => self.broker.advance_clock(self.random.i64(0..300)),
            55..80 => self.committed_batches = self.broker.log.len(),
            _ => self.act(position, false),
        }
        self.end_step();
    }

    /// Runs without faults for a while, and then checks that each subscribed partition has one owner, which can commit.
    fn settle(&mut self) {
        for _ in 0..150 {
            self.broker.advance_clock(200);
            self.end_step();
            for position in 0..SLOTS {
                self.committed_batches = self.broker.log.len();
                self.act(position, false);
                self.end_step();
            }
        }
        for partition in self.partitions() {
            let wanting = (0..SLOTS).filter(|&position| {
                self.slots[position]
                    .member
                    .as_ref()
                    .is_some_and(|member| member.topics.contains(&partition.0))
            });
            let wanting: Vec<_> = wanting.collect();
            let readers = wanting
                .iter()
                .filter(|&&position| self.commit_own(position, partition))
                .count();
            assert_eq!(
                readers,
                wanting.len().min(1),
                "readers of {partition:?} in {:?}",
                self.slots
            );
        }
        assert!(self.broker.unanswered.is_empty(), "a waiter is never answered");
    }

    /// Lets all members die and the offsets expire, and then checks that nothing is left in memory or in the log.
    fn expire_everything(&mut self) {
        (0..20).for_each(|_| self.broker.advance_clock(1000));
        assert!(self.broker.unanswered.is_empty(), "a waiter is never answered");
        self.broker.advance_clock(RETENTION_MS);
        self.broker.sweep(Sweep::Expired);
        assert_eq!(
            (
                self.broker.coordinator.bytes(),
                self.broker.coordinator.next_deadline()
            ),
            (0, None)
        );
        self.broker.compact(0..self.broker.log.len(), true);
        assert_eq!(self.broker.log.concat().len(), 0, "records outlive their group");
    }
}

fn simulate(seed: u64) -> Tally {
    let mut world = World::new(seed);
    for _ in 0..2 {
        (0..700).for_each(|_| world.random_step());
        world.settle();
    }
    (0..100).for_each(|_| world.random_step());
    world.expire_everything();
    world.tally
}

#[test]
fn a_group_has_one_owner_for_each_partition_keeps_its_commits_and_settles() {
    let seeds = std::env::var("RAUDAL_TEST_SEEDS").map_or(60, |seeds| seeds.parse().unwrap());
    let run =
        |seed| std::panic::catch_unwind(|| simulate(seed)).unwrap_or_else(|_| panic!("seed {seed} fails"));
    let tallies: Vec<_> = (0..seeds).map(run).collect();
    let counts = [
        |tally: &Tally| tally.commits,
        |tally: &Tally| tally.fenced_commits,
        |tally: &Tally| tally.lost_batches,
        |tally: &Tally| tally.migrations,
    ];
    let totals = counts.map(|count| tallies.iter().map(count).sum::<usize>());
    assert!(
        totals.iter().all(|total| *total > tallies.len()),
        "too tame: {totals:?}"
    );
}

#[test]
fn a_seed_repeats_exactly() {
    assert_eq!(simulate(5), simulate(5));
}
