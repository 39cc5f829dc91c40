//! `raudal backup restore`: what comes back, what is refused, and how an interrupted restore goes on.

use std::collections::BTreeSet;

use raudal::broker::api::backup::*;
use raudal::protocol::batch::Compression;
use raudal::protocol::ids::{LeaderEpoch, Offset, PartitionIndex, TopicIdPartition};
use raudal::protocol::wire::*;
use raudal::security::acl::{CLUSTER_NAME, Operation, ResourceType};
use raudal::security::listener::SaslMechanism;
use raudal::storage::log::fillers;

use crate::support::Generation::*;
use crate::support::*;

#[test]
fn one_node_restores_into_three_with_its_offsets_gaps_and_transactions() {
    let source = Node::start(
        1,
        &[FREQUENT_CLEANUP, &quick_group_flags(&[ONE_COORDINATOR])].concat(),
    );
    let mut compacted = source.compacted_partition(&[]);
    compacted.put(HOUR_MS, "k=old");
    compacted.put(HOUR_MS, "k=a j=old j=b");
    compacted.put(0, "roll=x");
    compacted.wait_for_offsets(&[1, 3, 4]);
    let mut trimmed = source.new_partition(&[]);
    trimmed.put(0, "k=no k=no");
    trimmed.put(0, "k=no k=a");
    let mut producer = source.transactional_producer(Older);
    producer.transact(&mut trimmed, "k=no", ABORT);
    producer.transact(&mut trimmed, "k=b", COMMIT);
    producer.write(&mut trimmed, "k=open");
    trimmed.put(0, "k=c");
    assert_eq!(trimmed.trim(3), Ok(3));
    let empty = source.topic(3, &[]);
    let mut group = source.group();
    let mut commit = group.commit_request(&compacted.topic, &[(0, 3)]);
    commit.topics[0].partitions[0].committed_metadata = Some("note".into());
    assert_eq!(group.commit_in(9, &commit), [OK]);
    group.commit(&trimmed.topic, &[(0, 1000)]);
    let backups = Backups::empty();
    backups.create(&source);

    let mut cluster = Cluster::of_three(2, &[]);
    backups.run("restore --replication-factor 3", Some(cluster.any()));
    let [compacted_copy, trimmed_copy] =
        [&compacted, &trimmed].map(|partition| cluster.any().topic_named(&partition.topic.name));
    assert_eq!(cluster.any().connect().describe(&empty.name).partitions.len(), 3);
    assert_eq!(cluster.leader(&compacted_copy).records(), compacted.records());
    let mut group = cluster.group(&group.id);
    assert_eq!(group.offsets(&trimmed_copy), [(0, 10)]);
    let committed = group.fetch(Some((&compacted_copy, &[0]))).topics[0]
        .partitions
        .remove(0);
    assert_eq!(
        (committed.committed_offset, committed.metadata),
        (Offset(3), Some("note".into()))
    );

    cluster.stop(cluster.state(&trimmed_copy).leader_id.0 % 1000, Stop::Kill);
    let mut copy = cluster.leader(&trimmed_copy);
    assert_eq!((copy.start_offset(), copy.stable_offset()), (3, 11));
    assert_eq!(copy.records()[..7], trimmed.records());
    // The first batch begins before the log start, and a consumer skips that record.
    assert_eq!(copy.committed_from(3, i32::MAX)[1..], ["a", "b", "c"]);
}

#[test]
fn settings_users_acls_and_quotas_come_back_and_replace_nothing() {
    let source = Node::with_sasl_and_acls(&["--set", "log.retention.ms=-1"]);
    let topic = source.topic(1, &[("segment.ms", "123456")]);
    let cluster = (resource_type::BROKER, "");
    let mut admin = source.connect();
    assert_eq!(
        admin.change(
            cluster,
            &[(config_operation::SET, "message.max.bytes", "2000000")]
        ),
        OK
    );
    admin.set_password("ann", "old secret");
    admin.set_password("bob", "old secret");
    admin.set_acls([acl("ann", (Operation::Read, ResourceType::Topic, &topic.name))]);
    source.run("user quota set ann --produce 1KiB", "");
    let backups = Backups::empty();
    backups.create(&source);

    let mut node = Node::with_sasl_and_acls(&[]);
    node.connect().set_password("bob", "new secret");
    backups.spawn("restore", Some(&node)).assert_succeeds();
    for words in ["acl list", "user list", "user quota list"] {
        assert_eq!(node.run(words, ""), source.run(words, ""));
    }
    let can_log_in = |user, password| {
        node.connect_without_login()
            .log_in(SaslMechanism::Plain, user, password)
            .is_ok()
    };
    assert!(can_log_in("ann", "old secret") && can_log_in("bob", "new secret"));
    node.stop(Stop::Kill);
    node.start_again(1, &["--ignore-acls"]);
    let restored = (resource_type::TOPIC, &*topic.name);
    node.connect().assert_setting(restored, "segment.ms", "123456", 1);
    node.connect().assert_setting(restored, "retention.ms", "-1", 1);
    node.connect()
        .assert_setting(restored, "max.message.bytes", "2000000", 3);
    backups
        .spawn("restore", Some(&node))
        .assert_fails_with(&["already has", &topic.name]);
}

