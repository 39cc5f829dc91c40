//! Members of both protocols join, leave, die and commit, while replies are lost and the coordinator restarts.
//!
//! `RAUDAL_TEST_SEEDS=10000` runs more seeds. A failure names its seed.

use std::collections::{BTreeMap, BTreeSet};

use super::members::{Kind, Member, Reply};
use super::{Broker, GROUP, Partition, RETENTION_MS, TOPICS, commit_request};
use crate::coordinator::group::{Answer, Membership};
use crate::coordinator::state_machine::Sweep;
use crate::protocol::wire::{DescribedConsumerGroup, DescribedGroup, ErrorCode, OffsetCommitRequest};

const SEATS: usize = 5;
const MIXES: [&[Kind]; 6] = [
    &[Kind::Eager],
    &[Kind::Cooperative],
    &[Kind::Consumer],
    &[Kind::Eager, Kind::Consumer],
    &[Kind::Cooperative, Kind::Cooperative, Kind::Consumer],
    &[Kind::Eager, Kind::Cooperative, Kind::Consumer],
];

/// Where one process after another runs.
#[derive(Debug, Default)]
struct Seat {
    member: Option<Member>,
    is_static: bool,
    partitions_seen: usize,
    /// With the batches that must be committed before it is delivered.
    reply: Option<(Reply, usize)>,
    /// The steps at which it last sent, sent what brought its partitions, and was given up on.
    sent_at: usize,
    granted_at: usize,
    dropped_at: usize,
}

