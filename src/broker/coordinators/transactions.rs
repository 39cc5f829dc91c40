//! Runs operations on the transaction coordinators, and queues the transactions that need their markers.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use super::coordinator_set::CoordinatorSet;
use super::runtime::{CoordinatorRuntime, PerformSideEffects};
use crate::broker::replicas::RequiredOffset;
use crate::broker::state::ProducerIds;
use crate::coordinator::transaction::{Coordinator, OperationContext, TxnDecision, TxnError};
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::{Env, Signal, race};

/// How long a request waits for the markers of the producer's previous transaction. Waiting is quicker than
/// answering `CONCURRENT_TRANSACTIONS`, after which the client would pause before its retry.
const MAX_WAIT_FOR_MARKERS: Duration = Duration::from_secs(1);

pub type TransactionRuntime<E> = CoordinatorRuntime<Coordinator, E>;

/// A transaction whose commit or abort has been appended to the coordinator's log, and which has no markers yet.
pub struct DecidedTransaction {
    pub txn: TxnDecision,
    /// The offset up to which the coordinator's log must be committed for the decision to be final.
    pub required_offset: RequiredOffset,
    runtime_id: u64,
}

/// The decided transactions that `MarkerSender` (`transactions/marker_sender.rs`) has yet to pick up.
///
/// A coordinator queues each transaction once, so the limit on the coordinators' memory bounds the queue too.
#[derive(Default)]
pub struct MarkerQueue {
    transactions: RefCell<VecDeque<DecidedTransaction>>,
    pushed: Signal,
}

impl PerformSideEffects for Coordinator {
    type Waiters = ();
    type Queue = MarkerQueue;

    fn perform<E: Env>(txn: TxnDecision, runtime: &TransactionRuntime<E>) {
        let queue = &runtime.shared.queue;
        let decided = DecidedTransaction {
            txn,
            required_offset: runtime.log.required_offset(),
            runtime_id: runtime.id,
        };
        queue.transactions.borrow_mut().push_back(decided);
        queue.pushed.notify();
    }
}

impl<E: Env> CoordinatorSet<Coordinator, E> {
    /// Waits for the next transaction that needs its markers, and returns it with the coordinator that decided it.
    ///
    /// A transaction is skipped if its coordinator has been replaced, because the new coordinator finds the decision in
    /// the log and queues the transaction again.
    pub async fn next_decided(&self) -> (DecidedTransaction, Rc<TransactionRuntime<E>>) {
        let queue = &self.shared.queue;
        loop {
            queue
                .pushed
                .until(|| !queue.transactions.borrow().is_empty())
                .await;
            let next = queue.transactions.borrow_mut().pop_front();
            if let Some(decided) = next
                && let Ok(runtime) = self.runtime_for(&decided.txn.id)
                && runtime.id == decided.runtime_id
            {
                return (decided, runtime);
            }
        }
    }

    /// Waits while a backup holds back the commits of this transactional id's coordinator.
    pub async fn wait_for_commit_hold(&self, transactional_id: &str) {
        let held_until = |coordinator: &Coordinator| coordinator.commits_held_until(E::iteration_start());
        if let Ok(runtime) = self.runtime_for(transactional_id)
            && let Some(until) = runtime.peek(held_until).flatten()
        {
            let released = runtime.wait_while(|coordinator| held_until(coordinator).is_some());
            Box::pin(race(released, E::sleep_until(until))).await;
        }
    }

    /// Runs an operation on the coordinator of a transactional id, and returns its reply once the records are
    /// committed.
    ///
    /// If the operation needs a new producer id, this allocates one and runs the operation again. If the previous
    /// transaction is still ending, this waits once, for up to [`MAX_WAIT_FOR_MARKERS`], and runs the operation again.
    pub async fn transact<T>(
        &self,
        producer_ids: &ProducerIds<E>,
        transactional_id: &str,
        operation: impl Fn(&mut Coordinator, &mut OperationContext<'_>) -> Result<T, TxnError>,
    ) -> Result<T, ErrorCode> {
        self.transact_allowing_stale(producer_ids, transactional_id, operation, |_| false)
            .await
    }

    /// Works like [`Self::transact`], but appends no dummy record for a reply for which `may_be_stale` returns true.
    ///
    /// A coordinator may have been replaced without knowing it. Its state could then acknowledge a commit that never
    /// happened, or fence a live producer. So an operation that stores nothing normally appends a dummy record, and its
    /// reply waits for that record to be committed. A replaced coordinator cannot commit one.
    pub async fn transact_allowing_stale<T>(
        &self,
        producer_ids: &ProducerIds<E>,
        transactional_id: &str,
        operation: impl Fn(&mut Coordinator, &mut OperationContext<'_>) -> Result<T, TxnError>,
        may_be_stale: impl Fn(&T) -> bool,
    ) -> Result<T, ErrorCode> {
        let runtime = self.runtime_for(transactional_id)?;
        let mut new_producer_id = None;
        let mut has_waited = false;
        runtime.loaded().await?;
        loop {
            let result = runtime.apply(None, |coordinator, context| {
                context.new_producer_id = new_producer_id.take();
                let result = operation(coordinator, context);
                let needs_proof = match &result {
                    Ok(reply) => !may_be_stale(reply),
                    Err(TxnError::NeedsProducerId | TxnError::Error(ErrorCode::CONCURRENT_TRANSACTIONS)) => {
                        false
                    }
                    Err(_) => true,
                };
                if needs_proof && context.records.is_empty() {
                    coordinator.prove_leadership(context);
                }
                result
            })?;
            match result {
                Err(TxnError::NeedsProducerId) => {
                    new_producer_id = Some(
                        producer_ids
                            .allocate()
                            .await
                            .ok_or(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)?,
                    );
                }
                Err(TxnError::Error(ErrorCode::CONCURRENT_TRANSACTIONS)) if !has_waited => {
                    has_waited = true;
                    let ended = runtime.wait_while(|coordinator| coordinator.is_ending(transactional_id));
                    race(ended, E::sleep(MAX_WAIT_FOR_MARKERS)).await;
                }
                Err(TxnError::Error(code)) => return runtime.committed().await.and(Err(code)),
                Ok(reply) => return runtime.committed().await.map(|()| reply),
            }
        }
    }
}
