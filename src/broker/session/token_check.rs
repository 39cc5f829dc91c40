//! Checks the token of an OAUTHBEARER login without holding up the shard.

use std::sync::Arc;
use std::time::Duration;

use crate::runtime::env::{Env, race};
use crate::security::sasl::oauthbearer::{BearerLogin, TokenError, TokenValidator, VerifiedToken};

/// How long a login waits for the provider's keys. It is below the default of `raudal.handshake.timeout.ms`.
const KEY_WAIT: Duration = Duration::from_secs(5);

/// Checks a token. If its key is unknown, the provider may have just begun to use a new one, so the login waits until
/// the keys have been fetched again. A refusal would instead stop a Java client for good.
pub async fn check_token<E: Env>(
    validator: &Arc<TokenValidator>,
    login: BearerLogin,
) -> Result<VerifiedToken, TokenError> {
    match check_with_cached_keys::<E>(validator.clone(), login.clone()).await {
        Err(TokenError::UnknownKey) => {}
        outcome => return outcome,
    }
    let refreshed = race(
        E::await_other_thread(validator.cache.refresh()),
        E::sleep(KEY_WAIT),
    )
    .await;
    match check_with_cached_keys::<E>(validator.clone(), login).await {
        Err(TokenError::UnknownKey) if refreshed != Some(true) => Err(TokenError::KeysUnavailable),
        outcome => outcome,
    }
}

async fn check_with_cached_keys<E: Env>(
    validator: Arc<TokenValidator>,
    login: BearerLogin,
) -> Result<VerifiedToken, TokenError> {
    let now_ms = E::wall_ms();
    let check = move || validator.rules.verify(&login, &validator.cache.keys(), now_ms);
    E::offload_low_priority(check)
        .await
        .unwrap_or(Err(TokenError::KeysUnavailable))
}
