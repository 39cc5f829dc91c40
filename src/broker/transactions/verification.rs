//! Makes sure that a transactional write belongs to a transaction that its coordinator will end (KIP-890).

use super::hanging;
use crate::broker::rpc::messages::{Enlistment, Outcome};
use crate::broker::rpc::send;
use crate::broker::state::Shard;
use crate::coordinator::state_machine::partition_for;
use crate::coordinator::transaction::{Coordinator, Producer, Turn};
use crate::metadata::TRANSACTIONS_TOPIC;
use crate::protocol::wire::{ErrorCode, TransactionTopic};
use crate::runtime::env::Env;
use crate::storage::log::{Log, Seal};

/// A marker outdates one answer, and only an unusual race the next.
const MAX_ASKS: usize = 3;

/// Leave for a producer to write to one log.
#[derive(Clone, Copy, Debug)]
pub struct Admission(Producer, Seal);

impl Admission {
    /// To be called just before the append. A marker may have ended the transaction since it was given.
    pub fn check<E: Env>(self, log: &Log<E>, producer: Producer) -> Result<(), ErrorCode> {
        match log.seal_of(producer.0) {
            _ if log.producers().is_fenced(producer) => Err(ErrorCode::INVALID_PRODUCER_EPOCH),
            seal if seal.0 != self.1.0 => Err(ErrorCode::NOT_LEADER_OR_FOLLOWER),
            seal if seal != self.1 || producer != self.0 => Err(ErrorCode::INVALID_TXN_STATE),
            _ => Ok(()),
        }
    }
}

/// Gets leave for each of the logs, which are named by topic and partition. The coordinator is asked only
/// about those in which the transaction is not open yet. With `adds`, it adds them to the transaction.
///
/// `COORDINATOR_NOT_AVAILABLE` stands for every refusal that a retry may cure.
pub async fn enlist<E: Env>(
    shard: &Shard<E>,
    transactional_id: &str,
    producer: Producer,
    adds: bool,
    logs: &[(&str, i32, &Log<E>)],
) -> Vec<Result<Admission, ErrorCode>> {
    for _ in 0..MAX_ASKS {
        let admissions = ask(shard, transactional_id, producer, adds, logs).await;
        let mut is_outdated = false;
        for (admission, &(topic, index, log)) in admissions.iter().zip(logs) {
            let Ok(admission) = admission else { continue };
            let open = log.producers().transactions.open_of(producer.0).copied();
            if let Some(open) =
                open.filter(|it| it.epoch < producer.1 && admission.check(log, producer).is_ok())
            {
                // Its marker was lost. Left open, it would share the fate of the new transaction.
                Box::pin(hanging::abort(shard, topic, index, (producer.0, open.epoch), admission.1)).await;
                is_outdated = true;
            }
            // EndTxn is answered before its markers are written, so the next transaction often overtakes them.
            is_outdated |= admission.check(log, producer) == Err(ErrorCode::INVALID_TXN_STATE);
        }
        if !is_outdated {
            return admissions;
        }
    }
    vec![Err(ErrorCode::COORDINATOR_NOT_AVAILABLE); logs.len()]
}

async fn ask<E: Env>(
    shard: &Shard<E>,
    transactional_id: &str,
    producer: Producer,
    adds: bool,
    logs: &[(&str, i32, &Log<E>)],
) -> Vec<Result<Admission, ErrorCode>> {
    let is_new = |log: &Log<E>| {
        let producers = log.producers();
        !producers.is_fenced(producer)
            && producers.transactions.open_of(producer.0).is_none_or(|open| open.epoch != producer.1)
    };
    let mut admissions: Vec<_> =
        logs.iter().map(|(.., log)| Ok(Admission(producer, log.seal_of(producer.0)))).collect();
    let (places, topics): (Vec<_>, Vec<_>) = (logs.iter().enumerate().filter(|(_, (.., log))| is_new(log)))
        .map(|(place, &(topic, index, _))| {
            (place, TransactionTopic { topic: topic.to_owned(), partitions: vec![index] })
        })
        .unzip();
    if places.is_empty() {
        return admissions;
    }
    let coordinator = shard.replicas.topics().applied_image.topics.get(TRANSACTIONS_TOPIC).map(|topic| {
        topic.partitions[partition_for(transactional_id, topic.partitions.len())].leader_broker()
    });
    let enlistment = Enlistment {
        transactional_id: transactional_id.to_owned(),
        producer_id: producer.0,
        epoch: producer.1,
        adds,
        topics,
    };
    let outcome = match coordinator {
        Some(coordinator) => send(shard, coordinator, enlistment).await,
        None => None,
    };
    for (rank, place) in places.into_iter().enumerate() {
        let code =
            outcome.as_ref().map(|outcome| outcome.codes.get(rank).copied().unwrap_or(outcome.error_code));
        admissions[place] = match code.unwrap_or(ErrorCode::NOT_COORDINATOR) {
            ErrorCode::NONE => continue,
            ErrorCode::PRODUCER_FENCED => Err(ErrorCode::INVALID_PRODUCER_EPOCH),
            code @ (ErrorCode::INVALID_PRODUCER_ID_MAPPING
            | ErrorCode::TRANSACTION_ABORTABLE
            | ErrorCode::POLICY_VIOLATION) => Err(code),
            _ => Err(ErrorCode::COORDINATOR_NOT_AVAILABLE),
        };
    }
    admissions
}

pub(in crate::broker) async fn answer<E: Env>(
    shard: &Shard<E>,
    enlistment: Enlistment,
) -> Result<Outcome, ErrorCode> {
    let Enlistment { transactional_id: id, producer_id, epoch, adds, topics } = &enlistment;
    // A partition that the coordinator has not heard of yet would be taken for deleted, and get no marker.
    if !topics.iter().all(|it| {
        it.partitions
            .iter()
            .all(|&index| shard.replicas.topics().applied_image.has_partition(&it.topic, index))
    }) {
        return Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
    }
    let check = |coordinator: &mut Coordinator, turn: &mut Turn<'_>| {
        if *adds {
            coordinator.add(id, (*producer_id, *epoch), topics, turn)?;
        }
        Ok(coordinator.verify(id, (*producer_id, *epoch), topics)?)
    };
    // A batch that is let in by mistake opens a transaction that the partition later ends as an orphan.
    let held =
        shard.coordinators.transactions.transact_allowing_stale(&shard.producer_ids, id, check, |held| {
            !adds && held.iter().all(|is_held| *is_held)
        });
    let code = |is_held| if is_held { ErrorCode::NONE } else { ErrorCode::TRANSACTION_ABORTABLE };
    Ok(Outcome { codes: held.await?.into_iter().map(code).collect(), ..Outcome::default() })
}
