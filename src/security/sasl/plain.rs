//! SASL PLAIN (RFC 4616). The client sends its user name and password in one message, and the server's reply is empty.

use std::fmt;
use std::hint::black_box;

use super::jaas_users::JaasUsers;
use crate::security::policy::Policy;
use crate::security::users::Users;

pub const MECHANISM_NAME: &str = "PLAIN";

/// The reasons why a PLAIN login fails. No variant quotes the client's message, so each is safe to log and to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlainError {
    #[error("a PLAIN message has three parts, in UTF-8")]
    Malformed,
    #[error("the authorization id differs from the user name")]
    AuthorizationIdMismatch,
    /// The password is wrong or the user does not exist. The client must not learn which.
    #[error("wrong user name or password")]
    WrongPassword,
}

/// The client's message. It owns its text, so that the password can be checked on another thread.
#[derive(Clone)]
pub struct PlainLogin {
    user: String,
    password: String,
}

impl PlainLogin {
    pub fn new(user: &str, password: &str) -> Self {
        Self {
            user: user.to_owned(),
            password: password.to_owned(),
        }
    }

    /// Parses a message, which is an authorization id, a user name and a password, separated by NUL bytes. As in Kafka,
    /// a client cannot act as another user, so the authorization id must be empty or equal to the user name.
    pub fn parse(message: &[u8]) -> Result<Self, PlainError> {
        let text = str::from_utf8(message).map_err(|_| PlainError::Malformed)?;
        // A fourth part is enough to show that there are too many.
        let parts: Vec<_> = text.splitn(4, '\0').collect();
        let [authorization_id, user, password] = parts[..] else {
            return Err(PlainError::Malformed);
        };
        if !authorization_id.is_empty() && authorization_id != user {
            return Err(PlainError::AuthorizationIdMismatch);
        }
        Ok(Self::new(user, password))
    }

    /// Returns the message that a client sends, with an empty authorization id.
    pub fn encode(&self) -> Vec<u8> {
        format!("\0{}\0{}", self.user, self.password).into_bytes()
    }

    /// Returns the name that the client claims, which is not proved until [`Self::verify`] has succeeded.
    pub fn user(&self) -> &str {
        &self.user
    }

    /// Checks the password against the listener's JAAS users if they include the user, and otherwise against the user's
    /// SCRAM credentials. This takes milliseconds, so it must not run on a shard.
    pub fn verify(&self, jaas_users: &JaasUsers, policy: &Policy, users: &Users) -> Result<(), PlainError> {
        // Both checks always run, so that the time taken does not reveal who is a JAAS user.
        let password = self.password.as_bytes();
        let matches_jaas = black_box(jaas_users.check_password(&self.user, password));
        let matches_stored = black_box(policy.check_password(users, &self.user, password));
        let is_correct = if jaas_users.contains(&self.user) {
            matches_jaas
        } else {
            matches_stored
        };
        if is_correct {
            Ok(())
        } else {
            Err(PlainError::WrongPassword)
        }
    }
}

/// The password is left out, so that it cannot end up in a log.
impl fmt::Debug for PlainLogin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PlainLogin")
            .field("user", &self.user)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::security::sasl::scram::{Credential, Mechanism};

    #[test]
    fn a_message_has_three_parts_and_may_name_only_its_own_user() {
        let parse = |message: &[u8]| PlainLogin::parse(message).map(|login| login.encode());
        assert_eq!(parse(b"\0bo\0pencil"), Ok(b"\0bo\0pencil".to_vec()));
        assert_eq!(parse(b"bo\0bo\0pencil"), Ok(b"\0bo\0pencil".to_vec()));
        assert_eq!(
            parse(b"admin\0bo\0pencil"),
            Err(PlainError::AuthorizationIdMismatch)
        );
        for malformed in [&b""[..], b"bo\0pencil", b"\0bo\0pencil\0", b"\0bo\0\xff"] {
            assert_eq!(parse(malformed), Err(PlainError::Malformed), "{malformed:?}");
        }
    }

    #[test]
    fn a_wrong_password_and_an_unknown_user_fail_alike() {
        let mut users = Users::default();
        users.set(
            "bo",
            Mechanism::Sha256,
            Some(Credential::from_password(
                Mechanism::Sha256,
                b"pencil",
                b"salt",
                4096,
            )),
        );
        let verify = |user, password| {
            PlainLogin::new(user, password).verify(&JaasUsers::default(), &Policy::default(), &users)
        };
        assert_eq!(verify("bo", "pencil"), Ok(()));
        assert_eq!(verify("bo", "pen"), Err(PlainError::WrongPassword));
        assert_eq!(verify("al", "pencil"), Err(PlainError::WrongPassword));
    }

    #[test]
    fn a_login_prints_no_password() {
        assert!(!format!("{:?}", PlainLogin::new("bo", "pencil")).contains("pencil"));
    }
}
