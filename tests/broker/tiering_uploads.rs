//! What a tiered topic uploads, what it keeps on the disk, and how retention and deletion reach the object store.

use std::collections::HashSet;
use std::fs;

use raudal::protocol::ids::Offset;
use raudal::protocol::wire::config_operation::{DELETE, SET};
use raudal::protocol::wire::*;
use raudal::storage::remote::{ObjectId, ObjectKind, ObjectName};

use crate::support::*;

const TIERED: (&str, &str) = ("remote.storage.enable", "true");
const TURN_OFF: [Change; 2] = [
    (SET, TIERED.0, "false"),
    (SET, "remote.log.delete.on.disable", "true"),
];
const FAILURE: &str = "has failed, and will be tried again";

fn change(partition: &mut Partition, changes: &[Change]) -> ErrorCode {
    partition
        .connection
        .change((resource_type::TOPIC, &partition.topic.name), changes)
}

/// Appends one record for each age, and waits for each to be uploaded, so that each is a remote segment by itself.
fn upload_each(bucket: &BucketDir, partition: &mut Partition, ages_ms: &[i64]) {
    for &age_ms in ages_ms {
        let offset = partition.put(age_ms, "k=v");
        bucket.wait_for_offsets(&partition.topic, 0, offset + 1);
    }
}

#[test]
fn tiering_needs_an_object_store_and_settings_that_agree() {
    let refusal = |node: &Node, configs: &[(&str, &str)]| {
        let created = node
            .connect()
            .create(new_topic(1, &[&[TIERED], configs].concat()));
        assert_eq!(created.error_code, ErrorCode::INVALID_CONFIG, "{configs:?}");
        created.error_message.unwrap()
    };
    assert!(refusal(&Node::start(1, &[]), &[]).contains("without --object-store"));

    let bucket = BucketDir::create();
    let node = bucket.start_node(&[]);
    for (configs, named) in [
        (&[("cleanup.policy", "compact,delete")][..], "cleanup.policy"),
        (&[("local.retention.ms", "-1")], "at most retention.ms"),
        (
            &[("retention.bytes", "5"), ("local.retention.bytes", "6")],
            "at most retention.bytes",
        ),
        (
            &[("local.retention.ms", "5"), ("remote.copy.lag.ms", "6")],
            "remote.copy.lag.ms",
        ),
        (
            &[("local.retention.ms", "5"), ("remote.log.copy.disable", "true")],
            "remote.log.copy.disable",
        ),
        (&[("local.retention.bytes", "-3")], "local.retention.bytes"),
    ] {
        let message = refusal(&node, configs);
        assert!(message.contains(named), "{message}");
    }
    let mut partition = node.new_partition(&[TIERED]);
    for refused in [
        (SET, TIERED.0, "false"),
        (DELETE, TIERED.0, ""),
        (SET, "cleanup.policy", "compact"),
    ] {
        assert_eq!(change(&mut partition, &[refused]), ErrorCode::INVALID_CONFIG);
    }
}

#[test]
fn the_bucket_gets_the_logs_bytes_and_the_disk_keeps_only_the_local_retention() {
    let bucket = BucketDir::create();
    // Only rolled segments and full remote segments are uploaded in this test.
    let settings = [
        "raudal.remote.upload.interval.ms=3600000",
        "raudal.remote.segment.bytes=700000",
    ];
    let mut node = bucket.start_node(&settings);
    let mut partition = node.new_partition(&[TIERED, ("segment.bytes", "1048576")]);
    let topic = partition.topic.clone();
    let mut expected = Vec::new();
    for size_bytes in [300_000; 9].into_iter().chain([800_000]) {
        let offset = partition.append(&bulky_batch(size_bytes));
        expected.extend(partition.fetch(offset).unwrap());
    }
    let uploaded = bucket.wait_for_offsets(&topic, 0, 10);
    assert!(uploaded.batches == expected);
    assert!(
        uploaded
            .segments
            .iter()
            .all(|segment| segment.extent.size_bytes <= 700_000 || segment.extent.base == Offset(9))
    );
    assert_eq!(node.first_local_offset(&topic), Some(0));

    partition.set("local.retention.bytes", "1500000");
    node.wait_for_first_local_offset(&topic, 6);
    node.stop(Stop::Kill);
    bucket.start_again(&mut node, &settings);
    let mut partition = node.partition(&topic, 0);
    assert_eq!((partition.start_offset(), partition.end_offset()), (0, 10));
}

