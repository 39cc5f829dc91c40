//! Chooses the node's data directories from `--data-dir` or else from the file.

use std::error::Error;
use std::path::PathBuf;

use clap::Args;

use crate::cli::flag_values::DEFAULT_DATA_DIR;
use crate::config::{ConfigFile, DirUsage, LogDirConfig};

#[derive(Args)]
pub struct DataDirArgs {
    /// Where logs and metadata are kept. Repeat it for each disk [default: ./raudal-data]
    #[arg(long, value_name = "DIR", env = "RAUDAL_DATA_DIR")]
    data_dir: Vec<PathBuf>,
    /// A data directory whose replicas are to be moved to the others, so that it can be removed. May be repeated
    #[arg(long, value_name = "DIR", env = "RAUDAL_DRAIN_DIR")]
    drain_dir: Vec<PathBuf>,
}

#[derive(Default)]
pub struct ChosenDirs {
    /// Where a new node puts its metadata.
    pub metadata: PathBuf,
    pub replicas: Vec<LogDirConfig>,
}

impl DataDirArgs {
    pub fn resolve(&self, file: &ConfigFile) -> Result<ChosenDirs, Box<dyn Error>> {
        // The flag replaces all of the file's directories, which after a migration still hold Kafka's data.
        let (paths, metadata) = match self.data_dir.is_empty() {
            true => (file.log_dirs()?, file.metadata_log_dir()),
            false => (Some(self.data_dir.clone()), None),
        };
        let paths = paths.unwrap_or_else(|| vec![DEFAULT_DATA_DIR.into()]);
        if let Some(dir) = self.drain_dir.iter().find(|dir| !paths.contains(dir)) {
            let dir = dir.display();
            return Err(format!(
                "--drain-dir {dir} is not a data directory; keep it among them until it is empty"
            )
            .into());
        }
        let cordoned = file.cordoned_dirs(&paths)?;
        let replicas = paths.iter().map(|path| LogDirConfig {
            usage: match path {
                _ if self.drain_dir.contains(path) => DirUsage::Draining,
                _ if cordoned.contains(path) => DirUsage::Cordoned,
                _ => DirUsage::Open,
            },
            ..LogDirConfig::new(path)
        });
        let replicas: Vec<_> = replicas.collect();
        if !self.drain_dir.is_empty() && replicas.iter().all(|dir| dir.usage != DirUsage::Open) {
            return Err("--drain-dir leaves no data directory to move the replicas to".into());
        }
        Ok(ChosenDirs {
            metadata: metadata.unwrap_or_else(|| paths[0].clone()),
            replicas,
        })
    }
}
