//! CreateTopics: the controller decides, and the reply waits until every shard has applied that.

use super::Close;
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::wire::{CreateTopicsRequest, CreateTopicsResponse, CreatedTopic};
use crate::runtime::env::Env;

/// The reply lists the settings of each topic that was created, and a request creates no more than this.
const MAX_CREATED: usize = 10_000;
const CREATED_TOPIC_BYTES: usize = 6 << 10;

pub fn reply_bytes(topics: usize) -> usize {
    topics.min(MAX_CREATED) * CREATED_TOPIC_BYTES
}

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: CreateTopicsRequest,
    call: &Call<'_, E>,
) -> Result<CreateTopicsResponse, Close> {
    call.make_room(reply_bytes(request.topics.len())).await?;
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
            topics: request.topics.into_iter().map(|topic| refuse(topic.name)).collect(),
        }
    }))
}
