//! Fetch and ListOffsets on records that are only in the object store, also while it is down or damaged.

use std::fs;
use std::path::{Path, PathBuf};

use raudal::protocol::batch::Compression;
use raudal::protocol::wire::special_timestamp::*;
use raudal::protocol::wire::*;
use raudal::storage::remote::ObjectKind;
use rustix::fs::{CWD, Mode, mkfifoat};

use crate::support::*;

/// With this setting a fetch waits for its download however slow the machine is, so that no test has to repeat it.
const PATIENT: &str = "remote.fetch.max.wait.ms=600000";
const SMALL_SEGMENTS: &str = "raudal.remote.segment.bytes=1024";
const STORAGE_ERROR: ErrorCode = ErrorCode::KAFKA_STORAGE_ERROR;

fn start(bucket: &BucketDir, settings: &[&str]) -> Node {
    let flags = bucket.flags(&[settings, &[PATIENT, "offsets.topic.num.partitions=1"]].concat());
    let flags = flags.iter().map(String::as_str).chain(WITH_HTTP);
    Node::start(1, &Vec::from_iter(flags))
}

fn set(partition: &mut Partition, settings: &[(&str, &str)]) {
    settings
        .iter()
        .for_each(|(name, value)| partition.set(name, value));
}

/// Makes a topic tiered, waits until none of the partition's records is on the disk, and lets later ones stay there.
fn move_to_bucket(partition: &mut Partition) {
    set(partition, &ONLY_REMOTE);
    wait_until_remote(partition);
    partition.set("local.retention.ms", "-2");
}

fn wait_until_remote(partition: &mut Partition) {
    let end = partition.end_offset();
    wait_for("the local segments to go", || {
        (partition.list(EARLIEST_LOCAL).offset.0 == end).then_some(())
    });
}

/// Returns the path of the first object of this kind.
fn object(bucket: &BucketDir, topic: &Topic, kind: ObjectKind) -> PathBuf {
    let names = bucket.objects(topic).into_iter().filter(|name| name.kind == kind);
    let first = names.min_by_key(|name| name.base).unwrap();
    bucket.dir_of(topic).join(first.to_string())
}

fn files_under(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    paths
        .flat_map(|path| {
            if path.is_dir() {
                files_under(&path)
            } else {
                vec![path]
            }
        })
        .collect()
}

#[test]
fn a_fetch_gets_the_same_batches_from_the_object_store_as_from_the_disk() {
    let bucket = BucketDir::create();
    let node = start(&bucket, &["raudal.remote.segment.bytes=6000000"]);
    let mut partition = node.new_partition(&[]);
    for number in 0..40 {
        partition.append(&batch(&["a", "b", "c"]));
        partition.append(&bulky_batch([700_000, 9_000, 100, 20_000][number % 4]));
    }
    let limits = [
        (0, 1),
        (1, 1),
        (3, 100),
        (4, 9_300),
        (5, 30_000),
        (6, 800_000),
        (70, 3 << 20),
        (159, 0),
    ];
    let fetch_each = |partition: &mut Partition| {
        limits.map(|(offset, max_bytes)| {
            let mut request = partition.fetch_request(offset);
            request.topics[0].partitions[0].partition_max_bytes = max_bytes;
            partition.fetch_with(&request).1
        })
    };
    let (whole, limited) = (partition.read_all(), fetch_each(&mut partition));

    move_to_bucket(&mut partition);
    let sent_before = node.metrics().sum("raudal_zero_copy_bytes_total");
    assert!(partition.read_all() == whole);
    assert!(fetch_each(&mut partition) == limited);
    let (found, _) = partition.fetch_with(&partition.fetch_request(0));
    assert_eq!((found.log_start_offset.0, found.high_watermark.0), (0, 160));
    let metrics = node.wait_for_metrics("the reads", |metrics| {
        metrics.sum("raudal_zero_copy_bytes_total") - sent_before >= whole.len() as f64
    });
    assert_eq!(metrics.sum("raudal_remote_size_bytes"), whole.len() as f64);
    assert!(metrics.sum("raudal_remote_uploaded_bytes_total") > 0.0);
    let downloaded = metrics.sum("raudal_object_store_received_bytes_total") / whole.len() as f64;
    assert!((1.0..1.1).contains(&downloaded), "{downloaded}");

    partition.append(&batch(&["local"]));
    assert_eq!(values(&partition.read_all()[whole.len()..]), ["local"]);
    assert_eq!(partition.trim(5), Ok(5));
    assert_eq!(partition.fetch(4), Err(ErrorCode::OFFSET_OUT_OF_RANGE));
    assert_eq!(base_offsets(&partition.fetch(5).unwrap())[0], 4);
}

