//! The audit trail: which changes it records, who may read it, and what it survives.

use raudal::broker::api::DescribeAuditRequest;
use raudal::protocol::wire::*;
use raudal::security::acl::{CLUSTER_NAME, Operation, ResourceType};
use serde_json::{Value, json};

use crate::support::*;

/// Returns one line for each entry that `raudal audit` prints with `flags`, without the topic's random id.
#[track_caller]
pub fn trail(node: &Node, flags: &str) -> Vec<String> {
    let text = |value: &Value| value.as_str().unwrap_or("-").to_owned();
    let line = |entry: &Value| {
        let fields = entry["changes"].as_array().unwrap().iter();
        let fields = fields
            .filter(|it| it["name"] != "id")
            .map(|it| format!("{} {}>{}", text(&it["name"]), text(&it["old"]), text(&it["new"])));
        let [action, kind, name] = ["action", "kind", "name"].map(|key| text(&entry[key]));
        let failure = entry["failure"].as_str().map(str::to_owned);
        let details = Vec::from_iter(fields.chain(failure)).join("; ");
        format!("{action} {kind} {name}: {details}")
    };
    let entries = node.run_json(format!("audit {flags}").trim_end());
    entries.iter().map(line).collect()
}

/// Returns the last id in the trail as one node has it.
fn last_id(connection: &mut Connection) -> u64 {
    let entries = connection.call(&DescribeAuditRequest::default()).entries;
    entries.first().map_or(0, |entry| entry.id)
}

#[test]
fn each_change_is_recorded_with_its_values_and_no_secret_and_survives_a_crash() {
    let mut node = Node::with_sasl_and_acls(&[]);
    node.run("topic create t -p 1 -c retention.ms=1d", "");
    node.run("produce t", "a\nb\nc\n");
    node.run("user set ann --mechanism scram-sha-256", "first secret");
    node.run("user set ann --mechanism scram-sha-256", "second secret");
    for words in [
        "config set --topic t retention.ms=2d segment.ms=1h",
        "config set --topic t retention.ms=2d",
        "config unset --topic t segment.ms",
        "config set --cluster log.retention.ms=1000",
        "config set --node 1 log.retention.ms=2000",
        "quota set ann --produce 1000",
        "quota unset ann",
        "acl add -p ann -t t -o read",
        "acl remove -p ann -t t -o read",
        "user delete ann",
        "group reset-offsets g -t t --to latest --create",
        "group reset-offsets g -t t --to 1 --dry-run",
        "group reset-offsets g -t t --to 1",
        "group delete g",
    ] {
        node.run(words, "");
    }
    let mut partition = node.partition(&node.topic_named("t"), 0);
    let trimmed = [2, 2, 99].map(|offset| partition.trim(offset));
    assert_eq!(trimmed, [Ok(2), Ok(2), Err(ErrorCode::OFFSET_OUT_OF_RANGE)]);
    assert!(
        node.spawn("topic add-partitions t --total 2", "")
            .wait()
            .success()
    );
    node.spawn("topic create t", "").assert_fails_with(&["exists"]);
    node.run("topic delete t", "");

    let acl = |action: &str, form: fn(&str) -> String| {
        let names = [
            "host",
            "operation",
            "pattern type",
            "permission",
            "principal",
            "resource type",
        ];
        let values = ["*", "READ", "LITERAL", "ALLOW", "User:ann", "TOPIC"];
        let fields = (names.iter().zip(values)).map(|(name, value)| format!("{name} {}", form(value)));
        format!("{action} acl t: {}", Vec::from_iter(fields).join("; "))
    };
    let expected = [
        "create topic t: partitions ->1; replication factor ->1; retention.ms ->86400000",
        "create user ann: SCRAM-SHA-256 ->password, 4096 iterations",
        "alter user ann: SCRAM-SHA-256 password, 4096 iterations>new password, 4096 iterations",
        "alter topic t: retention.ms 86400000>172800000; segment.ms ->3600000",
        "alter topic t: segment.ms 3600000>-",
        "alter cluster : log.retention.ms ->1000",
        "alter node 1: log.retention.ms ->2000",
        "create quota user=ann: producer_byte_rate ->1000",
        "delete quota user=ann: producer_byte_rate 1000>-",
        &acl("create", |value| format!("->{value}")),
        &acl("delete", |value| format!("{value}>-")),
        "delete user ann: SCRAM-SHA-256 password, 4096 iterations>-",
        "reset-offsets group g: t-0 ->3",
        "reset-offsets group g: t-0 3>1",
        "delete group g: t-0 1>-",
        "delete-records topic t: partition 0 start offset 0>2",
        "alter topic t: partitions 1>2",
        "delete topic t: partitions 2>-; replication factor 1>-; retention.ms 172800000>-",
    ];
    assert_eq!(trail(&node, ""), expected);
    assert_eq!(
        node.logged::<usize>(" audit ", "id"),
        Vec::from_iter(1..=expected.len())
    );
    node.wait_for_log(
        "principal=\"User:ANONYMOUS\" address=\"127.0.0.1\" client_id=\"raudal\" request=\"IncrementalAlterConfigs\" \
         action=\"alter\" kind=\"topic\" name=\"t\" changes=\"segment.ms: 3600000 -> unset\"",
    );

    node.restart(Stop::Kill);
    assert_eq!(trail(&node, ""), expected);
    assert!(!node.process.stderr().contains(" audit "));
}

