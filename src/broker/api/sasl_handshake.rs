//! SaslHandshake: the client chooses one of its listener's mechanisms.

use super::Close;
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::protocol::wire::{ErrorCode, SaslHandshakeRequest, SaslHandshakeResponse};
use crate::runtime::env::Env;

pub async fn answer<E: Env>(
    _shard: &Shard<E>,
    request: SaslHandshakeRequest,
    call: &Call<'_, E>,
) -> Result<SaslHandshakeResponse, Close> {
    let login = &call.peer.login;
    let offered = &call.door.mechanisms;
    let error_code = match offered.iter().find(|mechanism| mechanism.name() == request.mechanism) {
        _ if offered.is_empty() => ErrorCode::ILLEGAL_SASL_STATE,
        _ if login.is_under_way() => {
            login.fail("it sent a second handshake in the middle of a login".to_owned(), E::now());
            ErrorCode::ILLEGAL_SASL_STATE
        }
        Some(mechanism) => {
            login.choose(*mechanism, call.version == 0, E::now());
            ErrorCode::NONE
        }
        None => {
            let asked = &request.mechanism[..request.mechanism.floor_char_boundary(32)];
            login.fail(format!("its mechanism {asked:?} is not enabled"), E::now());
            ErrorCode::UNSUPPORTED_SASL_MECHANISM
        }
    };
    Ok(SaslHandshakeResponse {
        error_code,
        mechanisms: offered.iter().map(|it| it.name().to_owned()).collect(),
    })
}
