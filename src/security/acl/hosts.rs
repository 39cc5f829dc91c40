//! Parses the host of an ACL, and matches client addresses against it.

use std::net::IpAddr;

/// The client addresses to which an ACL applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hosts {
    All,
    /// The addresses whose first `bits` bits are those of `base`.
    Range {
        base: IpAddr,
        bits: u32,
    },
}

impl Hosts {
    /// Parses `*`, an IP address in any notation, or a CIDR range. Returns `None` for anything else, since host names
    /// are never resolved.
    pub fn parse(host: &str) -> Option<Self> {
        if host == "*" {
            return Some(Self::All);
        }
        let (address, bits) = host
            .split_once('/')
            .map_or((host, None), |(address, bits)| (address, Some(bits)));
        let address = address
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'))
            .unwrap_or(address);
        let written: IpAddr = address.parse().ok()?;
        let bits = bits.map_or(Some(width(written)), |bits| bits.parse().ok())?;
        let host_bits = width(written).checked_sub(bits)?;
        // An IPv4 address in IPv6 notation, such as `::ffff:10.0.0.1`, must match the IPv4 client.
        let base = written.to_canonical();
        Some(Self::Range {
            base,
            bits: width(base).checked_sub(host_bits)?,
        })
    }

    pub fn contains(self, address: IpAddr) -> bool {
        let Self::Range { base, bits } = self else {
            return true;
        };
        match (base, address.to_canonical()) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros() >= bits,
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros() >= bits,
            _ => false,
        }
    }
}

/// Returns the number of bits in an address.
fn width(address: IpAddr) -> u32 {
    if address.is_ipv4() { 32 } else { 128 }
}
