//! DescribeQuorum: the voters and observers of the metadata log, as the controller sees them.

use super::Close;
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::wire::{DescribeQuorumRequest, DescribeQuorumResponse};
use crate::runtime::env::Env;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: DescribeQuorumRequest,
    _call: &Call<'_, E>,
) -> Result<DescribeQuorumResponse, Close> {
    Ok(shard.controller.call(&request).await.unwrap_or_else(|error| {
        let error_code = error.code;
        let error_message = Some(error.reason);
        DescribeQuorumResponse { error_code, error_message, ..Default::default() }
    }))
}
