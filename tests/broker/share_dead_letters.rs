//! Dead letters: their content, and that no record is given up before its dead letter is written.

use raudal::protocol::batch::Compression;
use raudal::protocol::ids::BrokerId;
use raudal::protocol::wire::acknowledge_type::*;
use raudal::protocol::wire::*;

use crate::support::*;

const ONE_GROUP_COORDINATOR: &str = "offsets.topic.num.partitions=1";
const NAME: &str = "dlq.jobs";
const TOPIC: (&str, &str) = ("errors.deadletterqueue.topic.name", NAME);
const COPY: (&str, &str) = ("errors.deadletterqueue.copy.record.enable", "true");
const ENABLE: (&str, &str) = ("errors.deadletterqueue.group.enable", "true");

fn dead_letter_topic(configs: &[(&str, &str)]) -> NewTopic {
    NewTopic {
        name: NAME.into(),
        ..new_topic(1, configs)
    }
}

fn create_on(cluster: &Cluster, replicas: &[i32]) -> Partition {
    let assignments = vec![ReplicaAssignment {
        partition_index: 0,
        broker_ids: replicas.iter().copied().map(BrokerId).collect(),
    }];
    cluster.leader(&cluster.create(NewTopic {
        num_partitions: -1,
        replication_factor: -1,
        assignments,
        ..dead_letter_topic(&[ENABLE])
    }))
}

/// Creates a group that copies its dead letters, and waits until every node knows that.
fn copying_queue(cluster: &Cluster, topic: &Topic) -> Group {
    let group = cluster.group("workers").into_queue(topic, &[TOPIC, COPY]);
    cluster.wait_for_all("the group's settings", |connection| {
        let copies = connection.described((resource_type::GROUP, &group.id), COPY.0);
        copies.is_some_and(|found| found.value.as_deref() == Some(COPY.1))
    });
    group
}

/// Has a new member of the group acquire the record at offset 0, and reject it.
#[track_caller]
fn reject_first(group: &Group, partition: Partition) {
    let mut consumer = group.share_consumer(partition);
    assert_eq!(consumer.wait_and_take(1), [(0, 0, 1)]);
    assert_eq!(consumer.acknowledge(&[(0, 0, REJECT)]), OK);
}

fn create(node: &Node, configs: &[(&str, &str)]) -> Partition {
    assert_eq!(node.connect().create(dead_letter_topic(configs)).error_code, OK);
    find(node)
}

fn find(node: &Node) -> Partition {
    let id = node.connect().describe(NAME).topic_id;
    node.partition(
        &Topic {
            name: NAME.into(),
            id,
        },
        0,
    )
}

/// Waits until the group's start offset is `end`.
#[track_caller]
fn wait_until_done(group: &mut Group, end: i64) {
    wait_for("the records to be done", || {
        (group.share_offsets()[0].1 == end).then_some(())
    });
}

/// Returns the dead letters without the repeats that a late reply causes.
fn distinct(dead_letters: &mut Partition) -> Vec<StoredRecord> {
    let mut seen = std::collections::BTreeSet::new();
    let mut records = dead_letters.records();
    records.retain(|record| seen.insert(record.headers.clone()));
    records
}

/// Returns each dead letter's source offset and value, as `OFFSET=VALUE`.
fn summary(dead_letters: &mut Partition) -> Vec<String> {
    let line = |record: StoredRecord| {
        let (_, offset) = record
            .headers
            .iter()
            .find(|it| it.0 == "__dlq.errors.offset")
            .unwrap();
        format!(
            "{}={}",
            offset.as_ref().unwrap(),
            record.value.unwrap_or_default()
        )
    };
    distinct(dead_letters).into_iter().map(line).collect()
}

