//! SaslHandshake starts a login, in which the client chooses one of its listener's SASL mechanisms.

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::wire::{ErrorCode, SaslHandshakeRequest, SaslHandshakeResponse};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    _shard: &Shard<E>,
    request: SaslHandshakeRequest,
    context: &RequestContext<'_, E>,
) -> Result<SaslHandshakeResponse, CloseReason> {
    let login = &context.client.login;
    let offered = &context.listener.mechanisms;
    let error_code = match offered
        .iter()
        .find(|mechanism| mechanism.name() == request.mechanism)
    {
        _ if offered.is_empty() => ErrorCode::ILLEGAL_SASL_STATE,
        _ if login.is_in_progress() => {
            login.fail(
                "it sent a second handshake in the middle of a login".to_owned(),
                E::now(),
            );
            ErrorCode::ILLEGAL_SASL_STATE
        }
        Some(mechanism) => {
            let uses_bare_tokens = context.version == 0;
            login.begin(*mechanism, uses_bare_tokens, E::now());
            ErrorCode::NONE
        }
        None => {
            // The client chooses the name, so the log shows at most 32 bytes of it.
            let name = &request.mechanism[..request.mechanism.floor_char_boundary(32)];
            login.fail(format!("its mechanism {name:?} is not enabled"), E::now());
            ErrorCode::UNSUPPORTED_SASL_MECHANISM
        }
    };
    Ok(SaslHandshakeResponse {
        error_code,
        mechanisms: offered
            .iter()
            .map(|mechanism| mechanism.name().to_owned())
            .collect(),
    })
}
