//! A transactional producer with the protocol from before or after KIP-890, and a `read_committed` consumer.

use std::collections::{BTreeMap, BTreeSet};

use raudal::protocol::batch::{Compression, Header, Marker, batches};
use raudal::protocol::ids::{BrokerId, Offset, ProducerId};
use raudal::protocol::wire::*;

use super::*;

pub const STATE_TOPIC: &str = "__transaction_state";
pub const ONE_COORDINATOR: &str = "transaction.state.log.num.partitions=1";
pub const COMMIT: bool = true;
pub const ABORT: bool = false;

/// The transaction protocol that a client speaks. An older client adds its partitions itself and keeps its epoch
/// between transactions. A newer one follows KIP-890.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Generation {
    Older,
    Newer,
}

pub const GENERATIONS: [Generation; 2] = [Generation::Older, Generation::Newer];

/// A producer id and its epoch.
pub type Identity = (ProducerId, i16);

pub struct TransactionalProducer {
    pub id: String,
    pub generation: Generation,
    pub identity: Identity,
    pub timeout_ms: i32,
    pub broker: BrokerId,
    pub connection: Connection,
    /// The next sequence number, by identity, topic name and partition index.
    sequences: BTreeMap<(Identity, String, i32), i32>,
}

/// Returns the broker id and the port of the coordinator of a transactional id, as `node` reports them.
fn coordinator(id: &str, node: &Node) -> Option<(BrokerId, u16)> {
    let request = FindCoordinatorRequest {
        key_type: 1,
        coordinator_keys: vec![id.into()],
        ..Default::default()
    };
    let found = node.connect().call(&request).coordinators.remove(0);
    (found.error_code == OK).then_some((found.node_id, found.port as u16))
}

fn outcome<T>(code: ErrorCode, value: T) -> Result<T, ErrorCode> {
    if code.is_error() { Err(code) } else { Ok(value) }
}

/// Repeats `attempt` while it fails with an error that a client would retry, and returns its final result.
#[track_caller]
pub fn with_retries<T>(mut attempt: impl FnMut() -> Result<T, ErrorCode>) -> Result<T, ErrorCode> {
    let retriable = [
        ErrorCode::CONCURRENT_TRANSACTIONS,
        ErrorCode::COORDINATOR_LOAD_IN_PROGRESS,
        ErrorCode::COORDINATOR_NOT_AVAILABLE,
        ErrorCode::NOT_COORDINATOR,
        ErrorCode::NOT_ENOUGH_REPLICAS,
    ];
    wait_for("a final answer", || match attempt() {
        Err(code) if retriable.contains(&code) => None,
        result => Some(result),
    })
}

impl Node {
    pub fn for_transactions(shards: usize, settings: &[&str]) -> Self {
        Self::for_groups(shards, &[settings, &[ONE_COORDINATOR]].concat())
    }

    /// Returns a producer with a new transactional id, ready to write.
    #[track_caller]
    pub fn transactional_producer(&self, generation: Generation) -> TransactionalProducer {
        self.transactional_producer_named(&fresh_name().replace("topic", "txn"), generation)
            .started()
    }

