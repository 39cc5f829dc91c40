//! Warns of a port that strangers can use, and refuses one that would undo the clients' authentication.

use std::net::SocketAddr;

use super::HostError;
use crate::security::door::Door;
use crate::security::policy::Policy;

/// Whether the cluster port may lie beyond loopback without TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlainCluster {
    Allowed,
    UnlessClientsAuthenticate,
    Refused,
}

fn is_local(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

pub fn check_door(door: &Door, address: SocketAddr) {
    if is_local(address) {
    } else if !door.requires_authentication() {
        tracing::warn!("the listener {door} on {address} is open beyond loopback with no authentication");
    } else if !door.protocol.has_tls() {
        tracing::warn!(
            "the listener {door} on {address} has no TLS, so its records and PLAIN passwords can be read on the way"
        );
    }
}

pub fn check_cluster_port(
    policy: &Policy,
    plain: PlainCluster,
    address: SocketAddr,
) -> Result<(), HostError> {
    if policy.cluster.is_some() || is_local(address) {
        return Ok(());
    }
    if plain == PlainCluster::Refused
        || plain != PlainCluster::Allowed && (policy.requires_authentication() || policy.has_acls)
    {
        return Err(HostError(format!(
            "whoever reaches the cluster port {address} could read and change everything without authenticating; pass \
             --cluster-ca for mutual TLS between nodes, or --cluster-plaintext if the network keeps others out"
        )));
    }
    tracing::warn!("the cluster port {address} is open beyond loopback with no authentication");
    Ok(())
}
