//! Wires a node's shards together and runs each from start to stop. Shard 0 also runs the node's part in
//! the cluster's metadata, which starts in `control.rs`.

mod active_controller;
mod clean_stop;
mod cluster_port;
mod controller_requests;
mod discovery;
mod leases;
mod liveness;
pub(crate) mod messages;
mod metadata_service;
mod metadata_updates;
mod old_copy;
mod publishing;
mod quorum_connections;
mod raft_loop;
mod run_record;
mod switching;
mod upgrading;

use std::sync::Arc;

use futures_util::future::{OptionFuture, join3, join5};

use crate::broker::metrics::{self, MAX_QUESTIONS, Question};
use crate::broker::replicas::{Cleaner, Closed, Flusher, Lease, LogRepairer, Scrubber};
use crate::broker::replication::{self, Arrival, Departure};
use crate::broker::rpc::{self, Parcel, Post, WAITING_ERRANDS};
use crate::broker::server::{self, Census};
use crate::broker::state::{Job, Phase, Shard};
use crate::config::{Address, Fsync, NodeConfig};
use crate::metadata::raft::QuorumError;
use crate::metadata::{Node, NodeListener};
use crate::protocol::ids::ShardId;
use crate::runtime::env::{DiskError, Env, race};
use crate::security::listener::Protocol;
use crate::storage::journal::ReplayError;
use metadata_service::{Control, Wiring};
use metadata_updates::{MetadataUpdate, apply_metadata_updates};

/// How many operations may wait for the controller. Further senders wait for room.
const WAITING_JOBS: usize = 64;
/// How many followers' connections may wait for a shard. Further ones are closed.
const WAITING_ARRIVALS: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error(transparent)]
    Metadata(#[from] QuorumError),
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error(transparent)]
    Journal(#[from] ReplayError),
    #[error("{0} partition(s) could not be synced at shutdown")]
    Unsynced(usize),
}

/// Everything that one shard needs, ready to be sent to its thread.
pub struct ShardSeed<E: Env> {
    pub id: ShardId,
    pub config: Arc<NodeConfig>,
    pub lease: Arc<Lease>,
    departure: Departure,
    jobs: flume::Sender<Job>,
    updates: flume::Receiver<MetadataUpdate>,
    arrivals: flume::Receiver<Arrival<E>>,
    post: Vec<flume::Sender<Parcel>>,
    parcels: flume::Receiver<Parcel>,
    questions: (flume::Sender<Question>, flume::Receiver<Question>),
    halt: flume::Receiver<()>,
    census: Census,
    /// Gets a message if all the shard's logs have closed whole.
    closed_whole: flume::Sender<()>,
    first: Option<FirstShard<E>>,
}

struct FirstShard<E: Env> {
    node: Node,
    wiring: Wiring<E>,
    closed_whole: flume::Receiver<()>,
}

