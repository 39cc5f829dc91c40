//! Requests that write, read and trim partitions.

use std::collections::BTreeMap;

use raudal::protocol::batch::{BatchBuilder, Compression, Header};
use raudal::protocol::ids::{BrokerId, LeaderEpoch, Offset, ProducerId};
use raudal::protocol::wire::*;

use crate::support::{HOUR_MS, OK, altered, timed_batch, unreadable_frames};
use crate::world::{Step, World};

pub const STEPS: &[Step] = &[
    ("Produce", produce),
    ("Produce", produce),
    ("Produce", produce_in_sequence),
    ("Produce", produce_in_sequence),
    ("Produce", produce_damaged),
    ("InitProducerId", init_producer_id),
    ("Fetch", fetch),
    ("Fetch", fetch),
    ("Fetch", fetch),
    ("ListOffsets", list_offsets),
    ("ListOffsets", list_offsets),
    ("OffsetForLeaderEpoch", epoch_end),
    ("DeleteRecords", delete_records),
    ("DescribeLogDirs", describe_log_dirs),
    ("AlterReplicaLogDirs", alter_replica_log_dirs),
    ("DescribeProducers", describe_producers),
];

pub struct Producer {
    pub id: ProducerId,
    pub epoch: i16,
    /// For each partition in this epoch, the first sequence number and the size of the last batch.
    pub sent: BTreeMap<(String, i32), (i32, i32)>,
}

impl Default for Producer {
    fn default() -> Self {
        Self::new(ProducerId(1 << 40), 0)
    }
}

impl Producer {
    pub fn new(id: ProducerId, epoch: i16) -> Self {
        Self {
            id,
            epoch,
            sent: BTreeMap::new(),
        }
    }
}

impl World {
    fn timestamp_ms(&mut self) -> i64 {
        self.context.start_ms - HOUR_MS + self.random.i64(0..50)
    }

    fn batch(&mut self, version: i16, records: i32) -> Vec<u8> {
        let mut builder = BatchBuilder::default();
        let mut batch = Vec::new();
        let has_keys = self.mostly(true, &[false]);
        for _ in 0..records {
            let key = [self.random.alphabetic() as u8];
            let value = self.pick(&[Some(&b"value"[..]), Some(b""), None]);
            let headers = &[("trace", Some(&b"1"[..])), ("null", None)][..self.random.usize(..3)];
            builder.push(self.timestamp_ms(), has_keys.then_some(&key), value, headers);
        }
        // Zstd is the last codec in the list, and Produce allows it only from version 7 on.
        let codec = self.pick(&Compression::ALL[..if version < 7 { 4 } else { 5 }]);
        builder.finish(codec, None, &mut batch).unwrap();
        batch
    }

    fn leader_epoch(&mut self) -> LeaderEpoch {
        let valid = self.pick(&[-1, 0]);
        LeaderEpoch(self.mostly(valid, &[5, -2]))
    }

    fn send(
        &mut self,
        version: i16,
        transactional_id: Option<String>,
        topic: ProduceTopic,
        batch: &[u8],
    ) -> bool {
        let acks = if transactional_id.is_some() {
            -1
        } else {
            self.mostly(-1, &[1, 2, -2])
        };
        let request = ProduceRequest {
            transactional_id,
            acks,
            timeout_ms: 30_000,
            topic_data: vec![topic],
        };
        let reply = self.call_in(version, &request, &[batch]);
        reply.is_some_and(|reply| reply.responses[0].partition_responses[0].error_code.0 == OK)
    }

    fn send_anywhere(&mut self, version: i16, batch: &[u8]) {
        let (name, topic_id, index) = self.partition();
        let partition_data = vec![ProducePartition {
            index,
            records: Records::hole(batch.len()),
        }];
        self.send(
            version,
            None,
            ProduceTopic {
                name,
                topic_id,
                partition_data,
            },
            batch,
        );
    }

    /// Sends the producer's next batch, or its last one again, or one that is out of order.
    pub fn send_in_sequence(&mut self, version: i16, transactional_id: Option<String>) {
        let (name, topic_id, index) = self.partition();
        let key = (name.clone(), index);
        let count = self.random.i32(1..4);
        let (last, last_count) = self.producer.sent.get(&key).copied().unwrap_or((0, 0));
        let next = last + last_count;
        let (base_sequence, count) =
            self.mostly((next, count), &[(last, last_count.max(1)), (next + 3, count)]);
        let producer_id = self.producer.id;
        let epoch = self.producer.epoch;
        let producer_epoch = self.mostly(epoch, &[(epoch - 1).max(0), epoch + 1]);
        let batch = altered(&self.batch(version, count), |header, _| {
            let kind = if transactional_id.is_some() {
                header.with_transactional()
            } else {
                *header
            };
            *header = Header {
                producer_id,
                producer_epoch,
                base_sequence,
                ..kind
            };
        });
        let partition_data = vec![ProducePartition {
            index,
            records: Records::hole(batch.len()),
        }];
        if self.send(
            version,
            transactional_id,
            ProduceTopic {
                name,
                topic_id,
                partition_data,
            },
            &batch,
        ) {
            self.producer.sent.insert(key, (base_sequence, count));
        }
    }
}

