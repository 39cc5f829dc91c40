//! Runs a group coordinator for each `__consumer_offsets` partition that the shard leads.
//!
//! An operation changes the coordinator at once and appends its records. Its reply then waits until
//! the high watermark has passed all that the coordinator had appended, so no client sees state that
//! could still be lost. A coordinator whose log refuses a record is dropped and loaded again.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::journal::{Journal, LoadError};
use crate::config::NodeConfig;
use crate::env::{Disk, Signal, race};
use crate::group::{Answer, Coordinator, Effects, Record, Sweep, Ticket, Turn, partition_for};
use crate::ids::LeaderEpoch;
use crate::log::{Claim, Log};
use crate::metadata::{Image, OFFSETS_TOPIC};
use crate::wire::ErrorCode;

const RELOAD_PAUSE: Duration = Duration::from_secs(5);

/// What the coordinators of a shard share.
struct Shared {
    config: Arc<NodeConfig>,
    image: RefCell<Arc<Image>>,
    used_bytes: Cell<usize>,
}

pub struct Groups<D: Disk> {
    shared: Rc<Shared>,
    /// By partition.
    hosts: RefCell<BTreeMap<usize, Rc<GroupHost<D>>>>,
}

/// One partition's coordinator, for one term of leadership.
pub struct GroupHost<D: Disk> {
    shared: Rc<Shared>,
    journal: Journal<D>,
    /// `None` until it is loaded.
    coordinator: RefCell<Option<Coordinator>>,
    has_resigned: Cell<bool>,
    /// The joins and syncs that wait, one for each connection at most.
    waiting: RefCell<BTreeMap<Ticket, Rc<Slot>>>,
    last_ticket: Cell<u64>,
    has_deleted_topics: Cell<bool>,
    /// Notified when the coordinator comes or goes, or has work for its task sooner than planned.
    changed: Signal,
}

/// Where an answer arrives, with what it has seen of the log.
#[derive(Default)]
struct Slot {
    outcome: RefCell<Option<Result<(Answer, Claim), ErrorCode>>>,
    filled: Signal,
}

impl Slot {
    fn fill(&self, outcome: Result<(Answer, Claim), ErrorCode>) {
        self.outcome.replace(Some(outcome));
        self.filled.notify();
    }
}

impl<D: Disk> Groups<D> {
    pub fn new(config: Arc<NodeConfig>) -> Self {
        let shared = Shared { config, image: RefCell::default(), used_bytes: Cell::new(0) };
        Self { shared: Rc::new(shared), hosts: RefCell::default() }
    }

    /// Loads and unloads coordinators, so that there is one for each of `led`.
    pub fn follow(&self, image: &Arc<Image>, led: BTreeMap<usize, (Rc<Log<D>>, LeaderEpoch)>) {
        let before = self.shared.image.replace(image.clone());
        let mut hosts = self.hosts.borrow_mut();
        let is_over = |index: &usize, host: &mut Rc<GroupHost<D>>| {
            led.get(index).is_none_or(|(_, epoch)| *epoch != host.journal.epoch)
        };
        hosts.extract_if(.., is_over).for_each(|(_, host)| host.resign());
        if !hosts.is_empty() && before.topics.values().any(|topic| image.topic_by_id(topic.id).is_none()) {
            for host in hosts.values() {
                host.has_deleted_topics.set(true);
                host.changed.notify();
            }
        }
        for (index, (log, epoch)) in led {
            hosts
                .entry(index)
                .or_insert_with(|| GroupHost::start(self.shared.clone(), Journal::new(log, epoch)));
        }
    }

    pub fn resign_all(&self) {
        self.hosts.take().into_values().for_each(|host| host.resign());
    }

    pub fn all(&self) -> Vec<Rc<GroupHost<D>>> {
        self.hosts.borrow().values().cloned().collect()
    }

