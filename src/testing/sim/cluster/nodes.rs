//! Starts and stops a simulated node's process, as an operator and a service manager would.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::scenario::{CLIENT_PORT, CLUSTER_PORT};
use super::{Sim, SimHost, draw, milestones, one_in, sleep_ms, with_timeout};
use crate::broker::balancer::BalancerRequest;
use crate::broker::node::{self, NodeError, StopOnDrop};
use crate::config::{Address, NodeConfig};
use crate::runtime::env::{Runtime, Signal};
use crate::testing::sim::SimObjectStore;

/// One node of the simulated cluster, across all of its restarts.
pub struct Node {
    pub host: SimHost,
    /// The configuration that the node gets at its next start.
    pub config: RefCell<NodeConfig>,
    pub shard_count: Cell<u16>,
    /// A number that rises at every start and every kill. It tells events of an earlier process from those of the
    /// current one.
    generation: Cell<u32>,
    /// The handle that asks the running process to stop when it is dropped. It is `None` once the node has begun to
    /// stop, and while no process runs.
    stopper: Cell<Option<StopOnDrop>>,
    /// The channels on which the balancer of the latest process reaches its shards.
    pub balanced_shards: RefCell<Vec<flume::Sender<BalancerRequest>>>,
    running_shards: Cell<u16>,
    ready_shards: Cell<u16>,
    /// Notified when a shard becomes ready and when the process ends.
    changed: Signal,
}

impl Node {
    pub fn new(config: NodeConfig) -> Rc<Self> {
        let host = SimHost(config.node_id.0);
        host.wipe();
        Rc::new(Self {
            host,
            config: config.into(),
            shard_count: Cell::new(draw(1..3) as u16),
            generation: Cell::new(0),
            stopper: Cell::new(None),
            balanced_shards: RefCell::default(),
            running_shards: Cell::new(0),
            ready_shards: Cell::new(0),
            changed: Signal::default(),
        })
    }

    pub fn is_running(&self) -> bool {
        self.running_shards.get() > 0
    }

    /// Starts the node unless it is running. A restart sometimes switches between one shard and two.
    pub fn start(self: &Rc<Self>) {
        if self.is_running() {
            return;
        }
        if self.generation.get() > 0 && one_in(8) {
            self.shard_count.update(|count| 3 - count);
            milestones::record("another shard count", self.host);
        }
        milestones::record("start", self.host);
        self.host.restore_power();
        super::two_dirs::create_dirs(&self.config.borrow());
        let ports = CLIENT_PORT..CLIENT_PORT + self.shard_count.get();
        let addresses = ports
            .clone()
            .map(|port| Address {
                host: self.host.name(),
                port,
            })
            .collect();
        let mut config = self.config.borrow().clone();
        config
            .advertised
            .insert("PLAINTEXT".to_owned(), Vec::clone(&addresses));
        let (seeds, stopper) = node::prepare_shards::<Sim>(config, addresses);
        self.generation.update(|generation| generation + 1);
        self.stopper.set(Some(stopper));
        self.balanced_shards.replace(seeds[0].balanced_shards());
        self.running_shards.set(self.shard_count.get());
        let mut cluster_listener = Some(self.host.listen(CLUSTER_PORT));
        for (mut seed, port) in seeds.into_iter().zip(ports) {
            seed.object_store = seed.config.object_store.as_ref().map(|_| SimObjectStore);
            let node = self.clone();
            let listener = self.host.listen(port);
            let cluster_listener = cluster_listener.take();
            self.host.spawn(async move {
                let on_ready = || {
                    node.ready_shards.update(|count| count + 1);
                    node.changed.notify();
                };
                let outcome = seed.run(vec![listener], cluster_listener, on_ready).await;
                SimHost::TEST.spawn(node.clone().shard_ended(node.generation.get(), outcome));
            });
        }
    }

    /// Handles the exit of one shard, by stopping the other shards too. If nobody asked the node to stop, restarts it
    /// after a while. Panics if the node failed although its disk and its files are healthy.
    async fn shard_ended(self: Rc<Self>, generation: u32, outcome: Result<(), NodeError>) {
        if generation != self.generation.get() {
            return;
        }
        let is_old_copy = outcome
            .as_ref()
            .is_err_and(|error| error.to_string().contains("is an old copy"));
        if let Err(error) = outcome {
            let is_expected = self.host.has_faulty_disk() || is_old_copy && self.host.has_damaged_files();
            assert!(is_expected, "{:?} failed on a sound disk: {error}", self.host);
            milestones::record("exit with an error", error.to_string());
        }
        if self.stopper.take().is_some() {
            assert!(
                self.host.has_faulty_disk() || self.host.has_damaged_files(),
                "{:?} stopped by itself",
                self.host
            );
            let node = self.clone();
            Sim::spawn(async move {
                node.changed.until(|| node.generation.get() != generation).await;
                sleep_ms(100..1000).await;
                if node.generation.get() == generation + 1 {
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

    pub async fn wait_until_ready(&self) {
        self.changed.until(|| self.is_ready()).await;
    }

    /// Stops the node as `SIGTERM` does, and waits until it has exited.
    pub async fn stop_cleanly(&self) {
        self.host.resume();
        self.stopper.take();
        with_timeout("a stop", self.changed.until(|| !self.is_running())).await;
    }

    pub fn kill(&self) {
        self.host.kill();
        self.stopper.take();
        self.generation.update(|generation| generation + 1);
        self.running_shards.set(0);
        self.ready_shards.set(0);
        self.changed.notify();
    }

    pub fn cut_power(&self) {
        self.host.cut_power();
        self.kill();
    }
}