#[test]
fn aborted_transactions_are_hidden_wherever_their_markers_lie() {
    let bucket = BucketDir::create();
    let node = start(&bucket, &[SMALL_SEGMENTS, ONE_COORDINATOR]);
    let mut partition = node.new_partition(&[]);
    let [mut long, mut short] = GENERATIONS.map(|generation| node.transactional_producer(generation));
    long.write(&mut partition, "k=no");
    for _ in 0..6 {
        short.transact(&mut partition, "k=no", ABORT);
        short.transact(&mut partition, "k=yes", COMMIT);
        long.write(&mut partition, "k=no");
    }
    // The open transaction of `short` keeps the marker of `long` out of the object store.
    let stable = partition.end_offset();
    short.write(&mut partition, "k=last");
    long.end(ABORT);
    set(&mut partition, &ONLY_REMOTE);
    let uploaded = bucket.wait_for_offsets(&partition.topic, 0, stable);
    assert!(uploaded.segments.len() > 2);
    short.end(COMMIT);
    wait_until_remote(&mut partition);

    let expected = ["yes", "yes", "yes", "yes", "yes", "yes", "last"];
    for max_bytes in [1, 300, i32::MAX] {
        assert_eq!(partition.committed_from(0, max_bytes), expected);
        assert_eq!(partition.committed_from(stable - 1, max_bytes), ["last"]);
    }
}

#[test]
fn offsets_are_found_by_time_and_the_tiered_positions_are_listed() {
    let bucket = BucketDir::create();
    let node = start(&bucket, &[SMALL_SEGMENTS]);
    let mut partition = node.new_partition(&[]);
    let positions = |partition: &mut Partition| {
        [EARLIEST, EARLIEST_LOCAL, LATEST_TIERED, EARLIEST_PENDING_UPLOAD]
            .map(|it| partition.list(it).offset.0)
    };
    let first_ms = now_ms() - 3_600_000;
    for number in 0..30 {
        let times_ms = [0, 7, 3].map(|delta_ms| first_ms + (number * 13 % 30) * 10 + delta_ms);
        partition.append(&timed_batch(Compression::ALL[number as usize % 5], &times_ms));
    }
    let search = |partition: &mut Partition| {
        let times_ms = (first_ms - 1..first_ms + 305).step_by(6).chain([MAX_TIMESTAMP]);
        Vec::from_iter(times_ms.map(|timestamp| partition.list(timestamp)))
    };
    let on_disk = search(&mut partition);
    assert_eq!(positions(&mut partition), [0, 0, -1, -1]);

    move_to_bucket(&mut partition);
    assert_eq!(search(&mut partition), on_disk);
    assert_eq!(positions(&mut partition), [0, 90, 89, 90]);
    assert_eq!(partition.list(LATEST_TIERED).leader_epoch.0, 0);
    assert_eq!(partition.trim(2), Ok(2));
    assert_eq!(partition.list(0).offset.0, 2);

    partition.set("remote.log.copy.disable", "true");
    partition.append(&timed_batch(Compression::None, &[first_ms + 999]));
    assert_eq!(positions(&mut partition), [2, 90, 89, 90]);
    for timestamp in [first_ms + 500, MAX_TIMESTAMP] {
        assert_eq!(partition.list(timestamp).offset.0, 90);
    }
}

#[test]
fn the_lag_of_a_group_counts_from_its_oldest_remote_record() {
    let bucket = BucketDir::create();
    let node = start(&bucket, &[]);
    let mut partition = node.new_partition(&[]);
    for age_hours in [3, 2, 1] {
        partition.put(age_hours * 3_600_000, "k=v");
    }
    move_to_bucket(&mut partition);
    node.group().commit(&partition.topic, &[(0, 1)]);
    let metrics = node.wait_for_metrics("the lag", |metrics| metrics.sum("raudal_group_lag_seconds") > 0.0);
    assert_eq!(metrics.sum("raudal_group_lag_records"), 2.0);
    assert_eq!(metrics.sum("raudal_group_lag_seconds") as i64 / 3600, 2);
    let described = node.run_json(&format!("topic describe {}", partition.topic.name));
    let offsets = ["start_offset", "local_start_offset", "uploaded_end_offset"];
    assert_eq!(
        offsets.map(|name| &described[0]["partitions"][0][name]),
        [0, 3, 3]
    );
}