pub fn produce(w: &mut World) {
    let valid = w.random.i16(3..=13);
    let count = w.random.i32(1..4);
    let version = w.mostly(valid, &[0, 1, 2]);
    // A batch that was built for a later version may use a codec that this version does not allow.
    let batch_version = w.mostly(version, &[13]);
    let batch = w.batch(batch_version, count);
    w.send_anywhere(version, &batch);
}

fn produce_in_sequence(w: &mut World) {
    let version = w.random.i16(3..=13);
    w.send_in_sequence(version, None);
}

/// Has a new producer repeat its first batch, which the random steps do too rarely to count on.
pub fn produce_twice(w: &mut World) {
    w.forbid_faults();
    let (name, topic_id, index) = w.partition();
    let batch = altered(&w.batch(7, 2), |header, _| {
        *header = Header {
            producer_id: ProducerId(1 << 39),
            producer_epoch: 0,
            base_sequence: 0,
            ..*header
        };
    });
    let topic = ProduceTopic {
        name,
        topic_id,
        partition_data: vec![ProducePartition {
            index,
            records: Records::hole(batch.len()),
        }],
    };
    w.send(7, None, topic.clone(), &batch);
    w.send(7, None, topic, &batch);
}

fn produce_damaged(w: &mut World) {
    w.forbid_faults();
    let sound = w.batch(7, 2);
    let now_ms = w.context.start_ms;
    let flipped = |at: usize| {
        Vec::from_iter(
            (0..)
                .zip(&sound)
                .map(|(index, byte)| byte ^ u8::from(index == at)),
        )
    };
    let of = |value: &[u8], timestamp_ms| {
        let mut builder = BatchBuilder::default();
        let mut batch = Vec::new();
        builder.push(timestamp_ms, Some(b"key"), Some(value), &[]);
        builder.finish(Compression::None, None, &mut batch).unwrap();
        batch
    };
    let plain = of(b"value", now_ms - 1);
    let damaged = [
        flipped(sound.len() - 1),
        flipped(16),
        Vec::new(),
        sound[..30].to_vec(),
        sound[..sound.len() - 1].to_vec(),
        sound.repeat(2),
        of(&[0; 3000], now_ms - 1),
        of(b"early", now_ms + 48 * HOUR_MS),
        altered(&sound, |header, _| header.record_count += 1),
        altered(&sound, |header, _| header.record_count = 0),
        altered(&sound, |header, _| header.last_offset_delta += 1),
        altered(&sound, |header, _| header.base_offset = Offset(5)),
        altered(&sound, |header, _| header.attributes |= 0x20),
        altered(&sound, |header, _| header.attributes |= 0x07),
        altered(&sound, |header, _| {
            *header = Header {
                producer_id: ProducerId(9),
                producer_epoch: 0,
                base_sequence: 0,
                ..header.with_transactional()
            }
        }),
        altered(&plain, |header, _| header.attributes |= 0x08),
        altered(&plain, |header, _| header.attributes |= Compression::Gzip as i16),
        altered(&plain, |header, _| {
            (header.producer_id, header.producer_epoch) = (ProducerId(9), 0)
        }),
        altered(&plain, |_, body| body.push(0)),
        altered(&plain, |_, body| body.truncate(4)),
    ];
    let version = w.random.i16(7..=13);
    let batch = w.pick(&damaged);
    w.send_anywhere(version, &batch);
}

/// Produces each batch that Java's decoders cannot read. This step ends an episode, so that it runs whatever the seed
/// has drawn.
pub fn produce_unreadable_frames(w: &mut World) {
    w.forbid_faults();
    for (_, batch) in unreadable_frames(&timed_batch(Compression::None, &[w.context.start_ms - 1])) {
        w.send_anywhere(9, &batch);
    }
}

fn init_producer_id(w: &mut World) {
    let (producer_id, producer_epoch) = w.pick(&[(ProducerId::NONE, -1), (w.producer.id, w.producer.epoch)]);
    let producer_epoch = w.mostly(producer_epoch, &[-1, 3]);
    let request = InitProducerIdRequest {
        transactional_id: None,
        transaction_timeout_ms: 0,
        producer_id,
        producer_epoch,
    };
    if let Some(reply) = w.call(&request).filter(|reply| reply.error_code == OK) {
        w.producer = Producer::new(reply.producer_id, reply.producer_epoch);
    }
}