#[test]
fn no_producer_id_is_used_again_after_a_restore() {
    let source = Node::start(1, &[]);
    let mut partition = source.new_partition(&[]);
    let old_id = source.connect().new_producer();
    partition.append(&sequenced_batch(old_id, 0, 0));
    let backups = Backups::empty();
    backups.create(&source);
    let later_id = source.connect().new_producer();

    // A live cluster has a producer with the same id, whose first batch must not count as a retry.
    let live = Node::start(1, &[]);
    assert_eq!(live.connect().new_producer(), old_id);
    let mut copy = backups.copy_of(&partition.topic, &live);
    assert_eq!(copy.producers(), Ok(vec![]));
    assert_ne!(headers(&copy.read_all())[0].producer_id, old_id);
    assert_eq!(copy.append(&sequenced_batch(old_id, 0, 0)), 2);

    // A client that came before the restore has made the shard reserve the ids that the old cluster used.
    let fresh = Node::start(1, &[]);
    fresh.connect().new_producer();
    backups.run("restore", Some(&fresh));
    assert!(fresh.connect().new_producer() > later_id);
}

#[test]
fn a_deleted_topic_comes_back_with_its_offsets_although_its_name_was_used_again() {
    let node = Node::for_groups(1, &[]);
    node.run("topic create t", "");
    node.run("produce t", "a\nb\n");
    let mut group = node.group();
    group.commit(&node.topic_named("t"), &[(0, 1)]);
    let backups = Backups::empty();
    let (id, _) = backups.create(&node);
    node.run("topic delete t", "");
    node.run("topic create t", "");
    node.run("produce t", "x\ny\nz\n");
    backups.create(&node);

    let restore = format!("restore --topic t --backup {id}");
    backups
        .spawn(&restore, Some(&node))
        .assert_fails_with(&["already has t", "--as"]);
    assert_eq!(
        backups.copy_of(&node.topic_named("t"), &node).committed(),
        ["x", "y", "z"]
    );
    node.run("topic delete t", "");
    backups.spawn(&restore, Some(&node)).assert_succeeds();
    assert_eq!(node.run(&format!("consume t --group {}", group.id), ""), "b\n");
}

#[test]
fn a_group_with_members_stops_the_restore_of_its_offsets() {
    let node = Node::for_groups(1, &[]);
    let [deleted, other] = [(); 2].map(|()| node.topic(1, &[]));
    let mut group = node.group();
    group.commit(&deleted, &[(0, 0)]);
    let backups = Backups::empty();
    backups.create(&node);
    node.run(&format!("topic delete {}", deleted.name), "");
    let _member = group.classic_consumer(&other).alone();

    let restore = format!("restore --topic {}", deleted.name);
    backups
        .spawn(&restore, Some(&node))
        .assert_fails_with(&[&group.id, "while it has members"]);
    backups
        .spawn(&format!("{restore} --no-offsets"), Some(&node))
        .assert_succeeds();
}

#[test]
fn an_interrupted_restore_stays_closed_and_resumes_after_a_crash() {
    let source = Node::for_transactions(1, &[]);
    let mut partition = source.new_partition(&[]);
    let mut producer = source.transactional_producer(Newer);
    let backups = Backups::empty();
    producer.write(&mut partition, "k=a");
    let (earlier, _) = backups.create(&source);
    producer.transact(&mut partition, "k=b", COMMIT);
    backups.create(&source);

    // The first request asks for the log's end, and the second carries the first segment, whose transaction is open.
    let (gate, mut node) = Gate::with_node(FREQUENT_CLEANUP);
    drop(gate.stop_at::<RestoreBatchesRequest>(2, || backups.spawn("restore", Some(&node))));
    let topic = node.topic_named(&partition.topic.name);
    let mut copy = node.restart_with_frequent_cleanup(Stop::Kill, &node.partition(&topic, 0));
    assert_eq!(copy.read_errors(), [ErrorCode::NOT_LEADER_OR_FOLLOWER; 3]);
    assert_eq!(
        copy.produce(&batch(&["no"])),
        Err(ErrorCode::NOT_LEADER_OR_FOLLOWER)
    );
    copy.set("retention.ms", "1");
    node.wait_for_cleanup();
    copy.set("retention.ms", "-1");

    let only = format!("restore --topic {}", topic.name);
    (backups.spawn(&format!("{only} --backup {earlier}"), Some(&node)))
        .assert_fails_with(&["another backup"]);
    (backups.spawn(&format!("{only} -c retention.ms=5"), Some(&node)))
        .assert_fails_with(&["another --config"]);
    (backups.spawn("prune --keep 1", None)).assert_fails_with(&["`raudal backup restore` is running"]);
    backups.run(
        &format!("{only} -c retention.ms=-1 --replication-factor 3"),
        Some(&node),
    );
    assert_eq!(copy.committed(), ["a", "b"]);
    assert_eq!(copy.put(0, "k=c"), 3);
}

