//! Decides what happens to a node and its partitions when the node starts, stops, is fenced or is unregistered.

use super::{Operation, Proposal, internal_topics};
use crate::metadata::{AddressConflict, Node, NodeRemoval, Partition, ProtocolUpgrade, ProtocolVersion};
use crate::protocol::ids::{NodeEpoch, NodeId, Offset, ShardId, TopicIdPartition, Uuid};
use crate::protocol::wire::{
    ApiError, ErrorCode, UnregisterBrokerRequest, UnregisterBrokerResponse, structs,
};
use crate::util::words::count;

structs! {
    /// Registers a node that has started. If its number of shards has changed, its replicas are spread over them anew.
    ///
    /// Each partition that the node leads gets a new leader epoch. A power cut may have taken the tail of a log, and
    /// the new epoch is how a consumer learns that the offsets which it read there now hold other records.
    ///
    /// The node is refused if a running node advertises one of its addresses.
    RegisterNode {
        node: Node,
        /// The node epoch of the node's previous run, if that run ended with every log synced and closed.
        clean_epoch: NodeEpoch,
    }
    /// Fences a node that is about to stop. The node has handed over the partitions that it could, and has given up its
    /// lease.
    StopNode { id: NodeId, epoch: NodeEpoch } + {
        /// The partitions in which the node has acknowledged records that no other replica is known to have.
        0 => unreplicated: Vec<TopicIdPartition> [0..],
    }
}

impl Operation for RegisterNode {
    /// The reason for a refusal. A controller of an older release sends an empty reply, and an older node ignores it.
    type Reply = Option<AddressConflict>;

    fn decide(self, proposal: &mut Proposal<'_>) -> Option<AddressConflict> {
        // A node may take the addresses of one that has ended, to replace it or to swap addresses with it. That node is
        // not always fenced, as when a whole cluster restarts, so the process that registered must still be running.
        let is_running = |other: &Node| {
            let mut members = proposal.quorum.members.iter();
            members
                .any(|member| member.raft_id == other.raft_id() && member.running_epoch == Some(other.epoch))
        };
        let conflict = proposal.draft.address_conflict(&self.node, is_running);
        if conflict.is_none() {
            self.register(proposal);
        }
        conflict
    }
}

impl RegisterNode {
    fn register(self, proposal: &mut Proposal<'_>) {
        let id = self.node.id;
        let shard_count = self.node.shards.len();
        let previous = proposal.draft.nodes.get(&id);
        let is_repeat = previous.is_some_and(|previous| previous.epoch == self.node.epoch);
        let would_abandon_replicas = !self.node.is_broker() && proposal.draft.is_broker_with_replicas(id);
        if is_repeat || would_abandon_replicas || id > NodeId::MAX {
            return;
        }
        let has_new_shard_count = previous.is_none_or(|previous| previous.shards.len() != shard_count);
        let start = self.kind_of_start(previous);
        let is_cordoned = previous.is_some_and(|previous| previous.is_cordoned);
        proposal.add(Node {
            lease_from_index: proposal.index(),
            is_cordoned,
            ..self.node
        });
        // A standalone node that has been upgraded has no other node to wait for before it raises the protocol version.
        // That goes into this entry, because an entry of its own would add syncs to the start.
        if proposal.config.is_standalone() && proposal.draft.protocol_version < ProtocolVersion::NEWEST {
            proposal.add(ProtocolUpgrade {
                version: ProtocolVersion::NEWEST,
            });
        }
        let mut shards = ShardRoundRobin {
            shard_count,
            leaders: 0,
            followers: 0,
        };
        proposal.change_affected_topics(
            |partition| partition.has_replica_on(id),
            |partition, _| {
                let Some(position) = partition.replicas.iter().position(|replica| replica.node == id) else {
                    return;
                };
                if shard_count == 0 {
                    // The replica was placed on a peer that had not yet said that it is only a controller.
                    let others: Vec<_> = partition.target_replicas().filter(|it| it.node != id).collect();
                    if !others.is_empty() {
                        partition.reassign(others);
                    }
                } else if has_new_shard_count {
                    partition.replicas[position].shard = shards.next_shard(position == 0);
                    // A move that still waits may name a shard that the node no longer has.
                    partition.shard_move.take_if(|to| to.node == id);
                }
                start.update_partition(partition, id);
            },
        );
        internal_topics::add_missing_replicas(proposal);
    }

