//! How `raudal log import` handles each kind of segment that Kafka can leave behind.

use std::fs;

use raudal::protocol::ids::{LeaderEpoch, Offset, ProducerId};

use crate::encoded;
use crate::support::*;

const TOPIC: i8 = 2;

fn orders() -> (KafkaDir, Topic) {
    let mut kafka = KafkaDir::new(1);
    let topic = kafka.topic("orders", 1);
    (kafka, topic)
}

fn checkpoint(kafka: &KafkaDir, kind: &str, offset: i64) {
    kafka.append(
        &format!("{kind}-offset-checkpoint"),
        format!("0\n1\norders 0 {offset}\n"),
    );
}

/// Returns a message in format version 1, with no key and no value.
fn old_message(offset: i64) -> Vec<u8> {
    let content = encoded!(false, 1i8, 0i8, now_ms(), -1i32, -1i32);
    [
        encoded!(false, offset, content.len() as i32 + 4, crc32fast::hash(&content)),
        content,
    ]
    .concat()
}

#[test]
fn gaps_of_any_width_are_filled_and_offsets_are_kept() {
    let (mut kafka, topic) = orders();
    kafka.set((2, "orders"), "cleanup.policy", Some("compact"));
    let far = 5_000_000_000;
    kafka.append(
        &segment(&topic, 0, 0),
        [batch_at(3, "a=1 b=1"), batch_at(9, "c=1")].concat(),
    );
    kafka.append(&segment(&topic, 0, 20), "");
    kafka.append(&segment(&topic, 0, far), batch_at(far + 2, "d=1"));
    kafka.append(&segment(&topic, 0, far + 10), "");

    let (node, warnings) = kafka.imported(&[]);

    assert_eq!(warnings, "");
    let mut partition = node.partition(&topic, 0);
    assert_eq!(
        (partition.start_offset(), partition.offsets()),
        (0, vec![3, 4, 9, far + 2])
    );
    assert_eq!(partition.put(0, "e=1"), far + 10);
}

#[test]
fn a_gap_in_a_topic_that_is_not_compacted_is_told_of() {
    let (kafka, topic) = orders();
    kafka.append(&segment(&topic, 0, 0), batch_at(0, "a=1"));
    kafka.append(&segment(&topic, 0, 7), batch_at(7, "b=1"));

    let (_, warnings) = kafka.imported(&[]);

    assert!(warnings.contains("segments are lost: orders-0"), "{warnings}");
}

#[test]
fn epochs_and_producer_ids_go_on_above_the_highest_used_or_reserved() {
    let mut kafka = KafkaDir::new(1);
    let topic = kafka.topic("orders", 2);
    let sequenced = sequenced_batch(ProducerId(2500), 0, 0);
    kafka.append(
        &segment(&topic, 0, 0),
        [placed(&sequenced, 0, -1), placed(&batch(&["c"]), 10, 8)].concat(),
    );
    kafka.record_tagged(5, encoded!(true, 1i32, topic.id), 1, &-1i32);
    kafka.record_tagged(5, encoded!(true, 1i32, topic.id), 1, &1i32);
    kafka.record(15, encoded!(true, 1i32, 0i64, 2000i64, 0u8));

    let (node, _) = kafka.imported(&[]);

    let epochs: Vec<_> = node
        .connect()
        .describe("orders")
        .partitions
        .iter()
        .map(|it| it.leader_epoch)
        .collect();
    assert!(
        epochs[0] > LeaderEpoch(8) && epochs[1] > LeaderEpoch(7),
        "{epochs:?}"
    );
    assert!(node.connect().new_producer() > ProducerId(2500));
    let mut partition = node.partition(&topic, 0);
    assert_eq!(
        partition.produce(&sequenced),
        Ok(0),
        "a retry is still recognised"
    );
    // A consumer that read offset 5 in epoch 3, before that record was removed, must not detect a truncation.
    assert_eq!(partition.epoch_end(3).end_offset, Offset(10));

    kafka.record(15, encoded!(true, 1i32, 0i64, 9000i64, 0u8));
    assert!(kafka.imported(&[]).0.connect().new_producer() >= ProducerId(9000));
}

