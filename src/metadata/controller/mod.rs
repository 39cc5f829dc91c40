//! The controller's decisions. An [`Operation`] turns a request into metadata records and a reply, and does no I/O.
//!
//! The active controller runs one operation at a time on a [`Proposal`], appends the proposal's records to the metadata
//! log, and sends the reply once they are committed.

mod acls;
mod alter_configs;
mod audit;
mod broker_settings;
mod cordons;
mod create_partitions;
mod create_topics;
mod delete_topics;
mod describe_quorum;
mod elections;
mod envelope;
mod internal_topics;
mod isr;
mod leader_election;
mod losses;
mod nodes;
mod partitions;
mod placement;
mod producer_ids;
mod quotas;
mod reassignments;
mod reports;
mod restore;
mod tiering;
mod topic_name;
mod users;
mod voters;

pub use audit::RecordChanges;
pub use broker_settings::settings_from_brokers;
pub use describe_quorum::{QuorumMember, QuorumStatus};
pub use envelope::{Envelope, InternalOperation, WireOperation};
pub use internal_topics::CreateInternalTopic;
pub use nodes::{RegisterNode, StopNode};
use placement::Placement;
pub use producer_ids::ReserveProducerIds;
pub use reports::{ReplicaReport, ReportReplicas};
pub use restore::{
    Access, AddGroupSettings, AddSettings, BeginRestore, FinishRestore, RESTORED_PRODUCER_BIT,
    RestoreMetadataRequest, RestoreMetadataResponse, RestoreStep, SKIPPED_PRODUCER_IDS, SkipProducerIds,
    check_can_restore,
};
pub use tiering::{AdvanceStoreGeneration, CommitManifest, FinishRemoteDeletion};
pub use topic_name::{check_not_reserved, check_topic_name};
pub use voters::VoterPlan;

use crate::config::{NodeConfig, SettingLayers, Settings};
use crate::metadata::{Image, Record};
use crate::protocol::wire::Wire;

/// A request that the controller decides, from a client or from a node.
pub trait Operation: Wire {
    type Reply: Wire;

    /// Adds the operation's records to `proposal`, and returns the reply. The reply must not be sent before those
    /// records are committed.
    fn decide(self, proposal: &mut Proposal<'_>) -> Self::Reply;
}

/// The records that one operation has produced so far, and the image as it will be once they are committed.
pub struct Proposal<'a> {
    /// The committed image with `records` applied. Later steps of the operation read this, and so see the earlier
    /// steps.
    draft: Image,
    records: Vec<Record>,
    /// The configuration of the node that runs the controller.
    config: &'a NodeConfig,
    settings: &'a Settings,
    /// The state of the Raft quorum, which the caller fills in before it runs an operation.
    pub quorum: QuorumStatus,
    /// The time for audit entries, which the caller fills in too.
    pub now_ms: i64,
    random: &'a mut dyn FnMut() -> u64,
}

impl<'a> Proposal<'a> {
    pub fn new(image: &Image, config: &'a NodeConfig, random: &'a mut dyn FnMut() -> u64) -> Self {
        Self {
            draft: image.clone(),
            records: Vec::new(),
            config,
            settings: &config.settings,
            quorum: QuorumStatus::default(),
            now_ms: 0,
            random,
        }
    }

    /// Makes the operation use `settings` in place of those that the controller's node started with.
    pub fn use_settings(&mut self, settings: &'a Settings) {
        self.settings = settings;
    }

    /// Returns the records to append to the metadata log.
    pub fn into_records(mut self) -> Vec<Record> {
        self.add_decoy_key_if_missing();
        self.records
    }

    /// Returns the layers of broker settings that apply to the node that runs the controller.
    fn layers(&self) -> SettingLayers<'_> {
        self.draft.layers(self.config.node_id, self.settings)
    }

    /// Returns who votes, and who should, among the nodes of `image`.
    fn voter_plan<'i>(&self, image: &'i Image) -> VoterPlan<'i> {
        VoterPlan::new(image, &self.quorum.members, &self.config.peers)
    }

    /// Returns the index that the records will have in the metadata log. The controller decides an operation only when
    /// all earlier entries are committed, so this is the index after the last committed one.
    fn index(&self) -> u64 {
        self.quorum.committed + 1
    }

    /// Adds a record and applies it to the draft. Panics if the record contradicts the draft, so an operation must
    /// validate first.
    pub fn add(&mut self, record: impl Into<Record>) {
        let record = record.into();
        self.draft
            .replay(&record)
            .expect("an operation validates before it adds records");
        self.records.push(record);
    }
}

#[cfg(test)]
mod tests;
