//! Works out the node's place in its cluster, from `--peers` or else from `controller.quorum.voters`: who the voters
//! are, and where this node listens for other nodes.

use std::collections::BTreeMap;
use std::net::UdpSocket;
use std::str::FromStr;

use super::parse_host_and_port;
use super::problems::Problems;
use crate::config::{Address, ConfigFile, Property, Roles};
use crate::daemon::NameTemplate;
use crate::daemon::{HostPort, Listen};
use crate::protocol::ids::{BrokerId, NodeId, ShardId};
use crate::util::text::{items, without_scheme};

/// The value of `--peers`: the cluster address of each voter.
#[derive(Clone)]
pub struct Peers(pub BTreeMap<NodeId, Address>);

impl FromStr for Peers {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut peers = BTreeMap::new();
        for entry in items(text) {
            let (id, address) = entry
                .split_once('@')
                .ok_or_else(|| format!("'{entry}' is not ID@HOST:PORT"))?;
            let node = id.parse().ok().map(NodeId).filter(|node| *node <= NodeId::MAX);
            let node = node.ok_or_else(|| format!("'{id}' is not a node id from 0 to {}", NodeId::MAX))?;
            let given: HostPort = without_scheme(address)
                .parse()
                .map_err(|reason| format!("in '{entry}', {reason}"))?;
            let port = given.port.filter(|port| *port != 0 && !given.is_wildcard());
            let port = port.ok_or_else(|| {
                format!("'{entry}' needs a host and a port that the other nodes can connect to")
            })?;
            let address = Address {
                host: given.host,
                port,
            };
            if peers.values().any(|other| *other == address) {
                return Err(format!("two nodes have the address {address}"));
            }
            if peers.insert(node, address).is_some() {
                return Err(format!("node {node} is listed twice"));
            }
        }
        if peers.is_empty() {
            Err("expected at least one ID@HOST:PORT".to_owned())
        } else {
            Ok(Self(peers))
        }
    }
}

/// The node's place in its cluster. The default is that of a standalone node.
#[derive(Default)]
pub struct Membership {
    pub peers: BTreeMap<NodeId, Address>,
    /// The address to listen on for other nodes.
    pub cluster_listen: Option<HostPort>,
    /// Whether the file gives both, and no flag either.
    pub is_from_file: bool,
}

/// Returns the membership that the flags describe, or else the one that the file does.
pub fn resolve(
    peers: Option<Peers>,
    cluster_listen: Option<HostPort>,
    node: NodeId,
    file: &ConfigFile,
    listens: &[Listen],
    problems: &mut Problems,
) -> Membership {
    let Some(membership) = problems.note(find(peers, cluster_listen, node, file, listens)) else {
        return Membership::default();
    };
    if file.has_roles(Roles::ControllerOnly) && !membership.peers.contains_key(&node) {
        problems.add(format_args!(
            "node {node} is only a controller, so controller.quorum.voters must list it, as {node}@HOST:PORT"
        ));
    } else if membership.peers.is_empty() {
        problems.note(file.check_may_run_alone());
        check_one_copy_suffices(file, problems);
    }
    membership
}

fn find(
    peers: Option<Peers>,
    cluster_listen: Option<HostPort>,
    node: NodeId,
    file: &ConfigFile,
    listens: &[Listen],
) -> Result<Membership, String> {
    if let Some(Peers(peers)) = peers {
        let address = cluster_listen.or(own_entry(&peers, node)).ok_or_else(|| {
            format!("node {node} is not in --peers; pass its --node-id if it is one of them, or --cluster-listen to join as a non-voter")
        })?;
        return Ok(Membership {
            peers,
            cluster_listen: Some(address),
            is_from_file: false,
        });
    }
    match file.voters() {
        Some(voters) => of_voters(voters, cluster_listen, node, file, listens),
        None if cluster_listen.is_some() => {
            Err("--cluster-listen needs --peers or controller.quorum.voters".to_owned())
        }
        None => of_bootstrap_servers(node, file, listens),
    }
}

fn own_entry(peers: &BTreeMap<NodeId, Address>, node: NodeId) -> Option<HostPort> {
    peers.get(&node).map(|own| HostPort {
        host: own.host.clone(),
        port: Some(own.port),
    })
}

