//! Keeps a coordinator running on one partition for as long as the shard leads it in one leader epoch.
//!
//! A [`CoordinatorRuntime`] resigns when its log refuses a record. Once the log is usable again, the supervisor starts
//! a new runtime, which loads the log again. The old runtime is not reused, so that a request or a task that sends
//! transaction markers cannot go on from the dropped state.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::coordinator_log::CoordinatorLog;
use super::runtime::{CoordinatorRuntime, PerformSideEffects, RELOAD_PAUSE, SharedState};
use crate::runtime::env::{Env, Signal, race};

pub(super) struct Supervisor<M: PerformSideEffects, E: Env> {
    runtime: RefCell<Rc<CoordinatorRuntime<M, E>>>,
    is_stopped: Cell<bool>,
    stopped: Signal,
}

impl<M: PerformSideEffects, E: Env> Supervisor<M, E> {
    pub fn start(shared: Rc<SharedState<M>>, log: CoordinatorLog<E>) -> Rc<Self> {
        let supervisor = Rc::new(Self {
            runtime: CoordinatorRuntime::new(shared, log).into(),
            is_stopped: Cell::new(false),
            stopped: Signal::default(),
        });
        E::spawn(supervisor.clone().run());
        supervisor
    }

    /// Returns the latest runtime, which may have resigned.
    pub fn runtime(&self) -> Rc<CoordinatorRuntime<M, E>> {
        self.runtime.borrow().clone()
    }

    /// Makes the runtime resign, and starts no other.
    pub fn stop(&self) {
        self.is_stopped.set(true);
        self.runtime().resign();
        self.stopped.notify();
    }

    async fn run(self: Rc<Self>) {
        loop {
            let runtime = self.runtime();
            runtime.run_until_resigned().await;
            let Some(log) = self.wait_for_usable_log(&runtime.log).await else {
                return;
            };
            self.runtime
                .replace(CoordinatorRuntime::new(runtime.shared.clone(), log));
        }
    }

    /// Pauses until the partition has a log that takes records again. Returns `None` if the supervisor is stopped.
    async fn wait_for_usable_log(&self, old_log: &CoordinatorLog<E>) -> Option<CoordinatorLog<E>> {
        loop {
            race(
                self.stopped.until(|| self.is_stopped.get()),
                E::sleep(RELOAD_PAUSE),
            )
            .await;
            if self.is_stopped.get() {
                return None;
            }
            if let Some(log) = old_log.current_if_usable() {
                return Some(log);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::sync::Arc;

    use super::*;
    use crate::broker::replicas::{Lease, Replica};
    use crate::config::{NodeConfig, TopicSettings};
    use crate::coordinator::transaction::Coordinator;
    use crate::metadata::{self, Partition};
    use crate::protocol::ids::{BrokerId, LeaderEpoch, NodeId, PartitionIndex, ShardId, Uuid};
    use crate::protocol::wire::ErrorCode;
    use crate::runtime::env::{Disk, Runtime};
    use crate::storage::journal::LogId;
    use crate::storage::log::{Log, Storage};
    use crate::testing::sim::{self, Sim};

    const DIR: &str = "/topic-0";
    const TOPIC_ID: Uuid = Uuid([7; 16]);

    async fn write_a_record(supervisor: &Supervisor<Coordinator, Sim>) -> Result<(), ErrorCode> {
        supervisor
            .runtime()
            .run(|coordinator, context| coordinator.prove_leadership(context))
            .await
    }

    #[test]
    fn a_coordinator_whose_log_refused_a_record_is_loaded_again_once_the_log_is_usable() {
        sim::reset(1);
        sim::run(async {
            let config = Arc::new(NodeConfig {
                data_dir: "/".into(),
                open_files_per_shard: 16,
                ..NodeConfig::default()
            });
            let storage = Storage::<Sim>::new(&config, None);
            let settings = TopicSettings::new(&Default::default(), &Default::default());
            let open_log = || {
                Log::open(
                    &storage,
                    DIR.into(),
                    LogId::first(TOPIC_ID, PartitionIndex(0)),
                    settings,
                )
            };
            Sim::create_dir(Path::new(DIR)).await.unwrap();
            let log = open_log().await.unwrap();
            let node = NodeId(1);
            let shard = ShardId(0);
            let lease = Arc::new(Lease::new(Sim::now()));
            let replica = Replica::new(
                log.id().key(),
                BrokerId::of(node, shard),
                lease,
                Some(log.clone()),
            );
            let partition = Partition {
                replicas: vec![metadata::Replica { node, shard }],
                isr: vec![node],
                leader: node,
                leader_epoch: LeaderEpoch(0),
                ..Partition::default()
            };
            replica.assign(&partition).await;
            let shared = Rc::new(SharedState::new(config.clone()));
            let supervisor = Supervisor::start(shared, CoordinatorLog::of(&replica).unwrap());
            assert_eq!(write_a_record(&supervisor).await, Ok(()));

            log.close().await.unwrap();
            assert_eq!(write_a_record(&supervisor).await, Err(ErrorCode::NOT_COORDINATOR));
            Sim::sleep(2 * RELOAD_PAUSE).await;
            assert_eq!(write_a_record(&supervisor).await, Err(ErrorCode::NOT_COORDINATOR));

            replica.reopen_log(async |_| open_log().await).await.unwrap();
            replica.assign_again().await;
            Sim::sleep(2 * RELOAD_PAUSE).await;
            assert_eq!(write_a_record(&supervisor).await, Ok(()));

            supervisor.stop();
            Sim::sleep(2 * RELOAD_PAUSE).await;
            assert_eq!(write_a_record(&supervisor).await, Err(ErrorCode::NOT_COORDINATOR));
        });
    }
}
