//! The controller's decisions. An operation turns a request into records plus a reply, with no I/O.

mod acls;
mod alter_configs;
mod create_partitions;
mod create_topics;
mod delete_topics;
mod describe_quorum;
mod elections;
mod envelope;
mod internal_topics;
mod losses;
mod nodes;
mod partitions;
mod placement;
mod quotas;
mod reassignments;
mod reports;
mod topic_name;
mod users;

pub use describe_quorum::{QuorumMember, QuorumStatus};
pub use envelope::{Envelope, Posted};
pub use internal_topics::CreateInternalTopic;
pub use nodes::{RegisterNode, ReserveProducerIds, StopNode, Unreplicated};
use placement::Placement;
pub use reports::{Report, ReportReplicas};
pub use topic_name::{check_not_reserved, check_topic_name};

use crate::config::{Layers, NodeConfig, Settings};
use crate::metadata::{Image, Record};
use crate::protocol::wire::Wire;

pub trait Operation: Wire {
    type Reply: Wire;

    /// The reply holds only once the proposal's records are committed.
    fn decide(self, proposal: &mut Proposal<'_>) -> Self::Reply;
}

/// The records of one operation, and a draft of the image as it would be after them.
pub struct Proposal<'a> {
    draft: Image,
    records: Vec<Record>,
    /// Of the node that runs the controller.
    config: &'a NodeConfig,
    settings: &'a Settings,
    pub quorum: QuorumStatus,
    random: &'a mut dyn FnMut() -> u64,
}

impl<'a> Proposal<'a> {
    pub fn new(image: &Image, config: &'a NodeConfig, random: &'a mut dyn FnMut() -> u64) -> Self {
        let (records, quorum) = Default::default();
        Self { draft: image.clone(), records, config, settings: &config.settings, quorum, random }
    }

    pub fn into_records(mut self) -> Vec<Record> {
        self.draw_missing_decoy_key();
        self.records
    }

    /// The broker settings of the node that runs the controller.
    fn layers(&self) -> Layers<'_> {
        self.draft.layers(self.config.node_id, self.settings)
    }

    /// The entry of the metadata log that will hold the records.
    fn index(&self) -> u64 {
        self.quorum.committed + 1
    }

    pub fn add(&mut self, record: impl Into<Record>) {
        let record = record.into();
        self.draft.replay(&record).expect("an operation validates before it adds records");
        self.records.push(record);
    }
}

#[cfg(test)]
mod tests;
