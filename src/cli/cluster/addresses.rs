//! Checks, for `raudal cluster status`, that each live broker answers at its advertised address.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::client::{self, Cluster, Connection, Options, address_of};
use crate::config::Address;
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::DescribedBroker;

/// How long an address has to answer. That is long enough for one lost SYN to be sent again.
const TIMEOUT: Duration = Duration::from_secs(3);
/// The most addresses that are tried at once. Each takes a thread and a socket.
const MAX_PARALLEL_CHECKS: usize = 256;

/// A broker that does not answer at its advertised address.
#[derive(Serialize)]
pub struct UnreachableBroker {
    pub broker: i32,
    pub address: String,
    pub reason: String,
    /// Whether several nodes advertise this loopback address, each for the tools on its own host. It cannot lead to all
    /// of them, and that is no fault.
    pub local_only: bool,
}

/// Returns the live brokers that this host cannot reach, on the listener to which `cluster` is connected.
pub fn find_unreachable(cluster: &mut Cluster) -> client::Result<Vec<UnreachableBroker>> {
    let described = cluster.describe_brokers()?;
    let mut brokers = described.brokers;
    brokers.retain(|broker| !broker.is_fenced);
    // The check needs no login, so no password goes to an address that may lead elsewhere.
    let options = Options {
        connect_timeout: TIMEOUT,
        request_timeout: TIMEOUT,
        login: None,
        ..cluster.options().clone()
    };
    let mut unreachable = Vec::new();
    for batch in brokers.chunks(MAX_PARALLEL_CHECKS) {
        let failures = check_in_parallel(batch, &described.cluster_id, &options);
        unreachable.extend(batch.iter().filter_map(|broker| {
            Some(UnreachableBroker {
                reason: failures.get(&broker.broker_id)?.clone(),
                broker: broker.broker_id.0,
                address: address_of(&broker.host, broker.port),
                local_only: is_local_only(broker, &brokers),
            })
        }));
    }
    Ok(unreachable)
}

/// Returns the reason for each broker that fails. A name lookup has no timeout, so a thread that is late is not joined,
/// and is left to end by itself.
fn check_in_parallel(
    brokers: &[DescribedBroker],
    cluster_id: &str,
    options: &Options,
) -> BTreeMap<BrokerId, String> {
    let deadline = Instant::now() + TIMEOUT;
    let (result_sender, results) = flume::bounded(brokers.len());
    let mut failures = BTreeMap::new();
    for broker in brokers {
        let id = broker.broker_id;
        let address = address_of(&broker.host, broker.port);
        let cluster_id = cluster_id.to_owned();
        let options = options.clone();
        let result_sender = result_sender.clone();
        let check = move || {
            let checked = Connection::open(&address, &options)
                .and_then(|mut connection| connection.check_identity(&cluster_id, id));
            drop(result_sender.send((id, checked)));
        };
        let unless_answered = match thread::Builder::new().spawn(check) {
            Ok(_) => format!("no answer within {} s", TIMEOUT.as_secs()),
            Err(error) => format!("cannot start a thread to check it: {error}"),
        };
        failures.insert(id, unless_answered);
    }
    drop(result_sender);
    while let Ok((id, checked)) = results.recv_deadline(deadline) {
        match checked {
            Ok(()) => failures.remove(&id),
            Err(error) => failures.insert(id, error.to_string()),
        };
    }
    failures
}

fn is_local_only(broker: &DescribedBroker, all: &[DescribedBroker]) -> bool {
    let canonical = |broker: &DescribedBroker| {
        let address = Address {
            host: broker.host.clone(),
            port: broker.port as u16,
        };
        address.canonical()
    };
    let address = canonical(broker);
    address.is_loopback() && all.iter().filter(|other| canonical(other) == address).count() > 1
}
