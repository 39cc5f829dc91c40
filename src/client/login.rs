//! The client's side of a SASL login, with PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use ring::rand::{SecureRandom, SystemRandom};

use super::{ClientError, Connection, Options, Result, check};
use crate::protocol::wire::{ErrorCode, SaslAuthenticateRequest, SaslHandshakeRequest, Secret};
use crate::security::sasl::plain::{self, PlainLogin};
use crate::security::sasl::scram::{self, ClientExchange};

/// A SASL mechanism that the client supports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mechanism {
    Plain,
    #[default]
    ScramSha256,
    ScramSha512,
}

impl Mechanism {
    pub const ALL: [Self; 3] = [Self::Plain, Self::ScramSha256, Self::ScramSha512];

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => plain::MECHANISM_NAME,
            Self::ScramSha256 => "SCRAM-SHA-256",
            Self::ScramSha512 => "SCRAM-SHA-512",
        }
    }
}

impl FromStr for Mechanism {
    type Err = &'static str;

    fn from_str(name: &str) -> std::result::Result<Self, Self::Err> {
        let known = Self::ALL
            .into_iter()
            .find(|known| known.name().eq_ignore_ascii_case(name));
        known.ok_or("expected PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512")
    }
}

/// The credentials of a SASL login. Its `Debug` output leaves the password out.
#[derive(Clone, PartialEq, Eq)]
pub struct Login {
    pub mechanism: Mechanism,
    pub user: String,
    pub password: String,
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} with {}", self.user, self.mechanism.name())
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
        self.sasl_handshake(login.mechanism)?;
        match login.mechanism {
            Mechanism::Plain => {
                let message = PlainLogin::new(&login.user, &login.password).encode();
                Ok(self.authenticate(login, message)?.session_lifetime)
            }
            Mechanism::ScramSha256 => self.log_in_with_scram(login, scram::Mechanism::Sha256),
            Mechanism::ScramSha512 => self.log_in_with_scram(login, scram::Mechanism::Sha512),
        }
    }

    /// Tells the broker which mechanism the login will use.
    fn sasl_handshake(&mut self, mechanism: Mechanism) -> Result<()> {
        let name = mechanism.name();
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
    fn log_in_with_scram(&mut self, login: &Login, hash: scram::Mechanism) -> Result<Option<Duration>> {
        let mut nonce = [0; 24];
        SystemRandom::new()
            .fill(&mut nonce)
            .expect("the kernel has random bytes");
        let (exchange, client_first) = ClientExchange::begin(hash, &login.user, &BASE64.encode(nonce));
        let address = self.address().to_owned();
        let failed = |error| ClientError::Security {
            address: address.clone(),
            problem: format!("failed its part of the login: {error}"),
        };
        let server_first = self.authenticate(login, client_first)?;
        let (proof, client_final) = exchange
            .answer(login.password.as_bytes(), &server_first.message)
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
            return Err(self.security_error(format!(
                "refused the login of {login:?}: the user or the password is wrong"
            )));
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
            "requires a SASL login, with {offered:?}; pass --sasl-user or --command-config"
        ))
    })
}
