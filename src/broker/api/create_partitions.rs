//! CreatePartitions: the controller decides, and the reply waits until every shard has applied that.

use super::Close;
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::wire::{CreatePartitionsRequest, CreatePartitionsResponse, GrownTopic};
use crate::runtime::env::Env;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: CreatePartitionsRequest,
    _call: &Call<'_, E>,
) -> Result<CreatePartitionsResponse, Close> {
    Ok(shard.controller.call(&request).await.unwrap_or_else(|error| {
        let error_code = error.code;
        let error_message = Some(error.reason);
        let refuse = |name| GrownTopic { name, error_code, error_message: error_message.clone() };
        CreatePartitionsResponse {
            throttle_time_ms: 0,
            results: request.topics.into_iter().map(|topic| refuse(topic.name)).collect(),
        }
    }))
}
