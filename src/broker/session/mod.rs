//! The state of one client connection, and the services that it offers to the handlers of its requests.
//!
//! [`ClientSession`] holds who the client is and which resources it uses. [`ResponseQueue`] holds its responses until
//! they may be sent. The loop that reads requests is in `server`, and the handlers are in `api`.

mod auditing;
mod authorizer;
mod client_session;
mod close;
mod decompression;
mod leader_hints;
mod login;
mod long_poll;
mod memory_charge;
mod mutation_quota;
mod offset_resets;
mod rejected_sequences;
mod request_context;
mod request_frame;
mod request_time;
mod response_queue;
mod sasl_exchange;
mod stale_metadata;
mod throttling;
mod timing;
mod token_check;
mod transfer_progress;

pub use auditing::WithoutController;
pub use authorizer::Authorizer;
pub use client_session::ClientSession;
pub use close::CloseReason;
pub use decompression::DecompressionBudget;
pub use leader_hints::add_leader_endpoint;
pub use login::Login;
pub use memory_charge::{ELEMENT_BYTES, FREE_BYTES, PARTITION_BYTES, decode_request};
pub use mutation_quota::{MutationQuota, OverQuota, mutation_quota_exceeded};
pub use rejected_sequences::{ProducerPartition, RejectedSequences};
pub use request_context::RequestContext;
pub use request_frame::RequestFrame;
pub use response_queue::{PendingAppend, ResponseQueue};
pub use sasl_exchange::{LoginError, handle_sasl_token};
pub use throttling::{Quota, throttle};
pub use transfer_progress::{MemoryPermit, TransferProgress};
