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
    /// The hashes of each user's password, in both its [`readings`].
    /// Hashes all have one length, so comparing them does not reveal a password's.
    hashes: Arc<BTreeMap<String, [Secret; 2]>>,
}

impl JaasUsers {
    /// Collects the users in the entries of a `PlainLoginModule`. If two entries name a user, the first counts.
    pub fn new<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Self {
        let mut hashes = BTreeMap::new();
        for (option, password) in entries.into_iter().flat_map(|entry| &entry.options) {
            if let Some(name) = option.strip_prefix(USER_OPTION_PREFIX) {
                let hash = |password: String| Secret(digest(&SHA256, password.as_bytes()).as_ref().to_vec());
                hashes
                    .entry(name.to_owned())
                    .or_insert(readings(password).map(hash));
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
        let expected = self.hashes.get(name);
        let [first, second] =
            expected.map_or([NO_HASH; 2], |hashes| hashes.each_ref().map(|hash| &hash.0[..]));
        let hash = digest(&SHA256, password);
        let matches = bool::from(hash.as_ref().ct_eq(first) | hash.as_ref().ct_eq(second));
        matches && !name.is_empty() && !password.is_empty()
    }
}

/// Returns the password as it is, and as Java reads it from a properties file that was saved as UTF-8. Java takes each
/// byte for a letter of Latin-1. Kafka and its Java clients make the same mistake and so agree, and those clients must
/// still get in here.
fn readings(password: &str) -> [String; 2] {
    [
        password.to_owned(),
        encoding_rs::mem::decode_latin1(password.as_bytes()).into_owned(),
    ]
}
