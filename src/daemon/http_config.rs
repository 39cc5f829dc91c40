//! Binds the HTTP port, and starts the HTTP thread with this host's names and addresses.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::{HostConfig, HostError, failed_to, ports};
use crate::broker::node::ShardLauncher;
use crate::config::NodeConfig;
use crate::daemon::http::{self, HttpConfig, ShardHandle};
use crate::runtime::linux::Linux;

/// Binds the HTTP port and stores its address in `config`, unless HTTP is turned off or its default port is taken.
pub(super) fn bind_http(
    config: &mut NodeConfig,
    host: &HostConfig,
) -> Result<Option<TcpListener>, HostError> {
    let Some(address) = &host.http else {
        return Ok(None);
    };
    let listener = match ports::bind_http(address, host.http_is_given) {
        Ok(listener) => listener,
        Err(error) if host.http_is_given => return Err(error),
        Err(error) => {
            tracing::warn!("serving no HTTP: {error}");
            return Ok(None);
        }
    };
    let bound = listener.local_addr().map_err(failed_to("read the HTTP port"))?;
    tracing::info!(address = %bound, "http listening");
    config.http_address = Some(bound);
    Ok(Some(listener))
}

/// Starts the HTTP thread. `launchers` and `cores` have one entry for each shard. `sockets` are shard 0's, one for each
/// listener.
pub(super) fn serve_http(
    listener: TcpListener,
    host: &HostConfig,
    launchers: &[ShardLauncher<Linux>],
    cores: &[Option<usize>],
    sockets: &[TcpListener],
    is_ready: Arc<AtomicBool>,
) -> Result<(), HostError> {
    let config = launchers[0].config.clone();
    let mut names = host.http_hosts.clone();
    let http_host = host.http.as_ref().map(|address| address.host.clone());
    names.extend(http_host.filter(|name| !name.is_empty()));
    names.extend(ports::host_name().ok());
    let mut bootstraps = Vec::new();
    for (listen, socket) in host.listens.iter().zip(sockets) {
        let advertised = &config.advertised[&listen.name][0];
        names.push(advertised.host.clone());
        // The dashboard's doctor (`http/doctor_runner.rs`) connects to these addresses. It tries the advertised one
        // first, because that is the name in a certificate. If that fails, the local address lets it connect anyway,
        // and report that the advertised one cannot be reached.
        bootstraps.push(format!(
            "{advertised},{}",
            local_address_of(socket).map_err(failed_to("read a port"))?
        ));
    }
    let shards = (cores.iter().zip(launchers))
        .map(|(&core, launcher)| ShardHandle {
            core,
            requests: launcher.metrics_requests(),
        })
        .collect();
    let lease = launchers[0].lease.clone();
    http::spawn(
        listener,
        HttpConfig {
            config,
            is_ready,
            lease,
            shards,
            names,
            bootstraps,
        },
    )
    .map_err(failed_to("start the HTTP thread"))
}

/// Returns the address at which a client on this host reaches a socket. A wildcard becomes the loopback address,
/// that of IPv4 if the socket accepts it, because many containers can bind `::` and yet have no `::1`.
fn local_address_of(socket: &TcpListener) -> io::Result<SocketAddr> {
    let mut bound = socket.local_addr()?;
    if bound.ip().is_unspecified() {
        let is_ipv6_only = bound.is_ipv6() && rustix::net::sockopt::ipv6_v6only(socket)?;
        bound.set_ip(if is_ipv6_only {
            IpAddr::V6(Ipv6Addr::LOCALHOST)
        } else {
            IpAddr::V4(Ipv4Addr::LOCALHOST)
        });
    }
    Ok(bound)
}
