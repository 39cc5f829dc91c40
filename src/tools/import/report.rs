//! The report of an import: what it has copied, and what it has left out.

use std::fmt::{self, Display};

use indexmap::IndexMap;
use indicatif::ProgressBar;
use serde::Serialize;

use crate::config::Overrides;

const MAX_EXAMPLES: usize = 10;

#[derive(Default)]
pub struct Report {
    pub topics: Vec<TopicReport>,
    pub totals: Totals,
    /// One warning for each kind of problem, in the order in which they first occurred.
    warnings: IndexMap<String, Warning>,
    pub(super) progress: Option<ProgressBar>,
}

#[derive(Default, Serialize)]
pub struct TopicReport {
    pub name: String,
    pub id: String,
    pub partitions: u64,
    /// The number of records, including those of aborted transactions and excluding markers.
    pub records: u64,
    pub bytes: u64,
    pub settings: Overrides,
}

#[derive(Default, Serialize)]
pub struct Totals {
    pub topics: u64,
    pub partitions: u64,
    pub records: u64,
    pub bytes: u64,
    pub groups: u64,
    pub offsets: u64,
    pub users: u64,
    pub acls: u64,
    pub quotas: u64,
}

/// One kind of problem, and how many things have it.
#[derive(Default, Serialize)]
pub struct Warning {
    pub problem: String,
    pub count: u64,
    /// The names of the first few things that have the problem.
    pub examples: Vec<String>,
}

impl Warning {
    pub(super) fn about(problem: impl Display) -> Self {
        Self {
            problem: problem.to_string(),
            ..Self::default()
        }
    }

    pub(super) fn add(&mut self, subject: impl Display) {
        self.count += 1;
        if self.examples.len() < MAX_EXAMPLES {
            self.examples.push(subject.to_string());
        }
    }
}

impl Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.problem, self.examples.join(", "))?;
        match self.count - self.examples.len() as u64 {
            0 => Ok(()),
            more => write!(f, " and {more} more"),
        }
    }
}

impl Report {
    pub fn warnings(&self) -> impl Iterator<Item = &Warning> {
        self.warnings.values()
    }

    /// Records that `subject` has `problem`. Subjects with the same problem share one warning.
    pub(super) fn warn(&mut self, problem: impl Display, subject: impl Display) {
        self.warnings
            .entry(problem.to_string())
            .or_insert_with(|| Warning::about(problem))
            .add(subject);
    }

    pub(super) fn add_warning(&mut self, warning: Warning) {
        self.warnings.insert(warning.problem.clone(), warning);
    }

    pub(super) fn add_topic(&mut self, topic: TopicReport) {
        self.totals.topics += 1;
        self.totals.partitions += topic.partitions;
        self.totals.records += topic.records;
        self.totals.bytes += topic.bytes;
        self.topics.push(topic);
    }

    /// Advances the progress bar, if there is one.
    pub(super) fn advance(&self, bytes: u64) {
        self.progress.iter().for_each(|bar| bar.inc(bytes));
    }
}
