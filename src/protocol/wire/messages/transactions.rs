//! The messages that add partitions and offsets to a transaction, end it, and describe transactions and producers.

use super::{CommitPartition, PartitionOutcome};
use crate::protocol::ids::{LeaderEpoch, Offset, ProducerId, Uuid};
use crate::protocol::wire::ErrorCode;
use crate::protocol::wire::declare::{api, structs};

// Later versions of AddPartitionsToTxn are left out, since only Kafka's brokers send them, to each other.
api!(AddPartitionsToTxn = 24, AddPartitionsToTxnRequest => AddPartitionsToTxnResponse, versions 0..=3, flexible 3);
structs! {
    AddPartitionsToTxnRequest {
        v3_and_below_transactional_id: String,
        v3_and_below_producer_id: ProducerId,
        v3_and_below_producer_epoch: i16,
        v3_and_below_topics: Vec<TopicToAdd>,
    }
    TopicToAdd { name: String, partitions: Vec<i32> }
    AddPartitionsToTxnResponse { throttle_time_ms: i32, results_by_topic_v3_and_below: Vec<AddedTopic> }
    AddedTopic { name: String, results_by_partition: Vec<AddedPartition> }
    AddedPartition { partition_index: i32, partition_error_code: ErrorCode }
}

api!(AddOffsetsToTxn = 25, AddOffsetsToTxnRequest => AddOffsetsToTxnResponse, versions 0..=4, flexible 3);
structs! {
    AddOffsetsToTxnRequest { transactional_id: String, producer_id: ProducerId, producer_epoch: i16, group_id: String }
    AddOffsetsToTxnResponse { throttle_time_ms: i32, error_code: ErrorCode }
}

api!(EndTxn = 26, EndTxnRequest => EndTxnResponse, versions 0..=5, flexible 3);
structs! {
    EndTxnRequest { transactional_id: String, producer_id: ProducerId, producer_epoch: i16, committed: bool }
    EndTxnResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
        producer_id: ProducerId [5..] = ProducerId::NONE,
        producer_epoch: i16 [5..] = -1,
    }
}

api!(TxnOffsetCommit = 28, TxnOffsetCommitRequest => TxnOffsetCommitResponse, versions 0..=6, flexible 3);
structs! {
    TxnOffsetCommitRequest {
        transactional_id: String,
        group_id: String,
        producer_id: ProducerId,
        producer_epoch: i16,
        generation_id: i32 [3..] = -1,
        member_id: String [3..],
        group_instance_id: Option<String> [3..],
        topics: Vec<TxnCommitTopic>,
    }
    TxnCommitTopic { name: String [..=5], topic_id: Uuid [6..], partitions: Vec<TxnCommitPartition> }
    TxnCommitPartition {
        partition_index: i32,
        committed_offset: Offset,
        committed_leader_epoch: LeaderEpoch [2..] = LeaderEpoch::NONE,
        committed_metadata: Option<String>,
    }
    TxnOffsetCommitResponse { throttle_time_ms: i32, topics: Vec<TxnCommittedTopic> }
    TxnCommittedTopic { name: String [..=5], topic_id: Uuid [6..], partitions: Vec<PartitionOutcome> }
}

impl From<TxnCommitPartition> for CommitPartition {
    fn from(partition: TxnCommitPartition) -> Self {
        let TxnCommitPartition {
            partition_index,
            committed_offset,
            committed_leader_epoch,
            committed_metadata,
        } = partition;
        Self {
            partition_index,
            committed_offset,
            committed_leader_epoch,
            committed_metadata,
        }
    }
}

api!(DescribeProducers = 61, DescribeProducersRequest => DescribeProducersResponse, versions 0..=0, flexible 0);
structs! {
    DescribeProducersRequest { topics: Vec<ProducersWanted> }
    ProducersWanted { name: String, partition_indexes: Vec<i32> }
    DescribeProducersResponse { throttle_time_ms: i32, topics: Vec<ProducersOfTopic> }
    ProducersOfTopic { name: String, partitions: Vec<ProducersOfPartition> }
    ProducersOfPartition {
        partition_index: i32,
        error_code: ErrorCode,
        error_message: Option<String>,
        active_producers: Vec<ActiveProducer>,
    }
    ActiveProducer {
        producer_id: ProducerId,
        producer_epoch: i32,
        last_sequence: i32 = -1,
        last_timestamp: i64 = -1,
        coordinator_epoch: i32,
        current_txn_start_offset: Offset = Offset::NONE,
    }
}

api!(DescribeTransactions = 65, DescribeTransactionsRequest => DescribeTransactionsResponse, versions 0..=0, flexible 0);
structs! {
    DescribeTransactionsRequest { transactional_ids: Vec<String> }
    DescribeTransactionsResponse { throttle_time_ms: i32, transaction_states: Vec<DescribedTransaction> }
    DescribedTransaction {
        error_code: ErrorCode,
        transactional_id: String,
        transaction_state: String,
        transaction_timeout_ms: i32,
        transaction_start_time_ms: i64,
        producer_id: ProducerId,
        producer_epoch: i16,
        topics: Vec<TransactionTopic>,
    }
    TransactionTopic { topic: String, partitions: Vec<i32> }
}

api!(ListTransactions = 66, ListTransactionsRequest => ListTransactionsResponse, versions 0..=2, flexible 0);
structs! {
    ListTransactionsRequest {
        state_filters: Vec<String>,
        producer_id_filters: Vec<ProducerId>,
        duration_filter: i64 [1..] = -1,
        transactional_id_pattern: Option<String> [2..],
    }
    ListTransactionsResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
        unknown_state_filters: Vec<String>,
        transaction_states: Vec<ListedTransaction>,
    }
    ListedTransaction { transactional_id: String, producer_id: ProducerId, transaction_state: String }
}
