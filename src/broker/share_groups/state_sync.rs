//! Has the leaders make the changes to a share group's state that its coordinator has stored, however long that takes.

use std::rc::Rc;
use std::time::Duration;

use super::leader_requests::ask_leaders;
use super::messages::{DeleteState, InitializeState, ShareStateQuery};
use crate::broker::coordinators::GroupRuntime;
use crate::broker::state::Shard;
use crate::coordinator::group::{PartitionStatus, StateChange, StateChangeOutcome};
use crate::protocol::ids::Offset;
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::{Env, race};

/// The pause after a round in which a change has failed doubles from the first of these to the second.
const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(1);
/// The number of failed rounds in a row after which the failure is logged. A change of leader takes fewer.
const ROUNDS_BEFORE_WARNING: u32 = 15;

/// Starts a task for each group whose coordinator asks for one. A task ends early if its coordinator resigns, and the
/// next coordinator then starts over.
pub async fn run_state_sync<E: Env>(shard: &Rc<Shard<E>>) {
    loop {
        let (group_id, runtime) = shard.coordinators.groups.next_group_to_sync().await;
        let shard = shard.clone();
        E::spawn(async move { _ = race(sync_group(&shard, &runtime, &group_id), runtime.resigned()).await });
    }
}

/// Sends a group's changes in rounds, until none is left.
async fn sync_group<E: Env>(shard: &Shard<E>, runtime: &GroupRuntime<E>, group_id: &str) {
    let mut answers = Vec::new();
    let mut failed_rounds = 0;
    loop {
        let next = runtime.apply(None, |groups, context| {
            groups.next_share_changes(group_id, std::mem::take(&mut answers), context)
        });
        let Some(changes) = next.ok().filter(|changes| !changes.is_empty()) else {
            return;
        };
        // A leader must not act on a change that the next coordinator might not know of.
        while runtime.committed().await.is_err() {
            E::sleep(LONGEST_RETRY_PAUSE).await;
        }
        let queries: Vec<_> = changes.iter().map(query_for).collect();
        let mut failure = None;
        for (change, state) in changes
            .into_iter()
            .zip(ask_leaders(shard, group_id, &queries).await)
        {
            let state_epoch = state.state_epoch;
            match state.error_code {
                ErrorCode::NONE => answers.push((change, StateChangeOutcome::Committed)),
                ErrorCode::FENCED_STATE_EPOCH => {
                    answers.push((change, StateChangeOutcome::Fenced { state_epoch }))
                }
                code @ ErrorCode::POLICY_VIOLATION => {
                    answers.push((change, StateChangeOutcome::Full));
                    failure = Some((change.partition, code));
                }
                code => failure = Some((change.partition, code)),
            }
        }
        let Some((partition, code)) = failure else {
            failed_rounds = 0;
            continue;
        };
        failed_rounds += 1;
        if failed_rounds == ROUNDS_BEFORE_WARNING
            && let Some(topic) = shard.replicas.applied_image().topic_by_id(partition.topic_id)
        {
            tracing::warn!(
                group = ?group_id,
                "the share group waits for the leader of {}-{} to store its state: {code}",
                topic.name,
                partition.index
            );
        }
        // The changes that have succeeded must not wait for the pause.
        if answers
            .iter()
            .all(|(_, outcome)| *outcome == StateChangeOutcome::Full)
        {
            E::sleep(LONGEST_RETRY_PAUSE.min(FIRST_RETRY_PAUSE * (1 << failed_rounds.min(10)))).await;
        }
    }
}

fn query_for(
    &StateChange {
        partition,
        status,
        state_epoch,
        ..
    }: &StateChange,
) -> ShareStateQuery {
    let action = match status {
        PartitionStatus::Initializing(start_offset) => InitializeState {
            state_epoch,
            start_offset,
        }
        .into(),
        // No state has an epoch below 0, so this only replaces a state that was lost. The group then gets the whole log
        // again, because any later start might skip records that it has not processed.
        PartitionStatus::Initialized => InitializeState {
            state_epoch: 0,
            start_offset: Offset(0),
        }
        .into(),
        PartitionStatus::Deleting => DeleteState { state_epoch }.into(),
    };
    ShareStateQuery { partition, action }
}
