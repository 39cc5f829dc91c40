//! The requests that one shard sends to another, on this node or on a peer, and their replies.
//!
//! `net/rpc` carries them, and `node/dispatch.rs` routes each to its handler. The numbers of the requests, and the
//! order and tags of their fields, are part of the protocol between nodes.

use bytes::Bytes;

use crate::broker::metrics::QueueFigures;
use crate::broker::share_groups::{ShareState, ShareStateRequest};
use crate::coordinator::group::{GroupDetails, GroupOffsets, GroupOffsetsLimits};
use crate::coordinator::transaction::TxnStatus;
use crate::net::rpc::{Call, Request};
use crate::protocol::ids::{LeaderEpoch, Offset, PartitionIndex, ProducerId, TopicIdPartition, Uuid};
use crate::protocol::wire::{AbortedTransaction, ErrorCode, TransactionTopic, one_of, structs};
use crate::storage::share_state::{ShareChange, ShareVersion};

one_of!(ShardRequest, "kind of shard request" {
    0 => VerifyTxnPartitions,
    1 => WriteTxnMarkers,
    2 => TxnStatusRequest,
    3 => GroupOffsetsRequest,
    4 => LogOffsetsRequest,
    5 => ReadBatchesRequest,
    6 => GroupDetailsRequest,
    12 => WriteDeadLetters,
    10 => ShareStateRequest,
    13 => QueueFiguresRequest,
    14 => ShareChangeRequest,
});

structs! {
    /// Asks a transaction coordinator whether these partitions belong to the producer's open transaction (KIP-890).
    VerifyTxnPartitions {
        transactional_id: String,
        producer_id: ProducerId,
        epoch: i16,
        /// Whether to add the partitions first. An older client adds them itself, with AddPartitionsToTxn.
        adds_partitions: bool,
        topics: Vec<TransactionTopic>,
    }

    /// Asks the leader of these partitions to end the producer's transaction in them.
    WriteTxnMarkers {
        producer_id: ProducerId,
        epoch: i16,
        commits: bool,
        coordinator_epoch: i32,
        /// The offset in the coordinator's log just after the record of the decision to commit or abort. It lets the
        /// leader recognise a repeated request.
        decision: Offset,
        partitions: Vec<MarkerPartition>,
    }
    #[derive(Copy)]
    MarkerPartition {
        topic_id: Uuid,
        index: PartitionIndex,
        /// Only the leader of this epoch may write the marker. A later leader would not know which decisions have been
        /// written already, so a late request could end the producer's next transaction.
        leader_epoch: LeaderEpoch,
    }

    /// Asks a transaction coordinator what it knows of transactions that have long been open in some partitions.
    TxnStatusRequest {
        /// The coordinator's partition of `__transaction_state`.
        partition: PartitionIndex,
        /// Whether the sender will end the transactions that the reply shows to be hanging. The coordinator then
        /// commits a record before it replies, which proves that no other coordinator has replaced it.
        is_final: bool,
        transactions: Vec<OpenTxn>,
    }
    OpenTxn { producer_id: ProducerId, epoch: i16, topic: String, partition: PartitionIndex }

    /// Asks a broker for the committed offsets of the groups that it coordinates, up to the given limits.
    GroupOffsetsRequest { limits: GroupOffsetsLimits }

    /// Asks a broker for the figures of the share groups in the partitions that it leads.
    QueueFiguresRequest { max_rows: u32 }

    /// Asks a leader where its logs start and end, and how old the record at a given offset is.
    LogOffsetsRequest { queries: Vec<OffsetQuery> }
    #[derive(Copy, Eq, PartialOrd, Ord)]
    OffsetQuery { topic_id: Uuid, index: PartitionIndex, offset: Offset }
    #[derive(Copy)]
    LogOffsets {
        start: Offset,
        /// The high watermark, or `Offset::NONE` if the broker does not lead the partition.
        end: Offset = Offset::NONE,
        size_bytes: u64,
        /// The age of the first record at or after the queried offset. It is 0 if there is none, and -1 if unknown.
        age_ms: i64,
    }

    /// Asks the leader of a dead-letter partition to append a batch. Unlike other requests, a repeat has an effect: it
    /// appends the batch again. With `uncommitted`, it has no batch, and only waits for the commit of an earlier one.
    WriteDeadLetters { partition: TopicIdPartition, batch: Bytes, uncommitted: Option<AppendedBatch> }
    #[derive(Copy)]
    AppendedBatch { leader_epoch: LeaderEpoch, end: Offset }

    /// Asks any replica for the change that brings a share state with the version `known` up to its own.
    ShareChangeRequest { partition: TopicIdPartition, known: ShareVersion }

    /// Asks a leader for committed batches, which the dashboard shows.
    ReadBatchesRequest {
        topic_id: Uuid,
        index: PartitionIndex,
        offset: Offset,
        /// If this is not negative, the read starts at the first record of this time or later, and not at `offset`.
        timestamp_ms: i64 = -1,
        /// The offset from which on no batch is needed. The reply may have some all the same.
        end: Offset,
        /// The first batch is sent even if it is larger, unless this is 0.
        max_bytes: u32,
    }
    CommittedBatches {
        log_start: Offset,
        /// The last stable offset.
        stable_end: Offset,
        high_watermark: Offset,
        /// The offset at which the read started, which is not below `log_start`.
        offset: Offset,
        bytes: Bytes,
        aborted: Vec<AbortedTransaction>,
    }

    /// Asks the coordinator of a partition of `__consumer_offsets` for one group's members and committed offsets.
    GroupDetailsRequest { partition: PartitionIndex, name: String }

    /// The form in which every reply travels. Handlers and callers use the reply types below, each of which fills
    /// some of these fields.
    ShardResponse {
        error_code: ErrorCode,
        partition_codes: Vec<ErrorCode>,
        /// The statuses of a [`TxnStatusReply`], as `encode_status` encodes them.
        txn_statuses: Vec<u8>,
    } + {
        0 => logs: Vec<LogOffsets> [0..],
        1 => groups: Vec<GroupOffsets> [0..],
        2 => group_count: u64 [0..],
        3 => batches: Vec<CommittedBatches> [0..],
        4 => details: Vec<GroupDetails> [0..],
        10 => share_states: Vec<ShareState> [0..],
        13 => queues: Vec<QueueFigures> [0..],
        14 => queue_count: u64 [0..],
        15 => uncommitted: Option<AppendedBatch> [0..],
        16 => share_change: Option<Box<ShareChange>> [0..],
    }
}

