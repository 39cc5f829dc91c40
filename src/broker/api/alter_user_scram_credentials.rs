//! AlterUserScramCredentials sets or deletes the SCRAM credentials of users. The request is forwarded to the
//! controller, and is answered once every shard of this node has applied the change.

use std::collections::BTreeSet;

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{
    AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse, AlteredUser,
};
use crate::runtime::env::Env;
use crate::security::session::USER_DELETED;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: AlterUserScramCredentialsRequest,
    &RequestContext { client, .. }: &RequestContext<'_, E>,
) -> Result<AlterUserScramCredentialsResponse, CloseReason> {
    // A client may delete its own user, and must still get the response. So the server leaves this connection open
    // during the call, and the handler makes it close after the response.
    let session = &client.login.user_session;
    session.is_changing_users.set(true);
    let outcome = shard.controller.call(&request).await;
    if session.is_user_deleted(&shard.replicas.topics().applied_image.users) {
        client.login.fail(USER_DELETED.to_owned(), E::now());
    } else {
        session.is_changing_users.set(false);
    }
    Ok(outcome.unwrap_or_else(|error| {
        let mut users: BTreeSet<_> = request
            .deletions
            .into_iter()
            .map(|deletion| deletion.name)
            .collect();
        users.extend(request.upsertions.into_iter().map(|upsertion| upsertion.name));
        let refuse = |user| AlteredUser {
            user,
            error_code: error.code,
            error_message: Some(error.reason.clone()),
        };
        AlterUserScramCredentialsResponse {
            throttle_time_ms: 0,
            results: users.into_iter().map(refuse).collect(),
        }
    }))
}
