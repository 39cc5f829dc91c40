//! Wires a node's shards together and runs each from start to stop. The controller runs on shard 0.

mod control_loop;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use futures_util::future::{OptionFuture, join4, join5};

use crate::config::NodeConfig;
use crate::env::{Env, race};
use crate::ids::ShardId;
use crate::metadata::{Address, Node};
use crate::quorum::QuorumError;
use crate::server;
use crate::shard::{Job, Phase, Shard, Update};
use control_loop::ControlLoop;

/// How many operations may wait for the controller. Further senders wait for room.
const WAITING_JOBS: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error(transparent)]
    Metadata(#[from] QuorumError),
    #[error("{0} partition(s) could not be synced at shutdown")]
    Unsynced(usize),
}

/// Everything that one shard needs, ready to be sent to its thread.
pub struct ShardSeed {
    pub id: ShardId,
    config: Arc<NodeConfig>,
    jobs: flume::Sender<Job>,
    updates: flume::Receiver<Update>,
    stop: flume::Receiver<()>,
    connections: Arc<AtomicUsize>,
    control_loop: Option<ControlLoop>,
}

/// Dropping this stops the node.
pub struct StopOnDrop(#[expect(dead_code, reason = "the shards watch for its drop")] flume::Sender<()>);

/// Makes one shard for each advertised address.
pub fn plan(config: NodeConfig, shards: Vec<Address>) -> (Vec<ShardSeed>, StopOnDrop) {
    let config = Arc::new(config);
    let ((jobs, job_queue), (stopper, stop)) = (flume::bounded(WAITING_JOBS), flume::bounded(0));
    let (mailboxes, updates): (Vec<_>, Vec<_>) = shards.iter().map(|_| flume::bounded(1)).unzip();
    let rack = config.rack.clone().unwrap_or_else(|| format!("node-{}", config.node_id));
    let node = Node { id: config.node_id, rack, shards };
    let mut control_loop = Some(ControlLoop { config: config.clone(), node, jobs: job_queue, mailboxes });
    let connections = Arc::default();
    let seeds = (0..).zip(updates).map(|(id, updates)| ShardSeed {
        id: ShardId(id),
        config: config.clone(),
        jobs: jobs.clone(),
        updates,
        stop: stop.clone(),
        connections: Arc::clone(&connections),
        control_loop: control_loop.take(),
    });
    (seeds.collect(), StopOnDrop(stopper))
}

impl ShardSeed {
    /// Recovers, calls `on_ready`, serves until told to stop, drains, and syncs.
    pub async fn run<E: Env>(self, listener: E::Listener, on_ready: impl FnOnce()) -> Result<(), NodeError> {
        let Self { id, config, jobs, updates, stop, connections, control_loop } = self;
        let shard = Shard::<E>::new(id, config, jobs);
        let serving = async {
            shard.reached(Phase::Serving).await;
            if !shard.is_stopping() {
                let (partitions, checked_bytes) =
                    (shard.topics().logs().count(), shard.storage.recovered_bytes.get());
                tracing::info!(shard = id.0, partitions, checked_bytes, "shard recovered");
                // Recovery's reads are not a reader's.
                shard.storage.cold_read_bytes.set(0);
                on_ready();
            }
            server::serve(shard.clone(), listener, connections).await;
            shard.leave_controller();
        };
        let stopping = async {
            race(E::across_shards(stop.recv_async()), shard.reached(Phase::Stopping)).await;
            shard.enter(Phase::Stopping);
        };
        let controlling = OptionFuture::from(control_loop.map(ControlLoop::run::<E>));
        let background = join5(
            stopping,
            shard.keep_house(),
            shard.keep_retaining(),
            shard.keep_compacting(),
            shard.keep_measuring_space(),
        );
        let (controlled, ..) = join4(controlling, shard.follow(updates), serving, background).await;

        let unsynced = shard.close_logs().await;
        controlled.transpose()?;
        let counters = &shard.counters;
        tracing::info!(
            shard = id.0,
            requests = counters.requests.get(),
            produce_requests = counters.produce_requests.get(),
            produce_bytes = counters.produce_bytes.get(),
            cross_shard_messages = counters.cross_shard_messages.get(),
            sendfile_bytes = counters.sendfile_bytes.get(),
            cold_read_bytes = shard.storage.cold_read_bytes.get(),
            "shard stopped"
        );
        if unsynced > 0 { Err(NodeError::Unsynced(unsynced)) } else { Ok(()) }
    }
}
