//! Parses `--peers`, and derives from it the address on which this node listens for other nodes.

use std::collections::BTreeMap;
use std::str::FromStr;

use crate::config::{Address, NodeConfig};
use crate::daemon::HostPort;
use crate::protocol::ids::NodeId;
use crate::util::text::items;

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
            let given: HostPort = address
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

/// Returns the address to listen on for other nodes: `--cluster-listen`, or else this node's entry in
/// `--peers`. A standalone node has none.
pub fn cluster_listen(given: Option<HostPort>, config: &NodeConfig) -> Result<Option<HostPort>, String> {
    let own = config.peers.get(&config.node_id).map(|own| HostPort {
        host: own.host.clone(),
        port: Some(own.port),
    });
    match given.or(own) {
        None if !config.is_standalone() => Err(format!(
            "node {} is not in --peers; pass its --node-id if it is one of them, or --cluster-listen to join as a non-voter",
            config.node_id
        )),
        address => Ok(address),
    }
}
