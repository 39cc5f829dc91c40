//! DeleteTopics: the controller decides, and the reply waits until every shard has applied that.

use super::Close;
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::wire::{DeleteTopicsRequest, DeleteTopicsResponse, DeletedTopic, TopicToDelete};
use crate::runtime::env::Env;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    mut request: DeleteTopicsRequest,
    _call: &Call<'_, E>,
) -> Result<DeleteTopicsResponse, Close> {
    request.name_topics_in_one_way();
    Ok(shard.controller.call(&request).await.unwrap_or_else(|error| {
        let error_code = error.code;
        let error_message = Some(error.reason);
        let refuse = |TopicToDelete { name, topic_id }| DeletedTopic {
            name,
            topic_id,
            error_code,
            error_message: error_message.clone(),
        };
        DeleteTopicsResponse {
            throttle_time_ms: 0,
            responses: request.topics.into_iter().map(refuse).collect(),
        }
    }))
}

impl DeleteTopicsRequest {
    /// Moves the names of the older versions to where the newest has them.
    pub(super) fn name_topics_in_one_way(&mut self) {
        self.topics.extend(
            self.topic_names.drain(..).map(|name| TopicToDelete { name: Some(name), ..Default::default() }),
        );
    }
}
