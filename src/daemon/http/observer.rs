//! Puts questions to the shards, and does without those that do not answer.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, timeout_at};

use super::rate_limited_cache::Paced;
use crate::broker::metrics::{MetricsRequest, ReplicaMetrics, ShardMetrics};
use crate::broker::rpc::ShardRequest;
use crate::config::NodeConfig;
use crate::metadata::Image;
use crate::net::rpc::{Call, ReplyTo, reply_channel};
use crate::protocol::ids::BrokerId;
use crate::util::histogram::Histogram;

/// How long one round of questions may take.
pub const ROUND: Duration = Duration::from_secs(2);

struct Watched {
    core: usize,
    questions: flume::Sender<MetricsRequest>,
    is_responsive: Cell<bool>,
    /// Its last answers stand in for missing ones, since a sum of counters must never fall.
    vitals: RefCell<Option<Rc<ShardMetrics>>>,
    holdings: RefCell<Rc<ReplicaMetrics>>,
}

impl Watched {
    async fn ask<T>(
        &self,
        deadline: Instant,
        question: impl FnOnce(ReplyTo<T>) -> MetricsRequest,
    ) -> Option<T> {
        let (answer_to, answer) = reply_channel();
        self.questions.try_send(question(answer_to)).ok()?;
        timeout_at(deadline, answer).await.ok()?
    }
}

pub struct ShardView {
    pub core: usize,
    pub is_responsive: bool,
    pub vitals: Rc<ShardMetrics>,
}

/// Adds up one histogram of all shards.
pub fn merged<'a>(
    shards: &'a [ShardView],
    of: impl Fn(&'a ShardMetrics) -> Option<&'a Histogram>,
) -> Histogram {
    let all = Histogram::default();
    shards.iter().filter_map(|shard| of(&shard.vitals)).for_each(|histogram| all.merge(histogram));
    all
}

pub struct Observer {
    pub config: Arc<NodeConfig>,
    pub started: Instant,
    pub started_unix_seconds: f64,
    shards: Vec<Watched>,
    last_image: RefCell<Arc<Image>>,
    image: Paced<()>,
}

impl Observer {
    pub fn new(config: Arc<NodeConfig>, shards: Vec<(usize, flume::Sender<MetricsRequest>)>) -> Self {
        let shards = shards.into_iter().map(|(core, questions)| {
            let (vitals, holdings) = Default::default();
            Watched { core, questions, is_responsive: Cell::new(true), vitals, holdings }
        });
        let (last_image, image) = Default::default();
        let started_unix_seconds = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        Self {
            config,
            started: Instant::now(),
            started_unix_seconds,
            shards: shards.collect(),
            last_image,
            image,
        }
    }

    /// From the quickest shard. It has no nodes until this one has joined its cluster.
    pub async fn image(&self) -> Arc<Image> {
        let refresh = async || {
            let deadline = Instant::now() + ROUND;
            let mut answers: FuturesUnordered<_> =
                self.shards.iter().map(|shard| shard.ask(deadline, MetricsRequest::Image)).collect();
            while let Some(answer) = answers.next().await {
                if let Some(image) = answer {
                    return drop(self.last_image.replace(image));
                }
            }
        };
        self.image.get(refresh).await;
        self.last_image.borrow().clone()
    }

    /// By shard.
    pub async fn vitals(&self) -> Vec<ShardView> {
        let deadline = Instant::now() + ROUND;
        let views = self.shards.iter().map(async |shard| {
            let answer = shard.ask(deadline, MetricsRequest::ShardMetrics).await;
            shard.is_responsive.set(answer.is_some());
            let vitals = answer.map(Rc::from).or(shard.vitals.take()).unwrap_or_default();
            shard.vitals.replace(Some(vitals.clone()));
            ShardView { core: shard.core, is_responsive: shard.is_responsive.get(), vitals }
        });
        join_all(views).await
    }

    /// By shard, each with whether it is new.
    pub async fn holdings(&self) -> Vec<(bool, Rc<ReplicaMetrics>)> {
        let deadline = Instant::now() + ROUND;
        let all = self.shards.iter().map(async |shard| {
            let answer = if shard.is_responsive.get() {
                shard.ask(deadline, MetricsRequest::ReplicaMetrics).await
            } else {
                None
            };
            let is_new = answer.map(|holdings| shard.holdings.replace(holdings.into())).is_some();
            (is_new, shard.holdings.borrow().clone())
        });
        join_all(all).await
    }

    /// A broker of another node is reached through one of this node's, and always through the same while
    /// that responds.
    pub async fn send<C: Call<Request = ShardRequest>>(
        &self,
        deadline: Instant,
        broker: BrokerId,
        request: C,
    ) -> Option<C::Reply> {
        let (node, shard) = broker.split()?;
        let choices = if node == self.config.node_id { 1 } else { self.shards.len() };
        let mut shards = self.shards.iter().cycle().skip(shard.0.into()).take(choices);
        let shard = shards.find(|shard| shard.is_responsive.get()).filter(|_| Instant::now() < deadline)?;
        let forward = |reply_to| MetricsRequest::Forward { broker, request: request.into(), reply_to };
        shard.ask(deadline, forward).await.map(Into::into)
    }
}
