//! The parts of a transaction that involve both a partition's leader and the transaction coordinator.
//!
//! A leader verifies with the coordinator that a write belongs to an open transaction. When the transaction ends, the
//! coordinator's shard sends markers, and each leader writes them. A leader also looks for hanging transactions.

mod hanging;
mod marker_sender;
mod marker_writer;
mod produce_verification;
mod verification;

pub use hanging::{HangingTransactions, handle_txn_status};
pub use marker_sender::MarkerSender;
pub use marker_writer::MarkerWriter;
pub use produce_verification::{check_first_sequence, explain_verification_error, verify_produce};
pub use verification::{PartitionToVerify, TransactionVerifier, VerificationGuard, handle_verify_partitions};
