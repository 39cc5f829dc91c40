//! The broker's assignors, which share the partitions of a consumer group among its members.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use super::Partition;
use crate::metadata::Topic;

/// Members with overlapping subscriptions even each other out in rounds. Equal ones need only one.
const MAX_ROUNDS: usize = 10;

/// A member, by its place in the list of members.
pub type Subscriber = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Assignor {
    /// Each topic in runs of partitions, so that topics of one size share their members.
    Range,
    /// As even as the subscriptions allow, moving as few partitions as it can.
    Uniform,
}

/// The partitions of all topics that have the same subscribers. Any of those may take any of these.
struct Pool {
    /// What each subscriber has of it.
    shares: BTreeMap<Subscriber, Vec<Partition>>,
    unowned: Vec<Partition>,
}

fn partitions(topic: &Topic) -> impl Iterator<Item = Partition> {
    (0..topic.partitions.len() as i32).map(|index| (topic.id, index))
}

impl Assignor {
    pub fn named(name: &str) -> Option<Self> {
        [Self::Uniform, Self::Range].into_iter().find(|assignor| assignor.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Range => "range",
            Self::Uniform => "uniform",
        }
    }

    /// Gives each member's partitions. Every topic has subscribers, in ascending order.
    pub fn assign<'a>(
        self,
        topics: impl Iterator<Item = (&'a Topic, Vec<Subscriber>)>,
        before: &[&BTreeSet<Partition>],
    ) -> Vec<BTreeSet<Partition>> {
        let mut after = vec![BTreeSet::new(); before.len()];
        match self {
            Self::Range => {
                for (topic, subscribers) in topics {
                    let count = topic.partitions.len();
                    let mut left = partitions(topic);
                    for (rank, &member) in subscribers.iter().enumerate() {
                        let share = count / subscribers.len() + usize::from(rank < count % subscribers.len());
                        after[member].extend(left.by_ref().take(share));
                    }
                }
            }
            Self::Uniform => {
                let shares = uniform(topics, before).into_iter().flat_map(|pool| pool.shares);
                shares.for_each(|(member, share)| after[member].extend(share));
            }
        }
        after
    }
}

fn uniform<'a>(
    topics: impl Iterator<Item = (&'a Topic, Vec<Subscriber>)>,
    before: &[&BTreeSet<Partition>],
) -> Vec<Pool> {
    let owners: FxHashMap<_, _> = before
        .iter()
        .enumerate()
        .flat_map(|(member, owned)| owned.iter().map(move |it| (*it, member)))
        .collect();
    let mut pools = BTreeMap::new();
    let mut loads = vec![0; before.len()];
    for (topic, subscribers) in topics {
        // The pools with the least choice go first.
        let pool =
            pools.entry((subscribers.len(), subscribers)).or_insert_with_key(|(_, subscribers)| Pool {
                shares: subscribers.iter().map(|&member| (member, Vec::new())).collect(),
                unowned: Vec::new(),
            });
        for partition in partitions(topic) {
            match owners.get(&partition).and_then(|owner| Some((*owner, pool.shares.get_mut(owner)?))) {
                Some((owner, share)) => {
                    share.push(partition);
                    loads[owner] += 1;
                }
                None => pool.unowned.push(partition),
            }
        }
    }
    let mut pools: Vec<_> = pools.into_values().collect();
    for _ in 0..MAX_ROUNDS {
        if pools.iter_mut().map(|pool| pool.even_out(&mut loads)).sum::<usize>() == 0 {
            break;
        }
    }
    pools
}

