//! IncrementalAlterConfigs: the controller decides, and the reply waits until every shard has applied that.

use super::{Call, Close};
use crate::env::Env;
use crate::shard::Shard;
use crate::wire::{AlterConfigsResponse, IncrementalAlterConfigsRequest};

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: IncrementalAlterConfigsRequest,
    _call: &Call<'_, E>,
) -> Result<AlterConfigsResponse, Close> {
    shard.control(request).await.ok_or(Close::Stopping)
}