#[test]
fn only_decided_transactions_are_uploaded_and_each_segment_names_its_aborted_ones() {
    let bucket = BucketDir::create();
    // Each batch becomes a remote segment of its own.
    let node = bucket.start_node(&[ONE_COORDINATOR, "raudal.remote.segment.bytes=1024"]);
    let mut partition = node.new_partition(&[TIERED]);
    let topic = partition.topic.clone();
    let mut producer = node.transactional_producer(Generation::Newer);
    partition.put(0, "k=a");
    producer.write(&mut partition, &format!("k={}", "x".repeat(2000)));
    partition.append(&bulky_batch(2000));
    bucket.wait_for_offsets(&topic, 0, 1);
    node.wait_for_cleanup();
    bucket.wait_for_offsets(&topic, 0, 1);

    producer.end(ABORT);
    let uploaded = bucket.wait_for_offsets(&topic, 0, 4);
    let aborted = uploaded.indexes.iter().map(|index| {
        Vec::from_iter(
            index
                .aborted
                .iter()
                .map(|txn| (txn.first_offset.0, txn.marker_offset.0)),
        )
    });
    assert_eq!(
        Vec::from_iter(aborted),
        [vec![], vec![(1, 3)], vec![(1, 3)], vec![(1, 3)]]
    );
    // Replicas get the producer state from their leader, so the bucket holds nothing for it.
    let files = fs::read_dir(bucket.dir_of(&topic)).unwrap().flatten();
    assert!(
        files
            .into_iter()
            .all(|file| ObjectName::parse(file.file_name().to_str().unwrap()).is_some())
    );
}

#[test]
fn a_copy_lag_holds_segments_back_until_they_are_old_enough() {
    let bucket = BucketDir::create();
    let node = bucket.start_node(&[]);
    let mut partition =
        node.new_partition(&[TIERED, ("segment.ms", "60000"), ("remote.copy.lag.ms", "3600000")]);
    for age_minutes in [90, 30, 0] {
        partition.put(age_minutes * MINUTE_MS, "k=v");
    }
    bucket.wait_for_offsets(&partition.topic, 0, 1);
    node.wait_for_cleanup();
    bucket.wait_for_offsets(&partition.topic, 0, 1);
    partition.set("remote.copy.lag.bytes", "1");
    bucket.wait_for_offsets(&partition.topic, 0, 2);
}

#[test]
fn an_outage_deletes_nothing_unconfirmed_and_does_not_stop_producers() {
    let bucket = BucketDir::create();
    let node = bucket.start_node(&[]);
    let mut partition = node.new_partition(&ONLY_REMOTE);
    let topic = partition.topic.clone();
    partition.put(0, "k=a");
    node.wait_for_first_local_offset(&topic, 1);
    bucket.set_down(true);
    partition.put(0, "k=b");
    node.wait_for_log_line(FAILURE);
    partition.put(0, "k=c");
    node.wait_for_cleanup();
    assert_eq!(values(&partition.fetch(1).unwrap()), ["b", "c"]);

    bucket.set_down(false);
    assert_eq!(
        values(&bucket.wait_for_offsets(&topic, 0, 3).batches),
        ["a", "b", "c"]
    );
    node.wait_for_first_local_offset(&topic, 3);
}

#[test]
fn a_damaged_batch_is_not_uploaded_and_its_segment_stays() {
    let bucket = BucketDir::create();
    let mut node = bucket.start_node(&[]);
    let mut partition = node.new_partition(&[]);
    let topic = partition.topic.clone();
    partition.put(0, "k=a");
    node.stop(Stop::Terminate);
    flip_bit_on_disk(&node.first_segment(&topic), 64);
    bucket.start_again(&mut node, &[]);
    let tiered = ONLY_REMOTE.map(|(name, value)| (SET, name, value));
    assert_eq!(change(&mut node.partition(&topic, 0), &tiered), OK);
    node.wait_for_log_line(FAILURE);
    node.wait_for_cleanup();
    assert_eq!(bucket.objects(&topic), []);
    assert_eq!(node.first_local_offset(&topic), Some(0));
}

