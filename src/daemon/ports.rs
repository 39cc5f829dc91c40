//! Binds the node's ports, and works out the address that each shard advertises to clients.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::str::FromStr;

use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use super::{HostError, NameTemplate, failed_to, retry_while_in_use};
use crate::config::{Address, NodeConfig, Settings};
use crate::protocol::ids::{BrokerId, ShardId};

/// The length of the queue of connections that wait to be accepted. The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

/// A host name or IP address with an optional port, as the operator writes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort {
    /// The name or address. An IPv6 address is stored without its brackets. An empty host stands for every
    /// interface, with IPv4 and IPv6.
    pub host: String,
    pub port: Option<u16>,
}

/// The reason that a text is not a [`HostPort`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum HostPortError {
    #[error("leave out the scheme: {address}")]
    HasScheme { address: String },
    #[error("'{0}' is not a port from 0 to 65535")]
    InvalidPort(String),
    #[error("expected one host name or address; :PORT alone listens on every interface")]
    InvalidHost,
}

/// The command line reports errors as text.
impl From<HostPortError> for String {
    fn from(error: HostPortError) -> Self {
        error.to_string()
    }
}

impl FromStr for HostPort {
    type Err = HostPortError;

    /// Parses `HOST`, `HOST:PORT`, `[IPV6]`, `[IPV6]:PORT` or `:PORT`.
    fn from_str(text: &str) -> Result<Self, HostPortError> {
        if let Some((_, address)) = text.split_once("://") {
            return Err(HostPortError::HasScheme {
                address: address.to_owned(),
            });
        }
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !text.ends_with(']') && text.parse::<Ipv6Addr>().is_err() => (
                host,
                Some(
                    port.parse()
                        .map_err(|_| HostPortError::InvalidPort(port.to_owned()))?,
                ),
            ),
            _ => (text, None),
        };
        let is_port_alone = host.is_empty() && port.is_some();
        let host = host.trim_start_matches('[').trim_end_matches(']');
        if (host.is_empty() && !is_port_alone) || host.len() > 255 || host.contains([' ', ',', '/']) {
            return Err(HostPortError::InvalidHost);
        }
        Ok(Self {
            host: host.to_owned(),
            port,
        })
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]", self.host)
        } else {
            f.write_str(&self.host)
        }?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl HostPort {
    /// Looks the host up, and returns its first address. `flag` names the option that gave the host, for the error.
    pub(super) fn resolve(&self, flag: &str) -> Result<SocketAddr, HostError> {
        if self.host.is_empty() {
            return Ok(SocketAddr::new(every_interface(), self.port.unwrap_or(0)));
        }
        let addresses = crate::runtime::linux::look_up(&self.host)
            .map_err(failed_to(format_args!("resolve {flag} {self}")))?;
        let mut first = addresses[0];
        first.set_port(self.port.unwrap_or(0));
        Ok(first)
    }

    /// Does what [`Self::resolve`] does, and fails unless the address is one of this host's. Only such an address can
    /// be bound, which this tries on a free UDP port.
    pub(super) fn check_local(&self, user: &str) -> Result<SocketAddr, HostError> {
        let address = self.resolve(user)?;
        UdpSocket::bind((address.ip(), 0)).map_err(failed_to(format_args!("listen on {self} for {user}")))?;
        Ok(address)
    }

    fn is_ipv6(&self) -> bool {
        self.host.contains(':')
    }

    /// Returns whether the host is empty, `0.0.0.0` or `::`, which stand for every interface.
    pub fn is_wildcard(&self) -> bool {
        self.host.is_empty()
            || self
                .host
                .parse::<IpAddr>()
                .is_ok_and(|address| address.is_unspecified())
    }
}

/// Returns the address that an empty host binds. A socket on `::` accepts IPv4 connections too, but a kernel without
/// IPv6 cannot create one.
fn every_interface() -> IpAddr {
    match rustix::net::socket_with(
        AddressFamily::INET6,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    ) {
        Ok(_) => Ipv6Addr::UNSPECIFIED.into(),
        Err(_) => Ipv4Addr::UNSPECIFIED.into(),
    }
}

