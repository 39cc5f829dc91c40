//! Finds share groups that have a backlog and no members, that cannot write their dead letters, or that mostly retry.

use crate::tools::doctor::report::{Finding, Severity};
use crate::tools::doctor::snapshot::{ClusterSnapshot, Group, Queue};
use crate::util::words::{count, shell_operand};

/// Fewer redeliveries than this between the two samples are too few to judge by.
const MIN_REDELIVERIES: i64 = 100;

pub fn check(snapshot: &ClusterSnapshot) -> Vec<Finding> {
    let mut findings = Vec::new();
    for group in &snapshot.groups {
        for (topic, queue) in &group.queues {
            let subject = format!("group {}, topic {topic}", group.name);
            let checks = [unattended, blocked_dead_letters, retrying];
            findings.extend(
                checks
                    .iter()
                    .filter_map(|check| check(group, queue, subject.clone())),
            );
        }
    }
    findings
}

fn unattended(group: &Group, queue: &Queue, subject: String) -> Option<Finding> {
    let backlog = queue.backlog - queue.blocked_dead_letters;
    (!group.has_members && backlog > 0).then(|| Finding {
        id: "queue-unattended",
        severity: Severity::Warning,
        subject,
        evidence: format!("it has a backlog of {} and no members", count(backlog, "record")),
        figures: [("backlog", backlog)].into(),
        remedy: format!(
            "Start its workers. If it is abandoned, run `raudal group delete {}`.",
            shell_operand(&group.name)
        ),
    })
}

fn blocked_dead_letters(group: &Group, queue: &Queue, subject: String) -> Option<Finding> {
    let waiting = queue.blocked_dead_letters;
    (waiting > 0).then(|| Finding {
        id: "dead-letters-blocked",
        severity: Severity::Critical,
        subject,
        evidence: format!(
            "{} cannot be written, and a partition stops delivering when too many wait",
            count(waiting, "dead letter")
        ),
        figures: [("waiting", waiting)].into(),
        remedy: format!(
            "The leader's log has the cause. `raudal config describe --changed --group {}` names the dead-letter \
             topic, which must exist, have errors.deadletterqueue.group.enable=true, and accept writes.",
            shell_operand(&group.name)
        ),
    })
}

fn retrying(_: &Group, queue: &Queue, subject: String) -> Option<Finding> {
    let Queue {
        redeliveries,
        finished,
        ..
    } = *queue;
    (redeliveries >= MIN_REDELIVERIES && redeliveries > finished).then(|| Finding {
        id: "queue-retrying",
        severity: Severity::Warning,
        subject,
        evidence: format!(
            "records were delivered again {redeliveries} times while the group got past {}",
            count(finished, "record")
        ),
        figures: [("redeliveries", redeliveries), ("finished", finished)].into(),
        remedy: "Look for the failure in the workers' logs. If they are only slow, have them fetch fewer records at once, \
                 or raise the group's share.record.lock.duration.ms."
            .to_owned(),
    })
}
