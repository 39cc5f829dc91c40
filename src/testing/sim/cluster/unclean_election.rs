//! A client of a topic with `unclean.leader.election.enable`.
//!
//! The topic may lose acknowledged records, but only through an unclean election that the controller has logged. At the
//! end, all its replicas must hold the same records.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::client::{Connection, back_off};
use super::scenario::RISKY;
use super::{Cluster, Partition, Sim, milestones};
use crate::protocol::batch::{Header, RecordIter, batches};
use crate::protocol::ids::{BrokerId, Offset, Uuid};
use crate::runtime::env::Runtime;

const PARTITION: Partition = Partition {
    topic: RISKY,
    index: 0,
};
/// The start of the controller's log message about an unclean election in this partition.
pub const UNCLEAN_ELECTION: &str = "unclean election in risky-0";

/// An acknowledged record. Its value is unique.
#[derive(Clone)]
struct AcknowledgedRecord {
    offset: Offset,
    value: Vec<u8>,
}

impl Cluster {
    /// Runs the client. It ends once a record is acknowledged after the faults have ended, and every replica has been
    /// read up to that record.
    pub(super) async fn run_unclean_topic_client(self: Rc<Self>) {
        let elections_before = milestones::counts()[UNCLEAN_ELECTION];
        self.create_topic(PARTITION.topic, 1).await;
        let mut acknowledged = Vec::new();
        let held = loop {
            let is_last = self.is_healed.get();
            let Some(written) = self.write_to_unclean_topic().await else {
                back_off().await;
                continue;
            };
            acknowledged.push(written.clone());
            if !is_last {
                self.idle().await;
            } else if let Some(held) = self.read_unclean_topic_replicas(&written).await {
                break held;
            } else {
                back_off().await;
            }
        };
        let lost = acknowledged
            .iter()
            .find(|record| held.get(&record.offset) != Some(&record.value));
        if let Some(AcknowledgedRecord { offset, .. }) = lost {
            let has_cause = milestones::counts()[UNCLEAN_ELECTION] > elections_before;
            assert!(
                has_cause,
                "lost: {PARTITION:?} lacks offset {offset}, with no unclean election"
            );
            tracing::info!("an unclean election has lost offset {offset}");
        }
    }

    async fn write_to_unclean_topic(&self) -> Option<AcknowledgedRecord> {
        let mut leader = self.connect_to_leader(PARTITION).await?;
        let value = Sim::random().to_be_bytes().to_vec();
        let offset = leader
            .produce_one(PARTITION.topic, Uuid::NONE, None, &value)
            .await?;
        Some(AcknowledgedRecord { offset, value })
    }

    /// Checks that the replicas agree on the records up to `last`, and returns those records. Returns `None` unless
    /// every replica serves `last`.
    async fn read_unclean_topic_replicas(
        &self,
        last: &AcknowledgedRecord,
    ) -> Option<BTreeMap<Offset, Vec<u8>>> {
        let mut agreed: Option<BTreeMap<_, _>> = None;
        for broker in self.partition_metadata(PARTITION).await?.replica_nodes {
            let held = read_up_to(broker, last.offset).await?;
            if held.get(&last.offset) != Some(&last.value) {
                return None;
            }
            let first = agreed.get_or_insert_with(|| held.clone());
            let has_conflict = held
                .iter()
                .any(|(offset, value)| first.get(offset).is_some_and(|other| other != value));
            // A leader that gives up on damaged records has a gap there, while a follower may still hold them.
            let may_have_gaps = self.nodes.iter().any(|node| node.host.has_damaged_files());
            assert!(
                *first == held || may_have_gaps && !has_conflict,
                "diverged: {PARTITION:?} on {broker}"
            );
        }
        agreed
    }
}

/// Returns the values that one replica holds up to and including offset `last`.
async fn read_up_to(broker: BrokerId, last: Offset) -> Option<BTreeMap<Offset, Vec<u8>>> {
    let mut connection = Connection::open(broker).await?;
    let mut held = BTreeMap::new();
    let mut offset = Offset(0);
    while offset <= last {
        let bytes = connection.fetch_some(PARTITION.topic, Uuid::NONE, offset).await?;
        for (header, batch) in batches(&bytes)
            .map(Result::unwrap)
            .filter(|(header, _)| header.base_offset <= last)
        {
            // A batch may have no records, because empty batches replace damaged records whose loss was accepted.
            for record in RecordIter::new(&header, &batch[Header::LEN..]) {
                held.insert(header.base_offset, record.unwrap().value.unwrap().to_vec());
            }
            offset = header.next_offset();
        }
    }
    Some(held)
}
