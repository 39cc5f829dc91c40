//! Finds and ends hanging transactions, which are open in a partition although no coordinator will ever end them.
//!
//! A transaction hangs only after data was lost, as in a power cut or an unclean election, or after a coordinator
//! verified a write without knowing that it had been replaced. Left open, it would hold back the last stable offset
//! forever, and with it every `read_committed` consumer.

use std::rc::Rc;
use std::time::Duration;

use super::marker_writer::MarkerWriter;
use crate::broker::coordinators::CoordinatorSet;
use crate::broker::node::ShardClient;
use crate::broker::replicas::ReplicaManager;
use crate::broker::rpc::{MarkerPartition, OpenTxn, TxnStatusReply, TxnStatusRequest, WriteTxnMarkers};
use crate::coordinator::transaction::{Coordinator, TxnInPartition, TxnStatus};
use crate::metadata::TRANSACTIONS_TOPIC;
use crate::protocol::ids::{Offset, ProducerIdAndEpoch, TopicIdPartition};
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::Env;
use crate::storage::log::TxnStateVersion;

const MAX_TRANSACTIONS_PER_REQUEST: usize = 4096;

pub struct HangingTransactions<E: Env> {
    replicas: Rc<ReplicaManager<E>>,
    rpc: Rc<ShardClient<E>>,
    marker_writer: Rc<MarkerWriter<E>>,
}

/// A transaction that is open in a partition which this shard leads, and that may be hanging.
struct Candidate {
    transaction: OpenTxn,
    partition: MarkerPartition,
    /// The producer's transaction state when the candidate was found. If a marker or a new leader epoch has changed
    /// that state since, the transaction is left alone.
    version: TxnStateVersion,
    /// The greatest status, in the order of [`TxnStatus`], that any coordinator has reported in the current round of
    /// requests.
    status: TxnStatus,
}

impl<E: Env> HangingTransactions<E> {
    pub fn new(
        replicas: Rc<ReplicaManager<E>>,
        rpc: Rc<ShardClient<E>>,
        marker_writer: Rc<MarkerWriter<E>>,
    ) -> Self {
        Self {
            replicas,
            rpc,
            marker_writer,
        }
    }

    /// Checks, every `interval_ms`, the transactions that have been open for at least that long.
    pub async fn run(&self, interval_ms: i64) {
        loop {
            E::sleep(Duration::from_millis(interval_ms as u64)).await;
            let mut candidates = self.find_candidates(E::wall_ms() - interval_ms);
            while !candidates.is_empty() {
                let batch =
                    candidates.split_off(candidates.len().saturating_sub(MAX_TRANSACTIONS_PER_REQUEST));
                // The coordinators are asked twice. The second round sets `is_final`, which makes each coordinator
                // commit a record to prove that it has not been replaced. The first round writes nothing, and usually
                // leaves no candidate for the second.
                let probably_hanging = self.retain_hanging(batch, false).await;
                for hanging in self.retain_hanging(probably_hanging, true).await {
                    self.end(hanging).await;
                }
            }
        }
    }

    fn find_candidates(&self, begun_before_ms: i64) -> Vec<Candidate> {
        let topics = self.replicas.topics();
        let mut candidates = Vec::new();
        // A topic that is being restored gets its markers from the backup.
        let open_topics = topics.iter().filter(|local| !local.topic.is_being_restored());
        let replicas = open_topics.flat_map(|local| local.replicas().iter().flatten());
        for replica in replicas.filter(|replica| replica.leads()) {
            let Some(log) = replica.log() else { continue };
            let TopicIdPartition { topic_id, index } = replica.key;
            for open in log
                .producers()
                .transactions
                .open()
                .filter(|open| open.begun_ms <= begun_before_ms)
            {
                let topic = topics
                    .with_id(topic_id)
                    .map(|local| local.topic.name.to_string())
                    .unwrap_or_default();
                candidates.push(Candidate {
                    transaction: OpenTxn {
                        producer_id: open.producer_id,
                        epoch: open.epoch,
                        topic,
                        partition: index,
                    },
                    partition: MarkerPartition {
                        topic_id,
                        index,
                        leader_epoch: replica.state().leader_epoch,
                    },
                    version: log.txn_state_version(open.producer_id),
                    status: TxnStatus::Unknown,
                });
            }
        }
        candidates
    }

