//! Runs one partition's state machine: loads it, applies operations to it, and acts on its deadlines.
//!
//! An operation changes the state machine at once and appends its records. Its reply then waits until the high
//! watermark has passed everything that the coordinator had appended, so no client sees state that could still be
//! lost. If the log refuses a record, the state is ahead of the log, so the runtime resigns and drops that state.
//! Its supervisor then loads the coordinator again.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::coordinator_log::{CoordinatorLog, LoadError};
use crate::config::NodeConfig;
use crate::coordinator::state_machine::{ContextInputs, CoordinatorStateMachine, OperationOutput, Sweep};
use crate::metadata::Image;
use crate::protocol::ids::ProducerIdAndEpoch;
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::{Env, Signal, race};

/// The pause before a coordinator is loaded again after a failure.
pub(super) const RELOAD_PAUSE: Duration = Duration::from_secs(5);

/// Says how the broker performs the side effects of one kind of state machine.
pub trait PerformSideEffects: CoordinatorStateMachine {
    /// The requests that wait for a side effect of one coordinator.
    type Waiters: Default;
    /// Holds the side effects that another task performs. All of a shard's coordinators of this kind share one.
    type Queue: Default;

    /// Performs or queues a side effect. The operation's records have been appended, but may not be committed yet.
    fn perform<E: Env>(side_effect: Self::SideEffect, runtime: &CoordinatorRuntime<Self, E>);

    /// Fails all waiting requests, because the coordinator has resigned or has lost its lease.
    fn fail_waiters(_waiters: &Self::Waiters) {}
}

/// The state that a shard's coordinators of one kind have in common.
pub(super) struct SharedState<M: PerformSideEffects> {
    config: Arc<NodeConfig>,
    /// The image that the shard's replicas have applied.
    pub image: RefCell<Arc<Image>>,
    pub queue: M::Queue,
    /// The memory of all the loaded state machines.
    used_bytes: Cell<usize>,
    last_runtime_id: Cell<u64>,
}

impl<M: PerformSideEffects> SharedState<M> {
    pub fn new(config: Arc<NodeConfig>) -> Self {
        Self {
            config,
            image: RefCell::default(),
            queue: M::Queue::default(),
            used_bytes: Cell::new(0),
            last_runtime_id: Cell::new(0),
        }
    }
}

/// One partition's coordinator, from the start of its loading until it resigns.
pub struct CoordinatorRuntime<M: PerformSideEffects, E: Env> {
    /// Tells this runtime apart from earlier and later ones of the same partition.
    pub(super) id: u64,
    pub(super) shared: Rc<SharedState<M>>,
    pub log: CoordinatorLog<E>,
    pub(super) waiters: M::Waiters,
    /// This is `None` before loading has finished and after resigning.
    state_machine: RefCell<Option<M>>,
    has_resigned: Cell<bool>,
    /// The deleted topics that still need a sweep. Each is a topic for which the state machine had state.
    deleted_topics: RefCell<BTreeSet<Arc<str>>>,
    /// Is notified when the coordinator has loaded or resigned, or when its task has work sooner than planned.
    changed: Signal,
    /// Is notified after each operation that has appended records.
    appended: Signal,
}

impl<M: PerformSideEffects, E: Env> CoordinatorRuntime<M, E> {
    pub(super) fn new(shared: Rc<SharedState<M>>, log: CoordinatorLog<E>) -> Rc<Self> {
        shared.last_runtime_id.update(|id| id + 1);
        Rc::new(Self {
            id: shared.last_runtime_id.get(),
            shared,
            log,
            waiters: M::Waiters::default(),
            state_machine: RefCell::new(None),
            has_resigned: Cell::new(false),
            deleted_topics: RefCell::default(),
            changed: Signal::default(),
            appended: Signal::default(),
        })
    }

