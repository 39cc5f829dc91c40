//! The requests and responses of the backup APIs. Those of RestoreMetadata are in `metadata/controller/restore.rs`.

use bytes::Bytes;

use crate::coordinator::group::OffsetsPage;
use crate::metadata::controller::Access;
use crate::metadata::{GroupOverrides, Override, Restore};
use crate::protocol::ids::{
    BrokerId, LeaderEpoch, Offset, PartitionIndex, ProducerId, TopicIdPartition, Uuid,
};
use crate::protocol::wire::{ErrorCode, api, structs};
use crate::storage::delivery_state::StoredState;
use crate::storage::share_state::GroupShareState;

api!(
    DescribeForBackup = 20_000, DescribeForBackupRequest => DescribeForBackupResponse,
    versions 0..=0, flexible 0, unthrottled
);
structs! {
    DescribeForBackupRequest { includes_access: bool }
    DescribeForBackupResponse {
        error_code: ErrorCode,
        error_message: Option<String>,
        cluster: ClusterDescription,
        /// All topics, the internal ones included.
        topics: Vec<TopicDescription>,
        /// The number of live nodes that can hold replicas.
        node_count: i32,
        enforces_acls: bool,
    }
    /// What a backup keeps of a cluster, apart from its topics and groups. Manifests store it.
    ClusterDescription {
        id: Uuid,
        next_producer_id: ProducerId,
        /// The broker settings that were altered for the whole cluster.
        settings: Vec<Override>,
        /// The defaults of the topic settings that decide which records are kept.
        retention_defaults: Vec<Override>,
        access: Access,
    } + {
        /// The settings of groups. Like `access`, they are described only on request.
        0 => group_settings: Vec<GroupOverrides> [0..],
    }
    TopicDescription {
        id: Uuid,
        name: String,
        settings: Vec<Override>,
        replication_factor: i16,
        /// The leader of each partition.
        leaders: Vec<BrokerId>,
        restore: Option<Restore>,
        /// The time by which an earlier restore still lengthens the topic's `retention.ms`.
        extra_retention_ms: i64,
    }
}

impl TopicDescription {
    pub fn is_being_restored(&self) -> bool {
        self.restore.as_ref().is_some_and(Restore::is_unfinished)
    }
}

api!(HoldCommits = 20_001, HoldCommitsRequest => HoldCommitsResponse, versions 0..=0, flexible 0, unthrottled);
structs! {
    /// A `duration_ms` of 0 ends the hold. The partitions are those of `__transaction_state`.
    HoldCommitsRequest { partitions: Vec<PartitionIndex>, duration_ms: u32 }
    HoldCommitsResponse {
        error_code: ErrorCode,
        /// The commit stamp of each partition's coordinator.
        stamps: Vec<u64>,
    }
}

api!(
    ExportOffsets = 20_002, ExportOffsetsRequest => ExportOffsetsResponse,
    versions 0..=0, flexible 0, unthrottled
);
structs! {
    /// Asks for the groups in a partition of `__consumer_offsets` whose ids follow `after`.
    ExportOffsetsRequest { partition: PartitionIndex, after: Option<String> }
    ExportOffsetsResponse { error_code: ErrorCode, page: OffsetsPage }
}

api!(PauseCleanup = 20_003, PauseCleanupRequest => PauseCleanupResponse, versions 0..=0, flexible 0, unthrottled);
structs! {
    /// A `duration_ms` of 0 ends the pause.
    PauseCleanupRequest { partitions: Vec<TopicIdPartition>, duration_ms: u32 }
    PauseCleanupResponse { error_code: ErrorCode, logs: Vec<LogState> }
    /// A leader's log at one moment.
    #[derive(Copy)]
    LogState {
        error_code: ErrorCode,
        start: Offset,
        /// The log end offset. The high watermark would lack records that were acknowledged under `acks=1`.
        end: Offset,
        leader_epoch: LeaderEpoch,
        /// The leader epoch of the last batch.
        last_epoch: LeaderEpoch,
        compaction_stamp: u64,
    }
}

api!(
    RestoreBatches = 20_004, RestoreBatchesRequest => RestoreBatchesResponse,
    versions 0..=0, flexible 0, unthrottled
);
structs! {
    RestoreBatchesRequest {
        partition: TopicIdPartition,
        /// Stored batches, which must continue the log. Those that the log has already are skipped.
        batches: Bytes,
        /// In a partition's last request, its log start offset. That request also aborts the open transactions.
        final_start: Option<Offset>,
    }
    RestoreBatchesResponse {
        error_code: ErrorCode,
        error_message: Option<String>,
        /// The log end offset, below which everything is committed.
        end: Offset,
    }
}

api!(
    ExportShareState = 20_006, ExportShareStateRequest => ExportShareStateResponse,
    versions 0..=0, flexible 0, unthrottled
);
structs! {
    ExportShareStateRequest { queries: Vec<ShareStateToExport> }
    ShareStateToExport { group_id: String, partition: TopicIdPartition }
    /// Has one state for each query, unless the shard does not lead one of the partitions.
    ExportShareStateResponse { error_code: ErrorCode, states: Vec<Option<GroupShareState>> }
}

api!(
    RestoreShareState = 20_007, RestoreShareStateRequest => RestoreShareStateResponse,
    versions 0..=0, flexible 0, unthrottled
);
structs! {
    /// The group must have been given a start offset in the partition before.
    RestoreShareStateRequest { group_id: String, partition: TopicIdPartition, state: StoredState }
    RestoreShareStateResponse { error_code: ErrorCode, error_message: Option<String> }
}
