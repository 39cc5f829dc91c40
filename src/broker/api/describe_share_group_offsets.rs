//! DescribeShareGroupOffsets tells where share groups stand in their partitions, and how many records they have left.
//! The group's coordinator knows the partitions, and asks their leaders for the rest.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::share_groups::describe_offsets;
use crate::broker::state::Shard;
use crate::protocol::wire::{
    ApiError, DescribeShareGroupOffsetsRequest, DescribeShareGroupOffsetsResponse, ShareGroupOffsets,
};
use crate::runtime::env::Env;
use crate::util::lists::distinct;

/// The memory for one partition's query, its answer, its part of the response and the encoding of that.
const PARTITION_BYTES: usize = 384;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: DescribeShareGroupOffsetsRequest,
    context: &RequestContext<'_, E>,
) -> Result<DescribeShareGroupOffsetsResponse, CloseReason> {
    let mut response = DescribeShareGroupOffsetsResponse::default();
    for wanted in distinct(&request.groups, |group| &group.group_id) {
        let id = &wanted.group_id;
        let starts =
            (shard.coordinators.groups).run(id, |groups, context| groups.share_starts(wanted, context.image));
        let (topics, error) = match starts.await {
            Ok(starts) => {
                let count: usize = starts.iter().map(|topic| 1 + topic.partitions.len()).sum();
                context.charge_memory(count * PARTITION_BYTES).await?;
                (describe_offsets(shard, id, starts).await, None)
            }
            Err(code) => (Vec::new(), Some(code.into())),
        };
        let (error_code, error_message) = ApiError::parts(error);
        response.groups.push(ShareGroupOffsets {
            group_id: id.clone(),
            topics,
            error_code,
            error_message,
        });
        E::yield_if_needed().await;
    }
    Ok(response)
}
