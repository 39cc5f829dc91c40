//! Answers the HTTP thread's requests for metrics.
//!
//! A shard copies its metrics only when it is asked. So they need no lock, and cost almost nothing while nobody reads
//! them.

pub(super) mod lag;
mod queues;
mod replica_metrics;
mod tiering_metrics;

use std::rc::Rc;
use std::sync::Arc;

pub use queues::{QueueFigures, handle_queue_figures};
pub use replica_metrics::{PartitionMetrics, ReplicaMetrics, TopicMetrics};
pub use tiering_metrics::TieringMetrics;

use crate::broker::rpc::{ShardRequest, ShardResponse};
use crate::broker::state::{Counters, Meters, QuorumState, Shard};
use crate::metadata::Image;
use crate::net::rpc::ReplyTo;
use crate::protocol::ids::BrokerId;
use crate::runtime::env::{Env, Load, Space, TaskLimit};
use crate::storage::journal::JournalMetrics;
use crate::util::histogram::Histogram;

/// How many requests may wait for a shard, and also how many it works on at once. Further ones get no reply.
pub const MAX_METRICS_REQUESTS: usize = 64;

/// A request from the HTTP thread to a shard.
pub enum MetricsRequest {
    /// Asks for the published metadata image.
    Image(ReplyTo<Arc<Image>>),
    ShardMetrics(ReplyTo<Box<ShardMetrics>>),
    ReplicaMetrics(ReplyTo<ReplicaMetrics>),
    /// Asks the shard to pass a query for lag or for the dashboard on to `broker`, which may be on any node.
    Forward {
        broker: BrokerId,
        request: ShardRequest,
        reply_to: ReplyTo<ShardResponse>,
    },
}

/// A snapshot of the metrics whose number does not grow with the number of partitions.
#[derive(Default)]
pub struct ShardMetrics {
    pub counters: Counters,
    pub meters: Meters,
    pub load: Load,
    /// Only shard 0 knows the state of the quorum.
    pub quorum: Option<QuorumState>,
    pub sync_times: Histogram,
    pub cold_read_bytes: u64,
    /// The memory that client connections have reserved.
    pub held_bytes: usize,
    /// The memory of writes that wait for the disk.
    pub queued_bytes: usize,
    /// The memory of batches that are not in their segments' files yet.
    pub tail_bytes: usize,
    /// The memory that the partitions use to remember their producers.
    pub producer_bytes: usize,
    /// The number of times that a limit on remembered producers has kept a new producer out.
    pub producer_refusals: u64,
    pub journal: JournalMetrics,
    pub is_disk_full: bool,
    pub tiering: TieringMetrics,
    pub dirs: Vec<DirMetrics>,
}

/// The state of one of the node's data directories.
pub struct DirMetrics {
    pub path: String,
    pub is_online: bool,
    pub space: Option<Space>,
}

impl ShardMetrics {
    fn of<E: Env>(shard: &Shard<E>) -> Self {
        let disks = &shard.replicas.disks;
        let storages = || disks.storages.iter();
        let dirs = disks.dirs.all().iter().map(|dir| DirMetrics {
            path: dir.path.display().to_string(),
            is_online: dir.is_online(),
            space: disks
                .dirs
                .placement()
                .space(dir.index)
                .filter(|_| dir.is_online()),
        });
        Self {
            dirs: dirs.collect(),
            counters: Counters::clone(&shard.counters),
            meters: Meters::clone(&shard.meters),
            load: E::load(),
            quorum: shard.quorum.get(),
            sync_times: Histogram::clone(&shard.storage.sync_times),
            // The metric leaves out the reads of recovery. It is 0 until recovery has ended, and `node/shard_tasks.rs`
            // then resets the counter.
            cold_read_bytes: if shard.lifecycle.is_starting() {
                0
            } else {
                shard.storage.cold_read_bytes.get()
            },
            held_bytes: shard.clients.held_bytes(),
            queued_bytes: storages().map(|storage| storage.queued_bytes()).sum(),
            tail_bytes: storages().map(|storage| storage.tail_bytes()).sum(),
            producer_bytes: shard.storage.producer_budget.used_bytes(),
            producer_refusals: shard.storage.producer_budget.refusals.get(),
            journal: storages()
                .map(|storage| storage.journal.metrics())
                .fold(JournalMetrics::default(), JournalMetrics::plus),
            is_disk_full: disks.online().any(|storage| storage.disk_budget.is_used_up()),
            tiering: TieringMetrics::of(shard),
        }
    }
}

/// Answers each request in a task of its own.
pub async fn serve_metrics_requests<E: Env>(shard: &Rc<Shard<E>>, requests: flume::Receiver<MetricsRequest>) {
    let tasks = TaskLimit::<MAX_METRICS_REQUESTS>::default();
    while let Ok(request) = E::await_other_thread(requests.recv_async()).await {
        if !tasks.is_full() {
            let shard = shard.clone();
            tasks.spawn::<E>(async move || handle(&shard, request).await);
        }
    }
}

async fn handle<E: Env>(shard: &Shard<E>, request: MetricsRequest) {
    match request {
        MetricsRequest::Image(reply_to) => reply_to.send(shard.metadata.published_image()),
        MetricsRequest::ShardMetrics(reply_to) => reply_to.send(Box::new(ShardMetrics::of(shard))),
        // A shard that was stalled finds requests for which the HTTP thread has stopped waiting. It skips the expensive
        // ones.
        MetricsRequest::ReplicaMetrics(reply_to) if reply_to.is_abandoned() => {}
        MetricsRequest::Forward { reply_to, .. } if reply_to.is_abandoned() => {}
        MetricsRequest::ReplicaMetrics(reply_to) => {
            reply_to.send(ReplicaMetrics::collect(shard).await);
        }
        MetricsRequest::Forward {
            broker,
            request,
            reply_to,
        } => {
            if let Some(response) = shard.rpc.send(broker, request).await {
                reply_to.send(response);
            }
        }
    }
}
