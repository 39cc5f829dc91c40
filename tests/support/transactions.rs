//! A transactional producer of either generation, and a reader of committed records.

use std::collections::{BTreeMap, BTreeSet};

use raudal::protocol::batch::{Compression, Header, Marker, batches};
use raudal::protocol::ids::{BrokerId, Offset, ProducerId};
use raudal::protocol::wire::*;

use super::*;

pub const STATE_TOPIC: &str = "__transaction_state";
pub const ONE_COORDINATOR: &str = "transaction.state.log.num.partitions=1";
pub const COMMIT: bool = true;
pub const ABORT: bool = false;

/// An older client adds its partitions itself and keeps its epoch. A newer one follows KIP-890.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Generation {
    Older,
    Newer,
}

pub const GENERATIONS: [Generation; 2] = [Generation::Older, Generation::Newer];

/// A producer id in one of its epochs.
pub type Identity = (ProducerId, i16);

pub struct Transactor {
    pub id: String,
    pub generation: Generation,
    pub identity: Identity,
    pub timeout_ms: i32,
    pub broker: BrokerId,
    pub connection: Connection,
    sequences: BTreeMap<(Identity, String, i32), i32>,
}

fn coordinator(id: &str, node: &Node) -> Option<(BrokerId, u16)> {
    let request =
        FindCoordinatorRequest { key_type: 1, coordinator_keys: vec![id.into()], ..Default::default() };
    let found = node.connect().call(&request).coordinators.remove(0);
    (found.error_code == OK).then_some((found.node_id, found.port as u16))
}

fn outcome<T>(code: ErrorCode, value: T) -> Result<T, ErrorCode> {
    if code.is_error() { Err(code) } else { Ok(value) }
}

/// Repeats an attempt for as long as a client would.
#[track_caller]
pub fn patiently<T>(mut attempt: impl FnMut() -> Result<T, ErrorCode>) -> Result<T, ErrorCode> {
    let passing = [
        ErrorCode::CONCURRENT_TRANSACTIONS,
        ErrorCode::COORDINATOR_LOAD_IN_PROGRESS,
        ErrorCode::COORDINATOR_NOT_AVAILABLE,
        ErrorCode::NOT_COORDINATOR,
        ErrorCode::NOT_ENOUGH_REPLICAS,
    ];
    wait_for("a final answer", || {
        Some(attempt()).filter(|it| !matches!(it, Err(code) if passing.contains(code)))
    })
}

impl Node {
    pub fn for_transactions(shards: usize, settings: &[&str]) -> Self {
        Self::for_groups(shards, &[settings, &[ONE_COORDINATOR]].concat())
    }

    /// A producer with a new transactional id, ready to write.
    #[track_caller]
    pub fn transactor(&self, generation: Generation) -> Transactor {
        self.transactor_named(&fresh_name().replace("topic", "txn"), generation).started()
    }

    /// A producer that has found its coordinator and done nothing else.
    #[track_caller]
    pub fn transactor_named(&self, id: &str, generation: Generation) -> Transactor {
        let (broker, port) = wait_for("a coordinator", || coordinator(id, self));
        Transactor {
            id: id.into(),
            generation,
            identity: (ProducerId::NONE, -1),
            timeout_ms: FOREVER_MS,
            broker,
            connection: Connection::open(port),
            sequences: BTreeMap::new(),
        }
    }
}

impl Cluster {
    /// Takes a producer to the running node that coordinates it now.
    #[track_caller]
    pub fn redirect(&self, producer: &mut Transactor) {
        wait_for("a coordinator that serves", || {
            let found = coordinator(&producer.id, self.any());
            let (broker, port) = found.filter(|(broker, _)| self.running.contains(&(broker.0 % 1000)))?;
            (producer.broker, producer.connection) = (broker, Connection::open(port));
            producer.describe().ok()
        });
    }
}

impl Transactor {
    #[track_caller]
    pub fn started(mut self) -> Self {
        self.identity = patiently(|| self.init()).unwrap();
        self
    }

    /// Connects to the coordinator after the node has restarted.
    pub fn reconnect(&mut self, node: &Node) {
        let Self { broker, connection, .. } = node.transactor_named(&self.id, self.generation);
        (self.broker, self.connection) = (broker, connection);
    }

    fn version<R: Request>(&self, older: i16) -> i16 {
        if self.generation == Generation::Older { older } else { newest::<R>() }
    }

    /// InitProducerId, naming the identity that the producer has. It does not adopt the new one.
    pub fn init(&mut self) -> Result<Identity, ErrorCode> {
        let reply = self.connection.call(&InitProducerIdRequest {
            transactional_id: Some(self.id.clone()),
            transaction_timeout_ms: self.timeout_ms,
            producer_id: self.identity.0,
            producer_epoch: self.identity.1,
        });
        outcome(reply.error_code, (reply.producer_id, reply.producer_epoch))
    }

