//! The client's side of a SASL login, with PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use ring::rand::{SecureRandom, SystemRandom};

use super::{ClientError, Connection, Options, Result, check};
use crate::protocol::wire::{ErrorCode, SaslAuthenticateRequest, SaslHandshakeRequest, Secret};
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
        ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"][self as usize]
    }
}

impl FromStr for Mechanism {
    type Err = &'static str;

    fn from_str(name: &str) -> std::result::Result<Self, Self::Err> {
        let known = Self::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(name));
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

impl Connection {
    /// Gives how long the session lasts, if the broker limits that.
    pub(super) fn log_in(&mut self, login: &Login) -> Result<Option<Duration>> {
        let name = login.mechanism.name();
        let offer = self.call(&SaslHandshakeRequest { mechanism: name.to_owned() })?;
        match offer.error_code {
            ErrorCode::ILLEGAL_SASL_STATE => {
                return Err(
                    self.rebuff("does not use SASL on this port, so connect without a user".to_owned())
                );
            }
            ErrorCode::UNSUPPORTED_SASL_MECHANISM => {
                let offered = offer.mechanisms.join(", ");
                return Err(self.rebuff(format!("does not offer {name}, but only {offered:?}")));
            }
            other => check(other, None, || format!("log in to {}", self.address()))?,
        }
        let hash = match login.mechanism {
            Mechanism::Plain => {
                return Ok(self
                    .authenticate(login, format!("\0{}\0{}", login.user, login.password).into())?
                    .1);
            }
            Mechanism::ScramSha256 => scram::Mechanism::Sha256,
            Mechanism::ScramSha512 => scram::Mechanism::Sha512,
        };
        let mut nonce = [0; 24];
        SystemRandom::new().fill(&mut nonce).expect("the kernel has random bytes");
        let (exchange, first) = ClientExchange::begin(hash, &login.user, &BASE64.encode(nonce));
        let address = self.address().to_owned();
        let failed = |error| ClientError::Security {
            address: address.clone(),
            problem: format!("failed its part of the login: {error}"),
        };
        let (challenge, _) = self.authenticate(login, first)?;
        let (proof, answer) = exchange.answer(login.password.as_bytes(), &challenge).map_err(failed)?;
        let (signature, lifetime) = self.authenticate(login, answer)?;
        proof.verify(&signature).map_err(failed)?;
        Ok(lifetime)
    }

    fn authenticate(&mut self, login: &Login, message: Vec<u8>) -> Result<(Vec<u8>, Option<Duration>)> {
        let reply = self.call(&SaslAuthenticateRequest { auth_bytes: Secret(message) })?;
        if reply.error_code == ErrorCode::SASL_AUTHENTICATION_FAILED {
            // The broker's own words are left out, since they might quote the message.
            return Err(
                self.rebuff(format!("refused the login of {login:?}: the user or the password is wrong"))
            );
        }
        check(reply.error_code, None, || format!("log in to {}", self.address()))?;
        let lifetime_ms = u64::try_from(reply.session_lifetime_ms).ok().filter(|&ms| ms > 0);
        Ok((reply.auth_bytes.0, lifetime_ms.map(Duration::from_millis)))
    }
}

/// Returns an error that says so if the broker at `address` requires a SASL login.
///
/// Such a broker closes the connection of a client that has not logged in, and gives no reason. To find out,
/// this opens a new connection and sends a handshake with no mechanism, which only a SASL listener answers
/// with `UNSUPPORTED_SASL_MECHANISM`.
pub(super) fn missing_login(address: &str, options: &Options) -> Option<ClientError> {
    let mut connection = Connection::open(address, options).ok()?;
    let offer = connection.call(&SaslHandshakeRequest::default()).ok()?;
    (offer.error_code == ErrorCode::UNSUPPORTED_SASL_MECHANISM).then(|| {
        let offered = offer.mechanisms.join(", ");
        connection
            .rebuff(format!("requires a SASL login, with {offered:?}; pass --sasl-user or --command-config"))
    })
}
