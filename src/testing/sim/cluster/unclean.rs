//! A client of a topic with `unclean.leader.election.enable`.
//!
//! The topic may lose acknowledged records, but only through an unclean election that the controller has logged. In
//! the end all its replicas must hold the same records.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::client::{Connection, back_off};
use super::{Cluster, Partition, Sim, milestones};
use crate::protocol::batch::{Header, RecordIter, batches};
use crate::protocol::ids::{BrokerId, Offset, Uuid};
use crate::runtime::env::Runtime;

const PARTITION: Partition = Partition { topic: "risky", index: 0 };
pub const UNCLEAN_ELECTION: &str = "unclean election in risky-0";

/// A record's offset and its value, which is unique.
type Written = (Offset, Vec<u8>);

impl Cluster {
    /// Ends once the healed cluster has taken a record, and every replica has been read up to that.
    pub(super) async fn keep_risking_records(self: Rc<Self>) {
        let elections_before = milestones::counts()[UNCLEAN_ELECTION];
        self.create_topic(PARTITION.topic, 1, &[("unclean.leader.election.enable", "true")]).await;
        let mut acknowledged = Vec::new();
        let held = loop {
            let is_last = self.is_healed.get();
            let Some(written) = self.write_risky_record().await else {
                back_off().await;
                continue;
            };
            acknowledged.push(written.clone());
            if !is_last {
                self.idle().await;
            } else if let Some(held) = self.read_every_risky_replica(&written).await {
                break held;
            } else {
                back_off().await;
            }
        };
        let lost = acknowledged.iter().find(|(offset, value)| held.get(offset) != Some(value));
        if let Some((offset, _)) = lost {
            let has_cause = milestones::counts()[UNCLEAN_ELECTION] > elections_before;
            assert!(has_cause, "lost: {PARTITION:?} lacks offset {offset}, with no unclean election");
            tracing::info!("an unclean election has lost offset {offset}");
        }
    }

    async fn write_risky_record(&self) -> Option<Written> {
        let mut leader = self.connect_to_leader(PARTITION).await?;
        let value = Sim::random().to_be_bytes().to_vec();
        let offset = leader.produce_one(PARTITION.topic, Uuid::NONE, None, &value).await?;
        Some((offset, value))
    }

    /// Gives the records up to `last`, or `None` unless every replica serves that one.
    async fn read_every_risky_replica(&self, last: &Written) -> Option<BTreeMap<Offset, Vec<u8>>> {
        let mut agreed: Option<BTreeMap<_, _>> = None;
        for broker in self.locate(PARTITION).await?.replica_nodes {
            let held = read_up_to(broker, last.0).await.filter(|held| held.get(&last.0) == Some(&last.1))?;
            let first = agreed.get_or_insert_with(|| held.clone());
            let has_other =
                held.iter().any(|(offset, value)| first.get(offset).is_some_and(|it| it != value));
            // A leader that gave up damaged records leaves a gap, which a follower that had them need not have.
            let may_have_gaps = self.nodes.iter().any(|node| node.host.has_been_harmed());
            assert!(*first == held || may_have_gaps && !has_other, "diverged: {PARTITION:?} on {broker}");
        }
        agreed
    }
}

async fn read_up_to(broker: BrokerId, last: Offset) -> Option<BTreeMap<Offset, Vec<u8>>> {
    let mut connection = Connection::open(broker).await?;
    let mut held = BTreeMap::new();
    let mut offset = Offset(0);
    while offset <= last {
        let bytes = connection.fetch_some(PARTITION.topic, Uuid::NONE, offset).await?;
        for (header, batch) in
            batches(&bytes).map(Result::unwrap).filter(|(header, _)| header.base_offset <= last)
        {
            // An accepted loss leaves batches without records.
            for record in RecordIter::new(&header, &batch[Header::LEN..]) {
                held.insert(header.base_offset, record.unwrap().value.unwrap().to_vec());
            }
            offset = header.next_offset();
        }
    }
    Some(held)
}