impl Request for ShardRequest {
    type Response = ShardResponse;

    fn is_bulk(&self) -> bool {
        matches!(
            self,
            Self::GroupOffsetsRequest(_)
                | Self::LogOffsetsRequest(_)
                | Self::ReadBatchesRequest(_)
                | Self::GroupDetailsRequest(_)
                | Self::WriteDeadLetters(_)
                | Self::QueueFiguresRequest(_)
                | Self::ShareChangeRequest(_)
        )
    }
}

impl ShardResponse {
    /// Makes the response to a request that has failed as a whole.
    pub fn failed(error_code: ErrorCode) -> Self {
        Self {
            error_code,
            ..Self::default()
        }
    }
}

/// The reply to [`VerifyTxnPartitions`].
pub struct VerifyTxnPartitionsReply {
    /// The reason why the whole request has failed, in which case `partition_codes` is empty.
    pub error_code: ErrorCode,
    /// One code for each partition of the request, in order.
    pub partition_codes: Vec<ErrorCode>,
}

/// The reply to [`WriteTxnMarkers`].
#[derive(Default)]
pub struct WriteTxnMarkersReply {
    /// One code for each partition of the request, in order. It is `NONE` only if the marker is committed.
    pub partition_codes: Vec<ErrorCode>,
}

/// The reply to a [`TxnStatusRequest`].
#[derive(Default)]
pub struct TxnStatusReply {
    /// One status for each transaction of the request, in order. The list is empty if the request has failed.
    pub statuses: Vec<TxnStatus>,
}

/// The reply to a [`GroupOffsetsRequest`].
#[derive(Default)]
pub struct GroupOffsetsReply {
    /// It is `COORDINATOR_LOAD_IN_PROGRESS` if some of the broker's groups are neither listed nor counted yet.
    pub error_code: ErrorCode,
    /// The groups that fit in the request's limits.
    pub groups: Vec<GroupOffsets>,
    /// The number of the broker's groups, including those that did not fit.
    pub group_count: u64,
}

/// The reply to a [`QueueFiguresRequest`].
pub struct QueueFiguresReply {
    /// The reason why the request has failed, in which case there are no figures.
    pub error_code: ErrorCode,
    pub queues: Vec<QueueFigures>,
    /// The number of entries, including those beyond the request's limit.
    pub queue_count: u64,
}

/// The reply to a [`LogOffsetsRequest`].
#[derive(Default)]
pub struct LogOffsetsReply {
    /// One entry for each query of the request, in order.
    pub logs: Vec<LogOffsets>,
}

