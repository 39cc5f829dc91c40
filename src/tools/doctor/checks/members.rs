//! Finds stable groups in which some members have nothing to read, because there are too few partitions.

use std::collections::BTreeSet;

use crate::tools::doctor::report::{Finding, Severity};
use crate::tools::doctor::snapshot::{ClusterSnapshot, Group};
use crate::util::words::{count, shell_operand};

pub fn check(snapshot: &ClusterSnapshot) -> Vec<Finding> {
    snapshot
        .groups
        .iter()
        .filter_map(|group| check_group(snapshot, group))
        .collect()
}

fn check_group(snapshot: &ClusterSnapshot, group: &Group) -> Option<Finding> {
    let members = &group
        .description
        .as_ref()
        .filter(|description| description.state == "Stable")?
        .members;
    let idle = members
        .iter()
        .filter(|member| member.assignment.is_empty())
        .count();
    let topics: BTreeSet<_> = members
        .iter()
        .flat_map(|member| member.assignment.keys())
        .collect();
    // The range assignor assigns each topic separately, starting with the first member. So the topic with the most
    // partitions decides how many members have work.
    let partition_counts = topics
        .into_iter()
        .filter_map(|name| Some((snapshot.topics.get(name)?.partitions.len(), name)));
    let (partitions, topic) = partition_counts.max()?;
    let members = members.len();
    (idle > 0 && members > partitions).then(|| Finding {
        id: "idle-members",
        severity: Severity::Warning,
        subject: format!("group {}", group.name),
        evidence: format!(
            "{idle} of its {members} members read nothing: its widest topic, {topic}, has {}",
            count(partitions, "partition")
        ),
        figures: [("members", members as i64), ("idle", idle as i64), ("partitions", partitions as i64)].into(),
        remedy: format!(
            "Unless they are spares, stop {}, or run `raudal topic add-partitions --total {members} {}`, which moves keys.",
            count(idle, "member"),
            shell_operand(topic)
        ),
    })
}
