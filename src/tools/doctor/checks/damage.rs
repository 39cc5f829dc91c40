//! Finds replicas that have stored batches which cannot be read.

use std::collections::BTreeSet;

use crate::tools::doctor::report::{Finding, Severity};
use crate::tools::doctor::snapshot::{ClusterSnapshot, Partition};
use crate::util::words::{count, list_briefly};

pub fn check(snapshot: &ClusterSnapshot) -> Vec<Finding> {
    let found: Vec<_> = snapshot
        .partitions()
        .filter(|(.., partition)| !partition.damaged.is_empty())
        .collect();
    if found.is_empty() {
        return Vec::new();
    }
    let damaged = found.iter().flat_map(|(.., partition)| &partition.damaged);
    let nodes: BTreeSet<_> = damaged.map(|&id| snapshot.node_of(id)).collect();
    let has_no_sound_copy = |partition: &Partition| partition.damaged.len() == partition.isr.len();
    let without_copy = found
        .iter()
        .find(|(.., partition)| has_no_sound_copy(partition))
        .map(|(name, ..)| name);
    let next_step = match without_copy {
        Some(name) => format!(
            "No replica of {name} that is in sync is sound. Put its files back from a backup, or give the damaged \
             records up with `raudal cluster accept-loss {} {}`",
            name.topic, name.partition
        ),
        None => "The replicas are being repaired from sound ones".to_owned(),
    };
    vec![Finding {
        id: "replica-damaged",
        severity: Severity::critical_if(without_copy.is_some()),
        subject: count(found.len(), "partition"),
        evidence: format!(
            "a replica cannot read some of its batches: {}",
            list_briefly(found.iter().map(|(name, ..)| name))
        ),
        figures: [("partitions", found.len() as i64), ("nodes", nodes.len() as i64)].into(),
        remedy: format!(
            "{next_step}. Check the disk of node {}, whose log names the files.",
            list_briefly(&nodes)
        ),
    }]
}
