//! Notices that one of a node's several disks has failed or hangs, by making a small synced write to each every second.

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{Either, join_all, pending, select};

use super::NodeError;
use crate::config::NodeConfig;
use crate::runtime::env::{At, Disk, DiskError, File, Open, race};
use crate::storage::dirs::DataDirs;

const PROBE_FILE: &str = "disk.probe";
const PROBE_PAUSE: Duration = Duration::from_secs(1);
/// The timeout is counted in steps of this length, so that a pause of the whole process counts as only one.
const TIMEOUT_STEP_MS: u64 = 250;

/// Takes each directory offline whose disk fails. Returns only if that happens to the one with the metadata, without
/// which the node cannot go on.
pub async fn probe_disks<D: Disk>(config: &NodeConfig, dirs: &DataDirs) -> NodeError {
    if !dirs.has_several() {
        return pending().await;
    }
    let timeout_ms = config.settings.disk_timeout_ms;
    let others = dirs
        .all()
        .iter()
        .filter(|dir| !dir.holds_metadata)
        .map(async |dir| {
            while dir.id().is_none() && dir.is_online() {
                D::sleep(PROBE_PAUSE).await;
            }
            if dir.is_online() {
                dir.fail(until_failure::<D>(&dir.path, timeout_ms).await);
            }
        });
    let metadata = Box::pin(until_failure::<D>(&config.data_dir, timeout_ms));
    let reason = match select(metadata, join_all(others)).await {
        Either::Left((reason, _)) => reason,
        Either::Right((_, metadata)) => metadata.await,
    };
    D::give_up_data_dir(&config.data_dir);
    dirs.find(&config.data_dir).inspect(|dir| dir.fail(&reason));
    NodeError::MetadataDisk(reason)
}

/// Takes over from [`probe_disks`] on a shard that is stopping, and ends the shard's operations on each disk that fails
/// or hangs. A time limit on the stop itself would also hit a healthy disk with many logs to sync.
pub async fn probe_disks_during_stop<D: Disk>(config: &NodeConfig, dirs: &DataDirs) {
    // A directory may have no `meta.properties` until it has its id, and no log is open before that.
    let is_in_use = |path: &&Path| match dirs.find(path) {
        Some(dir) => dir.id().is_some(),
        None => dirs.all().iter().any(|dir| dir.id().is_some()),
    };
    let paths = config.all_dirs().into_iter().filter(|_| dirs.has_several());
    let probes = paths.filter(is_in_use).map(async |path| {
        let dir = dirs.find(path);
        if dir.is_none_or(|dir| dir.is_online()) {
            let reason = until_failure::<D>(path, config.settings.disk_timeout_ms).await;
            match dir {
                Some(dir) => dir.fail(reason),
                None => tracing::error!("{}", NodeError::MetadataDisk(reason)),
            }
        }
        D::give_up_data_dir(path);
    });
    join_all(probes).await;
}

/// Probes `dir` until that fails, and returns the reason.
async fn until_failure<D: Disk>(dir: &Path, timeout_ms: u64) -> String {
    loop {
        D::sleep(PROBE_PAUSE).await;
        let timeout = async {
            for _ in 0..timeout_ms.div_ceil(TIMEOUT_STEP_MS) {
                D::sleep(Duration::from_millis(TIMEOUT_STEP_MS)).await;
            }
        };
        match race(probe::<D>(dir), timeout).await {
            Some(Err(error)) if !is_shortage(&error) => return error.to_string(),
            Some(_) => {}
            None => return format!("a write has taken longer than raudal.disk.timeout.ms={timeout_ms}"),
        }
    }
}

async fn probe<D: Disk>(dir: &Path) -> Result<(), DiskError> {
    // Once a disk is unmounted, its path leads to another directory, which can be written but lacks this file.
    let identity = dir.join("meta.properties");
    D::open(&identity, Open::Existing).await.at("open", &identity)?;
    let path = dir.join(PROBE_FILE);
    let file = D::open(&path, Open::Create).await.at("create", &path)?;
    file.write(0, Bytes::from_static(b"\n"))
        .await
        .at("write", &path)?;
    file.sync().await.at("sync", &path)
}

/// Returns whether the cause is a lack of space, memory or file descriptors, which says nothing against the disk.
fn is_shortage(DiskError { source, .. }: &DiskError) -> bool {
    matches!(
        source.kind(),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::OutOfMemory
    ) || matches!(source.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}
