//! The settings by which a controller decides, and the replication defaults that follow from the number of peers.

use super::{GROUP_NUMBERS, GroupNumber, NodeConfig, Settings};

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

impl NodeConfig {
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
