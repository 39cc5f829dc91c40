//! A connection for the produce, fetch and offset requests of one partition.

use std::fs;
use std::path::PathBuf;

use raudal::protocol::ids::{BrokerId, LeaderEpoch, Offset, ProducerId};
use raudal::protocol::wire::*;

use super::{Connection, MIB, Node, Topic, headers, newest, raudal, wait_for};

pub struct Partition {
    pub connection: Connection,
    pub topic: Topic,
    pub index: i32,
    /// The `current_leader_epoch` that requests send.
    pub known_epoch: LeaderEpoch,
}

impl Node {
    /// Connects to the partition's leader.
    pub fn partition(&self, topic: &Topic, index: i32) -> Partition {
        let leader = self.connect().describe(&topic.name).partitions[index as usize].leader_id;
        self.connect_to(leader).for_partition(topic, index)
    }

    /// Creates a topic with one partition, and connects to its leader.
    pub fn new_partition(&self, configs: &[(&str, &str)]) -> Partition {
        self.partition(&self.topic(1, configs), 0)
    }

    /// Returns the paths of a partition's files whose names end in `suffix`, sorted.
    pub fn files(&self, topic: &Topic, index: i32, suffix: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.dir().join(format!("{}-{index}", topic.name))).unwrap();
        let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
        paths.retain(|path| path.to_str().unwrap().ends_with(suffix));
        paths.sort();
        paths
    }

    /// Waits until the segment files hold every acknowledged record. Until then, some records may be only in the
    /// journal.
    pub fn wait_for_segments(&self) {
        let is_written = |line: &str| {
            let segment = &serde_json::from_str::<serde_json::Value>(line).unwrap()["segment"];
            let file_bytes = |path| fs::metadata(path).ok().map(|file| file.len());
            segment["file"]
                .as_str()
                .is_none_or(|path| file_bytes(path) >= segment["bytes"].as_u64())
        };
        wait_for("the segments to be written", || {
            let dump = raudal()
                .args(["log", "dump", "--json"])
                .arg(self.dir())
                .output()
                .unwrap();
            (dump.status.success() && str::from_utf8(&dump.stdout).unwrap().lines().all(is_written))
                .then_some(())
        });
    }
}

impl Connection {
    /// Uses this connection for one partition, whether its broker is the leader or not.
    pub fn for_partition(self, topic: &Topic, index: i32) -> Partition {
        Partition {
            connection: self,
            topic: topic.clone(),
            index,
            known_epoch: LeaderEpoch::NONE,
        }
    }

    /// Returns a new producer id from InitProducerId.
    pub fn new_producer(&mut self) -> ProducerId {
        let reply = self.call(&InitProducerIdRequest::default());
        assert_eq!((reply.error_code, reply.producer_epoch), (ErrorCode::NONE, 0));
        reply.producer_id
    }

    /// Returns each partition of a fetch response with its record bytes. `response` must be the last one received.
    pub fn fetched(&self, response: &FetchResponse) -> Vec<(FetchedPartition, Vec<u8>)> {
        let partitions = response.responses.iter().flat_map(|topic| &topic.partitions);
        partitions
            .map(|found| (found.clone(), found.records.in_frame(&self.reply).to_vec()))
            .collect()
    }
}

impl Topic {
    /// Returns a produce request with space for each partition's batch. The batches themselves are passed to `send`.
    pub fn produce_request(&self, acks: i16, batches: &[(i32, &[u8])]) -> ProduceRequest {
        let hole = |&(index, batch): &(i32, &[u8])| ProducePartition {
            index,
            records: Records::hole(batch.len()),
        };
        let partition_data = batches.iter().map(hole).collect();
        let topic = ProduceTopic {
            name: self.name.clone(),
            topic_id: self.id,
            partition_data,
        };
        ProduceRequest {
            transactional_id: None,
            acks,
            timeout_ms: 30_000,
            topic_data: vec![topic],
        }
    }

    /// Returns a fetch request for each pair of a partition index and an offset. It does not wait for records.
    pub fn fetch_request(&self, positions: impl IntoIterator<Item = (i32, i64)>) -> FetchRequest {
        let partition = |(partition, offset)| FetchPartition {
            partition,
            fetch_offset: Offset(offset),
            partition_max_bytes: 16 * MIB as i32,
            ..Default::default()
        };
        let partitions = positions.into_iter().map(partition).collect();
        let topic = FetchTopic {
            topic: self.name.clone(),
            topic_id: self.id,
            partitions,
        };
        FetchRequest {
            topics: vec![topic],
            ..Default::default()
        }
    }
}

impl Partition {
    pub fn send_produce(&mut self, version: i16, acks: i16, batch: &[u8]) {
        self.connection.send(
            version,
            &self.topic.produce_request(acks, &[(self.index, batch)]),
            &[batch],
        );
        if acks == 0 {
            self.connection.unanswered.pop_back();
        }
    }

    #[track_caller]
    pub fn receive_produce(&mut self) -> ProducedPartition {
        self.connection.receive::<ProduceRequest>().responses[0]
            .partition_responses
            .remove(0)
    }

