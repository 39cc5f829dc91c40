//! Examines and locks a node's data directories before it starts. It finds the one with the metadata, and tells a new
//! disk from one that has failed or is not mounted.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::config::{LogDirConfig, NodeConfig, parse_properties};
use crate::protocol::wire::structs;
use crate::runtime::env::temporary_path_of;
use crate::runtime::host_error::{HostError, failed_to};
use crate::storage::lock;
use crate::storage::stored::{Magic, decode_checksummed, encode_checksummed};

/// The key in `meta.properties` that is `false` in every data directory but the one with the metadata.
pub const HOLDS_METADATA_KEY: &str = "holds.metadata";
/// The file beside the metadata that lists the other data directories of the last run.
const LIST_FILE: &str = "directories.list";
const LIST_MAGIC: Magic = *b"RAUDALDD";
/// The file that an operator creates in an empty directory, so that it replaces the one with the metadata.
const METADATA_LOSS_ACCEPTED: &str = "accept-metadata-loss";

structs! {
    /// A data directory that the node has used before.
    KnownDir {
        given_path: String,
        /// Where the directory's file system was mounted.
        mount_point: String,
    }
}

/// What a data directory holds, by its `meta.properties`.
#[derive(PartialEq, Eq)]
enum Content {
    Missing,
    /// The directory has no such file, or one that Raudal has not written.
    Unused,
    Metadata,
    OnlyReplicas,
    Unreadable(String),
}

impl Content {
    fn of(dir: &Path) -> Self {
        let path = dir.join("meta.properties");
        let text = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound && dir.exists() => return Self::Unused,
            Err(error) if error.kind() == ErrorKind::NotFound => return Self::Missing,
            Err(error) => return Self::Unreadable(format!("cannot read {}: {error}", path.display())),
            Ok(text) => text,
        };
        let Ok(entries) = parse_properties(&path, &text) else {
            return Self::Unreadable(format!("{} is damaged", path.display()));
        };
        let value = |key| {
            entries
                .iter()
                .find(|entry| entry.name == key)
                .map(|entry| &*entry.value)
        };
        match (value("raudal.format"), value(HOLDS_METADATA_KEY)) {
            (None, _) => Self::Unused,
            (Some(_), Some("false")) => Self::OnlyReplicas,
            (Some(_), _) => Self::Metadata,
        }
    }
}

/// Makes the paths in `config` absolute, sets `config.data_dir` to the directory that really holds the metadata, and
/// marks the directories that the node must start without. It changes no file.
pub fn survey(config: &mut NodeConfig) -> Result<(), HostError> {
    config.log_dirs = config.replica_dirs();
    config.data_dir = resolve(&config.data_dir)?;
    for dir in &mut config.log_dirs {
        dir.path = resolve(&dir.path)?;
        dir.given_path = std::path::absolute(&dir.given_path).unwrap_or_else(|_| dir.path.clone());
    }
    check_distinct(&config.log_dirs)?;
    let metadata_dir = find_metadata(config)?;
    if config.log_dirs.iter().all(|dir| dir.path != config.data_dir) && metadata_dir != config.data_dir {
        tracing::warn!(
            "metadata.log.dir is ignored, since the metadata is in {}",
            metadata_dir.display()
        );
    }
    config.data_dir = metadata_dir;
    let known = load_list(&config.data_dir);
    for dir in config
        .log_dirs
        .iter_mut()
        .filter(|dir| dir.path != config.data_dir)
    {
        dir.failure = find_failure(dir, entry_for(dir, &known));
    }
    Ok(())
}

/// Returns the absolute path of `dir` without symbolic links, as far as it exists.
fn resolve(dir: &Path) -> Result<PathBuf, HostError> {
    let dir =
        std::path::absolute(dir).map_err(failed_to(format!("use {} as a data directory", dir.display())))?;
    let resolved = dir.ancestors().find_map(|existing| {
        let rest = dir.strip_prefix(existing).ok()?;
        Some(existing.canonicalize().ok()?.iter().chain(rest).collect())
    });
    Ok(resolved.unwrap_or(dir))
}