#[test]
fn an_entry_names_its_user_and_only_a_user_with_both_acls_reads_it() {
    let node = Node::with_sasl_and_acls(&[]);
    let mut ann = node.connect_as("ann");
    let on_cluster = |operation| acl("ann", (operation, ResourceType::Cluster, CLUSTER_NAME));
    let [describe, describe_configs] = [Operation::Describe, Operation::DescribeConfigs];
    for (operations, is_allowed) in [
        (&[describe][..], false),
        (&[describe_configs], false),
        (&[describe, describe_configs, Operation::Create], true),
    ] {
        node.connect()
            .set_acls(operations.iter().copied().map(on_cluster));
        let response = ann.call(&DescribeAuditRequest::default());
        assert_eq!(
            [response.error_code == OK, !response.entries.is_empty()],
            [is_allowed; 2]
        );
    }

    let start_ms = now_ms();
    let name = ann.create(new_topic(1, &[])).name;
    let end_ms = now_ms() + 1;
    let [entry] = &node.run_json("audit --by ann")[..] else {
        panic!("ann has made one change");
    };
    let origin = ["principal", "address", "client_id", "request", "name"].map(|key| entry[key].clone());
    assert_eq!(
        json!(origin),
        json!(["User:ann", "127.0.0.1", "test", "CreateTopics", name])
    );
    let text = node.run("audit -n 1", "");
    let expected = format!("Z  create topic {name}  by User:ann at 127.0.0.1\n    id: ");
    assert!(
        text.contains(&expected) && text.ends_with("\n    replication factor: 1\n"),
        "{text}"
    );
    for (flags, count) in [
        (format!("--by User:ann --since {start_ms} --until {end_ms}"), 1),
        (format!("--since {end_ms}"), 0),
        (format!("--by ann --until {start_ms}"), 0),
        (format!("--name {name}"), 1),
        ("--kind user,topic".into(), 3),
        ("--kind ACL --action delete".into(), 2),
        ("--kind acl --limit 3".into(), 3),
    ] {
        assert_eq!(trail(&node, &flags).len(), count, "{flags}");
    }
    assert_eq!(node.run("audit --by bob", ""), "No changes.\n");
    node.spawn("audit --kind topics", "")
        .assert_fails_with(&["possible values"]);
}

#[test]
fn a_consumer_leaves_at_most_one_entry_and_a_reset_by_any_client_leaves_one() {
    let node = Node::for_groups(1, &[]);
    let topic = node.topic(1, &[]);
    let name = &topic.name;
    let mut assigning = node.group_named("assigning");
    (1..=20).for_each(|offset| assigning.commit(&topic, &[(0, offset)]));
    let mut subscribing = node.group_named("subscribing");
    let mut member = subscribing.classic_consumer(&topic).alone();
    for offset in [9, 5] {
        assert_eq!(subscribing.commit_as(member.identity(), &topic, offset), OK);
    }
    assert_eq!(
        subscribing.commit_as(("", -1), &topic, 0),
        ErrorCode::UNKNOWN_MEMBER_ID
    );
    assert_eq!(subscribing.delete(), ErrorCode::NON_EMPTY_GROUP);
    assert_eq!(member.leave(), OK);
    let first = format!("commit-offsets group assigning: {name}-0 ->1");
    assert_eq!(trail(&node, "--kind group"), [first.as_str()]);

    assigning.commit(&topic, &[(0, 7)]);
    (30..40).for_each(|offset| subscribing.commit(&topic, &[(0, offset)]));
    assert_eq!(subscribing.classic_consumer(&topic).alone().leave(), OK);
    subscribing.commit(&topic, &[(0, 50)]);
    assert_eq!(subscribing.delete_offsets(&topic, &[0]), Ok(vec![OK]));
    assert_eq!(
        trail(&node, "--kind group"),
        [
            first,
            format!("reset-offsets group assigning: {name}-0 20>7"),
            format!("reset-offsets group subscribing: {name}-0 5>30"),
            format!("reset-offsets group subscribing: {name}-0 39>50"),
            format!("delete-offsets group subscribing: {name}-0 50>-"),
        ]
    );

    // Two consumers that fight over a partition rewind it again and again.
    let start = std::time::Instant::now();
    (0..30).for_each(|round| assigning.commit(&topic, &[(0, 100 - round)]));
    let count = trail(&node, "--name assigning --action reset-offsets").len() as u64;
    assert!(
        (2..=10 * (start.elapsed().as_secs() / 30 + 1)).contains(&count),
        "{count}"
    );
}

