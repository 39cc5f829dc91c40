//! Generates the fetches and acknowledgements of a share group's one member, for partition 0 of topic `a`.
//!
//! Kafka does some of this work in the background, so a fetch waits only if the generator knows that there are records.

use std::collections::BTreeMap;

use raudal::protocol::batch::Compression;
use raudal::protocol::ids::{Offset, Uuid};
use raudal::protocol::wire::acknowledge_type::*;
use raudal::protocol::wire::share_acquire_mode::{BATCH_OPTIMIZED, RECORD_LIMIT};
use raudal::protocol::wire::share_session_epoch::{CLOSE, OPEN};
use raudal::protocol::wire::*;

use crate::share_groups::{MEMBER_ID, join};
use crate::support::{OK, Topic, build_batch, change_request, wait_for};
use crate::world::{Step, World};

pub const STEPS: &[Step] = &[
    ("Produce", produce),
    ("Produce", produce),
    ("ShareFetch", fetch),
    ("ShareFetch", fetch),
    ("ShareFetch", fetch),
    ("ShareFetch", faulty_fetch),
    ("ShareFetch", close_and_open),
    ("ShareAcknowledge", acknowledge),
    ("ShareAcknowledge", acknowledge),
    ("ShareAcknowledge", acknowledge),
    ("ShareAcknowledge", faulty_acknowledge),
    ("Fetch", dead_letter),
];

/// With a higher limit, the two brokers would choose different numbers of records that have failed repeatedly.
const DELIVERY_LIMIT: i16 = 2;
/// No request names an unknown topic id, which makes a Kafka with ACLs fail with `UNKNOWN_SERVER_ERROR`.
const UNKNOWN_INDEX: i32 = 99;

#[derive(Default)]
pub struct Queue {
    is_prepared: bool,
    session_epoch: i32,
    /// The delivery count of each record that the member holds.
    held: BTreeMap<i64, i16>,
    available_count: usize,
    /// Whether some available record has been released or shares its batch with others that have been acquired. Kafka
    /// takes such records by the ranges of earlier fetches, and not by batches.
    is_fragmented: bool,
}

impl Queue {
    fn note_acknowledged(&mut self, offset: i64, kind: i8) {
        if kind != RENEW && self.held.remove(&offset) < Some(DELIVERY_LIMIT) && kind == RELEASE {
            self.available_count += 1;
            self.is_fragmented = true;
        }
    }
}

fn topic(w: &World, name: String) -> Topic {
    Topic {
        id: w.topic_ids[&name],
        name,
    }
}

fn set(w: &mut World, settings: &[(&str, &str)]) {
    let changes = Vec::from_iter(
        settings
            .iter()
            .map(|&(name, value)| (config_operation::SET, name, value)),
    );
    let reply = w.quietly(&change_request((resource_type::GROUP, &w.name("g")), &changes));
    assert_eq!(reply.responses[0].error_code, OK, "{reply:?}");
    w.settle();
}

/// Joins the group and fetches a first record, by which time Kafka has loaded the partition's state.
fn prepare(w: &mut World) {
    if std::mem::replace(&mut w.queue.is_prepared, true) {
        return;
    }
    set(
        w,
        &[
            ("share.auto.offset.reset", "earliest"),
            ("share.delivery.count.limit", &DELIVERY_LIMIT.to_string()),
            ("share.record.lock.duration.ms", "60000"),
        ],
    );
    join(w, &["a"]);
    append(w, 1);
    fetch_some(w, Vec::new(), 1, BATCH_OPTIMIZED);
}

fn append(w: &mut World, count: usize) {
    let batch = build_batch(
        Compression::None,
        vec![(w.context.start_ms - 1000, &b"job"[..]); count],
    );
    w.call_in(
        12,
        &topic(w, w.name("a")).produce_request(-1, &[(0, &batch)]),
        &[&batch],
    );
    w.queue.available_count += count;
}

fn produce(w: &mut World) {
    prepare(w);
    let count = w.random.usize(1..5);
    append(w, count);
}

fn topics(
    topic_id: Uuid,
    partition_index: i32,
    acknowledgement_batches: Vec<AcknowledgementBatch>,
) -> Vec<ShareTopic> {
    vec![ShareTopic {
        topic_id,
        partitions: vec![SharePartitionAcknowledgements {
            partition_index,
            acknowledgement_batches,
        }],
    }]
}

fn batch(first: i64, last: i64, types: &[i8]) -> AcknowledgementBatch {
    AcknowledgementBatch {
        first_offset: Offset(first),
        last_offset: Offset(last),
        acknowledge_types: types.into(),
    }
}

