//! The client's side of a SASL login, with PLAIN, SCRAM or OAUTHBEARER.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use ring::rand::{SecureRandom, SystemRandom};

use super::{ClientError, Connection, Options, Result, TokenSource, check};
use crate::protocol::wire::{ErrorCode, SaslAuthenticateRequest, SaslHandshakeRequest, Secret};
use crate::security::listener::SaslMechanism;
use crate::security::sasl::oauthbearer::{self, BearerLogin};
use crate::security::sasl::plain::{self, PlainLogin};
use crate::security::sasl::scram::{self, ClientExchange};
use crate::util::text::printable;

/// The mechanism and the credentials of a SASL login. Its `Debug` output leaves the secrets out.
#[derive(Clone)]
pub enum Login {
    Plain(Password),
    Scram(scram::Mechanism, Password),
    OAuthBearer(Arc<TokenSource>),
}

#[derive(Clone)]
pub struct Password {
    pub user: String,
    pub password: String,
}

impl Login {
    /// Returns `None` if `mechanism` takes no password.
    pub fn with_password(mechanism: SaslMechanism, user: String, password: String) -> Option<Self> {
        let password = Password { user, password };
        match mechanism {
            SaslMechanism::Plain => Some(Self::Plain(password)),
            SaslMechanism::Scram(hash) => Some(Self::Scram(hash, password)),
            SaslMechanism::OAuthBearer => None,
        }
    }

    pub fn mechanism_name(&self) -> &'static str {
        match self {
            Self::Plain(_) => plain::MECHANISM_NAME,
            Self::Scram(hash, _) => hash.name(),
            Self::OAuthBearer(_) => oauthbearer::MECHANISM_NAME,
        }
    }

    pub fn password(&self) -> Option<&Password> {
        match self {
            Self::Plain(password) | Self::Scram(_, password) => Some(password),
            Self::OAuthBearer(_) => None,
        }
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let user = self
            .password()
            .map_or("a token's user", |password| &password.user);
        write!(f, "{user} with {}", self.mechanism_name())
    }
}

/// The broker's answer to one message of a SASL exchange.
struct SaslReply {
    message: Vec<u8>,
    /// How long the session lasts, if the broker limits it.
    session_lifetime: Option<Duration>,
}

impl Connection {
    /// Logs in, and returns how long the session lasts if the broker limits it.
    pub(super) fn log_in(&mut self, login: &Login) -> Result<Option<Duration>> {
        self.sasl_handshake(login.mechanism_name())?;
        match login {
            Login::Plain(Password { user, password }) => {
                let message = PlainLogin::new(user, password).encode();
                Ok(self.authenticate(login, message)?.session_lifetime)
            }
            Login::Scram(hash, password) => self.log_in_with_scram(login, *hash, password),
            Login::OAuthBearer(source) => self.log_in_with_token(login, &source.token()?),
        }
    }

    /// Sends a token. A reply that is not empty is a refusal, whose reason comes once it has been acknowledged.
    fn log_in_with_token(&mut self, login: &Login, token: &str) -> Result<Option<Duration>> {
        let reply = self.authenticate(login, BearerLogin::new(token).encode())?;
        if reply.message.is_empty() {
            return Ok(reply.session_lifetime);
        }
        let failure = self.call(&SaslAuthenticateRequest {
            auth_bytes: Secret(oauthbearer::ACKNOWLEDGEMENT.into()),
        })?;
        let reason = failure
            .error_message
            .unwrap_or_default()
            .replace(token, "<token>");
        Err(self.security_error(format!("refused the token: {}", printable(reason))))
    }

    /// Tells the broker which mechanism the login will use.
    fn sasl_handshake(&mut self, name: &str) -> Result<()> {
        let response = self.call(&SaslHandshakeRequest {
            mechanism: name.to_owned(),
        })?;
        match response.error_code {
            ErrorCode::ILLEGAL_SASL_STATE => {
                Err(self
                    .security_error("does not use SASL on this port, so connect without a user".to_owned()))
            }
            ErrorCode::UNSUPPORTED_SASL_MECHANISM => {
                let offered = response.mechanisms.join(", ");
                Err(self.security_error(format!("does not offer {name}, but only {offered:?}")))
            }
            other => check(other, None, || format!("log in to {}", self.address())),
        }
    }

    /// Runs the two rounds of SCRAM, and verifies the broker's signature at the end.
    fn log_in_with_scram(
        &mut self,
        login: &Login,
        hash: scram::Mechanism,
        Password { user, password }: &Password,
    ) -> Result<Option<Duration>> {
        let mut nonce = [0; 24];
        SystemRandom::new()
            .fill(&mut nonce)
            .expect("the kernel has random bytes");
        let (exchange, client_first) = ClientExchange::begin(hash, user, &BASE64.encode(nonce));
        let address = self.address().to_owned();
        let failed = |error| ClientError::Security {
            address: address.clone(),
            problem: format!("failed its part of the login: {error}"),
        };
        let server_first = self.authenticate(login, client_first)?;
        let (proof, client_final) = exchange
            .answer(password.as_bytes(), &server_first.message)
            .map_err(failed)?;
        let server_final = self.authenticate(login, client_final)?;
        proof.verify(&server_final.message).map_err(failed)?;
        Ok(server_final.session_lifetime)
    }

    /// Sends one message of the exchange in a SaslAuthenticate request.
    fn authenticate(&mut self, login: &Login, message: Vec<u8>) -> Result<SaslReply> {
        let reply = self.call(&SaslAuthenticateRequest {
            auth_bytes: Secret(message),
        })?;
        if reply.error_code == ErrorCode::SASL_AUTHENTICATION_FAILED {
            // The broker's error message is left out, because it might quote the password that was sent.
            return Err(self.security_error(match login {
                Login::OAuthBearer(_) => "refused the token".to_owned(),
                _ => format!("refused the login of {login:?}: the user or the password is wrong"),
            }));
        }
        check(reply.error_code, None, || format!("log in to {}", self.address()))?;
        let lifetime_ms = u64::try_from(reply.session_lifetime_ms).ok().filter(|&ms| ms > 0);
        Ok(SaslReply {
            message: reply.auth_bytes.0,
            session_lifetime: lifetime_ms.map(Duration::from_millis),
        })
    }
}

/// If the broker at `address` requires a SASL login, returns an error that tells the user to log in.
///
/// Such a broker closes the connection of a client that has not logged in, and gives no reason. To find out,
/// this opens a new connection and sends a handshake with no mechanism, which only a SASL listener answers
/// with `UNSUPPORTED_SASL_MECHANISM`.
pub(super) fn missing_login(address: &str, options: &Options) -> Option<ClientError> {
    let mut connection = Connection::open(address, options).ok()?;
    let offer = connection.call(&SaslHandshakeRequest::default()).ok()?;
    (offer.error_code == ErrorCode::UNSUPPORTED_SASL_MECHANISM).then(|| {
        let offered = offer.mechanisms.join(", ");
        connection.security_error(format!(
            "requires a SASL login, with {offered:?}; pass --sasl-user, --sasl-token-file or --command-config"
        ))
    })
}
