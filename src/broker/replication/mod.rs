//! Copies partitions from their leaders' shards to their followers' shards.
//!
//! Each pair of shards has one connection. A follower *asks* for a partition by saying where its log
//! ends, which also acknowledges all before that. The leader answers that partition once, when it has
//! something. An ask that it cannot place yet waits for its metadata to catch up. So an idle partition
//! costs nothing, and what arrives during a round trip travels together.

mod departure;
mod fetcher;
mod follower_session;
pub(crate) mod messages;
mod repair;
mod reports;
mod sources;
mod throttle;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

pub use departure::Departure;
use futures_util::future::{join, join3};

use crate::broker::replicas::{Agenda, PartitionKey, ReplicaManager};
use crate::broker::state::{
    ControllerClient, Counters, Lifecycle, Meters, Phase, Shard, ShardDialer, SocketBuffers,
};
use crate::config::NodeConfig;
use crate::metadata::Image;
use crate::net::internode::{Link, PeerError};
use crate::runtime::env::{Env, Signal, race};
use crate::storage::log::Storage;
use throttle::Throttle;

/// Each side of a connection sends something this often, and gives up after this much silence.
const KEEPALIVE: Duration = Duration::from_secs(1);
const SILENCE: Duration = Duration::from_secs(5);
/// How long a partition waits that is throttled, or has nothing but a new high watermark to tell.
const DEFERRAL: Duration = Duration::from_millis(25);
const MAX_PARTITIONS_PER_FRAME: usize = 4096;

/// The state that the replication tasks of one shard share.
pub struct Replication<E: Env> {
    config: Arc<NodeConfig>,
    lifecycle: Rc<Lifecycle>,
    replicas: Rc<ReplicaManager<E>>,
    storage: Rc<Storage<E>>,
    buffers: SocketBuffers<E>,
    controller: Rc<ControllerClient<E>>,
    dialer: Rc<ShardDialer<E>>,
    counters: Rc<Counters>,
    meters: Rc<Meters>,
    sending: Throttle,
    receiving: Throttle,
    has_proposals: Cell<bool>,
    proposed: Signal,
    /// The partitions that the shard led when its node began to stop, and has yet to hand over.
    departing: RefCell<BTreeSet<PartitionKey>>,
}

impl<E: Env> Replication<E> {
    /// Takes from `shard` the parts that replication needs.
    pub fn new(shard: &Shard<E>) -> Rc<Self> {
        Rc::new(Self {
            config: shard.config.clone(),
            lifecycle: shard.lifecycle.clone(),
            replicas: shard.replicas.clone(),
            storage: shard.storage.clone(),
            buffers: shard.buffers.clone(),
            controller: shard.controller.clone(),
            dialer: shard.dialer.clone(),
            counters: shard.counters.clone(),
            meters: shard.meters.clone(),
            sending: Throttle::default(),
            receiving: Throttle::default(),
            has_proposals: Cell::new(false),
            proposed: Signal::default(),
            departing: RefCell::default(),
        })
    }

    /// Runs until the shard stops. A standalone node copies nothing, and only reports damage to its logs.
    pub async fn run(self: &Rc<Self>, departure: Departure) {
        self.lifecycle.reached(Phase::Serving).await;
        if self.config.is_standalone() {
            race(self.keep_reporting(), self.lifecycle.reached(Phase::Stopping)).await;
            return;
        }
        let leading = join3(self.keep_reporting(), self.depart(departure), self.replicas.run_lease_watcher());
        join(race(leading, self.lifecycle.reached(Phase::Stopping)), self.keep_fetching()).await;
    }

    /// The image that the shard's replicas follow.
    fn image(&self) -> Arc<Image> {
        self.replicas.applied_image()
    }

    fn has_other_image(&self, seen: &Arc<Image>) -> bool {
        !Arc::ptr_eq(&self.replicas.topics().applied_image, seen)
    }

    /// Waits for input, for work on the agenda, or until `deadline`, and says whether there was input.
    async fn wait(
        link: &mut Link<'_, E>,
        agenda: &Agenda,
        is_over: impl Fn() -> bool,
        deadline: Instant,
    ) -> Result<bool, PeerError> {
        let mut other =
            pin!(race(agenda.filled.until(|| !agenda.is_empty() || is_over()), E::sleep_until(deadline)));
        poll_fn(|cx| match link.poll_input(cx) {
            Poll::Ready(outcome) => Poll::Ready(outcome.map(|()| true)),
            Poll::Pending => other.as_mut().poll(cx).map(|_| Ok(false)),
        })
        .await
    }
}