/// Chooses acknowledgements of these types for some of the held records, and notes their effect.
fn choose_acknowledgements(w: &mut World, kinds: &[i8]) -> Vec<AcknowledgementBatch> {
    let mut batches = Vec::<AcknowledgementBatch>::new();
    for offset in Vec::from_iter(w.queue.held.keys().copied()) {
        if w.random.u8(..3) == 0 {
            continue;
        }
        let kind = w.pick(kinds);
        w.queue.note_acknowledged(offset, kind);
        match batches.last_mut().filter(|last| last.last_offset.0 + 1 == offset) {
            Some(last) => {
                last.last_offset.0 += 1;
                last.acknowledge_types.push(kind);
            }
            None => batches.push(batch(offset, offset, &[kind])),
        }
    }
    for AcknowledgementBatch {
        acknowledge_types: types,
        ..
    } in &mut batches
    {
        if types.iter().all(|kind| *kind == types[0]) {
            types.truncate(1);
        }
    }
    batches
}

fn fetch_request(w: &World, batches: Vec<AcknowledgementBatch>) -> ShareFetchRequest {
    ShareFetchRequest {
        group_id: Some(w.name("g")),
        member_id: Some(MEMBER_ID.into()),
        share_session_epoch: w.queue.session_epoch,
        min_bytes: 1,
        max_records: 500,
        batch_size: 500,
        topics: topics(w.topic_ids[&w.name("a")], 0, batches),
        ..Default::default()
    }
}

fn fetch_some(w: &mut World, batches: Vec<AcknowledgementBatch>, max_records: i32, mode: i8) {
    let request = ShareFetchRequest {
        max_wait_ms: if w.queue.available_count > 0 { 20_000 } else { 0 },
        max_records,
        share_acquire_mode: mode,
        ..fetch_request(w, batches)
    };
    let version = if mode == RECORD_LIMIT {
        2
    } else {
        w.version::<ShareFetchRequest>()
    };
    let reply = w.call_in(version, &request, &[]).unwrap();
    let queue = &mut w.queue;
    queue.session_epoch += 1;
    let partitions = reply.responses.iter().flat_map(|topic| &topic.partitions);
    for range in partitions.flat_map(|partition| &partition.acquired_records) {
        for offset in range.first_offset.0..=range.last_offset.0 {
            queue.held.insert(offset, range.delivery_count);
            queue.available_count -= 1;
        }
    }
    queue.is_fragmented = queue.available_count > 0 && (queue.is_fragmented || mode == RECORD_LIMIT);
}

fn fetch(w: &mut World) {
    prepare(w);
    // Kafka fetches while it is still applying the acknowledgements, so a release could come too late for this fetch.
    let batches = choose_acknowledgements(w, &[ACCEPT, ACCEPT, REJECT, GAP]);
    let mode = w.pick(&[BATCH_OPTIMIZED, RECORD_LIMIT]);
    let max_records = w.pick(&[1, 2, 5, 500]);
    let takes_all = mode == BATCH_OPTIMIZED && w.queue.is_fragmented;
    fetch_some(w, batches, if takes_all { 500 } else { max_records }, mode);
}

fn faulty_fetch(w: &mut World) {
    prepare(w);
    let mut request = fetch_request(w, Vec::new());
    let stranger = Some("stranger".to_owned());
    match w.random.u8(..7) {
        0 => request.group_id = None,
        1 => request.member_id = w.pick(&[None, Some(String::new()), Some("x".repeat(37))]),
        2 => request.share_session_epoch += 5,
        3 => (request.member_id, request.share_session_epoch) = (Some("absent".into()), w.pick(&[1, CLOSE])),
        4 => request.is_renew_ack = true,
        5 => {
            request = fetch_request(w, vec![batch(0, 0, &[ACCEPT])]);
            (request.member_id, request.share_session_epoch) = (stranger, OPEN);
        }
        _ => {
            request.topics = topics(w.topic_ids[&w.name("a")], UNKNOWN_INDEX, Vec::new());
            (request.member_id, request.share_session_epoch) = (stranger, OPEN);
        }
    }
    w.call_in(2, &request, &[]);
}

fn acknowledge_request(w: &World, batches: Vec<AcknowledgementBatch>) -> ShareAcknowledgeRequest {
    // Kafka answers for a partition without acknowledgements only if another has some.
    let has_none = batches.is_empty();
    let like = fetch_request(w, batches);
    ShareAcknowledgeRequest {
        group_id: like.group_id,
        member_id: like.member_id,
        share_session_epoch: like.share_session_epoch,
        is_renew_ack: false,
        topics: if has_none { Vec::new() } else { like.topics },
    }
}