/// Dropping this stops the node.
pub struct StopOnDrop(#[expect(dead_code, reason = "shard 0 watches for its drop")] flume::Sender<()>);

/// Makes one shard for each address, which is what its first listener advertises.
pub fn plan<E: Env>(config: NodeConfig, shards: Vec<Address>) -> (Vec<ShardSeed<E>>, StopOnDrop) {
    let config = Arc::new(config);
    let (jobs, job_queue) = flume::bounded(WAITING_JOBS);
    let (closed_whole, all_closed) = flume::bounded(shards.len());
    let (stopper, stop) = flume::bounded(0);
    let (halter, halt) = flume::bounded(0);
    let (mailboxes, updates): (Vec<_>, Vec<_>) = shards.iter().map(|_| flume::bounded(1)).unzip();
    let (arrivals_to, arrivals): (Vec<_>, Vec<_>) =
        shards.iter().map(|_| flume::bounded(WAITING_ARRIVALS)).unzip();
    let (post, parcels): (Vec<_>, Vec<_>) = shards.iter().map(|_| flume::bounded(WAITING_ERRANDS)).unzip();
    let rack = config.rack.clone().unwrap_or_else(|| format!("node-{}", config.node_id));
    let epoch = E::random().max(1);
    let cluster_address = config.cluster_address.clone();
    let listeners =
        config.security.doors.iter().filter(|door| !door.is_only || door.protocol != Protocol::Plaintext);
    let listeners = listeners
        .map(|door| NodeListener {
            name: door.name.clone(),
            protocol: door.protocol as u8,
            shards: config.advertised.get(&door.name).cloned().unwrap_or_default(),
        })
        .collect();
    let syncs_always = config.fsync == Fsync::Always;
    let node = Node {
        id: config.node_id,
        rack,
        shards,
        listeners,
        epoch,
        cluster_address,
        syncs_always,
        ..Node::default()
    };
    let lease = Arc::new(Lease::new(E::now()));
    let (depart, begun) = flume::bounded(0);
    let (done, departed) = flume::bounded(mailboxes.len());
    let departure = Departure { begun, done };
    let wiring = Wiring {
        jobs: job_queue,
        mailboxes,
        arrivals: arrivals_to,
        lease: lease.clone(),
        stop,
        depart,
        departed,
        halt: halter,
    };
    let mut first = Some(FirstShard { node, wiring, closed_whole: all_closed });
    let census = Census::default();
    let seeds =
        (0..).zip(updates).zip(arrivals).zip(parcels).map(|(((id, updates), arrivals), parcels)| ShardSeed {
            id: ShardId(id),
            config: config.clone(),
            lease: lease.clone(),
            departure: departure.clone(),
            jobs: jobs.clone(),
            updates,
            arrivals,
            post: post.clone(),
            parcels,
            questions: flume::bounded(MAX_QUESTIONS),
            halt: halt.clone(),
            census: census.clone(),
            closed_whole: closed_whole.clone(),
            first: first.take(),
        });
    (seeds.collect(), StopOnDrop(stopper))
}

impl<E: Env> ShardSeed<E> {
    /// Where another thread may ask for the shard's figures.
    pub fn inquiries(&self) -> flume::Sender<Question> {
        self.questions.0.clone()
    }

    /// Recovers, calls `on_ready`, serves until told to stop, drains, and syncs. Only shard 0 of a node
    /// with peers has a `cluster_listener`.
    pub async fn run(
        self,
        listeners: Vec<E::Listener>,
        cluster_listener: Option<E::Listener>,
        on_ready: impl FnOnce(),
    ) -> Result<(), NodeError> {
        let Self {
            id,
            config,
            lease,
            departure,
            jobs,
            updates,
            arrivals,
            post,
            parcels,
            questions,
            halt,
            census,
            closed_whole,
            first,
        } = self;
        let shard = Shard::<E>::new(id, config.clone(), lease, jobs, Post::new(post));
        let serving = async {
            shard.lifecycle.reached(Phase::Serving).await;
            if !shard.lifecycle.is_stopping() {
                let partitions = shard.replicas.topics().logs().count();
                let checked_bytes = shard.storage.recovered_bytes.get();
                tracing::info!(shard = id.0, partitions, checked_bytes, "shard recovered");
                // Recovery's reads are not a reader's.
                shard.storage.cold_read_bytes.set(0);
                on_ready();
            }
            server::serve(shard.clone(), listeners, census).await;
            shard.controller.disconnect();
        };
        let stopping = async {
            race(E::across_shards(halt.recv_async()), shard.lifecycle.reached(Phase::Stopping)).await;
            shard.stop();
        };
        let (controlling, all_closed) = first
            .map(|FirstShard { node, wiring, closed_whole }| {
                let shards = node.shards.len();
                (
                    Box::pin(Control::run(
                        config.clone(),
                        node,
                        wiring,
                        cluster_listener,
                        shard.quorum.clone(),
                    )),
                    (closed_whole, shards),
                )
            })
            .unzip();
        let replicating = Box::pin(replication::run(shard.clone(), arrivals, departure));
        let background = join5(
            join3(stopping, rpc::run(&shard, parcels), metrics::answer(&shard, questions.1)),
            Flusher::new(&shard.replicas).run(),
            Cleaner::new(&shard.replicas).run_retention(),
            join3(
                Cleaner::new(&shard.replicas).run_compaction(),
                Box::pin(Scrubber::new(&shard.replicas).run()),
                LogRepairer::new(&shard.replicas).run(),
            ),
            Cleaner::new(&shard.replicas).run_space_monitor(&shard.metadata),
        );
        let (controlled, ..) = join5(
            OptionFuture::from(controlling),
            apply_metadata_updates(&shard, updates),
            serving,
            replicating,
            background,
        )
        .await;

        let closed = shard.replicas.close_logs().await;
        if closed.iter().all(|how| *how == Closed::Whole) {
            let _ = closed_whole.try_send(());
        }
        drop(closed_whole);
        if let Some((epoch, (all_closed, shards))) =
            controlled.transpose()?.flatten().zip(all_closed).filter(|_| !config.is_standalone())
        {
            let mut whole = 0;
            while E::across_shards(all_closed.recv_async()).await.is_ok() {
                whole += 1;
            }
            if whole == shards {
                clean_stop::store::<E>(&config.data_dir, epoch).await?;
            }
        }
        log_counters(&shard);
        match closed.iter().filter(|how| **how == Closed::Unsynced).count() {
            0 => Ok(()),
            unsynced => Err(NodeError::Unsynced(unsynced)),
        }
    }
}

fn log_counters<E: Env>(shard: &Shard<E>) {
    let counters = &shard.counters;
    tracing::info!(
        shard = shard.id.0,
        requests = counters.requests.get(),
        produce_requests = counters.produce_requests.get(),
        produce_bytes = counters.produce_bytes.get(),
        cross_shard_messages = counters.cross_shard_messages.get(),
        sendfile_bytes = counters.sendfile_bytes.get(),
        cold_read_bytes = shard.storage.cold_read_bytes.get(),
        "shard stopped"
    );
}
