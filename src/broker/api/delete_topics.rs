//! DeleteTopics deletes topics by name or by id. The request is forwarded to the controller, and is answered once every
//! shard of this node has applied the change.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{DeleteTopicsRequest, DeleteTopicsResponse, DeletedTopic, TopicToDelete};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    mut request: DeleteTopicsRequest,
    _context: &RequestContext<'_, E>,
) -> Result<DeleteTopicsResponse, CloseReason> {
    request.merge_topic_names();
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
    /// Moves the entries of `topic_names`, which older versions use, into `topics`, so that later code reads only one
    /// list.
    pub(super) fn merge_topic_names(&mut self) {
        self.topics
            .extend(self.topic_names.drain(..).map(|name| TopicToDelete {
                name: Some(name),
                ..Default::default()
            }));
    }
}