    /// Returns a producer that has connected to its coordinator, and has not yet called InitProducerId.
    #[track_caller]
    pub fn transactional_producer_named(&self, id: &str, generation: Generation) -> TransactionalProducer {
        let (broker, port) = wait_for("a coordinator", || coordinator(id, self));
        TransactionalProducer {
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
    /// Reconnects a producer to the running node that is now its coordinator.
    #[track_caller]
    pub fn redirect(&self, producer: &mut TransactionalProducer) {
        wait_for("a coordinator that serves", || {
            let found = coordinator(&producer.id, self.any());
            let (broker, port) = found.filter(|(broker, _)| self.running.contains(&(broker.0 % 1000)))?;
            producer.broker = broker;
            producer.connection = Connection::open(port);
            producer.describe().ok()
        });
    }
}

impl TransactionalProducer {
    /// Calls InitProducerId until it succeeds, and adopts the producer id and epoch.
    #[track_caller]
    pub fn started(mut self) -> Self {
        self.identity = with_retries(|| self.init()).unwrap();
        self
    }

    /// Connects to the coordinator after the node has restarted.
    pub fn reconnect(&mut self, node: &Node) {
        let Self {
            broker, connection, ..
        } = node.transactional_producer_named(&self.id, self.generation);
        self.broker = broker;
        self.connection = connection;
    }

    /// Returns `older` for a client from before KIP-890, and otherwise the request's newest version.
    fn version<R: Request>(&self, older: i16) -> i16 {
        if self.generation == Generation::Older {
            older
        } else {
            newest::<R>()
        }
    }

    /// Sends InitProducerId with the current producer id and epoch. Returns the new ones without adopting them.
    pub fn init(&mut self) -> Result<Identity, ErrorCode> {
        let reply = self.connection.call(&InitProducerIdRequest {
            transactional_id: Some(self.id.clone()),
            transaction_timeout_ms: self.timeout_ms,
            producer_id: self.identity.0,
            producer_epoch: self.identity.1,
        });
        outcome(reply.error_code, (reply.producer_id, reply.producer_epoch))
    }

    /// Sends AddPartitionsToTxn, and returns each partition's error code.
    pub fn add_in(&mut self, version: i16, topic: &Topic, indexes: &[i32]) -> Vec<ErrorCode> {
        let request = AddPartitionsToTxnRequest {
            v3_and_below_transactional_id: self.id.clone(),
            v3_and_below_producer_id: self.identity.0,
            v3_and_below_producer_epoch: self.identity.1,
            v3_and_below_topics: vec![TopicToAdd {
                name: topic.name.clone(),
                partitions: indexes.into(),
            }],
        };
        let added = self
            .connection
            .call_in(version, &request)
            .results_by_topic_v3_and_below
            .remove(0);
        added
            .results_by_partition
            .iter()
            .map(|entry| entry.partition_error_code)
            .collect()
    }

    pub fn add(&mut self, partition: &Partition) -> Result<(), ErrorCode> {
        outcome(self.add_in(3, &partition.topic, &[partition.index])[0], ())
    }

    /// Returns the producer's next [`keyed_batch`] for the partition, and advances its sequence number.
    pub fn batch(&mut self, partition: &Partition, words: &str) -> Vec<u8> {
        let (producer_id, producer_epoch) = self.identity;
        let next = self
            .sequences
            .entry((self.identity, partition.topic.name.clone(), partition.index))
            .or_default();
        altered(&keyed_batch(Compression::None, now_ms(), words), |header, _| {
            *header = Header {
                producer_id,
                producer_epoch,
                base_sequence: *next,
                ..header.with_transactional()
            };
            *next += header.record_count;
        })
    }

    /// Sends one produce request, without adding the partition to the transaction first and without retrying.
    pub fn send(&self, partition: &mut Partition, batch: &[u8]) -> Result<i64, ErrorCode> {
        let mut request = partition.topic.produce_request(-1, &[(partition.index, batch)]);
        request.transactional_id = Some(self.id.clone());
        partition
            .connection
            .send(self.version::<ProduceRequest>(9), &request, &[batch]);
        let produced = partition.receive_produce();
        outcome(produced.error_code.0, produced.base_offset.0)
    }

    /// Writes a batch as a real client of this generation would, with retries. Returns the batch.
    #[track_caller]
    pub fn write(&mut self, partition: &mut Partition, words: &str) -> Vec<u8> {
        if self.generation == Generation::Older {
            with_retries(|| self.add(partition)).unwrap();
        }
        let batch = self.batch(partition, words);
        with_retries(|| self.send(partition, &batch)).unwrap();
        batch
    }

    pub fn end_request(&self, committed: bool) -> EndTxnRequest {
        let (producer_id, producer_epoch) = self.identity;
        EndTxnRequest {
            transactional_id: self.id.clone(),
            producer_id,
            producer_epoch,
            committed,
        }
    }

    /// Sends one EndTxn request. Returns the producer id and epoch for the next transaction, without adopting them.
    pub fn try_end(&mut self, commits: bool) -> Result<Identity, ErrorCode> {
        let reply = self
            .connection
            .call_in(self.version::<EndTxnRequest>(3), &self.end_request(commits));
        let is_newer = self.generation == Generation::Newer;
        outcome(
            reply.error_code,
            if is_newer {
                (reply.producer_id, reply.producer_epoch)
            } else {
                self.identity
            },
        )
    }

    /// Commits or aborts the transaction. Returns once EndTxn is acknowledged, which may be before the markers are
    /// written.
    #[track_caller]
    pub fn decide(&mut self, commits: bool) {
        self.identity = with_retries(|| self.try_end(commits)).unwrap();
    }

    /// Commits or aborts the transaction, and waits until its markers are written.
    #[track_caller]
    pub fn end(&mut self, commits: bool) {
        self.decide(commits);
        self.wait_for_state(if commits {
            "CompleteCommit"
        } else {
            "CompleteAbort"
        });
    }

    /// Runs a whole transaction of one batch.
    #[track_caller]
    pub fn transact(&mut self, partition: &mut Partition, words: &str, commits: bool) {
        self.write(partition, words);
        self.end(commits);
    }

    pub fn describe(&mut self) -> Result<DescribedTransaction, ErrorCode> {
        let request = DescribeTransactionsRequest {
            transactional_ids: vec![self.id.clone()],
        };
        let described = self.connection.call(&request).transaction_states.remove(0);
        outcome(described.error_code, described)
    }

    #[track_caller]
    pub fn state(&mut self) -> String {
        with_retries(|| self.describe()).unwrap().transaction_state
    }

    #[track_caller]
    pub fn wait_for_state(&mut self, state: &str) {
        wait_for(&format!("the transaction to be {state}"), || {
            (self.state() == state).then_some(())
        });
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

    /// Returns a TxnOffsetCommit request for partition 0, from a client that is not a member of the group.
    pub fn offset_request(&self, group: &Group, topic: &Topic, offset: i64) -> TxnOffsetCommitRequest {
        let partitions = vec![TxnCommitPartition {
            committed_offset: Offset(offset),
            ..Default::default()
        }];
        TxnOffsetCommitRequest {
            transactional_id: self.id.clone(),
            group_id: group.id.clone(),
            producer_id: self.identity.0,
            producer_epoch: self.identity.1,
            topics: vec![TxnCommitTopic {
                name: topic.name.clone(),
                topic_id: topic.id,
                partitions,
            }],
            ..Default::default()
        }
    }

    /// Commits an offset in the transaction, as a real client of this generation would.
    #[track_caller]
    pub fn commit_offset(&mut self, group: &mut Group, topic: &Topic, offset: i64) {
        if self.generation == Generation::Older {
            with_retries(|| self.add_offsets_in(3, group)).unwrap();
        }
        let version = self.version::<TxnOffsetCommitRequest>(3);
        let request = self.offset_request(group, topic, offset);
        with_retries(|| group.commit_in_transaction(version, &request)).unwrap();
    }
}

impl Group {
    pub fn commit_in_transaction(
        &mut self,
        version: i16,
        request: &TxnOffsetCommitRequest,
    ) -> Result<(), ErrorCode> {
        outcome(
            self.connection.call_in(version, request).topics[0].partitions[0].error_code,
            (),
        )
    }

    /// Fetches the offset of partition 0 with `require_stable`, which fails while a transaction has an offset pending.
    pub fn stable_offset(&mut self, topic: &Topic) -> Result<i64, ErrorCode> {
        let request = OffsetFetchRequest {
            require_stable: true,
            ..self.fetch_request(Some((topic, &[0])))
        };
        let found = self.fetch_in(9, &request).topics[0].partitions.remove(0);
        outcome(found.error_code, found.committed_offset.0)
    }
}

/// Returns the first offset and the producer id of each aborted transaction in a fetch response, in order of offset.
pub fn aborts(found: &FetchedPartition) -> Vec<(i64, ProducerId)> {
    sorted(
        found
            .aborted_transactions
            .iter()
            .flatten()
            .map(|entry| (entry.first_offset.0, entry.producer_id)),
    )
}

impl Partition {
    pub fn committed_request(&self, offset: i64) -> FetchRequest {
        FetchRequest {
            isolation_level: READ_COMMITTED,
            ..self.fetch_request(offset)
        }
    }

    pub fn list_committed(&mut self, timestamp: i64) -> i64 {
        let request = ListOffsetsRequest {
            isolation_level: READ_COMMITTED,
            ..self.list_request(timestamp)
        };
        let listed = self.connection.call(&request).topics[0].partitions.remove(0);
        assert_eq!(listed.error_code, OK);
        listed.offset.0
    }

    /// Returns the last stable offset.
    pub fn stable_offset(&mut self) -> i64 {
        self.list_committed(special_timestamp::LATEST)
    }

    /// Returns the values that a `read_committed` consumer delivers from offset `next` on, with fetches of `max_bytes`.
    #[track_caller]
    pub fn committed_from(&mut self, mut next: i64, max_bytes: i32) -> Vec<String> {
        let mut delivered = Vec::new();
        loop {
            let (found, bytes) = self.fetch_with(&FetchRequest {
                max_bytes,
                ..self.committed_request(next)
            });
            assert_eq!(found.error_code, OK);
            if bytes.is_empty() {
                assert!(
                    next >= found.last_stable_offset.0,
                    "a consumer is stuck at offset {next}"
                );
                return delivered;
            }
            let mut upcoming_aborts = aborts(&found);
            let mut aborting = BTreeSet::new();
            for (header, batch) in batches(&bytes).map(Result::unwrap) {
                next = header.next_offset().0;
                assert!(
                    next <= found.last_stable_offset.0,
                    "an undecided batch at {}",
                    header.base_offset
                );
                aborting.extend(
                    upcoming_aborts
                        .extract_if(.., |(first, _)| *first < next)
                        .map(|(_, id)| id),
                );
                match Marker::parse(&header, &batch[Header::LEN..]) {
                    Some(marker) => aborting.retain(|id| marker.commits || *id != header.producer_id),
                    None if header.is_transactional() && aborting.contains(&header.producer_id) => {}
                    None => delivered.extend(values(batch)),
                }
            }
        }
    }

    /// Returns all the values that a `read_committed` consumer delivers.
    #[track_caller]
    pub fn committed(&mut self) -> Vec<String> {
        self.committed_from(0, i32::MAX)
    }

    pub fn producers(&mut self) -> Result<Vec<ActiveProducer>, ErrorCode> {
        let topics = vec![ProducersWanted {
            name: self.topic.name.clone(),
            partition_indexes: vec![self.index],
        }];
        let found = self.connection.call(&DescribeProducersRequest { topics }).topics[0]
            .partitions
            .remove(0);
        outcome(found.error_code, found.active_producers)
    }
}