#[test]
fn rejected_and_exhausted_records_arrive_with_kafkas_headers_on_another_shard() {
    let auto_create = "errors.deadletterqueue.auto.create.topics.enable=true";
    let node = Node::for_groups(2, &[ONE_GROUP_COORDINATOR, auto_create]);
    let topic = node.topic(2, &[]);
    let mut group = node.group();
    for (name, value) in [TOPIC, ("share.delivery.count.limit", "2")] {
        group.set(name, value);
    }
    assert_eq!(group.alter_share_offsets(&topic, &[(0, 0), (1, 0)]), OK);
    let headers = |index: i32, offset: &str, count: &str, message: &str, group: &Group| {
        let names = [
            "topic",
            "partition",
            "offset",
            "group",
            "delivery.count",
            "message",
        ];
        let values = [&topic.name, &index.to_string(), offset, &group.id, count, message];
        Vec::from_iter(
            (names.iter().zip(values))
                .map(|(name, value)| (format!("__dlq.errors.{name}"), Some(value.to_owned()))),
        )
    };
    // The two partitions are on different shards, so one of them is not on the dead-letter partition's.
    let [mut first, mut second] = [0, 1].map(|index| group.share_consumer(node.partition(&topic, index)));
    first.partition.put(0, "a=1");
    assert_eq!(first.take(1), [(0, 0, 1)]);
    assert_eq!(first.acknowledge(&[(0, 0, REJECT)]), OK);
    wait_until_done(&mut group, 1);

    group.set(COPY.0, COPY.1);
    second
        .partition
        .append(&keyed_batch(Compression::Zstd, now_ms(), "a=1 b=2 c=3"));
    assert_eq!(second.take(3), [(0, 2, 1)]);
    second.piggyback(&[(0, 0, ACCEPT), (1, 1, RELEASE), (2, 2, ACCEPT)]);
    assert_eq!(second.take(3), [(1, 1, 2)]);
    drop(second);
    wait_for("the second dead letter", || {
        (group.share_offsets()[1].1 == 3).then_some(())
    });

    let [rejected, exhausted] = distinct(&mut find(&node)).try_into().unwrap();
    assert_eq!((rejected.key, rejected.value), (None, None));
    assert_eq!(
        rejected.headers,
        headers(0, "0", "1", "Offset rejected by client.", &group)
    );
    assert_eq!(
        (exhausted.key, exhausted.value),
        (Some("b".into()), Some("2".into()))
    );
    assert_eq!(
        exhausted.headers[..2],
        [("word".into(), Some("b=2".into())), ("null".into(), None)]
    );
    let message = "Offset delivery count exceeded the threshold.";
    assert_eq!(exhausted.headers[2..], headers(1, "1", "2", message, &group));
}

#[test]
fn a_record_waits_for_a_usable_topic_through_a_crash_and_outlasts_retention_and_compaction() {
    let flags = [FREQUENT_CLEANUP, &quick_group_flags(&[ONE_GROUP_COORDINATOR])].concat();
    let mut node = Node::start(1, &flags);
    let mut partition = node.new_partition(&[("segment.bytes", "1048576")]);
    let group = node.queue(&partition.topic, &[TOPIC, COPY]);
    partition.put(HOUR_MS, "a=first a=second");
    let mut consumer = group.share_consumer(node.partition(&partition.topic, 0));
    assert_eq!(consumer.take(2), [(0, 1, 1)]);
    assert_eq!(consumer.acknowledge(&[(0, 0, REJECT), (1, 1, ACCEPT)]), OK);

    node.stop(Stop::Kill);
    node.start_again(1, &flags);
    let mut group = node.group_named(&group.id);
    let mut partition = node.partition(&partition.topic, 0);
    for (name, value) in [
        ("segment.ms", "60000"),
        ("min.cleanable.dirty.ratio", "0"),
        ("cleanup.policy", "compact,delete"),
    ] {
        partition.set(name, value);
    }
    partition.put(0, "b=rolls");
    partition.set("retention.ms", "1");
    let mut dead_letters = create(&node, &[]);
    node.wait_for_cleanup();
    assert_eq!(
        (partition.offsets(), dead_letters.end_offset()),
        (vec![0, 1, 2], 0)
    );
    assert_eq!(group.share_offsets()[0].1, 0);

    dead_letters.set(ENABLE.0, ENABLE.1);
    partition.wait_for_start(3);
    assert_eq!(summary(&mut dead_letters), ["0=first"]);
}

#[test]
fn many_and_oversized_dead_letters_arrive_and_a_deleted_record_leaves_its_headers() {
    let node = Node::for_groups(1, &[ONE_GROUP_COORDINATOR]);
    let mut dead_letters = create(&node, &[ENABLE, ("max.message.bytes", "2000")]);
    let mut partition = node.new_partition(&[]);
    let mut group = node.queue(&partition.topic, &[TOPIC, COPY]);
    let large = "x".repeat(5000);
    let mut expected = vec!["deleted".to_owned(), large];
    expected.extend((2..40).map(|offset| offset.to_string()));
    for values in expected.chunks(7) {
        partition.append(&batch(&Vec::from_iter(values.iter().map(String::as_str))));
    }
    let mut consumer = group.share_consumer(node.partition(&partition.topic, 0));
    assert_eq!(consumer.take(40), [(0, 39, 1)]);
    assert_eq!(partition.trim(1), Ok(1));
    expected[0].clear();
    assert_eq!(consumer.acknowledge(&[(0, 39, REJECT)]), OK);
    wait_until_done(&mut group, 40);
    let expected = (0..)
        .zip(expected)
        .map(|(offset, value): (i32, _)| format!("{offset}={value}"));
    assert_eq!(summary(&mut dead_letters), Vec::from_iter(expected));
    let batches = headers(&dead_letters.read_all());
    assert!(
        batches
            .iter()
            .all(|it| it.size_bytes <= 2000 || it.record_count == 1)
    );
}

