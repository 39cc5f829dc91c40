//! A connection's way through SASL. A later login on it renews its session (KIP-368).

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use ring::rand::SystemRandom;

use super::client_session::Peer;
use super::close::Close;
use crate::broker::state::Shard;
use crate::protocol::wire::{ApiVersionsRequest, Request, SaslAuthenticateRequest, SaslHandshakeRequest};
use crate::runtime::env::Env;
use crate::security::listener::SaslMechanism;
use crate::security::principal::USER_PREFIX;
use crate::security::sasl::scram::{ClientFirst, Mechanism, ScramError, ServerExchange};
use crate::security::session::UserSession;

enum Stage {
    Chosen(SaslMechanism),
    Challenged(Box<ServerExchange>),
    /// The connection closes once the client has been told.
    Failed(String),
}

#[derive(Default)]
pub struct Login {
    /// From when the connection may do nothing but log in.
    barred_from: Cell<Option<Instant>>,
    stage: RefCell<Option<Stage>>,
    /// After the oldest handshake, tokens come in frames with no header.
    is_bare: Cell<bool>,
    /// How long the latest login lasts, or 0 for as long as the connection.
    pub(in crate::broker) lifetime_ms: Cell<u64>,
    pub session: Rc<UserSession>,
}

impl Login {
    pub fn bar(&self, from: Instant) {
        self.barred_from.set(Some(from));
    }

    #[inline]
    pub fn is_barred<E: Env>(&self) -> bool {
        self.barred_from.get().is_some_and(|from| from <= E::now())
    }

    pub fn expects_bare_token(&self) -> bool {
        self.is_bare.get() && self.is_under_way()
    }

    pub(in crate::broker) fn is_under_way(&self) -> bool {
        self.stage.borrow().is_some()
    }

    /// The only APIs that a barred connection may call.
    pub fn needs_no_login(api_key: i16) -> bool {
        [ApiVersionsRequest::KEY, SaslHandshakeRequest::KEY, SaslAuthenticateRequest::KEY].contains(&api_key)
    }

    pub(in crate::broker) fn choose(&self, mechanism: SaslMechanism, is_bare: bool, now: Instant) {
        self.stage.replace(Some(Stage::Chosen(mechanism)));
        self.is_bare.set(is_bare);
        self.bar(now);
    }

    pub(in crate::broker) fn fail(&self, reason: String, now: Instant) {
        self.stage.replace(Some(Stage::Failed(reason)));
        self.bar(now);
    }

    pub fn check_not_failed(&self) -> Result<(), Close> {
        match &*self.stage.borrow() {
            Some(Stage::Failed(reason)) => Err(Close::Authentication(reason.clone())),
            _ => Ok(()),
        }
    }
}

/// What the client is told, and what the log is.
struct Failure(String, Option<String>);

impl From<ScramError> for Failure {
    fn from(error: ScramError) -> Self {
        Self(error.to_string(), None)
    }
}

/// Takes the client's next token and gives ours. A failure is slowed, and is the same for a wrong name
/// and a wrong password.
pub async fn step<E: Env>(shard: &Shard<E>, peer: &Peer<E>, token: &[u8]) -> Result<Vec<u8>, String> {
    let stage = peer.login.stage.take();
    if let Some(Stage::Chosen(mechanism)) = stage {
        let own = shard.config.security.listeners[peer.door].session_lifetime_override_ms(mechanism);
        peer.login.lifetime_ms.set(own.unwrap_or(shard.config.settings.session_lifetime_ms));
    }
    let outcome = match stage {
        Some(Stage::Chosen(SaslMechanism::Plain)) => plain(shard, peer, token).await,
        Some(Stage::Chosen(SaslMechanism::Scram(mechanism))) => challenge(shard, peer, mechanism, token),
        Some(Stage::Challenged(exchange)) => {
            let user = exchange.user().to_owned();
            match exchange.finish(token) {
                Ok(proof) => admit(shard, peer, &user).map(|()| proof),
                Err(error) => Err(Failure(error.to_string(), Some(user))),
            }
        }
        None | Some(Stage::Failed(_)) => Err(Failure("no mechanism has been chosen".to_owned(), None)),
    };
    match outcome {
        Ok(token) => Ok(token),
        Err(Failure(reason, user)) => {
            let logged = user.map_or(reason.clone(), |user| {
                format!("{reason}, as {:?}", &user[..user.floor_char_boundary(255)])
            });
            peer.login.fail(logged, E::now());
            E::sleep(Duration::from_millis(shard.config.settings.failed_login_delay_ms)).await;
            Err(format!("Authentication failed: {reason}"))
        }
    }
}

async fn plain<E: Env>(shard: &Shard<E>, peer: &Peer<E>, token: &[u8]) -> Result<Vec<u8>, Failure> {
    let parts: Vec<_> = str::from_utf8(token).unwrap_or_default().splitn(4, '\0').collect();
    let [acting_as, user, password] = parts[..] else {
        return Err(Failure("a PLAIN message has three parts, in UTF-8".to_owned(), None));
    };
    if !["", user].contains(&acting_as) {
        return Err(ScramError::OtherIdentity.into());
    }
    let config = shard.config.clone();
    let users = shard.metadata.published_image().users.clone();
    let name = user.to_owned();
    let password = password.to_owned();
    let check = move || config.security.check_password(&users, &name, password.as_bytes());
    match E::offload_low_priority(check).await {
        Some(true) => admit(shard, peer, user).map(|()| Vec::new()),
        _ => Err(Failure(ScramError::WrongPassword.to_string(), Some(user.to_owned()))),
    }
}

fn challenge<E: Env>(
    shard: &Shard<E>,
    peer: &Peer<E>,
    mechanism: Mechanism,
    token: &[u8],
) -> Result<Vec<u8>, Failure> {
    let first = ClientFirst::parse(token)?;
    let image = shard.metadata.published_image();
    let known = shard.config.security.credential(&image.users, &first.user, mechanism).cloned();
    let stand_in = shard.config.security.decoy(&image.users, &first.user, mechanism);
    let nonce = ring::rand::generate::<[u8; 24]>(&SystemRandom::new())
        .map_err(|_| Failure("the node has no source of randomness".to_owned(), None))?;
    let nonce = BASE64_URL_SAFE_NO_PAD.encode(nonce.expose());
    let (exchange, challenge) = ServerExchange::begin(mechanism, first, known.unwrap_or(stand_in), &nonce);
    peer.login.stage.replace(Some(Stage::Challenged(exchange.into())));
    Ok(challenge)
}

fn admit<E: Env>(shard: &Shard<E>, peer: &Peer<E>, user: &str) -> Result<(), Failure> {
    // The user may have been deleted since its login began.
    let users = shard.replicas.topics().applied_image.users.clone();
    if !shard.config.security.has_user(&users, user) {
        return Err(Failure(ScramError::WrongPassword.to_string(), Some(user.to_owned())));
    }
    let identity = shard.config.security.identify(format!("{USER_PREFIX}{user}"), peer.address);
    if **peer.identity.get_or_init(|| Rc::new(identity.clone())) != identity {
        return Err(Failure("a connection cannot change its user".to_owned(), Some(user.to_owned())));
    }
    peer.login.session.begin(user, &users);
    let lifetime_ms = peer.login.lifetime_ms.get();
    peer.login.barred_from.set((lifetime_ms > 0).then(|| E::now() + Duration::from_millis(lifetime_ms)));
    Ok(())
}
