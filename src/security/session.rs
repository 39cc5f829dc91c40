//! Ties a connection to the stored user that it has logged in as, so that it ends when that user is deleted.

use std::cell::{Cell, RefCell};

use super::users::Users;

pub const USER_DELETED: &str = "its user has been deleted";

#[derive(Default)]
pub struct Session {
    /// Unset before a login, and for the superuser whose password is in a file.
    stored_user: RefCell<Option<String>>,
    /// A user that deletes itself still gets the reply, so that request ends the connection by itself.
    pub is_changing_users: Cell<bool>,
}

impl Session {
    pub fn begin(&self, user: &str, users: &Users) {
        self.stored_user.replace(users.contains(user).then(|| user.to_owned()));
    }

    pub fn is_user_deleted(&self, users: &Users) -> bool {
        self.stored_user.borrow().as_ref().is_some_and(|user| !users.contains(user))
    }
}
