//! SaslAuthenticate carries one token of the chosen SASL mechanism from the client, and one back.

use crate::broker::session::{CloseReason, LoginError, RequestContext, handle_sasl_token};
use crate::broker::state::Shard;
use crate::protocol::wire::{ErrorCode, SaslAuthenticateRequest, SaslAuthenticateResponse, Secret};
use crate::runtime::env::Env;
use crate::security::sasl::oauthbearer::TokenError;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: SaslAuthenticateRequest,
    &RequestContext { client, .. }: &RequestContext<'_, E>,
) -> Result<SaslAuthenticateResponse, CloseReason> {
    let refuse = |error_code, reason| SaslAuthenticateResponse {
        error_code,
        error_message: Some(reason),
        ..Default::default()
    };
    if !client.login.is_in_progress() {
        let reason = "no login is under way; one begins with SaslHandshake, on a SASL listener";
        if client.login.needs_authentication::<E>() {
            client.login.fail(reason.to_owned(), E::now());
        }
        return Ok(refuse(ErrorCode::ILLEGAL_SASL_STATE, reason.to_owned()));
    }
    Ok(
        match handle_sasl_token(shard, client, &request.auth_bytes.0).await {
            Ok(token) => SaslAuthenticateResponse {
                auth_bytes: Secret(token),
                session_lifetime_ms: if client.login.is_in_progress() {
                    0
                } else {
                    client.login.lifetime_ms.get() as i64
                },
                ..Default::default()
            },
            // The token may be good. Clients try again after a closed connection, but some give up after a refusal.
            Err(error @ LoginError::Token(TokenError::KeysUnavailable)) => {
                return Err(CloseReason::Authentication(error.to_string()));
            }
            Err(error) => refuse(
                ErrorCode::SASL_AUTHENTICATION_FAILED,
                format!("Authentication failed: {error}"),
            ),
        },
    )
}
