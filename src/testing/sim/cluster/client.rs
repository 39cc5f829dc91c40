//! A simulated Kafka client's connection, and its lookups of leaders and coordinators.
//!
//! A timeout or a failed connection is returned as `None`, and the caller decides whether to retry.

use std::future::poll_fn;
use std::time::Duration;

use super::scenario::CLIENT_PORT;
use super::{Cluster, Partition, Sim, SimHost, pick, sleep_ms};
use crate::protocol::batch::{BatchBuilder, Compression};
use crate::protocol::ids::{BrokerId, LeaderEpoch, NodeId, Offset, ShardId, Uuid};
use crate::protocol::wire::*;
use crate::runtime::env::{Env, Runtime, Stream, race};
use crate::testing::sim::tcp::SimStream;

const TIMEOUT: Duration = Duration::from_millis(2500);
const CONNECT_TIMEOUT: Duration = Duration::from_millis(300);

/// Returns the version in which to send a request. That is the newest version, unless it would require topic ids or a
/// list of groups. With `is_old`, the requests of a transaction use the versions from before KIP-890.
fn version<R: Request>(is_old: bool) -> i16 {
    match R::KEY {
        ProduceRequest::KEY if is_old => 11,
        EndTxnRequest::KEY | TxnOffsetCommitRequest::KEY => {
            if is_old {
                4
            } else {
                5
            }
        }
        ProduceRequest::KEY | FetchRequest::KEY => 12,
        OffsetCommitRequest::KEY => 9,
        OffsetFetchRequest::KEY => 7,
        FindCoordinatorRequest::KEY => 3,
        _ => *R::VERSIONS.end(),
    }
}

/// Returns the broker id of shard 0 of the node on `host`.
pub fn first_broker(host: SimHost) -> BrokerId {
    BrokerId::of(NodeId(host.0), ShardId(0))
}

/// Sleeps for a random time before a retry.
pub async fn back_off() {
    sleep_ms(50..400).await;
}

/// Repeats `attempt` until it returns a value.
pub async fn retry<T>(mut attempt: impl AsyncFnMut() -> Option<T>) -> T {
    loop {
        match attempt().await {
            Some(value) => return value,
            None => back_off().await,
        }
    }
}

/// Returns the request for the metadata of one topic.
pub fn metadata_request(name: &str) -> MetadataRequest {
    let topic = MetadataRequestTopic {
        name: Some(name.into()),
        ..Default::default()
    };
    MetadataRequest {
        topics: Some(vec![topic]),
        ..Default::default()
    }
}

/// A client's connection to one broker.
pub struct Connection {
    pub broker: BrokerId,
    /// Whether the client uses the request versions from before KIP-890.
    is_old: bool,
    /// Whether the client uses the newest request versions, which identify topics by id.
    names_topics_by_id: bool,
    stream: SimStream,
    sent_count: i32,
    answered_count: i32,
    /// The frame of the last response, which that response's record sets point into.
    pub frame: Vec<u8>,
}

impl Connection {
    pub async fn open(broker: BrokerId) -> Option<Self> {
        let (node, shard) = broker.split()?;
        let host = SimHost(node.0).name();
        let stream = race(
            Sim::connect(&host, CLIENT_PORT + shard.0),
            Sim::sleep(CONNECT_TIMEOUT),
        )
        .await?
        .ok()?;
        Some(Self {
            broker,
            is_old: false,
            names_topics_by_id: false,
            stream,
            sent_count: 0,
            answered_count: 0,
            frame: Vec::new(),
        })
    }

    pub fn with_old_versions(self, is_old: bool) -> Self {
        Self { is_old, ..self }
    }

    pub fn naming_topics_by_id(self) -> Self {
        Self {
            names_topics_by_id: true,
            ..self
        }
    }

    fn version<R: Request>(&self) -> i16 {
        if self.names_topics_by_id {
            *R::VERSIONS.end()
        } else {
            version::<R>(self.is_old)
        }
    }

    /// Sends a request without waiting for its response. `records` is inserted as its record set, if it has one.
    pub async fn send<R: Request>(&mut self, request: &R, records: &[u8]) -> Option<()> {
        let mut frame = Vec::new();
        let mut holes = Vec::new();
        encode_request(
            request,
            self.version::<R>(),
            self.sent_count,
            "sim",
            &mut frame,
            &mut holes,
        );
        self.sent_count += 1;
        if let Some(&hole) = holes.first() {
            frame = [&frame[..hole], records, &frame[hole..]].concat();
        }
        let sending = async {
            let mut rest = &frame[..];
            while !rest.is_empty() {
                rest = &rest[poll_fn(|cx| self.stream.poll_send(cx, rest)).await.ok()?..];
            }
            Some(())
        };
        race(sending, Sim::sleep(TIMEOUT)).await?
    }

    /// Reads exactly `len` bytes into `self.frame`.
    async fn read(&mut self, len: usize) -> Option<()> {
        self.frame.clear();
        while let missing @ 1.. = len - self.frame.len() {
            poll_fn(|cx| self.stream.poll_recv(cx, missing, &mut self.frame))
                .await
                .ok()
                .filter(|&len| len > 0)?;
        }
        Some(())
    }

