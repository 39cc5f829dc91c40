//! Simulates a cluster of complete nodes with clients and a series of faults, all determined by one seed.

mod admin;
mod client;
mod committer;
mod consumer;
mod damage;
mod deletions;
mod faults;
mod final_check;
mod focused_faults;
mod history;
mod milestones;
mod nodes;
mod planned_changes;
mod producer;
mod queue;
mod scenario;
mod share_consumer;
mod tests;
mod tiering;
mod topic_recreation;
mod transactional_producer;
mod transactions;
mod two_dirs;
mod unclean_election;
mod voters;
mod watcher;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, join_all, join3};

use super::log_ends::LOG_ENDS;
use super::{Sim, SimHost, world};
use crate::protocol::ids::Uuid;
use crate::runtime::env::{Runtime, Signal, race};
use deletions::Deletions;
use history::History;
use nodes::Node;
use queue::QueueHistory;
use scenario::{Partition, Scenario};
use transactions::TransactionHistory;

/// The simulated time within which a cluster without faults must finish any step of the test.
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(60);

/// The state that the clients, the fault injector and the checks of one run share.
struct Cluster {
    scenario: Scenario,
    nodes: Vec<Rc<Node>>,
    history: RefCell<History>,
    transactions: RefCell<TransactionHistory>,
    queue: RefCell<QueueHistory>,
    deletions: Cell<Deletions>,
    /// The true time at which each deleted topic's deletion was first requested, in milliseconds.
    deleted_topics: RefCell<BTreeMap<Uuid, i64>>,
    /// Wakes the idle clients for a burst of requests, so that a fault happens while requests are in flight.
    burst: Signal,
    /// The number of bursts so far. An idle client watches it to detect the next one.
    burst_count: Cell<u64>,
    /// Whether the faults have ended. The clients then end, and the committer and the `acks=all` producers first wait
    /// for one more write to succeed.
    is_healed: Cell<bool>,
}

/// Returns a random number in `range`.
fn draw(range: Range<usize>) -> usize {
    world(|world| world.random.usize(range))
}

/// Returns true with a probability of one in `count`.
fn one_in(count: usize) -> bool {
    draw(0..count) == 0
}

/// Returns a random one of `choices`.
fn pick<T: Clone>(choices: &[T]) -> T {
    choices[draw(0..choices.len())].clone()
}

/// Sleeps for a random number of milliseconds in `range`.
async fn sleep_ms(range: Range<usize>) {
    Sim::sleep(Duration::from_micros(
        draw(range.start * 1000..range.end * 1000) as u64
    ))
    .await;
}

/// Awaits `work`, and panics with the description `what` if that takes longer than [`PROGRESS_TIMEOUT`].
async fn with_timeout<T>(what: &str, work: impl Future<Output = T>) -> T {
    race(work, Sim::sleep(PROGRESS_TIMEOUT))
        .await
        .unwrap_or_else(|| panic!("no progress: waited in vain for {what}"))
}

/// Starts `work` as a task of its own, so that waking it polls nothing else. Returns a future that waits for it to end.
fn spawn_joinable(work: impl Future<Output = ()> + 'static) -> impl Future<Output = ()> {
    let (running, ended) = flume::bounded::<()>(0);
    Sim::spawn(async move {
        work.await;
        drop(running);
    });
    async move { _ = ended.recv_async().await }
}

impl Cluster {
    /// Wakes every idle client.
    fn start_burst(&self) {
        self.burst_count.update(|count| count + 1);
        self.burst.notify();
    }

    /// Pauses a client between two pieces of work, for a random time or until the next burst.
    async fn idle(&self) {
        let count = self.burst_count.get();
        race(
            sleep_ms(0..1500),
            self.burst.until(|| self.burst_count.get() != count),
        )
        .await;
    }

