//! PauseCleanup pauses or resumes retention and compaction on this shard's replicas of some partitions, and describes
//! the logs of those that lead.

use std::rc::Rc;
use std::time::{Duration, Instant};

use super::{LogState, PauseCleanupRequest, PauseCleanupResponse};
use crate::broker::replicas::OnlineReplica;
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::ids::{LeaderEpoch, TopicIdPartition};
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::{Env, race};

/// The longest pause that one request can ask for, so that cleanup soon resumes after a backup has died.
const MAX_PAUSE: Duration = Duration::from_secs(300);
/// How long a request waits for running compaction passes to stop.
const MAX_WAIT: Duration = Duration::from_secs(5);

pub async fn handle<E: Env>(
    shard: &Shard<E>,
    request: PauseCleanupRequest,
    _context: &RequestContext<'_, E>,
) -> Result<PauseCleanupResponse, CloseReason> {
    let duration = MAX_PAUSE.min(Duration::from_millis(request.duration_ms.into()));
    let deadline = E::now() + MAX_WAIT;
    let mut response = PauseCleanupResponse::default();
    for partition in request.partitions {
        let state = pause(shard, partition, duration, deadline).await;
        response.logs.push(state.unwrap_or_else(|error_code| LogState {
            error_code,
            ..Default::default()
        }));
        E::yield_if_needed().await;
    }
    Ok(response)
}

async fn pause<E: Env>(
    shard: &Shard<E>,
    partition: TopicIdPartition,
    duration: Duration,
    deadline: Instant,
) -> Result<LogState, ErrorCode> {
    let local_topic = shard.replicas.topics().with_id(partition.topic_id)?;
    (local_topic.leader_or_follower_log(partition.index, LeaderEpoch::NONE)?).pause_cleanup(duration);
    let OnlineReplica { replica, log } = find_leader(shard, partition)?;
    if !duration.is_zero() {
        race(log.wait_for_cleanup(), E::sleep_until(deadline))
            .await
            .ok_or(ErrorCode::REQUEST_TIMED_OUT)?;
        if !Rc::ptr_eq(&log, &find_leader(shard, partition)?.log) {
            return Err(ErrorCode::NOT_LEADER_OR_FOLLOWER);
        }
    }
    let leader_epoch = replica.state().leader_epoch;
    Ok(LogState {
        error_code: ErrorCode::NONE,
        start: log.start_offset(),
        end: log.end_offset(),
        leader_epoch,
        last_epoch: log.last_epoch(),
        compaction_stamp: log.compaction_stamp(),
    })
}

fn find_leader<E: Env>(shard: &Shard<E>, partition: TopicIdPartition) -> Result<OnlineReplica<E>, ErrorCode> {
    let local_topic = shard.replicas.topics().with_id(partition.topic_id)?;
    (local_topic.leader(partition.index, LeaderEpoch::NONE)).map_err(|refusal| refusal.code)
}