/// The addresses of one listener. Each shard has a port of its own for it, unless the advertised host is a
/// [`NameTemplate`].
pub struct Listen {
    pub name: String,
    /// The address that shard 0 binds. With port 0, each shard takes any free port.
    pub address: HostPort,
    /// The address that shard 0 advertises to clients, if the operator gave one.
    pub advertise: Option<HostPort>,
    /// The distance from one shard's port to the next shard's.
    pub port_step: u16,
}

/// A listener whose ports have been bound.
pub struct BoundListener {
    /// The socket of each shard. A shared port has only that of shard 0.
    pub sockets: Vec<TcpListener>,
    /// The port of each shard.
    pub ports: Vec<u16>,
    /// The address that each shard advertises.
    pub advertised: Vec<Address>,
}

impl Listen {
    fn template(&self) -> Option<NameTemplate<'_>> {
        NameTemplate::of(&self.advertise.as_ref()?.host)
    }

    /// Returns whether all shards share one port.
    pub fn is_shared(&self) -> bool {
        self.template().is_some()
    }

    /// Returns how many ports the listener has on a node of so many shards.
    fn port_count(&self, shards: usize) -> usize {
        if self.is_shared() { 1 } else { shards }
    }

    /// Returns the port of `shard`, given that shard 0 has the port `first`.
    fn port_of(&self, first: u16, shard: usize) -> Result<u16, HostError> {
        let port = if first == 0 || self.is_shared() {
            usize::from(first)
        } else {
            usize::from(first) + shard * usize::from(self.port_step)
        };
        let advice = "start from a lower port, or pass a smaller --shard-port-step";
        u16::try_from(port).map_err(|_| HostError(format!("shard {shard} would need port {port}; {advice}")))
    }

    /// Binds this listener's ports, and works out what each shard advertises. `all` are all of the node's listeners.
    pub fn bind(&self, shards: usize, config: &NodeConfig, all: &[Self]) -> Result<BoundListener, HostError> {
        let sockets = self.bind_sockets(self.port_count(shards), &config.settings, all)?;
        let bound: io::Result<Vec<_>> = sockets.iter().map(TcpListener::local_addr).collect();
        let bound = bound.map_err(failed_to("read a port"))?;
        let ports = Vec::from_iter(bound.iter().map(SocketAddr::port).cycle().take(shards));
        let host = self.advertised_host(bound[0].ip())?;
        let advertised = ports.iter().enumerate().map(|(shard, &bound_port)| {
            let broker = BrokerId::of(config.node_id, ShardId(shard as u16));
            Ok(Address {
                host: match self.template() {
                    Some(template) => template.name_of(broker),
                    None => host.clone(),
                },
                port: match self.advertise.as_ref().and_then(|given| given.port) {
                    Some(first) => self.port_of(first, shard)?,
                    None => bound_port,
                },
            })
        });
        Ok(BoundListener {
            advertised: advertised.collect::<Result<_, HostError>>()?,
            sockets,
            ports,
        })
    }

    /// Binds the ports of the first `count` shards.
    fn bind_sockets(
        &self,
        count: usize,
        settings: &Settings,
        all: &[Self],
    ) -> Result<Vec<TcpListener>, HostError> {
        let mut first = self.address.resolve(if self.name == "PLAINTEXT" {
            "--listen"
        } else {
            "--listener"
        })?;
        // A socket on `[::]` accepts IPv4 connections too. But if two listeners have the same port, the one with an
        // IPv6 address gets only IPv6, and the other only IPv4, even if its host is empty.
        let is_other_family = |other: &Self| {
            other.address.port == self.address.port && other.address.is_ipv6() != self.address.is_ipv6()
        };
        let has_one_family = first.port() != 0 && all.iter().any(is_other_family);
        if has_one_family && self.address.host.is_empty() {
            first.set_ip(Ipv4Addr::UNSPECIFIED.into());
        }
        let sockets = (0..count).map(|shard| {
            let address = SocketAddr::new(first.ip(), self.port_of(first.port(), shard)?);
            retry_while_in_use(ErrorKind::AddrInUse, || {
                listen(address, Some(settings), has_one_family)
            })
            .map_err(|error| {
                explain_bind_failure(
                    &error,
                    address,
                    &format!("shard {shard}"),
                    "--listen or --shard-port-step",
                )
            })
        });
        sockets.collect()
    }

    /// Returns a problem if the listener's host is not this one, and another if clients could not connect to the address
    /// that it advertises.
    pub fn problems(&self) -> impl Iterator<Item = HostError> {
        let local = self.address.check_local(&format!("the listener {}", self.name));
        let bound_ip = local.as_ref().map_or(Ipv4Addr::LOCALHOST.into(), SocketAddr::ip);
        local
            .err()
            .into_iter()
            .chain(self.advertised_host(bound_ip).err())
    }

    /// Returns the host that clients are told to connect to, for a listener that binds `bound_ip`.
    fn advertised_host(&self, bound_ip: IpAddr) -> Result<String, HostError> {
        match &self.advertise {
            Some(given) if given.is_wildcard() || given.port == Some(0) => Err(HostError(format!(
                "clients cannot connect to {given}; --advertise an address that they can reach"
            ))),
            Some(given) => Ok(given.host.clone()),
            None if bound_ip.is_unspecified() => {
                let name = host_name()?;
                tracing::warn!(
                    "advertising the host name {name}; if clients cannot resolve it, pass --advertise"
                );
                Ok(name)
            }
            None => Ok(self.address.host.clone()),
        }
    }
}

