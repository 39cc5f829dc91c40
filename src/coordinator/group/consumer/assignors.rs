//! The broker's assignors, which divide the partitions of a consumer group among its members.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use crate::metadata::Topic;
use crate::protocol::ids::TopicIdPartition;

/// The most rounds of balancing. If subscriptions overlap, balancing one [`Pool`] can unbalance another, so it takes
/// several rounds. If all members have the same subscription, one round is enough.
const MAX_ROUNDS: usize = 10;

/// A member's index in the list of members that is passed to the assignor.
pub type Subscriber = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Assignor {
    /// Gives each member a consecutive range of each topic. Topics with the same size and subscribers are divided
    /// alike.
    Range,
    /// Evens out the members' numbers of partitions. A partition leaves its owner only if the owner no longer
    /// subscribes to its topic, or has at least two more partitions than another subscriber.
    Uniform,
}

/// The partitions of all topics that have the same subscribers. Any of these subscribers may own any of them.
struct Pool {
    /// The pool's partitions that each subscriber owns.
    shares: BTreeMap<Subscriber, Vec<TopicIdPartition>>,
    unowned: Vec<TopicIdPartition>,
}

fn partitions(topic: &Topic) -> impl Iterator<Item = TopicIdPartition> {
    topic.indexes().map(|index| topic.key(index))
}

impl Assignor {
    pub fn named(name: &str) -> Option<Self> {
        [Self::Uniform, Self::Range]
            .into_iter()
            .find(|assignor| assignor.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Range => "range",
            Self::Uniform => "uniform",
        }
    }

    /// Returns each member's new target assignment. `before` holds each member's previous one, and the result lists the
    /// members in the same order. Every topic must have at least one subscriber, and its subscribers must be in
    /// ascending order.
    pub fn assign<'a>(
        self,
        topics: impl Iterator<Item = (&'a Topic, Vec<Subscriber>)>,
        before: &[&BTreeSet<TopicIdPartition>],
    ) -> Vec<BTreeSet<TopicIdPartition>> {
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
                for pool in uniform(topics, before) {
                    for (member, share) in pool.shares {
                        after[member].extend(share);
                    }
                }
            }
        }
        after
    }
}

/// Sorts the partitions into pools, leaves each partition with its owner if the owner still subscribes to its topic,
/// and then balances the pools.
fn uniform<'a>(
    topics: impl Iterator<Item = (&'a Topic, Vec<Subscriber>)>,
    before: &[&BTreeSet<TopicIdPartition>],
) -> Vec<Pool> {
    let owners: FxHashMap<_, _> = before
        .iter()
        .enumerate()
        .flat_map(|(member, owned)| owned.iter().map(move |partition| (*partition, member)))
        .collect();
    let mut pools = BTreeMap::new();
    // A member's load is the number of partitions that it owns in all pools together.
    let mut loads = vec![0; before.len()];
    for (topic, subscribers) in topics {
        // The key sorts pools by their number of subscribers, so that those with the fewest choices are balanced first.
        let pool = pools
            .entry((subscribers.len(), subscribers))
            .or_insert_with_key(|(_, subscribers)| Pool {
                shares: subscribers.iter().map(|&member| (member, Vec::new())).collect(),
                unowned: Vec::new(),
            });
        for partition in partitions(topic) {
            match owners
                .get(&partition)
                .and_then(|owner| Some((*owner, pool.shares.get_mut(owner)?)))
            {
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
        let moved: usize = pools.iter_mut().map(|pool| pool.balance(&mut loads)).sum();
        if moved == 0 {
            break;
        }
    }
    pools
}

impl Pool {
    /// Moves partitions, one at a time, to the least loaded subscriber, and returns how many moved. The unowned
    /// partitions go first. After that they come from the most loaded owner, for as long as it has at least two more
    /// than the receiver.
    fn balance(&mut self, loads: &mut [usize]) -> usize {
        // Both sets are ordered by load. All subscribers can take a partition, but only owners can give one.
        let mut takers: BTreeSet<_> = self
            .shares
            .keys()
            .map(|&member| (loads[member], member))
            .collect();
        let mut givers: BTreeSet<_> = takers
            .iter()
            .copied()
            .filter(|(_, member)| !self.shares[member].is_empty())
            .collect();
        let mut unowned = std::mem::take(&mut self.unowned).into_iter();
        let mut moved = 0;
        while let Some(&(lowest_load, taker)) = takers.first() {
            let (partition, giver) = match (unowned.next(), givers.last()) {
                (Some(partition), _) => (partition, None),
                (None, Some(&(highest_load, giver))) if highest_load > lowest_load + 1 => {
                    let Some(partition) = self.shares.get_mut(&giver).and_then(Vec::pop) else {
                        break;
                    };
                    (partition, Some(giver))
                }
                (None, _) => break,
            };
            self.shares.entry(taker).or_default().push(partition);
            let mut change_load = |member: Subscriber, change: isize| {
                takers.remove(&(loads[member], member));
                givers.remove(&(loads[member], member));
                loads[member] = loads[member].saturating_add_signed(change);
                takers.insert((loads[member], member));
                if !self.shares[&member].is_empty() {
                    givers.insert((loads[member], member));
                }
            };
            if let Some(giver) = giver {
                change_load(giver, -1);
            }
            change_load(taker, 1);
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
            partitions: std::iter::repeat_n(Default::default(), size).collect(),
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
                let after = Assignor::Uniform.assign(
                    topics.iter().zip(subscribers.clone()),
                    &before.iter().collect::<Vec<_>>(),
                );
                for (topic, subscribers) in topics.iter().zip(&subscribers) {
                    for partition in partitions(topic) {
                        let owners: Vec<_> = (0..6)
                            .filter(|&member| after[member].contains(&partition))
                            .collect();
                        assert!(
                            owners.len() == 1 && subscribers.contains(&owners[0]),
                            "seed {seed}"
                        );
                        assert!(
                            subscribers
                                .iter()
                                .all(|&other| after[other].len() + 1 >= after[owners[0]].len()),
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
        let indexes = |member: usize| {
            after[member]
                .iter()
                .map(|partition| partition.index.0)
                .collect::<Vec<_>>()
        };
        assert_eq!(
            (indexes(0), indexes(1)),
            (vec![0, 1, 2, 0, 1, 2], vec![3, 4, 3, 4])
        );
    }
}