    /// Reads the next response, and checks that its correlation id belongs to the oldest unanswered request.
    pub async fn receive<R: Request>(&mut self) -> Option<R::Response> {
        let reading = async {
            self.read(4).await?;
            self.read(u32::from_be_bytes(self.frame[..].try_into().unwrap()) as usize)
                .await
        };
        race(reading, Sim::sleep(TIMEOUT)).await??;
        let mut response = R::Response::default();
        assert_eq!(
            decode_response::<R>(&self.frame, self.version::<R>(), &mut response).unwrap(),
            self.answered_count
        );
        self.answered_count += 1;
        Some(response)
    }

    pub async fn call<R: Request>(&mut self, request: &R) -> Option<R::Response> {
        self.send(request, &[]).await?;
        self.receive::<R>().await
    }

    /// Writes one record to partition 0 with `acks=all`, and returns its offset. The request version decides whether
    /// the topic's `name` or its id is sent.
    pub async fn produce_one(
        &mut self,
        name: &str,
        topic_id: Uuid,
        key: Option<&[u8]>,
        value: &[u8],
    ) -> Option<Offset> {
        let mut builder = BatchBuilder::default();
        let mut batch = Vec::new();
        builder.push(Sim::wall_ms(), key, Some(value), &[]);
        builder.finish(Compression::None, None, &mut batch).unwrap();
        let partition_data = vec![ProducePartition {
            index: 0,
            records: Records::hole(batch.len()),
        }];
        let topic_data = vec![ProduceTopic {
            name: name.into(),
            topic_id,
            partition_data,
        }];
        self.send(
            &ProduceRequest {
                transactional_id: None,
                acks: -1,
                timeout_ms: 2000,
                topic_data,
            },
            &batch,
        )
        .await?;
        let reply = self
            .receive::<ProduceRequest>()
            .await?
            .responses
            .remove(0)
            .partition_responses
            .remove(0);
        (!reply.error_code.0.is_error()).then_some(reply.base_offset)
    }

    /// Fetches from partition 0, and returns the batches. Returns `None` if there are none.
    pub async fn fetch_some(&mut self, name: &str, topic_id: Uuid, offset: Offset) -> Option<Vec<u8>> {
        let partitions = vec![FetchPartition {
            fetch_offset: offset,
            partition_max_bytes: 1 << 20,
            ..Default::default()
        }];
        let topics = vec![FetchTopic {
            topic: name.into(),
            topic_id,
            partitions,
        }];
        let request = FetchRequest {
            topics,
            min_bytes: 1,
            max_wait_ms: 300,
            ..Default::default()
        };
        let answer = self.call(&request).await?.responses.pop()?.partitions.pop()?;
        Some(answer.records.in_frame(&self.frame).to_vec()).filter(|bytes| !bytes.is_empty())
    }

    /// Asks for the offset of `timestamp`. The broker refuses unless it leads, in `current_leader_epoch` if that is given.
    pub async fn list_offset(
        &mut self,
        partition: Partition,
        timestamp: i64,
        current_leader_epoch: LeaderEpoch,
    ) -> Option<ListedPartition> {
        let partitions = vec![ListOffsetsPartition {
            partition_index: partition.index,
            current_leader_epoch,
            timestamp,
        }];
        let topics = vec![ListOffsetsTopic {
            name: partition.topic.into(),
            partitions,
        }];
        let request = ListOffsetsRequest {
            topics,
            ..Default::default()
        };
        self.call(&request).await?.topics.pop()?.partitions.pop()
    }

    /// Returns the offset of `timestamp`, or `None` if the broker is not the leader.
    pub async fn offset_at(&mut self, partition: Partition, timestamp: i64) -> Option<Offset> {
        let reply = self.list_offset(partition, timestamp, LeaderEpoch::NONE).await?;
        (!reply.error_code.is_error()).then_some(reply.offset)
    }
}

impl Cluster {
    /// Sends a request to a random node on a new connection, and returns the response.
    pub(super) async fn call_any_node<R: Request>(&self, request: &R) -> Option<R::Response> {
        Connection::open(first_broker(pick(&self.nodes).host))
            .await?
            .call(request)
            .await
    }

    /// Returns a random node's metadata for `partition`, which may be stale. Records the leader in the history.
    pub(super) async fn partition_metadata(&self, partition: Partition) -> Option<MetadataPartition> {
        let mut response = self.call_any_node(&metadata_request(partition.topic)).await?;
        let found = response
            .topics
            .pop()?
            .partitions
            .into_iter()
            .nth(partition.index as usize)?;
        self.history
            .borrow_mut()
            .record_leader(partition, found.leader_epoch, found.leader_id);
        Some(found)
    }

    pub(super) async fn connect_to_coordinator(&self, key: String, key_type: i8) -> Option<Connection> {
        let found = self
            .call_any_node(&FindCoordinatorRequest {
                key,
                key_type,
                ..Default::default()
            })
            .await?;
        Connection::open((!found.error_code.is_error()).then_some(found.node_id)?).await
    }

    pub(super) async fn connect_to_leader(&self, partition: Partition) -> Option<Connection> {
        Connection::open(self.partition_metadata(partition).await?.leader_id).await
    }
}