    /// Returns the candidates that no coordinator is going to end, each with its status.
    ///
    /// A partition does not know a producer's transactional id, and so does not know its coordinator either. All
    /// coordinators are therefore asked, and nothing is returned unless all of them answer.
    async fn retain_hanging(&self, mut candidates: Vec<Candidate>, is_final: bool) -> Vec<Candidate> {
        let topic = self
            .replicas
            .topics()
            .applied_image
            .topics
            .get(TRANSACTIONS_TOPIC)
            .cloned();
        candidates
            .iter_mut()
            .for_each(|candidate| candidate.status = TxnStatus::Unknown);
        for (partition, state) in topic.iter().flat_map(|topic| topic.indexed_partitions()) {
            if candidates.is_empty() {
                break;
            }
            let transactions = candidates
                .iter()
                .map(|candidate| candidate.transaction.clone())
                .collect();
            let request = TxnStatusRequest {
                partition,
                is_final,
                transactions,
            };
            let statuses = self
                .rpc
                .call(state.leader_broker(), request)
                .await
                .unwrap_or_default()
                .statuses;
            candidates.truncate(statuses.len());
            for (candidate, status) in candidates.iter_mut().zip(statuses) {
                candidate.status = candidate.status.max(status);
            }
            candidates.retain(|candidate| candidate.status != TxnStatus::Pending);
        }
        candidates
    }

    /// Aborts a transaction that is still open although its coordinator has begun the producer's next one.
    pub(super) async fn abort(&self, transaction: OpenTxn, version: TxnStateVersion) {
        let Ok(topic_id) = self
            .replicas
            .topics()
            .named(&transaction.topic)
            .map(|local| local.topic.id)
        else {
            return;
        };
        let partition = MarkerPartition {
            topic_id,
            index: transaction.partition,
            leader_epoch: version.leader_epoch,
        };
        self.end(Candidate {
            transaction,
            partition,
            version,
            status: TxnStatus::Unknown,
        })
        .await;
    }

    /// Writes a commit marker if a coordinator remembers committing the transaction, and an abort marker otherwise.
    async fn end(&self, hanging: Candidate) {
        let Candidate {
            transaction,
            partition,
            version,
            status,
        } = hanging;
        let OpenTxn {
            producer_id,
            epoch,
            topic,
            ..
        } = transaction;
        let commits = status == TxnStatus::Committed;
        let request = WriteTxnMarkers {
            producer_id,
            epoch,
            commits,
            // No coordinator has sent this marker. A negative epoch makes the log skip its checks for outdated markers.
            coordinator_epoch: -1,
            decision: Offset::NONE,
            partitions: Vec::new(),
        };
        if self
            .marker_writer
            .append(&request, partition, Some(version))
            .await
            .is_ok()
        {
            tracing::warn!(
                topic,
                partition = partition.index.0,
                producer_id = producer_id.0,
                commits,
                "ended a transaction that no coordinator was going to end"
            );
        }
    }
}

/// Answers a [`TxnStatusRequest`] on the coordinator's shard.
pub async fn handle_txn_status<E: Env>(
    coordinators: &CoordinatorSet<Coordinator, E>,
    request: TxnStatusRequest,
) -> Result<TxnStatusReply, ErrorCode> {
    let transactions: Vec<_> = request
        .transactions
        .iter()
        .map(|open| TxnInPartition {
            producer: ProducerIdAndEpoch::new(open.producer_id, open.epoch),
            topic: &open.topic,
            index: open.partition,
        })
        .collect();
    let runtime = coordinators.runtime_at(request.partition)?;
    let statuses = runtime.run(|coordinator, context| {
        if request.is_final {
            coordinator.prove_leadership(context);
        }
        coordinator.statuses(&transactions)
    });
    Ok(TxnStatusReply {
        statuses: statuses.await?,
    })
}
