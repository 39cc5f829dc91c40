//! Checks the node's ports for missing protection. It warns of an open listener, and refuses a cluster port that would
//! bypass the clients' authentication.

use std::net::SocketAddr;

use super::HostError;
use crate::security::listener::ListenerConfig;
use crate::security::nodes::Proof;
use crate::security::policy::Policy;

fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

/// Warns if a listener can be reached from other hosts and lacks authentication or TLS.
pub fn check_listener(listener: &ListenerConfig, address: SocketAddr) {
    if is_loopback(address) {
        return;
    }
    if !listener.requires_authentication() {
        tracing::warn!("the listener {listener} on {address} is open beyond loopback with no authentication");
    } else if !listener.protocol.has_tls() {
        tracing::warn!(
            "the listener {listener} on {address} has no TLS, so its records and PLAIN passwords can be read on the way"
        );
    }
}

/// Checks a cluster port for which the node has neither a cluster secret nor a cluster certificate. If a listener
/// requires authentication or ACLs are on, this fails even on loopback, because the host's other users must be kept out
/// too. Beyond loopback it also fails if `security.inter.broker.protocol` asks for TLS or SASL, unless
/// `--cluster-plaintext` is set. Any other port beyond loopback only causes a warning.
pub fn check_cluster_port(
    policy: &Policy,
    file_protects_cluster: bool,
    address: SocketAddr,
) -> Result<(), HostError> {
    if policy.nodes.own_proof() != Proof::Nothing {
        return Ok(());
    }
    let contradicts_file = file_protects_cluster && !is_loopback(address) && !policy.nodes.allows_plaintext;
    if policy.requires_authentication() || policy.has_acls || contradicts_file {
        return Err(HostError(format!(
            "whoever reaches the cluster port {address} could read and change everything without authenticating; give \
             every node the same --cluster-secret-file, which `openssl rand -hex 32` can fill, or certificates by --cluster-ca. \
             A cluster that is being upgraded needs the secret first"
        )));
    }
    if !is_loopback(address) {
        tracing::warn!("the cluster port {address} is open beyond loopback with no authentication");
    }
    Ok(())
}
