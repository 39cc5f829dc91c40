//! Everything that a node keeps on its disk: the partition logs, the write-ahead journal, and each log's producer
//! state, transactions and leader epochs.

pub mod bucket;
mod buffers;
pub mod delivery_state;
pub mod dirs;
mod epochs;
pub mod generation;
pub mod journal;
mod key_map;
pub(crate) mod lock;
pub mod log;
pub(crate) mod privacy;
mod producer_budget;
mod producers;
pub mod remote;
pub mod share_state;
mod shared_sync;
pub(crate) mod stored;
mod transactions;

pub use epochs::LeaderEpochs;
pub use shared_sync::SharedSync;
pub use transactions::AbortedTxn;
