//! What a partition knows about its own history, with no I/O: its producers and its leader epochs.

mod epochs;
mod producers;

pub use epochs::LeaderEpochs;
pub use producers::{Producers, StoredProducer};
