//! The client's side of share groups, in which many consumers take records from the same partitions.

mod acquired;
mod consumer;
mod member;
mod offsets;
mod session;

pub use acquired::{Acknowledgement, Acquired, Delivery};
pub use consumer::ShareConsumer;
pub use member::ShareMember;
pub use offsets::{SharePartitions, start_offsets};
pub use session::{FetchLimits, ShareSession};
