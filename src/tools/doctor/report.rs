//! The result of an examination: the findings, and the list of what could not be checked.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Display;

use serde::Serialize;

use crate::client::{ClientError, is_authorization_error};

const MAX_FINDINGS_OF_A_KIND: usize = 25;

/// The result of an examination. Its text contains names that clients chose, so code that displays it must escape it.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// A description of the cluster or host that was examined.
    pub examined: String,
    /// The findings, with the critical ones first.
    pub findings: Vec<Finding>,
    pub unchecked: Vec<Unchecked>,
}

/// One problem, with the evidence for it and advice on how to fix it.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// The kind of finding. Programs match on this id, so it never changes.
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
    /// Clients fail or records are lost: now, within the hour, or at the next reboot.
    Critical,
}

/// A number of things of one kind that could not be checked for one cause.
#[derive(Clone, Debug, Serialize)]
pub struct Unchecked {
    /// The kind of thing, as a plural such as "offsets of partitions".
    pub what: &'static str,
    pub cause: Cause,
    pub count: usize,
    /// The error or the limit that applied to the first of these things.
    pub reason: String,
}

/// Why something could not be checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Unreachable,
    Denied,
    Failed,
    /// The doctor skipped it on purpose, to bound its own time and memory.
    Limit,
}

impl Severity {
    pub(crate) fn critical_if(is_critical: bool) -> Self {
        if is_critical {
            Self::Critical
        } else {
            Self::Warning
        }
    }
}

impl Report {
    /// Sorts the findings by severity, then by kind, and then by the time left. Keeps the first
    /// [`MAX_FINDINGS_OF_A_KIND`] of each kind, and lists the rest as unchecked.
    pub(crate) fn new(examined: String, mut findings: Vec<Finding>, mut unchecked: UncheckedList) -> Self {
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
            unchecked.add(
                "further findings",
                Cause::Limit,
                count.saturating_sub(MAX_FINDINGS_OF_A_KIND),
                reason,
            );
        }
        Self {
            examined,
            findings,
            unchecked: unchecked.0.into_values().collect(),
        }
    }

    /// Returns whether everything that the examination set out to read could be read. What the doctor skipped on
    /// purpose, with [`Cause::Limit`], does not make a report incomplete.
    pub fn is_complete(&self) -> bool {
        self.unchecked.iter().all(|entry| entry.cause == Cause::Limit)
    }
}

/// Collects what could not be checked. It has one entry for each kind and cause, so it stays small in a large cluster.
#[derive(Default)]
pub(crate) struct UncheckedList(BTreeMap<(&'static str, Cause), Unchecked>);

impl UncheckedList {
    /// Records that `count` things of the kind `what` went unchecked. Does nothing if `count` is 0.
    pub fn add(&mut self, what: &'static str, cause: Cause, count: usize, reason: impl Display) {
        if count > 0 {
            let first = || Unchecked {
                what,
                cause,
                count: 0,
                reason: reason.to_string(),
            };
            self.0.entry((what, cause)).or_insert_with(first).count += count;
        }
    }

    /// Returns the value of a successful `result`. For an error, records that `count` things of the kind `what` went
    /// unchecked, and returns `None`.
    pub fn ok_or_add<T>(
        &mut self,
        what: &'static str,
        count: usize,
        result: Result<T, ClientError>,
    ) -> Option<T> {
        let error = match result {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        let cause = match error {
            ClientError::Connect { .. } | ClientError::Io { .. } => Cause::Unreachable,
            ClientError::Refused { code, .. } if is_authorization_error(code) => Cause::Denied,
            _ => Cause::Failed,
        };
        self.add(what, cause, count, error);
        None
    }

    /// Adds the entries of `other`, summing the counts.
    pub fn merge(&mut self, other: Self) {
        other
            .0
            .into_values()
            .for_each(|entry| self.add(entry.what, entry.cause, entry.count, entry.reason));
    }

    /// Adds the entries of a second attempt at the same things. Keeps the larger count, so that a thing that failed
    /// both times is not counted twice.
    pub fn merge_repeated(&mut self, other: Self) {
        for (key, entry) in other.0 {
            let count = entry.count;
            let known = self.0.entry(key).or_insert(entry);
            known.count = known.count.max(count);
        }
    }
}
