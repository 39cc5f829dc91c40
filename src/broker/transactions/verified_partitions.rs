//! Gets a transactional produce's batches admitted by their coordinator, all in one errand.

use super::verification::{Admission, enlist};
use crate::broker::api::produce::FIRST_WITH_TOPIC_IDS;
use crate::broker::session::Rights;
use crate::broker::state::Shard;
use crate::protocol::batch::Header;
use crate::protocol::ids::LeaderEpoch;
use crate::protocol::wire::{ApiError, ErrorCode, ProduceRequest};
use crate::runtime::env::Env;
use crate::security::acl::{Operation, ResourceType};
use crate::storage::log::Log;

const FIRST_WITH_ABORTABLE: i16 = 11;
const FIRST_THAT_ADDS: i16 = 12;

/// One for each partition of the request. `None` is for a batch that is not transactional, or is from
/// another producer than the first.
pub async fn admit<E: Env>(
    shard: &Shard<E>,
    rights: &Rights<'_>,
    id: &str,
    request: &ProduceRequest,
    frame: &[u8],
    version: i16,
) -> Vec<Option<Result<Admission, ErrorCode>>> {
    let mut producer = None;
    let mut wanted = Vec::new();
    for topic in &request.topic_data {
        let hosted = if version >= FIRST_WITH_TOPIC_IDS {
            shard.replicas.topics().with_id(topic.topic_id)
        } else {
            shard.replicas.topics().named(&topic.name)
        };
        let hosted = hosted.ok().filter(|it| {
            !it.topic.is_internal() && rights.may(Operation::Write, ResourceType::Topic, &it.topic.name)
        });
        wanted.extend(topic.partition_data.iter().map(|partition| {
            let header = Header::parse(partition.records.in_frame(frame)).ok()??;
            let own = header.is_transactional().then_some((header.producer_id, header.producer_epoch))?;
            let led = hosted.as_ref().and_then(|it| {
                Some((
                    it.topic.name.clone(),
                    partition.index,
                    it.log(partition.index, LeaderEpoch::NONE).ok()?,
                ))
            });
            (*producer.get_or_insert(own) == own).then_some(led)
        }));
    }
    let Some(producer) = producer else { return Vec::new() };
    let logs: Vec<_> =
        wanted.iter().flatten().flatten().map(|(name, index, log)| (&**name, *index, &**log)).collect();
    let mut admissions =
        enlist(shard, id, producer, version >= FIRST_THAT_ADDS, &logs).await.into_iter().map(|admission| {
            admission.map_err(|code| match code {
                // Producers retry after this one, and would give up after any about a coordinator.
                ErrorCode::COORDINATOR_NOT_AVAILABLE => ErrorCode::NOT_ENOUGH_REPLICAS,
                ErrorCode::TRANSACTION_ABORTABLE if version < FIRST_WITH_ABORTABLE => {
                    ErrorCode::INVALID_TXN_STATE
                }
                code => code,
            })
        });
    // The shard may have become the leader of a partition while the coordinator was asked about the others.
    let mut next = |led: &Option<_>| {
        led.as_ref().and_then(|_| admissions.next()).unwrap_or(Err(ErrorCode::NOT_LEADER_OR_FOLLOWER))
    };
    wanted.iter().map(|wanted| wanted.as_ref().map(&mut next)).collect()
}

/// A newer client's every transaction starts at sequence 0, and a producer does not expire while one is open. So
/// unlike any other producer that a log does not know, it may not start elsewhere.
pub fn check_first_sequence<E: Env>(log: &Log<E>, header: &Header, version: i16) -> Result<(), ApiError> {
    let &Header { producer_id, base_sequence, .. } = header;
    if version >= FIRST_THAT_ADDS && base_sequence != 0 && !log.producers().knows(producer_id) {
        let reason =
            format!("producer {producer_id} began its transaction with sequence {base_sequence}, and not 0");
        return Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER.because(reason));
    }
    Ok(())
}

pub fn explain(code: ErrorCode) -> ApiError {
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
