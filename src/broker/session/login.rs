//! The state of a connection's SASL login. A client may log in again on the same connection to renew its session
//! (KIP-368). The tokens themselves are handled in `sasl_exchange`.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Instant;

use super::close::CloseReason;
use crate::protocol::wire::{ApiVersionsRequest, Request, SaslAuthenticateRequest, SaslHandshakeRequest};
use crate::runtime::env::Env;
use crate::security::listener::SaslMechanism;
use crate::security::sasl::oauthbearer::TokenError;
use crate::security::sasl::scram::ServerExchange;
use crate::security::session::UserSession;

/// How far a login has come.
pub(super) enum Stage {
    /// The client has chosen a mechanism with SaslHandshake, and its first token is next.
    MechanismChosen(SaslMechanism),
    /// The broker has sent its SCRAM challenge, and the client's proof is next.
    ScramChallengeSent(Box<ServerExchange>),
    /// The broker has refused an OAUTHBEARER token. The login fails once the client has acknowledged that.
    TokenRefused(TokenError),
    /// The login has failed, with this reason for the log. The connection closes once its response has been sent.
    Failed(String),
}

#[derive(Default)]
pub struct Login {
    /// The time from which the client must log in before it may do anything else, or `None` if it never has to.
    pub(super) required_from: Cell<Option<Instant>>,
    /// The stage of the login that is in progress, if there is one.
    pub(super) stage: RefCell<Option<Stage>>,
    /// Whether the client used SaslHandshake version 0, after which tokens travel in frames without a Kafka header.
    uses_bare_tokens: Cell<bool>,
    /// How long the latest login is valid, or 0 if it is valid for as long as the connection lasts.
    pub lifetime_ms: Cell<u64>,
    pub user_session: Rc<UserSession>,
}

impl Login {
    /// Makes the client log in before it may do anything else.
    pub fn require_authentication(&self, now: Instant) {
        self.required_from.set(Some(now));
    }

    /// Returns whether the client has yet to log in, is in the middle of a login, or has outlasted its session.
    #[inline]
    pub fn needs_authentication<E: Env>(&self) -> bool {
        self.required_from.get().is_some_and(|from| from <= E::now())
    }

    /// Returns whether the next frame is a SASL token without a Kafka header.
    pub fn expects_bare_token(&self) -> bool {
        self.uses_bare_tokens.get() && self.is_in_progress()
    }

    pub fn is_in_progress(&self) -> bool {
        self.stage.borrow().is_some()
    }

    /// Returns whether a client may call this API while it needs authentication.
    pub fn is_allowed_before_login(api_key: i16) -> bool {
        [
            ApiVersionsRequest::KEY,
            SaslHandshakeRequest::KEY,
            SaslAuthenticateRequest::KEY,
        ]
        .contains(&api_key)
    }

    /// Starts a login with the mechanism that the client has chosen.
    pub fn begin(&self, mechanism: SaslMechanism, uses_bare_tokens: bool, now: Instant) {
        self.stage.replace(Some(Stage::MechanismChosen(mechanism)));
        self.uses_bare_tokens.set(uses_bare_tokens);
        self.require_authentication(now);
    }

    /// Marks the login as failed, so that the connection closes after the current response. `reason` is for the log.
    pub fn fail(&self, reason: String, now: Instant) {
        self.stage.replace(Some(Stage::Failed(reason)));
        self.require_authentication(now);
    }

    /// Returns `deadline`, or the end of the session if that comes first.
    #[inline]
    pub fn limit_to_session(&self, deadline: Instant) -> Instant {
        self.required_from.get().map_or(deadline, |end| end.min(deadline))
    }

    /// Fails if the client has yet to acknowledge that its token was refused. Some clients hang up instead, and the log
    /// must still show the reason.
    pub fn check_no_token_refused(&self) -> Result<(), CloseReason> {
        match &*self.stage.borrow() {
            Some(Stage::TokenRefused(error)) => Err(CloseReason::Authentication(error.to_string())),
            _ => Ok(()),
        }
    }

    pub fn check_not_failed(&self) -> Result<(), CloseReason> {
        match &*self.stage.borrow() {
            Some(Stage::Failed(reason)) => Err(CloseReason::Authentication(reason.clone())),
            _ => Ok(()),
        }
    }
}
