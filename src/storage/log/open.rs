//! Opens a log: builds it from what recovery has found, and starts its writer task.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::rc::Rc;

use super::background_tasks::BackgroundTasks;
use super::checkpoint::Checkpoints;
use super::durability::Durability;
use super::recovery::{Recovered, recover};
use super::replica_state::ReplicaState;
use super::segments::Segments;
use super::write_queue::WriteQueue;
use super::{Log, LogError, State, Storage};
use crate::config::{Fsync, TopicSettings};
use crate::runtime::env::Disk;
use crate::storage::journal::LogId;

impl<D: Disk> Log<D> {
    /// Recovers and opens the log in `dir`, or creates it.
    pub async fn open(
        storage: &Rc<Storage<D>>,
        dir: PathBuf,
        id: LogId,
        settings: TopicSettings,
    ) -> Result<Rc<Self>, LogError> {
        let Recovered {
            segments,
            producers,
            epochs,
            stored_epochs,
            cleanup,
            end,
            synced,
            checkpointed,
            is_new,
            rebuilt_index,
            share,
        } = recover(storage, &dir, id, settings).await?;
        let high_watermark = cleanup
            .high_watermark
            .max(cleanup.start)
            .max(segments[0].base)
            .min(end.offset);
        let log = Rc::new(Self {
            storage: storage.clone(),
            id,
            settings: settings.into(),
            state: Cell::new(State::Open),
            is_new,
            segments: Segments::new(segments),
            producers: producers.into(),
            epochs: epochs.into(),
            writes: WriteQueue::new(end),
            durability: Durability::new(storage, &dir, synced.min(end), end),
            replica: ReplicaState::new(high_watermark),
            cleanup: cleanup.into(),
            tiering: Default::default(),
            share: Default::default(),
            rewriting: Default::default(),
            pause: Default::default(),
            changed: Default::default(),
            scrub: Default::default(),
            cursors: Default::default(),
            checkpoints: Checkpoints {
                end: checkpointed.into(),
                taken_at: D::now().into(),
                stale: rebuilt_index.into(),
                epochs: stored_epochs.unwrap_or_default().into(),
                at_roll: RefCell::new(None),
                lock: Default::default(),
            },
            tasks: BackgroundTasks::new(end),
            dir,
        });
        #[cfg(test)]
        super::end_observer::LogEnds::note_open(&log);
        let first_segment = log.first_stored_offset();
        let start = log.cleanup.borrow().start;
        storage.inventory.update(id.key(), |entry| {
            entry.first_segment = first_segment;
            entry.start = start;
        });
        if storage
            .inventory
            .get(id.key())
            .is_some_and(|entry| entry.end <= log.durability.synced().offset)
        {
            log.record_synced_in_inventory(log.durability.synced().offset);
        }
        log.start_writer();
        let checked = async {
            if let Some(share) = share {
                Box::pin(log.adopt_share_state(share)).await?;
            }
            log.sync_recovered(rebuilt_index).await
        };
        let checked = checked.await;
        checked.inspect_err(|_| log.enter(State::Offline)).map(|()| log)
    }

    /// Stores any rebuilt indexes, and makes the recovered batches as durable as `--fsync` demands, since they count as
    /// stored locally.
    async fn sync_recovered(&self, rebuilt_index: bool) -> Result<(), LogError> {
        if rebuilt_index {
            self.flush(true).await;
            self.check_online()?;
        }
        if self.storage.fsync == Fsync::Always {
            // After `kill -9`, the last batches may be only in the page cache.
            self.sync().await?;
        }
        Ok(())
    }
}
