//! CreatePartitions adds partitions to topics. The request is forwarded to the controller, and is answered once every
//! shard of this node has applied the change.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{CreatePartitionsRequest, CreatePartitionsResponse, GrownTopic};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: CreatePartitionsRequest,
    _context: &RequestContext<'_, E>,
) -> Result<CreatePartitionsResponse, CloseReason> {
    Ok(shard.controller.call(&request).await.unwrap_or_else(|error| {
        let error_code = error.code;
        let error_message = Some(error.reason);
        let refuse = |name| GrownTopic {
            name,
            error_code,
            error_message: error_message.clone(),
        };
        CreatePartitionsResponse {
            throttle_time_ms: 0,
            results: request
                .topics
                .into_iter()
                .map(|topic| refuse(topic.name))
                .collect(),
        }
    }))
}