#[test]
fn deleted_records_stay_deleted() {
    for (start, kept) in [(3, vec![3, 4]), (5, vec![]), (9, vec![])] {
        let (mut kafka, topic) = orders();
        kafka.set((TOPIC, "orders"), "retention.ms", Some("-1"));
        kafka.append(&segment(&topic, 0, 0), "this segment is never read");
        kafka.append(
            &segment(&topic, 0, 1),
            [old_message(1), batch_at(2, "a=1 b=1"), batch_at(4, "c=1")].concat(),
        );
        checkpoint(&kafka, "log-start", start);

        let (node, warnings) = kafka.imported(&[]);

        let mut partition = node.partition(&topic, 0);
        assert_eq!(
            (partition.start_offset(), partition.offsets(), warnings.as_str()),
            (start, kept, "")
        );
        assert_eq!(partition.end_offset(), start.max(5));
    }
}

#[test]
fn an_older_message_format_is_refused_unless_its_topic_is_excluded() {
    let (mut kafka, topic) = orders();
    kafka.topic("others", 1);
    kafka.append(
        &segment(&topic, 0, 0),
        [old_message(0), batch_at(1, "a=1")].concat(),
    );

    kafka.assert_refused(&[], &["offset 0 in message format 1", "--exclude"]);
    kafka.assert_refused(&["--exclude", "order"], &["no such topic"]);
    assert_eq!(
        kafka.imported(&["--exclude", "orders"]).0.run("topic list", ""),
        "others\n"
    );
}

#[test]
fn a_torn_tail_is_left_out_but_damage_to_what_was_synced_is_refused() {
    for (tail, cause) in [
        (&batch_at(2, "c=1")[..70], "when it died"),
        (&[0; 4096], "or a power cut"),
    ] {
        let (kafka, topic) = orders();
        kafka.append(&segment(&topic, 0, 0), [&batch_at(0, "a=1 b=1"), tail].concat());
        checkpoint(&kafka, "recovery-point", 2);

        let (node, warnings) = kafka.imported(&[]);
        assert_eq!(node.partition(&topic, 0).offsets(), [0, 1]);
        assert!(
            warnings.contains(&format!("{cause}: {} bytes", tail.len())),
            "{warnings}"
        );

        kafka.append(".kafka_cleanshutdown", "");
        kafka.assert_refused(
            &[],
            &[
                "00000000000000000000.log is damaged",
                "offset 2",
                "--exclude orders",
            ],
        );
        fs::remove_file(kafka.path(".kafka_cleanshutdown")).unwrap();
        fs::write(
            kafka.path("recovery-point-offset-checkpoint"),
            "0\n1\norders 0 3\n",
        )
        .unwrap();
        kafka.assert_refused(&[], &["is damaged"]);
    }
}

#[test]
fn a_log_that_is_short_or_out_of_order_is_refused() {
    let (kafka, topic) = orders();
    kafka.append(".kafka_cleanshutdown", "");
    kafka.append(&segment(&topic, 0, 0), batch_at(0, "a=1 b=1"));
    checkpoint(&kafka, "recovery-point", 3);
    kafka.assert_refused(&[], &["it ends at offset 2, but Kafka wrote up to 3"]);

    kafka.append(&segment(&topic, 0, i64::MAX - 1), "");
    kafka.assert_refused(&[], &["is named for offset"]);

    kafka.append(&segment(&topic, 0, 0), batch_at(1, "c=1"));
    kafka.assert_refused(&[], &["out of place"]);
}

