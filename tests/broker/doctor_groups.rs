//! `raudal doctor` on groups: those whose unread records retention may delete, and those with idle members.

use raudal::protocol::batch::Compression;
use raudal::protocol::wire::*;

use crate::support::*;

const BEHIND: &str = "group-falling-behind";

#[test]
fn a_group_that_time_will_overtake_is_told_when() {
    let node = Node::for_groups(2, &[]);
    let mut partition = node.new_partition(&[("retention.ms", "36000000")]);
    let written_ms = now_ms();
    for age_h in [8, 4, 0] {
        partition.append(&timed_batch(
            Compression::None,
            &[written_ms - age_h * HOUR_MS; 10],
        ));
    }
    let mut group = node.group();
    group.commit(&partition.topic, &[(0, 10)]);
    node.doctor().finds(&[]);

    group.commit(&partition.topic, &[(0, 5)]);
    let found = node.doctor().finds(&[BEHIND]);
    let passed_s = (now_ms() - written_ms) / 1000;
    assert!(
        (7199 - passed_s..=7200).contains(&found.figure(BEHIND, "seconds_left")),
        "{found:?}"
    );
    assert_eq!(
        (found.figure(BEHIND, "lag"), found.text(BEHIND, "severity")),
        (25, "warning")
    );
    node.run_remedy(&found, BEHIND, "raudal topic alter");
    node.doctor().finds(&[]);
}

#[test]
fn a_group_that_size_will_overtake_is_found() {
    let node = Node::for_groups(1, &[]);
    let mut partition = node.new_partition(&[("retention.bytes", "1000000")]);
    let soon = [(now_ms() + 10 * MINUTE_MS, &[0; 10_000][..]); 60];
    partition.append(&build_batch(Compression::None, soon));
    node.group().commit(&partition.topic, &[(0, 0)]);
    let found = node.doctor().finds(&[BEHIND]);
    // The sixty records count as a rate of one a second, and nearly forty more fit in `retention.bytes`.
    assert_eq!(
        (
            found.figure(BEHIND, "seconds_left"),
            found.text(BEHIND, "severity")
        ),
        (39, "critical")
    );
    node.run_remedy(&found, BEHIND, "raudal group delete");
    node.doctor().finds(&[]);
}

#[test]
fn a_group_that_has_read_all_but_a_marker_is_not_behind() {
    let node = Node::for_transactions(1, &[]);
    let mut partition = node.new_partition(&[("retention.ms", "600000")]);
    node.transactional_producer(Generation::Newer)
        .started()
        .transact(&mut partition, "a=1", COMMIT);
    partition.wait_for_end(2);
    node.group().commit(&partition.topic, &[(0, 1)]);
    node.doctor().finds(&[]);
    assert_eq!(partition.trim(2), Ok(2));
    node.doctor().finds(&[]);
}

#[test]
fn an_overtaken_group_of_any_name_is_shown_and_repaired_safely() {
    const ID: &str = "group-overtaken";
    let node = Node::for_groups(1, &[]);
    let topic = node.topic(2, &[]);
    (0..2).for_each(|index| _ = node.partition(&topic, index).append(&batch(&["v"; 10])));
    let mut group = node.group_named("-g\x1b[2J\u{9b}\n'; exit 9 `$(exit 9)");
    group.commit(&topic, &[(0, 2), (1, 10)]);
    assert_eq!(node.partition(&topic, 0).trim(7), Ok(7));

    for flags in ["", " --json"] {
        let mut process = node.spawn(&format!("{DOCTOR}{flags}"), "");
        assert_eq!(process.wait().code(), Some(3));
        let text = String::from_utf8(process.stdout()).unwrap();
        assert!(text.contains(ID) && text.contains(r"-g\u001b[2J\u009b"), "{text}");
        assert!(
            text.bytes().all(|byte| matches!(byte, b'\n' | b' '..=b'~')),
            "{text:?}"
        );
    }
    let found = node.doctor().finds(&[ID]);
    assert_eq!(
        found.text(ID, "subject"),
        format!("group {}, topic {}", group.id, topic.name)
    );
    assert_eq!(found.figure(ID, "lost_records"), 5);
    node.run_remedy(&found, ID, "raudal group reset-offsets");
    assert_eq!(group.offsets(&topic), [(0, 7), (1, 10)]);
    node.doctor().finds(&[]);
}

