//! CreateTopics creates topics. The request is forwarded to the controller, and is answered once every shard of this
//! node has applied the change.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{CreateTopicsRequest, CreateTopicsResponse, CreatedTopic};
use crate::runtime::env::Env;

/// The most topics that one request can create, because the controller lets a request add only this many partitions
/// (`MAX_PARTITIONS_PER_REQUEST`).
const MAX_CREATED: usize = 10_000;
/// The memory charge for a created topic, whose entry in the response lists all its settings.
const CREATED_TOPIC_BYTES: usize = 6 << 10;

/// Returns the memory to charge for the response to a request that creates this many topics.
pub(super) fn response_bytes(topics: usize) -> usize {
    topics.min(MAX_CREATED) * CREATED_TOPIC_BYTES
}

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: CreateTopicsRequest,
    context: &RequestContext<'_, E>,
) -> Result<CreateTopicsResponse, CloseReason> {
    context
        .charge_memory(response_bytes(request.topics.len()))
        .await?;
    Ok(shard.controller.call(&request).await.unwrap_or_else(|error| {
        let error_code = error.code;
        let error_message = Some(error.reason);
        let refuse = |name| CreatedTopic {
            name,
            error_code,
            error_message: error_message.clone(),
            ..Default::default()
        };
        CreateTopicsResponse {
            throttle_time_ms: 0,
            topics: request
                .topics
                .into_iter()
                .map(|topic| refuse(topic.name))
                .collect(),
        }
    }))
}