/// Returns the kernel's name for this host.
pub fn host_name() -> Result<String, HostError> {
    let system = rustix::system::uname();
    system
        .nodename()
        .to_str()
        .map(str::to_owned)
        .map_err(failed_to("read the host name"))
}

/// One planned use of a port.
struct PortUse<'a> {
    /// The user of the port, as an error message names it.
    user: String,
    address: &'a HostPort,
    is_listener: bool,
}

impl PortUse<'_> {
    /// Returns whether a listener on `address` would collide with this use of the same port.
    fn collides_with(&self, address: &HostPort) -> bool {
        // An IPv4 listener and an IPv6 listener may share a port. `Listen::bind` then keeps the IPv6 socket from
        // accepting IPv4 connections.
        let can_share = self.is_listener && self.address.is_ipv6() != address.is_ipv6();
        let hosts_overlap =
            self.address.host == address.host || self.address.is_wildcard() || address.is_wildcard();
        hosts_overlap && !can_share
    }
}

/// Returns a problem for each listener that has a port of another shard or listener, of HTTP, or of the cluster.
pub fn overlaps(
    listens: &[Listen],
    shards: usize,
    http: Option<&HostPort>,
    cluster: Option<&HostPort>,
) -> Vec<HostError> {
    if listens
        .iter()
        .any(|listen| listen.port_step == 0 && listen.port_count(shards) > 1)
    {
        return vec![HostError(
            "with a --shard-port-step of 0 the shards' ports overlap; pass 1 or more".to_owned(),
        )];
    }
    let mut problems = Vec::new();
    let mut uses_by_port = BTreeMap::<u16, Vec<PortUse<'_>>>::new();
    for (user, address) in [("--http", http), ("the cluster port", cluster)] {
        let Some(address) = address else { continue };
        let port = address.port.unwrap_or(0);
        let uses = uses_by_port.entry(port).or_default();
        if port != 0 && uses.iter().any(|other| other.collides_with(address)) {
            problems.push(HostError(format!(
                "--http and {user} overlap on port {port}; move one of them"
            )));
        }
        uses.push(PortUse {
            user: user.to_owned(),
            address,
            is_listener: false,
        });
    }
    for listen @ Listen { name, address, .. } in listens {
        for shard in 0..listen.port_count(shards) {
            let port = match listen.port_of(address.port.unwrap_or(0), shard) {
                Ok(port) => port,
                Err(problem) => {
                    problems.push(problem);
                    break;
                }
            };
            let user = if listens.len() == 1 {
                format!("shard {shard}")
            } else {
                format!("shard {shard} of {name}")
            };
            let uses = uses_by_port.entry(port).or_default();
            if port != 0
                && let Some(other) = uses.iter().find(|other| other.collides_with(address))
            {
                let other = &other.user;
                problems.push(HostError(format!(
                    "{other} and {user} overlap on port {port}; move one of them"
                )));
                break;
            }
            uses.push(PortUse {
                user,
                address,
                is_listener: true,
            });
        }
    }
    problems
}

