//! Which port each shard listens on, and which address clients are told.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener};
use std::str::FromStr;

use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use super::{HostError, failed_to, retry_while_in_use};
use crate::config::{Address, Settings};

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort {
    /// An IPv6 address has no brackets here.
    pub host: String,
    pub port: Option<u16>,
}

impl FromStr for HostPort {
    type Err = String;

    /// Reads `HOST`, `HOST:PORT`, `[IPV6]` or `[IPV6]:PORT`.
    fn from_str(text: &str) -> Result<Self, String> {
        if let Some((_, address)) = text.split_once("://") {
            return Err(format!("leave out the scheme: {address}"));
        }
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !text.ends_with(']') && text.parse::<Ipv6Addr>().is_err() => {
                (host, Some(port.parse().map_err(|_| format!("'{port}' is not a port from 0 to 65535"))?))
            }
            _ => (text, None),
        };
        let host = host.trim_start_matches('[').trim_end_matches(']');
        if host.is_empty() || host.len() > 255 || host.contains([' ', ',', '/']) {
            return Err("expected one host name or address; 0.0.0.0 listens on every interface".to_owned());
        }
        Ok(Self { host: host.to_owned(), port })
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') { write!(f, "[{}]", self.host) } else { f.write_str(&self.host) }?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl HostPort {
    pub(super) fn resolve(&self, flag: &str) -> Result<SocketAddr, HostError> {
        let addresses = crate::runtime::uring::look_up(&self.host)
            .map_err(failed_to(format_args!("resolve {flag} {self}")))?;
        let mut first = addresses[0];
        first.set_port(self.port.unwrap_or(0));
        Ok(first)
    }

    fn is_ipv6(&self) -> bool {
        self.host.contains(':')
    }

    pub fn is_wildcard(&self) -> bool {
        self.host.parse::<IpAddr>().is_ok_and(|address| address.is_unspecified())
    }
}

pub struct Listen {
    pub name: String,
    /// With port 0, each shard takes any free port.
    pub address: HostPort,
    pub advertise: Option<HostPort>,
    pub port_step: u16,
}

impl Listen {
    fn port_of(&self, first: u16, shard: usize) -> Result<u16, HostError> {
        let port = if first == 0 { 0 } else { usize::from(first) + shard * usize::from(self.port_step) };
        let advice = "start from a lower port, or pass a smaller --shard-port-step";
        u16::try_from(port).map_err(|_| HostError(format!("shard {shard} would need port {port}; {advice}")))
    }

    /// Each shard's listener, and the address to advertise for it.
    pub fn bind(
        &self,
        shards: usize,
        settings: &Settings,
        all: &[Self],
    ) -> Result<(Vec<TcpListener>, Vec<Address>), HostError> {
        let first = self.address.resolve(if self.name == "PLAINTEXT" { "--listen" } else { "--listener" })?;
        // `[::]` takes IPv4 connections too, unless another listener wants those.
        let shares_port = |other: &Self| other.address.port == self.address.port && !other.address.is_ipv6();
        let is_ipv6_only = self.address.is_ipv6() && first.port() != 0 && all.iter().any(shares_port);
        let host = match &self.advertise {
            Some(given) if given.is_wildcard() || given.port == Some(0) => {
                return Err(HostError(format!(
                    "clients cannot connect to {given}; --advertise an address that they can reach"
                )));
            }
            Some(given) => given.host.clone(),
            None if first.ip().is_unspecified() => {
                let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
                tracing::warn!(
                    "advertising the host name {name}; if clients cannot resolve it, pass --advertise"
                );
                name
            }
            None => self.address.host.clone(),
        };
        let bound = (0..shards).map(|shard| {
            let address = SocketAddr::new(first.ip(), self.port_of(first.port(), shard)?);
            let listener =
                retry_while_in_use(ErrorKind::AddrInUse, || listen(address, Some(settings), is_ipv6_only))
                    .map_err(|error| {
                        explain(&error, address, &format!("shard {shard}"), "--listen or --shard-port-step")
                    })?;
            let port = match self.advertise.as_ref().and_then(|given| given.port) {
                Some(first) => self.port_of(first, shard)?,
                None => listener.local_addr().map_err(failed_to("read a port"))?.port(),
            };
            Ok((listener, Address { host: host.clone(), port }))
        });
        bound.collect()
    }
}

