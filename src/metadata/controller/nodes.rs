//! Decides what happens when nodes start, stop, fall silent or are removed, and hands out producer ids.

use std::sync::Arc;

use super::{Operation, Proposal, internal_topics};
use crate::metadata::{
    Node, NodeRemoval, Partition, ProducerIdReservation, ProtocolUpgrade, ProtocolVersion, Topic,
};
use crate::protocol::ids::{NodeId, Offset, ProducerId, ShardId, Uuid};
use crate::protocol::wire::{
    ApiError, ErrorCode, UnregisterBrokerRequest, UnregisterBrokerResponse, structs,
};

structs! {
    /// A node has started. With another number of shards than before, its partitions are spread anew.
    ///
    /// Each partition that it leads gets a new leader epoch. A power cut may have taken a log's tail,
    /// and the epoch is how a reader learns that the offsets it read there now hold other records.
    RegisterNode {
        node: Node,
        /// The epoch of its last run, if that ended with every log synced and closed.
        clean_epoch: u64,
    }
    /// A node is about to stop. It has handed over what it could, and has given up its lease.
    StopNode { id: NodeId, epoch: u64 } + { 0 => unreplicated: Vec<Unreplicated> [0..] }
    /// A partition in which the node has acknowledged records that no other replica is sure to have.
    Unreplicated { topic_id: Uuid, index: u32 }
    /// A shard has run out of producer ids. Those left in a block at a restart are never used.
    ReserveProducerIds {}
}

impl Operation for RegisterNode {
    type Reply = ();

    fn decide(self, proposal: &mut Proposal<'_>) {
        let Node { id, epoch, directory_id, .. } = self.node;
        let before = proposal.draft.nodes.get(&id);
        let shards = self.node.shards.len();
        if before.is_some_and(|before| before.epoch == epoch) || shards == 0 || id > NodeId::MAX {
            return;
        }
        let is_resized = before.is_none_or(|before| before.shards.len() != shards);
        let old_directory = before.map(|before| before.directory_id).filter(|old| *old != Uuid::NONE);
        let before = before.filter(|before| before.directory_id == directory_id);
        let is_wiped = before.is_none();
        let is_clean = before.is_some_and(|before| before.epoch == self.clean_epoch);
        proposal.add(Node { lease_from_index: proposal.index(), ..self.node });
        // A standalone node has nobody to wait for, and an entry of its own would cost its start more syncs.
        if proposal.config.is_standalone() && proposal.draft.protocol_version < ProtocolVersion::NEWEST {
            proposal.add(ProtocolUpgrade { version: ProtocolVersion::NEWEST });
        }
        // Of the partitions that it follows, and of those that it is the preferred leader of.
        let mut dealt = [0, 0];
        proposal.change_all(
            |partition| partition.has_replica_on(id),
            |partition, _| {
                let Some(place) = partition.replicas.iter().position(|replica| replica.node == id) else {
                    return;
                };
                if is_resized {
                    let turn = &mut dealt[usize::from(place == 0)];
                    partition.replicas[place].shard = ShardId((*turn % shards) as u16);
                    *turn += 1;
                }
                if partition.leader == id {
                    partition.leader_epoch = partition.leader_epoch.next();
                }
                if is_wiped {
                    old_directory.inspect(|&old| partition.lose(id, old, Offset(0)));
                    partition.forget(id);
                } else if is_clean && partition.leader == id {
                    // It stopped without a handover, so it may have acknowledged records that no follower has.
                    partition.set_in_sync(vec![id]);
                } else if is_clean {
                    partition
                        .set_in_sync(partition.in_sync.iter().copied().filter(|node| *node != id).collect());
                } else {
                    partition.distrust(id);
                }
            },
        );
        internal_topics::add_missing_replicas(proposal);
    }
}

impl Operation for StopNode {
    type Reply = ();

