//! Selects entries of the audit trail.

use super::{Action, AuditEntry, Kind};
use crate::protocol::wire::structs;

structs! {
    /// The conditions that an entry must all meet. An empty list or `None` sets no condition.
    Filter {
        since_ms: Option<i64>,
        /// The first time that is too late.
        until_ms: Option<i64>,
        principals: Vec<String>,
        kinds: Vec<Kind>,
        names: Vec<String>,
        actions: Vec<Action>,
    }
}

impl Filter {
    pub fn matches(&self, entry: &AuditEntry) -> bool {
        fn allows<T: PartialEq>(allowed: &[T], value: &T) -> bool {
            allowed.is_empty() || allowed.contains(value)
        }
        self.since_ms.is_none_or(|since_ms| entry.time_ms >= since_ms)
            && self.until_ms.is_none_or(|until_ms| entry.time_ms < until_ms)
            && allows(&self.principals, &entry.origin.principal)
            && allows(&self.kinds, &entry.change.kind)
            && allows(&self.names, &entry.change.name)
            && allows(&self.actions, &entry.change.action)
    }

    /// Returns the number of values in the lists, with each of which every entry may have to be compared.
    pub fn value_count(&self) -> usize {
        self.principals.len() + self.kinds.len() + self.names.len() + self.actions.len()
    }
}
