//! Runs one partition's coordinator: loads it, applies operations to it, and keeps its time.
//!
//! An operation changes the coordinator at once and appends its records. Its reply then waits until
//! the high watermark has passed all that the coordinator had appended, so no client sees state that
//! could still be lost. A coordinator whose log refuses a record gives up for the rest of its epoch.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::coordinator_log::{CoordinatorLog, LoadError};
use super::{Machine, Scene, Shared};
use crate::broker::state::Shard;
use crate::coordinator::group::Sweep;
use crate::coordinator::transaction::Producer;
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::{Env, Signal, race};

const RELOAD_PAUSE: Duration = Duration::from_secs(5);

/// One partition's coordinator, for one term of leadership.
pub struct Host<M: Machine, E: Env> {
    shared: Rc<Shared<E>>,
    pub log: CoordinatorLog<E>,
    pub(in crate::broker) desk: M::Desk,
    /// `None` until it is loaded.
    machine: RefCell<Option<M>>,
    has_resigned: Cell<bool>,
    has_deleted_topics: Cell<bool>,
    /// Notified when the coordinator comes or goes, or has work for its task sooner than planned.
    changed: Signal,
    /// Notified after each operation that wrote something.
    written: Signal,
}

impl<M: Machine, E: Env> Host<M, E> {
    pub(super) fn start(shared: Rc<Shared<E>>, log: CoordinatorLog<E>) -> Rc<Self> {
        let (desk, machine, has_resigned, has_deleted_topics, changed, written) = Default::default();
        let host =
            Rc::new(Self { shared, log, desk, machine, has_resigned, has_deleted_topics, changed, written });
        E::spawn(host.clone().keep_running());
        host
    }

    pub(in crate::broker) fn note_deleted_topics(&self) {
        self.has_deleted_topics.set(true);
        self.changed.notify();
    }

    pub(in crate::broker) fn resign(&self) {
        self.has_resigned.set(true);
        let bytes = self.machine.take().map_or(0, |machine| machine.bytes());
        self.shared.used_bytes.update(|used| used - bytes);
        M::clear(&self.desk);
        self.changed.notify();
        self.written.notify();
    }

    pub(in crate::broker) fn dismiss_waiters_without_lease(&self) {
        if self.log.check_lease().is_err() {
            M::clear(&self.desk);
        }
    }

    pub fn resigned(&self) -> impl Future<Output = ()> {
        self.changed.until(|| self.has_resigned.get())
    }

    pub(in crate::broker) fn shard(&self) -> Option<Rc<Shard<E>>> {
        self.shared.shard.upgrade()
    }

    fn is_loaded(&self) -> bool {
        self.machine.borrow().is_some()
    }

    /// Looks at a loaded coordinator, in which not everything may be committed yet.
    pub fn peek<T>(&self, look: impl FnOnce(&M) -> T) -> Option<T> {
        self.machine.borrow().as_ref().map(look)
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_millis(self.shared.config.settings.commit_timeout_ms)
    }