#[test]
fn retention_and_delete_records_remove_remote_segments() {
    let bucket = BucketDir::create();
    let node = bucket.start_node(&[]);
    let mut partition = node.new_partition(&ONLY_REMOTE);
    let topic = partition.topic.clone();
    upload_each(&bucket, &mut partition, &[3 * HOUR_MS, 0, 0, 0, 0, 0, 0]);
    node.wait_for_first_local_offset(&topic, 7);
    assert_eq!(partition.start_offset(), 0);

    partition.set("retention.ms", &HOUR_MS.to_string());
    let segment_bytes = bucket.wait_for_offsets(&topic, 1, 7).segments[0]
        .extent
        .size_bytes;
    partition.wait_for_start(1);
    assert_eq!(partition.trim(3), Ok(3));
    bucket.wait_for_offsets(&topic, 3, 7);
    partition.set("retention.bytes", &(2 * segment_bytes).to_string());
    bucket.wait_for_offsets(&topic, 5, 7);
    partition.wait_for_start(5);

    partition.set("retention.ms", "0");
    bucket.wait_until_empty(&topic);
    partition.wait_for_start(7);
    partition.set("retention.ms", "-1");
    partition.put(0, "k=v");
    bucket.wait_for_offsets(&topic, 7, 8);
}

#[test]
fn pausing_uploads_leaves_no_gap_and_turning_tiering_off_deletes_the_objects() {
    let bucket = BucketDir::create();
    let node = bucket.start_node(&[]);
    let mut partition = node.new_partition(&[ONLY_REMOTE[0], ONLY_REMOTE[1], ("segment.ms", "60000")]);
    let topic = partition.topic.clone();
    partition.put(0, "k=a");
    node.wait_for_first_local_offset(&topic, 1);
    let pause = [
        (SET, "remote.log.copy.disable", "true"),
        (DELETE, "local.retention.ms", ""),
    ];
    assert_eq!(change(&mut partition, &pause), OK);
    // This record is beyond the retention, but it follows one that is not.
    partition.put(30 * 24 * HOUR_MS, "k=b");
    partition.put(0, "k=c");
    node.wait_for_cleanup();
    bucket.wait_for_offsets(&topic, 0, 1);
    partition.set("remote.log.copy.disable", "false");
    assert_eq!(
        values(&bucket.wait_for_offsets(&topic, 0, 3).batches),
        ["a", "b", "c"]
    );

    assert_eq!(change(&mut partition, &TURN_OFF), OK);
    bucket.wait_until_empty(&topic);
    partition.wait_for_offsets(&[2]);
    partition.set(TIERED.0, "true");
    assert_eq!(values(&bucket.wait_for_offsets(&topic, 2, 3).batches), ["c"]);
}

#[test]
fn a_deleted_topics_objects_go_even_after_an_outage_and_a_crash() {
    let bucket = BucketDir::create();
    let mut node = bucket.start_node(&[]);
    let [mut deleted, mut kept] = [(); 2].map(|()| node.new_partition(&[TIERED]));
    upload_each(&bucket, &mut deleted, &[0]);
    upload_each(&bucket, &mut kept, &[0]);
    bucket.set_down(true);
    assert_eq!(node.connect().delete(None, deleted.topic.id).error_code, OK);
    node.stop(Stop::Kill);
    bucket.set_down(false);
    assert_ne!(bucket.objects(&deleted.topic), []);
    bucket.start_again(&mut node, &[]);
    bucket.wait_until_empty(&deleted.topic);
    bucket.wait_for_offsets(&kept.topic, 0, 1);
}

