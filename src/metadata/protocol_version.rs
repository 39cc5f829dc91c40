//! The version of the protocol between nodes, which covers their messages and the metadata records.

use std::fmt;

use crate::protocol::wire::{DecodeError, Reader, Wire, Writer};

/// The counterpart of Kafka's `metadata.version`.
///
/// A message or record that a version adds may be used only once [`super::Image::protocol_version`] has reached that
/// version. A new tagged field needs no new version if older nodes can safely skip it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProtocolVersion(pub u16);

impl ProtocolVersion {
    /// The first version. Nodes that speak only this version send no version number, and their metadata holds none.
    pub const FIRST: Self = Self(1);
    /// From this version on, leaders need a lease, and planned changes of leader wait for a handover.
    pub const LEASES: Self = Self(2);
    /// From this version on, there are other quotas than byte rates.
    pub const ALL_QUOTAS: Self = Self(2);
    /// From this version on, topics may be tiered.
    pub const TIERING: Self = Self(2);
    /// From this version on, topics can be restored from a backup.
    pub const RESTORES: Self = Self(2);
    /// From this version on, nodes can be cordoned.
    pub const CORDONS: Self = Self(2);
    /// From this version on, the metadata holds an audit trail.
    pub const AUDIT_TRAIL: Self = Self(2);
    /// From this version on, there are share groups, and groups have settings.
    pub const SHARE_GROUPS: Self = Self(2);
    /// From this version on, shards answer the requests for the dashboard's records and for one group's details.
    pub const BROWSING: Self = Self(2);
    /// The highest version that this release speaks. Version 2 adds [`super::ProtocolUpgrade`] and [`super::DecoyKey`].
    pub const NEWEST: Self = Self(2);
}

impl Default for ProtocolVersion {
    fn default() -> Self {
        Self::FIRST
    }
}

impl fmt::Display for ProtocolVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Wire for ProtocolVersion {
    fn read(&mut self, from: &mut Reader<'_>) -> Result<(), DecodeError> {
        self.0.read(from)
    }

    fn write(&self, to: &mut Writer<'_>) {
        self.0.write(to);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metadata::{Image, ProtocolUpgrade, Record};

    fn upgrade(version: u16) -> Record {
        ProtocolUpgrade {
            version: ProtocolVersion(version),
        }
        .into()
    }

    #[test]
    fn a_snapshot_holds_the_version_only_once_it_has_been_raised() {
        let mut image = Image::default();
        assert!(
            !image
                .snapshot_records()
                .iter()
                .any(|record| matches!(record, Record::ProtocolUpgrade(_)))
        );

        image.replay(&upgrade(2)).unwrap();
        let mut restored = Image::default();
        image
            .snapshot_records()
            .iter()
            .for_each(|record| restored.replay(record).unwrap());
        assert_eq!(restored.protocol_version, ProtocolVersion(2));
    }

    #[test]
    fn the_version_never_falls() {
        let mut image = Image::default();
        image.replay(&upgrade(2)).unwrap();
        assert!(image.replay(&upgrade(1)).is_err());
        assert_eq!(image.protocol_version, ProtocolVersion(2));
    }
}
