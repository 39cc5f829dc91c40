//! Gets a marker into every partition of a decided transaction, however long that takes.
//!
//! This is the job of Kafka's `TransactionMarkerChannelManager`.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;

use crate::broker::coordinators::{Coordinators, DecidedTransaction, TransactionRuntime};
use crate::broker::node::ShardClient;
use crate::broker::replicas::ReplicaManager;
use crate::broker::rpc::{MarkerPartition, WriteTxnMarkers};
use crate::coordinator::transaction::TxnDecision;
use crate::protocol::ids::{BrokerId, PartitionIndex};
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::{Env, race};
use crate::util::fault_point::fault_point;

/// The pause after a wait for the decision to be committed has failed, before the next such wait.
const COMMIT_RETRY_PAUSE: Duration = Duration::from_millis(50);
/// The pause between two attempts to write the markers doubles from the first of these to the second.
const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_millis(500);

pub struct MarkerSender<E: Env> {
    replicas: Rc<ReplicaManager<E>>,
    rpc: Rc<ShardClient<E>>,
}

/// A partition whose marker is not known to be committed.
#[derive(Clone, Copy)]
struct Unmarked<'a> {
    topic: &'a str,
    index: PartitionIndex,
}

/// The unmarked partitions of one leader. The two lists are in the same order.
#[derive(Default)]
struct LeaderBatch<'a> {
    names: Vec<Unmarked<'a>>,
    partitions: Vec<MarkerPartition>,
}

impl<E: Env> MarkerSender<E> {
    pub fn new(replicas: Rc<ReplicaManager<E>>, rpc: Rc<ShardClient<E>>) -> Rc<Self> {
        Rc::new(Self { replicas, rpc })
    }

    /// Starts a task for each transaction that the shard's coordinators decide. A task ends early if its coordinator
    /// resigns, and the next coordinator then starts over.
    pub async fn run(self: Rc<Self>, coordinators: &Coordinators<E>) {
        loop {
            let (decided, runtime) = coordinators.transactions.next_decided().await;
            let sender = self.clone();
            E::spawn(async move { _ = race(sender.complete(&runtime, decided), runtime.resigned()).await });
        }
    }

    /// Has all the markers written, and then records the transaction as complete.
    async fn complete(&self, runtime: &TransactionRuntime<E>, decided: DecidedTransaction) {
        let DecidedTransaction {
            txn,
            required_offset: decision,
            ..
        } = decided;
        // The decision must be committed before any marker is written. Otherwise the next coordinator might not know
        // of it, and could abort the transaction in some partitions after it was committed in others.
        while runtime.log.committed(decision, runtime.timeout()).await.is_err() {
            E::sleep(COMMIT_RETRY_PAUSE).await;
        }
        let TxnDecision {
            id,
            producer,
            commits,
            topics,
        } = txn;
        let request_for = |partitions| WriteTxnMarkers {
            producer_id: producer.id,
            epoch: producer.epoch,
            commits,
            coordinator_epoch: runtime.log.epoch.0,
            decision: decision.end,
            partitions,
        };
        let mut unmarked: Vec<_> = topics
            .iter()
            .flat_map(|listed| {
                listed.partitions.iter().map(|&index| Unmarked {
                    topic: &listed.topic,
                    index: PartitionIndex(index),
                })
            })
            .collect();
        let mut pause = FIRST_RETRY_PAUSE;
        loop {
            let batches = self.group_by_leader(unmarked).into_iter();
            let attempts =
                batches.map(|(leader, batch)| self.send(leader, request_for(batch.partitions), batch.names));
            unmarked = join_all(attempts).await.into_iter().flatten().collect();
            if unmarked.is_empty() || fault_point!(CompletesEarly) {
                // If this record is lost, the next coordinator writes the markers again, which does no harm.
                let _ = runtime.apply(None, |coordinator, context| {
                    coordinator.complete_transaction(&id, context)
                });
                return;
            }
            E::sleep(pause).await;
            pause = LONGEST_RETRY_PAUSE.min(2 * pause);
        }
    }

    /// Groups partitions by their current leader. The partitions of deleted topics need no marker and are left out.
    fn group_by_leader<'a>(&self, unmarked: Vec<Unmarked<'a>>) -> BTreeMap<BrokerId, LeaderBatch<'a>> {
        let image = self.replicas.applied_image();
        let mut by_leader = BTreeMap::<BrokerId, LeaderBatch<'a>>::new();
        for name in unmarked {
            let Some(topic) = image.topics.get(name.topic) else {
                continue;
            };
            let Some(partition) = topic.partition(name.index) else {
                continue;
            };
            let batch = by_leader.entry(partition.leader_broker()).or_default();
            batch.names.push(name);
            batch.partitions.push(MarkerPartition {
                topic_id: topic.id,
                index: name.index,
                leader_epoch: partition.leader_epoch,
            });
        }
        by_leader
    }

    /// Sends one request, and returns those of its partitions, given as `names`, that must be tried again.
    async fn send<'a>(
        &self,
        leader: BrokerId,
        request: WriteTxnMarkers,
        mut names: Vec<Unmarked<'a>>,
    ) -> Vec<Unmarked<'a>> {
        let mut codes = self
            .rpc
            .call(leader, request)
            .await
            .unwrap_or_default()
            .partition_codes
            .into_iter();
        names.retain(|_| codes.next() != Some(ErrorCode::NONE));
        names
    }
}
