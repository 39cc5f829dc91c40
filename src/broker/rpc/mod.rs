//! The control messages of transactions, which go from any shard to any other, on this node or another.
//!
//! A partition's leader asks a coordinator to vouch for a producer, and a coordinator has leaders write
//! markers. An errand may be lost or late, so each is safe to repeat. The surveys that consumer lag is
//! measured by travel in the same way.

mod connection;
pub(crate) mod messages;

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

pub use connection::serve_peer;
use futures_util::future::join3;
pub use messages::{Errand, GroupSurvey, LogReading, LogSurvey, Outcome, Probe};

use crate::broker::metrics::lag;
use crate::broker::state::{Phase, Shard};
use crate::broker::transactions::{hanging, markers, run_marker_sender, verification};
use crate::protocol::ids::BrokerId;
use crate::runtime::env::{Env, Signal, race};

/// How long an errand may take before it counts as lost.
pub(super) const TIMEOUT: Duration = Duration::from_secs(3);
/// How many errands from the node's other shards, and from each connection, may be in hand.
const MAX_IN_HAND: usize = 1024;
/// How many more may wait for a shard. Further senders wait for room.
pub const WAITING_ERRANDS: usize = 256;

/// An errand from another shard of the node.
pub struct Parcel(Errand, flume::Sender<Outcome>);

/// A shard's means of sending errands.
pub struct Post {
    /// By shard.
    neighbours: Vec<flume::Sender<Parcel>>,
    couriers: connection::Couriers,
}

impl Post {
    pub fn new(neighbours: Vec<flume::Sender<Parcel>>) -> Self {
        Self { neighbours, couriers: connection::Couriers::default() }
    }
}

/// Runs the errands of the node's other shards and looks for orphans, until the shard stops.
pub async fn run<E: Env>(shard: &Rc<Shard<E>>, parcels: flume::Receiver<Parcel>) {
    let in_hand = Rc::new((Cell::new(0), Signal::default()));
    let taking = async {
        while let Ok(Parcel(errand, reply_to)) = E::across_shards(parcels.recv_async()).await {
            shard.counters.cross_shard_messages.add(1);
            in_hand.0.update(|count| count + 1);
            let shard = shard.clone();
            let counted = in_hand.clone();
            E::spawn(async move {
                let _ = reply_to.try_send(carry_out(&shard, errand).await);
                counted.0.update(|count| count - 1);
                counted.1.notify();
            });
            in_hand.1.until(|| in_hand.0.get() < MAX_IN_HAND).await;
        }
    };
    race(
        join3(taking, hanging::keep_looking(shard), run_marker_sender(shard)),
        shard.lifecycle.reached(Phase::Stopping),
    )
    .await;
}

async fn carry_out<E: Env>(shard: &Shard<E>, errand: Errand) -> Outcome {
    let outcome = match errand {
        Errand::Enlistment(enlistment) => verification::answer(shard, enlistment).await,
        Errand::Markers(markers) => Ok(markers::write_all(shard, markers).await),
        Errand::Inquiry(inquiry) => hanging::answer(shard, inquiry).await,
        Errand::GroupSurvey(survey) => Ok(lag::of_groups(shard, survey).await),
        Errand::LogSurvey(survey) => Ok(lag::of_logs(shard, survey).await),
    };
    outcome.unwrap_or_else(|error_code| Outcome { error_code, ..Outcome::default() })
}

/// Has `broker` carry out an errand. After `None`, it may or may not have.
pub async fn send<E: Env>(shard: &Shard<E>, broker: BrokerId, errand: impl Into<Errand>) -> Option<Outcome> {
    let (node, neighbour) = broker.split()?;
    let errand = errand.into();
    if broker == shard.broker_id {
        return Some(carry_out(shard, errand).await);
    } else if node != shard.config.node_id {
        return connection::send(shard, broker, errand).await;
    }
    let neighbour = shard.post.neighbours.get(usize::from(neighbour.0))?;
    let (reply_to, replies) = flume::bounded(1);
    let sent = E::across_shards(async {
        neighbour.send_async(Parcel(errand, reply_to)).await.ok()?;
        replies.recv_async().await.ok()
    });
    race(sent, E::sleep(TIMEOUT)).await?
}
