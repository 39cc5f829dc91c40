//! DeleteShareGroupOffsets removes the state of a share group that has no members from some of its topics.

use std::collections::BTreeSet;

use super::share_offset_change::change_offsets;
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{DeleteShareGroupOffsetsRequest, DeleteShareGroupOffsetsResponse};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    _: &Shard<E>,
    request: DeleteShareGroupOffsetsRequest,
    context: &RequestContext<'_, E>,
) -> Result<DeleteShareGroupOffsetsResponse, CloseReason> {
    let named = BTreeSet::from_iter(request.topics.iter().map(|topic| &*topic.topic_name));
    let changed = change_offsets(
        context,
        &request.group_id,
        |topic, _| named.contains(topic),
        |groups, old, image| groups.describe_share_offset_deletion(&request, old, image),
        |groups, operation_context| groups.delete_share_offsets(&request, operation_context),
    );
    Ok(match changed.await {
        Ok(responses) => DeleteShareGroupOffsetsResponse {
            responses,
            ..Default::default()
        },
        Err(error) => DeleteShareGroupOffsetsResponse {
            error_code: error.code,
            error_message: Some(error.reason),
            ..Default::default()
        },
    })
}