fn acknowledge(w: &mut World) {
    prepare(w);
    let version = w.version::<ShareAcknowledgeRequest>();
    let kinds = [ACCEPT, RELEASE, RELEASE, REJECT, RENEW];
    let batches = choose_acknowledgements(w, &kinds[..if version >= 2 { 5 } else { 4 }]);
    let request = ShareAcknowledgeRequest {
        is_renew_ack: batches
            .iter()
            .any(|batch| batch.acknowledge_types.contains(&RENEW)),
        ..acknowledge_request(w, batches)
    };
    w.call_in(version, &request, &[]);
    w.queue.session_epoch += 1;
}

fn faulty_acknowledge(w: &mut World) {
    prepare(w);
    // The errors about offsets depend on whether any records are in flight.
    if w.queue.held.is_empty() {
        append(w, 1);
        fetch_some(w, Vec::new(), 500, BATCH_OPTIMIZED);
    }
    let held = *w.queue.held.keys().next().unwrap();
    let faulty = w.pick(&[
        vec![batch(held + 1, held, &[ACCEPT])],
        vec![batch(held, held, &[])],
        vec![batch(held, held, &[ACCEPT, ACCEPT])],
        vec![batch(held, held, &[9])],
        vec![batch(held, held, &[RENEW])],
        vec![batch(held, held + 1000, &[ACCEPT])],
        vec![
            batch(held + 1000, held + 1000, &[ACCEPT]),
            batch(held, held, &[ACCEPT]),
        ],
    ]);
    let valid = vec![batch(held, held, &[ACCEPT])];
    let mut request = acknowledge_request(w, valid.clone());
    match w.random.u8(..8) {
        0 => request.share_session_epoch = w.pick(&[OPEN, request.share_session_epoch + 5]),
        1 => request.member_id = w.pick(&[None, Some("absent".into())]),
        2 => {
            request.topics = topics(w.topic_ids[&w.name("a")], UNKNOWN_INDEX, valid);
        }
        3 => {
            // Another member opens a session, and acknowledges a record that it does not hold.
            request.member_id = Some("stranger".into());
            request.share_session_epoch = OPEN + 1;
            w.quietly(&ShareFetchRequest {
                group_id: request.group_id.clone(),
                member_id: request.member_id.clone(),
                ..Default::default()
            });
        }
        _ => request = acknowledge_request(w, faulty),
    }
    let is_own = request.member_id.as_deref() == Some(MEMBER_ID);
    if w.call(&request).is_some_and(|reply| reply.error_code == OK) && is_own {
        w.queue.session_epoch += 1;
    }
}

fn close_and_open(w: &mut World) {
    prepare(w);
    // Kafka releases the records after its response. The next fetch waits for that only if there are no others.
    fetch_some(w, Vec::new(), 500, BATCH_OPTIMIZED);
    let batches = choose_acknowledgements(w, &[ACCEPT]);
    w.queue.session_epoch = CLOSE;
    w.call(&acknowledge_request(w, batches));
    for offset in Vec::from_iter(w.queue.held.keys().copied()) {
        w.queue.note_acknowledged(offset, RELEASE);
    }
    w.queue.session_epoch = OPEN;
    fetch_some(w, Vec::new(), 500, BATCH_OPTIMIZED);
}

/// Has one record become a dead letter, fetches that, and ends the episode. Early in an episode it only fetches.
fn dead_letter(w: &mut World) {
    prepare(w);
    if w.transcript.len() < 30 {
        w.call_in(12, &topic(w, w.name("a")).fetch_request([(1, 0)]), &[]);
        return;
    }
    let name = format!("dlq.{}", w.name("g"));
    let enable = ("errors.deadletterqueue.group.enable".into(), "true".into());
    let created = w.quietly(&CreateTopicsRequest {
        topics: vec![raudal::client::new_topic(&name, 1, 1, &[enable])],
        ..Default::default()
    });
    let copies = w.random.bool().to_string();
    set(
        w,
        &[
            ("errors.deadletterqueue.topic.name", &name),
            ("errors.deadletterqueue.copy.record.enable", &copies),
        ],
    );
    append(w, 1);
    fetch_some(w, Vec::new(), 500, BATCH_OPTIMIZED);
    let offset = *w.queue.held.keys().next_back().unwrap();
    for kind in w.pick(&[&[REJECT][..], &[RELEASE, RELEASE]]) {
        w.call(&acknowledge_request(w, vec![batch(offset, offset, &[*kind])]));
        w.queue.session_epoch += 1;
        w.queue.note_acknowledged(offset, *kind);
        fetch_some(w, Vec::new(), 500, BATCH_OPTIMIZED);
    }
    let id = created.topics[0].topic_id;
    let request = Topic { name, id }.fetch_request([(0, 0)]);
    wait_for("the dead letter", || {
        (w.quietly(&request).responses[0].partitions[0].records.len > 0).then_some(())
    });
    w.call_in(12, &request, &[]);
    w.is_over = true;
}
