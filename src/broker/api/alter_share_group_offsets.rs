//! AlterShareGroupOffsets sets the start offsets of a share group that has no members. The group forgets
//! which records of these partitions it has acknowledged, and how often it got them.

use std::collections::BTreeSet;

use super::share_offset_change::change_offsets;
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{AlterShareGroupOffsetsRequest, AlterShareGroupOffsetsResponse, ApiError};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: AlterShareGroupOffsetsRequest,
    context: &RequestContext<'_, E>,
) -> Result<AlterShareGroupOffsetsResponse, CloseReason> {
    let group_id = &request.group_id;
    let mut named = BTreeSet::new();
    for topic in &request.topics {
        named.extend((topic.partitions.iter()).map(|it| (&*topic.topic_name, it.partition_index)));
    }
    let changed = async {
        let mut responses = change_offsets(
            context,
            group_id,
            |topic, index| named.contains(&(topic, index)),
            |groups, old, image| groups.describe_share_reset(&request, old, image),
            |groups, operation_context| groups.alter_share_offsets(&request, operation_context),
        )
        .await?;
        (shard.coordinators.groups)
            .run(group_id, |groups, _| {
                groups.report_full_partitions(group_id, &mut responses)
            })
            .await?;
        Ok::<_, ApiError>(responses)
    };
    Ok(match changed.await {
        Ok(responses) => AlterShareGroupOffsetsResponse {
            responses,
            ..Default::default()
        },
        Err(error) => AlterShareGroupOffsetsResponse {
            error_code: error.code,
            error_message: Some(error.reason),
            ..Default::default()
        },
    })
}