    /// Runs the whole test: starts the nodes and the clients, injects the faults, and checks the healed cluster.
    async fn run(self: Rc<Self>) {
        self.nodes.iter().for_each(|node| node.start());
        with_timeout(
            "the founding",
            join_all(self.nodes.iter().map(|node| node.wait_until_ready())),
        )
        .await;
        if self.scenario.has_queue {
            with_timeout("the share group's settings", self.set_up_queue()).await;
        }
        with_timeout("the topics", self.create_topics()).await;

        let committer = spawn_joinable(self.clone().run_committer());
        let producers = self.start_producers_and_consumers();
        let transactional_producers = self.start_transactional_clients();
        if self.scenario.has_watchers {
            self.start_watchers();
        }
        if self.scenario.has_two_dirs {
            Sim::spawn(self.clone().run_dir_moves());
        }

        if self.scenario.is_tiered {
            let cluster = self.clone();
            Sim::spawn(async move { cluster.disturb_object_store().await });
        }

        if let Some(fault) = self.scenario.only_fault {
            self.repeat_fault(fault).await
        } else if self.scenario.has_faults {
            self.inject_faults().await
        } else {
            self.change_leaders_as_planned().await
        }
        self.is_healed.set(true);
        self.heal_object_store();
        self.start_burst();

        let producers = with_timeout("the producers", join_all(producers));
        let committer = with_timeout("a commit", committer);
        join3(
            producers,
            committer,
            with_timeout("full ISRs", self.wait_for_full_isrs(pick(&self.nodes).host)),
        )
        .await;
        if self.scenario.is_tiered {
            self.verify_object_store().await;
        }
        self.verify_partitions().await;
        if self.scenario.has_queue {
            with_timeout("the share group to finish", self.verify_queue()).await;
        }
        if self.scenario.has_transactions {
            with_timeout(
                "a commit by each transactional producer",
                join_all(transactional_producers),
            )
            .await;
            with_timeout(
                "every transaction to end, with its offsets",
                self.verify_transactions(),
            )
            .await;
        }
        join_all(self.nodes.iter().map(|node| node.stop_cleanly())).await;
    }

    /// Starts the producers and consumers that use no transactions. Returns futures that wait for the `acks=all`
    /// producers to end.
    fn start_producers_and_consumers(self: &Rc<Self>) -> Vec<LocalBoxFuture<'static, ()>> {
        let mut producers = Vec::new();
        for &partition in &self.scenario.partitions {
            for _ in 0..draw(1..3) {
                producers.push(spawn_joinable(self.clone().run_idempotent_producer(partition)).boxed_local());
            }
            Sim::spawn(self.clone().run_consumer(partition));
            if !partition.is_compacted() {
                Sim::spawn(self.clone().run_acks_1_producer(partition));
            }
        }
        if self.scenario.has_queue {
            (0..draw(2..4)).for_each(|number| Sim::spawn(self.clone().run_share_consumer(number)));
        }
        if self.scenario.recreates_topic {
            producers.push(spawn_joinable(self.clone().run_topic_recreation()).boxed_local());
        }
        if self.scenario.has_unclean_topic {
            producers.push(spawn_joinable(self.clone().run_unclean_topic_client()).boxed_local());
        }
        producers
    }

    /// Starts two transactional producers and a `read_committed` consumer, if the scenario has transactions. Returns
    /// futures that wait for the producers to end.
    fn start_transactional_clients(self: &Rc<Self>) -> Vec<LocalBoxFuture<'static, ()>> {
        if !self.scenario.has_transactions {
            return Vec::new();
        }
        let start_producer =
            |index| spawn_joinable(self.clone().run_transactional_producer(index)).boxed_local();
        let producers = (0..2).map(start_producer).collect();
        Sim::spawn(self.clone().run_read_committed_consumer());
        producers
    }

    /// Compares every replica of [`Scenario::partitions`] with the history.
    async fn verify_partitions(&self) {
        if !self.scenario.has_faults {
            self.history.borrow_mut().expect_every_acknowledged_record();
        }
        for &partition in &self.scenario.partitions {
            with_timeout(
                "the replicas to serve their logs",
                self.verify_partition(partition),
            )
            .await;
        }
    }
}

/// Runs one seed with the scenario that `draw_scenario` then returns, and panics if the cluster breaks a guarantee.
/// Returns the hash of the run's trace.
fn simulate(seed: u64, draw_scenario: impl FnOnce() -> Scenario) -> u64 {
    super::reset(seed);
    LOG_ENDS.take();
    let scenario = draw_scenario();
    tracing::info!("{scenario:?}");
    scenario.skew_clocks();
    let nodes = (1..=scenario.node_count)
        .map(|id| Node::new(scenario.config(SimHost(id))))
        .collect();
    let cluster = Cluster {
        scenario,
        nodes,
        history: RefCell::default(),
        transactions: RefCell::default(),
        queue: RefCell::default(),
        deletions: Cell::default(),
        deleted_topics: RefCell::default(),
        burst: Signal::default(),
        burst_count: Cell::new(0),
        is_healed: Cell::new(false),
    };
    super::run(Rc::new(cluster).run());
    assert_eq!(LOG_ENDS.take().complaint, None);
    world(|world| world.trace)
}
