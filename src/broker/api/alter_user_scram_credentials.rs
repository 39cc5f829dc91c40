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
    context: &RequestContext<'_, E>,
) -> Result<AlterUserScramCredentialsResponse, CloseReason> {
    // The server normally closes a connection as soon as its user is deleted (`server/user_changes.rs`). A client that
    // deletes its own user must still get the response, so `is_changing_users` keeps this connection open. Failing the
    // login then closes the connection after the response.
    let client = context.client;
    let session = &client.login.user_session;
    session.is_changing_users.set(true);
    let outcome = context.call_controller(&request).await;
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
