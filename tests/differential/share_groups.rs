//! Generates requests about the membership and the offsets of one share group, which has at most one member.

use raudal::protocol::ids::Offset;
use raudal::protocol::wire::special_epoch::{JOIN, LEAVE};
use raudal::protocol::wire::*;

use crate::groups;
use crate::support::{OK, wait_for};
use crate::world::{Step, World};

pub const STEPS: &[Step] = &[
    ("ShareGroupHeartbeat", heartbeat),
    ("ShareGroupHeartbeat", heartbeat),
    ("ShareGroupHeartbeat", heartbeat),
    ("ShareGroupHeartbeat", heartbeat),
    ("ShareGroupDescribe", describe),
    ("DescribeShareGroupOffsets", describe_offsets),
    ("DescribeShareGroupOffsets", describe_offsets),
    ("AlterShareGroupOffsets", alter_offsets),
    ("DeleteShareGroupOffsets", delete_offsets),
    ("JoinGroup", |w| for_share_group(w, classic_join)),
    ("Heartbeat", groups::heartbeat),
    ("SyncGroup", groups::sync),
    ("OffsetCommit", |w| for_share_group(w, groups::commit)),
    ("OffsetDelete", groups::delete_offsets),
    ("OffsetFetch", groups::fetch_offsets),
    ("DescribeGroups", groups::describe),
    ("ConsumerGroupDescribe", groups::describe_consumers),
    ("ListGroups", groups::list),
    ("DeleteGroups", groups::delete),
];

pub const MEMBER_ID: &str = "member";

/// Runs a step that would create a group of another type, after making sure that the share group exists.
fn for_share_group(w: &mut World, step: fn(&mut World)) {
    if w.share_epoch == JOIN {
        join(w, &["a"]);
    }
    step(w);
}

fn classic_join(w: &mut World) {
    w.call(&JoinGroupRequest {
        group_id: w.name("g"),
        session_timeout_ms: 10_000,
        protocol_type: "test".into(),
        protocols: vec![Default::default()],
        ..Default::default()
    });
}

/// Joins the episode's group or changes the subscription, and waits for the whole assignment. `topics` are short names.
///
/// No response is compared, since the two brokers need not have the partitions' state ready at the same heartbeat.
pub fn join(w: &mut World, topics: &[&str]) {
    let partition_count = |short: &&str| match *short {
        "a" => 2,
        "b" => 1,
        _ => 0,
    };
    let expected: usize = topics.iter().map(partition_count).sum();
    wait_for("the assignment", || {
        let reply = w.quietly(&ShareGroupHeartbeatRequest {
            group_id: w.name("g"),
            member_id: MEMBER_ID.into(),
            member_epoch: w.share_epoch,
            rack_id: None,
            subscribed_topic_names: Some(topics.iter().map(|short| w.name(short)).collect()),
        });
        assert_eq!(reply.error_code, OK, "{reply:?}");
        w.share_epoch = reply.member_epoch;
        let assigned = reply.assignment?.topic_partitions;
        (assigned.iter().map(|topic| topic.partitions.len()).sum::<usize>() == expected).then_some(())
    });
}

fn heartbeat(w: &mut World) {
    let own_epoch = w.share_epoch;
    let epoch = w.pick(&[own_epoch, own_epoch, own_epoch, JOIN, LEAVE, LEAVE]);
    let topics = w.pick(&[&["a"][..], &["a", "b"], &["b", "missing"]]);
    let names = Some(topics.iter().map(|short| w.name(short)).collect());
    let request = ShareGroupHeartbeatRequest {
        subscribed_topic_names: match epoch {
            JOIN => w.mostly(names, &[None, Some(Vec::new())]),
            _ => w.pick(&[None, None, names]),
        },
        group_id: w.mostly(w.name("g"), &[String::new()]),
        member_id: w.mostly(MEMBER_ID.into(), &[String::new(), "x".repeat(37)]),
        member_epoch: w.mostly(epoch, &[own_epoch + 50, -2]),
        rack_id: w.pick(&[None, None, Some("rack".into())]),
    };
    let Some(reply) = w.call(&request).filter(|reply| reply.error_code == OK) else {
        return;
    };
    w.share_epoch = reply.member_epoch.max(JOIN);
    if reply.member_epoch != LEAVE && request.subscribed_topic_names.is_some() {
        join(w, topics);
    }
}

fn describe(w: &mut World) {
    let group_ids = vec![w.group_or_none()];
    let include_authorized_operations = w.random.bool();
    w.call(&ShareGroupDescribeRequest {
        group_ids,
        include_authorized_operations,
    });
}

pub fn describe_offsets(w: &mut World) {
    let (topic_name, _, index) = w.partition();
    let named = vec![ShareTopicToDescribe {
        topic_name,
        // For a partition that its topic lacks, Kafka fails with `UNKNOWN_SERVER_ERROR` or closes the connection.
        partitions: vec![if index == 1 { 1 } else { 0 }],
    }];
    let groups = vec![ShareGroupToDescribe {
        group_id: w.mostly(w.name("g"), &[w.name("missing")]),
        topics: w.pick(&[None, Some(named)]),
    }];
    w.call(&DescribeShareGroupOffsetsRequest { groups });
}

fn alter_offsets(w: &mut World) {
    let (topic_name, _, index) = w.partition();
    // Kafka takes the partitions that a request leaves out for new ones, and starts them at offset 0.
    let indexes = if topic_name == w.name("a") {
        vec![0, 1]
    } else {
        vec![0]
    };
    let partitions = indexes
        .into_iter()
        .chain(Some(index).filter(|&index| index > 1))
        .map(|partition_index| SharePartitionToAlter {
            partition_index,
            start_offset: Offset(0),
        });
    let request = AlterShareGroupOffsetsRequest {
        group_id: w.mostly(w.name("g"), &[String::new()]),
        topics: vec![ShareTopicToAlter {
            topic_name,
            partitions: partitions.collect(),
        }],
    };
    w.call(&request);
}

fn delete_offsets(w: &mut World) {
    let request = DeleteShareGroupOffsetsRequest {
        group_id: w.group_or_none(),
        topics: vec![ShareTopicToDelete {
            topic_name: w.partition().0,
        }],
    };
    w.call(&request);
}
