//! Builds a Fetch response from the partitions that have been read.

use super::capacity_bytes;
use super::read::{PartitionResult, ReadResults};
use crate::broker::session::{ClientSession, add_leader_endpoint};
use crate::broker::state::{FetchPlan, SentOffsets, Shard, TopicKey};
use crate::protocol::wire::{FetchResponse, FetchedTopic};
use crate::runtime::env::Env;

/// Builds each response of a connection in the allocations of the previous one.
#[derive(Default)]
pub(super) struct ResponseBuilder {
    pub response: FetchResponse,
    /// The topic entries of earlier responses, which are kept for their allocations.
    spare_topics: Vec<FetchedTopic>,
}

impl ResponseBuilder {
    /// Groups the results by topic into the response, and counts their records in the traffic metrics. It also records
    /// in the plan which offsets the consumer has now been sent, and at which partition its next fetch should start.
    pub fn build<E: Env>(
        &mut self,
        shard: &Shard<E>,
        client: &ClientSession<E>,
        results: &ReadResults<E>,
        plan: &mut FetchPlan,
    ) -> &mut FetchResponse {
        self.spare_topics.append(&mut self.response.responses);
        self.response.node_endpoints.clear();
        let mut current_key = None;
        for PartitionResult {
            index_in_plan,
            response: partition,
            slice,
            local_topic,
        } in &results.partitions
        {
            let Some(((key, index), cached)) = plan.partitions.get_index_mut(*index_in_plan) else {
                continue;
            };
            cached.last_sent_offsets = (!partition.error_code.is_error()).then_some(SentOffsets {
                high_watermark: partition.high_watermark,
                log_start_offset: partition.log_start_offset,
            });
            if let Some((slice, local_topic)) = slice.as_ref().zip(local_topic.as_ref()) {
                plan.first_index = index_in_plan + 1;
                let record_count = (slice.next_offset - cached.request.fetch_offset).max(0) as usize;
                local_topic.traffic.fetched.add(record_count, slice.len);
                shard.meters.traffic.fetched.add(record_count, slice.len);
                if let Some(Some(replica)) = local_topic.replicas().get(index.position()) {
                    shard.replicas.activity.count_fetch(replica, slice.len);
                }
            }
            add_leader_endpoint(
                shard,
                client,
                &partition.current_leader,
                &mut self.response.node_endpoints,
            );
            if current_key.as_ref() != Some(key) {
                current_key = Some(key.clone());
                self.begin_topic(key);
            }
            if let Some(topic) = self.response.responses.last_mut() {
                topic.partitions.push(partition.clone());
            }
        }
        plan.first_index = results.first_starved_index.unwrap_or(plan.first_index);
        &mut self.response
    }

    /// Adds an entry without partitions for a topic to the response.
    #[inline]
    fn begin_topic(&mut self, key: &TopicKey) {
        let mut topic = self.spare_topics.pop().unwrap_or_default();
        topic.partitions.clear();
        match key {
            TopicKey::Id(id) => topic.topic_id = *id,
            TopicKey::Name(name) => name.as_ref().clone_into(&mut topic.topic),
        }
        self.response.responses.push(topic);
    }

    /// Returns the memory that the lists of topics and partitions have allocated.
    pub fn capacity_bytes(&self) -> usize {
        let topics = self.response.responses.iter().chain(&self.spare_topics);
        let in_topics: usize = topics
            .map(|topic| topic.topic.capacity() + capacity_bytes(&topic.partitions))
            .sum();
        capacity_bytes(&self.response.responses) + capacity_bytes(&self.spare_topics) + in_topics
    }
}
