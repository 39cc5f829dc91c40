//! Requests of one transactional producer, which keeps to the versions from before or after KIP-890.

use raudal::protocol::ids::{Offset, ProducerId};
use raudal::protocol::wire::*;

use crate::logs::{self, Producer};
use crate::support::{FOREVER_MS, OK, wait_for};
use crate::world::{Step, World};

pub const STEPS: &[Step] = &[
    ("InitProducerId", init),
    ("AddPartitionsToTxn", add_partitions),
    ("AddPartitionsToTxn", add_partitions),
    ("AddOffsetsToTxn", add_offsets),
    ("Produce", produce),
    ("Produce", produce),
    ("Produce", produce),
    ("Produce", produce),
    ("Produce", logs::produce),
    ("TxnOffsetCommit", commit_offset),
    ("EndTxn", end),
    ("EndTxn", end),
    ("Fetch", logs::fetch),
    ("Fetch", logs::fetch),
    ("ListOffsets", |w| {
        logs::list_offsets_at(w, special_timestamp::LATEST)
    }),
    ("OffsetFetch", crate::groups::fetch_offsets),
    ("DescribeProducers", logs::describe_producers),
    ("DescribeTransactions", describe),
    ("ListTransactions", list),
];

impl World {
    /// Returns a version from `first_newer` on for half of the producers, and an earlier one for the others.
    fn version_around<R: Request>(&mut self, oldest: i16, first_newer: i16) -> i16 {
        let is_newer = (self.seed as usize / crate::THEMES.len()).is_multiple_of(2);
        self.random.i16(if is_newer {
            first_newer..=*R::VERSIONS.end()
        } else {
            oldest..=first_newer - 1
        })
    }

    /// Returns the transactional id, with the producer's id and epoch.
    fn transactional_identity(&mut self) -> (String, ProducerId, i16) {
        self.initialise();
        let name = self.name("t");
        let Producer { id, epoch, .. } = &self.producer;
        let faulty = [
            (self.name("missing"), *id, *epoch),
            (name.clone(), ProducerId(1 << 41), *epoch),
            (name.clone(), *id, epoch - 1),
            (name.clone(), *id, epoch + 1),
        ];
        self.mostly((name, *id, *epoch), &faulty)
    }

    fn initialise(&mut self) {
        if self.producer.id == Producer::default().id {
            let transactional_id = Some(self.name("t"));
            let request = InitProducerIdRequest {
                transactional_id,
                transaction_timeout_ms: FOREVER_MS,
                ..Default::default()
            };
            let reply = self.quietly(&request);
            self.producer = Producer::new(reply.producer_id, reply.producer_epoch);
        }
    }

    fn wait_for_markers(&mut self) {
        let request = DescribeTransactionsRequest {
            transactional_ids: vec![self.name("t")],
        };
        wait_for("the markers", || {
            (!self.quietly(&request).transaction_states[0]
                .transaction_state
                .starts_with("Prepare"))
            .then_some(())
        });
    }
}

/// Sends InitProducerId with a wrong epoch. This is the last request of an episode.
pub fn init_in_a_wrong_epoch(w: &mut World) {
    w.initialise();
    let transactional_id = w.name("t");
    let group_id = w.name("g");
    let producer_id = w.producer.id;
    let producer_epoch = w.producer.epoch;
    w.quietly(&AddOffsetsToTxnRequest {
        transactional_id,
        producer_id,
        producer_epoch,
        group_id,
    });
    let request = InitProducerIdRequest {
        transactional_id: Some(w.name("t")),
        transaction_timeout_ms: FOREVER_MS,
        producer_id,
        producer_epoch: producer_epoch + 1,
    };
    w.call_in(4, &request, &[]);
}

/// Has two producers without a producer id initialise the same new transactional id. The first then asks for its next
/// epoch.
pub fn init_twice_with_zeros(w: &mut World) {
    let zeros = InitProducerIdRequest {
        transactional_id: Some(w.name("zeros")),
        transaction_timeout_ms: FOREVER_MS,
        producer_id: ProducerId(0),
        producer_epoch: 0,
    };
    let InitProducerIdResponse {
        producer_id,
        producer_epoch,
        ..
    } = w.call_in(4, &zeros, &[]).unwrap();
    w.call_in(4, &zeros, &[]);
    w.call_in(
        4,
        &InitProducerIdRequest {
            producer_id,
            producer_epoch,
            ..zeros
        },
        &[],
    );
}

