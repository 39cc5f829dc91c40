//! A client that repeatedly writes to a topic, deletes it and creates it again. No record of a deleted topic may
//! reappear.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::client::{Connection, back_off, metadata_request};
use super::{Cluster, Sim, draw, milestones, one_in, pick};
use crate::protocol::batch::{Header, RecordIter, batches};
use crate::protocol::ids::{BrokerId, Offset, Uuid};
use crate::protocol::wire::*;
use crate::runtime::env::Runtime;

const TOPIC: &str = "recreated";

/// The topic from one creation to its deletion. Each record's key is the topic id, so a record of an earlier
/// incarnation is recognised.
struct Incarnation {
    id: Uuid,
    acknowledged: BTreeMap<Offset, Vec<u8>>,
}

impl Cluster {
    /// Runs the client. It ends once the faults are over and a replica has served every acknowledged record of the
    /// latest incarnation.
    pub(super) async fn run_topic_recreation(self: Rc<Self>) {
        let mut deleted = Vec::new();
        loop {
            let mut topic = Incarnation {
                id: self.create_next_incarnation(&deleted).await,
                acknowledged: BTreeMap::new(),
            };
            loop {
                let is_last = self.is_healed.get();
                let is_verified = self.write_and_read_back(&mut topic).await.is_some();
                match is_verified {
                    true if is_last => return,
                    true if one_in(2) => break,
                    true => self.idle().await,
                    false => back_off().await,
                }
            }
            self.idle().await;
            self.deleted_topics.borrow_mut().insert(topic.id, Sim::wall_ms());
            self.delete_incarnation(topic.id).await;
            deleted.push(topic.id);
        }
    }

    /// Returns a random node's metadata for the topic, or `None` if that node does not know it.
    async fn describe_recreated(&self) -> Option<MetadataTopic> {
        let mut response = self.call_any_node(&metadata_request(TOPIC)).await?;
        response.topics.pop().filter(|topic| !topic.partitions.is_empty())
    }

    /// Creates the topic and returns its id. Retries while the metadata shows no topic or one of the `deleted` ones.
    async fn create_next_incarnation(&self, deleted: &[Uuid]) -> Uuid {
        loop {
            self.create_topic(TOPIC, 1).await;
            match self.describe_recreated().await {
                Some(topic) if !deleted.contains(&topic.topic_id) => return topic.topic_id,
                _ => back_off().await,
            }
        }
    }

    /// Deletes the topic, and retries until it is gone.
    async fn delete_incarnation(&self, topic_id: Uuid) {
        let request = DeleteTopicsRequest {
            topics: vec![TopicToDelete { name: None, topic_id }],
            ..Default::default()
        };
        let is_gone = |response: DeleteTopicsResponse| {
            matches!(
                response.responses[0].error_code,
                ErrorCode::NONE | ErrorCode::UNKNOWN_TOPIC_ID
            )
        };
        while !self.call_any_node(&request).await.is_some_and(is_gone) {
            back_off().await;
        }
        milestones::record("topic deleted", topic_id);
    }

    /// Writes a few records, and reads the topic back from a random replica.
    async fn write_and_read_back(&self, topic: &mut Incarnation) -> Option<()> {
        let found = self
            .describe_recreated()
            .await
            .filter(|found| found.topic_id == topic.id)?
            .partitions
            .remove(0);
        let mut leader = Connection::open(found.leader_id).await?.naming_topics_by_id();
        for _ in 0..draw(1..4) {
            topic.write(&mut leader).await?;
        }
        topic.read_back(pick(&found.replica_nodes)).await
    }
}

impl Incarnation {
    async fn write(&mut self, leader: &mut Connection) -> Option<()> {
        let value = Sim::random().to_be_bytes().to_vec();
        let offset = leader
            .produce_one(TOPIC, self.id, Some(&self.id.0), &value)
            .await?;
        let earlier = self.acknowledged.insert(offset, value);
        assert_eq!(earlier, None, "lost: {TOPIC} gave out offset {offset} twice");
        Some(())
    }

    /// Checks the records of one replica. Returns `None` if it cannot yet serve every acknowledged record.
    async fn read_back(&self, broker: BrokerId) -> Option<()> {
        let mut connection = Connection::open(broker).await?.naming_topics_by_id();
        let mut offset = Offset(0);
        while self.acknowledged.range(offset..).next().is_some() {
            let bytes = connection.fetch_some(TOPIC, self.id, offset).await?;
            for (header, batch) in batches(&bytes).map(Result::unwrap) {
                let record = RecordIter::new(&header, &batch[Header::LEN..])
                    .next()
                    .unwrap()
                    .unwrap();
                assert_eq!(
                    record.key,
                    Some(&self.id.0[..]),
                    "brought back: {broker} has a deleted topic's record"
                );
                let expected = self.acknowledged.get(&header.base_offset).map(Vec::as_slice);
                assert!(
                    expected.is_none() || expected == record.value,
                    "lost: {TOPIC} at {}",
                    header.base_offset
                );
                offset = header.next_offset();
            }
        }
        Some(())
    }
}