    /// Runs an operation, and gives its reply once everything that it may have seen is committed.
    pub async fn run<T>(
        &self,
        operation: impl FnOnce(&mut M, &mut M::Turn<'_>) -> T,
    ) -> Result<T, ErrorCode> {
        self.loaded().await?;
        let reply = self.apply(None, operation)?;
        self.committed().await.map(|()| reply)
    }

    pub async fn committed(&self) -> Result<(), ErrorCode> {
        self.log.committed(self.log.claim(), self.timeout()).await
    }

    /// Every request starts here, and goes on only under a lease. Loading is usually quicker than a client's
    /// retry, so a request waits for it.
    pub async fn loaded(&self) -> Result<(), ErrorCode> {
        self.log.check_lease()?;
        if self.is_loaded() {
            return Ok(());
        }
        let loaded = self.changed.until(|| self.is_loaded() || self.has_resigned.get());
        Box::pin(race(loaded, E::sleep(self.timeout()))).await.ok_or(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)
    }

    /// Waits for as long as the coordinator is there and `condition` holds.
    pub(in crate::broker) fn as_long_as(&self, condition: impl Fn(&M) -> bool) -> impl Future<Output = ()> {
        self.written.until(move || !self.machine.borrow().as_ref().is_some_and(&condition))
    }

    fn with_turn<T>(
        &self,
        producer: Option<Producer>,
        operation: impl FnOnce(&mut M::Turn<'_>) -> T,
    ) -> (T, Vec<M::Record>, Vec<M::Notice>) {
        let Shared { config, image, used_bytes, .. } = &*self.shared;
        let clock = (E::turn_start(), E::wall_ms());
        let image = &*image.borrow();
        let random = &mut E::random;
        let used_bytes = used_bytes.get();
        let mut turn =
            M::turn(Scene { clock, image, settings: &config.settings, random, used_bytes, producer });
        let reply = operation(&mut turn);
        let (records, notices) = M::effects(turn);
        (reply, records, notices)
    }

    /// Runs an operation and appends its records, in the transaction of `producer` if there is one. The
    /// reply holds only once they are [`Self::committed`].
    pub fn apply<T>(
        &self,
        producer: Option<Producer>,
        operation: impl FnOnce(&mut M, &mut M::Turn<'_>) -> T,
    ) -> Result<T, ErrorCode> {
        let mut loaded = self.machine.borrow_mut();
        let machine = loaded.as_mut().ok_or(ErrorCode::NOT_COORDINATOR)?;
        let bytes = machine.bytes();
        let deadline = machine.next_deadline();
        let (reply, records, notices) = self.with_turn(producer, |turn| operation(machine, turn));
        self.shared.used_bytes.update(|used| used - bytes + machine.bytes());
        if machine.next_deadline().is_some_and(|next| deadline.is_none_or(|before| next < before)) {
            self.changed.notify();
        }
        drop(loaded);
        if self.log.append(&records, producer, M::encode).is_err() {
            self.resign();
            return Err(ErrorCode::NOT_COORDINATOR);
        }
        if !records.is_empty() {
            self.written.notify();
        }
        notices.into_iter().for_each(|notice| M::act_on(notice, self));
        Ok(reply)
    }

    async fn keep_running(self: Rc<Self>) {
        while !self.has_resigned.get() {
            match race(self.load(), self.resigned()).await {
                Some(Ok(machine)) if !self.has_resigned.get() => {
                    self.shared.used_bytes.update(|used| used + machine.bytes());
                    self.machine.replace(Some(machine));
                    self.has_deleted_topics.set(true);
                    self.changed.notify();
                    self.keep_time().await;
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
        let mut machine = M::default();
        self.log
            .load(M::decode, |stored, producer| {
                drop(self.with_turn(producer, |turn| machine.load(stored, turn)))
            })
            .await?;
        Ok(machine)
    }

    /// Acts on deadlines and sweeps, for as long as the coordinator is loaded.
    async fn keep_time(&self) {
        let pause = Duration::from_millis(M::expiry_pause_ms(&self.shared.config.settings));
        let mut next_expiry = E::now() + pause;
        while self.is_loaded() {
            while self.apply(None, M::tick) == Ok(true) {
                E::yield_if_needed().await;
            }
            if E::now() >= next_expiry {
                self.sweep(Sweep::Expired).await;
                next_expiry = E::now() + pause;
            } else if self.has_deleted_topics.take() {
                self.sweep(Sweep::DeletedTopics).await;
            }
            let deadline = || -> Instant {
                let next = self.machine.borrow().as_ref().and_then(M::next_deadline);
                next.map_or(next_expiry, |next| next.min(next_expiry))
            };
            let planned = deadline();
            let is_sooner = || deadline() < planned || self.has_deleted_topics.get() || !self.is_loaded();
            race(self.changed.until(is_sooner), E::sleep_until(planned)).await;
            E::yield_now().await;
        }
    }

    async fn sweep(&self, sweep: Sweep) {
        let mut last = None;
        while let Ok(Some(key)) =
            self.apply(None, |machine, turn| machine.sweep(sweep, last.as_deref(), turn))
        {
            last = Some(key);
            E::yield_if_needed().await;
        }
    }
}
