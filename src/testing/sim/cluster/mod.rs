//! Whole nodes, their clients and a series of faults, all drawn from a seed.

mod admin;
mod client;
mod committer;
mod consumer;
mod deletions;
mod faults;
mod harm;
mod ledger;
mod milestones;
mod nodes;
mod planned;
mod producer;
mod recreator;
mod scenario;
mod tests;
mod transactions;
mod transactor;
mod unclean;
mod verdict;
mod voters;
mod watcher;

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{join_all, join3};

use super::log_ends::LOG_ENDS;
use super::{Host, Sim, world};
use crate::runtime::env::{Runtime, Signal, race};
use deletions::Deletions;
use ledger::Ledger;
use nodes::Node;
use scenario::{Partition, Scenario};
use transactions::Transactions;

/// How long a cluster without faults may take over anything.
const PATIENCE: Duration = Duration::from_secs(60);

/// What the tasks of one seed share.
struct Cluster {
    scenario: Scenario,
    nodes: Vec<Rc<Node>>,
    ledger: RefCell<Ledger>,
    transactions: RefCell<Transactions>,
    deletions: Cell<Deletions>,
    /// Makes the clients busy, so that a fault finds requests in flight.
    surge: Signal,
    surge_count: Cell<u64>,
    /// The faults are over. Each client does one more piece of work, and ends.
    is_healed: Cell<bool>,
}

fn draw(range: Range<usize>) -> usize {
    world(|world| world.random.usize(range))
}

fn one_in(count: usize) -> bool {
    draw(0..count) == 0
}

fn pick<T: Clone>(choices: &[T]) -> T {
    choices[draw(0..choices.len())].clone()
}

async fn sleep_ms(range: Range<usize>) {
    Sim::sleep(Duration::from_micros(draw(range.start * 1000..range.end * 1000) as u64)).await;
}

async fn in_time<T>(what: &str, work: impl Future<Output = T>) -> T {
    race(work, Sim::sleep(PATIENCE)).await.unwrap_or_else(|| panic!("no progress: waited in vain for {what}"))
}

/// Runs `work` as a task of its own, so that waking it polls nothing else.
fn spawned(work: impl Future<Output = ()> + 'static) -> impl Future<Output = ()> {
    let (running, ended) = flume::bounded::<()>(0);
    Sim::spawn(async move {
        work.await;
        drop(running);
    });
    async move { _ = ended.recv_async().await }
}

impl Cluster {
    fn start_surge(&self) {
        self.surge_count.update(|count| count + 1);
        self.surge.notify();
    }

    /// A client's pause between two pieces of work.
    async fn idle(&self) {
        let count = self.surge_count.get();
        race(sleep_ms(0..1500), self.surge.until(|| self.surge_count.get() != count)).await;
    }

    async fn live(self: Rc<Self>) {
        self.nodes.iter().for_each(|node| node.start());
        in_time("the founding", join_all(self.nodes.iter().map(|node| node.ready()))).await;
        in_time("the topics", self.create_topics()).await;
        let mut writers = Vec::new();
        let committer = spawned(self.clone().keep_committing());
        for &partition in &self.scenario.partitions {
            writers.extend(
                (0..draw(1..3)).map(|_| spawned(self.clone().keep_producing(partition)).boxed_local()),
            );
            Sim::spawn(self.clone().keep_consuming(partition));
            if !partition.is_compacted() {
                Sim::spawn(self.clone().keep_producing_carelessly(partition));
            }
        }
        writers.extend(
            self.scenario.recreates_topic.then(|| spawned(self.clone().keep_recreating()).boxed_local()),
        );
        writers.extend(
            self.scenario
                .has_unclean_topic
                .then(|| spawned(self.clone().keep_risking_records()).boxed_local()),
        );
        let transactors = (0..2).filter(|_| self.scenario.has_transactions);
        let transactors: Vec<_> =
            transactors.map(|index| spawned(self.clone().keep_transacting(index))).collect();
        if self.scenario.has_transactions {
            Sim::spawn(self.clone().keep_reading_committed());
        }
        if self.scenario.has_watchers {
            self.start_watchers();
        }
        if self.scenario.has_faults {
            self.wreak_havoc().await
        } else {
            self.change_leaders_as_planned().await
        }
        self.is_healed.set(true);
        self.start_surge();
        let writers = in_time("the producers", join_all(writers));
        let committer = in_time("a commit", committer);
        join3(writers, committer, in_time("full ISRs", self.in_sync(pick(&self.nodes).host))).await;
        if !self.scenario.has_faults {
            self.ledger.borrow_mut().expect_every_acknowledged_record();
        }
        for &partition in &self.scenario.partitions {
            in_time("the replicas to serve their logs", self.judge(partition)).await;
        }
        if self.scenario.has_transactions {
            in_time("a transaction of each transactor", join_all(transactors)).await;
            in_time("every transaction to end, with its offsets", self.judge_transactions()).await;
        }
        join_all(self.nodes.iter().map(|node| node.stop_in_time())).await;
    }
}

/// Panics if the cluster breaks a promise. Returns the digest of its trace.
fn simulate(seed: u64) -> u64 {
    super::reset(seed);
    LOG_ENDS.take();
    let scenario = Scenario::draw();
    tracing::info!("{scenario:?}");
    scenario.skew_clocks();
    let nodes = (1..=scenario.node_count).map(|id| Node::new(scenario.config(Host(id)))).collect();
    let cluster = Cluster {
        scenario,
        nodes,
        ledger: RefCell::default(),
        transactions: RefCell::default(),
        deletions: Cell::default(),
        surge: Signal::default(),
        surge_count: Cell::new(0),
        is_healed: Cell::new(false),
    };
    super::run(Rc::new(cluster).live());
    assert_eq!(LOG_ENDS.take().complaint, None);
    world(|world| world.trace)
}