    fn decide(self, proposal: &mut Proposal<'_>) {
        let Some(node) = proposal.draft.nodes.get(&self.id).filter(|node| node.epoch == self.epoch) else {
            return;
        };
        proposal.add(Node { is_fenced: true, has_stopped: true, is_lease_revoked: false, ..node.clone() });
        for Unreplicated { topic_id, index } in self.unreplicated {
            let is_led = |topic: &&Arc<Topic>| {
                topic.partitions.get(index as usize).is_some_and(|it| it.leader == self.id)
            };
            if let Some(rules) =
                proposal.draft.topic_by_id(topic_id).filter(is_led).map(|it| proposal.rules(it))
            {
                proposal
                    .change(topic_id, index as usize, rules, |partition, _| partition.trust_only_leader());
            }
        }
        proposal.settle_partitions_of(self.id);
    }
}

impl Proposal<'_> {
    fn settle_partitions_of(&mut self, id: NodeId) {
        self.change_all(|partition| partition.has_replica_on(id), |_, _| {});
    }

    /// Keeps a node that has fallen silent from renewing its lease. Its partitions stay as they are for now.
    pub fn revoke_lease(&mut self, id: NodeId) {
        if let Some(node) = self.draft.nodes.get(&id) {
            self.add(Node { is_lease_revoked: true, lease_from_index: self.index(), ..node.clone() });
        }
    }

    /// Takes a silent node out of service once its lease has run out, or puts one that is heard again back.
    pub fn set_fenced(&mut self, id: NodeId, is_fenced: bool) {
        let Some(node) = self.draft.nodes.get(&id) else { return };
        let lease_from_index = if node.is_lease_revoked { self.index() } else { node.lease_from_index };
        self.add(Node { is_fenced, is_lease_revoked: false, lease_from_index, ..node.clone() });
        self.settle_partitions_of(id);
    }

    /// The periodic round: leaders return to their preferred replicas, and internal topics grow.
    pub fn tidy_up(&mut self) {
        if self.settings.rebalances_leaders {
            let is_astray = |it: &Partition| {
                it.leader != it.replicas[0].node && it.in_sync.contains(&it.replicas[0].node)
            };
            self.change_all(is_astray, |partition, image| _ = partition.elect_preferred(image));
        }
        internal_topics::add_missing_replicas(self);
    }
}

impl Operation for UnregisterBrokerRequest {
    type Reply = UnregisterBrokerResponse;

    fn decide(self, proposal: &mut Proposal<'_>) -> UnregisterBrokerResponse {
        let broker = self.broker_id;
        let known = broker.split().filter(|_| proposal.draft.has_broker(broker));
        let error = match known {
            None => Some(ErrorCode::BROKER_ID_NOT_REGISTERED.because(format!("there is no broker {broker}"))),
            Some((id, _)) if proposal.draft.is_live(id) => Some(
                ErrorCode::INVALID_REQUEST
                    .because(format!("node {id} is running; drain it and stop it first")),
            ),
            Some((id, _)) => {
                let directory_id = proposal.draft.nodes[&id].directory_id;
                proposal.add(NodeRemoval { id });
                proposal.change_all(
                    |partition| partition.has_replica_on(id),
                    |partition, _| {
                        partition.lose(id, directory_id, Offset(0));
                        partition.forget(id);
                    },
                );
                None
            }
        };
        let (error_code, error_message) = ApiError::parts(error);
        UnregisterBrokerResponse { throttle_time_ms: 0, error_code, error_message }
    }
}

impl ReserveProducerIds {
    pub const BLOCK: i64 = 1000;
}

impl Operation for ReserveProducerIds {
    /// The first of the block.
    type Reply = ProducerId;

    fn decide(self, proposal: &mut Proposal<'_>) -> ProducerId {
        let first = proposal.draft.next_producer_id;
        proposal.add(ProducerIdReservation { next: ProducerId(first.0 + Self::BLOCK) });
        first
    }
}
