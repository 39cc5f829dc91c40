//! The metadata of one partition: its replicas, its leader, its ISR and its ELR.

use crate::protocol::ids::{BrokerId, LeaderEpoch, NodeId, Offset, ShardId, Uuid};
use crate::protocol::wire::structs;
use crate::storage::remote::TieredLog;
use crate::storage::share_state::ShareVersion;

structs! {
    /// A partition's state as the controller has recorded it, like Kafka's `PartitionRegistration`.
    Partition {
        /// The leader's node, or [`NodeId::NONE`] while the partition has no leader.
        leader: NodeId,
        leader_epoch: LeaderEpoch,
        /// The replicas, of which there is at least one. The first is the preferred leader.
        replicas: Vec<Replica>,
        /// The in-sync replicas.
        isr: Vec<NodeId>,
    } + {
        /// Rises with every change to the partition. A leader names this epoch when it proposes an ISR, so that the
        /// controller can refuse a proposal that is based on an older state.
        0 => partition_epoch: i32 [0..],
        /// `min.insync.replicas`, capped at the number of replicas. Replicas that a reassignment is adding do not
        /// count.
        1 => min_isr: u16 [0..] = 1,
        /// The eligible leader replicas (KIP-966), which have left the ISR but still have every committed record.
        2 => elr: Vec<NodeId> [0..],
        /// The replicas that were in the ISR or the ELR, but may lack the tail of the log, for example because their
        /// node has crashed or their log has failed.
        3 => last_known_elr: Vec<NodeId> [0..],
        /// The replicas that a reassignment is adding.
        4 => adding_replicas: Vec<NodeId> [0..],
        /// The replicas that a reassignment will remove when it finishes.
        5 => removing_replicas: Vec<NodeId> [0..],
        /// The log ends that the replicas have reported since the partition lost its leader. The controller compares
        /// them in an unclean election, and to elect a leader when the ISR and the ELR are empty.
        6 => log_ends: Vec<LogEnd> [0..],
        /// The logs that once had every committed record and are known to have lost some. The list is emptied once a
        /// leader has opened its own log.
        10 => lost_logs: Vec<LostLog> [0..],
        /// The replicas that have unreadable batches and are waiting for repair. They stay in the ISR meanwhile.
        11 => damaged_replicas: Vec<NodeId> [0..],
        /// The latest unclean election, if there has been one.
        12 => unclean_election: Option<UncleanElection> [0..],
        /// The candidates in a planned change of leader, all of which are in the ISR. The leader hands the partition
        /// over to the first of them that has all of its records.
        20 => successors: Vec<NodeId> [0..],
        /// The offset below which DeleteRecords has removed the records. A replica that missed the deletion learns of
        /// it here. A deletion in a partition with only one replica is not recorded.
        21 => deleted_below: Offset [0..],
        /// The place to which the leader's replica is about to move, which is another shard of the same node. The leader
        /// first commits its whole log, as it does before it hands over to a successor.
        30 => shard_move: Option<Replica> [0..],
        /// What the partition has in the object store, if it has ever had anything there.
        40 => tiered: Option<Box<TieredLog>> [0..],
    }
    /// A replica's log that has lost records or is gone.
    #[derive(Copy)]
    LostLog {
        node: NodeId,
        /// The data directory that held the log.
        directory_id: Uuid,
        /// The offset that the log is known to have reached before the loss.
        end: Offset,
    }
    /// An election whose leader may lack committed records.
    #[derive(Copy)]
    UncleanElection {
        /// The leader epoch that began with the election.
        epoch: LeaderEpoch,
        /// Whether an operator or `unclean.leader.election.enable` asked for the election. The leader then also gives
        /// up the batches that it cannot read. The field is false for an election by `log_ends`, which the controller
        /// makes by itself after crashes.
        is_loss_accepted: bool,
        /// The lowest offset that a new record may get. Clients may have seen lower offsets on records that are now
        /// lost.
        resume_at: Offset,
    }
    /// The place of a replica: a node, and the shard of that node that holds the log.
    #[derive(Copy, Eq)]
    Replica { node: NodeId, shard: ShardId }
    /// The end of a replica's log, which the replica reports while the partition has no leader.
    #[derive(Copy)]
    LogEnd {
        node: NodeId,
        /// The leader epoch of the log's last batch.
        epoch: LeaderEpoch,
        /// The log end offset, or -1 if the log has failed or has lost records.
        offset: Offset,
    } + {
        /// The size of the log's segments. For a log that has lost records, this is the only measure of how much is
        /// left.
        0 => size_bytes: u64 [0..],
        /// The version of the share state that the replica has stored locally.
        1 => share_version: ShareVersion [0..],
    }
}