/// The reply to a [`ShareStateRequest`].
pub struct ShareStateReply {
    /// One entry for each query of the request, in order.
    pub share_states: Vec<ShareState>,
}

/// The reply to a [`ShareChangeRequest`].
pub struct ShareChangeReply {
    pub share_change: Option<Box<ShareChange>>,
}

/// The reply to [`WriteDeadLetters`].
pub struct WriteDeadLettersReply {
    /// `NONE` only if the batch is committed.
    pub error_code: ErrorCode,
    /// The batch, if it is appended and the time to reply has run out before its commit.
    pub uncommitted: Option<AppendedBatch>,
}

/// The reply to a [`ReadBatchesRequest`].
pub struct ReadBatchesReply {
    pub error_code: ErrorCode,
    /// One entry, or none if the request has failed.
    pub batches: Vec<CommittedBatches>,
}

/// The reply to a [`GroupDetailsRequest`].
pub struct GroupDetailsReply {
    pub error_code: ErrorCode,
    /// One entry, or none if the request has failed.
    pub details: Vec<GroupDetails>,
}

/// Pairs a request with its reply, whose fields travel in the fields of [`ShardResponse`] that have the same names.
macro_rules! call {
    ($request:ident => $reply:ident { $($field:ident),* }) => {
        impl Call for $request {
            type Request = ShardRequest;
            type Reply = $reply;
        }

        impl From<$reply> for ShardResponse {
            fn from(reply: $reply) -> Self {
                Self { $($field: reply.$field,)* ..Self::default() }
            }
        }

        impl From<ShardResponse> for $reply {
            fn from(response: ShardResponse) -> Self {
                Self { $($field: response.$field),* }
            }
        }
    };
}

call!(VerifyTxnPartitions => VerifyTxnPartitionsReply { error_code, partition_codes });
call!(WriteTxnMarkers => WriteTxnMarkersReply { partition_codes });
call!(GroupOffsetsRequest => GroupOffsetsReply { error_code, groups, group_count });
call!(QueueFiguresRequest => QueueFiguresReply { error_code, queues, queue_count });
call!(LogOffsetsRequest => LogOffsetsReply { logs });
call!(WriteDeadLetters => WriteDeadLettersReply { error_code, uncommitted });
call!(ShareStateRequest => ShareStateReply { share_states });
call!(ShareChangeRequest => ShareChangeReply { share_change });
call!(ReadBatchesRequest => ReadBatchesReply { error_code, batches });
call!(GroupDetailsRequest => GroupDetailsReply { error_code, details });

impl Call for TxnStatusRequest {
    type Request = ShardRequest;
    type Reply = TxnStatusReply;
}

impl From<TxnStatusReply> for ShardResponse {
    fn from(reply: TxnStatusReply) -> Self {
        Self {
            txn_statuses: reply.statuses.into_iter().map(encode_status).collect(),
            ..Self::default()
        }
    }
}

impl From<ShardResponse> for TxnStatusReply {
    fn from(response: ShardResponse) -> Self {
        Self {
            statuses: response.txn_statuses.into_iter().map(decode_status).collect(),
        }
    }
}

fn encode_status(status: TxnStatus) -> u8 {
    match status {
        TxnStatus::Unknown => 0,
        TxnStatus::Committed => 1,
        TxnStatus::Pending => 2,
    }
}

/// Decodes a status. A code from a later release counts as pending, which leaves the transaction alone.
fn decode_status(code: u8) -> TxnStatus {
    match code {
        0 => TxnStatus::Unknown,
        1 => TxnStatus::Committed,
        _ => TxnStatus::Pending,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::rpc::RpcFrame;
    use crate::protocol::wire::{Wire, encode_message};

    fn encode(message: &impl Wire) -> Vec<u8> {
        let mut bytes = Vec::new();
        encode_message(message, &mut bytes, &mut Vec::new());
        bytes
    }

    #[test]
    fn a_reply_keeps_the_encoding_that_other_releases_expect() {
        structs! {
            Frame { id: u64, body: Body }
            Body { error_code: ErrorCode, codes: Vec<ErrorCode>, statuses: Vec<u8> }
        }
        let reply = TxnStatusReply {
            statuses: vec![TxnStatus::Unknown, TxnStatus::Committed, TxnStatus::Pending],
        };
        let expected = Frame {
            id: 7,
            body: Body {
                statuses: vec![0, 1, 2],
                ..Body::default()
            },
        };
        assert_eq!(
            encode(&RpcFrame {
                id: 7,
                body: ShardResponse::from(reply)
            }),
            encode(&expected)
        );
    }
}