#[test]
fn a_topic_without_the_prefix_gets_nothing_and_clearing_the_setting_lets_the_group_go_on() {
    let node = Node::for_groups(1, &[ONE_GROUP_COORDINATOR]);
    let mut other = node.new_partition(&[ENABLE]);
    let mut partition = node.new_partition(&[]);
    let mut group = node.queue(&partition.topic, &[(TOPIC.0, &other.topic.name)]);
    partition.append(&batch(&["job"]));
    reject_first(&group, partition);
    node.wait_for_log("must start with \"dlq.\"");
    group.set(TOPIC.0, "");
    wait_until_done(&mut group, 1);
    assert_eq!(other.end_offset(), 0);
}

#[test]
fn records_in_the_object_store_are_delivered_and_copied() {
    let bucket = BucketDir::create();
    let node = bucket.start_node(&[ONE_GROUP_COORDINATOR]);
    let mut dead_letters = create(&node, &[ENABLE]);
    let mut partition = node.new_partition(&[]);
    partition.append(&batch(&["a", "b", "c"]));
    partition.append(&batch(&["d"]));
    ONLY_REMOTE
        .iter()
        .for_each(|(name, value)| partition.set(name, value));
    wait_for("the local segments to go", || {
        (partition.list(special_timestamp::EARLIEST_LOCAL).offset.0 == 4).then_some(())
    });
    let mut group = node.queue(&partition.topic, &[TOPIC, COPY]);
    let mut consumer = group.share_consumer(partition);
    assert_eq!(consumer.wait_and_take(1), [(0, 0, 1)]);
    (consumer.request.max_records, consumer.request.max_wait_ms) = (500, FOREVER_MS);
    let fetched = consumer.fetch();
    assert_eq!(acquired(&fetched), [(1, 3, 1)]);
    assert_eq!(values(consumer.batches(&fetched)), ["a", "b", "c", "d"]);
    assert_eq!(consumer.acknowledge(&[(0, 1, ACCEPT), (2, 3, REJECT)]), OK);
    wait_until_done(&mut group, 4);
    assert_eq!(summary(&mut dead_letters), ["2=c", "3=d"]);
}

#[test]
fn a_follower_keeps_acknowledgements_and_expired_records_and_writes_the_dead_letters_as_the_new_leader() {
    let mut cluster = Cluster::of_three(1, &[ONE_GROUP_COORDINATOR, "log.retention.check.interval.ms=50"]);
    let [controller, leader, heir] = cluster.roles();
    let topic = cluster.topic_on(&[leader, heir, controller], &[("segment.ms", "60000")]);
    let mut partition = cluster.leader(&topic);
    for (age_ms, records) in [(3 * HOUR_MS, "k=a"), (2 * HOUR_MS, "k=b"), (0, "k=c k=d")] {
        partition.put(age_ms, records);
    }
    let group = copying_queue(&cluster, &topic);
    let refused = group.share_consumer(cluster.replica(heir, &topic)).fetch();
    assert_eq!(
        (refused.error_code, refused.current_leader.leader_id.0),
        (ErrorCode::NOT_LEADER_OR_FOLLOWER, leader)
    );
    let mut consumer = group.share_consumer(partition);
    for segment in [(0, 0, 1), (1, 1, 1), (2, 3, 1)] {
        assert_eq!(consumer.wait_and_take(4), [segment]);
    }
    assert_eq!(
        consumer.acknowledge(&[(0, 0, ACCEPT), (1, 1, REJECT), (2, 2, RELEASE)]),
        OK
    );
    // The first two segments expire together, and the second has the rejected record.
    consumer.partition.set("retention.ms", &HOUR_MS.to_string());
    for follower in [heir, controller] {
        cluster[follower].wait_for_first_local_offset(&topic, 1);
    }

    cluster.stop(leader, Stop::Kill);
    let mut partition = cluster.leader(&topic);
    let other = if cluster.state(&topic).leader_id.0 == heir {
        controller
    } else {
        heir
    };
    let mut dead_letters = create_on(&cluster, &[other]);
    wait_for("the dead letter", || {
        (dead_letters.end_offset() > 0).then_some(())
    });
    assert_eq!(summary(&mut dead_letters)[0], "1=b");
    partition.wait_for_end(4);
    assert_eq!(
        group.share_consumer(partition).wait_and_take(4),
        [(2, 2, 2), (3, 3, 1)]
    );
}

