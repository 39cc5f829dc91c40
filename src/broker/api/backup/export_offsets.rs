//! ExportOffsets lists the committed offsets in one partition of `__consumer_offsets`.
//!
//! ListGroups would not do for a backup, because it silently leaves out a partition that is changing its leader.

use super::{ExportOffsetsRequest, ExportOffsetsResponse};
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::runtime::env::Env;

pub async fn handle<E: Env>(
    shard: &Shard<E>,
    request: ExportOffsetsRequest,
    context: &RequestContext<'_, E>,
) -> Result<ExportOffsetsResponse, CloseReason> {
    let exported = async {
        let runtime = shard.coordinators.groups.runtime_at(request.partition)?;
        let after = request.after.as_deref();
        runtime
            .run(|groups, operation_context| groups.export_offsets(after, operation_context.image))
            .await
    };
    let mut response = ExportOffsetsResponse::default();
    match exported.await {
        Ok((page, bytes)) => {
            context.charge_memory(bytes).await?;
            response.page = page;
        }
        Err(code) => response.error_code = code,
    }
    Ok(response)
}
