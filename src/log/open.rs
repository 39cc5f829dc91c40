//! Opens a log: builds it from what recovery has found, and starts its writer.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::rc::Rc;

use super::checkpoint::Checkpoints;
use super::committed::Committed;
use super::durability::Durability;
use super::recovery::{Recovered, recover};
use super::segments::Segments;
use super::upkeep::Upkeep;
use super::write_queue::WriteQueue;
use super::{Log, LogError, State, Storage};
use crate::config::{Fsync, TopicSettings};
use crate::env::Disk;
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
            segments: Segments::new(segments),
            producers: producers.into(),
            epochs: epochs.into(),
            writes: WriteQueue::new(end),
            durability: Durability::new(&dir, synced.min(end), end),
            committed: Committed::new(committed),
            history: history.into(),
            rewriting: Default::default(),
            progress: Default::default(),
            cursors: Default::default(),
            checkpoints: Checkpoints {
                end: checkpointed.into(),
                taken_at: D::now().into(),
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
