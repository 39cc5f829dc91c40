//! The users that a listener's JAAS configuration names for PLAIN, as `user_NAME="PASSWORD"`.

use std::collections::BTreeMap;
use std::sync::Arc;

use ring::digest::{SHA256, SHA256_OUTPUT_LEN, digest};
use subtle::ConstantTimeEq;

use super::jaas::Entry;
use crate::protocol::wire::Secret;

const USER_OPTION_PREFIX: &str = "user_";

/// The users of one listener. They are not in the metadata, and do not change while the node runs. A clone
/// shares them with the original.
#[derive(Clone, Debug, Default)]
pub struct JaasUsers {
    /// The hash of each user's password. Hashes all have one length, so comparing them does not reveal a password's.
    hashes: Arc<BTreeMap<String, Secret>>,
}

impl JaasUsers {
    /// Collects the users in the entries of a `PlainLoginModule`. If two entries name a user, the first counts.
    pub fn new<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Self {
        let mut hashes = BTreeMap::new();
        for (option, password) in entries.into_iter().flat_map(|entry| &entry.options) {
            if let Some(name) = option.strip_prefix(USER_OPTION_PREFIX) {
                let hash = Secret(digest(&SHA256, password.as_bytes()).as_ref().to_vec());
                hashes.entry(name.to_owned()).or_insert(hash);
            }
        }
        Self {
            hashes: Arc::new(hashes),
        }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.hashes.contains_key(name)
    }

    /// Returns whether `name` is a user with this password. An unknown name takes the same steps as a known one.
    ///
    /// As in Kafka, an empty name or password is never right. A variable that was left unset would otherwise make an
    /// account that is open to everyone.
    pub fn check_password(&self, name: &str, password: &[u8]) -> bool {
        const NO_HASH: &[u8] = &[0; SHA256_OUTPUT_LEN];
        let expected = self.hashes.get(name).map_or(NO_HASH, |hash| &hash.0[..]);
        let matches = bool::from(digest(&SHA256, password).as_ref().ct_eq(expected));
        matches && !name.is_empty() && !password.is_empty()
    }
}
