//! The data directories that hold a node's replicas, which Kafka calls `log.dirs`.

use std::path::{Path, PathBuf};

use super::NodeConfig;

/// Whether a data directory takes new replicas, and whether it keeps those that it has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DirUsage {
    #[default]
    Open,
    /// The directory keeps its replicas, and gets new ones only if no open directory is online.
    Cordoned,
    /// The directory is cordoned, and its replicas are moved to the others.
    Draining,
}

/// One data directory that holds replicas.
#[derive(Clone, Debug, Default)]
pub struct LogDirConfig {
    /// The path, whose symbolic links are resolved when the node starts.
    pub path: PathBuf,
    /// The path as the operator has spelt it.
    pub given_path: PathBuf,
    pub usage: DirUsage,
    /// Why the node starts without the directory, if it does.
    pub failure: Option<String>,
}

impl LogDirConfig {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        Self {
            given_path: path.clone(),
            path,
            ..Self::default()
        }
    }
}

impl NodeConfig {
    /// Returns the directories that hold replicas. There is at least one.
    pub fn replica_dirs(&self) -> Vec<LogDirConfig> {
        match self.log_dirs.is_empty() {
            true => vec![LogDirConfig::new(&self.data_dir)],
            false => self.log_dirs.clone(),
        }
    }

    /// Returns every data directory once, starting with the one that holds the metadata.
    pub fn all_dirs(&self) -> Vec<&Path> {
        let others = self.log_dirs.iter().map(|dir| &*dir.path);
        let others = others.filter(|path| *path != self.data_dir);
        [&*self.data_dir].into_iter().chain(others).collect()
    }

    /// Returns the value of `log.dirs`.
    pub fn log_dirs_text(&self) -> String {
        let paths = self.replica_dirs().into_iter();
        Vec::from_iter(paths.map(|dir| dir.path.display().to_string())).join(",")
    }
}
