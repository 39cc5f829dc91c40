//! Detects that the cluster has changed since doctor examined it, so that no finding contradicts the dashboard's
//! tables. Only the findings that a change concerns are withdrawn. A large cluster changes all the time, and would
//! otherwise never show any.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::tables::{GroupTable, PartitionState, Survey};
use crate::coordinator::group::shortened;
use crate::tools::doctor::{Finding, Report};

/// The findings about the states of partitions, which change together.
const REPLICATION_FINDINGS: [&str; 4] = [
    "partition-offline",
    "replica-damaged",
    "below-min-insync",
    "under-replicated",
];

/// The tables at one moment.
pub struct Facts<'a> {
    pub survey: &'a Survey,
    pub groups: &'a GroupTable,
}

/// A hash of the facts on which a finding or a report rests.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Basis(u64);

/// A report, with the facts on which it rests.
pub struct Examination {
    report: Report,
    basis: Basis,
    /// The basis of each of the report's findings.
    finding_bases: Vec<Basis>,
}

/// The part of a report that no change has outdated.
pub struct CurrentReport {
    pub report: Report,
    /// Whether something has changed, so that a new run could find something else.
    pub is_outdated: bool,
}

impl Examination {
    pub fn new(report: Report, facts: &Facts<'_>) -> Self {
        Self {
            basis: facts.basis_of_report(),
            finding_bases: report.findings.iter().map(|it| facts.basis_of(it)).collect(),
            report,
        }
    }

    pub fn still_true(&self, facts: &Facts<'_>) -> CurrentReport {
        let mut report = self.report.clone();
        let mut bases = self.finding_bases.iter();
        report
            .findings
            .retain(|finding| bases.next() == Some(&facts.basis_of(finding)));
        let has_cluster_changed = self.basis != facts.basis_of_report();
        if has_cluster_changed {
            // What could not be checked may be on a node that has come back.
            report.unchecked.clear();
        }
        CurrentReport {
            is_outdated: has_cluster_changed || report.findings.len() < self.report.findings.len(),
            report,
        }
    }
}

impl Facts<'_> {
    fn basis_of_report(&self) -> Basis {
        self.basis(|hasher| self.hash_partitions(hasher))
    }

    fn basis_of(&self, finding: &Finding) -> Basis {
        self.basis(|hasher| match finding.subject.split_once(' ') {
            _ if REPLICATION_FINDINGS.contains(&finding.id) => self.hash_partitions(hasher),
            Some(("topic", topic)) => self.hash_topic(topic, hasher),
            Some(("partition", name)) => {
                self.hash_topic(name.rsplit_once('-').map_or(name, |(topic, _)| topic), hasher);
            }
            Some(("group", rest)) => match rest.rsplit_once(", topic ") {
                Some((group, topic)) => {
                    self.hash_topic(topic, hasher);
                    self.hash_group(group, Some(topic), hasher);
                }
                None => self.hash_group(rest, None, hasher),
            },
            _ => {}
        })
    }

    /// Every basis includes the states of the nodes, since doctor sees the cluster through them.
    fn basis(&self, add: impl FnOnce(&mut DefaultHasher)) -> Basis {
        let mut hasher = DefaultHasher::new();
        for node in self.survey.image.nodes.values() {
            (node.id.0, self.survey.node_state(node) as u8).hash(&mut hasher);
        }
        add(&mut hasher);
        Basis(hasher.finish())
    }

    fn hash_partitions(&self, hasher: &mut DefaultHasher) {
        for topic in self.survey.image.topics.values() {
            for (index, partition) in topic.indexed_partitions() {
                let state = self.survey.partition_state(partition);
                if state != PartitionState::InSync {
                    (&topic.name, index.0, state as u8, partition.isr.len()).hash(hasher);
                }
            }
        }
    }

    /// Hashes what the remedies change: whether the topic exists, its partitions and its settings.
    fn hash_topic(&self, name: &str, hasher: &mut DefaultHasher) {
        let topic = self.survey.image.topics.get(name);
        topic
            .map(|topic| (topic.id.0, topic.partitions.len(), &topic.overrides))
            .hash(hasher);
    }

    /// Hashes whether the group exists, its number of members, and whether it lags in `topic`.
    fn hash_group(&self, id: &str, topic: Option<&str>, hasher: &mut DefaultHasher) {
        let id = shortened(id);
        let rows = || self.groups.rows.iter().filter(|row| row.id == id);
        // A share group's row names no topic.
        rows().next().map(|row| row.members).hash(hasher);
        let in_topic = rows().find(|row| topic.is_some() && row.topic.as_deref() == topic);
        in_topic.map(|row| row.lag_records == Some(0)).hash(hasher);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tools::doctor::Severity;

    #[test]
    fn a_finding_about_a_queue_goes_once_the_group_has_members() {
        for id in ["workers".to_owned(), "w".repeat(300)] {
            let finding = Finding {
                id: "queue-unattended",
                severity: Severity::Warning,
                subject: format!("group {id}, topic jobs"),
                evidence: String::new(),
                figures: Default::default(),
                remedy: String::new(),
            };
            let basis = |members| {
                let mut groups = GroupTable::default();
                groups.rows.push(Default::default());
                groups.rows[0].id = shortened(&id);
                groups.rows[0].members = Some(members);
                let facts = Facts {
                    survey: &Survey::default(),
                    groups: &groups,
                };
                facts.basis_of(&finding)
            };
            assert!(basis(0) == basis(0) && basis(0) != basis(1));
        }
    }
}