#[test]
fn an_interrupted_compaction_is_finished_or_undone_as_kafka_would() {
    let (mut kafka, topic) = orders();
    kafka.set((2, "orders"), "cleanup.policy", Some("compact"));
    let named = |base, suffix| segment(&topic, 0, base) + suffix;
    // The first interrupted compaction is committed, and has begun to remove the three segments that it replaces.
    kafka.append(
        &named(0, ".swap"),
        [batch_at(1, "b=1"), batch_at(4, "a=3")].concat(),
    );
    kafka.append(&named(0, ".deleted"), batch_at(0, "a=1 b=1"));
    kafka.append(&named(2, ""), batch_at(2, "a=2"));
    kafka.append(&named(3, ""), batch_at(3, "a=2 a=3"));
    // The second interrupted compaction has not yet renamed all of its files.
    kafka.append(&named(5, ".swap"), batch_at(6, "c=2"));
    kafka.append("orders-0/00000000000000000005.index.cleaned", "");
    kafka.append(&named(5, ""), batch_at(5, "c=1 c=2"));
    kafka.append(&named(7, ".cleaned"), "half a batch");
    kafka.append(&named(7, ""), batch_at(7, "d=1"));

    assert_eq!(
        kafka.imported(&[]).0.partition(&topic, 0).offsets(),
        [1, 4, 5, 6, 7]
    );
}

fn offset_record(at: i64, group: &str, topic: &str, offset: Option<i64>) -> Vec<u8> {
    let key = encoded!(false, 1i16, group.to_owned(), topic.to_owned(), 0i32);
    // The offset was committed long ago, as by a group that reads an idle topic.
    let value = offset.map(|offset| encoded!(false, 3i16, offset, 5i32, "note".to_owned(), 1000i64));
    raw_batch(at, Some(&key), value.as_deref())
}

/// Returns a `__transaction_state` record of a transaction that includes partition 0 of `orders` and of the offsets
/// topic.
fn state_record(at: i64, producer_id: i64, state: i8) -> Vec<u8> {
    let key = encoded!(false, 0i16, format!("id-{producer_id}"));
    let topics = encoded!(
        false,
        2i32,
        OFFSETS_TOPIC.to_owned(),
        vec![0i32],
        "orders".to_owned(),
        vec![0i32]
    );
    let head = encoded!(false, 0i16, producer_id, 0i16, 60_000i32, state);
    raw_batch(
        at,
        Some(&key),
        Some(&[head, topics, encoded!(false, 0i64, 0i64)].concat()),
    )
}

#[test]
fn an_open_transaction_commits_only_if_kafka_had_decided_so() {
    const ONGOING: i8 = 1;
    const PREPARE_COMMIT: i8 = 2;
    let (mut kafka, topic) = orders();
    let offsets = kafka.topic(OFFSETS_TOPIC, 1);
    let states = kafka.topic(STATE_TOPIC, 1);
    let names = ["committed", "aborted", "decided", "open"];
    for (id, name) in (0..).zip(names) {
        kafka.append(
            &segment(&topic, 0, 0),
            in_transaction(&batch_at(id, &format!("key={name}")), id),
        );
        kafka.append(
            &segment(&offsets, 0, 0),
            offset_record(2 * id, name, "orders", Some(1)),
        );
        let pending = offset_record(2 * id + 1, name, "orders", Some(2));
        kafka.append(&segment(&offsets, 0, 0), in_transaction(&pending, id));
    }
    for log in [&topic, &offsets] {
        let end = if log.name == "orders" { 4 } else { 8 };
        kafka.append(
            &segment(log, 0, 0),
            [marker_at(end, 0, COMMIT), marker_at(end + 1, 1, ABORT)].concat(),
        );
    }
    let decisions = [
        (3, PREPARE_COMMIT),
        (2, ONGOING),
        (2, PREPARE_COMMIT),
        (3, ONGOING),
    ];
    for (at, (id, state)) in (0..).zip(decisions) {
        kafka.append(&segment(&states, 0, 0), state_record(at, id, state));
    }

    let (node, warnings) = kafka.imported(&[]);

    let mut partition = node.partition(&topic, 0);
    assert_eq!(
        (partition.committed(), partition.stable_offset()),
        (vec!["committed".into(), "decided".into()], 8)
    );
    assert_eq!(
        names.map(|name| node.group_named(name).stable_offset(&topic)),
        [Ok(2), Ok(1), Ok(2), Ok(1)]
    );
    assert!(
        warnings.contains("still open: producer 3 in orders-0, producer 3 in __consumer_offsets-0"),
        "{warnings}"
    );
    node.transactional_producer(Generation::Newer)
        .transact(&mut partition, "key=new", COMMIT);
    assert_eq!(partition.committed(), ["committed", "decided", "new"]);
}

