//! One partition's replicas and who among them leads.

use crate::protocol::ids::{BrokerId, LeaderEpoch, NodeId, Offset, ShardId, Uuid};
use crate::protocol::wire::structs;

structs! {
    Partition {
        /// [`NodeId::NONE`] while there is none.
        leader: NodeId,
        leader_epoch: LeaderEpoch,
        /// Never empty. The first is the preferred leader.
        replicas: Vec<Replica>,
        in_sync: Vec<NodeId>,
    } + {
        // Counts every change, so that a leader's proposal can name the state that it is based on.
        0 => epoch: i32 [0..],
        // `min.insync.replicas`, capped at the replicas that are not being added.
        1 => min_in_sync: u16 [0..] = 1,
        // Out of sync, but with every committed record.
        2 => eligible: Vec<NodeId> [0..],
        // Had every committed record, and may have lost its tail since.
        3 => last_known: Vec<NodeId> [0..],
        // The two sides of a reassignment.
        4 => adding: Vec<NodeId> [0..],
        5 => removing: Vec<NodeId> [0..],
        // What the replicas have reported since the partition lost its leader.
        6 => log_ends: Vec<LogEnd> [0..],
        // Had every committed record, and is known to have lost some. It is emptied once a leader has opened its log.
        10 => lost: Vec<LostLog> [0..],
        // Has batches that it cannot read, and waits for them to be repaired. It stays in sync meanwhile.
        11 => damaged: Vec<NodeId> [0..],
        12 => unclean_election: Option<UncleanElection> [0..],
        // The leader is to hand over to the first of these in-sync replicas that has all its records.
        20 => successors: Vec<NodeId> [0..],
        // DeleteRecords has removed the records below this offset, also from replicas that have yet to hear of it.
        21 => deleted_below: Offset [0..],
    }
    /// The data directory that held the log, and the offset that the log is known to have reached.
    #[derive(Copy)]
    LostLog { node: NodeId, directory_id: Uuid, end: Offset }
    /// The latest election that may have given up committed records.
    #[derive(Copy)]
    UncleanElection {
        /// The leader epoch that it began.
        epoch: LeaderEpoch,
        /// An operator or the topic's setting has asked for it, so the leader also gives up what it cannot read.
        is_loss_accepted: bool,
        /// The offsets below this may have been given out, so no new record gets one of them.
        resume_at: Offset,
    }
    #[derive(Copy, Eq)]
    Replica { node: NodeId, shard: ShardId }
    /// The epoch of a log's last batch and the offset after it, which is -1 for a log that has failed.
    #[derive(Copy)]
    LogEnd { node: NodeId, epoch: LeaderEpoch, offset: Offset } + {
        // The size of its segments, which is all that is known of a log that has lost records.
        0 => size_bytes: u64 [0..],
    }
}

impl Replica {
    pub fn broker(&self) -> BrokerId {
        BrokerId::of(self.node, self.shard)
    }
}

impl Partition {
    /// The shard of `node` that holds this partition, as a broker.
    pub fn broker_on(&self, node: NodeId) -> BrokerId {
        self.replicas.iter().find(|replica| replica.node == node).map_or(BrokerId::NONE, Replica::broker)
    }

    pub fn has_replica_on(&self, node: NodeId) -> bool {
        self.broker_on(node) != BrokerId::NONE
    }

    pub fn has_leader(&self) -> bool {
        self.leader != NodeId::NONE
    }

    pub fn leader_broker(&self) -> BrokerId {
        self.broker_on(self.leader)
    }

    pub fn replica_brokers(&self) -> Vec<BrokerId> {
        self.replicas.iter().map(Replica::broker).collect()
    }

    pub fn brokers_on(&self, nodes: &[NodeId]) -> Vec<BrokerId> {
        nodes.iter().map(|&node| self.broker_on(node)).collect()
    }

    /// Whether `node` could be made the leader as it is.
    pub fn is_trusted(&self, node: NodeId) -> bool {
        self.in_sync.contains(&node) || self.eligible.contains(&node)
    }

    /// Whether the current leader epoch began with somebody's accepting a loss.
    pub fn has_just_accepted_loss(&self) -> bool {
        self.unclean_election.is_some_and(|it| it.is_loss_accepted && it.epoch == self.leader_epoch)
    }

    /// No new record may get an offset below this one.
    pub fn resume_at(&self) -> Offset {
        self.unclean_election.map_or(Offset(0), |election| election.resume_at).max(self.deleted_below)
    }

    pub fn has_lost_log_on(&self, node: NodeId) -> bool {
        self.lost.iter().any(|lost| lost.node == node)
    }

    /// Whether too few replicas are in sync for anything to be committed.
    pub fn is_short(&self) -> bool {
        self.in_sync.len() < self.min_in_sync.into()
    }

    /// A replica that a reassignment is adding does not count.
    pub fn is_under_replicated(&self) -> bool {
        self.replicas.iter().any(|it| !self.in_sync.contains(&it.node) && !self.adding.contains(&it.node))
    }

    pub fn is_moving(&self) -> bool {
        !self.adding.is_empty() || !self.removing.is_empty()
    }

    /// Whether `node` is a new replica that is still copying what the others have.
    pub fn is_filling(&self, node: NodeId) -> bool {
        self.adding.contains(&node) && !self.in_sync.contains(&node)
    }

    /// The replicas as they will be after any reassignment.
    pub fn target(&self) -> impl Iterator<Item = &Replica> {
        self.replicas.iter().filter(|replica| !self.removing.contains(&replica.node))
    }
}
