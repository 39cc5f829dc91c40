//! Remembers which user a connection has logged in as, so that the connection can be closed when that user is deleted.

use std::cell::{Cell, RefCell};

use super::users::Users;

/// The reason that is logged when a connection is closed because its user was deleted.
pub const USER_DELETED: &str = "its user has been deleted";

/// The link between one connection and its user in the metadata.
#[derive(Default)]
pub struct UserSession {
    /// The user's name. This is `None` until a SASL login, and after a login that the metadata had no part in: with
    /// a token, as a JAAS user, or as the [`BootstrapUser`](super::policy::BootstrapUser).
    stored_user: RefCell<Option<String>>,
    /// Whether the connection is waiting for its own AlterUserScramCredentials. A user that deletes itself must still
    /// get the reply, so `broker/server/user_changes.rs` leaves the connection open meanwhile. The request's handler
    /// has it closed after the reply instead.
    pub is_changing_users: Cell<bool>,
}

impl UserSession {
    /// Records a successful login. `stored_user` is the user's name if its password is in the metadata.
    pub fn begin(&self, stored_user: Option<&str>) {
        self.stored_user.replace(stored_user.map(str::to_owned));
    }

    pub fn is_user_deleted(&self, users: &Users) -> bool {
        self.stored_user
            .borrow()
            .as_ref()
            .is_some_and(|user| !users.contains(user))
    }
}