#[test]
fn an_outage_gives_a_retriable_error_and_shows_in_the_metrics_and_the_doctor() {
    let bucket = BucketDir::create();
    let node = start(&bucket, &[]);
    let mut partition = node.new_partition(&[]);
    partition.put(60_000, "k=remote");
    move_to_bucket(&mut partition);
    bucket.set_down(true);
    let recent_ms = now_ms();
    partition.put(0, "k=local");

    let (found, bytes) = partition.fetch_in(5, &partition.fetch_request(0));
    assert_eq!(
        (found.error_code, bytes.len()),
        (ErrorCode::NOT_LEADER_OR_FOLLOWER, 0)
    );
    assert_eq!(partition.fetch(0), Err(STORAGE_ERROR));
    assert_eq!(partition.list(0).error_code, STORAGE_ERROR);
    assert_eq!(values(&partition.fetch(1).unwrap()), ["local"]);
    assert_eq!(
        (partition.start_offset(), partition.list(recent_ms).offset.0),
        (0, 1)
    );
    let metrics = node.wait_for_metrics("an upload to fail", |metrics| {
        metrics.sum("raudal_remote_upload_failures_total") > 0.0
            && metrics.sum("raudal_remote_upload_overdue_seconds") > 0.0
    });
    let backlog_bytes = partition.fetch(1).unwrap().len();
    assert_eq!(
        metrics.sum("raudal_remote_upload_backlog_bytes"),
        backlog_bytes as f64
    );
    assert!(metrics.sum("raudal_remote_read_failures_total") > 0.0);
    assert_eq!(metrics.sum("raudal_remote_damaged_reads_total"), 0.0);
    assert_eq!(
        node.doctor().figure("uploads-stalled", "backlog_bytes"),
        backlog_bytes as i64
    );

    bucket.set_down(false);
    assert_eq!(
        values(&wait_for("the store", || partition.fetch(0).ok()))[0],
        "remote"
    );
}

#[test]
fn an_object_store_that_hangs_holds_up_no_other_partition() {
    let bucket = BucketDir::create();
    let node = start(&bucket, &[]);
    let topic = node.topic(3, &[]);
    let mut partitions = [0, 1, 2].map(|index| node.partition(&topic, index));
    for partition in &mut partitions {
        partition.put(1000, "k=remote");
    }
    set(&mut partitions[0], &ONLY_REMOTE);
    partitions.iter_mut().for_each(wait_until_remote);
    partitions[0].set("local.retention.ms", "-2");
    // Opening a pipe that has no writer never returns.
    let path = object(&bucket, &topic, ObjectKind::Log);
    fs::remove_file(&path).unwrap();
    mkfifoat(CWD, &path, Mode::RWXU).unwrap();

    let mut connection = node.connect();
    let mut fetch = |positions: [(i32, i64); 2], meanwhile: &mut dyn FnMut()| {
        let request = FetchRequest {
            max_wait_ms: i32::MAX,
            min_bytes: 1,
            ..topic.fetch_request(positions)
        };
        connection.send(newest::<FetchRequest>(), &request, &[]);
        meanwhile();
        let response = connection.receive::<FetchRequest>();
        Vec::from_iter(
            connection
                .fetched(&response)
                .iter()
                .map(|(_, bytes)| values(bytes)),
        )
    };
    assert_eq!(fetch([(0, 0), (1, 0)], &mut || ()), [vec![], vec!["remote"]]);
    let mut append = || assert_eq!(partitions[2].put(0, "k=local"), 1);
    assert_eq!(fetch([(0, 0), (2, 1)], &mut append), [vec![], vec!["local"]]);

    let request = ListOffsetsRequest {
        timeout_ms: 1,
        ..partitions[0].list_request(0)
    };
    let listed = &connection.call(&request).topics[0].partitions[0];
    assert_eq!(listed.error_code, ErrorCode::REQUEST_TIMED_OUT);
}

