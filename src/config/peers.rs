//! The address of a node, and the replication defaults that follow from the number of peers.

use std::fmt;

use super::NodeConfig;
use crate::protocol::wire::structs;

/// The highest default replication factor, however many peers there are.
const MAX_DEFAULT_FACTOR: usize = 3;

structs! {
    /// A host name or IP address, with a port.
    #[derive(Eq, PartialOrd, Ord)]
    Address {
        /// The host. An IPv6 address is stored without brackets.
        host: String,
        port: u16,
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}

impl NodeConfig {
    pub fn is_standalone(&self) -> bool {
        self.peers.is_empty()
    }

    /// Raises the default replication factors and `min.insync.replicas` to suit the cluster's size, except for those
    /// that the operator has set.
    ///
    /// The size is the number of nodes in `--peers`, whether or not they are up. Otherwise a topic that is created
    /// while the cluster is still starting would get too few replicas.
    pub fn apply_cluster_defaults(&mut self) {
        let factor = self.peers.len().min(MAX_DEFAULT_FACTOR);
        let min_isr = if factor == MAX_DEFAULT_FACTOR { 2 } else { 1 };
        let defaults = [
            ("default.replication.factor", factor),
            ("offsets.topic.replication.factor", factor),
            ("transaction.state.log.replication.factor", factor),
            ("min.insync.replicas", min_isr),
        ];
        for (name, value) in defaults {
            if value > 1 && !self.settings.is_given(name) {
                self.settings
                    .set(name, &value.to_string())
                    .expect("the value is in range");
            }
        }
    }
}
