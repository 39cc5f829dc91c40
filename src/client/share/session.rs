//! Builds the requests of one share session, which is one member's series of requests to one broker. It does no I/O.

use std::time::Duration;

use super::ShareMember;
use crate::client::MAX_RESPONSE_BYTES;
use crate::protocol::ids::Uuid;
use crate::protocol::wire::share_acquire_mode::{BATCH_OPTIMIZED, RECORD_LIMIT};
use crate::protocol::wire::share_session_epoch::{CLOSE, OPEN};
use crate::protocol::wire::{
    ShareAcknowledgeRequest, ShareFetchRequest, SharePartitionAcknowledgements, ShareTopic,
};

/// How much one ShareFetch asks for.
#[derive(Clone, Copy)]
pub struct FetchLimits {
    pub max_wait: Duration,
    pub max_records: i32,
    pub max_bytes: usize,
    /// Whether `max_records` holds even within a batch. Brokers before Kafka 4.2 always hand out whole batches.
    pub splits_batches: bool,
}

pub struct ShareSession {
    group: String,
    member_id: String,
    topic_id: Uuid,
    partitions: Vec<i32>,
    /// The epoch of the next request.
    epoch: i32,
}

impl ShareSession {
    /// Creates a session for these partitions, which the first fetch opens.
    pub fn new(member: &ShareMember, topic_id: Uuid, partitions: Vec<i32>) -> Self {
        Self {
            group: member.group.clone(),
            member_id: member.id.clone(),
            topic_id,
            partitions,
            epoch: OPEN,
        }
    }

    pub fn partitions(&self) -> &[i32] {
        &self.partitions
    }

    /// Returns whether this session is for exactly these partitions.
    pub fn is_for(&self, topic_id: Uuid, partitions: &[i32]) -> bool {
        self.topic_id == topic_id && self.partitions == partitions
    }

    /// Returns the next fetch, which also carries `acknowledgements`. The first fetch has none to carry.
    pub fn fetch(
        &mut self,
        limits: FetchLimits,
        acknowledgements: Vec<SharePartitionAcknowledgements>,
    ) -> ShareFetchRequest {
        // The broker remembers the partitions that the first fetch names.
        let partitions = if self.epoch == OPEN {
            let named = |&partition_index| SharePartitionAcknowledgements {
                partition_index,
                acknowledgement_batches: Vec::new(),
            };
            self.partitions.iter().map(named).collect()
        } else {
            acknowledgements
        };
        ShareFetchRequest {
            group_id: Some(self.group.clone()),
            member_id: Some(self.member_id.clone()),
            share_session_epoch: self.take_epoch(),
            max_wait_ms: i32::try_from(limits.max_wait.as_millis()).unwrap_or(i32::MAX),
            min_bytes: 1,
            max_bytes: limits.max_bytes.min(MAX_RESPONSE_BYTES / 2) as i32,
            max_records: limits.max_records,
            batch_size: limits.max_records,
            share_acquire_mode: if limits.splits_batches {
                RECORD_LIMIT
            } else {
                BATCH_OPTIMIZED
            },
            topics: self.topics(partitions),
            ..Default::default()
        }
    }

    pub fn acknowledge(
        &mut self,
        partitions: Vec<SharePartitionAcknowledgements>,
    ) -> ShareAcknowledgeRequest {
        ShareAcknowledgeRequest {
            group_id: Some(self.group.clone()),
            member_id: Some(self.member_id.clone()),
            share_session_epoch: self.take_epoch(),
            is_renew_ack: false,
            topics: self.topics(partitions),
        }
    }

    /// Returns the request that closes the session, which releases the records that it still holds.
    pub fn close(mut self) -> ShareAcknowledgeRequest {
        ShareAcknowledgeRequest {
            share_session_epoch: CLOSE,
            ..self.acknowledge(Vec::new())
        }
    }

    fn take_epoch(&mut self) -> i32 {
        let next = self.epoch.checked_add(1).unwrap_or(1);
        std::mem::replace(&mut self.epoch, next)
    }

    fn topics(&self, partitions: Vec<SharePartitionAcknowledgements>) -> Vec<ShareTopic> {
        let topic = (!partitions.is_empty()).then_some(ShareTopic {
            topic_id: self.topic_id,
            partitions,
        });
        Vec::from_iter(topic)
    }
}