#[test]
fn a_damaged_or_missing_object_is_named_and_never_served() {
    let bucket = BucketDir::create();
    let node = start(&bucket, &[]);
    // The first byte is part of the base offset, which a batch's own checksum does not cover.
    let flip: fn(&Path, &[u8]) = |path, good| fs::write(path, [&[1], &good[1..]].concat()).unwrap();
    let cut: fn(&Path, &[u8]) = |path, good| fs::write(path, &good[..good.len() - 1]).unwrap();
    let remove: fn(&Path, &[u8]) = |path, _| fs::remove_file(path).unwrap();
    let cases =
        [ObjectKind::Log, ObjectKind::Index].map(|kind| [flip, cut, remove].map(|damage| (kind, damage)));
    let damaged = cases.as_flattened().iter().map(|&(kind, damage)| {
        let mut partition = node.new_partition(&[]);
        partition.put(1000, "k=v");
        move_to_bucket(&mut partition);
        let path = object(&bucket, &partition.topic, kind);
        let good = fs::read(&path).unwrap();
        damage(&path, &good);
        assert_eq!(partition.fetch(0), Err(STORAGE_ERROR));
        let name = path.file_name().unwrap().to_str().unwrap();
        wait_for(name, || node.process.stderr().contains(name).then_some(()));
        fs::write(&path, good).unwrap();
        partition
    });
    for mut partition in Vec::from_iter(damaged) {
        assert_eq!(values(&wait_for("the repair", || partition.fetch(0).ok())), ["v"]);
    }
    assert!(node.metrics().sum("raudal_remote_damaged_reads_total") >= 6.0);
}

#[test]
fn many_partitions_are_read_through_a_small_cache_that_a_restart_empties() {
    let bucket = BucketDir::create();
    let cache = temp_dir();
    let flags = bucket.flags(&[PATIENT, "raudal.remote.segment.bytes=400000"]);
    let mut flags = Vec::from_iter(flags.iter().map(String::as_str));
    flags.extend([
        "--remote-cache-bytes",
        "1MiB",
        "--remote-cache-dir",
        cache.path().to_str().unwrap(),
    ]);
    let mut node = Node::start(1, &flags);
    let topic = node.topic(8, &[]);
    let mut partitions = Vec::from_iter((0..8).map(|index| node.partition(&topic, index)));
    for partition in &mut partitions {
        (0..6).for_each(|_| _ = partition.append(&bulky_batch(130_000)));
    }
    let expected = Vec::from_iter(partitions.iter_mut().map(Partition::read_all));
    set(&mut partitions[0], &ONLY_REMOTE);
    partitions.iter_mut().for_each(wait_until_remote);

    let mut connection = node.connect();
    let mut read = vec![Vec::new(); 8];
    wait_for("all records", || {
        let offsets = (0..).zip(read.iter().map(|bytes| headers(bytes).len() as i64));
        let response = connection.call(&FetchRequest {
            max_bytes: 300_000,
            ..topic.fetch_request(offsets)
        });
        let fetched = connection.fetched(&response);
        assert!(fetched.iter().map(|(_, bytes)| bytes.len()).sum::<usize>() <= 300_000);
        for (found, bytes) in fetched {
            read[found.partition_index as usize].extend(bytes);
        }
        // A file that is evicted during the listing is not counted, so that it is not counted beside its successor.
        let files = files_under(cache.path());
        let sizes = Vec::from_iter(
            files
                .iter()
                .map(|path| fs::metadata(path).map_or(0, |file| file.len())),
        );
        let kept = files.iter().zip(sizes).filter(|(path, _)| path.exists());
        assert!(kept.map(|(_, bytes)| bytes).sum::<u64>() <= 1 << 20);
        (read == expected).then_some(())
    });

    node.stop(Stop::Kill);
    let old_files = files_under(cache.path());
    assert!(!old_files.is_empty());
    node.start_again(1, &flags);
    assert!(node.partition(&topic, 7).read_all() == expected[7]);
    assert!(!old_files.iter().any(|path| path.exists()));
}

#[test]
fn a_follower_serves_remote_records_too() {
    let bucket = BucketDir::create();
    let cluster = bucket.start_cluster();
    let topic = cluster.topic_on(&[1, 2], &ONLY_REMOTE);
    let mut leader = cluster.leader(&topic);
    leader.put(1000, "k=a k=b");
    cluster[2].wait_for_first_local_offset(&topic, 2);
    let mut follower = cluster.replica(2, &topic);
    let bytes = wait_for("the records", || {
        follower.fetch(1).ok().filter(|bytes| !bytes.is_empty())
    });
    assert_eq!(values(&bytes), ["a", "b"]);
}
