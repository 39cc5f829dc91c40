//! Enforces `max.connections` and `max.connections.per.ip` across all the shards of a node.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError};

use crate::config::Settings;

#[derive(Default)]
struct Counts {
    total: usize,
    /// The count for each address that has at least one connection.
    by_address: HashMap<IpAddr, usize>,
}

/// Counts a node's client connections. The shards share it, but lock it only when a connection opens or closes.
#[derive(Clone, Default)]
pub struct ConnectionQuotas {
    counts: Arc<Mutex<Counts>>,
}

/// The limit that a new connection would exceed.
#[derive(Debug, thiserror::Error)]
pub enum TooManyConnections {
    #[error("the node has the {0} connections that max.connections allows")]
    OnNode(usize),
    #[error("its address has the {0} connections that max.connections.per.ip allows")]
    FromAddress(usize),
}

/// Counts one connection towards the limits until it is dropped.
pub struct ConnectionPermit {
    counts: Arc<Mutex<Counts>>,
    address: IpAddr,
}

impl ConnectionQuotas {
    /// Counts a new connection from `address`, unless that would exceed a limit.
    pub fn acquire(
        &self,
        address: IpAddr,
        settings: &Settings,
    ) -> Result<ConnectionPermit, TooManyConnections> {
        let mut counts = self.counts.lock().unwrap_or_else(PoisonError::into_inner);
        if counts.total >= settings.max_connections {
            return Err(TooManyConnections::OnNode(settings.max_connections));
        }
        if counts.by_address.get(&address).copied().unwrap_or(0) >= settings.max_connections_per_address {
            return Err(TooManyConnections::FromAddress(
                settings.max_connections_per_address,
            ));
        }
        counts.total += 1;
        *counts.by_address.entry(address).or_default() += 1;
        Ok(ConnectionPermit {
            counts: self.counts.clone(),
            address,
        })
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        let mut counts = self.counts.lock().unwrap_or_else(PoisonError::into_inner);
        counts.total -= 1;
        match counts.by_address.get_mut(&self.address) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(counts.by_address.remove(&self.address)),
        }
    }
}
