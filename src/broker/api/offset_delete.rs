//! OffsetDelete: forgets a group's offsets in topics that it no longer reads.

use super::{Close, named_group};
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::wire::{OffsetDeleteRequest, OffsetDeleteResponse};
use crate::runtime::env::Env;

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
