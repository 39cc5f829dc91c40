//! Reads the settings that describe a KRaft cluster: the node's roles, the voters, and the listeners between nodes.

use super::{ConfigFile, ConfigFileError, Origin, Property};
use crate::protocol::ids::NodeId;

pub(super) const VOTERS: &str = "controller.quorum.voters";
pub(super) const BOOTSTRAP_SERVERS: &str = "controller.quorum.bootstrap.servers";
const ROLES: &str = "process.roles";
const INTER_BROKER_LISTENER: &str = "inter.broker.listener.name";
pub(super) const SETTINGS: [&str; 4] = [VOTERS, BOOTSTRAP_SERVERS, ROLES, INTER_BROKER_LISTENER];
const MIN_ISR: &str = "min.insync.replicas";
/// The settings that count copies of a record.
const COPY_COUNTS: [&str; 4] = [
    "default.replication.factor",
    MIN_ISR,
    "offsets.topic.replication.factor",
    "transaction.state.log.replication.factor",
];

/// The value of `process.roles`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Roles {
    /// Both roles, or no such setting.
    Both,
    BrokerOnly,
}

impl ConfigFile {
    /// Fails for a node that is only a controller. Run as a full node, it would be given partitions although clients
    /// have no way to reach it.
    pub fn roles(&self) -> Result<Roles, ConfigFileError> {
        let Some(roles) = self.get(ROLES) else {
            return Ok(Roles::Both);
        };
        let has = |role: &str| roles.items().any(|item| item.eq_ignore_ascii_case(role));
        let known = usize::from(has("broker")) + usize::from(has("controller"));
        match (has("broker"), has("controller")) {
            _ if roles.items().count() > known => Err(roles.invalid("expected broker, controller or both")),
            (true, true) => Ok(Roles::Both),
            (true, false) => Ok(Roles::BrokerOnly),
            (false, _) => Err(roles.invalid(format_args!(
                "Raudal's voters have both roles; give this node broker,controller and a listener for clients, or \
                 remove it and list brokers in {VOTERS}"
            ))),
        }
    }

    pub fn voters(&self) -> Option<&Property> {
        self.get(VOTERS)
    }

    pub fn bootstrap_servers(&self) -> Option<&Property> {
        self.get(BOOTSTRAP_SERVERS)
    }

    /// Returns whether the voters are this node alone. The file's own id counts too, since `--node-id` may replace it.
    pub fn is_only_voter(&self, node: NodeId) -> bool {
        let voters: Vec<_> = self.voters().into_iter().flat_map(Property::items).collect();
        let [only] = voters[..] else {
            return false;
        };
        let in_file = self.get("node.id").or(self.get("broker.id"));
        only.split_once('@')
            .is_some_and(|(id, _)| id == node.to_string() || in_file.is_some_and(|own| own.value == id))
    }

    /// Returns the entry `listeners`, with just the `HOST:PORT` of the first controller listener as its value.
    pub fn controller_listener(&self) -> Option<Property> {
        let listeners = self.get("listeners")?;
        let address = self
            .get("controller.listener.names")?
            .items()
            .find_map(|controller| {
                let mut named = listeners.items().filter_map(|item| item.split_once("://"));
                named.find_map(|(name, address)| name.eq_ignore_ascii_case(controller).then_some(address))
            })?;
        Some(listeners.with_value(address))
    }

    /// Returns the name of the listener on which Kafka's brokers reach each other, in upper case.
    pub fn inter_broker_listener(&self) -> String {
        let named = self
            .get(INTER_BROKER_LISTENER)
            .or(self.get("security.inter.broker.protocol"));
        named.map_or("PLAINTEXT".to_owned(), |entry| entry.value.to_ascii_uppercase())
    }

    /// Returns whether a controller listener or the inter-broker listener has TLS or SASL. The cluster port does the
    /// work of both, so it must not be less protected.
    pub fn protects_listeners_between_nodes(&self) -> bool {
        let items = |name| self.get(name).into_iter().flat_map(Property::items);
        let mut names = items("controller.listener.names").chain(items(INTER_BROKER_LISTENER));
        names.any(|name| {
            let protocol = items("listener.security.protocol.map")
                .filter_map(|entry| entry.split_once(':'))
                .find(|(mapped, _)| mapped.trim().eq_ignore_ascii_case(name))
                .map_or(name, |(_, protocol)| protocol.trim());
            ["SSL", "SASL_PLAINTEXT", "SASL_SSL"].contains(&protocol.to_ascii_uppercase().as_str())
        })
    }

    /// Returns the entries that were written for Kafka and ask for more than one copy of a record.
    pub fn entries_asking_for_copies(&self) -> impl Iterator<Item = &Property> {
        let entries = COPY_COUNTS.iter().filter_map(|name| self.assigned.get(name));
        entries.filter(|entry| {
            matches!(entry.origin, Origin::File | Origin::KafkaVariable)
                && entry.value.parse().is_ok_and(|copies: i64| copies > 1)
        })
    }

    /// Fails if `min.insync.replicas` promises several copies. Call this if nothing describes a cluster, as in a file
    /// for ZooKeeper. The node would otherwise acknowledge records that it alone holds.
    pub fn check_one_copy_suffices(&self) -> Result<(), ConfigFileError> {
        match self.entries_asking_for_copies().find(|entry| entry.name == MIN_ISR) {
            Some(entry) => Err(entry.invalid(format_args!(
                "a node alone keeps one copy; name the cluster's voters in {VOTERS} or --peers, or remove the line"
            ))),
            None => Ok(()),
        }
    }
}
