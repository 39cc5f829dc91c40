//! Sends queries about a share group's state to the partitions' leaders, and answers them there.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;

use super::messages::{
    DeleteState, InitializeState, ShareState, ShareStateAction, ShareStateQuery, ShareStateRequest,
};
use crate::broker::rpc::ShareStateReply;
use crate::broker::share::SharePartitions;
use crate::broker::state::Shard;
use crate::protocol::ids::{BrokerId, Offset, TopicIdPartition};
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::{Env, race};

/// The most queries in one request, which keeps the leader's work for it short.
const MAX_QUERIES: usize = 500;
/// How long a leader works on a query. This is less than the timeout of the request, so that one partition whose
/// followers are slow does not cost the others their answers.
const QUERY_TIMEOUT: Duration = Duration::from_secs(2);

/// Returns the answer to each query, in order.
pub async fn ask_leaders<E: Env>(
    shard: &Shard<E>,
    group_id: &str,
    queries: &[ShareStateQuery],
) -> Vec<ShareState> {
    let image = shard.replicas.applied_image();
    let mut positions_by_leader = BTreeMap::<BrokerId, Vec<usize>>::new();
    for (position, query) in queries.iter().enumerate() {
        if let Some(partition) = image.partition(query.partition).filter(|it| it.has_leader()) {
            positions_by_leader
                .entry(partition.leader_broker())
                .or_default()
                .push(position);
        }
    }
    let ask_one = async |(&leader, positions): (&BrokerId, &Vec<usize>)| {
        let mut answers = Vec::new();
        for positions in positions.chunks(MAX_QUERIES) {
            let request = ShareStateRequest {
                group_id: group_id.to_owned(),
                queries: positions
                    .iter()
                    .map(|&position| queries[position].clone())
                    .collect(),
            };
            let Some(reply) = shard.rpc.call(leader, request).await else {
                break;
            };
            answers.extend(positions.iter().copied().zip(reply.share_states));
            E::yield_if_needed().await;
        }
        answers
    };
    let mut states = vec![ShareState::with_code(ErrorCode::LEADER_NOT_AVAILABLE); queries.len()];
    let answers = join_all(positions_by_leader.iter().map(ask_one)).await;
    for (position, state) in answers.into_iter().flatten() {
        states[position] = state;
    }
    states
}

/// Answers a request on a leader. The queries run concurrently, so that their changes are committed together.
pub async fn handle_share_state<E: Env>(
    shares: &SharePartitions<E>,
    request: ShareStateRequest,
) -> ShareStateReply {
    let group_id = &request.group_id;
    let answers = request.queries.iter().take(MAX_QUERIES).map(|query| async move {
        let answer = race(answer(shares, group_id, query), E::sleep(QUERY_TIMEOUT)).await;
        answer
            .unwrap_or(Err(ErrorCode::REQUEST_TIMED_OUT))
            .unwrap_or_else(ShareState::with_code)
    });
    ShareStateReply {
        share_states: join_all(answers).await,
    }
}

async fn answer<E: Env>(
    shares: &SharePartitions<E>,
    group_id: &str,
    &ShareStateQuery {
        partition,
        ref action,
    }: &ShareStateQuery,
) -> Result<ShareState, ErrorCode> {
    let changed = match *action {
        ShareStateAction::DescribeState(_) => return describe(shares, group_id, partition).await,
        ShareStateAction::InitializeState(InitializeState {
            state_epoch,
            start_offset,
        }) => {
            let start = Some(start_offset).filter(|&start| start != Offset::NONE);
            shares.initialize(group_id, partition, state_epoch, start).await
        }
        ShareStateAction::DeleteState(DeleteState { state_epoch }) => {
            shares.delete(group_id, partition, state_epoch).await
        }
    };
    match changed {
        Err(error_code @ ErrorCode::FENCED_STATE_EPOCH) => Ok(ShareState {
            error_code,
            ..describe(shares, group_id, partition).await?
        }),
        changed => changed.map(|()| ShareState::default()),
    }
}

async fn describe<E: Env>(
    shares: &SharePartitions<E>,
    group_id: &str,
    partition: TopicIdPartition,
) -> Result<ShareState, ErrorCode> {
    let offsets = shares.describe(group_id, partition).await?;
    Ok(ShareState {
        error_code: ErrorCode::NONE,
        state_epoch: offsets.state_epoch,
        start_offset: offsets.start_offset,
        leader_epoch: offsets.leader_epoch,
        lag: offsets.lag,
        in_flight: offsets.in_flight as i64,
        waiting_dead_letters: offsets.awaiting_dead_letter as i64,
        redeliveries: offsets.counts.redelivered as i64,
        dead_letters: offsets.counts.dead_lettered as i64,
    })
}