#[test]
fn a_record_in_the_object_store_outlasts_retention_until_its_dead_letter_is_written() {
    let bucket = BucketDir::create();
    let node = bucket.start_node(&[ONE_GROUP_COORDINATOR]);
    let mut partition = node.new_partition(&ONLY_REMOTE);
    let topic = partition.topic.clone();
    for (end, record) in [(1, "k=a"), (2, "k=b")] {
        partition.put(HOUR_MS, record);
        bucket.wait_for_offsets(&topic, 0, end);
    }
    node.wait_for_first_local_offset(&topic, 2);
    let mut consumer = node
        .queue(&topic, &[TOPIC, COPY])
        .share_consumer(node.partition(&topic, 0));
    for (offset, outcome) in [(0, ACCEPT), (1, REJECT)] {
        assert_eq!(consumer.wait_and_take(1), [(offset, offset, 1)]);
        assert_eq!(consumer.acknowledge(&[(offset, offset, outcome)]), OK);
    }

    partition.set("retention.ms", "1");
    bucket.wait_for_offsets(&topic, 1, 2);

    let mut dead_letters = create(&node, &[ENABLE]);
    partition.wait_for_start(2);
    assert_eq!(summary(&mut dead_letters), ["1=b"]);
}

#[test]
fn a_dead_letter_whose_commit_is_slow_is_appended_once() {
    let mut cluster = Cluster::of_three(1, &[ONE_GROUP_COORDINATOR, "broker.session.timeout.ms=60000"]);
    let [_, leader, follower] = cluster.roles();
    // One shard leads both topics, so no reply can get lost and cause a repeat.
    let topic = cluster.topic_on(&[leader], &[]);
    let mut dead_letters = create_on(&cluster, &[leader, follower]);
    let mut partition = cluster.leader(&topic);
    partition.append(&batch(&["job"]));
    let group = copying_queue(&cluster, &topic);
    cluster.pause(follower);
    reject_first(&group, partition);

    // This fetch gets nothing, and lasts longer than one request to write dead letters may.
    let request = FetchRequest {
        min_bytes: 1,
        max_wait_ms: 3000,
        ..dead_letters.fetch_request(0)
    };
    assert!(dead_letters.fetch_with(&request).1.is_empty());
    cluster.resume(follower);

    wait_until_done(&mut cluster.group("workers"), 1);
    assert_eq!(dead_letters.end_offset(), 1);
}

#[test]
fn offsets_cannot_be_reset_or_deleted_while_dead_letters_wait() {
    let node = Node::for_groups(1, &[ONE_GROUP_COORDINATOR]);
    let topic = node.topic(2, &[]);
    let mut group = node.queue(&topic, &[TOPIC]);
    node.partition(&topic, 0).append(&batch(&["job"]));
    reject_first(&group, node.partition(&topic, 0));

    assert_eq!(
        group.alter_share_offsets(&topic, &[(0, 1)]),
        ErrorCode::POLICY_VIOLATION
    );
    assert_eq!(group.delete_share_offsets(&topic), ErrorCode::POLICY_VIOLATION);
    (node.spawn(&format!("group delete {}", group.id), "")).assert_fails_with(&["not written yet", TOPIC.0]);
    assert_eq!(group.alter_share_offsets(&topic, &[(1, 0)]), OK);

    group.set(TOPIC.0, "");
    wait_until_done(&mut group, 1);
    assert_eq!(group.delete(), OK);
}

#[test]
fn a_leader_that_was_offline_writes_its_dead_letters_before_it_resets_the_group() {
    let mut cluster = Cluster::of_three(1, &[ONE_GROUP_COORDINATOR, "offsets.commit.timeout.ms=500"]);
    let coordinator = cluster.group("workers").broker.0;
    let away = (1..=3)
        .rfind(|&id| id != coordinator && id != cluster.controller())
        .unwrap();
    let [topic, unread] = [(); 2].map(|()| cluster.topic_on(&[away], &[]));
    cluster.leader(&topic).append(&batch(&["a", "b"]));
    reject_first(&copying_queue(&cluster, &topic), cluster.leader(&topic));
    cluster.stop(away, Stop::Terminate);
    for (topic, start) in [(&topic, 2), (&unread, 0)] {
        wait_for("the reset", || {
            (cluster.group("workers").alter_share_offsets(topic, &[(0, start)]) == OK).then_some(())
        });
    }

    // The leader gets both resets together. The lag of a partition is -1 until it has been reset.
    cluster.start(&[away]);
    let wait_for_lags = |lags: [i64; 2]| {
        wait_for(&format!("the lags {lags:?}"), || {
            let offsets = sorted(cluster.group("workers").share_offsets());
            (offsets == [(0, 0, lags[0]), (0, 2, lags[1])]).then_some(())
        })
    };
    wait_for_lags([0, -1]);
    let mut dead_letters = create_on(&cluster, &[coordinator]);
    wait_for_lags([0, 0]);
    assert_eq!(summary(&mut dead_letters), ["0=a"]);
}
