//! Applies new metadata images to one shard. `publisher.rs` sends them from shard 0.

use std::sync::Arc;

use crate::broker::replicas::UnclosedLog;
use crate::broker::state::{Phase, Shard};
use crate::metadata::Image;
use crate::runtime::env::Env;
use crate::storage::log::InventoryEntry;

/// An image reaches the shards in stages, and all shards finish one stage before any starts the next. So a log is
/// closed on one shard before another opens it, and the node names none of its shards as a partition's replica before
/// that shard has tried to open the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Load the inventory, which says how far each log had reached when the node last ran. This stage comes only before
    /// the first image.
    TakeInventory(Arc<[InventoryEntry]>),
    /// Close the logs that are no longer assigned to this shard.
    CloseReplicas,
    /// Open the logs newly assigned to this shard. The list has the logs that their previous shard failed to close
    /// cleanly, which stay offline unless they have lost records and can be copied again.
    OpenReplicas(Vec<UnclosedLog>),
    /// Start answering clients from the image.
    Publish,
}

/// Tells a shard to carry out one stage of an image.
pub struct MetadataUpdate {
    pub image: Arc<Image>,
    pub stage: Stage,
    /// Receives the logs that failed to close cleanly. The shard drops it when it has finished the stage.
    pub done: flume::Sender<Vec<UnclosedLog>>,
}

/// Applies updates until shard 0 closes the channel, and then stops the shard.
///
/// This task must never call the controller. Such a call returns only once every shard has applied the resulting image,
/// so the task would wait for itself.
pub async fn apply_metadata_updates<E: Env>(shard: &Shard<E>, updates: flume::Receiver<MetadataUpdate>) {
    while let Ok(MetadataUpdate { image, stage, done }) = E::await_other_thread(updates.recv_async()).await {
        shard.counters.cross_shard_messages.add(1);
        match stage {
            Stage::TakeInventory(inventory) => shard.replicas.load_inventory(&image, &inventory),
            Stage::CloseReplicas => drop(done.try_send(shard.replicas.close_replicas(&image).await)),
            Stage::OpenReplicas(unclosed) => shard.replicas.open_replicas(&image, &unclosed).await,
            Stage::Publish => {
                shard.metadata.publish(image, E::iteration_start());
                shard.lifecycle.enter(Phase::Serving);
            }
        }
    }
    shard.stop();
}
