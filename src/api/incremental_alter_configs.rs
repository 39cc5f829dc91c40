//! IncrementalAlterConfigs: the controller decides, and the reply waits until every shard has applied that.

use super::alter_configs::refuse_all;
use super::{Call, Close};
use crate::env::Env;
use crate::shard::Shard;
use crate::wire::{AlterConfigsResponse, IncrementalAlterConfigsRequest};

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: IncrementalAlterConfigsRequest,
    _call: &Call<'_, E>,
) -> Result<AlterConfigsResponse, Close> {
    Ok(shard.control(&request).await.unwrap_or_else(|error| {
        refuse_all(request.resources.into_iter().map(|it| (it.resource_type, it.resource_name)), &error)
    }))
}
