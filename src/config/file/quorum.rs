//! Reads the settings that describe a KRaft cluster: the node's roles, the voters, and the listeners between nodes.

use super::{ConfigFile, ConfigFileError, Origin, Property};
use crate::protocol::ids::NodeId;
use crate::security::listener::Protocol;

pub(super) const VOTERS: &str = "controller.quorum.voters";
pub(super) const BOOTSTRAP_SERVERS: &str = "controller.quorum.bootstrap.servers";
const ROLES: &str = "process.roles";
const INTER_BROKER_LISTENER: &str = "inter.broker.listener.name";
const CONTROLLER_MECHANISM: &str = "sasl.mechanism.controller.protocol";
const INTER_BROKER_MECHANISM: &str = "sasl.mechanism.inter.broker.protocol";
pub(super) const HOST_NAME_CHECK: &str = "ssl.endpoint.identification.algorithm";
pub(super) const SETTINGS: [&str; 6] = [
    VOTERS,
    BOOTSTRAP_SERVERS,
    ROLES,
    INTER_BROKER_LISTENER,
    CONTROLLER_MECHANISM,
    INTER_BROKER_MECHANISM,
];
const DEFAULT_FACTOR: &str = "default.replication.factor";
const MIN_ISR: &str = "min.insync.replicas";
/// The settings that count copies of a record.
const COPY_COUNTS: [&str; 4] = [
    DEFAULT_FACTOR,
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
    ControllerOnly,
}

/// A listener on which Kafka's nodes reach each other.
pub struct NodeListener {
    /// The name, in upper case.
    pub name: String,
    pub protocol: Protocol,
    /// Whether the nodes' SASL mechanism on this listener is PLAIN.
    pub uses_plain: bool,
}

impl ConfigFile {
    pub(super) fn roles(&self) -> Result<Roles, ConfigFileError> {
        let Some(roles) = self.get(ROLES) else {
            return Ok(Roles::Both);
        };
        let has = |role: &str| roles.items().any(|item| item.eq_ignore_ascii_case(role));
        let known = usize::from(has("broker")) + usize::from(has("controller"));
        match (has("broker"), has("controller")) {
            _ if roles.items().count() > known => Err(roles.invalid("expected broker, controller or both")),
            (true, true) => Ok(Roles::Both),
            (true, false) => Ok(Roles::BrokerOnly),
            (false, true) => Ok(Roles::ControllerOnly),
            (false, false) => Err(roles.invalid("expected broker, controller or both")),
        }
    }