#[test]
fn a_new_leader_deletes_orphans_and_nothing_else() {
    let bucket = BucketDir::create();
    let mut node = bucket.start_node(&[]);
    let mut partition = node.new_partition(&[TIERED]);
    let topic = partition.topic.clone();
    upload_each(&bucket, &mut partition, &[0; 5]);
    let segments = bucket.wait_for_offsets(&topic, 0, 5).segments;
    node.stop(Stop::Kill);
    // These are a second attempt at the first segment, and an upload after the last one that was never confirmed.
    let [mut repeated, last] = [0, 4].map(|index| segments[index].object(ObjectKind::Log));
    repeated.id.random ^= 1;
    let unconfirmed = ObjectName {
        base: Offset(5),
        end: Offset(6),
        id: ObjectId {
            sequence: last.id.sequence + 1,
            ..last.id
        },
        ..last
    };
    for name in [
        repeated.to_string(),
        unconfirmed.to_string(),
        "notes.txt".to_owned(),
    ] {
        fs::write(bucket.dir_of(&topic).join(name), "content").unwrap();
    }
    bucket.start_again(&mut node, &[]);
    assert_eq!(bucket.wait_for_offsets(&topic, 0, 5).segments, segments);
    assert!(bucket.dir_of(&topic).join("notes.txt").exists());
}

/// Waits until a fetch at `offset` returns records, which may have to be downloaded first, and returns the first value.
fn value_at(partition: &mut Partition, offset: i64) -> String {
    wait_for("a record", || {
        values(&partition.fetch(offset).ok()?).into_iter().next()
    })
}

#[test]
fn a_copy_that_cannot_yet_be_told_from_the_original_changes_nothing_in_the_bucket() {
    let bucket = BucketDir::create();
    let mut node = bucket.start_node(&[]);
    let topics = [(); 4].map(|()| node.topic(1, &ONLY_REMOTE));
    for topic in &topics {
        upload_each(&bucket, &mut node.partition(topic, 0), &[0; 2]);
    }
    node.stop(Stop::Terminate);
    let original = temp_dir();
    copy_dir(&node.dir(), original.path());
    let objects = || {
        topics
            .each_ref()
            .map(|topic| HashSet::<_>::from_iter(bucket.objects(topic)))
    };
    let before = objects();

    // No generation ends while the copy runs, so the bucket shows it no sign of the original.
    bucket.start_again(&mut node, &["raudal.remote.generation.ms=3600000"]);
    node.wait_for_log_line("the object store is usable");
    let [deleted, trimmed, turned_off, appended] = &topics;
    assert_eq!(node.connect().delete(None, deleted.id).error_code, OK);
    assert_eq!(node.partition(trimmed, 0).trim(2), Ok(2));
    assert_eq!(change(&mut node.partition(turned_off, 0), &TURN_OFF), OK);
    node.partition(appended, 0).put(0, "k=copy");
    node.wait_for_cleanup();
    node.stop(Stop::Terminate);
    assert_eq!(objects(), before);

    copy_dir(original.path(), &node.dir());
    bucket.start_again(&mut node, &[]);
    for topic in &topics {
        assert_eq!(value_at(&mut node.partition(topic, 0), 0), "v");
    }
}

