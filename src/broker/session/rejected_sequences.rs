//! Stops an idempotent producer's second batch from overtaking a first one that was rejected.
//!
//! A log lets a producer that it does not know start at any sequence number, because the producer's state may have
//! expired. Suppose that the first batch is rejected because the shard is not the leader yet, and that the second,
//! which was already on its way, arrives once the shard leads. The log would store the second batch ahead of the first.
//! So each connection remembers the batches that it has recently rejected, and `api/produce/append.rs` rejects the same
//! producer's later batches too while the log does not know that producer.

use std::time::{Duration, Instant};

use crate::protocol::batch::Header;
use crate::protocol::ids::{PartitionIndex, ProducerId, Uuid};

const MAX_REMEMBERED: usize = 1024;
const REMEMBERED_FOR: Duration = Duration::from_secs(30);
/// No valid topic name is longer than this. A longer name is cut, so that a client cannot fill memory with names.
const MAX_NAME_BYTES: usize = 255;

/// One producer, in one epoch, writing to one partition. Sequence numbers are counted separately for each of these.
/// The topic is identified as in the request, either by name or by id.
#[derive(PartialEq)]
pub struct ProducerPartition {
    topic_name: Box<str>,
    topic_id: Uuid,
    partition_index: PartitionIndex,
    producer_id: ProducerId,
    producer_epoch: i16,
}

impl ProducerPartition {
    pub fn new(topic_name: &str, topic_id: Uuid, partition_index: PartitionIndex, header: &Header) -> Self {
        Self {
            topic_name: topic_name[..topic_name.floor_char_boundary(MAX_NAME_BYTES)].into(),
            topic_id,
            partition_index,
            producer_id: header.producer_id,
            producer_epoch: header.producer_epoch,
        }
    }
}

struct Rejection {
    key: ProducerPartition,
    /// The base sequence of the earliest batch that was rejected.
    sequence: i32,
    expires_at: Instant,
}

/// The batches that one connection has recently rejected with a retriable error.
#[derive(Default)]
pub struct RejectedSequences {
    rejections: Vec<Rejection>,
}

impl RejectedSequences {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.rejections.is_empty()
    }

    /// Records that the batch with this base sequence was rejected. Does nothing if an earlier batch with this key is
    /// already recorded, or if `MAX_REMEMBERED` other keys are.
    pub fn remember(&mut self, key: ProducerPartition, sequence: i32, now: Instant) {
        if self.has_rejected_earlier(&key, sequence, now) {
            return;
        }
        self.rejections.retain(|rejection| rejection.key != key);
        if self.rejections.len() < MAX_REMEMBERED {
            self.rejections.push(Rejection {
                key,
                sequence,
                expires_at: now + REMEMBERED_FOR,
            });
        }
    }

    /// Returns whether a batch of the same producer and partition, with an earlier sequence, was recently rejected.
    pub fn has_rejected_earlier(&mut self, key: &ProducerPartition, sequence: i32, now: Instant) -> bool {
        self.rejections.retain(|rejection| now < rejection.expires_at);
        self.rejections
            .iter()
            .any(|rejection| precedes(rejection.sequence, sequence) && rejection.key == *key)
    }
}

/// Returns whether sequence `first` comes before `second`. Sequences wrap from `i32::MAX` to zero, so this holds if
/// `second` is less than half of that range ahead.
fn precedes(first: i32, second: i32) -> bool {
    let distance = second.wrapping_sub(first) & i32::MAX;
    (1..1 << 30).contains(&distance)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_after_the_earliest_rejected_one_are_rejected_until_it_expires() {
        let key = |index| ProducerPartition {
            topic_name: "t".into(),
            topic_id: Uuid::NONE,
            partition_index: PartitionIndex(index),
            producer_id: ProducerId(1),
            producer_epoch: 0,
        };
        let mut rejected = RejectedSequences::default();
        let start = Instant::now();
        rejected.remember(key(0), i32::MAX - 1, start);
        rejected.remember(key(0), 3, start + REMEMBERED_FOR / 2);
        let would_overtake = [i32::MAX - 2, i32::MAX - 1, i32::MAX, 3]
            .map(|sequence| rejected.has_rejected_earlier(&key(0), sequence, start));
        assert_eq!(would_overtake, [false, false, true, true]);
        assert!(!rejected.has_rejected_earlier(&key(1), 3, start));
        assert!(!rejected.has_rejected_earlier(&key(0), 5, start + REMEMBERED_FOR));
    }
}
