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
use futures_util::future::{join, join4};

use crate::broker::replicas::{Agenda, PartitionKey};
use crate::broker::state::{Phase, Shard};
use crate::metadata::Image;
use crate::net::channel::Detached;
use crate::net::internode::{Hello, Link, PeerError};
use crate::runtime::env::{Env, Signal, race};
use crate::security::nodes::Proof;
use throttle::Throttle;

/// Each side of a connection sends something this often, and gives up after this much silence.
const KEEPALIVE: Duration = Duration::from_secs(1);
const SILENCE: Duration = Duration::from_secs(5);
/// How long a partition waits that is throttled, or has nothing but a new high watermark to tell.
const DEFERRAL: Duration = Duration::from_millis(25);
const MAX_PARTITIONS_PER_FRAME: usize = 4096;

/// A follower's connection, on its way from the cluster port to the shard that it asked for.
pub type Arrival<E> = (Hello, Proof, Detached<E>);

/// What the replication tasks of one shard share.
struct Replication<E: Env> {
    shard: Rc<Shard<E>>,
    sending: Throttle,
    receiving: Throttle,
    has_proposals: Cell<bool>,
    proposed: Signal,
    /// The partitions that the shard led when its node began to stop, and has yet to hand over.
    departing: RefCell<BTreeSet<PartitionKey>>,
}

/// Runs until the shard stops. A standalone node copies nothing, and only reports harm to its logs.
pub async fn run<E: Env>(shard: Rc<Shard<E>>, arrivals: flume::Receiver<Arrival<E>>, departure: Departure) {
    let (sending, receiving, has_proposals, proposed, departing) = Default::default();
    let replication = Rc::new(Replication { shard, sending, receiving, has_proposals, proposed, departing });
    replication.shard.lifecycle.reached(Phase::Serving).await;
    if replication.shard.config.is_standalone() {
        race(replication.keep_reporting(), replication.shard.lifecycle.reached(Phase::Stopping)).await;
        return;
    }
    let leading = join4(
        replication.keep_feeding(arrivals),
        replication.keep_reporting(),
        replication.depart(departure),
        replication.shard.replicas.run_lease_watcher(),
    );
    join(race(leading, replication.shard.lifecycle.reached(Phase::Stopping)), replication.keep_fetching())
        .await;
}

impl<E: Env> Replication<E> {
    /// The image that the shard's replicas follow.
    fn image(&self) -> Arc<Image> {
        self.shard.replicas.applied_image()
    }

    fn has_other_image(&self, seen: &Arc<Image>) -> bool {
        !Arc::ptr_eq(&self.shard.replicas.topics().applied_image, seen)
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
