//! Where the nodes of a cluster are, and the defaults that follow from how many there are.

use std::fmt;

use super::NodeConfig;
use crate::protocol::wire::structs;

/// The most copies that anything gets unless it asks for more.
const DEFAULT_FACTOR: usize = 3;

structs! {
    #[derive(Eq, PartialOrd, Ord)]
    Address {
        /// An IPv6 address has no brackets here.
        host: String,
        port: u16,
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

impl NodeConfig {
    pub fn is_standalone(&self) -> bool {
        self.peers.is_empty()
    }

    /// Counts the nodes in `--peers`, up or not, so that an early client cannot get fewer copies.
    pub fn apply_cluster_defaults(&mut self) {
        let factor = self.peers.len().min(DEFAULT_FACTOR);
        let min_in_sync = if factor == DEFAULT_FACTOR { 2 } else { 1 };
        let defaults = [
            ("default.replication.factor", factor),
            ("offsets.topic.replication.factor", factor),
            ("transaction.state.log.replication.factor", factor),
            ("min.insync.replicas", min_in_sync),
        ];
        for (name, value) in defaults {
            if value > 1 && !self.settings.is_given(name) {
                self.settings.set(name, &value.to_string()).expect("the value is in range");
            }
        }
    }
}