    /// Produces a batch. Returns its base offset, or the error code.
    #[track_caller]
    pub fn produce_in(&mut self, version: i16, acks: i16, batch: &[u8]) -> Result<i64, ErrorCode> {
        self.send_produce(version, acks, batch);
        let ProducedPartition {
            error_code: OverwritableErrorCode(code),
            base_offset,
            ..
        } = self.receive_produce();
        if code.is_error() {
            Err(code)
        } else {
            Ok(base_offset.0)
        }
    }

    #[track_caller]
    pub fn produce(&mut self, batch: &[u8]) -> Result<i64, ErrorCode> {
        self.produce_in(newest::<ProduceRequest>(), -1, batch)
    }

    /// Produces a batch with `acks=all`, which must succeed, and returns its base offset.
    #[track_caller]
    pub fn append(&mut self, batch: &[u8]) -> i64 {
        self.produce(batch).unwrap()
    }

    pub fn fetch_request(&self, offset: i64) -> FetchRequest {
        let mut request = self.topic.fetch_request([(self.index, offset)]);
        request.topics[0].partitions[0].current_leader_epoch = self.known_epoch;
        request
    }

    #[track_caller]
    pub fn receive_fetch(&mut self) -> (FetchedPartition, Vec<u8>) {
        let response = self.connection.receive::<FetchRequest>();
        assert_eq!(response.error_code, ErrorCode::NONE);
        self.connection.fetched(&response).remove(0)
    }

    #[track_caller]
    pub fn fetch_in(&mut self, version: i16, request: &FetchRequest) -> (FetchedPartition, Vec<u8>) {
        self.connection.send(version, request, &[]);
        self.receive_fetch()
    }

    #[track_caller]
    pub fn fetch_with(&mut self, request: &FetchRequest) -> (FetchedPartition, Vec<u8>) {
        self.fetch_in(newest::<FetchRequest>(), request)
    }

    #[track_caller]
    pub fn fetch(&mut self, offset: i64) -> Result<Vec<u8>, ErrorCode> {
        let (found, bytes) = self.fetch_with(&self.fetch_request(offset));
        if found.error_code.is_error() {
            Err(found.error_code)
        } else {
            Ok(bytes)
        }
    }

    /// Returns the bytes of the whole log. Checks that its offsets start at 0 and have no gap.
    #[track_caller]
    pub fn read_all(&mut self) -> Vec<u8> {
        let mut all = Vec::new();
        let mut next = Offset(0);
        let end = self.end_offset();
        while next.0 < end {
            let bytes = self.fetch(next.0).unwrap();
            assert!(!bytes.is_empty(), "nothing at offset {next} of {end}");
            for header in headers(&bytes) {
                assert_eq!(header.base_offset, next);
                next = header.next_offset();
            }
            all.extend(bytes);
        }
        all
    }

    pub fn list_request(&self, timestamp: i64) -> ListOffsetsRequest {
        let partition = ListOffsetsPartition {
            partition_index: self.index,
            current_leader_epoch: self.known_epoch,
            timestamp,
        };
        let topics = vec![ListOffsetsTopic {
            name: self.topic.name.clone(),
            partitions: vec![partition],
        }];
        ListOffsetsRequest {
            replica_id: BrokerId::NONE,
            topics,
            timeout_ms: 30_000,
            ..Default::default()
        }
    }

    /// Sends a ListOffsets request for this timestamp.
    #[track_caller]
    pub fn list(&mut self, timestamp: i64) -> ListedPartition {
        self.connection.call(&self.list_request(timestamp)).topics[0]
            .partitions
            .remove(0)
    }

    #[track_caller]
    pub fn end_offset(&mut self) -> i64 {
        let listed = self.list(special_timestamp::LATEST);
        assert_eq!(listed.error_code, ErrorCode::NONE);
        listed.offset.0
    }

    pub fn epoch_request(&self, epoch: i32) -> OffsetForLeaderEpochRequest {
        let partition = EpochPartition {
            partition: self.index,
            current_leader_epoch: self.known_epoch,
            leader_epoch: LeaderEpoch(epoch),
        };
        let topics = vec![EpochTopic {
            topic: self.topic.name.clone(),
            partitions: vec![partition],
        }];
        OffsetForLeaderEpochRequest {
            replica_id: BrokerId::NONE,
            topics,
        }
    }

    pub fn epoch_end(&mut self, epoch: i32) -> EpochEnd {
        self.connection.call(&self.epoch_request(epoch)).topics[0]
            .partitions
            .remove(0)
    }

    /// Returns the error codes of a Fetch, a ListOffsets and an OffsetForLeaderEpoch request.
    pub fn read_errors(&mut self) -> [ErrorCode; 3] {
        let fetch = self.fetch(0).err().unwrap_or_default();
        [
            fetch,
            self.list(special_timestamp::LATEST).error_code,
            self.epoch_end(0).error_code,
        ]
    }
}
