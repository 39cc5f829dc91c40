//! The broker's side of a SASL exchange. It passes each of the client's messages to the chosen mechanism, and gives the
//! connection its identity once the client has proved its password or shown a valid access token.

use std::rc::Rc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use ring::rand::SystemRandom;

use super::client_session::ClientSession;
use super::login::Stage;
use super::token_check::check_token;
use crate::broker::state::Shard;
use crate::runtime::env::Env;
use crate::security::listener::SaslMechanism;
use crate::security::principal::USER_PREFIX;
use crate::security::sasl::oauthbearer::{self, BearerLogin, TokenError};
use crate::security::sasl::plain::{PlainError, PlainLogin};
use crate::security::sasl::scram::{ClientFirst, Mechanism, ScramError, ServerExchange};

/// A client chooses its user name, so the log shows only this much of it.
const MAX_LOGGED_USER_BYTES: usize = 255;

/// The reason for a failed login, as the client is told it.
#[derive(Debug, thiserror::Error)]
pub enum LoginError {
    #[error(transparent)]
    Plain(#[from] PlainError),
    #[error(transparent)]
    Scram(#[from] ScramError),
    #[error(transparent)]
    Token(#[from] TokenError),
    #[error("the message is larger than sasl.server.max.receive.size")]
    TooLarge,
    #[error("no mechanism has been chosen")]
    NoMechanism,
    #[error("the node has no source of randomness")]
    NoRandomness,
    #[error("a connection cannot change its user")]
    UserChanged,
}

/// A failed login, with the user name for the log if the exchange got as far as checking that user.
struct Failure {
    error: LoginError,
    user: Option<String>,
}

impl Failure {
    fn without_user(error: impl Into<LoginError>) -> Self {
        Self {
            error: error.into(),
            user: None,
        }
    }

    fn for_user(user: &str, error: impl Into<LoginError>) -> Self {
        Self {
            error: error.into(),
            user: Some(user.to_owned()),
        }
    }

    fn log_message(&self) -> String {
        let error = &self.error;
        match &self.user {
            Some(user) => {
                format!(
                    "{error}, as {:?}",
                    &user[..user.floor_char_boundary(MAX_LOGGED_USER_BYTES)]
                )
            }
            None => error.to_string(),
        }
    }
}

/// Handles the client's next SASL token, and returns the token to send back. A failure is returned only after a delay,
/// which slows down password guessing. An unknown user and a wrong password give the same error.
pub async fn handle_sasl_token<E: Env>(
    shard: &Shard<E>,
    client: &ClientSession<E>,
    token: &[u8],
) -> Result<Vec<u8>, LoginError> {
    let settings = &shard.config.settings;
    let result = match client.login.stage.take() {
        // A client that logs in again may send frames of any size, and all logins share the thread that checks them.
        _ if token.len() > settings.max_login_bytes => Err(Failure::without_user(LoginError::TooLarge)),
        Some(Stage::MechanismChosen(mechanism)) => {
            let override_ms = client.listener(shard).session_lifetime_override_ms(mechanism);
            client
                .login
                .lifetime_ms
                .set(override_ms.unwrap_or(settings.session_lifetime_ms));
            match mechanism {
                SaslMechanism::Plain => verify_plain(shard, client, token).await,
                SaslMechanism::Scram(mechanism) => begin_scram(shard, client, mechanism, token),
                SaslMechanism::OAuthBearer => verify_bearer(shard, client, token).await,
            }
        }
        Some(Stage::ScramChallengeSent(exchange)) => finish_scram(shard, client, *exchange, token),
        Some(Stage::TokenRefused(error)) => Err(Failure::without_user(error)),
        None | Some(Stage::Failed(_)) => Err(Failure::without_user(LoginError::NoMechanism)),
    };
    match result {
        Ok(token) => Ok(token),
        Err(failure) => {
            client.login.fail(failure.log_message(), E::now());
            E::sleep(Duration::from_millis(settings.failed_login_delay_ms)).await;
            Err(failure.error)
        }
    }
}

/// Checks PLAIN's only token, and returns the empty reply. Hashing the password is slow, so it runs on another thread.
async fn verify_plain<E: Env>(
    shard: &Shard<E>,
    client: &ClientSession<E>,
    token: &[u8],
) -> Result<Vec<u8>, Failure> {
    let login = PlainLogin::parse(token).map_err(Failure::without_user)?;
    let user = login.user().to_owned();
    let config = shard.config.clone();
    let users = shard.metadata.published_image().users.clone();
    let jaas_users = client.listener(shard).jaas_users.clone();
    let is_jaas_user = jaas_users.contains(&user);
    let verified = E::offload_low_priority(move || login.verify(&jaas_users, &config.security, &users)).await;
    verified
        .unwrap_or(Err(PlainError::WrongPassword))
        .map_err(|error| Failure::for_user(&user, error))?;
    if is_jaas_user {
        begin_session(shard, client, &user)?;
    } else {
        begin_stored_users_session(shard, client, &user)?;
    }
    Ok(Vec::new())
}

/// Checks OAUTHBEARER's first message. Returns the empty reply, or the refusal that the client has to acknowledge.
async fn verify_bearer<E: Env>(
    shard: &Shard<E>,
    client: &ClientSession<E>,
    message: &[u8],
) -> Result<Vec<u8>, Failure> {
    let validator = client.listener(shard).token_validator.as_ref();
    let validator = validator.ok_or(Failure::without_user(LoginError::NoMechanism))?;
    let login = BearerLogin::parse(message).map_err(Failure::without_user)?;
    let token = match check_token::<E>(validator, login).await {
        Ok(token) => token,
        Err(error @ TokenError::KeysUnavailable) => return Err(Failure::without_user(error)),
        Err(error) => {
            client.login.stage.replace(Some(Stage::TokenRefused(error)));
            return Ok(oauthbearer::REFUSAL.into());
        }
    };
    client.login.lifetime_ms.update(|limit_ms| match limit_ms {
        0 => token.lifetime_ms,
        _ => limit_ms.min(token.lifetime_ms),
    });
    begin_session(shard, client, &token.user)?;
    Ok(Vec::new())
}

/// Handles SCRAM's first token, and returns the challenge. An unknown user is challenged with a decoy credential, so
/// that the client cannot tell whether the user exists.
fn begin_scram<E: Env>(
    shard: &Shard<E>,
    client: &ClientSession<E>,
    mechanism: Mechanism,
    token: &[u8],
) -> Result<Vec<u8>, Failure> {
    let first = ClientFirst::parse(token).map_err(Failure::without_user)?;
    let image = shard.metadata.published_image();
    let credential = shard
        .config
        .security
        .credential(&image.users, &first.user, mechanism)
        .cloned();
    let decoy = shard.config.security.decoy(&image.users, &first.user, mechanism);
    let nonce = ring::rand::generate::<[u8; 24]>(&SystemRandom::new())
        .map_err(|_| Failure::without_user(LoginError::NoRandomness))?;
    let nonce = BASE64_URL_SAFE_NO_PAD.encode(nonce.expose());
    let (exchange, challenge) = ServerExchange::begin(mechanism, first, credential.unwrap_or(decoy), &nonce);
    client
        .login
        .stage
        .replace(Some(Stage::ScramChallengeSent(exchange.into())));
    Ok(challenge)
}

/// Checks the proof in SCRAM's final token, and returns the broker's own proof.
fn finish_scram<E: Env>(
    shard: &Shard<E>,
    client: &ClientSession<E>,
    exchange: ServerExchange,
    token: &[u8],
) -> Result<Vec<u8>, Failure> {
    let user = exchange.user().to_owned();
    let server_proof = exchange
        .finish(token)
        .map_err(|error| Failure::for_user(&user, error))?;
    begin_stored_users_session(shard, client, &user)?;
    Ok(server_proof)
}

/// Begins the session of a user in the metadata, or of the bootstrap user.
fn begin_stored_users_session<E: Env>(
    shard: &Shard<E>,
    client: &ClientSession<E>,
    user: &str,
) -> Result<(), Failure> {
    // The user may have been deleted since the login began.
    let users = shard.replicas.topics().applied_image.users.clone();
    if !shard.config.security.has_user(&users, user) {
        return Err(Failure::for_user(user, ScramError::WrongPassword));
    }
    begin_session(shard, client, user)?;
    client
        .login
        .user_session
        .begin(users.contains(user).then_some(user));
    Ok(())
}

/// Gives the connection the identity of `user`, who has been authenticated, and starts the session's lifetime.
fn begin_session<E: Env>(shard: &Shard<E>, client: &ClientSession<E>, user: &str) -> Result<(), Failure> {
    let identity = shard
        .config
        .security
        .identify(format!("{USER_PREFIX}{user}"), client.address);
    let first_identity = client.identity.get_or_init(|| Rc::new(identity.clone()));
    if **first_identity != identity {
        return Err(Failure::for_user(user, LoginError::UserChanged));
    }
    client.login.user_session.begin(None);
    let lifetime_ms = client.login.lifetime_ms.get();
    let expiry = (lifetime_ms > 0).then(|| E::now() + Duration::from_millis(lifetime_ms));
    client.login.required_from.set(expiry);
    Ok(())
}
