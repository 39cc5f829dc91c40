//! Makes sure that a transactional write belongs to a transaction that its coordinator will end (KIP-890).

use std::rc::Rc;

use super::hanging::HangingTransactions;
use crate::broker::coordinators::CoordinatorSet;
use crate::broker::node::ShardClient;
use crate::broker::replicas::ReplicaManager;
use crate::broker::rpc::{OpenTxn, VerifyTxnPartitions, VerifyTxnPartitionsReply};
use crate::broker::state::ProducerIds;
use crate::coordinator::state_machine::partition_for;
use crate::coordinator::transaction::{Coordinator, OperationContext};
use crate::metadata::TRANSACTIONS_TOPIC;
use crate::protocol::ids::{BrokerId, PartitionIndex, ProducerIdAndEpoch};
use crate::protocol::wire::{ErrorCode, TransactionTopic};
use crate::runtime::env::Env;
use crate::storage::log::{Log, TxnStateVersion};

/// The most attempts at one verification. The previous transaction's marker often arrives while the leader waits for
/// the coordinator, and invalidates the coordinator's reply. So one retry is normal, and a second is rare.
const MAX_ATTEMPTS: usize = 3;

/// Shows that a producer's write to one log has been verified, and detects when that no longer holds.
#[derive(Clone, Copy, Debug)]
pub struct VerificationGuard {
    producer: ProducerIdAndEpoch,
    /// The producer's transaction state in the log, as it was before the coordinator was asked.
    version: TxnStateVersion,
}

impl VerificationGuard {
    /// Checks that the verification still holds. Call this just before the append, with no await in between. If a
    /// marker has ended the transaction meanwhile, the batch would open a new one that nobody closes.
    pub fn check<E: Env>(self, log: &Log<E>, producer: ProducerIdAndEpoch) -> Result<(), ErrorCode> {
        let current = log.txn_state_version(producer.id);
        let has_leader_epoch_changed = current.leader_epoch != self.version.leader_epoch;
        if log.producers().is_fenced(producer) {
            Err(ErrorCode::INVALID_PRODUCER_EPOCH)
        } else if has_leader_epoch_changed {
            Err(ErrorCode::NOT_LEADER_OR_FOLLOWER)
        } else if current != self.version || producer != self.producer {
            Err(ErrorCode::INVALID_TXN_STATE)
        } else {
            Ok(())
        }
    }
}

/// A partition that this shard leads, and that a transactional producer wants to write to.
pub struct PartitionToVerify<'a, E: Env> {
    pub topic: &'a str,
    pub index: PartitionIndex,
    pub log: &'a Log<E>,
}

/// The leader's side of verification, like Kafka's `AddPartitionsToTxnManager`.
pub struct TransactionVerifier<E: Env> {
    pub(super) replicas: Rc<ReplicaManager<E>>,
    rpc: Rc<ShardClient<E>>,
    hanging: Rc<HangingTransactions<E>>,
}

impl<E: Env> TransactionVerifier<E> {
    pub fn new(
        replicas: Rc<ReplicaManager<E>>,
        rpc: Rc<ShardClient<E>>,
        hanging: Rc<HangingTransactions<E>>,
    ) -> Self {
        Self {
            replicas,
            rpc,
            hanging,
        }
    }

