//! Turns the log directories of a stopped Kafka into a new data directory. The source is only read.
//!
//! Batches are copied with blocking I/O. Their indexes, leader epochs and producer state are then built by
//! ordinary recovery, so none of Kafka's side files has to be trusted.

mod access;
mod batches;
mod groups;
mod kraft;
mod plan;
mod records;
mod report;
mod retention;
mod segments;
mod settings;
mod source;
mod target;
mod transactions;

use std::fmt::Display;
use std::path::{Path, PathBuf};

use indicatif::ProgressBar;

pub use report::{Report, TopicReport, Totals, Warning};

use crate::metadata::raft::QuorumError;
use crate::protocol::ids::NodeId;
use crate::runtime::env::DiskError;
use crate::runtime::host_error::HostError;
use crate::storage::log::LogError;
use plan::Plan;
use source::Source;
use target::Target;
use transactions::Decisions;

#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error(transparent)]
    Log(#[from] LogError),
    #[error(transparent)]
    Metadata(#[from] QuorumError),
    #[error(transparent)]
    Host(#[from] HostError),
    #[error("{} is damaged: {reason}", path.display())]
    Damaged { path: PathBuf, reason: String },
    #[error("{0}")]
    Refused(String),
}

type Result<T> = std::result::Result<T, ImportError>;

fn damaged(path: &Path, reason: impl Display) -> ImportError {
    ImportError::Damaged { path: path.to_owned(), reason: reason.to_string() }
}

pub struct Options {
    /// Of one broker, or of several of one cluster.
    pub log_dirs: Vec<PathBuf>,
    pub metadata_dir: Option<PathBuf>,
    /// Kafka's `server.properties`.
    pub config: Option<PathBuf>,
    pub data_dir: PathBuf,
    pub node_id: NodeId,
    pub excluded: Vec<String>,
    /// Whether to go on although some partitions are not all there.
    pub is_partial: bool,
    pub is_dry_run: bool,
}

/// An import that has passed the checks that need no reading of records.
pub struct Import {
    options: Options,
    source: Source,
    plan: Plan,
    report: Report,
}

impl Import {
    pub fn prepare(options: Options) -> Result<Self> {
        let mut report = Report::default();
        let source = Source::open(&options.log_dirs, options.metadata_dir.as_deref(), &mut report)?;
        Target::check(&options.data_dir, &source)?;
        let metadata = kraft::newest(&source, &mut report)?;
        let plan = Plan::new(&metadata, &source, &options, &mut report)?;
        Ok(Self { options, source, plan, report })
    }

    /// How far [`Self::run`] takes its progress bar. What is written is read once more, to index it.
    pub fn work_bytes(&self) -> u64 {
        self.plan.size_bytes() * if self.options.is_dry_run { 1 } else { 2 }
    }

    /// After a failure the data directory is empty again.
    pub fn run(mut self, progress: ProgressBar) -> Result<Report> {
        self.report.progress = Some(progress);
        if self.options.is_dry_run {
            self.copy(None)?;
            return Ok(self.report);
        }
        let target = Target::claim(&self.options.data_dir, &self.source, &mut self.report)?;
        let written = self
            .copy(Some(&target.dir))
            .and_then(|()| target.finish(self.plan, self.options.node_id, &self.report));
        if written.is_err() {
            // What cannot be removed stays marked as unfinished.
            let _ = target.abandon();
        }
        written.map(|()| self.report)
    }

    fn copy(&mut self, data_dir: Option<&Path>) -> Result<()> {
        let Self { plan, report, .. } = self;
        let decisions = Decisions::read(&plan.transaction_logs, report)?;
        for topic in plan.topics.values_mut() {
            let highest_id = records::copy(topic, data_dir, &decisions, report)?;
            plan.next_producer_id.0 = plan.next_producer_id.0.max(highest_id.0 + 1);
        }
        groups::copy(plan, data_dir, &decisions, report)?;
        self.source.check_unchanged()
    }
}