#[test]
fn members_without_a_partition_are_found_in_both_protocols() {
    const ID: &str = "idle-members";
    let node = Node::for_groups(2, &[]);
    let topic = node.topic(2, &[]);
    let mut group = node.group();
    let [mut a, mut b, mut c] = [(); 3].map(|()| group.consumer(&[&topic]));
    group.settle(&mut [&mut a, &mut b]);
    // Members of other protocol types are not assigned partitions, so they do not count as idle.
    let workers = node.group();
    let _workers = workers.worker().alone().with(workers.worker());
    node.doctor().finds(&[]);

    group.settle(&mut [&mut a, &mut b, &mut c]);
    let found = node.doctor().finds(&[ID]);
    assert_eq!(
        ["members", "idle", "partitions"].map(|name| found.figure(ID, name)),
        [3, 1, 2]
    );
    node.run_remedy(&found, ID, "raudal topic add-partitions");
    wait_for("the new partition to be dealt out", || {
        group.settle(&mut [&mut a, &mut b, &mut c]);
        [&a, &b, &c]
            .iter()
            .all(|member| member.owned(&topic).len() == 1)
            .then_some(())
    });
    node.doctor().finds(&[]);

    let narrow = node.topic(1, &[]);
    let classic = node.group();
    let mut leader = classic.classic_consumer(&narrow).alone();
    let mut spare = classic.classic_consumer(&narrow);
    leader.admit(&mut spare);
    let assigned_partitions = vec![consumer_protocol::NamedPartitions {
        topic: narrow.name,
        partitions: vec![0],
    }];
    let share = consumer_protocol::encode(
        &consumer_protocol::Assignment {
            assigned_partitions,
            ..Default::default()
        },
        0,
    );
    leader.sync(&[(&leader.id(), share)]).unwrap();
    let found = node.doctor().finds(&[ID]);
    assert_eq!(found.text(ID, "subject"), format!("group {}", classic.id));
}

#[test]
fn an_examination_creates_no_topic() {
    let node = Node::start(2, &[]);
    let printed = node.run(DOCTOR, "");
    assert!(
        printed.ends_with(": 2 brokers, 0 topics, 0 partitions and 0 groups.\nNo findings.\n"),
        "{printed}"
    );
    assert_eq!(node.connect().call(&MetadataRequest::default()).topics.len(), 0);
}

#[test]
fn what_the_acls_deny_is_listed_and_the_documented_ones_are_enough() {
    use raudal::security::acl::{CLUSTER_NAME, Operation::*, ResourceType as Of};

    let node = Node::with_sasl_and_acls(&[]);
    let mut partition = node.new_partition(&[("max.message.bytes", "1000")]);
    partition.append(&bulky_batch(900));
    node.group().commit(&partition.topic, &[(0, 1)]);
    node.connect().set_password("alice", PASSWORD);
    let dir = temp_dir();
    let profile = dir.path().join("client.properties");
    let login = format!(
        "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\nsasl.username=alice\nsasl.password={PASSWORD}"
    );
    std::fs::write(&profile, login).unwrap();
    let examine = |allowed: &[_]| {
        node.connect()
            .set_acls(allowed.iter().map(|&what| acl("alice", what)));
        let mut command = raudal();
        let address = format!("127.0.0.1:{}", node.port_of("SASL_PLAINTEXT"));
        DoctorReport::of(
            command
                .args(DOCTOR.split(' '))
                .args(["--bootstrap", &address, "--command-config"])
                .arg(&profile),
        )
    };
    let documented = [
        (Describe, Of::Topic, "*"),
        (Describe, Of::Cluster, CLUSTER_NAME),
        (DescribeConfigs, Of::Cluster, CLUSTER_NAME),
        (DescribeConfigs, Of::Topic, "*"),
        (Read, Of::Topic, "*"),
        (Describe, Of::Group, "*"),
    ];
    let found = examine(&documented[..1]);
    assert_eq!(found.ids(), [""; 0]);
    let denied = [
        "descriptions of the quorum",
        "disks of brokers",
        "samples of batches",
        "settings of brokers",
        "settings of topics",
    ];
    assert_eq!(found.unchecked(), denied.map(|what| format!("denied: {what}")));
    assert_eq!(examine(&documented[..5]).unchecked(), ["denied: groups"]);
    examine(&documented).finds(&["oversized-records"]);
}