impl Pool {
    /// Gives to the least loaded member: first what nobody has, and then from the most loaded for as
    /// long as that helps. It says how many partitions moved.
    fn even_out(&mut self, loads: &mut [usize]) -> usize {
        let mut takers: BTreeSet<_> = self.shares.keys().map(|&member| (loads[member], member)).collect();
        let mut givers: BTreeSet<_> =
            takers.iter().copied().filter(|(_, member)| !self.shares[member].is_empty()).collect();
        let mut unowned = std::mem::take(&mut self.unowned).into_iter();
        let mut moved = 0;
        while let Some(&(least, taker)) = takers.first() {
            let giver =
                givers.last().filter(|(most, _)| unowned.len() == 0 && *most > least + 1).map(|(_, it)| *it);
            let Some(partition) = unowned.next().or_else(|| self.shares.get_mut(&giver?)?.pop()) else {
                break;
            };
            self.shares.entry(taker).or_default().push(partition);
            for (member, change) in giver.map(|giver| (giver, -1)).into_iter().chain([(taker, 1)]) {
                takers.remove(&(loads[member], member));
                givers.remove(&(loads[member], member));
                loads[member] = loads[member].saturating_add_signed(change);
                takers.insert((loads[member], member));
                givers.extend((!self.shares[&member].is_empty()).then_some((loads[member], member)));
            }
            moved += 1;
        }
        moved
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::ids::Uuid;

    fn topics(sizes: impl Iterator<Item = usize>) -> Vec<Topic> {
        let topic = |(number, size)| Topic {
            id: Uuid([number; 16]),
            partitions: vec![Default::default(); size],
            ..Default::default()
        };
        (1..).zip(sizes).map(topic).collect()
    }

    #[test]
    fn equal_subscribers_end_within_one_partition_and_a_newcomer_moves_only_its_share() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let topics = topics((0..4).map(|_| random.usize(1..30)));
            let total: usize = topics.iter().map(|topic| topic.partitions.len()).sum();
            let mut before = Vec::new();
            for members in 1..12 {
                before.push(BTreeSet::new());
                let subscribed = topics.iter().map(|topic| (topic, (0..members).collect()));
                let after = Assignor::Uniform.assign(subscribed, &before.iter().collect::<Vec<_>>());
                assert_eq!(after.iter().flatten().collect::<BTreeSet<_>>().len(), total);
                assert!(
                    after
                        .iter()
                        .all(|share| [total / members, total.div_ceil(members)].contains(&share.len()))
                );
                assert!(
                    after
                        .iter()
                        .zip(&before)
                        .take(members - 1)
                        .all(|(after, before)| after.is_subset(before))
                );
                before = after;
            }
        }
    }

    #[test]
    fn unequal_subscribers_get_only_their_topics_and_no_move_would_even_them_further() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let topics = topics((0..5).map(|_| random.usize(1..20)));
            let mut before = vec![BTreeSet::new(); 6];
            for _ in 0..3 {
                let sure = random.usize(..6);
                let subscribers: Vec<Vec<_>> = topics
                    .iter()
                    .map(|_| (0..6).filter(|&member| member == sure || random.bool()).collect())
                    .collect();
                let after = Assignor::Uniform
                    .assign(topics.iter().zip(subscribers.clone()), &before.iter().collect::<Vec<_>>());
                for (topic, subscribers) in topics.iter().zip(&subscribers) {
                    for partition in partitions(topic) {
                        let owners: Vec<_> =
                            (0..6).filter(|&member| after[member].contains(&partition)).collect();
                        assert!(owners.len() == 1 && subscribers.contains(&owners[0]), "seed {seed}");
                        assert!(
                            subscribers.iter().all(|&other| after[other].len() + 1 >= after[owners[0]].len()),
                            "seed {seed}"
                        );
                    }
                }
                before = after;
            }
        }
    }

    #[test]
    fn range_gives_topics_of_one_size_the_same_runs() {
        let topics = topics([5, 5].into_iter());
        let none = BTreeSet::new();
        let after = Assignor::Range.assign(topics.iter().map(|topic| (topic, vec![0, 1])), &[&none, &none]);
        let indexes = |member: usize| after[member].iter().map(|(_, index)| *index).collect::<Vec<_>>();
        assert_eq!((indexes(0), indexes(1)), (vec![0, 1, 2, 0, 1, 2], vec![3, 4, 3, 4]));
    }
}
