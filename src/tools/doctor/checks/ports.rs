//! Finds advertised addresses that a client cannot use. A client that bootstraps through a working address then hangs
//! on the partitions whose leader has an unusable one.

use std::collections::BTreeMap;

use crate::protocol::ids::BrokerId;
use crate::tools::doctor::report::{Finding, Severity};
use crate::tools::doctor::snapshot::ClusterSnapshot;
use crate::util::words::{count, list_briefly};

/// A broker whose advertised address is unreachable, or is also that of another broker.
struct UnusablePort<'a> {
    broker: BrokerId,
    address: &'a str,
    reason: String,
}

pub fn check(snapshot: &ClusterSnapshot) -> Vec<Finding> {
    let mut owners = BTreeMap::new();
    let mut by_node = BTreeMap::<_, Vec<_>>::new();
    for (&id, broker) in &snapshot.brokers {
        let owner = *owners.entry(&broker.address).or_insert(id);
        let shared =
            (owner != id).then(|| format!("{} is also the address of broker {owner}", broker.address));
        if let Some(reason) = broker.failure.clone().or(shared) {
            let port = UnusablePort {
                broker: id,
                address: &broker.address,
                reason,
            };
            by_node.entry(snapshot.node_of(id)).or_default().push(port);
        }
    }
    by_node
        .into_iter()
        .map(|(node, failed)| finding(snapshot, node, &failed))
        .collect()
}

/// Returns the finding for a node's unusable ports, of which there must be at least one.
fn finding(snapshot: &ClusterSnapshot, node: i32, failed: &[UnusablePort<'_>]) -> Finding {
    let ids: Vec<_> = failed.iter().map(|port| Some(port.broker)).collect();
    let led = snapshot
        .partitions()
        .filter(|(_, _, partition)| ids.contains(&partition.leader))
        .count();
    let ports = snapshot
        .brokers
        .keys()
        .filter(|&&id| snapshot.node_of(id) == node)
        .count();
    let failure = &failed[0].reason;
    let addresses = list_briefly(failed.iter().map(|port| port.address));
    let otherwise = match snapshot.is_kafka() {
        true => "correct its advertised.listeners",
        false => {
            "restart it with an --advertise HOST:PORT that clients can reach, or with --shards 1 to need one port"
        }
    };
    Finding {
        id: "port-unreachable",
        severity: Severity::Critical,
        subject: format!("node {node}"),
        evidence: format!(
            "{} of its {} cannot be used from here, so clients will hang on the {} led there: {failure}",
            failed.len(),
            count(ports, "advertised port"),
            count(led, "partition"),
        ),
        figures: [
            ("unreachable", failed.len() as i64),
            ("ports", ports as i64),
            ("partitions", led as i64),
        ]
        .into(),
        remedy: format!("Check that the node runs, and publish or open {addresses}. Otherwise {otherwise}."),
    }
}
