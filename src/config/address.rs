//! The address of a node or a broker, and how two spellings of one compare.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use crate::protocol::wire::structs;

structs! {
    /// A host name or IP address, with a port.
    #[derive(Eq, PartialOrd, Ord)]
    Address {
        /// The host. An IPv6 address is stored without brackets.
        host: String,
        port: u16,
    }
}

/// Compares two host names as DNS does, without regard to case or a final dot.
pub fn is_same_host(first: &str, second: &str) -> bool {
    first
        .trim_end_matches('.')
        .eq_ignore_ascii_case(second.trim_end_matches('.'))
}

impl Address {
    /// Returns the address in a form that is equal for all of its spellings. No name is looked up.
    pub fn canonical(&self) -> Self {
        let host = match self.ip() {
            Some(ip) => ip.to_string(),
            None => self.host.trim_end_matches('.').to_ascii_lowercase(),
        };
        Self {
            host,
            port: self.port,
        }
    }

    pub fn is_loopback(&self) -> bool {
        self.ip().is_some_and(|ip| ip.is_loopback())
    }

    /// Returns the host's IP address, if that is known without a lookup.
    fn ip(&self) -> Option<IpAddr> {
        if is_same_host(&self.host, "localhost") {
            return Some(Ipv4Addr::LOCALHOST.into());
        }
        self.host.parse().ok().map(|ip: IpAddr| ip.to_canonical())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_names_compare_without_case_or_a_final_dot() {
        assert!(is_same_host("B1.Example.com", "b1.example.com."));
        assert!(!is_same_host("b1.example.com", "b1001.example.com"));
    }
}