    /// Schedules a sweep for the state that belongs to a deleted topic, if there is any. A coordinator that is still
    /// loading needs none, because it sweeps for all deleted topics once it has loaded.
    pub(super) fn note_deleted_topic(&self, name: &Arc<str>) {
        if self.peek(|state_machine| state_machine.has_state_for_topic(name)) == Some(true) {
            self.deleted_topics.borrow_mut().insert(name.clone());
            self.changed.notify();
        }
    }

    /// Drops the state machine and fails the waiting requests. This runtime then serves nothing more.
    pub(super) fn resign(&self) {
        self.has_resigned.set(true);
        let freed_bytes = self
            .state_machine
            .take()
            .map_or(0, |state_machine| state_machine.memory_bytes());
        self.shared.used_bytes.update(|used| used - freed_bytes);
        M::fail_waiters(&self.waiters);
        self.changed.notify();
        self.appended.notify();
    }

    pub(super) fn fail_waiters_without_lease(&self) {
        if self.log.check_lease().is_err() {
            M::fail_waiters(&self.waiters);
        }
    }

    /// Waits until the coordinator has resigned.
    pub fn resigned(&self) -> impl Future<Output = ()> {
        self.changed.until(|| self.has_resigned.get())
    }

    fn is_loaded(&self) -> bool {
        self.state_machine.borrow().is_some()
    }

    /// Reads the state machine if it is loaded. The state may include changes that are not committed yet.
    pub fn peek<T>(&self, read: impl FnOnce(&M) -> T) -> Option<T> {
        self.state_machine.borrow().as_ref().map(read)
    }

    /// Returns how long a request waits for loading, or for its records to be committed.
    pub fn timeout(&self) -> Duration {
        Duration::from_millis(self.shared.config.settings.commit_timeout_ms)
    }

