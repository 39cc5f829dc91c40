//! Verifies all the transactional batches of a Produce request, with one request to their coordinator.

use std::rc::Rc;
use std::sync::Arc;

use super::verification::{PartitionToVerify, TransactionVerifier, VerificationGuard};
use crate::broker::api::produce::FIRST_WITH_TOPIC_IDS;
use crate::broker::session::Authorizer;
use crate::protocol::batch::Header;
use crate::protocol::ids::{LeaderEpoch, PartitionIndex};
use crate::protocol::wire::{ApiError, ErrorCode, ProduceRequest};
use crate::runtime::env::Env;
use crate::security::acl::{Operation, ResourceType};
use crate::storage::log::Log;

/// The first version of Produce whose clients understand `TRANSACTION_ABORTABLE`.
const FIRST_WITH_ABORTABLE: i16 = 11;
/// The first version of Produce whose clients leave it to the broker to add partitions to a transaction.
const FIRST_THAT_ADDS: i16 = 12;

/// What verification has to do about one batch of a request.
enum Batch<E: Env> {
    /// The batch is not transactional, or is from another producer than the first transactional batch.
    OutsideTransaction,
    /// The shard does not lead the partition, its topic is unknown or internal, or the client may not write to it.
    NotWritable,
    ToVerify {
        topic: Arc<str>,
        index: PartitionIndex,
        log: Rc<Log<E>>,
    },
}

/// Returns one entry for each partition of the request, or none at all if no batch is transactional. An entry is
/// `None` if its batch is not transactional, or is from another producer than the first transactional batch.
pub async fn verify_produce<E: Env>(
    verifier: &TransactionVerifier<E>,
    authorizer: &Authorizer<'_>,
    transactional_id: &str,
    request: &ProduceRequest,
    frame: &[u8],
    version: i16,
) -> Vec<Option<Result<VerificationGuard, ErrorCode>>> {
    let mut first_producer = None;
    let mut batches = Vec::new();
    for topic in &request.topic_data {
        let topics = verifier.replicas.topics();
        let found = if version >= FIRST_WITH_TOPIC_IDS {
            topics.with_id(topic.topic_id)
        } else {
            topics.named(&topic.name)
        };
        let writable = found.ok().filter(|local| {
            !local.topic.is_internal()
                && authorizer.is_allowed(Operation::Write, ResourceType::Topic, &local.topic.name)
        });
        batches.extend(topic.partition_data.iter().map(|partition| {
            let header = Header::parse(partition.records.in_frame(frame)).ok().flatten();
            let producer = header
                .filter(Header::is_transactional)
                .map(|header| header.producer());
            first_producer = first_producer.or(producer);
            if producer.is_none() || producer != first_producer {
                return Batch::OutsideTransaction;
            }
            let Some(local) = &writable else {
                return Batch::NotWritable;
            };
            let index = PartitionIndex(partition.index);
            match local.leader_log(index, LeaderEpoch::NONE) {
                Ok(log) => Batch::ToVerify {
                    topic: local.topic.name.clone(),
                    index,
                    log,
                },
                Err(_) => Batch::NotWritable,
            }
        }));
    }
    let Some(producer) = first_producer else {
        return Vec::new();
    };
    let partitions: Vec<_> = batches
        .iter()
        .filter_map(|batch| match batch {
            Batch::ToVerify { topic, index, log } => Some(PartitionToVerify {
                topic,
                index: *index,
                log,
            }),
            _ => None,
        })
        .collect();
    let results = verifier
        .verify_partitions(
            transactional_id,
            producer,
            version >= FIRST_THAT_ADDS,
            &partitions,
        )
        .await;
    let mut results = results
        .into_iter()
        .map(|result| result.map_err(|code| produce_error_code(code, version)));
    let result_for = |batch: &Batch<E>| match batch {
        Batch::OutsideTransaction => None,
        // The shard may have become the leader while the coordinator was asked about the other partitions. The batch
        // has not been verified, so it must be refused all the same.
        Batch::NotWritable => Some(Err(ErrorCode::NOT_LEADER_OR_FOLLOWER)),
        Batch::ToVerify { .. } => results.next(),
    };
    batches.iter().map(result_for).collect()
}

/// Translates a failed verification into a code that a producer of this version handles correctly.
fn produce_error_code(code: ErrorCode, version: i16) -> ErrorCode {
    match code {
        // A producer treats any coordinator error in a Produce response as fatal, but retries after
        // NOT_ENOUGH_REPLICAS.
        ErrorCode::COORDINATOR_NOT_AVAILABLE => ErrorCode::NOT_ENOUGH_REPLICAS,
        ErrorCode::TRANSACTION_ABORTABLE if version < FIRST_WITH_ABORTABLE => ErrorCode::INVALID_TXN_STATE,
        code => code,
    }
}

/// Refuses a transactional batch of Produce version 12 or later if the log does not know its producer and its sequence
/// is not 0.
///
/// An unknown producer may normally start at any sequence, because its state may have expired. But a client of these
/// versions starts every transaction at 0, and a producer never expires during a transaction. So an earlier batch of
/// the transaction must have been lost.
pub fn check_first_sequence<E: Env>(log: &Log<E>, header: &Header, version: i16) -> Result<(), ApiError> {
    let &Header {
        producer_id,
        base_sequence,
        ..
    } = header;
    if version >= FIRST_THAT_ADDS && base_sequence != 0 && !log.producers().knows(producer_id) {
        let reason =
            format!("producer {producer_id} began its transaction with sequence {base_sequence}, and not 0");
        return Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER.because(reason));
    }
    Ok(())
}

/// Adds a message for the client to the code of a failed verification.
pub fn explain_verification_error(code: ErrorCode) -> ApiError {
    code.because(match code {
        ErrorCode::NOT_ENOUGH_REPLICAS => {
            "the transaction's coordinator is not available, or is still ending the last one"
        }
        ErrorCode::INVALID_TXN_STATE | ErrorCode::TRANSACTION_ABORTABLE => {
            "the partition is not part of an open transaction"
        }
        ErrorCode::INVALID_PRODUCER_EPOCH => {
            "the producer has been replaced, or its transaction has timed out"
        }
        ErrorCode::POLICY_VIOLATION => "the coordinator has reached raudal.transaction.memory.bytes",
        _ => return code.into(),
    })
}
