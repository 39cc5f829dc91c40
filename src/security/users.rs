//! The users who log in with a password, and their SCRAM credentials.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::sasl::scram::{Credential, Mechanism};
use crate::protocol::wire::Secret;

pub const MAX_USERS: usize = 10_000;
pub const MAX_USER_NAME_BYTES: usize = 255;
pub const MAX_SALT_BYTES: usize = 256;

/// The users in the metadata. A clone shares the users that have not changed with the original.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Users {
    by_name: BTreeMap<Arc<str>, Arc<BTreeMap<Mechanism, Credential>>>,
    /// The key from which [decoy credentials](super::decoy) are derived. A cluster has none until its
    /// `ProtocolVersion`, the counterpart of Kafka's `metadata.version`, has reached 2.
    pub decoy_key: Option<Secret>,
}

impl Users {
    pub fn credential(&self, name: &str, mechanism: Mechanism) -> Option<&Credential> {
        self.by_name.get(name)?.get(&mechanism)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    pub fn len(&self) -> usize {
        self.by_name.len()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.by_name.keys().map(|name| &**name)
    }

    /// Returns every credential, with the name of its user and its mechanism.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Mechanism, &Credential)> {
        self.by_name.iter().flat_map(|(name, credentials)| {
            credentials
                .iter()
                .map(move |(&mechanism, credential)| (&**name, mechanism, credential))
        })
    }

    /// Sets a user's credential for one mechanism, or removes it if `credential` is `None`. Removing the last one
    /// removes the user.
    pub fn set(&mut self, name: &str, mechanism: Mechanism, credential: Option<Credential>) {
        let credentials = Arc::make_mut(self.by_name.entry(name.into()).or_default());
        match credential {
            Some(credential) => credentials.insert(mechanism, credential),
            None => credentials.remove(&mechanism),
        };
        if credentials.is_empty() {
            self.by_name.remove(name);
        }
    }
}
