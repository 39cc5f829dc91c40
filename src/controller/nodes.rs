//! Decides what nodes ask for themselves: to register, and to get producer ids.

use std::ops::Range;

use super::{Operation, Placement, Proposal};
use crate::ids::{LeaderEpoch, ProducerId};
use crate::metadata::{Node, PartitionChange, ProducerIdReservation};

/// A node has started. With another number of shards than before, its partitions are spread anew.
///
/// Each of its partitions gets a new leader epoch either way. A power cut may have taken a log's tail,
/// and the epoch is how a consumer learns that the offsets it read there now hold other records.
pub struct RegisterNode(pub Node);

impl Operation for RegisterNode {
    type Reply = ();

    fn decide(self, proposal: &mut Proposal<'_>) {
        let (id, shards) = (self.0.id, self.0.shards.len());
        let resized = proposal.draft.nodes.get(&id).is_some_and(|before| before.shards.len() != shards);
        proposal.add(self.0);
        let mut placement = Placement::empty(proposal.draft.replicas().filter(|replica| replica.node == id));
        let topics: Vec<_> = proposal.draft.topics.values().cloned().collect();
        for topic in topics {
            let mut homes =
                placement.spread(&[], if resized { topic.partitions.len() } else { 0 }).into_iter();
            for (index, mut partition) in (0..).zip(topic.partitions.iter().cloned()) {
                let Some(replica) = partition.replicas.iter_mut().find(|replica| replica.node == id) else {
                    continue;
                };
                if let Some(home) = homes.next() {
                    *replica = home;
                }
                partition.leader_epoch = LeaderEpoch(partition.leader_epoch.0 + 1);
                proposal.add(PartitionChange { topic_id: topic.id, index, partition });
            }
        }
    }
}

/// A shard has run out of producer ids. Those left in a block at a restart are never used.
pub struct ReserveProducerIds;

impl Operation for ReserveProducerIds {
    type Reply = Range<i64>;

    fn decide(self, proposal: &mut Proposal<'_>) -> Range<i64> {
        const BLOCK: i64 = 1000;
        let first = proposal.draft.next_producer_id.0;
        proposal.add(ProducerIdReservation { next: ProducerId(first + BLOCK) });
        first..first + BLOCK
    }
}