    fn kind_of_start(&self, previous: Option<&Node>) -> Start {
        match previous {
            Some(previous) if previous.directory_id == self.node.directory_id => {
                if previous.epoch == self.clean_epoch {
                    Start::AfterCleanShutdown
                } else {
                    Start::AfterCrash
                }
            }
            _ => {
                let old_directory = previous.map(|previous| previous.directory_id);
                Start::WithNewDirectory {
                    old_directory: old_directory.filter(|id| *id != Uuid::NONE),
                }
            }
        }
    }
}

/// The circumstances of a node's start, which determine how far its logs can be relied on.
#[derive(Clone, Copy)]
enum Start {
    /// The logs have everything that they had before.
    AfterCleanShutdown,
    /// The logs may have lost their unsynced tails.
    AfterCrash,
    /// The node is new or has been wiped. The logs that it had in `old_directory` are lost.
    WithNewDirectory { old_directory: Option<Uuid> },
}

impl Start {
    /// Updates the leader epoch, the ISR and the ELR of a partition that has a replica on the started `node`.
    fn update_partition(self, partition: &mut Partition, node: NodeId) {
        let is_leader = partition.leader == node;
        if is_leader {
            partition.leader_epoch = partition.leader_epoch.next();
        }
        match self {
            // The node is still the leader, so it stopped without a handover and may have acknowledged records that no
            // follower has. The followers therefore leave the ISR until they have caught up.
            Self::AfterCleanShutdown if is_leader => partition.set_isr(vec![node]),
            Self::AfterCleanShutdown => {
                let others = partition
                    .isr
                    .iter()
                    .copied()
                    .filter(|other| *other != node)
                    .collect();
                partition.set_isr(others);
            }
            Self::AfterCrash => partition.move_to_last_known_elr(node),
            Self::WithNewDirectory { old_directory } => {
                if let Some(old_directory) = old_directory {
                    partition.record_lost_log(node, old_directory, Offset(0));
                }
                partition.remove_from_isr_and_elr(node);
            }
        }
    }
}

/// Assigns a node's replicas to its shards in rotation. Preferred leaders and followers are counted separately, so that
/// each kind is spread evenly.
struct ShardRoundRobin {
    shard_count: usize,
    leaders: usize,
    followers: usize,
}

impl ShardRoundRobin {
    fn next_shard(&mut self, is_preferred_leader: bool) -> ShardId {
        let assigned = if is_preferred_leader {
            &mut self.leaders
        } else {
            &mut self.followers
        };
        let shard = ShardId((*assigned % self.shard_count) as u16);
        *assigned += 1;
        shard
    }
}

impl Operation for StopNode {
    type Reply = ();

    fn decide(self, proposal: &mut Proposal<'_>) {
        let Some(node) = proposal
            .draft
            .nodes
            .get(&self.id)
            .filter(|node| node.epoch == self.epoch)
        else {
            return;
        };
        proposal.add(Node {
            is_fenced: true,
            has_stopped: true,
            is_lease_revoked: false,
            ..node.clone()
        });
        for TopicIdPartition { topic_id, index } in self.unreplicated {
            let Some(topic) = proposal.draft.topic_by_id(topic_id) else {
                continue;
            };
            if topic
                .partition(index)
                .is_some_and(|partition| partition.leader == self.id)
            {
                let settings = proposal.replication_settings(topic);
                proposal.change_partition(topic_id, index, settings, |partition, _| {
                    partition.make_only_leader_electable()
                });
            }
        }
        proposal.reconcile_affected_topics(|partition| partition.has_replica_on(self.id));
    }
}

