//! Counts a node's client connections against its limits. Shards touch it only to open or close one.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError};

use crate::config::Settings;

#[derive(Default)]
struct Counts {
    all: usize,
    /// Only the addresses that have a connection.
    by_address: HashMap<IpAddr, usize>,
}

#[derive(Clone, Default)]
pub struct Census(Arc<Mutex<Counts>>);

/// Counts until it is dropped.
pub struct Counted(Census, IpAddr);

impl Census {
    /// The error says which limit is in the way.
    pub fn count(&self, address: IpAddr, settings: &Settings) -> Result<Counted, String> {
        let mut counts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let in_all = settings.max_connections;
        let per_address = settings.max_connections_per_address;
        if counts.all >= in_all {
            return Err(format!("the node has the {in_all} connections that max.connections allows"));
        }
        if counts.by_address.get(&address).copied().unwrap_or(0) >= per_address {
            return Err(format!(
                "its address has the {per_address} connections that max.connections.per.ip allows"
            ));
        }
        counts.all += 1;
        *counts.by_address.entry(address).or_default() += 1;
        Ok(Counted(self.clone(), address))
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        let Self(Census(counts), address) = self;
        let mut counts = counts.lock().unwrap_or_else(PoisonError::into_inner);
        counts.all -= 1;
        match counts.by_address.get_mut(address) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(counts.by_address.remove(address)),
        }
    }
}
