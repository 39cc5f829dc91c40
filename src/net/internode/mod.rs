//! Connections between nodes, on the cluster port.
//!
//! A connection starts with authentication and a greeting. It then carries frames, each of which is a 4-byte size and
//! one message in the Kafka protocol's flexible encoding.

mod authentication;
mod error;
mod greeting;
mod link;
mod versions;

pub use authentication::{until_proof_rejected, until_quorum_proof_rejected};
pub use error::PeerError;
pub use greeting::{GreetedPeer, Hello, Welcome, accept_greeting, dial, dial_with};
pub use link::{Link, MAX_FRAME_BYTES};
pub use versions::{VersionMismatch, VersionRange};