impl Proposal<'_> {
    /// Stops a node that has missed its heartbeats from renewing its lease. This is the first step of fencing. The
    /// node's partitions keep their leaders for now, because the node may serve them until its lease runs out.
    pub fn revoke_lease(&mut self, id: NodeId) {
        if let Some(node) = self.draft.nodes.get(&id) {
            self.add(Node {
                is_lease_revoked: true,
                lease_from_index: self.index(),
                ..node.clone()
            });
        }
    }

    /// Fences a node whose lease has run out, or unfences a node whose heartbeats have resumed. Either change ends the
    /// effect of [`Self::revoke_lease`]. Under the first protocol version there is no lease to wait for.
    pub fn set_fenced(&mut self, id: NodeId, is_fenced: bool) {
        let Some(node) = self.draft.nodes.get(&id) else {
            return;
        };
        let lease_from_index = if node.is_lease_revoked {
            self.index()
        } else {
            node.lease_from_index
        };
        self.add(Node {
            is_fenced,
            is_lease_revoked: false,
            lease_from_index,
            ..node.clone()
        });
        self.reconcile_affected_topics(|partition| partition.has_replica_on(id));
    }

    /// Does the controller's periodic work. Leadership moves back to the preferred replicas if
    /// `auto.leader.rebalance.enable` is set, and the internal topics get the replicas that they lack.
    pub fn run_periodic_maintenance(&mut self) {
        if self.settings.rebalances_leaders {
            let could_move_to_preferred = |partition: &Partition| {
                let preferred = partition.replicas[0].node;
                partition.leader != preferred && partition.isr.contains(&preferred)
            };
            self.change_affected_topics(could_move_to_preferred, |partition, image| {
                _ = partition.elect_preferred(image)
            });
        }
        internal_topics::add_missing_replicas(self);
    }
}

impl Operation for UnregisterBrokerRequest {
    type Reply = UnregisterBrokerResponse;

    fn decide(self, proposal: &mut Proposal<'_>) -> UnregisterBrokerResponse {
        let (error_code, error_message) = ApiError::parts(unregister(&self, proposal).err());
        UnregisterBrokerResponse {
            throttle_time_ms: 0,
            error_code,
            error_message,
        }
    }
}

/// Removes the whole node of which the broker is a shard, and treats its logs as lost. The node must be fenced.
fn unregister(request: &UnregisterBrokerRequest, proposal: &mut Proposal<'_>) -> Result<(), ApiError> {
    let broker = request.broker_id;
    let exists = |(id, shard): &(NodeId, ShardId)| {
        let node = proposal.draft.nodes.get(id);
        node.is_some_and(|node| usize::from(shard.0) < node.shard_count())
    };
    let Some((id, _)) = broker.split().filter(exists) else {
        return Err(ErrorCode::BROKER_ID_NOT_REGISTERED.because(format!("there is no broker {broker}")));
    };
    if proposal.draft.is_live(id) {
        let reason = format!("node {id} is running; drain it and stop it first");
        return Err(ErrorCode::INVALID_REQUEST.because(reason));
    }
    if !request.is_forced {
        check_keeps_tolerance(id, proposal)?;
    }
    let directory_id = proposal.draft.nodes[&id].directory_id;
    proposal.add(NodeRemoval { id });
    proposal.change_affected_topics(
        |partition| partition.has_replica_on(id),
        |partition, _| {
            partition.record_lost_log(id, directory_id, Offset(0));
            partition.remove_from_isr_and_elr(id);
        },
    );
    Ok(())
}

/// Fails if the cluster would survive the loss of fewer voters without the node `id`, even after another node has been
/// promoted.
fn check_keeps_tolerance(id: NodeId, proposal: &Proposal<'_>) -> Result<(), ApiError> {
    let mut image_after = proposal.draft.clone();
    (image_after.replay(&NodeRemoval { id }.into())).expect("the node is registered");
    let before = proposal.voter_plan(&proposal.draft);
    let after = proposal.voter_plan(&image_after);
    if after.tolerated_losses() >= before.tolerated_losses() {
        return Ok(());
    }
    Err(ErrorCode::INVALID_REQUEST.because(format!(
        "that would leave {}, which can lose {} and not {}, because no other node can take over the vote; first add a \
         node that may vote, or run `raudal cluster unregister {id} --force`",
        count(after.final_count(), "voter"),
        after.tolerated_losses(),
        before.tolerated_losses(),
    )))
}
