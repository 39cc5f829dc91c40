//! SaslAuthenticate: carries one token of the chosen mechanism each way.

use super::Close;
use crate::broker::session::{self, Call};
use crate::broker::state::Shard;
use crate::protocol::wire::{ErrorCode, SaslAuthenticateRequest, SaslAuthenticateResponse, Secret};
use crate::runtime::env::Env;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: SaslAuthenticateRequest,
    &Call { peer, .. }: &Call<'_, E>,
) -> Result<SaslAuthenticateResponse, Close> {
    let refuse = |error_code, reason| SaslAuthenticateResponse {
        error_code,
        error_message: Some(reason),
        ..Default::default()
    };
    if !peer.login.is_under_way() {
        let reason = "no login is under way; one begins with SaslHandshake, on a SASL listener";
        if peer.login.is_barred::<E>() {
            peer.login.fail(reason.to_owned(), E::now());
        }
        return Ok(refuse(ErrorCode::ILLEGAL_SASL_STATE, reason.to_owned()));
    }
    Ok(match session::step(shard, peer, &request.auth_bytes.0).await {
        Ok(token) => SaslAuthenticateResponse {
            auth_bytes: Secret(token),
            session_lifetime_ms: if peer.login.is_under_way() {
                0
            } else {
                peer.login.lifetime_ms.get() as i64
            },
            ..Default::default()
        },
        Err(reason) => refuse(ErrorCode::SASL_AUTHENTICATION_FAILED, reason),
    })
}
