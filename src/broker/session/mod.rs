//! The state of one client's connection.

mod authorizer;
mod call;
mod charge;
mod client_session;
mod close;
mod cut_off;
mod decompression;
mod frame;
mod login;
mod rejected_sequences;
mod response_queue;
mod throttling;
mod timing;

pub use authorizer::Rights;
pub use call::Call;
pub use charge::{ELEMENT_BYTES, FREE_BYTES, PARTITION_BYTES, decode};
pub use client_session::{Holding, Pace, Peer};
pub use close::Close;
pub use decompression::Decompression;
pub use frame::Frame;
pub use login::{Login, step};
pub use rejected_sequences::Stream;
pub use response_queue::{Gate, Outbox};
pub use throttling::{Quota, sit_out};
