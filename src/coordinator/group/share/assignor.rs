//! Divides the partitions of a share group among its members, several of which may get the same partition.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use crate::protocol::ids::TopicIdPartition;

/// A member's index in the list of members that is passed to the assignor.
pub type Subscriber = usize;

/// The partitions of all topics that have the same subscribers, by those subscribers in ascending order.
pub type Pools = BTreeMap<Vec<Subscriber>, Vec<TopicIdPartition>>;

/// Returns each member's new assignment. `before` holds each member's previous one, in the same order.
///
/// Within a pool, all partitions get the same number of members, and that is the lowest number which leaves no member
/// idle. The members' numbers of partitions differ by at most one. A member keeps its partitions as far as this allows.
pub fn assign(pools: &Pools, before: &[&BTreeSet<TopicIdPartition>]) -> Vec<BTreeSet<TopicIdPartition>> {
    let mut holders = FxHashMap::<_, Vec<Subscriber>>::default();
    for (member, partitions) in before.iter().enumerate() {
        for partition in *partitions {
            holders.entry(*partition).or_default().push(member);
        }
    }
    let mut after = vec![BTreeSet::new(); before.len()];
    for (subscribers, partitions) in pools.iter().filter(|(_, partitions)| !partitions.is_empty()) {
        let mut pool = Pool::new(subscribers, partitions, &mut after);
        pool.keep(&holders, pool.fewest);
        pool.keep(&holders, pool.fewest + 1);
        pool.fill();
    }
    after
}

/// One pool while it is being divided.
struct Pool<'a> {
    /// How many more members each partition needs.
    vacancies: BTreeMap<TopicIdPartition, usize>,
    /// How many of the pool's partitions each subscriber has.
    counts: BTreeMap<Subscriber, usize>,
    /// The number of partitions that every subscriber must get.
    fewest: usize,
    /// How many subscribers may still get one partition more than that.
    spare: usize,
    assignments: &'a mut [BTreeSet<TopicIdPartition>],
}

impl<'a> Pool<'a> {
    fn new(
        subscribers: &[Subscriber],
        partitions: &[TopicIdPartition],
        assignments: &'a mut [BTreeSet<TopicIdPartition>],
    ) -> Self {
        let members_each = subscribers.len().div_ceil(partitions.len());
        let total = members_each * partitions.len();
        Self {
            vacancies: partitions.iter().map(|&it| (it, members_each)).collect(),
            counts: subscribers.iter().map(|&member| (member, 0)).collect(),
            fewest: total / subscribers.len(),
            spare: total % subscribers.len(),
            assignments,
        }
    }

    /// Gives a partition to a member if that is a subscriber with fewer than `limit` partitions, and the rules allow it.
    /// Returns whether it did.
    fn give(&mut self, partition: TopicIdPartition, member: Subscriber, limit: usize) -> bool {
        let (Some(count), Some(vacancies)) =
            (self.counts.get_mut(&member), self.vacancies.get_mut(&partition))
        else {
            return false;
        };
        let needs_spare = usize::from(*count == self.fewest);
        let fits = *count < limit && *vacancies > 0 && needs_spare <= self.spare;
        if !fits || !self.assignments[member].insert(partition) {
            return false;
        }
        *count += 1;
        *vacancies -= 1;
        self.spare -= needs_spare;
        true
    }

    /// Gives each subscriber the partitions that it had before, until it has `limit` partitions.
    fn keep(&mut self, holders: &FxHashMap<TopicIdPartition, Vec<Subscriber>>, limit: usize) {
        for partition in Vec::from_iter(self.vacancies.keys().copied()) {
            for &member in holders.get(&partition).into_iter().flatten() {
                self.give(partition, member, limit);
            }
        }
    }

    /// Fills each vacancy with the subscriber that has the fewest of the pool's partitions, and among those with the one
    /// that has the fewest in all.
    fn fill(&mut self) {
        let rank =
            |pool: &Self, member: Subscriber| (pool.counts[&member], pool.assignments[member].len(), member);
        let mut ranked: BTreeSet<_> = self.counts.keys().map(|&member| rank(self, member)).collect();
        let limit = self.fewest + 1;
        for (partition, vacancies) in self.vacancies.clone() {
            for _ in 0..vacancies {
                let taker = ranked
                    .iter()
                    .copied()
                    .find(|&(.., member)| self.give(partition, member, limit));
                if let Some(old_rank @ (.., member)) = taker {
                    ranked.remove(&old_rank);
                    ranked.insert(rank(self, member));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::ids::{PartitionIndex, Uuid};

    type Assignments = Vec<BTreeSet<TopicIdPartition>>;

    fn partitions(topic: u8, count: usize) -> Vec<TopicIdPartition> {
        let partition = |index| TopicIdPartition {
            topic_id: Uuid([topic; 16]),
            index: PartitionIndex::at(index),
        };
        (0..count).map(partition).collect()
    }

    fn reassign(pools: &Pools, before: &Assignments) -> Assignments {
        assign(pools, &before.iter().collect::<Vec<_>>())
    }

    #[test]
    fn any_pools_end_balanced_from_any_start_and_then_stay_as_they_are() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let member_count = random.usize(1..20);
            let mut before = vec![BTreeSet::new(); member_count];
            for _ in 0..4 {
                let mut pools = Pools::new();
                for topic in 0..random.u8(1..4) {
                    let sure = random.usize(..member_count);
                    let subscribers = (0..member_count).filter(|&it| it == sure || random.u8(..4) > 0);
                    let pool = pools.entry(subscribers.collect()).or_default();
                    pool.extend(partitions(topic, random.usize(1..12)));
                }
                let after = reassign(&pools, &before);
                let mut expected_total = 0;
                for (subscribers, partitions) in &pools {
                    let members_each = subscribers.len().div_ceil(partitions.len());
                    for partition in partitions {
                        let holders = subscribers.iter().filter(|&&it| after[it].contains(partition));
                        assert_eq!(holders.count(), members_each, "seed {seed}");
                    }
                    let total = members_each * partitions.len();
                    let fair = [total / subscribers.len(), total.div_ceil(subscribers.len())];
                    for &member in subscribers {
                        let count = partitions.iter().filter(|it| after[member].contains(it)).count();
                        assert!(count > 0 && fair.contains(&count), "seed {seed}");
                    }
                    expected_total += total;
                }
                assert_eq!(after.iter().flatten().count(), expected_total, "seed {seed}");
                assert_eq!(reassign(&pools, &after), after, "seed {seed}");
                before = after;
            }
        }
    }

    #[test]
    fn a_newcomer_changes_only_what_the_balance_needs() {
        for partition_count in 1..10 {
            let mut before = Assignments::new();
            for member_count in 1..30_usize {
                before.push(BTreeSet::new());
                let pools = Pools::from([((0..member_count).collect(), partitions(1, partition_count))]);
                let after = reassign(&pools, &before);
                let lost: usize = before
                    .iter()
                    .zip(&after)
                    .map(|(old, new)| (old - new).len())
                    .sum();
                assert!(
                    lost <= after[member_count - 1].len(),
                    "{member_count} members on {partition_count} partitions"
                );
                before = after;
            }
        }
    }
}
