//! Checks the passwords of HTTP requests. Hashing is slow, so it runs off the HTTP thread and for one password at a
//! time, and correct passwords are remembered until the users change.

use std::cell::{OnceCell, RefCell};
use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use ring::hmac;
use ring::rand::SystemRandom;
use tokio::task::spawn_blocking;

use super::access::HttpError;
use crate::config::NodeConfig;
use crate::runtime::env::{Lock, TaskLimit};
use crate::security::users::Users;

/// After a wrong password, no other is checked for this long, which slows guessing down. Remembered passwords go on
/// working.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);
const MAX_REMEMBERED: usize = 64;
/// The most logins that may be in progress. Each holds one of the few HTTP connections while it waits for its check.
/// Without this limit, a flood of guesses would leave no connection for users who have already logged in.
const MAX_WAITING: usize = 8;
/// The most bytes of a user name that are logged after a failed login.
const MAX_LOGGED_BYTES: usize = 128;

/// The user name and password from a request's `Authorization` header.
#[derive(Clone)]
pub struct Password {
    pub user: String,
    pub password: String,
}

/// The logins that have succeeded since the users last changed.
#[derive(Default)]
struct RememberedLogins {
    /// The users against which the logins were checked.
    users: Arc<Users>,
    /// The logins' tokens from [`Logins::token_for`], the newest first.
    tokens: VecDeque<Vec<u8>>,
}

impl RememberedLogins {
    fn contains(&self, users: &Arc<Users>, token: &[u8]) -> bool {
        Arc::ptr_eq(&self.users, users) && self.tokens.iter().any(|known| known == token)
    }

    fn insert(&mut self, users: &Arc<Users>, token: Vec<u8>) {
        if !Arc::ptr_eq(&self.users, users) {
            self.users = users.clone();
            self.tokens.clear();
        }
        self.tokens.truncate(MAX_REMEMBERED - 1);
        self.tokens.push_front(token);
    }
}

/// Checks passwords, and limits how fast they can be guessed.
#[derive(Default)]
pub struct Logins {
    /// The random key with which [`Self::token_for`] hashes logins.
    key: OnceCell<hmac::Key>,
    remembered: RefCell<RememberedLogins>,
    /// The lock that is held during a check, and during the pause after a failed one.
    checking: Lock,
    waiting: TaskLimit<MAX_WAITING>,
}

impl Logins {
    /// Returns whether the password is correct. Fails if too many logins are already in progress.
    pub async fn check(
        &self,
        config: &Arc<NodeConfig>,
        users: &Arc<Users>,
        given: &Password,
        address: IpAddr,
    ) -> Result<bool, HttpError> {
        let token = self.token_for(given, address);
        let is_remembered = || self.remembered.borrow().contains(users, &token);
        if is_remembered() {
            return Ok(true);
        } else if self.waiting.is_full() {
            tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            return Err(HttpError::new(
                StatusCode::TOO_MANY_REQUESTS,
                "too many logins at once",
            ));
        }
        let _slot = self.waiting.take_slot();
        let _checking = self.checking.acquire().await;
        // A browser sends several requests at once, and an earlier one may have just checked the same password.
        if is_remembered() {
            return Ok(true);
        }
        let config = config.clone();
        let known = users.clone();
        let Password { user, password } = given.clone();
        let checked = spawn_blocking(move || {
            config
                .security
                .check_http_password(&known, &user, password.as_bytes())
        });
        if !checked.await.unwrap_or(false) {
            let user = &given.user[..given.user.floor_char_boundary(MAX_LOGGED_BYTES)];
            tracing::warn!(%address, user, "refused an HTTP login");
            tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            return Ok(false);
        }
        self.remembered.borrow_mut().insert(users, token);
        Ok(true)
    }

    /// Returns the keyed hash by which a login is remembered. It covers the client's address, so that other hosts
    /// cannot test guesses against a remembered login at full speed.
    fn token_for(&self, given: &Password, address: IpAddr) -> Vec<u8> {
        let generate = || hmac::Key::generate(hmac::HMAC_SHA256, &SystemRandom::new());
        let key = self
            .key
            .get_or_init(|| generate().expect("the kernel gives random bytes"));
        hmac::sign(
            key,
            format!("{address} {}:{}", given.user, given.password).as_bytes(),
        )
        .as_ref()
        .to_vec()
    }
}
