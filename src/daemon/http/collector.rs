//! The HTTP thread's client for the shards. It sends them metrics requests, and carries on without a shard that does
//! not answer in time.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, timeout_at};

use super::ShardHandle;
use super::rate_limited_cache::RateLimitedCache;
use crate::broker::metrics::{MetricsRequest, ReplicaMetrics, ShardMetrics};
use crate::broker::rpc::ShardRequest;
use crate::config::NodeConfig;
use crate::metadata::Image;
use crate::net::rpc::{Call, ReplyTo, reply_channel};
use crate::protocol::ids::BrokerId;
use crate::util::histogram::Histogram;

/// The time that the shards have to answer one round of requests.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

/// One shard, with its latest replies.
struct TrackedShard {
    core: Option<usize>,
    requests: flume::Sender<MetricsRequest>,
    /// Whether the shard answered the latest request for its `ShardMetrics`.
    is_responsive: Cell<bool>,
    /// The shard's latest replies, which are repeated when it does not answer. Without them a counter that is summed
    /// over the shards would fall, which Prometheus takes for a restart.
    metrics: RefCell<Option<Rc<ShardMetrics>>>,
    replica_metrics: RefCell<Rc<ReplicaMetrics>>,
}

impl TrackedShard {
    /// Sends a request and waits for its reply. Returns `None` if the shard's queue is full or the deadline passes.
    async fn request<T>(
        &self,
        deadline: Instant,
        make_request: impl FnOnce(ReplyTo<T>) -> MetricsRequest,
    ) -> Option<T> {
        let (reply_to, reply) = reply_channel();
        self.requests.try_send(make_request(reply_to)).ok()?;
        timeout_at(deadline, reply).await.ok()?
    }
}

/// One shard's metrics. If the shard is not responsive, they are the last that it sent.
pub struct ShardSnapshot {
    pub core: Option<usize>,
    pub is_responsive: bool,
    pub metrics: Rc<ShardMetrics>,
}

/// One shard's replica metrics.
pub struct ReplicaSnapshot {
    /// Whether the shard has just sent them. Otherwise they repeat its last reply.
    pub is_new: bool,
    pub metrics: Rc<ReplicaMetrics>,
}

/// Returns the sum over all shards of the histogram that `of` selects.
pub fn merge_histograms<'a>(
    shards: &'a [ShardSnapshot],
    of: impl Fn(&'a ShardMetrics) -> Option<&'a Histogram>,
) -> Histogram {
    let all = Histogram::default();
    shards
        .iter()
        .filter_map(|shard| of(&shard.metrics))
        .for_each(|histogram| all.merge(histogram));
    all
}

/// Collects metrics and metadata from the node's shards.
pub struct MetricsCollector {
    pub config: Arc<NodeConfig>,
    pub started: Instant,
    pub started_unix_seconds: f64,
    shards: Vec<TrackedShard>,
    last_image: RefCell<Arc<Image>>,
    /// Limits how often the shards are asked for a new image.
    image: RateLimitedCache<()>,
}

impl MetricsCollector {
    pub fn new(config: Arc<NodeConfig>, shards: Vec<ShardHandle>) -> Self {
        let shards = shards
            .into_iter()
            .map(|ShardHandle { core, requests }| TrackedShard {
                core,
                requests,
                is_responsive: Cell::new(true),
                metrics: RefCell::default(),
                replica_metrics: RefCell::default(),
            });
        Self {
            config,
            started: Instant::now(),
            started_unix_seconds: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(),
            shards: shards.collect(),
            last_image: RefCell::default(),
            image: RateLimitedCache::default(),
        }
    }

    /// Returns the metadata image of the first shard to answer, or the previous image if none does. The image lists no
    /// nodes until this node has joined its cluster.
    pub async fn image(&self) -> Arc<Image> {
        let refresh = async || {
            let deadline = Instant::now() + REQUEST_TIMEOUT;
            let mut replies: FuturesUnordered<_> = self
                .shards
                .iter()
                .map(|shard| shard.request(deadline, MetricsRequest::Image))
                .collect();
            while let Some(reply) = replies.next().await {
                if let Some(image) = reply {
                    self.last_image.replace(image);
                    return;
                }
            }
        };
        self.image.get(refresh).await;
        self.last_image.borrow().clone()
    }

    /// Returns each shard's metrics, indexed by shard id, and records which shards are responsive.
    pub async fn shard_metrics(&self) -> Vec<ShardSnapshot> {
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        let views = self.shards.iter().map(async |shard| {
            let reply = shard.request(deadline, MetricsRequest::ShardMetrics).await;
            shard.is_responsive.set(reply.is_some());
            let metrics = reply.map(Rc::from).or(shard.metrics.take()).unwrap_or_default();
            shard.metrics.replace(Some(metrics.clone()));
            ShardSnapshot {
                core: shard.core,
                is_responsive: shard.is_responsive.get(),
                metrics,
            }
        });
        join_all(views).await
    }

    /// Returns each shard's replica metrics, indexed by shard id. A shard that is known to be unresponsive is not
    /// asked.
    pub async fn replica_metrics(&self) -> Vec<ReplicaSnapshot> {
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        let all = self.shards.iter().map(async |shard| {
            let reply = if shard.is_responsive.get() {
                shard.request(deadline, MetricsRequest::ReplicaMetrics).await
            } else {
                None
            };
            let is_new = reply
                .map(|replica_metrics| shard.replica_metrics.replace(replica_metrics.into()))
                .is_some();
            ReplicaSnapshot {
                is_new,
                metrics: shard.replica_metrics.borrow().clone(),
            }
        });
        join_all(all).await
    }

    /// Sends one of the requests of [`super::lag`] to any broker of the cluster, and returns its reply if that comes by
    /// the deadline. A broker on another node is reached through one of this node's shards. The same broker gets the
    /// same shard as long as that shard is responsive, so that the connection between them is reused.
    pub async fn send<C: Call<Request = ShardRequest>>(
        &self,
        deadline: Instant,
        broker: BrokerId,
        request: C,
    ) -> Option<C::Reply> {
        let (node, shard) = broker.split()?;
        let choices = if node == self.config.node_id {
            1
        } else {
            self.shards.len()
        };
        let mut shards = self.shards.iter().cycle().skip(shard.0.into()).take(choices);
        let shard = shards
            .find(|shard| shard.is_responsive.get())
            .filter(|_| Instant::now() < deadline)?;
        let forward = |reply_to| MetricsRequest::Forward {
            broker,
            request: request.into(),
            reply_to,
        };
        shard.request(deadline, forward).await.map(Into::into)
    }
}
