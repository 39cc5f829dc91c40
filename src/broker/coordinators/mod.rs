//! Runs a coordinator for each partition of an internal topic that the shard leads.
//!
//! `coordinator_set`, `supervisor`, `runtime` and `coordinator_log` work for any state machine. To add a kind of
//! coordinator, implement `CoordinatorStateMachine` and `PerformSideEffects` for it, and give it a field in
//! [`Coordinators`].

mod coordinator_log;
mod coordinator_set;
mod groups;
mod runtime;
mod supervisor;
mod transactions;

use std::sync::Arc;

pub use coordinator_set::CoordinatorSet;
pub use groups::GroupRuntime;
pub use runtime::{CoordinatorRuntime, PerformSideEffects};
pub use transactions::{DecidedTransaction, TransactionRuntime};

use crate::broker::replicas::{LeadershipListener, LocalTopics};
use crate::config::NodeConfig;
use crate::coordinator::{group, transaction};
use crate::runtime::env::Env;

/// All the coordinators of one shard.
pub struct Coordinators<E: Env> {
    pub groups: CoordinatorSet<group::Coordinator, E>,
    pub transactions: CoordinatorSet<transaction::Coordinator, E>,
}

impl<E: Env> Coordinators<E> {
    pub fn new(config: &Arc<NodeConfig>) -> Self {
        Self {
            groups: CoordinatorSet::new(config.clone()),
            transactions: CoordinatorSet::new(config.clone()),
        }
    }

    /// Stops every coordinator for good.
    pub fn shut_down(&self) {
        self.groups.shut_down();
        self.transactions.shut_down();
    }
}

impl<E: Env> LeadershipListener<E> for Coordinators<E> {
    fn on_leadership_change(&self, topics: &LocalTopics<E>) {
        self.groups.follow_leadership(topics);
        self.transactions.follow_leadership(topics);
    }

    fn on_lease_expired(&self) {
        self.groups.fail_waiters_without_lease();
        self.transactions.fail_waiters_without_lease();
    }
}
