//! Builds a ShareFetch response. It has only the partitions with acknowledgements, records or an error.

use std::collections::BTreeMap;

use crate::broker::api::share_member::Failure;
use crate::broker::session::{ClientSession, add_leader_endpoint};
use crate::broker::state::Shard;
use crate::protocol::ids::TopicIdPartition;
use crate::protocol::wire::{
    AcquiredRecords, ApiError, Records, ShareFetchResponse, ShareFetchedPartition, ShareFetchedTopic,
};
use crate::runtime::env::Env;
use crate::storage::log::Slice;

/// A partition of the response, and its records. It is boxed to keep the map's nodes small.
type Entry<E> = (ShareFetchedPartition, Option<Slice<E>>);

pub(super) struct ResponseBuilder<E: Env> {
    pub lock_duration_ms: i32,
    partitions: BTreeMap<TopicIdPartition, Box<Entry<E>>>,
}

impl<E: Env> Default for ResponseBuilder<E> {
    fn default() -> Self {
        Self {
            lock_duration_ms: 0,
            partitions: BTreeMap::new(),
        }
    }
}

impl<E: Env> ResponseBuilder<E> {
    pub fn add_acknowledged(&mut self, key: TopicIdPartition, failure: Option<Failure>) {
        let (partition, _) = self.entry(key);
        if let Some(Failure { error, leader }) = failure {
            (
                partition.acknowledge_error_code,
                partition.acknowledge_error_message,
            ) = ApiError::parts(Some(error));
            partition.current_leader = leader;
        }
    }

    pub fn add_failure(&mut self, key: TopicIdPartition, failure: Failure) {
        let (partition, _) = self.entry(key);
        (partition.error_code, partition.error_message) = ApiError::parts(Some(failure.error));
        partition.current_leader = failure.leader;
    }

    pub fn add_records(&mut self, key: TopicIdPartition, acquired: Vec<AcquiredRecords>, records: Slice<E>) {
        let (partition, slice) = self.entry(key);
        partition.acquired_records = acquired;
        partition.records = Records::hole(records.len);
        *slice = Some(records);
    }

    fn entry(&mut self, key: TopicIdPartition) -> &mut Entry<E> {
        let entry = self.partitions.entry(key).or_default();
        entry.0.partition_index = key.index.0;
        entry
    }

    pub fn acquired_range_count(&self) -> usize {
        self.partitions
            .values()
            .map(|entry| entry.0.acquired_records.len())
            .sum()
    }

    /// Returns the response, and the records for each of its partitions in order.
    pub fn build(
        self,
        shard: &Shard<E>,
        client: &ClientSession<E>,
    ) -> (ShareFetchResponse, Vec<Option<Slice<E>>>) {
        let mut response = ShareFetchResponse {
            acquisition_lock_timeout_ms: self.lock_duration_ms,
            ..ShareFetchResponse::default()
        };
        let mut slices = Vec::with_capacity(self.partitions.len());
        for (TopicIdPartition { topic_id, .. }, entry) in self.partitions {
            let (partition, slice) = *entry;
            add_leader_endpoint(
                shard,
                client,
                &partition.current_leader,
                &mut response.node_endpoints,
            );
            slices.push(slice);
            match response.responses.last_mut() {
                Some(topic) if topic.topic_id == topic_id => topic.partitions.push(partition),
                _ => response.responses.push(ShareFetchedTopic {
                    topic_id,
                    partitions: vec![partition],
                }),
            }
        }
        (response, slices)
    }
}
