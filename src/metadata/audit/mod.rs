//! The audit trail, which records who made each administrative change, when, and with which old and new values.
//!
//! Its entries are metadata records. The controller derives those of a metadata change from the change's own records
//! (`subjects.rs`), and commits both in one entry of the metadata log. Any other change is recorded before it is made.

mod filter;
mod subjects;
mod text;
mod trail;

use std::collections::BTreeMap;

pub use filter::Filter;
pub(super) use subjects::changes_between;
pub use text::log_change;
pub use trail::{AuditTrail, MAX_TRAIL_BYTES};

use crate::protocol::ids::NodeId;
use crate::protocol::wire::structs;
use crate::security::coded::coded;

/// The most that is kept of a name or a value.
const MAX_TEXT_BYTES: usize = 1024;
/// The most that the fields of one change may take, which is enough for the offsets of 1,000 partitions.
const MAX_FIELDS_BYTES: usize = 160 << 10;
/// The estimated memory of a change and of a field, apart from their text.
const CHANGE_BYTES: usize = 384;
const FIELD_BYTES: usize = 96;

coded!(
    /// The kind of thing that was changed.
    Kind, "kind of changed resource" {
        Topic = 0 "topic",
        Group = 1 "group",
        Acl = 2 "acl",
        User = 3 "user",
        Quota = 4 "quota",
        Node = 5 "node",
        Cluster = 6 "cluster",
    }
);

coded!(Action, "audited action" {
    Create = 0 "create",
    Alter = 1 "alter",
    Delete = 2 "delete",
    Reassign = 3 "reassign",
    Elect = 4 "elect",
    DeleteRecords = 5 "delete-records",
    MoveLogDir = 6 "move-log-dir",
    ResetOffsets = 7 "reset-offsets",
    DeleteOffsets = 8 "delete-offsets",
    SetLogLevel = 9 "set-log-level",
    ChangeQuorum = 10 "change-quorum",
    Recover = 11 "recover",
    CommitOffsets = 12 "commit-offsets",
});

structs! {
    /// One entry of the audit trail. As a metadata record, it needs protocol version 2.
    AuditEntry {
        /// The entry's number. The first is 1, and each is one more than the last.
        id: u64,
        /// The time by the controller's clock.
        time_ms: i64,
        origin: Origin,
        change: Change,
    }
    /// Who asked for a change.
    Origin {
        /// A client's principal, or `Node:ID` for a change that a node made by itself.
        principal: String,
        /// The client's IP address. This and the other fields are empty if no client asked.
        address: String,
        client_id: String,
        /// The name of the request's API.
        request: String,
    }
    /// What happened to one resource. It must never hold a secret.
    Change {
        kind: Kind,
        name: String,
        action: Action,
        fields: Vec<FieldChange>,
        /// The number of further fields, for which there was no room.
        omitted_fields: u32,
        /// An error, if this entry says that the change in an earlier entry may not have been made.
        failure: Option<String>,
    }
    /// A value before and after a change. `None` stands for a value that is not set.
    FieldChange { name: String, old: Option<String>, new: Option<String> }
}

/// Returns the text, cut to [`MAX_TEXT_BYTES`] and marked if it is longer.
fn shortened(text: impl ToString) -> String {
    let text = text.to_string();
    if text.len() <= MAX_TEXT_BYTES {
        return text;
    }
    format!("{}…", &text[..text.floor_char_boundary(MAX_TEXT_BYTES)])
}

impl Origin {
    pub fn of_client(principal: &str, address: impl ToString, client_id: &str, request: &str) -> Self {
        Self {
            principal: shortened(principal),
            address: address.to_string(),
            client_id: shortened(client_id),
            request: request.to_owned(),
        }
    }

    pub fn of_node(node: NodeId) -> Self {
        Self {
            principal: format!("Node:{node}"),
            ..Self::default()
        }
    }
}

impl FieldChange {
    pub fn new(name: impl ToString, old: Option<impl ToString>, new: Option<impl ToString>) -> Self {
        Self {
            name: shortened(name),
            old: old.map(shortened),
            new: new.map(shortened),
        }
    }

    fn size_bytes(&self) -> usize {
        let values = self.old.iter().chain(&self.new);
        FIELD_BYTES + self.name.len() + values.map(String::len).sum::<usize>()
    }
}

impl Change {
    pub fn new(kind: Kind, name: impl ToString, action: Action) -> Self {
        Self {
            kind,
            name: shortened(name),
            action,
            ..Self::default()
        }
    }

    /// Gives the change as many of `fields` as it has room for, and counts the others.
    pub fn with_fields(mut self, fields: impl IntoIterator<Item = FieldChange>) -> Self {
        let mut size_bytes = 0;
        for field in fields {
            size_bytes += field.size_bytes();
            if size_bytes <= MAX_FIELDS_BYTES {
                self.fields.push(field);
            } else {
                self.omitted_fields += 1;
            }
        }
        self
    }

    /// Returns one change for each resource that `fields` name.
    pub fn for_each_name<'a>(
        kind: Kind,
        action: Action,
        fields: impl IntoIterator<Item = (&'a str, FieldChange)>,
    ) -> Vec<Self> {
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for (name, field) in fields {
            by_name.entry(name).or_default().push(field);
        }
        let change = |(name, fields): (&str, Vec<_>)| Self::new(kind, name, action).with_fields(fields);
        by_name.into_iter().map(change).collect()
    }

    /// Returns the change, unless it has no fields.
    pub fn unless_empty(self) -> Option<Self> {
        (!self.fields.is_empty()).then_some(self)
    }

    /// Returns an estimate of the memory that the change takes.
    pub fn size_bytes(&self) -> usize {
        CHANGE_BYTES + self.name.len() + self.fields.iter().map(FieldChange::size_bytes).sum::<usize>()
    }
}

impl AuditEntry {
    /// Returns an estimate of the memory that the entry takes.
    pub fn size_bytes(&self) -> usize {
        self.change.size_bytes() + self.origin.principal.len() + self.origin.client_id.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_is_bounded_and_says_what_it_leaves_out() {
        let field = |index| FieldChange::new(format!("orders-{index}"), Some(i64::MAX), Some(i64::MAX));
        let change = Change::new(Kind::Group, "é".repeat(5000), Action::ResetOffsets);
        let change = change.with_fields((0..5000).map(field));
        assert_eq!(change.name, "é".repeat(512) + "…");
        assert_eq!(change.fields.len() + change.omitted_fields as usize, 5000);
        assert!((1000..1200).contains(&change.fields.len()));
    }
}