#[test]
fn a_tool_of_any_name_is_recorded_when_it_moves_a_group_that_never_had_members() {
    let node = Node::for_groups(1, &[]);
    let topic = node.topic(1, &[]);
    let name = &topic.name;
    // A script connects for each change, and a console stays connected and looks at the group first.
    let start = std::time::Instant::now();
    node.group_named("g").commit(&topic, &[(0, 1)]);
    node.group_named("g").commit(&topic, &[(0, 2)]);
    let mut console = node.group_named("g");
    console.describe();
    console.commit(&topic, &[(0, 3)]);
    console.describe_consumers();
    console.commit(&topic, &[(0, 4)]);
    assert_eq!(
        trail(&node, "--kind group"),
        [
            format!("commit-offsets group g: {name}-0 ->1"),
            format!("commit-offsets group g: {name}-0 1>2"),
            format!("reset-offsets group g: {name}-0 2>3"),
            format!("reset-offsets group g: {name}-0 3>4"),
        ]
    );

    // A consumer that connects for each commit is limited, and a tool that resets many groups is not.
    for offset in 10..40 {
        node.group_named("g").commit(&topic, &[(0, offset)]);
        console.id = format!("bulk-{offset}");
        wait_for("the coordinator to load", || {
            (console.fetch(None).error_code == OK).then_some(())
        });
        console.commit(&topic, &[(0, 0)]);
    }
    let count = trail(&node, "--action commit-offsets").len() as u64;
    assert!(
        (10..=10 * (start.elapsed().as_secs() / 60 + 1)).contains(&count),
        "{count}"
    );
    assert_eq!(trail(&node, "--action reset-offsets").len(), 32);
}

#[test]
fn an_offset_that_is_refused_for_its_size_is_in_no_entry() {
    let node = Node::for_groups(1, &[]);
    let topic = node.topic(2, &[]);
    let mut tool = node.group_named("g");
    let too_large = ErrorCode::OFFSET_METADATA_TOO_LARGE;
    for (offsets, expected) in [
        (&[(0, 5)][..], &[too_large][..]),
        (&[(0, 5), (1, 6)], &[too_large, OK]),
    ] {
        let mut request = tool.commit_request(&topic, offsets);
        request.topics[0].partitions[0].committed_metadata = Some("x".repeat(5000));
        tool.describe();
        assert_eq!(
            tool.commit_in(newest::<OffsetCommitRequest>(), &request),
            expected
        );
    }

    let mut tool = node.group_named(&"g".repeat(30_000));
    tool.describe();
    let request = tool.commit_request(&topic, &[(0, 5); 1200]);
    let codes = tool.commit_in(newest::<OffsetCommitRequest>(), &request);
    assert_eq!(codes[0], ErrorCode::INVALID_COMMIT_OFFSET_SIZE);
    assert_eq!(
        trail(&node, "--kind group"),
        [format!("reset-offsets group g: {}-1 ->6", topic.name)]
    );
}

#[test]
fn a_long_trail_is_read_in_pages_and_survives_a_snapshot() {
    let mut node = Node::with_sasl_and_acls(&[]);
    let acls = (0..2000).map(|number| acl(&number.to_string(), (Operation::Read, ResourceType::Topic, "t")));
    node.connect().set_acls(acls);
    node.connect().set_acls([]);
    assert!(node.connect().call(&DescribeAuditRequest::default()).has_more);
    node.restart(Stop::Kill);
    assert!(
        std::fs::metadata(node.dir().join("metadata/snapshot"))
            .unwrap()
            .len()
            > 100_000
    );
    let ids = |flags| Vec::from_iter(node.run_json(flags).iter().map(|it| it["id"].as_u64().unwrap()));
    assert_eq!(ids("audit"), Vec::from_iter(1..=4000));
    assert_eq!(ids("audit -n 1500"), Vec::from_iter(2501..=4000));
}

