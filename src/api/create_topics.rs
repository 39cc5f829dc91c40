//! CreateTopics: the controller decides, and the reply waits until every shard has applied that.

use super::{Call, Close};
use crate::env::Env;
use crate::shard::Shard;
use crate::wire::{CreateTopicsRequest, CreateTopicsResponse, CreatedTopic};

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: CreateTopicsRequest,
    _call: &Call<'_, E>,
) -> Result<CreateTopicsResponse, Close> {
    Ok(shard.control(&request).await.unwrap_or_else(|error| {
        let (error_code, error_message) = (error.code, Some(error.reason));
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
