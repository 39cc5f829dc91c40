//! The address of a node, and the replication defaults that follow from the number of peers.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use super::{GROUP_NUMBERS, GroupNumber, NodeConfig, Settings};
use crate::protocol::ids::ShardId;
use crate::protocol::wire::structs;

/// The highest default replication factor, however many peers there are.
const MAX_DEFAULT_FACTOR: usize = 3;
/// The settings by which the controller creates, deletes and replicates topics.
const CONTROLLER_SETTINGS: [&str; 13] = [
    "auto.leader.rebalance.enable",
    "default.replication.factor",
    "delete.topic.enable",
    "min.insync.replicas",
    "num.partitions",
    "offsets.topic.num.partitions",
    "offsets.topic.replication.factor",
    "offsets.topic.segment.bytes",
    "raudal.max.partitions",
    "transaction.state.log.num.partitions",
    "transaction.state.log.replication.factor",
    "transaction.state.log.segment.bytes",
    "unclean.leader.election.enable",
];

/// Returns whether the controller decides by this broker setting. Besides [`CONTROLLER_SETTINGS`], it needs the defaults
/// and ranges of the group settings.
fn is_for_controller(name: &str) -> bool {
    let is_for_groups =
        |number: &GroupNumber| number.broker_name == name || number.bound_names().iter().any(|it| it == name);
    CONTROLLER_SETTINGS.contains(&name) || GROUP_NUMBERS.iter().any(is_for_groups)
}

structs! {
    /// A host name or IP address, with a port.
    #[derive(Eq, PartialOrd, Ord)]
    Address {
        /// The host. An IPv6 address is stored without brackets.
        host: String,
        port: u16,
    }
}

/// Compares two host names as DNS does, without regard to case or a final dot.
pub fn is_same_host(first: &str, second: &str) -> bool {
    first
        .trim_end_matches('.')
        .eq_ignore_ascii_case(second.trim_end_matches('.'))
}

impl Address {
    /// Returns the address in a form that is equal for all of its spellings. No name is looked up.
    pub fn canonical(&self) -> Self {
        let host = match self.ip() {
            Some(ip) => ip.to_string(),
            None => self.host.trim_end_matches('.').to_ascii_lowercase(),
        };
        Self {
            host,
            port: self.port,
        }
    }

    pub fn is_loopback(&self) -> bool {
        self.ip().is_some_and(|ip| ip.is_loopback())
    }

    /// Returns the host's IP address, if that is known without a lookup.
    fn ip(&self) -> Option<IpAddr> {
        if is_same_host(&self.host, "localhost") {
            return Some(Ipv4Addr::LOCALHOST.into());
        }
        self.host.parse().ok().map(|ip: IpAddr| ip.to_canonical())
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

    /// Returns the indexes of the listeners for which `shard` has a listening socket.
    pub fn listeners_accepting_on(&self, shard: ShardId) -> impl Iterator<Item = usize> {
        let listeners = self.security.listeners.iter().enumerate();
        listeners
            .filter(move |(_, listener)| shard == ShardId(0) || !self.shared_ports.contains(&listener.name))
            .map(|(index, _)| index)
    }

    /// Notes which of the controller's settings the operator has given, and raises the defaults of the others to suit
    /// the cluster's size.
    ///
    /// The size is the number of nodes in `--peers`, whether or not they are up. Otherwise a topic that is created
    /// while the cluster is still starting would get too few replicas. A node that is only a controller counts the
    /// brokers instead, each time that it decides.
    pub fn apply_cluster_defaults(&mut self) {
        if self.is_standalone() || self.is_controller_only {
            return;
        }
        let given = Settings::ALL
            .iter()
            .filter(|setting| is_for_controller(setting.name) && self.settings.is_given(setting.name));
        self.controller_settings = given
            .map(|setting| (setting.name.to_owned(), setting.text_in(&self.settings)))
            .collect();
        self.settings.apply_cluster_defaults(self.peers.len());
    }
}

impl Settings {
    /// Raises the default replication factors and `min.insync.replicas` to suit a cluster of so many nodes, except for
    /// those that have been set.
    pub fn apply_cluster_defaults(&mut self, nodes: usize) {
        let factor = nodes.min(MAX_DEFAULT_FACTOR);
        let min_isr = if factor == MAX_DEFAULT_FACTOR { 2 } else { 1 };
        let defaults = [
            ("default.replication.factor", factor),
            ("offsets.topic.replication.factor", factor),
            ("transaction.state.log.replication.factor", factor),
            ("min.insync.replicas", min_isr),
        ];
        for (name, value) in defaults {
            if value > 1 && !self.is_given(name) {
                self.set(name, &value.to_string()).expect("the value is in range");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_names_compare_without_case_or_a_final_dot() {
        assert!(is_same_host("B1.Example.com", "b1.example.com."));
        assert!(!is_same_host("b1.example.com", "b1001.example.com"));
    }
}
