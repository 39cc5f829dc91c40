//! Turns the log directories of a stopped Kafka into a new data directory. The source is only read.
//!
//! Batches are copied with blocking I/O. Ordinary log recovery then builds their indexes, leader epochs and producer
//! state, so Kafka's index and snapshot files do not have to be trusted.

mod access;
mod batches;
mod groups;
mod kraft;
mod plan;
mod record_reader;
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
use transactions::CommitDecisions;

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
    /// The import cannot go on. The message says why, and usually what the operator can do.
    #[error("{0}")]
    Refused(String),
}

type Result<T> = std::result::Result<T, ImportError>;

fn damaged(path: &Path, reason: impl Display) -> ImportError {
    ImportError::Damaged {
        path: path.to_owned(),
        reason: reason.to_string(),
    }
}

pub struct Options {
    /// Kafka's log directories, from one broker or from several brokers of one cluster.
    pub log_dirs: Vec<PathBuf>,
    /// Kafka's `metadata.log.dir`, if the metadata is not in the log directories.
    pub metadata_dir: Option<PathBuf>,
    /// Kafka's `server.properties`.
    pub config: Option<PathBuf>,
    pub data_dir: PathBuf,
    pub node_id: NodeId,
    /// The topics to leave out.
    pub excluded: Vec<String>,
    /// Whether to go on although some partitions are missing or may be incomplete.
    pub is_partial: bool,
    pub is_dry_run: bool,
}

/// An import that has been planned from Kafka's directories and metadata. Nothing has been written yet, and the topics'
/// records have still to be checked.
pub struct Import {
    options: Options,
    source: Source,
    plan: Plan,
    report: Report,
}

impl Import {
    /// Reads Kafka's directories and metadata, and plans the import. Writes nothing.
    pub fn prepare(options: Options) -> Result<Self> {
        let mut report = Report::default();
        let source = Source::open(&options.log_dirs, options.metadata_dir.as_deref(), &mut report)?;
        Target::check(&options.data_dir, &source)?;
        let metadata = kraft::newest(&source, &mut report)?;
        let plan = Plan::new(&metadata, &source, &options, &mut report)?;
        Ok(Self {
            options,
            source,
            plan,
            report,
        })
    }

    /// Returns the total to which [`Self::run`] advances its progress bar. Unless this is a dry run, each byte counts
    /// twice, because it is read again to build the indexes.
    pub fn work_bytes(&self) -> u64 {
        self.plan.size_bytes() * if self.options.is_dry_run { 1 } else { 2 }
    }

    /// Carries out the import. After a failure, removes what it wrote.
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
            // If the clean-up fails too, the directory stays marked as unfinished, so no node will serve it.
            let _ = target.abandon();
        }
        written.map(|()| self.report)
    }

    /// Copies the topics and the groups' offsets into `data_dir`. In a dry run there is none, and they are only read.
    fn copy(&mut self, data_dir: Option<&Path>) -> Result<()> {
        let Self { plan, report, .. } = self;
        let decisions = CommitDecisions::read(&plan.transaction_logs, report)?;
        for topic in plan.topics.values_mut() {
            let highest_id = records::copy(topic, data_dir, &decisions, report)?;
            plan.next_producer_id.0 = plan.next_producer_id.0.max(highest_id.0 + 1);
        }
        groups::copy(plan, data_dir, &decisions, report)?;
        self.source.check_unchanged()
    }
}
