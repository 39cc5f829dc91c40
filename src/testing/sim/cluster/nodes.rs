//! Starts and ends a node's process, as an operator and a service manager would.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::scenario::{CLIENT_PORT, CLUSTER_PORT};
use super::{Host, Sim, draw, in_time, milestones, one_in, sleep_ms};
use crate::broker::node::{self, NodeError, StopOnDrop};
use crate::config::{Address, NodeConfig};
use crate::runtime::env::{Runtime, Signal};

pub struct Node {
    pub host: Host,
    /// A change takes effect at the next start.
    pub config: RefCell<NodeConfig>,
    pub shard_count: Cell<u16>,
    /// Counts its starts and deaths.
    life: Cell<u32>,
    stopper: Cell<Option<StopOnDrop>>,
    running_shards: Cell<u16>,
    ready_shards: Cell<u16>,
    changed: Signal,
}

impl Node {
    pub fn new(config: NodeConfig) -> Rc<Self> {
        let host = Host(config.node_id.0);
        host.wipe();
        Rc::new(Self {
            host,
            config: config.into(),
            shard_count: Cell::new(draw(1..3) as u16),

            life: Cell::new(0),
            stopper: Cell::new(None),
            running_shards: Cell::new(0),
            ready_shards: Cell::new(0),
            changed: Signal::default(),
        })
    }

    pub fn is_running(&self) -> bool {
        self.running_shards.get() > 0
    }

    /// Does nothing if it is running.
    pub fn start(self: &Rc<Self>) {
        if self.is_running() {
            return;
        }
        if self.life.get() > 0 && one_in(8) {
            self.shard_count.update(|count| 3 - count);
            milestones::note("another shard count", self.host);
        }
        milestones::note("start", self.host);
        self.host.restore_power();
        let ports = CLIENT_PORT..CLIENT_PORT + self.shard_count.get();
        let addresses = ports.clone().map(|port| Address { host: self.host.name(), port }).collect();
        let (seeds, stopper) = node::plan::<Sim>(self.config.borrow().clone(), addresses);
        self.life.update(|life| life + 1);
        self.stopper.set(Some(stopper));
        self.running_shards.set(self.shard_count.get());
        let mut cluster_listener = Some(self.host.listen(CLUSTER_PORT));
        for (seed, port) in seeds.into_iter().zip(ports) {
            let node = self.clone();
            let listener = self.host.listen(port);
            let cluster_listener = cluster_listener.take();
            self.host.spawn(async move {
                let on_ready = || {
                    node.ready_shards.update(|count| count + 1);
                    node.changed.notify();
                };
                let outcome = seed.run(vec![listener], cluster_listener, on_ready).await;
                Host::TEST.spawn(node.clone().shard_ended(node.life.get(), outcome));
            });
        }
    }

    /// One shard's end stops the others. A node that nobody told to stop is started again.
    async fn shard_ended(self: Rc<Self>, life: u32, outcome: Result<(), NodeError>) {
        if life != self.life.get() {
            return;
        }
        let is_old_copy = outcome.as_ref().is_err_and(|error| error.to_string().contains("is an old copy"));
        if let Err(error) = outcome {
            let is_excused = self.host.has_faulty_disk() || is_old_copy && self.host.has_been_harmed();
            assert!(is_excused, "{:?} failed on a sound disk: {error}", self.host);
            milestones::note("exit with an error", error.to_string());
        }
        if self.stopper.take().is_some() {
            assert!(
                self.host.has_faulty_disk() || self.host.has_been_harmed(),
                "{:?} stopped by itself",
                self.host
            );
            let node = self.clone();
            Sim::spawn(async move {
                node.changed.until(|| node.life.get() != life).await;
                sleep_ms(100..1000).await;
                if node.life.get() == life + 1 {
                    node.start();
                }
            });
        }
        self.running_shards.update(|count| count - 1);
        if !self.is_running() {
            self.kill();
        }
    }

    pub fn is_ready(&self) -> bool {
        self.ready_shards.get() == self.shard_count.get()
    }

    pub async fn ready(&self) {
        self.changed.until(|| self.is_ready()).await;
    }

    /// As `SIGTERM` does.
    pub async fn stop_in_time(&self) {
        self.host.resume();
        self.stopper.take();
        in_time("a stop", self.changed.until(|| !self.is_running())).await;
    }

    pub fn kill(&self) {
        self.host.kill();
        self.stopper.take();
        self.life.update(|life| life + 1);
        self.running_shards.set(0);
        self.ready_shards.set(0);
        self.changed.notify();
    }

    pub fn cut_power(&self) {
        self.host.cut_power();
        self.kill();
    }
}
