//! Advertised addresses that a client cannot use. It bootstraps through another, and then hangs.

use std::collections::BTreeMap;

use crate::protocol::ids::BrokerId;
use crate::tools::doctor::observed::Observed;
use crate::tools::doctor::report::{Finding, Severity};
use crate::util::words::{count, some};

pub fn check(seen: &Observed) -> Vec<Finding> {
    let mut owners = BTreeMap::new();
    let mut by_node = BTreeMap::<_, Vec<_>>::new();
    for (&id, broker) in &seen.brokers {
        let owner = *owners.entry(&broker.address).or_insert(id);
        let shared =
            (owner != id).then(|| format!("{} is also the address of broker {owner}", broker.address));
        if let Some(failure) = broker.failure.clone().or(shared) {
            by_node.entry(seen.node_of(id)).or_default().push((id, &broker.address, failure));
        }
    }
    let finding = |(node, failed): (i32, Vec<(BrokerId, &String, String)>)| {
        let ids: Vec<_> = failed.iter().map(|(id, ..)| Some(*id)).collect();
        let led = seen.partitions().filter(|(_, _, partition)| ids.contains(&partition.leader)).count();
        let ports = seen.brokers.keys().filter(|&&id| seen.node_of(id) == node).count();
        let failure = &failed[0].2;
        let addresses = some(failed.iter().map(|(_, address, _)| address));
        let otherwise = match seen.is_kafka() {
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
            remedy: format!(
                "Check that the node runs, and publish or open {addresses}. Otherwise {otherwise}."
            ),
        }
    };
    by_node.into_iter().map(finding).collect()
}
