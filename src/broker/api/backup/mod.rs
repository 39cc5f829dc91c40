//! Raudal's own APIs, which give `raudal backup` what Kafka's protocol cannot. `docs/architecture.md` explains how they
//! work together.
//!
//! ApiVersions does not list them, so other clients never see their keys.

pub(super) mod describe_for_backup;
pub(super) mod export_offsets;
pub(super) mod export_share_state;
pub(super) mod hold_commits;
mod messages;
pub(super) mod pause_cleanup;
pub(super) mod restore_batches;
pub(super) mod restore_metadata;
pub(super) mod restore_share_state;

pub use messages::*;

pub use crate::metadata::controller::RestoreMetadataRequest;
