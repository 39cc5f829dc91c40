//! What a partition knows about its own history, with no I/O: its producers, leader epochs and keys.

mod epochs;
mod followers;
mod handover;
mod key_map;
mod lease;
mod producer_room;
mod producers;
mod transactions;

pub use epochs::LeaderEpochs;
pub use followers::{Followers, Marks, Progress};
pub use handover::{Backlog, Handover};
pub use key_map::KeyMap;
pub use lease::Lease;
pub use producer_room::ProducerRoom;
pub use producers::{Producers, StoredProducer};
pub use transactions::{Aborted, StoredTransactions, Transactions};
