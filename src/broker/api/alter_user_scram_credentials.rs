//! AlterUserScramCredentials: the controller decides, and the reply waits until every shard has applied that.

use std::collections::BTreeSet;

use super::Close;
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::wire::{
    AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse, AlteredUser,
};
use crate::runtime::env::Env;
use crate::security::session::USER_DELETED;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: AlterUserScramCredentialsRequest,
    &Call { peer, .. }: &Call<'_, E>,
) -> Result<AlterUserScramCredentialsResponse, Close> {
    let session = &peer.login.session;
    session.is_changing_users.set(true);
    let outcome = shard.controller.call(&request).await;
    if session.is_user_deleted(&shard.replicas.topics().applied_image.users) {
        peer.login.fail(USER_DELETED.to_owned(), E::now());
    } else {
        session.is_changing_users.set(false);
    }
    Ok(outcome.unwrap_or_else(|error| {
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
