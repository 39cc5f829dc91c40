//! AlterUserScramCredentials: the controller decides, and the reply waits until every shard has applied that.

use std::collections::BTreeSet;

use super::{Call, Close};
use crate::env::Env;
use crate::shard::Shard;
use crate::wire::{AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse, AlteredUser};

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: AlterUserScramCredentialsRequest,
    _call: &Call<'_, E>,
) -> Result<AlterUserScramCredentialsResponse, Close> {
    Ok(shard.control(&request).await.unwrap_or_else(|error| {
        let mut users: BTreeSet<_> = request.deletions.into_iter().map(|deletion| deletion.name).collect();
        users.extend(request.upsertions.into_iter().map(|upsertion| upsertion.name));
        let refuse =
            |user| AlteredUser { user, error_code: error.code, error_message: Some(error.reason.clone()) };
        AlterUserScramCredentialsResponse {
            throttle_time_ms: 0,
            results: users.into_iter().map(refuse).collect(),
        }
    }))
}
