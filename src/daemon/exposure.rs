//! Warns of a port that strangers can use, and refuses one that would undo the clients' authentication.

use std::net::SocketAddr;

use super::HostError;
use crate::security::listener::ListenerConfig;
use crate::security::nodes::Proof;
use crate::security::policy::Policy;

fn is_local(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

pub fn check_door(door: &ListenerConfig, address: SocketAddr) {
    if is_local(address) {
    } else if !door.requires_authentication() {
        tracing::warn!("the listener {door} on {address} is open beyond loopback with no authentication");
    } else if !door.protocol.has_tls() {
        tracing::warn!(
            "the listener {door} on {address} has no TLS, so its records and PLAIN passwords can be read on the way"
        );
    }
}

/// Loopback is no excuse where clients must authenticate, since the host's other users are among those kept out.
pub fn check_cluster_port(
    policy: &Policy,
    file_protects_cluster: bool,
    address: SocketAddr,
) -> Result<(), HostError> {
    if policy.nodes.own_proof() != Proof::Nothing {
        return Ok(());
    }
    let goes_against_file = file_protects_cluster && !is_local(address) && !policy.nodes.allows_plaintext;
    if policy.requires_authentication() || policy.has_acls || goes_against_file {
        return Err(HostError(format!(
            "whoever reaches the cluster port {address} could read and change everything without authenticating; give \
             every node the same --cluster-secret-file, which `openssl rand -hex 32` can fill, or certificates by --cluster-ca. \
             A cluster that is being upgraded needs the secret first"
        )));
    }
    if !is_local(address) {
        tracing::warn!("the cluster port {address} is open beyond loopback with no authentication");
    }
    Ok(())
}