    /// Verifies that each partition belongs to the producer's open transaction, and returns the results in order.
    /// With `adds_partitions`, the coordinator first adds them to the transaction.
    ///
    /// Every failure that a retry may cure is returned as `COORDINATOR_NOT_AVAILABLE`.
    pub async fn verify_partitions(
        &self,
        transactional_id: &str,
        producer: ProducerIdAndEpoch,
        adds_partitions: bool,
        partitions: &[PartitionToVerify<'_, E>],
    ) -> Vec<Result<VerificationGuard, ErrorCode>> {
        let ProducerIdAndEpoch {
            id: producer_id,
            epoch,
        } = producer;
        for _ in 0..MAX_ATTEMPTS {
            let results = self
                .verify_once(transactional_id, producer, adds_partitions, partitions)
                .await;
            let mut must_retry = false;
            for (result, &PartitionToVerify { topic, index, log }) in results.iter().zip(partitions) {
                let Ok(guard) = result else { continue };
                let open = log.producers().transactions.open_of(producer_id).copied();
                if let Some(open) =
                    open.filter(|open| open.epoch < epoch && guard.check(log, producer).is_ok())
                {
                    // The coordinator has begun a transaction in a later epoch, so the marker of this earlier one was
                    // lost. If the earlier transaction stayed open, its records would be committed or aborted together
                    // with the new one.
                    let earlier = OpenTxn {
                        producer_id,
                        epoch: open.epoch,
                        topic: topic.to_owned(),
                        partition: index,
                    };
                    Box::pin(self.hanging.abort(earlier, guard.version)).await;
                    must_retry = true;
                }
                // EndTxn is answered before its markers are written, so the previous transaction's marker often arrives
                // during this verification. The guard then fails with this code, and a new guard is needed.
                must_retry |= guard.check(log, producer) == Err(ErrorCode::INVALID_TXN_STATE);
            }
            if !must_retry {
                return results;
            }
        }
        vec![Err(ErrorCode::COORDINATOR_NOT_AVAILABLE); partitions.len()]
    }

    /// Makes a guard for each partition, and asks the coordinator about those in which the transaction is not open yet.
    /// A partition that has fenced the producer is not asked about, because its guard will fail anyway.
    async fn verify_once(
        &self,
        transactional_id: &str,
        producer: ProducerIdAndEpoch,
        adds_partitions: bool,
        partitions: &[PartitionToVerify<'_, E>],
    ) -> Vec<Result<VerificationGuard, ErrorCode>> {
        let ProducerIdAndEpoch {
            id: producer_id,
            epoch,
        } = producer;
        let mut results = Vec::with_capacity(partitions.len());
        let mut requested_positions = Vec::new();
        let mut topics = Vec::new();
        for (position, &PartitionToVerify { topic, index, log }) in partitions.iter().enumerate() {
            results.push(Ok(VerificationGuard {
                producer,
                version: log.txn_state_version(producer_id),
            }));
            let producers = log.producers();
            let is_open = producers
                .transactions
                .open_of(producer_id)
                .is_some_and(|open| open.epoch == epoch);
            if !is_open && !producers.is_fenced(producer) {
                requested_positions.push(position);
                topics.push(TransactionTopic {
                    topic: topic.to_owned(),
                    partitions: vec![index.0],
                });
            }
        }
        if topics.is_empty() {
            return results;
        }
        let request = VerifyTxnPartitions {
            transactional_id: transactional_id.to_owned(),
            producer_id,
            epoch,
            adds_partitions,
            topics,
        };
        let reply = match self.coordinator_of(transactional_id) {
            Some(coordinator) => self.rpc.call(coordinator, request).await,
            None => None,
        };
        for (position_in_request, position) in requested_positions.into_iter().enumerate() {
            let code = reply.as_ref().map_or(ErrorCode::NOT_COORDINATOR, |reply| {
                reply
                    .partition_codes
                    .get(position_in_request)
                    .copied()
                    .unwrap_or(reply.error_code)
            });
            results[position] = match code {
                ErrorCode::NONE => continue,
                ErrorCode::PRODUCER_FENCED => Err(ErrorCode::INVALID_PRODUCER_EPOCH),
                ErrorCode::INVALID_PRODUCER_ID_MAPPING
                | ErrorCode::TRANSACTION_ABORTABLE
                | ErrorCode::POLICY_VIOLATION => Err(code),
                _ => Err(ErrorCode::COORDINATOR_NOT_AVAILABLE),
            };
        }
        results
    }

    fn coordinator_of(&self, transactional_id: &str) -> Option<BrokerId> {
        let topics = self.replicas.topics();
        let partitions = &topics.applied_image.topics.get(TRANSACTIONS_TOPIC)?.partitions;
        Some(partitions[partition_for(transactional_id, partitions.len()).position()].leader_broker())
    }
}

/// Answers a [`VerifyTxnPartitions`] request on the coordinator's shard.
pub async fn handle_verify_partitions<E: Env>(
    replicas: &ReplicaManager<E>,
    coordinators: &CoordinatorSet<Coordinator, E>,
    producer_ids: &ProducerIds<E>,
    request: VerifyTxnPartitions,
) -> Result<VerifyTxnPartitionsReply, ErrorCode> {
    let VerifyTxnPartitions {
        transactional_id,
        producer_id,
        epoch,
        adds_partitions,
        topics,
    } = request;
    let producer = ProducerIdAndEpoch::new(producer_id, epoch);
    // This shard's metadata may not have a new partition yet. If the transaction included that partition,
    // `MarkerSender` would conclude that its topic had been deleted, and would skip its marker.
    let is_known = |topic: &TransactionTopic| {
        topic.partitions.iter().all(|&index| {
            replicas
                .topics()
                .applied_image
                .has_partition(&topic.topic, PartitionIndex(index))
        })
    };
    if !topics.iter().all(is_known) {
        return Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
    }
    let verify = |coordinator: &mut Coordinator, context: &mut OperationContext<'_>| {
        if adds_partitions {
            coordinator.add_partitions(&transactional_id, producer, &topics, context)?;
        }
        Ok(coordinator.verify_partitions(&transactional_id, producer, &topics)?)
    };
    // A coordinator that has been replaced without knowing it may wrongly confirm a partition. That is tolerated, to
    // save writing a record as proof of leadership. At worst the batch opens a transaction that no coordinator ends,
    // and the partition's leader later ends it (see `hanging.rs`).
    let may_be_stale =
        |verified: &Vec<bool>| !adds_partitions && verified.iter().all(|is_verified| *is_verified);
    let verified = coordinators
        .transact_allowing_stale(producer_ids, &transactional_id, verify, may_be_stale)
        .await?;
    let code_for = |is_verified| {
        if is_verified {
            ErrorCode::NONE
        } else {
            ErrorCode::TRANSACTION_ABORTABLE
        }
    };
    Ok(VerifyTxnPartitionsReply {
        error_code: ErrorCode::NONE,
        partition_codes: verified.into_iter().map(code_for).collect(),
    })
}
