//! Settled groups in which some members have nothing to read, because there are too few partitions.

use std::collections::BTreeSet;

use crate::tools::doctor::observed::{Group, Observed};
use crate::tools::doctor::report::{Finding, Severity};
use crate::util::words::{count, operand};

pub fn check(seen: &Observed) -> Vec<Finding> {
    seen.groups.iter().filter_map(|group| judge(seen, group)).collect()
}

fn judge(seen: &Observed, group: &Group) -> Option<Finding> {
    let members = &group.description.as_ref().filter(|found| found.state == "Stable")?.members;
    let idle = members.iter().filter(|member| member.assignment.is_empty()).count();
    let topics: BTreeSet<_> = members.iter().flat_map(|member| member.assignment.keys()).collect();
    // The range assignor deals each topic out from the first member, so only the widest topic counts.
    let widths = topics.into_iter().filter_map(|name| Some((seen.topics.get(name)?.partitions.len(), name)));
    let (partitions, topic) = widths.max()?;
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
            operand(topic)
        ),
    })
}