    /// Runs an operation, and returns its reply once all the state that it may have seen is committed.
    pub async fn run<T>(
        &self,
        operation: impl FnOnce(&mut M, &mut M::Context<'_>) -> T,
    ) -> Result<T, ErrorCode> {
        self.loaded().await?;
        let reply = self.apply(None, operation)?;
        self.committed().await.map(|()| reply)
    }

    /// Waits until everything that has been appended so far is committed.
    pub async fn committed(&self) -> Result<(), ErrorCode> {
        self.log
            .committed(self.log.required_offset(), self.timeout())
            .await
    }

    /// Checks the lease, and waits until loading has finished or the runtime has resigned. A request must call this
    /// before [`Self::apply`], which fails in the second case.
    ///
    /// A request waits instead of failing at once, because loading is usually quicker than a client's retry.
    pub async fn loaded(&self) -> Result<(), ErrorCode> {
        self.log.check_lease()?;
        if self.is_loaded() {
            return Ok(());
        }
        let loaded = self.changed.until(|| self.is_loaded() || self.has_resigned.get());
        Box::pin(race(loaded, E::sleep(self.timeout())))
            .await
            .ok_or(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)
    }

    /// Waits for as long as the state machine is loaded and `condition` holds.
    pub fn wait_while(&self, condition: impl Fn(&M) -> bool) -> impl Future<Output = ()> {
        self.appended
            .until(move || !self.state_machine.borrow().as_ref().is_some_and(&condition))
    }

    /// Runs `operation` in a new context, and returns its reply and its output.
    fn with_context<T>(
        &self,
        producer: Option<ProducerIdAndEpoch>,
        operation: impl FnOnce(&mut M::Context<'_>) -> T,
    ) -> (T, OperationOutput<M>) {
        let image = self.shared.image.borrow();
        let random = &mut E::random;
        let mut context = M::begin_operation(ContextInputs {
            now: E::iteration_start(),
            wall_ms: E::wall_ms(),
            image: &image,
            settings: &self.shared.config.settings,
            random,
            used_bytes: self.shared.used_bytes.get(),
            producer,
        });
        let reply = operation(&mut context);
        (reply, M::finish_operation(context))
    }

    /// Runs an operation and appends its records, in the transaction of `producer` if there is one. The caller must
    /// wait for [`Self::committed`] before it passes the reply on to a client.
    pub fn apply<T>(
        &self,
        producer: Option<ProducerIdAndEpoch>,
        operation: impl FnOnce(&mut M, &mut M::Context<'_>) -> T,
    ) -> Result<T, ErrorCode> {
        let mut loaded = self.state_machine.borrow_mut();
        let state_machine = loaded.as_mut().ok_or(ErrorCode::NOT_COORDINATOR)?;
        let bytes_before = state_machine.memory_bytes();
        let deadline_before = state_machine.next_deadline();
        let (reply, output) = self.with_context(producer, |context| operation(state_machine, context));
        self.shared
            .used_bytes
            .update(|used| used - bytes_before + state_machine.memory_bytes());
        if state_machine
            .next_deadline()
            .is_some_and(|next| deadline_before.is_none_or(|before| next < before))
        {
            self.changed.notify();
        }
        drop(loaded);
        if self.log.append(&output.records, producer, M::encode).is_err() {
            self.resign();
            return Err(ErrorCode::NOT_COORDINATOR);
        }
        if !output.records.is_empty() {
            self.appended.notify();
        }
        for side_effect in output.side_effects {
            M::perform(side_effect, self);
        }
        Ok(reply)
    }

    /// Loads the state machine, trying again after a failure, and then runs its timers.
    pub(super) async fn run_until_resigned(&self) {
        while !self.has_resigned.get() {
            match race(self.load(), self.resigned()).await {
                Some(Ok(state_machine)) if !self.has_resigned.get() => {
                    self.shared
                        .used_bytes
                        .update(|used| used + state_machine.memory_bytes());
                    self.state_machine.replace(Some(state_machine));
                    self.changed.notify();
                    self.run_timers().await;
                }
                Some(Err(error)) => tracing::error!(
                    "the coordinator of {} cannot load: {error}",
                    self.log.partition_log().dir().display()
                ),
                _ => {}
            }
            race(E::sleep(RELOAD_PAUSE), self.resigned()).await;
        }
    }

    async fn load(&self) -> Result<M, LoadError> {
        let mut state_machine = M::default();
        let replay = |entry, producer| {
            self.with_context(producer, |context| state_machine.load(entry, context));
        };
        self.log.load(M::decode, replay).await?;
        Ok(state_machine)
    }

    /// Acts on deadlines and runs sweeps, for as long as the state machine is loaded.
    async fn run_timers(&self) {
        let expiry_interval = Duration::from_millis(M::expiry_interval_ms(&self.shared.config.settings));
        let mut next_expiry = E::now() + expiry_interval;
        // Topics may have been deleted while the partition had no coordinator.
        let mut is_first_round = true;
        while self.is_loaded() {
            while self.apply(None, M::tick) == Ok(true) {
                E::yield_if_needed().await;
            }
            if E::now() >= next_expiry {
                self.sweep(Sweep::Expired).await;
                next_expiry = E::now() + expiry_interval;
            } else if is_first_round {
                self.sweep(Sweep::DeletedTopics).await;
            }
            is_first_round = false;
            for name in self.deleted_topics.take() {
                self.sweep(Sweep::DeletedTopic(&name)).await;
            }
            let deadline = || -> Instant {
                let next = self.state_machine.borrow().as_ref().and_then(M::next_deadline);
                next.map_or(next_expiry, |next| next.min(next_expiry))
            };
            let planned = deadline();
            let must_wake =
                || deadline() < planned || !self.deleted_topics.borrow().is_empty() || !self.is_loaded();
            race(self.changed.until(must_wake), E::sleep_until(planned)).await;
            E::yield_now().await;
        }
    }

    /// Removes the state that `sweep` names. Each group or transactional id that it visits gets an operation of its
    /// own, so that other tasks can run in between. The sweep ends early if the runtime resigns.
    async fn sweep(&self, sweep: Sweep<'_>) {
        let mut last_key = None;
        while let Ok(Some(key)) = self.apply(None, |state_machine, context| {
            state_machine.sweep(sweep, last_key.as_deref(), context)
        }) {
            last_key = Some(key);
            E::yield_if_needed().await;
        }
    }
}