    pub fn host_of(&self, group: &str) -> Result<Rc<GroupHost<D>>, ErrorCode> {
        let partitions =
            self.shared.image.borrow().topics.get(OFFSETS_TOPIC).map(|topic| topic.partitions.len());
        let host =
            partitions.and_then(|count| self.hosts.borrow().get(&partition_for(group, count)).cloned());
        host.ok_or(ErrorCode::NOT_COORDINATOR)
    }

    /// Runs an operation on the coordinator of `group`. See [`GroupHost::run`].
    pub async fn run<T>(
        &self,
        group: &str,
        operation: impl FnOnce(&mut Coordinator, &mut Turn<'_>) -> T,
    ) -> Result<T, ErrorCode> {
        self.host_of(group)?.run(operation).await
    }
}

impl<D: Disk> GroupHost<D> {
    fn start(shared: Rc<Shared>, journal: Journal<D>) -> Rc<Self> {
        let (coordinator, has_resigned, waiting, last_ticket, has_deleted_topics, changed) =
            Default::default();
        let host = Rc::new(Self {
            shared,
            journal,
            coordinator,
            has_resigned,
            waiting,
            last_ticket,
            has_deleted_topics,
            changed,
        });
        D::spawn(host.clone().keep_running());
        host
    }

    fn resign(&self) {
        self.has_resigned.set(true);
        self.unload();
    }

    fn unload(&self) {
        let bytes = self.coordinator.take().map_or(0, |coordinator| coordinator.bytes());
        self.shared.used_bytes.update(|used| used - bytes);
        self.waiting.take().into_values().for_each(|slot| slot.fill(Err(ErrorCode::NOT_COORDINATOR)));
        self.changed.notify();
    }

    pub fn can_commit(&self) -> bool {
        self.journal.can_commit()
    }

    fn is_loaded(&self) -> bool {
        self.coordinator.borrow().is_some()
    }

    fn timeout(&self) -> Duration {
        Duration::from_millis(self.shared.config.settings.commit_timeout_ms)
    }

    /// Runs an operation, and gives its reply once everything that it may have seen is committed.
    pub async fn run<T>(
        &self,
        operation: impl FnOnce(&mut Coordinator, &mut Turn<'_>) -> T,
    ) -> Result<T, ErrorCode> {
        self.loaded().await?;
        let reply = self.apply(operation)?;
        self.journal.committed(self.journal.claim(), self.timeout()).await?;
        Ok(reply)
    }

    /// Like [`Self::run`], for an operation that answers under a ticket, and perhaps much later.
    pub async fn run_ticketed(
        &self,
        operation: impl FnOnce(&mut Coordinator, Ticket, &mut Turn<'_>),
    ) -> Result<Answer, ErrorCode> {
        struct Waiting<'a>(&'a RefCell<BTreeMap<Ticket, Rc<Slot>>>, Ticket);

        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.borrow_mut().remove(&self.1);
            }
        }

        self.loaded().await?;
        self.last_ticket.update(|last| last + 1);
        let (ticket, slot) = (Ticket(self.last_ticket.get()), Rc::new(Slot::default()));
        self.waiting.borrow_mut().insert(ticket, slot.clone());
        let _waiting = Waiting(&self.waiting, ticket);
        self.apply(|coordinator, turn| operation(coordinator, ticket, turn))?;
        slot.filled.until(|| slot.outcome.borrow().is_some()).await;
        let (answer, claim) = slot.outcome.take().unwrap_or(Err(ErrorCode::NOT_COORDINATOR))?;
        self.journal.committed(claim, self.timeout()).await?;
        Ok(answer)
    }

    /// Loading is usually quicker than a client's retry, so a request waits for it.
    async fn loaded(&self) -> Result<(), ErrorCode> {
        if self.is_loaded() {
            return Ok(());
        }
        let loaded = self.changed.until(|| self.is_loaded() || self.has_resigned.get());
        Box::pin(race(loaded, D::sleep(self.timeout()))).await.ok_or(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)
    }

