//! Copies partitions from their leaders' shards to their followers' shards.
//!
//! A follower's shard has one connection to each leader's shard. For each partition it sends a *replica fetch*, which
//! says where its log ends and so acknowledges everything before that offset. The leader keeps the fetch pending until
//! it has batches, a change of the share state or a truncation for the follower. If the leader's metadata does not
//! match the fetch yet, the fetch waits for newer metadata. So an idle partition needs no message, and the batches that
//! arrive during a round trip travel together.
//!
//! `fetcher.rs` is the follower's side of a connection, and `follower_session.rs` is the leader's.

mod fetcher;
mod fetcher_manager;
mod follower_session;
pub(crate) mod messages;
mod repair;
mod reports;
mod share_state_copy;
mod shutdown_handover;
mod throttle;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_util::future::{join, join4};
pub use share_state_copy::handle_share_change;
pub use shutdown_handover::HandoverChannels;
pub use throttle::Throttle;

use crate::broker::node::ShardClient;
use crate::broker::replicas::{DirtyPartitions, ReplicaManager};
use crate::broker::state::{ControllerClient, Counters, Lifecycle, Meters, Phase, Shard, ShardDialer};
use crate::config::NodeConfig;
use crate::metadata::Image;
use crate::net::internode::{Link, PeerError};
use crate::protocol::ids::TopicIdPartition;
use crate::runtime::env::{BufferPool, Env, race};
use crate::storage::log::Storage;

/// Each side of a connection sends a frame at least this often.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);
/// Each side closes the connection after receiving nothing for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a partition is put off if it is throttled, lacks disk space, or has new leader offsets but no batches.
const DEFERRAL: Duration = Duration::from_millis(25);
const MAX_PARTITIONS_PER_FRAME: usize = 4096;

/// The state that the replication tasks of one shard share.
pub struct Replication<E: Env> {
    config: Arc<NodeConfig>,
    lifecycle: Rc<Lifecycle>,
    replicas: Rc<ReplicaManager<E>>,
    storage: Rc<Storage<E>>,
    buffers: Rc<BufferPool>,
    controller: Rc<ControllerClient<E>>,
    dialer: Rc<ShardDialer<E>>,
    rpc: Rc<ShardClient<E>>,
    counters: Rc<Counters>,
    meters: Rc<Meters>,
    /// Enforces `leader.replication.throttled.rate`.
    leader_throttle: Throttle,
    /// Enforces `follower.replication.throttled.rate`.
    follower_throttle: Throttle,
    /// The partitions whose replicas should be checked for reports to the controller without the usual wait.
    reports_due: DirtyPartitions,
    /// The partitions without a leader in which another replica has a newer share state.
    share_state_copies_due: DirtyPartitions,
    /// The partitions that the shard led when its node began to stop, and has yet to hand over.
    handing_over: RefCell<BTreeSet<TopicIdPartition>>,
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
            rpc: shard.rpc.clone(),
            counters: shard.counters.clone(),
            meters: shard.meters.clone(),
            leader_throttle: Throttle::default(),
            follower_throttle: Throttle::default(),
            reports_due: DirtyPartitions::default(),
            share_state_copies_due: DirtyPartitions::default(),
            handing_over: RefCell::default(),
        })
    }

    /// Runs replication until the shard stops. A standalone node copies nothing, and only tells the controller about
    /// its damaged or lost logs.
    pub async fn run(self: &Rc<Self>, handover: HandoverChannels) {
        self.lifecycle.reached(Phase::Serving).await;
        if self.config.is_standalone() {
            race(self.run_reports(), self.lifecycle.reached(Phase::Stopping)).await;
            return;
        }
        let other_tasks = join4(
            self.run_reports(),
            self.run_share_state_copies(),
            self.hand_over_at_shutdown(handover),
            self.replicas.run_lease_watcher(),
        );
        // The fetchers are not cancelled but end by themselves, since one may be in the middle of changing a log.
        join(
            race(other_tasks, self.lifecycle.reached(Phase::Stopping)),
            self.run_fetchers(),
        )
        .await;
    }

    /// Returns the image from which the shard's replicas have taken their roles.
    fn image(&self) -> Arc<Image> {
        self.replicas.applied_image()
    }

    /// Returns whether the replicas have applied another image since `seen`.
    fn has_image_changed(&self, seen: &Arc<Image>) -> bool {
        !Arc::ptr_eq(&self.replicas.topics().applied_image, seen)
    }
}

/// Waits until `link` has input, a partition is dirty, `should_wake` holds, or `deadline` passes. Returns whether there
/// is input.
async fn wait_for_work<E: Env>(
    link: &mut Link<'_, E>,
    dirty: &DirtyPartitions,
    should_wake: impl Fn() -> bool,
    deadline: Instant,
) -> Result<bool, PeerError> {
    let mut other_work = pin!(race(
        dirty.added.until(|| !dirty.is_empty() || should_wake()),
        E::sleep_until(deadline)
    ));
    poll_fn(|cx| match link.poll_input(cx) {
        Poll::Ready(outcome) => Poll::Ready(outcome.map(|()| true)),
        Poll::Pending => other_work.as_mut().poll(cx).map(|_| Ok(false)),
    })
    .await
}
