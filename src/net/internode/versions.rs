//! The protocol versions that a node offers in a greeting, and the check that two nodes share one.

use std::fmt;

use crate::metadata::{Image, ProtocolVersion};
use crate::protocol::wire::structs;

structs! {
    /// An inclusive range of protocol versions. The default stands for a node so old that it sends no range.
    #[derive(Copy)]
    VersionRange { lowest: ProtocolVersion, highest: ProtocolVersion }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum VersionMismatch {
    #[error(
        "it speaks protocol {theirs}, but this node and its cluster need {ours}; upgrade Raudal on that node"
    )]
    PeerIsTooOld {
        ours: VersionRange,
        theirs: VersionRange,
    },
    #[error(
        "it and its cluster need protocol {theirs}, but this node speaks {ours}; upgrade Raudal on this node"
    )]
    PeerIsTooNew {
        ours: VersionRange,
        theirs: VersionRange,
    },
}

impl VersionRange {
    /// Returns the versions to offer. The range starts at the cluster's current version, which keeps out the nodes that
    /// are too old for the cluster.
    pub fn offered_with(image: &Image) -> Self {
        Self {
            lowest: image.protocol_version,
            highest: ProtocolVersion::NEWEST,
        }
    }

    /// Fails unless the two ranges have a version in common.
    pub fn check_overlap(self, theirs: Self) -> Result<(), VersionMismatch> {
        if theirs.highest < self.lowest {
            Err(VersionMismatch::PeerIsTooOld { ours: self, theirs })
        } else if theirs.lowest > self.highest {
            Err(VersionMismatch::PeerIsTooNew { ours: self, theirs })
        } else {
            Ok(())
        }
    }
}

impl fmt::Display for VersionRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { lowest, highest } = self;
        if lowest == highest {
            write!(f, "version {lowest}")
        } else {
            write!(f, "versions {lowest} to {highest}")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range(lowest: u16, highest: u16) -> VersionRange {
        VersionRange {
            lowest: ProtocolVersion(lowest),
            highest: ProtocolVersion(highest),
        }
    }

    #[test]
    fn one_common_version_is_enough() {
        for theirs in [VersionRange::default(), range(1, 2), range(2, 2), range(2, 5)] {
            assert_eq!(range(1, 2).check_overlap(theirs), Ok(()));
            assert_eq!(theirs.check_overlap(range(1, 2)), Ok(()));
        }
    }

    #[test]
    fn a_mismatch_names_both_ranges_and_the_node_to_upgrade() {
        assert_eq!(
            range(2, 3)
                .check_overlap(VersionRange::default())
                .unwrap_err()
                .to_string(),
            "it speaks protocol version 1, but this node and its cluster need versions 2 to 3; upgrade Raudal on that node"
        );
        assert_eq!(
            range(1, 2).check_overlap(range(3, 3)).unwrap_err().to_string(),
            "it and its cluster need protocol version 3, but this node speaks versions 1 to 2; upgrade Raudal on this node"
        );
    }
}
