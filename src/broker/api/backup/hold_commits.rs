//! HoldCommits makes transaction coordinators delay their decisions to commit, or ends that delay.
//!
//! If a coordinator reports the same stamp at both ends of a hold, no transaction of its own committed in between, and
//! all of its earlier commits had their markers before the first response.

use std::time::Duration;

use futures_util::future::try_join_all;

use super::{HoldCommitsRequest, HoldCommitsResponse};
use crate::broker::coordinators::TransactionRuntime;
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::{Env, race};
use crate::util::lists::repeated;

/// The longest that one request can delay commits. It is far below the request timeouts of producers.
const MAX_HOLD: Duration = Duration::from_secs(10);

pub async fn handle<E: Env>(
    shard: &Shard<E>,
    request: HoldCommitsRequest,
    _context: &RequestContext<'_, E>,
) -> Result<HoldCommitsResponse, CloseReason> {
    let stamps = change_holds(shard, request).await;
    Ok(HoldCommitsResponse {
        error_code: stamps.as_ref().err().copied().unwrap_or_default(),
        stamps: stamps.unwrap_or_default(),
    })
}

async fn change_holds<E: Env>(shard: &Shard<E>, request: HoldCommitsRequest) -> Result<Vec<u64>, ErrorCode> {
    if !repeated(request.partitions.iter()).is_empty() {
        return Err(ErrorCode::INVALID_REQUEST);
    }
    let runtimes = (request.partitions.iter())
        .map(|&partition| shard.coordinators.transactions.runtime_at(partition))
        .collect::<Result<Vec<_>, _>>()?;
    let duration = MAX_HOLD.min(Duration::from_millis(request.duration_ms.into()));
    if duration.is_zero() {
        try_join_all(runtimes.iter().map(|runtime| release(runtime))).await
    } else {
        try_join_all(runtimes.iter().map(|runtime| hold(runtime, duration))).await
    }
}

/// Begins a hold, and returns the stamp once the commits that were decided earlier have all of their markers.
async fn hold<E: Env>(runtime: &TransactionRuntime<E>, duration: Duration) -> Result<u64, ErrorCode> {
    runtime.loaded().await?;
    let until = E::now() + duration;
    let (stamp, unfinished) = runtime.apply(None, |coordinator, _| {
        coordinator.hold_commits(Some(until));
        let stamp = coordinator.commit_stamp(E::random());
        (stamp, coordinator.unfinished_commits())
    })?;
    for id in unfinished {
        let finished = runtime.wait_while(|coordinator| coordinator.is_ending(&id));
        race(finished, E::sleep_until(until))
            .await
            .ok_or(ErrorCode::REQUEST_TIMED_OUT)?;
    }
    Ok(stamp)
}

/// Ends a hold, and returns the stamp.
async fn release<E: Env>(runtime: &TransactionRuntime<E>) -> Result<u64, ErrorCode> {
    let released = runtime.run(|coordinator, context| {
        coordinator.hold_commits(None);
        // A coordinator that has been replaced does not know of its successor's commits, so it must not answer. This
        // record also wakes the requests that wait for the hold to end.
        coordinator.prove_leadership(context);
        coordinator.commit_stamp(E::random())
    });
    released.await
}
