//! The messages for managing stored data: DeleteRecords, AlterReplicaLogDirs and DescribeLogDirs.

use crate::protocol::ids::Offset;
use crate::protocol::wire::ErrorCode;
use crate::protocol::wire::declare::{api, structs};

api!(DeleteRecords = 21, DeleteRecordsRequest => DeleteRecordsResponse, versions 0..=2, flexible 2);
structs! {
    DeleteRecordsRequest { topics: Vec<TopicToTrim>, timeout_ms: i32 }
    TopicToTrim { name: String, partitions: Vec<PartitionToTrim> }
    /// An offset of -1 stands for the high watermark.
    PartitionToTrim { partition_index: i32, offset: Offset }
    DeleteRecordsResponse { throttle_time_ms: i32, topics: Vec<TrimmedTopic> }
    TrimmedTopic { name: String, partitions: Vec<TrimmedPartition> }
    TrimmedPartition { partition_index: i32, low_watermark: Offset, error_code: ErrorCode }
}

api!(AlterReplicaLogDirs = 34, AlterReplicaLogDirsRequest => AlterReplicaLogDirsResponse, versions 1..=2, flexible 2);
structs! {
    AlterReplicaLogDirsRequest { dirs: Vec<DestinationDir> }
    DestinationDir { path: String, topics: Vec<TopicForDir> }
    TopicForDir { name: String, partitions: Vec<i32> }
    AlterReplicaLogDirsResponse { throttle_time_ms: i32, results: Vec<TopicDirOutcome> }
    TopicDirOutcome { topic_name: String, partitions: Vec<PartitionDirOutcome> }
    PartitionDirOutcome { partition_index: i32, error_code: ErrorCode }
}

api!(DescribeLogDirs = 35, DescribeLogDirsRequest => DescribeLogDirsResponse, versions 1..=5, flexible 2);
structs! {
    DescribeLogDirsRequest { topics: Option<Vec<TopicToSize>> } + {
        /// This field is Raudal's own, for `raudal cluster rebalance`. It asks for each replica's recent traffic.
        10_000 => wants_traffic: bool [2..],
    }
    TopicToSize { topic: String, partitions: Vec<i32> }
    DescribeLogDirsResponse { throttle_time_ms: i32, error_code: ErrorCode [3..], results: Vec<LogDir> } + {
        /// This field is Raudal's own, and is set only for a request with `wants_traffic`. It is the share of a core that
        /// the broker has recently used.
        10_000 => cpu_percent: i32 [2..] = -1,
    }
    LogDir {
        error_code: ErrorCode,
        log_dir: String,
        topics: Vec<SizedTopic>,
        total_bytes: i64 [4..] = -1,
        usable_bytes: i64 [4..] = -1,
        is_cordoned: bool [5..],
    }
    SizedTopic { name: String, partitions: Vec<SizedPartition> }
    SizedPartition { partition_index: i32, partition_size: i64, offset_lag: i64, is_future_key: bool } + {
        /// This field and the next are Raudal's own, and are set only for a request with `wants_traffic`.
        10_000 => written_bytes_per_second: i64 [2..] = -1,
        10_001 => fetched_bytes_per_second: i64 [2..] = -1,
        /// The remaining fields are Raudal's own too, and only the leader of a tiered partition sets them. This one is
        /// the size of the batches in the object store.
        10_002 => remote_bytes: i64 [2..] = -1,
        10_003 => unuploaded_bytes: i64 [2..] = -1,
        /// For how long an upload has been due without any succeeding.
        10_004 => upload_overdue_ms: i64 [2..] = -1,
        /// Why the object store cannot be used, if an upload is due.
        10_005 => upload_failure: String [2..],
    }
}