pub fn fetch(w: &mut World) {
    let (topic, topic_id, partition) = w.partition();
    let offset = w.pick(&[0, 0, 0, 1, 2, 4, 7]);
    let partitions = vec![FetchPartition {
        partition,
        current_leader_epoch: w.leader_epoch(),
        fetch_offset: Offset(w.mostly(offset, &[-1, 1000])),
        last_fetched_epoch: LeaderEpoch(w.mostly(-1, &[0, 3])),
        partition_max_bytes: w.pick(&[1 << 20, 1 << 20, 200, 1]),
        ..Default::default()
    }];
    let (session_id, session_epoch) = w.mostly((0, -1), &[(0, 0), (77, 1), (77, -1)]);
    let topics = vec![FetchTopic {
        topic,
        topic_id,
        partitions,
    }];
    let isolation_level = w.pick(&[0, 1]);
    w.call(&FetchRequest {
        isolation_level,
        session_id,
        session_epoch,
        topics,
        ..Default::default()
    });
}

/// Fetches with replica id 0. This is the last request of an episode.
pub fn fetch_as_replica_0(w: &mut World) {
    w.forbid_faults();
    let (topic, topic_id, partition) = w.partition();
    let topics = vec![FetchTopic {
        topic,
        topic_id,
        partitions: vec![FetchPartition {
            partition,
            ..Default::default()
        }],
    }];
    w.call_in(
        11,
        &FetchRequest {
            replica_id: BrokerId(0),
            topics,
            ..Default::default()
        },
        &[],
    );
}

fn list_offsets(w: &mut World) {
    let times = [w.timestamp_ms(), w.timestamp_ms(), 0, -1, -2, -3, -4, -5, -6];
    let timestamp = w.pick(&times);
    let timestamp = w.mostly(timestamp, &[-7, i64::MAX]);
    list_offsets_at(w, timestamp);
}

pub fn list_offsets_at(w: &mut World, timestamp: i64) {
    let (name, _, partition_index) = w.partition();
    let wanted = ListOffsetsPartition {
        partition_index,
        current_leader_epoch: w.leader_epoch(),
        timestamp,
    };
    let topics = vec![ListOffsetsTopic {
        name,
        partitions: vec![wanted; w.mostly(1, &[2])],
    }];
    let isolation_level = w.pick(&[0, 1]);
    w.call(&ListOffsetsRequest {
        replica_id: BrokerId::NONE,
        isolation_level,
        topics,
        timeout_ms: 30_000,
    });
}

fn epoch_end(w: &mut World) {
    let (topic, _, partition) = w.partition();
    let current_leader_epoch = w.leader_epoch();
    let partitions = vec![EpochPartition {
        partition,
        current_leader_epoch,
        leader_epoch: LeaderEpoch(w.pick(&[0, 0, -1, 2])),
    }];
    w.call(&OffsetForLeaderEpochRequest {
        replica_id: BrokerId::NONE,
        topics: vec![EpochTopic { topic, partitions }],
    });
}

fn delete_records(w: &mut World) {
    let (name, _, partition_index) = w.partition();
    let offset = w.pick(&[0, 1, 1, 2, 3, -1]);
    let partitions = vec![PartitionToTrim {
        partition_index,
        offset: Offset(w.mostly(offset, &[-2, 1000])),
    }];
    w.call(&DeleteRecordsRequest {
        topics: vec![TopicToTrim { name, partitions }],
        timeout_ms: 30_000,
    });
}

fn describe_log_dirs(w: &mut World) {
    let (topic, _, index) = w.partition();
    let topics = w.pick(&[
        None,
        Some(vec![TopicToSize {
            topic,
            partitions: vec![index],
        }]),
    ]);
    w.call(&DescribeLogDirsRequest {
        topics,
        ..Default::default()
    });
}

fn alter_replica_log_dirs(w: &mut World) {
    let own_dir = w
        .quietly(&DescribeLogDirsRequest::default())
        .results
        .remove(0)
        .log_dir;
    let (name, _, index) = w.partition();
    let topics = vec![TopicForDir {
        name,
        partitions: w.pick(&[vec![index], vec![index, index], vec![0, index], vec![]]),
    }];
    let paths = w.pick(&[vec![&*own_dir], vec!["/nowhere"], vec!["/nowhere", &*own_dir]]);
    let dirs = paths.into_iter().map(|path| DestinationDir {
        path: path.to_owned(),
        topics: topics.clone(),
    });
    w.call(&AlterReplicaLogDirsRequest { dirs: dirs.collect() });
}

pub fn describe_producers(w: &mut World) {
    let (name, _, index) = w.partition();
    w.call(&DescribeProducersRequest {
        topics: vec![ProducersWanted {
            name,
            partition_indexes: vec![index],
        }],
    });
}