fn init(w: &mut World) {
    let (name, id, epoch) = w.transactional_identity();
    let (producer_id, producer_epoch) = w.pick(&[(ProducerId::NONE, -1), (id, epoch)]);
    // Kafka aborts the open transaction before it looks at a wrong epoch, so the episode ends there.
    w.is_over = producer_epoch != -1 && (producer_id, producer_epoch) != (w.producer.id, w.producer.epoch);
    let request = InitProducerIdRequest {
        transactional_id: Some(w.mostly(name, &[String::new()])),
        transaction_timeout_ms: w.mostly(FOREVER_MS, &[0, -1, i32::MAX]),
        producer_id,
        producer_epoch,
    };
    let is_ours = request.transactional_id == Some(w.name("t"));
    if let Some(reply) = w.call(&request).filter(|reply| reply.error_code == OK && is_ours) {
        w.producer = Producer::new(reply.producer_id, reply.producer_epoch);
    }
    w.wait_for_markers();
}

fn add_partitions(w: &mut World) {
    let (transactional_id, producer_id, producer_epoch) = w.transactional_identity();
    let (name, _, index) = w.partition();
    let partitions = if name == w.name("a") && index != 0 {
        vec![0, index]
    } else {
        vec![index]
    };
    w.call(&AddPartitionsToTxnRequest {
        v3_and_below_transactional_id: transactional_id,
        v3_and_below_producer_id: producer_id,
        v3_and_below_producer_epoch: producer_epoch,
        v3_and_below_topics: vec![TopicToAdd { name, partitions }],
    });
}

fn add_offsets(w: &mut World) {
    let (transactional_id, producer_id, producer_epoch) = w.transactional_identity();
    w.call(&AddOffsetsToTxnRequest {
        transactional_id,
        producer_id,
        producer_epoch,
        group_id: w.name("g"),
    });
}

fn produce(w: &mut World) {
    w.initialise();
    let version = w.version_around::<ProduceRequest>(3, 12);
    let name = w.mostly(w.name("t"), &[w.name("missing")]);
    w.send_in_sequence(version, Some(name));
}

fn commit_offset(w: &mut World) {
    let (transactional_id, producer_id, producer_epoch) = w.transactional_identity();
    let (name, topic_id, partition_index) = w.partition();
    let committed_offset = Offset(w.random.i64(0..100));
    let partitions = vec![TxnCommitPartition {
        partition_index,
        committed_offset,
        ..Default::default()
    }];
    let (member_id, generation_id) = w.mostly((String::new(), -1), &[("stranger".into(), 1)]);
    let request = TxnOffsetCommitRequest {
        transactional_id,
        group_id: w.name("g"),
        producer_id,
        producer_epoch,
        generation_id,
        member_id,
        group_instance_id: None,
        topics: vec![TxnCommitTopic {
            name,
            topic_id,
            partitions,
        }],
    };
    let version = w.version_around::<TxnOffsetCommitRequest>(0, 5);
    w.call_in(version, &request, &[]);
}

fn end(w: &mut World) {
    let (transactional_id, producer_id, producer_epoch) = w.transactional_identity();
    let request = EndTxnRequest {
        transactional_id,
        producer_id,
        producer_epoch,
        committed: w.random.bool(),
    };
    let version = w.version_around::<EndTxnRequest>(0, 5);
    let reply = w.call_in(version, &request, &[]);
    if let Some(reply) =
        reply.filter(|reply| reply.error_code == OK && reply.producer_epoch > w.producer.epoch)
    {
        w.producer = Producer::new(reply.producer_id, reply.producer_epoch);
    }
    w.wait_for_markers();
}

fn describe(w: &mut World) {
    let transactional_ids = vec![w.mostly(w.name("t"), &[w.name("missing"), String::new()])];
    w.call(&DescribeTransactionsRequest { transactional_ids });
}

fn list(w: &mut World) {
    let state = w.pick(&["Ongoing", "Empty", "CompleteCommit", "Unheard"]);
    let request = ListTransactionsRequest {
        state_filters: w.pick(&[Vec::new(), vec![state.into()]]),
        producer_id_filters: w.pick(&[Vec::new(), vec![w.producer.id], vec![ProducerId(1 << 41)]]),
        duration_filter: w.pick(&[-1, -1, 3_600_000]),
        transactional_id_pattern: w
            .pick(&[None, Some(".*-t"), Some("t"), Some(""), Some("(")])
            .map(String::from),
    };
    w.call(&request);
}
