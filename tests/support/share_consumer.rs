//! One share session, for acquiring and acknowledging the records of one topic.

use raudal::protocol::ids::Offset;
use raudal::protocol::wire::*;

use super::{FOREVER_MS, Group, Node, OK, Partition, Topic, fresh_name, newest};

/// The first offset, the last offset and the delivery count of some acquired records.
pub type Acquired = (i64, i64, i16);
/// The first offset, the last offset and the type of an acknowledgement.
pub type Acknowledgement = (i64, i64, i8);

pub struct ShareConsumer {
    pub partition: Partition,
    /// The next fetch. It acquires exactly `max_records` records if there are as many, and does not wait.
    pub request: ShareFetchRequest,
}

impl Node {
    /// Returns a new share group with these settings, which starts at offset 0 of the topic's partition 0.
    pub fn queue(&self, topic: &Topic, settings: &[(&str, &str)]) -> Group {
        self.group().into_queue(topic, settings)
    }
}

impl Group {
    /// Does what [`Node::queue`] does, with this group.
    #[track_caller]
    pub fn into_queue(mut self, topic: &Topic, settings: &[(&str, &str)]) -> Self {
        settings.iter().for_each(|(name, value)| self.set(name, value));
        assert_eq!(self.alter_share_offsets(topic, &[(0, 0)]), OK);
        self
    }

    #[track_caller]
    pub fn set(&mut self, name: &str, value: &str) {
        let change = (config_operation::SET, name, value);
        assert_eq!(
            self.connection
                .change((resource_type::GROUP, &self.id), &[change]),
            OK
        );
    }

    /// Returns a consumer with a new member id, whose first fetch opens its session.
    pub fn share_consumer(&self, partition: Partition) -> ShareConsumer {
        let request = ShareFetchRequest {
            group_id: Some(self.id.clone()),
            member_id: Some(fresh_name()),
            min_bytes: 1,
            max_records: 500,
            share_acquire_mode: share_acquire_mode::RECORD_LIMIT,
            topics: share_topics(&partition.topic, partition.index, &[]),
            ..Default::default()
        };
        ShareConsumer { partition, request }
    }
}

pub fn share_topics(
    topic: &Topic,
    partition_index: i32,
    acknowledgements: &[Acknowledgement],
) -> Vec<ShareTopic> {
    let batch = |&(first, last, kind): &Acknowledgement| AcknowledgementBatch {
        first_offset: Offset(first),
        last_offset: Offset(last),
        acknowledge_types: vec![kind],
    };
    vec![ShareTopic {
        topic_id: topic.id,
        partitions: vec![SharePartitionAcknowledgements {
            partition_index,
            acknowledgement_batches: acknowledgements.iter().map(batch).collect(),
        }],
    }]
}

pub fn acquired(partition: &ShareFetchedPartition) -> Vec<Acquired> {
    let ranges = partition.acquired_records.iter();
    ranges
        .map(|it| (it.first_offset.0, it.last_offset.0, it.delivery_count))
        .collect()
}

impl ShareConsumer {
    pub fn send_fetch(&mut self) {
        (self.partition.connection).send(newest::<ShareFetchRequest>(), &self.request, &[]);
        self.request.share_session_epoch += 1;
        self.request.topics.clear();
    }

    /// Returns the response's first partition, or an empty one if it has none.
    #[track_caller]
    pub fn receive_fetch(&mut self) -> ShareFetchedPartition {
        let response = self.partition.connection.receive::<ShareFetchRequest>();
        assert_eq!(response.error_code, OK, "{:?}", response.error_message);
        let mut partitions = response.responses.into_iter().flat_map(|topic| topic.partitions);
        partitions.next().unwrap_or_default()
    }

    #[track_caller]
    pub fn fetch(&mut self) -> ShareFetchedPartition {
        self.send_fetch();
        self.receive_fetch()
    }

    /// Acquires up to `max_records` records, without waiting for any.
    #[track_caller]
    pub fn take(&mut self, max_records: i32) -> Vec<Acquired> {
        self.request.max_records = max_records;
        let fetched = self.fetch();
        assert_eq!(
            (fetched.error_code, fetched.acknowledge_error_code),
            (OK, OK),
            "{fetched:?}"
        );
        acquired(&fetched)
    }

    /// Like [`Self::take`], but waits for records.
    #[track_caller]
    pub fn wait_and_take(&mut self, max_records: i32) -> Vec<Acquired> {
        self.request.max_wait_ms = FOREVER_MS;
        let acquired = self.take(max_records);
        self.request.max_wait_ms = 0;
        acquired
    }

    /// Returns the batches of a partition in the last response.
    pub fn batches(&self, fetched: &ShareFetchedPartition) -> &[u8] {
        fetched.records.in_frame(&self.partition.connection.reply)
    }

    /// Adds acknowledgements to the next fetch.
    pub fn piggyback(&mut self, acknowledgements: &[Acknowledgement]) {
        self.request.topics = share_topics(&self.partition.topic, self.partition.index, acknowledgements);
    }

    pub fn acknowledge_request(&self, acknowledgements: &[Acknowledgement]) -> ShareAcknowledgeRequest {
        ShareAcknowledgeRequest {
            group_id: self.request.group_id.clone(),
            member_id: self.request.member_id.clone(),
            share_session_epoch: self.request.share_session_epoch,
            is_renew_ack: acknowledgements.iter().any(|it| it.2 == acknowledge_type::RENEW),
            topics: share_topics(&self.partition.topic, self.partition.index, acknowledgements),
        }
    }

    pub fn send_acknowledge(&mut self, acknowledgements: &[Acknowledgement]) {
        let request = self.acknowledge_request(acknowledgements);
        (self.partition.connection).send(newest::<ShareAcknowledgeRequest>(), &request, &[]);
        self.request.share_session_epoch += 1;
    }

    /// Returns the error code of the request, or else that of its partition.
    #[track_caller]
    pub fn receive_acknowledge(&mut self) -> ErrorCode {
        let response = self.partition.connection.receive::<ShareAcknowledgeRequest>();
        (response.responses.first()).map_or(response.error_code, |topic| topic.partitions[0].error_code)
    }

    #[track_caller]
    pub fn acknowledge(&mut self, acknowledgements: &[Acknowledgement]) -> ErrorCode {
        self.send_acknowledge(acknowledgements);
        self.receive_acknowledge()
    }
}