    pub fn add_in(&mut self, version: i16, topic: &Topic, indexes: &[i32]) -> Vec<ErrorCode> {
        let request = AddPartitionsToTxnRequest {
            v3_and_below_transactional_id: self.id.clone(),
            v3_and_below_producer_id: self.identity.0,
            v3_and_below_producer_epoch: self.identity.1,
            v3_and_below_topics: vec![TopicToAdd { name: topic.name.clone(), partitions: indexes.into() }],
        };
        let added = self.connection.call_in(version, &request).results_by_topic_v3_and_below.remove(0);
        added.results_by_partition.iter().map(|it| it.partition_error_code).collect()
    }

    pub fn add(&mut self, partition: &Partition) -> Result<(), ErrorCode> {
        outcome(self.add_in(3, &partition.topic, &[partition.index])[0], ())
    }

    /// The producer's next [`keyed_batch`] for the partition.
    pub fn batch(&mut self, partition: &Partition, words: &str) -> Vec<u8> {
        let (producer_id, producer_epoch) = self.identity;
        let next =
            self.sequences.entry((self.identity, partition.topic.name.clone(), partition.index)).or_default();
        altered(&keyed_batch(Compression::None, now_ms(), words), |header, _| {
            *header = Header { producer_id, producer_epoch, base_sequence: *next, ..header.in_transaction() };
            *next += header.record_count;
        })
    }

    /// A Produce and nothing else.
    pub fn send(&self, partition: &mut Partition, batch: &[u8]) -> Result<i64, ErrorCode> {
        let mut request = partition.topic.produce_request(-1, &[(partition.index, batch)]);
        request.transactional_id = Some(self.id.clone());
        partition.connection.send(self.version::<ProduceRequest>(9), &request, &[batch]);
        let produced = partition.receive_produce();
        outcome(produced.error_code.0, produced.base_offset.0)
    }

    /// Writes as a client of the producer's generation does, and gives the batch.
    #[track_caller]
    pub fn write(&mut self, partition: &mut Partition, words: &str) -> Vec<u8> {
        if self.generation == Generation::Older {
            patiently(|| self.add(partition)).unwrap();
        }
        let batch = self.batch(partition, words);
        patiently(|| self.send(partition, &batch)).unwrap();
        batch
    }

    pub fn end_request(&self, committed: bool) -> EndTxnRequest {
        let (producer_id, producer_epoch) = self.identity;
        EndTxnRequest { transactional_id: self.id.clone(), producer_id, producer_epoch, committed }
    }

    /// The identity for the next transaction, which the producer does not adopt.
    pub fn try_end(&mut self, commits: bool) -> Result<Identity, ErrorCode> {
        let reply = self.connection.call_in(self.version::<EndTxnRequest>(3), &self.end_request(commits));
        let is_newer = self.generation == Generation::Newer;
        outcome(
            reply.error_code,
            if is_newer { (reply.producer_id, reply.producer_epoch) } else { self.identity },
        )
    }

    /// Returns as soon as the decision is acknowledged.
    #[track_caller]
    pub fn decide(&mut self, commits: bool) {
        self.identity = patiently(|| self.try_end(commits)).unwrap();
    }

    /// Also waits for the markers.
    #[track_caller]
    pub fn end(&mut self, commits: bool) {
        self.decide(commits);
        self.wait_for_state(if commits { "CompleteCommit" } else { "CompleteAbort" });
    }

    /// A whole transaction of one batch.
    #[track_caller]
    pub fn transact(&mut self, partition: &mut Partition, words: &str, commits: bool) {
        self.write(partition, words);
        self.end(commits);
    }

    pub fn describe(&mut self) -> Result<DescribedTransaction, ErrorCode> {
        let request = DescribeTransactionsRequest { transactional_ids: vec![self.id.clone()] };
        let described = self.connection.call(&request).transaction_states.remove(0);
        outcome(described.error_code, described)
    }

    #[track_caller]
    pub fn state(&mut self) -> String {
        patiently(|| self.describe()).unwrap().transaction_state
    }

    #[track_caller]
    pub fn wait_for_state(&mut self, state: &str) {
        wait_for(&format!("the transaction to be {state}"), || (self.state() == state).then_some(()));
    }

    pub fn add_offsets_in(&mut self, version: i16, group: &Group) -> Result<(), ErrorCode> {
        let (producer_id, producer_epoch) = self.identity;
        let group_id = group.id.clone();
        let request = AddOffsetsToTxnRequest {
            transactional_id: self.id.clone(),
            producer_id,
            producer_epoch,
            group_id,
        };
        outcome(self.connection.call_in(version, &request).error_code, ())
    }