/// `others` are the node's ports that do not belong to a listener, each with its user.
pub fn check_overlaps(
    listens: &[Listen],
    shards: usize,
    others: [(&str, Option<&HostPort>); 2],
) -> Result<(), HostError> {
    if listens[0].port_step == 0 && shards > 1 {
        return Err(HostError(
            "with a --shard-port-step of 0 the shards' ports overlap; pass 1 or more".to_owned(),
        ));
    }
    let mut taken = BTreeMap::<u16, Vec<(String, &HostPort, bool)>>::new();
    for (user, address) in others.into_iter().filter_map(|(user, address)| Some((user, address?))) {
        taken.entry(address.port.unwrap_or(0)).or_default().push((user.to_owned(), address, false));
    }
    for (listen @ Listen { name, address, .. }, shard) in
        listens.iter().flat_map(|it| (0..shards).map(move |shard| (it, shard)))
    {
        let port = listen.port_of(address.port.unwrap_or(0), shard)?;
        let own =
            if listens.len() == 1 { format!("shard {shard}") } else { format!("shard {shard} of {name}") };
        let collides = |(_, other, is_listener): &&(_, &HostPort, bool)| {
            let are_apart = *is_listener && other.is_ipv6() != address.is_ipv6();
            port != 0
                && !are_apart
                && (other.host == address.host || other.is_wildcard() || address.is_wildcard())
        };
        if let Some((user, ..)) = taken.entry(port).or_default().iter().find(collides) {
            return Err(HostError(format!("{user} and {own} overlap on port {port}; move one of them")));
        }
        taken.entry(port).or_default().push((own, address, true));
    }
    Ok(())
}

/// Waits for the port only if the operator asked for it, so that a second node starts at once.
pub fn bind_http(address: &HostPort, is_given: bool) -> Result<TcpListener, HostError> {
    let address = address.resolve("--http")?;
    let attempt = || listen(address, None, false);
    let listener = if is_given { retry_while_in_use(ErrorKind::AddrInUse, attempt) } else { attempt() };
    listener.map_err(|error| explain(&error, address, "HTTP", "--http"))
}

/// Also gives the address at which other nodes can reach it, taking `advertised_host` for a wildcard.
pub fn bind_cluster(given: &HostPort, advertised_host: &str) -> Result<(TcpListener, Address), HostError> {
    let address = given.resolve("the cluster address")?;
    let listener =
        retry_while_in_use(ErrorKind::AddrInUse, || listen(address, None, false)).map_err(|error| {
            explain(&error, address, "the cluster", "--cluster-listen or this node's entry in --peers")
        })?;
    let port = listener.local_addr().map_err(failed_to("read the cluster port"))?.port();
    let host = if given.is_wildcard() { advertised_host } else { &given.host };
    Ok((listener, Address { host: host.to_owned(), port }))
}

/// Never sets `SO_REUSEPORT`, with which a second broker would silently share the port.
fn listen(address: SocketAddr, settings: Option<&Settings>, is_ipv6_only: bool) -> io::Result<TcpListener> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if is_ipv6_only {
        sockopt::set_ipv6_v6only(&socket, true)?;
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

fn explain(error: &io::Error, address: SocketAddr, user: &str, flags: &str) -> HostError {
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
        for text in ["broker", "broker:1", "10.0.0.1:9092", "[::1]", "[::1]:9092"] {
            assert_eq!(text.parse::<HostPort>().unwrap().to_string(), text);
        }
        assert_eq!("::1".parse(), Ok(HostPort { host: "::1".to_owned(), port: None }));
        for text in ["", ":9092", "broker:99999", "PLAINTEXT://broker:9092", "a:1,b:2"] {
            assert!(text.parse::<HostPort>().is_err(), "{text}");
        }
    }
}