/// Fails if two of the directories are the same one, or if one lies inside another.
fn check_distinct(dirs: &[LogDirConfig]) -> Result<(), HostError> {
    let inode = |dir: &LogDirConfig| {
        fs::metadata(&dir.path)
            .ok()
            .map(|found| (found.dev(), found.ino()))
    };
    for (position, one) in dirs.iter().enumerate() {
        for other in &dirs[..position] {
            let problem = if one.path == other.path || inode(one).is_some_and(|it| inode(other) == Some(it)) {
                "are the same directory; name it once"
            } else if one.path.starts_with(&other.path) || other.path.starts_with(&one.path) {
                "lie inside each other; choose separate ones"
            } else {
                continue;
            };
            let [one, other] = [one, other].map(|dir| dir.given_path.display());
            return Err(HostError(format!(
                "the data directories {other} and {one} {problem}"
            )));
        }
    }
    Ok(())
}

/// Returns the directory that holds the metadata, or that is to get it on a new node.
fn find_metadata(config: &NodeConfig) -> Result<PathBuf, HostError> {
    let dirs = Vec::from_iter(config.all_dirs().into_iter().map(|dir| (dir, Content::of(dir))));
    let with = |wanted| {
        dirs.iter()
            .filter(move |(_, content)| *content == wanted)
            .map(|(dir, _)| *dir)
    };
    match Vec::from_iter(with(Content::Metadata))[..] {
        [] => {}
        [only] => return Ok(only.to_owned()),
        [one, other, ..] => {
            return Err(HostError(format!(
                "both {} and {} hold the metadata of a node; leave out or empty the one that is not this node's",
                one.display(),
                other.display()
            )));
        }
    }
    // A directory that cannot be read may be the one with the metadata.
    if let Some((_, Content::Unreadable(reason))) =
        (dirs.iter()).find(|(_, content)| dirs.len() > 1 && matches!(content, Content::Unreadable(_)))
    {
        return Err(HostError(format!(
            "{reason}, and no other data directory holds the metadata"
        )));
    }
    let Some(used) = with(Content::OnlyReplicas).next() else {
        return Ok(config.data_dir.clone());
    };
    let replacement = with(Content::Unused).find(|dir| dir.join(METADATA_LOSS_ACCEPTED).exists());
    if let Some(replacement) = replacement.filter(|_| !config.is_standalone()) {
        return Ok(replacement.to_owned());
    }
    let remedy = match config.is_standalone() {
        true => "a standalone node cannot go on without it".to_owned(),
        false => {
            format!("create the file {METADATA_LOSS_ACCEPTED} in the empty data directory that replaces it")
        }
    };
    Err(HostError(format!(
        "{} holds replicas, but none of the data directories holds the node's metadata; mount that disk, and name its \
         directory too. If the disk is lost, {remedy}",
        used.display()
    )))
}

/// Returns why the node must start without `dir`, if it must. `known` is what the last run noted about it.
fn find_failure(dir: &LogDirConfig, known: Option<&KnownDir>) -> Option<String> {
    let content = Content::of(&dir.path);
    if let Content::Unreadable(reason) = content {
        return Some(reason);
    }
    let former_mount = Path::new(&known?.mount_point);
    let mount = mount_point(&dir.path);
    match content {
        // Using the bare mount point would fill the disk beneath it, and hide that the real disk is missing.
        Content::Missing | Content::Unused if former_mount != mount && former_mount.starts_with(mount) => {
            Some(format!(
                "nothing is mounted on {} any more; mount the disk, or start once without this directory",
                former_mount.display()
            ))
        }
        Content::Missing => {
            Some("it is missing; bring it back, or create it to use it as an empty one".to_owned())
        }
        Content::Unused if dir.path.join("meta.properties").exists() => {
            Some("its meta.properties is damaged, since it lacks raudal.format".to_owned())
        }
        _ => None,
    }
}

