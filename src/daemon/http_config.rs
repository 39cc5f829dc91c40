//! Starts the HTTP thread, with what it must know of this host's ports and names.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::{HostConfig, HostError, failed_to, ports};
use crate::broker::node::ShardSeed;
use crate::daemon::http::{self, Site};
use crate::runtime::uring::Uring;

/// `sockets` are shard 0's, one for each listener.
pub(super) fn serve_http(
    host: &HostConfig,
    (seeds, cores): (&[ShardSeed<Uring>], &[usize]),
    sockets: &[TcpListener],
    is_ready: Arc<AtomicBool>,
) -> Result<(), HostError> {
    let Some(address) = &host.http else { return Ok(()) };
    let listener = match ports::bind_http(address, host.http_is_given) {
        Ok(listener) => listener,
        Err(error) if host.http_is_given => return Err(error),
        Err(error) => {
            tracing::warn!("serving no HTTP: {error}");
            return Ok(());
        }
    };
    tracing::info!(address = %listener.local_addr().map_err(failed_to("read the HTTP port"))?, "http listening");
    let config = seeds[0].config.clone();
    let mut names = host.http_hosts.clone();
    names.extend([address.host.clone(), rustix::system::uname().nodename().to_string_lossy().into()]);
    let mut bootstraps = Vec::new();
    for (listen, socket) in host.listens.iter().zip(sockets) {
        let advertised = &config.advertised[&listen.name][0];
        names.push(advertised.host.clone());
        // A certificate names the first. The second lets doctor say that the first cannot be reached.
        bootstraps.push(format!(
            "{advertised},{}",
            from_here(socket.local_addr().map_err(failed_to("read a port"))?)
        ));
    }
    let shards = cores.iter().copied().zip(seeds.iter().map(ShardSeed::metrics_requests)).collect();
    http::spawn(listener, Site { config, is_ready, lease: seeds[0].lease.clone(), shards, names, bootstraps })
        .map_err(failed_to("start the HTTP thread"))
}

fn from_here(mut bound: SocketAddr) -> SocketAddr {
    match bound.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => bound.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => bound.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    bound
}
