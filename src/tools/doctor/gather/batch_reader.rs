//! Gets stored batches from a partition's leader, by fetching them or from a source that doctor's caller provides.

use std::sync::Arc;

use bytes::Bytes;

use crate::client::{self, Connection, PartitionName, check};
use crate::protocol::ids::{BrokerId, Offset, Uuid};
use crate::protocol::wire::{ErrorCode, FetchPartition, FetchRequest, FetchTopic};

/// Asks for a partition's batches from an offset on.
#[derive(Clone)]
pub struct BatchQuery {
    pub name: PartitionName,
    pub topic_id: Uuid,
    pub leader: BrokerId,
    pub from: Offset,
    /// The offset from which on no batch is needed.
    pub end: Offset,
    /// The first batch is wanted even if it is larger.
    pub max_bytes: u32,
}

/// Answers a query without a fetch. It returns no bytes if the offset is not in the log, which is no error because
/// retention may have deleted the records since the first sample.
pub type BatchSource = Arc<dyn Fn(BatchQuery) -> client::Result<Bytes> + Send + Sync>;

pub enum BatchReader {
    Fetching(Box<Connection>),
    Source(BatchSource),
}

impl BatchReader {
    pub fn read(&mut self, query: BatchQuery) -> client::Result<Bytes> {
        match self {
            Self::Fetching(broker) => fetch(broker, &query),
            Self::Source(source) => source(query),
        }
    }
}

/// Answers a query like a [`BatchSource`], with one fetch.
fn fetch(broker: &mut Connection, query: &BatchQuery) -> client::Result<Bytes> {
    let PartitionName { topic, partition } = query.name.clone();
    let max_bytes = query.max_bytes as i32;
    let partitions = vec![FetchPartition {
        partition,
        fetch_offset: query.from,
        partition_max_bytes: max_bytes,
        ..Default::default()
    }];
    let topics = vec![FetchTopic {
        topic,
        topic_id: query.topic_id,
        partitions,
    }];
    let mut response = broker.call(&FetchRequest {
        max_bytes,
        topics,
        ..Default::default()
    })?;
    broker.throttle(response.throttle_time_ms);
    let found = response
        .responses
        .pop()
        .and_then(|mut topic| topic.partitions.pop())
        .unwrap_or_default();
    check(response.error_code, None, || format!("read {}", query.name))?;
    if found.error_code != ErrorCode::OFFSET_OUT_OF_RANGE {
        check(found.error_code, None, || format!("read {}", query.name))?;
    }
    Ok(Bytes::copy_from_slice(found.records.in_frame(broker.frame())))
}