/// Returns the outermost directory on the file system that holds `dir`, or that would hold it.
fn mount_point(dir: &Path) -> &Path {
    let devices = dir
        .ancestors()
        .filter_map(|dir| Some((dir, fs::metadata(dir).ok()?.dev())));
    let devices: Vec<_> = devices.collect();
    let on_same_device = devices.iter().take_while(|(_, device)| *device == devices[0].1);
    on_same_device.last().map_or(dir, |(outermost, _)| outermost)
}

/// Creates and locks the directories that [`survey`] has found usable. One that is in use already and can no longer be
/// written is marked as failed. Returns the open files that hold the locks until they are dropped.
pub fn lock_all(config: &mut NodeConfig) -> Result<Vec<File>, HostError> {
    let metadata_dir = &config.data_dir;
    let mut locks = vec![lock::lock(metadata_dir)?.1];
    lock::check_no_unfinished_import(metadata_dir)?;
    let before = load_list(metadata_dir);
    let mut list = Vec::new();
    for dir in config.log_dirs.iter_mut().filter(|dir| dir.path != *metadata_dir) {
        let known = entry_for(dir, &before);
        if dir.failure.is_none() {
            lock::check_no_unfinished_import(&dir.path)?;
            match lock::try_lock(&dir.path) {
                Ok((_, lock)) => locks.push(lock),
                Err(error) if known.is_some() && error.kind() != ErrorKind::WouldBlock => {
                    dir.failure = Some(format!("cannot write to it: {error}"));
                }
                Err(error) => return Err(lock::explain(&dir.path, &error)),
            }
        }
        list.extend(match dir.failure {
            Some(_) => known.cloned(),
            None => Some(KnownDir {
                given_path: dir.given_path.display().to_string(),
                mount_point: mount_point(&dir.path).display().to_string(),
            }),
        });
    }
    if list != before {
        let path = metadata_dir.join(LIST_FILE);
        store_list(&path, &list).map_err(failed_to(format!("write {}", path.display())))?;
    }
    if Content::of(metadata_dir) == Content::Metadata {
        // The file has done its job, and usually does not exist.
        let _ = fs::remove_file(metadata_dir.join(METADATA_LOSS_ACCEPTED));
    }
    Ok(locks)
}

/// Locks the directories for a tool that changes the logs. Fails if the node has had a further directory that is left
/// out, since the tool would take its replicas for lost.
pub fn lock_for_tool(config: &NodeConfig) -> Result<Vec<File>, HostError> {
    let known = load_list(&config.data_dir);
    let given = config.all_dirs();
    if known.len() >= given.len() {
        let paths = Vec::from_iter(known.iter().map(|known| &*known.given_path)).join(" and ");
        return Err(HostError(format!(
            "the node has also used {paths}; pass each data directory with --data-dir, even one whose disk has failed"
        )));
    }
    let has_failed = |path| (config.log_dirs.iter()).any(|dir| dir.path == path && dir.failure.is_some());
    let usable = given.into_iter().filter(|&dir| !has_failed(dir));
    usable.map(|dir| Ok(lock::lock(dir)?.1)).collect()
}

fn entry_for<'a>(dir: &LogDirConfig, list: &'a [KnownDir]) -> Option<&'a KnownDir> {
    list.iter()
        .find(|known| Path::new(&known.given_path) == dir.given_path)
}

/// Returns the directories of the last run. Without the file, an empty directory counts as a new disk, and the
/// inventory still shows which replicas are missing.
fn load_list(metadata_dir: &Path) -> Vec<KnownDir> {
    let bytes = fs::read(metadata_dir.join(LIST_FILE)).unwrap_or_default();
    decode_checksummed(LIST_MAGIC, &bytes).unwrap_or_default()
}

fn store_list(path: &Path, list: &[KnownDir]) -> io::Result<()> {
    let temporary = temporary_path_of(path);
    let mut file = File::create(&temporary)?;
    file.write_all(&encode_checksummed(LIST_MAGIC, &list.to_vec()))?;
    file.sync_all()?;
    fs::rename(temporary, path)?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}