impl Replica {
    pub fn broker(&self) -> BrokerId {
        BrokerId::of(self.node, self.shard)
    }
}

impl Partition {
    /// Returns the broker id of the shard that holds this partition on `node`, or [`BrokerId::NONE`] if `node` has no
    /// replica.
    pub fn broker_on(&self, node: NodeId) -> BrokerId {
        self.replicas
            .iter()
            .find(|replica| replica.node == node)
            .map_or(BrokerId::NONE, Replica::broker)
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

    /// Returns the broker id of the replica on each of `nodes`.
    pub fn brokers_on(&self, nodes: &[NodeId]) -> Vec<BrokerId> {
        nodes.iter().map(|&node| self.broker_on(node)).collect()
    }

    /// Returns whether `node` is in the ISR or the ELR. Such a replica has every committed record, so electing it is
    /// clean.
    pub fn is_electable(&self, node: NodeId) -> bool {
        self.isr.contains(&node) || self.elr.contains(&node)
    }

    /// Returns whether the current leader epoch began with an unclean election that accepted a loss.
    pub fn has_just_accepted_loss(&self) -> bool {
        self.unclean_election
            .is_some_and(|election| election.is_loss_accepted && election.epoch == self.leader_epoch)
    }

    /// Returns the lowest offset that a new record may get. Lower offsets may have belonged to records that were lost
    /// or deleted, or may have records in the object store.
    pub fn resume_at(&self) -> Offset {
        self.unclean_election
            .map_or(Offset(0), |election| election.resume_at)
            .max(self.deleted_below)
            .max(self.tiered_or_default().extent.end)
    }

    pub fn tiered_or_default(&self) -> TieredLog {
        self.tiered.as_deref().copied().unwrap_or_default()
    }

    /// Returns the log end with the newest share state among those that the last known ELR has reported. That state has
    /// every committed change that any of them has kept.
    pub fn newest_share_state(&self) -> Option<&LogEnd> {
        let known_ends = (self.log_ends.iter()).filter(|end| self.last_known_elr.contains(&end.node));
        known_ends.max_by_key(|end| end.share_version)
    }

    pub fn has_lost_log_on(&self, node: NodeId) -> bool {
        self.lost_logs.iter().any(|lost| lost.node == node)
    }

    /// Returns whether the ISR is smaller than [`Self::min_isr`]. The high watermark does not advance while the ISR is
    /// that small.
    pub fn is_under_min_isr(&self) -> bool {
        self.isr.len() < self.min_isr.into()
    }

    /// Returns whether some replica is outside the ISR. A replica that a reassignment is adding does not count.
    pub fn is_under_replicated(&self) -> bool {
        self.replicas
            .iter()
            .any(|replica| !self.isr.contains(&replica.node) && !self.adding_replicas.contains(&replica.node))
    }

    /// Returns whether a reassignment is in progress.
    pub fn is_reassigning(&self) -> bool {
        !self.adding_replicas.is_empty() || !self.removing_replicas.is_empty() || self.shard_move.is_some()
    }

    /// Returns whether the partition has a leader and all of its replicas in sync and intact, and no reassignment or
    /// change of leader is in progress.
    pub fn is_settled(&self) -> bool {
        self.has_leader()
            && !self.is_under_replicated()
            && !self.is_reassigning()
            && self.successors.is_empty()
            && self.damaged_replicas.is_empty()
            && self.lost_logs.is_empty()
    }

    /// Returns whether a reassignment is adding `node`, and its replica has not joined the ISR yet.
    pub fn is_new_replica_catching_up(&self, node: NodeId) -> bool {
        self.adding_replicas.contains(&node) && !self.isr.contains(&node)
    }

    /// Returns the replicas that the partition will have once any reassignment in progress has finished.
    pub fn target_replicas(&self) -> impl Iterator<Item = Replica> {
        let staying =
            (self.replicas.iter()).filter(|replica| !self.removing_replicas.contains(&replica.node));
        staying.map(|&replica| {
            self.shard_move
                .filter(|to| to.node == replica.node)
                .unwrap_or(replica)
        })
    }
}