    /// A commit of partition 0's offset, from outside the group.
    pub fn offset_request(&self, group: &Group, topic: &Topic, offset: i64) -> TxnOffsetCommitRequest {
        let partitions = vec![TxnCommitPartition { committed_offset: Offset(offset), ..Default::default() }];
        TxnOffsetCommitRequest {
            transactional_id: self.id.clone(),
            group_id: group.id.clone(),
            producer_id: self.identity.0,
            producer_epoch: self.identity.1,
            topics: vec![TxnCommitTopic { name: topic.name.clone(), topic_id: topic.id, partitions }],
            ..Default::default()
        }
    }

    /// Commits an offset as a client of the producer's generation does.
    #[track_caller]
    pub fn commit_offset(&mut self, group: &mut Group, topic: &Topic, offset: i64) {
        if self.generation == Generation::Older {
            patiently(|| self.add_offsets_in(3, group)).unwrap();
        }
        let version = self.version::<TxnOffsetCommitRequest>(3);
        let request = self.offset_request(group, topic, offset);
        patiently(|| group.commit_in_transaction(version, &request)).unwrap();
    }
}

impl Group {
    pub fn commit_in_transaction(
        &mut self,
        version: i16,
        request: &TxnOffsetCommitRequest,
    ) -> Result<(), ErrorCode> {
        outcome(self.connection.call_in(version, request).topics[0].partitions[0].error_code, ())
    }

    /// Partition 0's offset, for a reader that needs the last word.
    pub fn stable_offset(&mut self, topic: &Topic) -> Result<i64, ErrorCode> {
        let request = OffsetFetchRequest { require_stable: true, ..self.fetch_request(Some((topic, &[0]))) };
        let found = self.fetch_in(9, &request).topics[0].partitions.remove(0);
        outcome(found.error_code, found.committed_offset.0)
    }
}

/// The producer and first offset of each aborted transaction that a fetch names, in order of offset.
pub fn aborts(found: &FetchedPartition) -> Vec<(i64, ProducerId)> {
    sorted(found.aborted_transactions.iter().flatten().map(|it| (it.first_offset.0, it.producer_id)))
}

impl Partition {
    pub fn committed_request(&self, offset: i64) -> FetchRequest {
        FetchRequest { isolation_level: READ_COMMITTED, ..self.fetch_request(offset) }
    }

    pub fn list_committed(&mut self, timestamp: i64) -> i64 {
        let request = ListOffsetsRequest { isolation_level: READ_COMMITTED, ..self.list_request(timestamp) };
        let listed = self.connection.call(&request).topics[0].partitions.remove(0);
        assert_eq!(listed.error_code, OK);
        listed.offset.0
    }

    pub fn stable_offset(&mut self) -> i64 {
        self.list_committed(special_timestamp::LATEST)
    }

    /// The values that a `read_committed` consumer delivers from `next` on, with fetches of `max_bytes`.
    #[track_caller]
    pub fn committed_from(&mut self, mut next: i64, max_bytes: i32) -> Vec<String> {
        let mut delivered = Vec::new();
        loop {
            let (found, bytes) = self.fetch_with(&FetchRequest { max_bytes, ..self.committed_request(next) });
            assert_eq!(found.error_code, OK);
            if bytes.is_empty() {
                assert!(next >= found.last_stable_offset.0, "a consumer is stuck at offset {next}");
                return delivered;
            }
            let mut ahead = aborts(&found);
            let mut aborting = BTreeSet::new();
            for (header, batch) in batches(&bytes).map(Result::unwrap) {
                next = header.next_offset().0;
                assert!(next <= found.last_stable_offset.0, "an undecided batch at {}", header.base_offset);
                aborting.extend(ahead.extract_if(.., |(first, _)| *first < next).map(|(_, id)| id));
                match Marker::parse(&header, &batch[Header::LEN..]) {
                    Some(marker) => aborting.retain(|id| marker.commits || *id != header.producer_id),
                    None if header.is_transactional() && aborting.contains(&header.producer_id) => {}
                    None => delivered.extend(values(batch)),
                }
            }
        }
    }

    #[track_caller]
    pub fn committed(&mut self) -> Vec<String> {
        self.committed_from(0, i32::MAX)
    }

    pub fn producers(&mut self) -> Result<Vec<ActiveProducer>, ErrorCode> {
        let topics =
            vec![ProducersWanted { name: self.topic.name.clone(), partition_indexes: vec![self.index] }];
        let found = self.connection.call(&DescribeProducersRequest { topics }).topics[0].partitions.remove(0);
        outcome(found.error_code, found.active_producers)
    }
}