#[test]
fn a_restore_does_not_resume_after_an_accepted_loss() {
    let (gate, mut node) = Gate::with_node(&[]);
    let mut partition = node.new_partition(&[]);
    partition.put(0, "k=a");
    let backups = Backups::empty();
    backups.create(&node);
    let restore = format!("restore --topic {} --as copy", partition.topic.name);
    drop(gate.stop_at::<RestoreBatchesRequest>(2, || backups.spawn(&restore, Some(&node))));
    let topic = node.topic_named("copy");
    node.stop(Stop::Terminate);
    empty_dir(&node.dir_of(&topic));
    node.start_again(1, &[]);
    node.wait_for_leader(&topic, -1);
    node.run("cluster accept-loss copy 0", "");
    (backups.spawn(&restore, Some(&node))).assert_fails_with(&["has lost records during the restore"]);
}

#[test]
fn a_node_takes_only_intact_batches_in_order_and_a_log_may_start_at_a_high_offset() {
    const START: i64 = 5_000_000_000;
    let (gate, node) = Gate::with_node(&[]);
    let mut partition = node.new_partition(&[]);
    partition.put(0, "k=unused");
    let backups = Backups::empty();
    backups.create(&node);
    // The test fills a topic that is being restored by itself. The restore then finds nothing left to send.
    let restore = format!("restore --topic {} --as high", partition.topic.name);
    let mut restore = gate.stop_at::<RestoreBatchesRequest>(0, || backups.spawn(&restore, Some(&node)));
    let topic = node.topic_named("high");
    let send = |batches: Vec<u8>| {
        let request = RestoreBatchesRequest {
            partition: TopicIdPartition {
                topic_id: topic.id,
                index: PartitionIndex(0),
            },
            batches: batches.into(),
            final_start: None,
        };
        node.connect().call(&request).error_code
    };
    let record = altered(&batch(&["a"]), |header, _| header.base_offset = Offset(START));
    assert_eq!(send(record.clone()), ErrorCode::OFFSET_OUT_OF_RANGE);
    assert_eq!(
        send(
            fillers(Offset(0), Offset(START), LeaderEpoch::NONE)
                .flat_map(|filler| filler.encode())
                .collect()
        ),
        OK
    );
    let all_but_one = &record[..record.len() - 1];
    assert_eq!(send(all_but_one.to_vec()), ErrorCode::INVALID_RECORD);
    assert_eq!(send([all_but_one, b"x"].concat()), ErrorCode::CORRUPT_MESSAGE);
    assert_eq!(send(record.repeat(2)), OK);
    gate.open();
    restore.assert_succeeds();
    let mut high = node.partition(&topic, 0);
    assert_eq!(high.trim(START), Ok(START));

    backups.create(&node);
    let mut copy = backups.copy_of(&topic, &node);
    assert_eq!((copy.start_offset(), copy.offsets()), (START, vec![START]));
}

