//! The two ids of a cluster: the random one that nodes compare, and the one that its operator may have given it.

use std::fmt;

use crate::protocol::ids::Uuid;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClusterIdentity {
    /// The id that the founder drew, or `Uuid::NONE` on a node that has no cluster yet.
    pub id: Uuid,
    /// The founder's `--cluster-id`. Many clusters share the id of an example file, so this cannot tell them apart.
    pub given: Option<Uuid>,
}

impl ClusterIdentity {
    /// Returns the id that clients are told, and that a node's `--cluster-id` must match.
    pub fn reported(self) -> Uuid {
        self.given.unwrap_or(self.id)
    }
}

impl fmt::Display for ClusterIdentity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.given {
            Some(given) => write!(f, "{given} (founded as {})", self.id),
            None => write!(f, "{}", self.id),
        }
    }
}
