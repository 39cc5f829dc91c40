//! The users who log in with a password, and the credential of each for each mechanism.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::sasl::scram::{Credential, Mechanism};
use crate::protocol::wire::Secret;

pub const MAX_USERS: usize = 10_000;
pub const MAX_USER_NAME_BYTES: usize = 255;
pub const MAX_SALT_BYTES: usize = 256;

/// Copies share their unchanged users.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Users {
    by_name: BTreeMap<Arc<str>, Arc<BTreeMap<Mechanism, Credential>>>,
    /// What the [decoys](super::decoy) come from. A cluster gets it with version 2 of its protocol.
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

    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.by_name.keys().map(|name| &**name)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, Mechanism, &Credential)> {
        self.by_name.iter().flat_map(|(name, credentials)| {
            credentials.iter().map(move |(&mechanism, credential)| (&**name, mechanism, credential))
        })
    }

    /// A user goes with its last credential.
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
