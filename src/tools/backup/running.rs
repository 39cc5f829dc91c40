//! Keeps `prune` and `create` from running at the same time, since `create` relies on objects that no manifest names yet.
//!
//! Each first writes a marker object and then looks for the other's, so at least one of two sees the other. That needs
//! no conditional write. The marker of a command that has died expires. A restore leaves a marker too, if it may write,
//! so that `prune` does not delete its backup.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use super::threads::repeating;
use super::{BackupError, Repository, Result, now_ms};

const MARKERS_DIR: &str = "backup-runs";
const RENEWAL_INTERVAL: Duration = Duration::from_secs(30);
/// The age at which others ignore a marker. Its owner stops trusting it at half of that.
const EXPIRY_MS: i64 = 600_000;

#[derive(Clone, Copy)]
pub(super) enum Command {
    Create,
    Prune,
    Restore,
}

impl Command {
    fn name(self) -> &'static str {
        match self {
            Self::Create => "create",
            Self::Prune => "prune",
            Self::Restore => "restore",
        }
    }

    /// Returns the commands during which this one must not start.
    fn waits_for(self) -> &'static [Self] {
        match self {
            Self::Create => &[Self::Prune],
            Self::Prune => &[Self::Create, Self::Restore],
            Self::Restore => &[],
        }
    }
}

/// The marker of this process.
pub(super) struct Running<'a> {
    repository: &'a Repository,
    name: String,
    /// When the last successful renewal began. It is wall-clock time, which also passes while the host is suspended.
    renewed_ms: AtomicI64,
}

impl<'a> Running<'a> {
    /// Runs `work` under a marker, unless the other command is running.
    pub fn run<T>(
        repository: &'a Repository,
        command: Command,
        work: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let running = Self {
            repository,
            name: format!("{}-{:016x}", command.name(), fastrand::u64(..)),
            renewed_ms: now_ms().into(),
        };
        if let Err(error) = running.renew() {
            return match command {
                // A restore must also work with read-only access.
                Command::Restore => work(&running),
                Command::Create | Command::Prune => Err(error),
            };
        }
        let result = (running.check_other_markers(command))
            .and_then(|()| repeating(RENEWAL_INTERVAL, || drop(running.renew()), || work(&running)));
        // A marker that cannot be removed expires.
        let _ = repository.delete(&format!("{MARKERS_DIR}/{}", running.name));
        result
    }

    /// Fails if the marker has not been renewed for so long that the other command may have started.
    pub fn check(&self) -> Result<()> {
        if now_ms() - self.renewed_ms.load(Ordering::Relaxed) < EXPIRY_MS / 2 {
            return Ok(());
        }
        let url = &self.repository.url;
        Err(BackupError::Refused(format!(
            "nothing could be written to {url} for several minutes; run the command again"
        )))
    }

    fn renew(&self) -> Result<()> {
        let began_ms = now_ms();
        self.check()?;
        let name = format!("{MARKERS_DIR}/{}", self.name);
        self.repository.put(&name, "running\n")?;
        self.check()?;
        self.renewed_ms.store(began_ms, Ordering::Relaxed);
        Ok(())
    }

    /// Fails if the other command has a live marker, and deletes the expired ones.
    fn check_other_markers(&self, command: Command) -> Result<()> {
        let url = &self.repository.url;
        let markers = self.repository.objects_in(MARKERS_DIR)?;
        // Ages are measured against this command's own marker, so that only the store's clock counts.
        let Some(own) = markers.iter().find(|marker| marker.name == self.name) else {
            let reason =
                format!("{url} does not list an object that was just written, so it cannot hold backups");
            return Err(BackupError::Refused(reason));
        };
        for marker in &markers {
            let name = format!("{MARKERS_DIR}/{}", marker.name);
            if own.modified_ms.saturating_sub(marker.modified_ms) > EXPIRY_MS {
                let _ = self.repository.delete(&name);
            } else if let Some(other) = (command.waits_for().iter().map(|other| other.name()))
                .find(|other| marker.name.starts_with(other))
            {
                return Err(BackupError::Refused(format!(
                    "`raudal backup {other}` is running on {url}; if it was killed, wait {} minutes or delete {name}",
                    EXPIRY_MS / 60_000
                )));
            }
        }
        Ok(())
    }
}