    /// Returns whether `process.roles` is valid, and gives exactly these roles.
    pub fn has_roles(&self, wanted: Roles) -> bool {
        self.roles().is_ok_and(|roles| roles == wanted)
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

    /// Returns the listener on which Kafka's brokers reach each other.
    pub fn inter_broker_listener(&self) -> NodeListener {
        let named = self
            .get(INTER_BROKER_LISTENER)
            .or(self.get("security.inter.broker.protocol"));
        self.node_listener(
            named.map_or("PLAINTEXT", |entry| &entry.value),
            INTER_BROKER_MECHANISM,
        )
    }

    /// Returns the listener on which Kafka's nodes reach the controllers, if the file names one.
    pub fn listener_of_controllers(&self) -> Option<NodeListener> {
        let name = self.get("controller.listener.names")?.items().next()?;
        Some(self.node_listener(name, CONTROLLER_MECHANISM))
    }

    /// `mechanism` is the setting that gives the listener's SASL mechanism.
    fn node_listener(&self, name: &str, mechanism: &str) -> NodeListener {
        NodeListener {
            name: name.to_ascii_uppercase(),
            protocol: self.protocol_name(name).parse().unwrap_or_default(),
            uses_plain: self
                .get(mechanism)
                .is_some_and(|entry| entry.value.eq_ignore_ascii_case("PLAIN")),
        }
    }

    /// Fails if `listener.security.protocol.map` gives a controller listener an unknown protocol. A misspelt `SSL`
    /// would otherwise be taken for plaintext.
    pub(super) fn check_controller_protocols(&self) -> Result<(), ConfigFileError> {
        let Some(names) = self.get("controller.listener.names") else {
            return Ok(());
        };
        let is_misspelt = |name: &&str| {
            let protocol = self.protocol_name(name);
            protocol != *name && protocol.parse::<Protocol>().is_err()
        };
        names.items().find(is_misspelt).map_or(Ok(()), |name| {
            Err(names.invalid(format_args!(
                "listener.security.protocol.map gives {name} no known protocol"
            )))
        })
    }

    /// Fails if a node with KRaft's roles would serve clients on the listener `CONTROLLER`. The operator most likely
    /// forgot `controller.listener.names`, and that listener rarely has the protection of those for clients.
    pub(super) fn check_controller_listener_is_named(&self) -> Result<(), ConfigFileError> {
        let listeners = self.listeners().unwrap_or_default();
        match listeners.iter().find(|listener| listener.name == "CONTROLLER") {
            Some(listener) if self.get(ROLES).is_some() => Err(listener
                .address
                .invalid("CONTROLLER would serve clients; name it in controller.listener.names")),
            _ => Ok(()),
        }
    }

    /// Fails for a broker that would run alone. Its controller is elsewhere, so each such broker would found a cluster
    /// of its own. Naming it as the only voter with `--set` shows that the operator means that.
    pub fn check_may_run_alone(&self) -> Result<(), ConfigFileError> {
        let is_meant = self.voters().is_some_and(|voters| voters.origin == Origin::Set);
        match self.get(ROLES) {
            Some(roles) if self.has_roles(Roles::BrokerOnly) && !is_meant => {
                Err(roles.invalid(format_args!(
                    "a broker needs another node in {VOTERS}; to run it alone, set {ROLES}=broker,controller"
                )))
            }
            _ => Ok(()),
        }
    }

    /// Returns whether a controller listener or the inter-broker listener has TLS or SASL. The cluster port does the
    /// work of both, so it must not be less protected.
    pub fn protects_listeners_between_nodes(&self) -> bool {
        let inter_broker = self.inter_broker_listener().name;
        let controllers = self
            .get("controller.listener.names")
            .into_iter()
            .flat_map(Property::items);
        let mut protocols = controllers
            .chain([&*inter_broker])
            .map(|name| self.protocol_name(name));
        protocols.any(|name| {
            name.parse()
                .is_ok_and(|protocol: Protocol| protocol != Protocol::Plaintext)
        })
    }

    /// Returns whether an empty `ssl.endpoint.identification.algorithm` turns off the check of other nodes' host names.
    pub fn ignores_host_names(&self, listener: &str) -> bool {
        let own = format!(
            "listener.name.{}.{HOST_NAME_CHECK}",
            listener.to_ascii_lowercase()
        );
        let find = |name: &str| self.for_flags.iter().find(|entry| entry.name == name);
        find(&own)
            .or(find(HOST_NAME_CHECK))
            .is_some_and(|entry| entry.value.is_empty())
    }

    /// Returns the entries that were written for Kafka and ask for more than one copy of a record.
    pub fn entries_asking_for_copies(&self) -> impl Iterator<Item = &Property> {
        let entries = COPY_COUNTS.iter().filter_map(|name| self.assigned.get(name));
        entries.filter(|entry| {
            matches!(entry.origin, Origin::File | Origin::KafkaVariable)
                && entry.value.parse().is_ok_and(|copies: i64| copies > 1)
        })
    }

    /// Returns the entries that promise several copies of the users' records. The factors of the internal topics are not
    /// among them, because Kafka's default for those is 3 even on one node.
    pub fn entries_promising_copies(&self) -> impl Iterator<Item = &Property> {
        self.entries_asking_for_copies()
            .filter(|entry| [MIN_ISR, DEFAULT_FACTOR].contains(&entry.name.as_str()))
    }
}