#[test]
fn an_old_copy_of_a_node_changes_nothing_until_it_is_given_the_bucket_and_then_deletes_nothing_newer() {
    let bucket = BucketDir::create();
    let mut node = bucket.start_node(&[]);
    // When the copy is taken, the first topic has one remote segment and the second has none.
    let topics = [(); 2].map(|()| node.topic(1, &ONLY_REMOTE));
    upload_each(&bucket, &mut node.partition(&topics[0], 0), &[0]);
    node.wait_for_first_local_offset(&topics[0], 1);
    let deleted = node.topic(1, &[TIERED]);
    upload_each(&bucket, &mut node.partition(&deleted, 0), &[0]);
    node.stop(Stop::Terminate);
    let copy = temp_dir();
    copy_dir(&node.dir(), copy.path());
    let stored_generation = bucket.generation();
    bucket.start_again(&mut node, &[]);
    upload_each(&bucket, &mut node.partition(&topics[0], 0), &[0; 3]);
    upload_each(&bucket, &mut node.partition(&topics[1], 0), &[0]);
    wait_for("a generation that the copy does not know", || {
        (bucket.generation() > stored_generation + 1).then_some(())
    });
    wait_for(
        "the second manifest, which shows that the first was confirmed",
        || (bucket.objects(&topics[1]).into_iter()).find(|name| name.id.sequence == 2),
    );
    bucket.wait_for_offsets(&topics[1], 0, 1);
    node.stop(Stop::Terminate);
    let newer = topics.each_ref().map(|topic| bucket.objects(topic));

    copy_dir(copy.path(), &node.dir());
    bucket.start_again(&mut node, &[]);
    assert_eq!(node.connect().delete(None, deleted.id).error_code, OK);
    node.wait_for_log_line("another copy of this cluster");
    bucket.wait_for_offsets(&deleted, 0, 1);
    bucket.hand_over_to(&node);
    bucket.wait_until_empty(&deleted);
    for ((topic, newer), known_end) in topics.iter().zip(newer).zip([1, 0]) {
        let mut partition = node.partition(topic, 0);
        for offset in known_end..known_end + 4 {
            assert_eq!(partition.put(0, "k=new"), offset);
            node.wait_for_first_local_offset(topic, offset + 1);
        }
        // The search for orphans has run once this one is gone.
        let objects = bucket.objects(topic);
        let mut orphan = *objects.iter().max_by_key(|name| name.id.sequence).unwrap();
        orphan.id.random ^= 1;
        node.stop(Stop::Terminate);
        fs::write(bucket.dir_of(topic).join(orphan.to_string()), "content").unwrap();
        bucket.start_again(&mut node, &[]);
        wait_for("the orphan to go", || {
            (!bucket.objects(topic).contains(&orphan)).then_some(())
        });
        let objects = bucket.objects(topic);
        assert!(newer.iter().all(|name| objects.contains(name)));
        assert_eq!(value_at(&mut node.partition(topic, 0), known_end), "new");
    }
    assert_eq!(value_at(&mut node.partition(&topics[0], 0), 0), "v");
}

#[test]
fn delete_records_gets_a_partition_past_a_lost_page_and_a_lost_manifest() {
    let bucket = BucketDir::create();
    let mut node = bucket.start_node(&[]);
    let topic = node.topic(1, &ONLY_REMOTE);
    upload_each(&bucket, &mut node.partition(&topic, 0), &[0; 3]);
    let restart_without = |node: &mut Node, kind| {
        node.stop(Stop::Terminate);
        let name = bucket.objects(&topic).into_iter().find(|name| name.kind == kind);
        fs::remove_file(bucket.dir_of(&topic).join(name.unwrap().to_string())).unwrap();
        bucket.start_again(node, &[]);
        node.partition(&topic, 0)
    };
    let mut partition = restart_without(&mut node, ObjectKind::Page);
    assert_eq!(partition.trim(1), Ok(1));
    partition.put(0, "k=v");
    node.wait_for_first_local_offset(&topic, 4);
    assert_eq!(partition.trim(2), Ok(2));
    bucket.wait_for_offsets(&topic, 2, 4);

    let mut partition = restart_without(&mut node, ObjectKind::Manifest);
    let objects = HashSet::<_>::from_iter(bucket.objects(&topic));
    // The search for orphans meets the loss, although no client needs the manifest.
    node.wait_for_log_line("cannot read tiered records");
    assert_eq!(HashSet::from_iter(bucket.objects(&topic)), objects);
    partition.put(0, "k=v");
    wait_for("the doctor to be told the cause", || {
        let (_, described) = partition.connection.replicas_in_dirs(&topic).pop()?;
        described.upload_failure.contains(".manifest").then_some(())
    });
    assert_eq!(partition.trim(4), Ok(4));
    bucket.wait_for_offsets(&topic, 4, 5);
}

#[test]
fn accepting_a_loss_keeps_the_records_whose_uploaded_copies_are_intact() {
    let bucket = BucketDir::create();
    let mut node = bucket.start_node(&[]);
    let mut partition = node.new_partition(&[TIERED]);
    let topic = partition.topic.clone();
    upload_each(&bucket, &mut partition, &[0; 3]);
    node.stop(Stop::Terminate);
    let segment = fs::File::options().write(true).open(node.first_segment(&topic));
    segment.unwrap().set_len(100).unwrap();
    bucket.start_again(&mut node, &[]);
    node.wait_for_leader(&topic, -1);
    node.run("cluster accept-loss --all", "");
    assert_eq!(value_at(&mut node.partition(&topic, 0), 1), "v");
}