/// Returns the membership that `controller.quorum.voters` describes.
fn of_voters(
    voters: &Property,
    cluster_listen: Option<HostPort>,
    node: NodeId,
    file: &ConfigFile,
    listens: &[Listen],
) -> Result<Membership, String> {
    let parsed = voters.value.parse::<Peers>();
    let is_voter = parsed.as_ref().is_ok_and(|peers| peers.0.contains_key(&node));
    // A single node needs no cluster port, and so no secret to protect one. But a file that asks for several copies
    // expects brokers to join its only voter.
    let expects_others = file.has_roles(Roles::ControllerOnly)
        || is_voter && file.entries_asking_for_copies().next().is_some();
    if file.is_only_voter(node) && !expects_others && cluster_listen.is_none() {
        return Ok(Membership::default());
    }
    let Peers(peers) = parsed.map_err(|reason| voters.error_with_name(reason))?;
    let is_from_file = cluster_listen.is_none();
    let address = if let Some(address) = cluster_listen {
        address
    } else if !is_voter && file.has_roles(Roles::Both) {
        return Err(voters.error_with_name(format_args!(
            "node {node} is not among them; correct its node.id, or set process.roles=broker to join as a non-voter"
        )));
    } else if let Some(listener) = file.controller_listener() {
        parse_host_and_port(&listener.value).map_err(|reason| listener.error_with_name(reason))?
    } else {
        own_entry(&peers, node).unwrap_or_else(|| free_port_for_non_voter(node, file, listens))
    };
    if !is_voter && peers.len() == 1 {
        tracing::info!(
            "a lone voter with both roles accepts this node only if it has a replication factor above 1, or --cluster-listen"
        );
    } else if peers.len() == 1 && !file.has_roles(Roles::ControllerOnly) {
        for entry in file.entries_promising_copies() {
            let warning =
                entry.error_with_name("this node is the only voter, so that needs other brokers to join it");
            tracing::warn!("{warning}");
        }
    }
    Ok(Membership {
        peers,
        cluster_listen: Some(address),
        is_from_file,
    })
}

/// A Kafka broker that is no controller has no controller listener. Other nodes learn a non-voter's address from the
/// node itself, so it takes a free port on the host at which Kafka's brokers would reach it.
fn free_port_for_non_voter(node: NodeId, file: &ConfigFile, listens: &[Listen]) -> HostPort {
    let name = file.inter_broker_listener().name;
    let listen = listens
        .iter()
        .find(|listen| listen.name == name)
        .or(listens.first());
    let address = listen.map(|listen| listen.advertise.as_ref().unwrap_or(&listen.address));
    let host = address.map_or("127.0.0.1", |address| &address.host);
    let first_broker = BrokerId::of(node, ShardId(0));
    HostPort {
        host: NameTemplate::of(host).map_or_else(|| host.to_owned(), |names| names.name_of(first_broker)),
        port: Some(0),
    }
}

/// Returns the membership of a node whose file has no voters. Fails if the node is not meant to found a cluster alone.
fn of_bootstrap_servers(node: NodeId, file: &ConfigFile, listens: &[Listen]) -> Result<Membership, String> {
    match file.bootstrap_servers() {
        Some(servers) if !lists_only_this_node(servers, file, listens) => Err(servers.error_with_name(
            "Raudal needs the ids of the quorum's voters; list them as ID@HOST:PORT in controller.quorum.voters",
        )),
        Some(servers) if file.has_roles(Roles::ControllerOnly) => {
            let mut voters = servers.clone();
            voters.value = format!("{node}@{}", servers.value);
            of_voters(&voters, None, node, file, listens)
        }
        _ => Ok(Membership::default()),
    }
}

/// Checks the settings of a standalone node, which would acknowledge records that it alone holds.
fn check_one_copy_suffices(file: &ConfigFile, problems: &mut Problems) {
    for entry in file.entries_asking_for_copies() {
        if file
            .entries_promising_copies()
            .any(|promising| promising.name == entry.name)
        {
            problems.add(entry.error_with_name(
                "a node alone keeps one copy; name the cluster's voters in controller.quorum.voters or --peers, or remove the line",
            ));
        } else {
            let warning =
                entry.error_with_name("this node is alone, and keeps one copy until it is given peers");
            tracing::warn!("{warning}");
        }
    }
}

/// Returns whether `controller.quorum.bootstrap.servers` is just this node's own controller listener. The other nodes
/// of a dynamic quorum may also list only that one, and each of them would found a cluster of its own.
fn lists_only_this_node(servers: &Property, file: &ConfigFile, listens: &[Listen]) -> bool {
    let Ok(server) = parse_host_and_port(without_scheme(&servers.value)) else {
        return false;
    };
    let own = file.controller_listener();
    let own = own.and_then(|listener| parse_host_and_port(&listener.value).ok());
    let mut advertised = listens.iter().filter_map(|listen| listen.advertise.as_ref());
    // Only an address of this host can be bound.
    let mut is_this_host = || {
        server.is_wildcard()
            || advertised.any(|address| address.host == server.host)
            || UdpSocket::bind((server.host.as_str(), 0)).is_ok()
    };
    !servers.value.contains(',')
        && !file.has_roles(Roles::BrokerOnly)
        && own.is_none_or(|own| own.port == server.port)
        && is_this_host()
}