/// Binds the HTTP port. If the port is in use, this retries briefly, but only if the operator chose the address. The
/// default port is often held by another node on the same host, and retrying would only delay the start.
pub fn bind_http(address: &HostPort, is_given: bool) -> Result<TcpListener, HostError> {
    let address = address.resolve("--http")?;
    let attempt = || listen(address, None, false);
    let listener = if is_given {
        retry_while_in_use(ErrorKind::AddrInUse, attempt)
    } else {
        attempt()
    };
    listener.map_err(|error| explain_bind_failure(&error, address, "HTTP", "--http"))
}

/// Binds the cluster port. Also returns the address at which other nodes reach it, with `advertised_host` in place of a
/// wildcard.
pub fn bind_cluster(given: &HostPort, advertised_host: &str) -> Result<(TcpListener, Address), HostError> {
    let address = given.resolve("the cluster address")?;
    let listener =
        retry_while_in_use(ErrorKind::AddrInUse, || listen(address, None, false)).map_err(|error| {
            explain_bind_failure(
                &error,
                address,
                "the cluster",
                "--cluster-listen or this node's entry in --peers",
            )
        })?;
    let port = listener
        .local_addr()
        .map_err(failed_to("read the cluster port"))?
        .port();
    let host = if given.is_wildcard() {
        advertised_host
    } else {
        &given.host
    };
    Ok((
        listener,
        Address {
            host: host.to_owned(),
            port,
        },
    ))
}

/// Creates a listening socket, with the buffer sizes in `settings` if those are given. It never sets `SO_REUSEPORT`,
/// with which a second broker could silently share the port.
fn listen(address: SocketAddr, settings: Option<&Settings>, is_ipv6_only: bool) -> io::Result<TcpListener> {
    let family = if address.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let socket = rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    // The option is also set when it is off, because `net.ipv6.bindv6only` may have changed its default.
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, is_ipv6_only)?;
    }
    if let Some(bytes @ 1..) = settings.map(|settings| settings.send_buffer_bytes) {
        sockopt::set_socket_send_buffer_size(&socket, bytes as usize)?;
    }
    if let Some(bytes @ 1..) = settings.map(|settings| settings.receive_buffer_bytes) {
        sockopt::set_socket_recv_buffer_size(&socket, bytes as usize)?;
    }
    rustix::net::bind(&socket, &address)?;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

/// Turns a failure to bind into a message that names the `user` of the port and the `flags` that change it.
fn explain_bind_failure(error: &io::Error, address: SocketAddr, user: &str, flags: &str) -> HostError {
    HostError(match error.kind() {
        ErrorKind::AddrInUse => format!(
            "{address}, the port for {user}, is already in use; stop what holds it, or change {flags}"
        ),
        _ => format!("cannot listen on {address} for {user}: {error}; change {flags}"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_may_be_a_name_or_either_kind_of_ip_with_or_without_a_port() {
        for text in [
            "broker",
            "broker:1",
            "10.0.0.1:9092",
            "[::1]",
            "[::1]:9092",
            ":9092",
        ] {
            assert_eq!(text.parse::<HostPort>().unwrap().to_string(), text);
        }
        assert_eq!(
            "::1".parse(),
            Ok(HostPort {
                host: "::1".to_owned(),
                port: None
            })
        );
        for text in [
            "",
            ":",
            "[]:9092",
            "broker:99999",
            "PLAINTEXT://broker:9092",
            "a:1,b:2",
        ] {
            assert!(text.parse::<HostPort>().is_err(), "{text}");
        }
    }
}
