//! Checks the node's ports for missing protection. It warns of an open listener and of a name that the certificate
//! lacks, and refuses a cluster port that would bypass the clients' authentication.

use std::net::SocketAddr;

use rustls::client::verify_server_name;
use rustls::pki_types::ServerName;
use rustls::server::ParsedCertificate;

use super::HostError;
use crate::config::Address;
use crate::security::listener::ListenerConfig;
use crate::security::policy::Policy;
use crate::util::words::list_briefly;

/// What the configuration says of the cluster port's protection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ClusterProtection {
    Unspecified,
    /// The node is given credentials. If they cannot be loaded, that is the problem to report.
    Configured,
    /// Kafka's controller and inter-broker listeners are plaintext, and their anonymous users may do everything. An open
    /// cluster port then gives away nothing more.
    WaivedByFile,
    /// One of those listeners has TLS or SASL.
    RequiredByFile,
}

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

/// Warns if the certificate of a shared port lacks a shard's name. Clients would bootstrap, and then fail only on that
/// shard's partitions.
pub fn check_names_certified(listener: &ListenerConfig, advertised: &[Address]) {
    let Some(tls) = &listener.tls else { return };
    let identity = tls.identity();
    // Only a certificate of X.509 version 3 can be parsed here, and no other has alternative names.
    let certificate = identity.end_entity_cert().and_then(ParsedCertificate::try_from);
    let is_covered = |name: &str| match (&certificate, ServerName::try_from(name)) {
        (Ok(certificate), Ok(name)) => verify_server_name(certificate, &name).is_ok(),
        _ => false,
    };
    let names = advertised.iter().map(|address| &address.host);
    let missing: Vec<_> = names.filter(|name| !is_covered(name)).collect();
    if !missing.is_empty() {
        tracing::warn!(
            "the certificate of the listener {listener} has no subject alternative name for {}, so clients may refuse it \
             there; a wildcard name covers every shard",
            list_briefly(missing)
        );
    }
}

/// Checks a cluster port for which the node has no credentials. If a listener requires authentication or ACLs are on,
/// this fails even on loopback, because the host's other users must be kept out too, unless the file itself leaves that
/// way in. Beyond loopback it also fails if the file asks for TLS or SASL between nodes, unless `--cluster-plaintext` is
/// set. Any other port beyond loopback only causes a warning.
pub fn check_cluster_port(
    policy: &Policy,
    protection: ClusterProtection,
    address: SocketAddr,
) -> Result<(), HostError> {
    if policy.nodes.has_credentials() || protection == ClusterProtection::Configured {
        return Ok(());
    }
    let is_protected = protection == ClusterProtection::RequiredByFile;
    let contradicts_file = is_protected && !is_loopback(address) && !policy.nodes.allows_plaintext;
    let bypasses_clients = (policy.requires_authentication() || policy.has_acls)
        && protection != ClusterProtection::WaivedByFile;
    if bypasses_clients || contradicts_file {
        let of_file = if is_protected {
            ". Kafka's listeners between nodes can replace them only with a key store and a trust store for TLS, and a \
             username and a password for SASL PLAIN"
        } else {
            ""
        };
        return Err(HostError(format!(
            "whoever reaches the cluster port {address} could read and change everything without authenticating; give \
             every node the same --cluster-secret-file, which `openssl rand -hex 32` can fill, or certificates by --cluster-ca{of_file}. \
             A cluster that is being upgraded needs the secret first"
        )));
    }
    if !is_loopback(address) {
        tracing::warn!("the cluster port {address} is open beyond loopback with no authentication");
    }
    Ok(())
}