#[test]
fn a_move_between_disks_its_failure_and_a_restore_are_recorded() {
    let extra = ExtraDir::default();
    let node = Node::start(1, &extra.flag());
    let topic = node.topic(1, &[]);
    let from = node.connect().replicas_in_dirs(&topic).remove(0).0;
    let to = if from == extra.path {
        node.first_dir()
    } else {
        extra.path.clone()
    };
    assert_eq!(node.connect().alter_dir(&topic, &from), OK);
    let blocker = node.block_inventory();
    assert_eq!(
        node.connect().alter_dir(&topic, &to),
        ErrorCode::KAFKA_STORAGE_ERROR
    );
    std::fs::remove_dir(blocker).unwrap();
    let (from, to) = (from.display(), to.display());
    let moved = format!(
        "move-log-dir topic {}: partition 0 on node 1 {from}>{to}",
        topic.name
    );
    assert_eq!(
        trail(&node, "--action move-log-dir"),
        [moved.clone(), format!("{moved}; KAFKA_STORAGE_ERROR")]
    );

    let backups = Backups::empty();
    let (id, _) = backups.create(&node);
    let copy = backups.copy_of(&topic, &node).topic.name;
    let [begun, finished] = &trail(&node, &format!("--name {copy}"))[..] else {
        panic!("a restore begins and ends");
    };
    assert!(
        begun.starts_with(&format!("create topic {copy}: backup ->{id}")),
        "{begun}"
    );
    assert_eq!(*finished, format!("alter topic {copy}: restore begun>finished"));
}

#[test]
fn every_node_has_and_logs_the_changes_to_the_cluster() {
    let mut cluster = Cluster::of_three(1, &["auto.leader.rebalance.enable=false"]);
    let topic = cluster.topic_on(&[1, 2], &[]);
    cluster.wait_for_isr(&topic, &[1, 2]);
    cluster.move_leadership(&topic, &[2, 1]);
    cluster.start(&[4]);
    cluster.wait_for_quorum(&[1, 2, 3], &[4]);
    cluster[1].run("cluster drain 4", "");
    cluster.stop(4, Stop::Terminate);
    wait_for("the removal", || {
        (cluster[1].connect().unregister(4) == OK).then_some(())
    });
    cluster.wait_for_quorum(&[1, 2, 3], &[]);

    let newest = wait_for("the last change to be applied", || {
        let entries = cluster[1].run_json("audit --name 4");
        entries.get(3)?["id"].as_u64()
    });
    cluster.wait_for_all("every node to have it", |it| last_id(it) == newest);
    for id in 1..=3 {
        cluster[id].wait_for_log("action=\"delete\" kind=\"node\" name=\"4\"");
    }
    assert_eq!(
        trail(&cluster[1], "--kind node --action alter"),
        ["alter node 4: cordoned false>true"]
    );
    let name = &topic.name;
    assert_eq!(
        trail(&cluster[2], "--action reassign,elect"),
        [
            format!("reassign topic {name}: partition 0 replicas 1,2>2,1"),
            format!("elect topic {name}: partition 0 leader 1>2"),
        ]
    );
    assert_eq!(
        trail(&cluster[3], "--name 4 --action change-quorum"),
        [
            "change-quorum node 4: role ->learner",
            "change-quorum node 4: role learner>-"
        ]
    );
}

#[test]
fn without_a_controller_records_are_not_deleted_but_the_log_level_changes() {
    let mut cluster = Cluster::of_three(1, &[]);
    let topic = cluster.topic_on(&[1], &[]);
    let mut partition = cluster.leader(&topic);
    partition.append(&batch(&["a", "b"]));
    [2, 3].into_iter().for_each(|id| cluster.stop(id, Stop::Kill));

    let mut admin = cluster[1].connect();
    let loggers = (resource_type::BROKER_LOGGER, "1");
    let request = change_request(loggers, &[(config_operation::SET, "root", "DEBUG")]);
    admin.send(newest::<IncrementalAlterConfigsRequest>(), &request, &[]);
    assert_eq!(partition.trim(1), Err(ErrorCode::REQUEST_TIMED_OUT));
    assert_eq!(partition.start_offset(), 0);
    assert_eq!(
        admin.receive::<IncrementalAlterConfigsRequest>().responses[0].error_code,
        OK
    );
    admin.assert_setting(loggers, "root", "DEBUG", config_source::DYNAMIC_BROKER_LOGGER);
    cluster[1].wait_for_log("changes=\"root: INFO -> DEBUG\"");
}