impl Seat {
    /// A member that the coordinator has given up on reads on until it hears so, and only its commits
    /// can be stopped.
    fn rightly_reads(&self, partition: &Partition) -> bool {
        self.granted_at > self.dropped_at
            && self.member.as_ref().is_some_and(|it| it.owned.contains(partition))
    }
}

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
    seats: [Seat; SEATS],
    step: usize,
    committed_batches: usize,
    /// Each accepted commit, after the batches that it needs.
    accepted: Vec<(usize, Partition, i64)>,
    /// Commits that may arrive once more, much later.
    echoes: Vec<(usize, Partition, OffsetCommitRequest)>,
    is_consumer_group: bool,
    tally: Tally,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut broker = Broker::new(!seed);
        let mut random = fastrand::Rng::with_seed(seed);
        broker.settings.initial_rebalance_delay_ms = random.i32(0..2) * 500;
        let seats = std::array::from_fn(|_| Seat { is_static: random.u8(..3) == 0, ..Seat::default() });
        let (step, committed_batches, accepted, echoes, is_consumer_group, tally) = Default::default();
        let kinds = MIXES[seed as usize % MIXES.len()];
        Self {
            broker,
            random,
            kinds,
            seats,
            step,
            committed_batches,
            accepted,
            echoes,
            is_consumer_group,
            tally,
        }
    }

    fn membership(&self) -> Option<&Membership> {
        self.broker.coordinator.groups.get(GROUP).map(|group| &group.membership)
    }

    /// The generation or epoch that the coordinator has for a member.
    fn epoch_of(&self, id: &str) -> Option<i32> {
        match self.membership()? {
            Membership::Classic(classic) => classic.members.get(id).map(|_| classic.generation),
            Membership::Consumer(consumer) => consumer.members.get(id).map(|member| member.epoch),
        }
    }

    fn partitions(&self) -> Vec<Partition> {
        (0..TOPICS.len()).flat_map(|topic| self.broker.partitions(topic)).collect()
    }

    fn readers(&self, partition: Partition) -> Vec<usize> {
        (0..SEATS).filter(|&place| self.seats[place].rightly_reads(&partition)).collect()
    }

    fn some_topics(&mut self) -> BTreeSet<usize> {
        [0].into_iter().chain((1..TOPICS.len()).filter(|_| self.random.u8(..4) > 0)).collect()
    }

    fn start(&mut self, place: usize) {
        let kind = self.kinds[self.random.usize(..self.kinds.len())];
        let topics = self.some_topics();
        let seat = &mut self.seats[place];
        let mut member = Member::new(kind, seat.is_static.then(|| format!("seat-{place}")), topics);
        // A restarted leader does not assign, so real ones miss a topic that grew while they were down.
        member.partitions_seen = seat.partitions_seen;
        seat.member = Some(member);
    }

    fn stop(&mut self, place: usize) -> Option<Member> {
        self.seats[place].reply = None;
        self.seats[place].member.take()
    }

    /// A member takes its reply if that is ready, or else sends its next request.
    fn act(&mut self, place: usize, is_lossy: bool) {
        let seat = &mut self.seats[place];
        let Some(member) = &mut seat.member else { return };
        if self.random.u8(..3) == 0 && seat.reply.is_none() {
            member.revoke();
        }
        let is_ready =
            |(reply, end): &mut _| !matches!(reply, Reply::Later(_)) && *end <= self.committed_batches;
        if is_lossy && seat.reply.take().is_some() {
            member.hear(Reply::Code(ErrorCode::NOT_COORDINATOR), &self.broker);
        } else if let Some((reply, _)) = seat.reply.take_if(is_ready) {
            if member.hear(reply, &self.broker) {
                (seat.granted_at, seat.partitions_seen) = (seat.sent_at, member.partitions_seen);
            }
        } else if seat.reply.is_none() {
            seat.reply = Some((member.send(&mut self.broker), self.broker.log.len()));
            seat.sent_at = self.step;
        }
    }

    fn commit_own(&mut self, place: usize, partition: Partition) -> bool {
        let reads = |member: &&Member| member.may_commit() && member.owned.contains(&partition);
        let Some(member) = self.seats[place].member.as_ref().filter(reads) else { return false };
        let request = commit_request(&member.id, member.epoch, partition, self.step as i64);
        let is_accepted = self.commit(place, partition, &request, false);
        self.echoes.push((place, partition, request));
        is_accepted
    }

    fn commit(
        &mut self,
        place: usize,
        partition: Partition,
        request: &OffsetCommitRequest,
        is_echo: bool,
    ) -> bool {
        if self.broker.commit(request).is_error() {
            self.tally.fenced_commits += 1;
            return false;
        }
        // A member can give a partition up without leaving its epoch, and no request shows which came first.
        let is_excused =
            is_echo && self.epoch_of(&request.member_id) == Some(request.generation_id_or_member_epoch);
        let is_alone = self.readers(partition).iter().all(|&reader| reader == place);
        assert!(is_alone || is_excused, "a stale commit is accepted: {request:?} in {:?}", self.seats);
        self.accepted.push((
            self.broker.log.len(),
            partition,
            request.topics[0].partitions[0].committed_offset.0,
        ));
        self.tally.commits += 1;
        true
    }

    /// All that is stored of the members. A classic group is not stored while it rebalances.
    fn described(&self) -> (Option<DescribedConsumerGroup>, Option<DescribedGroup>) {
        let Broker { coordinator, image, .. } = &self.broker;
        let classic = coordinator.describe_classic(GROUP).ok().filter(|it| it.group_state == "Stable");
        (coordinator.describe_consumer(GROUP, image).ok(), classic)
    }

    fn restart(&mut self) {
        let live = self.described();
        let batches = self.broker.log.len();
        let kept = self.random.usize(self.committed_batches..=batches);
        self.broker.log.truncate(kept);
        self.accepted.retain(|(end, ..)| *end <= kept);
        (self.committed_batches, self.tally.lost_batches) = (kept, self.tally.lost_batches + batches - kept);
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
        for (reply, end) in self.seats.iter_mut().filter_map(|seat| seat.reply.as_mut()) {
            if matches!(reply, Reply::Later(_)) || *end > kept {
                (*reply, *end) = (Reply::Code(ErrorCode::NOT_COORDINATOR), 0);
            }
        }
        let expected: BTreeMap<_, _> =
            self.accepted.iter().map(|&(_, partition, offset)| (partition, offset)).collect();
        assert_eq!(self.broker.offsets(), Vec::from_iter(expected), "a commit is lost");
    }

    /// Takes the answers to their members, and checks who reads what.
    fn end_step(&mut self) {
        let answers = std::mem::take(&mut self.broker.answers);
        let joins = answers.iter().filter_map(|(_, answer)| match answer {
            Answer::Join(joined) if !joined.skip_assignment => Some(joined),
            _ => None,
        });
        // A generation starts without the static members that were too slow to join it.
        let mut absent: BTreeSet<_> = joins
            .clone()
            .flat_map(|it| &it.members)
            .filter(|it| it.group_instance_id.is_some())
            .map(|it| &it.member_id)
            .collect();
        joins.for_each(|joined| _ = absent.remove(&joined.member_id));
        for place in 0..SEATS {
            let id = self.seats[place].member.as_ref().map(|member| &member.id);
            let is_dropped = id.is_none_or(|id| absent.contains(id) || self.epoch_of(id).is_none());
            let seat = &mut self.seats[place];
            seat.dropped_at = if is_dropped { self.step } else { seat.dropped_at };
            if let Some((Reply::Later(awaited), _)) = seat.reply
                && let Some((_, answer)) = answers.iter().find(|(ticket, _)| *ticket == awaited)
            {
                seat.reply = Some((Reply::Answer(answer.clone()), self.broker.log.len()));
            }
        }
        for partition in self.partitions() {
            assert!(self.readers(partition).len() < 2, "{partition:?} has two owners: {:?}", self.seats);
        }
        let is_consumer_group = matches!(self.membership(), Some(Membership::Consumer(_)));
        self.tally.migrations += usize::from(
            std::mem::replace(&mut self.is_consumer_group, is_consumer_group) != is_consumer_group,
        );
        self.step += 1;
    }

    fn stir(&mut self) {
        let place = self.random.usize(..SEATS);
        match self.random.u32(..200) {
            0..10 if self.seats[place].member.is_none() => self.start(place),
            0 => drop(self.stop(place)),
            1 | 2 => self.stop(place).into_iter().for_each(|member| member.leave(&mut self.broker)),
            10 => {
                let topics = self.some_topics();
                let Seat { member, reply, .. } = &mut self.seats[place];
                member.iter_mut().filter(|_| reply.is_none()).for_each(|it| it.subscribe(topics.clone()));
            }
            11 if self.broker.image.partition_count < 12 => self.broker.grow(place % TOPICS.len()),
            12 | 13 => self.restart(),
            14 => self.broker.pass(self.random.i64(0..2500)),
            15..20 => self.act(place, true),
            20..23 if !self.echoes.is_empty() => {
                let (place, partition, request) =
                    self.echoes.swap_remove(self.random.usize(..self.echoes.len()));
                self.commit(place, partition, &request, true);
            }
            23..40 => {
                let owned = self.seats[place].member.iter().flat_map(|member| member.owned.clone());
                let chosen = self.random.choice(owned.collect::<Vec<_>>());
                chosen.map(|partition| self.commit_own(place, partition));
            }
            40..55 => self.broker.pass(self.random.i64(0..300)),
            55..80 => self.committed_batches = self.broker.log.len(),
            _ => self.act(place, false),
        }
        self.end_step();
    }

    /// Without further faults, each partition that is wanted gets one reader, who can commit.
    fn settle(&mut self) {
        for _ in 0..150 {
            self.broker.pass(200);
            self.end_step();
            for place in 0..SEATS {
                self.committed_batches = self.broker.log.len();
                self.act(place, false);
                self.end_step();
            }
        }
        for partition in self.partitions() {
            let wanting = (0..SEATS).filter(|&place| {
                self.seats[place].member.as_ref().is_some_and(|it| it.topics.contains(&partition.0))
            });
            let wanting: Vec<_> = wanting.collect();
            let readers = wanting.iter().filter(|&&place| self.commit_own(place, partition)).count();
            assert_eq!(readers, wanting.len().min(1), "readers of {partition:?} in {:?}", self.seats);
        }
        assert!(self.broker.unanswered.is_empty(), "a ticket is never answered");
    }

    /// Once everyone has died and the offsets have expired, nothing is left in memory or in the log.
    fn abandon(&mut self) {
        (0..20).for_each(|_| self.broker.pass(1000));
        assert!(self.broker.unanswered.is_empty(), "a ticket is never answered");
        self.broker.pass(RETENTION_MS);
        self.broker.sweep(Sweep::Expired);
        assert_eq!((self.broker.coordinator.bytes(), self.broker.coordinator.next_deadline()), (0, None));
        self.broker.compact(0..self.broker.log.len(), true);
        assert_eq!(self.broker.log.concat().len(), 0, "records outlive their group");
    }
}

fn simulate(seed: u64) -> Tally {
    let mut world = World::new(seed);
    for _ in 0..2 {
        (0..700).for_each(|_| world.stir());
        world.settle();
    }
    (0..100).for_each(|_| world.stir());
    world.abandon();
    world.tally
}

#[test]
fn a_group_has_one_owner_for_each_partition_keeps_its_commits_and_settles() {
    let seeds = std::env::var("RAUDAL_TEST_SEEDS").map_or(60, |seeds| seeds.parse().unwrap());
    let run =
        |seed| std::panic::catch_unwind(|| simulate(seed)).unwrap_or_else(|_| panic!("seed {seed} fails"));
    let tallies: Vec<_> = (0..seeds).map(run).collect();
    let counts = [
        |it: &Tally| it.commits,
        |it: &Tally| it.fenced_commits,
        |it: &Tally| it.lost_batches,
        |it: &Tally| it.migrations,
    ];
    let totals = counts.map(|count| tallies.iter().map(count).sum::<usize>());
    assert!(totals.iter().all(|total| *total > tallies.len()), "too tame: {totals:?}");
}

#[test]
fn a_seed_repeats_exactly() {
    assert_eq!(simulate(5), simulate(5));
}
