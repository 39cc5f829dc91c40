//! Opens a log: builds it from what recovery has found, and starts its writer.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::rc::Rc;

use super::checkpoint::{Checkpoints, SYNC_MARK_FILE};
use super::committed::Committed;
use super::open_files::LazyFile;
use super::recovery::{Recovered, recover};
use super::upkeep::Upkeep;
use super::{Log, LogError, State, Storage};
use crate::config::{Fsync, TopicSettings};
use crate::env::{Disk, Open};
use crate::ids::Uuid;

impl<D: Disk> Log<D> {
    /// Opens the log in `dir`, or creates it.
    pub async fn open(
        storage: &Rc<Storage<D>>,
        dir: PathBuf,
        topic_id: Uuid,
        settings: TopicSettings,
    ) -> Result<Rc<Self>, LogError> {
        let Recovered {
            segments,
            producers,
            epochs,
            stored_epochs,
            history,
            end,
            synced,
            checkpointed,
            is_new,
            rebuilt_index,
        } = recover(storage, &dir, topic_id, settings).await?;
        let committed = history.committed.max(history.start).max(segments[0].base).min(end.offset);
        let log = Rc::new(Self {
            storage: storage.clone(),
            settings: settings.into(),
            state: Cell::new(State::Open),
            is_new,
            segments: segments.into(),
            producers: producers.into(),
            epochs: epochs.into(),
            accepted: end.into(),
            written: end.into(),
            synced: synced.min(end).into(),
            secured: end.into(),
            committed: Committed::new(committed),
            must_sync: Cell::default(),
            history: history.into(),
            rewriting: Default::default(),
            progress: Default::default(),
            queue: RefCell::default(),
            queued: Default::default(),
            awaits_room: Cell::new(false),
            last_chunk_bytes: Cell::new(0),
            cursors: Default::default(),
            sync_mark: LazyFile::new(dir.join(SYNC_MARK_FILE), Open::Create),
            sync_lock: Default::default(),
            checkpoints: Checkpoints {
                end: checkpointed.into(),
                taken_at: D::now().into(),
                synced_at: D::now().into(),
                stale: rebuilt_index.into(),
                epochs: stored_epochs.unwrap_or_default().into(),
                at_roll: RefCell::new(None),
                lock: Default::default(),
            },
            upkeep: Upkeep::new(end),
            dir,
        });
        if rebuilt_index {
            log.flush(true).await;
            log.check_online()?;
        }
        if storage.fsync == Fsync::Always {
            // After `kill -9` the tail is only in the page cache.
            log.sync().await?;
        }
        log.start_writer();
        Ok(log)
    }
}
