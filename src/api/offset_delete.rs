//! OffsetDelete: forgets a group's offsets in topics that it no longer reads.

use super::{Call, Close, named_group};
use crate::env::Env;
use crate::shard::Shard;
use crate::wire::{OffsetDeleteRequest, OffsetDeleteResponse};

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: OffsetDeleteRequest,
    _call: &Call<'_, E>,
) -> Result<OffsetDeleteResponse, Close> {
    let deleted = async {
        named_group(shard, &request.group_id)?
            .run(|groups, turn| groups.delete_offsets(&request, turn))
            .await?
    };
    Ok(match deleted.await {
        Ok(topics) => OffsetDeleteResponse { topics, ..Default::default() },
        Err(error_code) => OffsetDeleteResponse { error_code, ..Default::default() },
    })
}
