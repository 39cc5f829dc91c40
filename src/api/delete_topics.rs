//! DeleteTopics: the controller decides, and the reply waits until every shard has applied that.

use super::Close;
use crate::env::Env;
use crate::shard::Shard;
use crate::wire::{DeleteTopicsRequest, DeleteTopicsResponse};

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: DeleteTopicsRequest,
    _version: i16,
) -> Result<DeleteTopicsResponse, Close> {
    shard.control(request).await.ok_or(Close::Stopping)
}