    fn with_turn<T>(&self, operation: impl FnOnce(&mut Turn<'_>) -> T) -> (T, Effects) {
        let (Shared { config, image, used_bytes }, mut random) = (&*self.shared, D::random);
        let image = image.borrow();
        let mut turn = Turn::new(
            (D::turn_start(), D::wall_ms()),
            &image,
            &config.settings,
            &mut random,
            used_bytes.get(),
        );
        (operation(&mut turn), turn.effects)
    }

    fn apply<T>(&self, operation: impl FnOnce(&mut Coordinator, &mut Turn<'_>) -> T) -> Result<T, ErrorCode> {
        let mut loaded = self.coordinator.borrow_mut();
        let coordinator = loaded.as_mut().ok_or(ErrorCode::NOT_COORDINATOR)?;
        let (bytes, deadline) = (coordinator.bytes(), coordinator.next_deadline());
        let (reply, Effects { records, answers }) = self.with_turn(|turn| operation(coordinator, turn));
        self.shared.used_bytes.update(|used| used - bytes + coordinator.bytes());
        if coordinator.next_deadline() != deadline {
            self.changed.notify();
        }
        drop(loaded);
        if self.journal.append(&records, Record::encode).is_err() {
            self.unload();
            return Err(ErrorCode::NOT_COORDINATOR);
        }
        for (ticket, answer) in answers {
            if let Some(slot) = self.waiting.borrow().get(&ticket) {
                slot.fill(Ok((answer, self.journal.claim())));
            }
        }
        Ok(reply)
    }

    async fn keep_running(self: Rc<Self>) {
        while !self.has_resigned.get() {
            let resigned = || self.changed.until(|| self.has_resigned.get());
            match race(self.load(), resigned()).await {
                Some(Ok(coordinator)) if !self.has_resigned.get() => {
                    self.shared.used_bytes.update(|used| used + coordinator.bytes());
                    self.coordinator.replace(Some(coordinator));
                    self.has_deleted_topics.set(true);
                    self.changed.notify();
                    self.keep_time().await;
                }
                Some(Err(error)) => tracing::error!(
                    "the groups in {} cannot be loaded: {error}",
                    self.journal.dir().display()
                ),
                _ => {}
            }
            race(D::sleep(RELOAD_PAUSE), resigned()).await;
        }
    }

    async fn load(&self) -> Result<Coordinator, LoadError> {
        let mut coordinator = Coordinator::default();
        let replay = |record: Record, timestamp_ms| {
            drop(self.with_turn(|turn| coordinator.replay(&record, timestamp_ms, turn)))
        };
        self.journal.load(Record::decode, replay).await?;
        Ok(coordinator)
    }

    /// Acts on deadlines and sweeps the groups, for as long as the coordinator is loaded.
    async fn keep_time(&self) {
        let pause = Duration::from_millis(self.shared.config.settings.offsets_retention_check_ms);
        let mut next_expiry = D::now() + pause;
        while self.is_loaded() {
            while self.apply(Coordinator::tick) == Ok(true) {
                D::yield_if_needed().await;
            }
            if D::now() >= next_expiry {
                self.sweep(Sweep::Expired).await;
                next_expiry = D::now() + pause;
            } else if self.has_deleted_topics.take() {
                self.sweep(Sweep::DeletedTopics).await;
            }
            let deadline = || -> Instant {
                let next = self.coordinator.borrow().as_ref().and_then(Coordinator::next_deadline);
                next.map_or(next_expiry, |next| next.min(next_expiry))
            };
            let planned = deadline();
            let is_sooner = || deadline() < planned || self.has_deleted_topics.get() || !self.is_loaded();
            race(self.changed.until(is_sooner), D::sleep_until(planned)).await;
            D::yield_now().await;
        }
    }

    async fn sweep(&self, sweep: Sweep) {
        let mut last = None;
        while let Ok(Some(id)) =
            self.apply(|coordinator, turn| coordinator.sweep(sweep, last.as_deref(), turn))
        {
            last = Some(id);
            D::yield_if_needed().await;
        }
    }
}
