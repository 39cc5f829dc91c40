//! SASL OAUTHBEARER (RFC 7628). The client sends an access token, which is a JWT that an OIDC provider has signed. The
//! server replies with nothing if it accepts the token. Otherwise it replies with [`REFUSAL`], and fails the login once
//! the client has acknowledged that.
//!
//! A listener's [`TokenValidator`] checks tokens against the [`KeySet`] in its [`KeyCache`]. Nothing here does I/O:
//! `daemon/token_keys.rs` fills the cache.

mod endpoint;
mod key_cache;
mod key_set;
mod message;
mod signed_token;
mod validator;

pub use self::endpoint::{Endpoint, Location, trust_store_in};
pub use self::key_cache::{KeyCache, KeySource, RefreshRequest};
pub use self::key_set::KeySet;
pub use self::message::{ACKNOWLEDGEMENT, BearerLogin, REFUSAL};
pub use self::validator::{TokenRules, TokenValidator, VerifiedToken};

pub const MECHANISM_NAME: &str = "OAUTHBEARER";

/// The reasons why a login with a token fails. No variant quotes the token, so each is safe to log and to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    #[error("the message is not an OAUTHBEARER message with a bearer token")]
    MalformedMessage,
    #[error("the token is not a JWT that is signed with RSA, ECDSA or EdDSA")]
    NotSignedJwt,
    #[error("the token is signed with a key that sasl.oauthbearer.jwks.endpoint.url does not list")]
    UnknownKey,
    #[error("the token's key is unknown, and the node cannot fetch its provider's keys")]
    KeysUnavailable,
    #[error("the token's signature is wrong")]
    WrongSignature,
    #[error("the token's claims are not a JSON object")]
    MalformedClaims,
    #[error("the token's issuer is not sasl.oauthbearer.expected.issuer")]
    WrongIssuer,
    #[error("the token's audience is not in sasl.oauthbearer.expected.audience")]
    WrongAudience,
    #[error("the token has no exp claim, or its exp or nbf claim is not a number")]
    InvalidTimes,
    #[error("the token has expired")]
    Expired,
    #[error("the token is not valid yet")]
    NotYetValid,
    #[error("the token has no user name in the claim that sasl.oauthbearer.sub.claim.name names")]
    NoSubject,
    #[error("the authorization id differs from the token's user name")]
    AuthorizationIdMismatch,
}
