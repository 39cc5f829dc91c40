//! What an examination gives: findings, and the list of what it could not check.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Display;

use serde::Serialize;

use crate::client::{ClientError, is_denial};

const MAX_FINDINGS_OF_A_KIND: usize = 25;

/// Its text holds names that clients chose, so whoever shows it must escape it.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub examined: String,
    /// The critical ones first.
    pub findings: Vec<Finding>,
    pub unchecked: Vec<Unchecked>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// Names the kind of finding, and never changes.
    pub id: &'static str,
    pub severity: Severity,
    pub subject: String,
    pub evidence: String,
    /// The main numbers of the evidence, for programs.
    pub figures: BTreeMap<&'static str, i64>,
    pub remedy: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Warning,
    /// Clients fail or records are lost, now or within the hour.
    Critical,
}

#[derive(Clone, Debug, Serialize)]
pub struct Unchecked {
    /// A plural, such as "offsets of partitions".
    pub what: &'static str,
    pub cause: Cause,
    pub count: usize,
    /// Why, for the first of them.
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Unreachable,
    Denied,
    Failed,
    /// Left out on purpose, to keep the examination within its bounds.
    Limit,
}

impl Severity {
    pub(crate) fn critical_if(is_critical: bool) -> Self {
        if is_critical { Self::Critical } else { Self::Warning }
    }
}

impl Report {
    pub(crate) fn new(examined: String, mut findings: Vec<Finding>, mut gaps: Gaps) -> Self {
        let urgency = |finding: &Finding| finding.figures.get("seconds_left").copied();
        findings.sort_by_key(|finding| (Reverse(finding.severity), finding.id, urgency(finding)));
        let mut counts = BTreeMap::<_, usize>::new();
        findings.retain(|finding| {
            let count = counts.entry(finding.id).or_default();
            *count += 1;
            *count <= MAX_FINDINGS_OF_A_KIND
        });
        for (id, count) in counts {
            let reason = format!("only {MAX_FINDINGS_OF_A_KIND} of a kind are listed, as of {id}");
            gaps.note("further findings", Cause::Limit, count.saturating_sub(MAX_FINDINGS_OF_A_KIND), reason);
        }
        Self { examined, findings, unchecked: gaps.0.into_values().collect() }
    }

    /// Whether everything that the examination set out to read could be read.
    pub fn is_complete(&self) -> bool {
        self.unchecked.iter().all(|gap| gap.cause == Cause::Limit)
    }
}

/// What could not be checked so far. It has one entry for each kind and cause, however large the cluster.
#[derive(Default)]
pub(crate) struct Gaps(BTreeMap<(&'static str, Cause), Unchecked>);

impl Gaps {
    pub fn note(&mut self, what: &'static str, cause: Cause, count: usize, reason: impl Display) {
        if count > 0 {
            let first = || Unchecked { what, cause, count: 0, reason: reason.to_string() };
            self.0.entry((what, cause)).or_insert_with(first).count += count;
        }
    }

    /// The outcome's value. Otherwise it notes why `count` of `what` went unchecked.
    pub fn take<T>(
        &mut self,
        what: &'static str,
        count: usize,
        outcome: Result<T, ClientError>,
    ) -> Option<T> {
        let error = match outcome {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        let cause = match error {
            ClientError::Connect { .. } | ClientError::Io { .. } => Cause::Unreachable,
            ClientError::Refused { code, .. } if is_denial(code) => Cause::Denied,
            _ => Cause::Failed,
        };
        self.note(what, cause, count, error);
        None
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_values().for_each(|gap| self.note(gap.what, gap.cause, gap.count, gap.reason));
    }

    /// As [`Self::merge`], for a second look at the same things, which must not count twice.
    pub fn overlay(&mut self, other: Self) {
        for (key, gap) in other.0 {
            let count = gap.count;
            let known = self.0.entry(key).or_insert(gap);
            known.count = known.count.max(count);
        }
    }
}