#[test]
fn the_time_in_a_backup_does_not_count_towards_retention() {
    let mut node = Node::for_transactions(
        1,
        &["log.retention.check.interval.ms=50", "log.cleaner.backoff.ms=50"],
    );
    let mut partition = node.new_partition(&[("retention.ms", "-1")]);
    let old_ms = now_ms() - 2 * HOUR_MS - 30 * MINUTE_MS;
    partition.append(&timed_batch(Compression::None, &[old_ms]));
    partition.set("segment.ms", "60000");
    node.transactional_producer(Newer)
        .transact(&mut partition, "k=no", ABORT);
    let backups = Backups::empty();
    backups.create(&node);
    backups.move_cut_back(2 * HOUR_MS);
    let restore = format!(
        "restore --topic {} --as copy -c retention.ms={HOUR_MS}",
        partition.topic.name
    );
    backups.run(&restore, Some(&node));
    let mut copy = node.partition(&node.topic_named("copy"), 0);
    backups.create(&node);
    let mut copy_of_copy = backups.copy_of(&copy.topic, &node);
    node.wait_for_cleanup();
    assert_eq!([copy.start_offset(), copy_of_copy.start_offset()], [0, 0]);

    // The repair of an index opens the log again.
    node.stop(Stop::Terminate);
    flip_bit_on_disk(&node.files(&copy.topic, 0, ".txnindex")[0], 9);
    node.start_again(1, FREQUENT_CLEANUP);
    let mut copy = node.partition(&copy.topic, 0);
    let request = copy.committed_request(1);
    wait_for("the rebuilt index", || {
        (copy.fetch_with(&request).0.error_code == OK).then_some(())
    });
    node.wait_for_cleanup();
    assert_eq!(copy.start_offset(), 0);
    copy.set("retention.ms", &(20 * MINUTE_MS).to_string());
    copy.wait_for_start(1);
}

#[test]
fn the_requests_need_cluster_acls_and_reach_no_ordinary_topic() {
    let node = Node::with_sasl_and_acls(&[]);
    let topic = node.topic(1, &[]);
    let mut user = node.connect_as("ann");
    let restore = RestoreBatchesRequest {
        partition: TopicIdPartition {
            topic_id: topic.id,
            index: PartitionIndex(0),
        },
        batches: batch(&["a"]).into(),
        final_start: None,
    };
    let mut allowed_with = |operations: &[Operation]| {
        let on_cluster = |&operation| acl("ann", (operation, ResourceType::Cluster, CLUSTER_NAME));
        node.connect().set_acls(operations.iter().map(on_cluster));
        let described = user.call(&DescribeForBackupRequest {
            includes_access: true,
        });
        assert_eq!(
            described.cluster.access.credentials.is_empty(),
            described.error_code.is_error()
        );
        [
            described.error_code,
            user.call(&HoldCommitsRequest::default()).error_code,
            user.call(&ExportOffsetsRequest::default()).error_code,
            user.call(&PauseCleanupRequest::default()).error_code,
            user.call(&ExportShareStateRequest::default()).error_code,
            user.call(&RestoreShareStateRequest::default()).error_code,
            user.call(&restore).error_code,
            user.call(&RestoreMetadataRequest::default()).error_code,
        ]
        .map(|code| code != ErrorCode::CLUSTER_AUTHORIZATION_FAILED)
    };
    assert_eq!(
        allowed_with(&[Operation::Alter, Operation::AlterConfigs]),
        [false; 8]
    );
    assert_eq!(
        allowed_with(&[Operation::ClusterAction]),
        [true, true, true, true, true, false, false, false]
    );
    assert_eq!(
        allowed_with(&[Operation::ClusterAction, Operation::Alter]),
        [true; 8]
    );
    assert_eq!(user.call(&restore).error_code, ErrorCode::INVALID_REQUEST);
    assert_eq!(node.partition(&topic, 0).end_offset(), 0);

    let listed = user.call_in(0, &ApiVersionsRequest::default()).api_keys;
    let keys = BTreeSet::from_iter(listed.iter().map(|api| api.api_key));
    assert!(
        keys.last()
            .is_some_and(|&key| key < DescribeForBackupRequest::KEY)
    );
}

#[test]
fn a_tiered_topic_is_backed_up_from_its_bucket_and_is_tiered_again() {
    let bucket = BucketDir::create();
    let node = bucket.start_node(&[]);
    let mut partition = node.new_partition(&ONLY_REMOTE);
    partition.put(0, "k=no");
    partition.put(0, "k=a k=b");
    assert_eq!(partition.trim(1), Ok(1));
    wait_for("the records to leave the disk", || {
        (partition.list(special_timestamp::EARLIEST_LOCAL).offset == Offset(3)).then_some(())
    });
    let backups = Backups::empty();
    backups.create(&node);
    let mut copy = backups.copy_of(&partition.topic, &node);
    wait_for("the copy to leave the disk", || {
        (copy.list(special_timestamp::EARLIEST_LOCAL).offset == Offset(3)).then_some(())
    });
    assert_eq!(copy.records(), partition.records());

    let untiered = Node::start(1, &[]);
    (backups.spawn("restore", Some(&untiered))).assert_fails_with(&["--object-store"]);
    backups.run("restore -c remote.storage.enable=false", Some(&untiered));
    let mut copy = untiered.partition(&untiered.topic_named(&partition.topic.name), 0);
    assert_eq!(copy.records(), partition.records());
}