#[test]
fn only_the_offsets_in_force_are_kept_and_their_retention_starts_anew() {
    let (mut kafka, topic) = orders();
    kafka.append(&segment(&topic, 0, 0), batch_at(8, "k=last"));
    let offsets = kafka.topic(OFFSETS_TOPIC, 3);
    let records = [
        offset_record(0, "a", "orders", Some(1)),
        offset_record(1, "a", "orders", Some(7)),
        offset_record(2, "a", "gone", Some(1)),
        offset_record(3, "d", "orders", Some(1)),
        offset_record(4, "d", "orders", None),
        offset_record(5, "b", "orders", Some(1)),
        raw_batch(
            6,
            Some(&encoded!(false, 17i16, "a".to_owned())),
            Some(b"a streams group"),
        ),
        raw_batch(
            7,
            Some(&encoded!(false, 2i16, "a".to_owned())),
            Some(b"members are never read"),
        ),
    ];
    // Of three partitions, "a" and "d" hash to the second and "b" to the third.
    kafka.append(&segment(&offsets, 1, 0), records.concat());

    let (mut node, warnings) = kafka.imported(&[]);

    assert!(
        warnings.contains("records of type 17 in __consumer_offsets-1"),
        "{warnings}"
    );
    assert!(warnings.contains("was given more partitions: b\n"), "{warnings}");
    node.stop(Stop::Terminate);
    node.start_again(2, &["--set", "offsets.retention.check.interval.ms=10"]);
    let mut brief = node.group_named("g");
    let request = raudal::protocol::wire::OffsetCommitRequest {
        retention_time_ms: 1,
        ..brief.commit_request(&topic, &[(0, 1)])
    };
    assert_eq!(brief.commit_in(2, &request), [OK]);
    wait_for("a round of expiry", || {
        brief.offsets(&topic).is_empty().then_some(())
    });
    assert_eq!(node.run("group list --json", "").matches("\"group\"").count(), 1);
    let kept = node.group_named("a").fetch(None).topics;
    let partition = &kept[0].partitions[0];
    assert_eq!(
        (
            kept.len(),
            partition.committed_offset,
            partition.metadata.as_deref()
        ),
        (1, Offset(7), Some("note"))
    );
}

#[test]
fn an_offset_beyond_what_survived_moves_back_so_that_no_new_record_is_skipped() {
    let (mut kafka, topic) = orders();
    kafka.append(&segment(&topic, 0, 0), batch_at(0, "a=1 b=1"));
    let offsets = kafka.topic(OFFSETS_TOPIC, 1);
    let records = [
        offset_record(0, "ahead", "orders", Some(3)),
        offset_record(1, "done", "orders", Some(2)),
    ];
    kafka.append(&segment(&offsets, 0, 0), records.concat());

    let (node, warnings) = kafka.imported(&[]);

    assert!(warnings.contains("for the groups: ahead\n"), "{warnings}");
    assert_eq!(
        ["ahead", "done"].map(|name| node.group_named(name).stable_offset(&topic)),
        [Ok(2), Ok(2)]
    );
}
