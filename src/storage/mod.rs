//! What a node keeps on its disk: logs, the journal, and each log's producers, transactions and leader epochs.

mod epochs;
pub mod journal;
mod key_map;
pub mod lock;
pub mod log;
pub mod privacy;
mod producer_budget;
mod producers;
pub mod stored;
mod transactions;

pub use epochs::LeaderEpochs;
pub use transactions::Aborted;
