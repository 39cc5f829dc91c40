//! ExportShareState returns what some partitions' leaders have stored of some share groups.

use super::{ExportShareStateRequest, ExportShareStateResponse};
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::ids::LeaderEpoch;
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::Env;

pub async fn handle<E: Env>(
    shard: &Shard<E>,
    request: ExportShareStateRequest,
    context: &RequestContext<'_, E>,
) -> Result<ExportShareStateResponse, CloseReason> {
    let states = request.queries.iter().map(|query| {
        let local_topic = shard.replicas.topics().with_id(query.partition.topic_id)?;
        let leader = local_topic.leader(query.partition.index, LeaderEpoch::NONE);
        Ok((leader.map_err(|refusal| refusal.code)?.log).share_state(&query.group_id))
    });
    let mut response = ExportShareStateResponse::default();
    match states.collect::<Result<Vec<_>, ErrorCode>>() {
        Ok(states) => response.states = states,
        Err(code) => response.error_code = code,
    }
    let states = response.states.iter().flatten();
    let bytes = states.map(|state| state.group_id.len() + state.value.len());
    context.charge_memory(bytes.sum()).await?;
    Ok(response)
}
