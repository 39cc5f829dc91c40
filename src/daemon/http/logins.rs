//! Checks passwords: off the HTTP thread, one at a time, and not again while the users stay the same.

use std::cell::{OnceCell, RefCell};
use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use ring::hmac;
use ring::rand::SystemRandom;
use tokio::task::spawn_blocking;

use super::access::Refusal;
use crate::config::NodeConfig;
use crate::runtime::env::{Lock, TaskLimit};
use crate::security::users::Users;

/// No password is checked for this long after a wrong one. Remembered ones go on working.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);
const MAX_REMEMBERED: usize = 64;
/// Guesses must leave connections for those who have logged in.
const MAX_WAITING: usize = 8;
const MAX_LOGGED_BYTES: usize = 128;

#[derive(Clone)]
pub struct Password {
    pub user: String,
    pub password: String,
}

#[derive(Default)]
pub struct Logins {
    key: OnceCell<hmac::Key>,
    /// Keyed hashes of what was right for these users, the newest first. Each holds for one address, so
    /// that others cannot try their guesses against it at full speed.
    remembered: RefCell<(Arc<Users>, VecDeque<Vec<u8>>)>,
    turn: Lock,
    waiting: TaskLimit<MAX_WAITING>,
}

impl Logins {
    pub async fn check(
        &self,
        config: &Arc<NodeConfig>,
        users: &Arc<Users>,
        given: &Password,
        address: IpAddr,
    ) -> Result<bool, Refusal> {
        let generate = || hmac::Key::generate(hmac::HMAC_SHA256, &SystemRandom::new());
        let key = self.key.get_or_init(|| generate().expect("the kernel gives random bytes"));
        let token = hmac::sign(key, format!("{address} {}:{}", given.user, given.password).as_bytes())
            .as_ref()
            .to_vec();
        let is_remembered = || {
            let (of, tokens) = &*self.remembered.borrow();
            Arc::ptr_eq(of, users) && tokens.contains(&token)
        };
        if is_remembered() {
            return Ok(true);
        } else if self.waiting.is_full() {
            tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            return Err(Refusal::new(StatusCode::TOO_MANY_REQUESTS, "too many logins at once"));
        }
        let _slot = self.waiting.take_slot();
        let _turn = self.turn.acquire().await;
        if is_remembered() {
            return Ok(true);
        }
        let config = config.clone();
        let known = users.clone();
        let Password { user, password } = given.clone();
        let checked =
            spawn_blocking(move || config.security.check_password(&known, &user, password.as_bytes()));
        if !checked.await.unwrap_or(false) {
            let user = &given.user[..given.user.floor_char_boundary(MAX_LOGGED_BYTES)];
            tracing::warn!(%address, user, "refused an HTTP login");
            tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            return Ok(false);
        }
        let (of, tokens) = &mut *self.remembered.borrow_mut();
        if !Arc::ptr_eq(of, users) {
            (*of, *tokens) = (users.clone(), VecDeque::new());
        }
        tokens.truncate(MAX_REMEMBERED - 1);
        tokens.push_front(token);
        Ok(true)
    }
}
