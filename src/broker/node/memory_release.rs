//! Gives the memory that a shard no longer needs back to the system.

use std::time::Duration;

use crate::broker::state::Shard;
use crate::runtime::env::{BufferPool, Env};

/// The pause between two rounds. It is long enough that an idle shard hardly notices them.
const PAUSE: Duration = Duration::from_secs(5);

/// Drops the fetch sessions that consumers have abandoned, and has the allocator release its free memory. This never
/// returns.
pub async fn release_memory<E: Env>(shard: &Shard<E>) {
    loop {
        E::sleep(PAUSE).await;
        shard.fetch_sessions.borrow_mut().close_unused(E::now());
        E::release_free_memory();
    }
}

/// Frees the spare buffers of a pool that no shard's `Flusher` trims. This never returns.
pub async fn trim_buffers<E: Env>(buffers: &BufferPool) {
    loop {
        E::sleep(PAUSE).await;
        buffers.trim();
    }
}
