//! Starts a run again if one of its partitions changes its leader.
//!
//! A run's connections are tied to the leaders that it began with. Raudal moves partitions when a run loads its shards
//! unevenly, so the next attempt also measures the layout that a lasting load would have.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use super::{BenchError, Report, Result};
use crate::client::{Cluster, Topic};
use crate::protocol::wire::ErrorCode;
use crate::protocol::wire::special_timestamp::LATEST;

const MAX_ATTEMPTS: u32 = 4;
/// A topic has settled once its leaders and end offsets have stayed the same for this long.
const QUIET_PERIOD: Duration = Duration::from_secs(1);
const MAX_QUIET_PERIODS: u32 = 30;

/// Calls `attempt` with the topic's current leaders, until it ends for another reason than a change of leader.
pub(super) fn with_stable_leaders(
    cluster: &mut Cluster,
    name: &str,
    interrupted: &AtomicBool,
    mut attempt: impl FnMut(&mut Cluster, &Topic) -> Result<Report>,
) -> Result<Report> {
    let mut topic = cluster.wait_for_leaders(name)?;
    for _ in 1..MAX_ATTEMPTS {
        match attempt(cluster, &topic) {
            Err(BenchError::Client(error)) if error.code() == Some(ErrorCode::NOT_LEADER_OR_FOLLOWER) => {
                eprintln!("warning: a leader has changed, so the run starts again ({error})");
                topic = wait_until_settled(cluster, name, interrupted)?;
            }
            result => return result,
        }
    }
    attempt(cluster, &topic)
}

/// Waits for the end of the leader changes, and for the abandoned attempt's last requests. Those would otherwise count
/// as records that the next attempt did not send.
fn wait_until_settled(cluster: &mut Cluster, name: &str, interrupted: &AtomicBool) -> Result<Topic> {
    let mut previous = None;
    for _ in 0..MAX_QUIET_PERIODS {
        let topic = cluster.wait_for_leaders(name)?;
        let ends = cluster.list_offsets(&topic, LATEST).ok();
        if ends.is_some() && previous == Some((topic.clone(), ends.clone())) {
            return Ok(topic);
        }
        previous = Some((topic, ends));
        thread::sleep(QUIET_PERIOD);
        if interrupted.load(Ordering::Relaxed) {
            return Err(BenchError::Interrupted);
        }
    }
    Err(BenchError::Stalled(format!(
        "the leaders or the end offsets of topic {name} keep changing"
    )))
}
