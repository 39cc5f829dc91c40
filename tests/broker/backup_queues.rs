//! `raudal backup` with share groups: their progress and their settings.

use raudal::broker::api::backup::{PauseCleanupRequest, RestoreShareStateRequest};
use raudal::protocol::ids::{PartitionIndex, TopicIdPartition};
use raudal::protocol::wire::acknowledge_type::{ACCEPT, RELEASE};
use raudal::protocol::wire::*;

use crate::support::*;

const FEW_PARTITIONS: &[&str] = &["offsets.topic.num.partitions=1"];
const LIMIT: &str = "share.delivery.count.limit";

#[test]
fn a_restored_queue_delivers_only_what_was_unfinished_at_the_cut() {
    let (gate, source) = Gate::with_node(&quick_group_flags(FEW_PARTITIONS));
    let topic = source.topic(2, &[]);
    let mut partition = source.partition(&topic, 0);
    partition.append(&batch(&["a", "b", "c", "d", "e", "f"]));
    source.partition(&topic, 1).append(&batch(&["before the group"]));
    let mut group = source.queue(&topic, &[(LIMIT, "2")]);
    assert_eq!(group.alter_share_offsets(&topic, &[(1, -1)]), OK);
    source.partition(&topic, 1).append(&batch(&["after the group"]));
    let mut consumer = group.share_consumer(source.partition(&topic, 0));
    assert_eq!(consumer.take(5), [(0, 4, 1)]);
    assert_eq!(
        consumer.acknowledge(&[(0, 0, ACCEPT), (1, 1, RELEASE), (2, 3, ACCEPT)]),
        OK
    );

    // What the group does after its state has been read is not in the backup, although the records may be.
    let backups = Backups::empty();
    let mut backup = gate.stop_at::<PauseCleanupRequest>(1, || backups.spawn("create", Some(&source)));
    partition.append(&batch(&["g"]));
    assert_eq!(consumer.acknowledge(&[(4, 4, ACCEPT)]), OK);
    gate.open();
    assert!(backup.wait().success());

    let mut target = Node::for_groups(2, FEW_PARTITIONS);
    assert_eq!(backups.run("restore", Some(&target))[0]["totals"]["groups"], 1);
    target.restart(Stop::Kill);
    let topic = target.topic_named(&topic.name);
    let mut group = target.group_named(&group.id);
    assert_eq!(group.share_offsets(), [(0, 1, 4), (1, -1, -1)]);
    let mut consumer = group.share_consumer(target.partition(&topic, 0));
    assert_eq!(consumer.take(10), [(1, 1, 2), (4, 6, 1)]);
    // The group's own limit is back, so this delivery was the last.
    assert_eq!(consumer.acknowledge(&[(1, 1, RELEASE)]), OK);
    assert_eq!(consumer.take(10), []);
    assert_eq!(
        group.share_consumer(target.partition(&topic, 1)).take(10),
        [(1, 1, 1)]
    );

    let request = RestoreShareStateRequest {
        group_id: group.id.clone(),
        partition: TopicIdPartition {
            topic_id: topic.id,
            index: PartitionIndex(0),
        },
        ..Default::default()
    };
    assert_eq!(
        consumer.partition.connection.call(&request).error_code,
        ErrorCode::INVALID_REQUEST
    );
}

#[test]
fn a_single_topic_brings_back_its_queues_and_leaves_their_settings_alone() {
    let node = Node::for_groups(1, FEW_PARTITIONS);
    let mut partition = node.new_partition(&[]);
    let topic = partition.topic.clone();
    partition.append(&batch(&["a", "b"]));
    let mut group = node.queue(&topic, &[(LIMIT, "2")]);
    let mut consumer = group.share_consumer(partition);
    assert_eq!(consumer.take(1), [(0, 0, 1)]);
    assert_eq!(consumer.acknowledge(&[(0, 0, ACCEPT)]), OK);
    // The group has not seen this partition yet, and must not skip its records.
    let grown = TopicToGrow {
        name: topic.name.clone(),
        count: 2,
        assignments: None,
    };
    assert_eq!(node.connect().grow(grown, false), OK);
    node.partition(&topic, 1).append(&batch(&["c"]));
    let backups = Backups::empty();
    backups.create(&node);

    group.set(LIMIT, "3");
    assert_eq!(node.connect().delete(None, topic.id).error_code, OK);
    backups.run(&format!("restore --topic {}", topic.name), Some(&node));
    assert_eq!(group.share_offsets(), [(0, 1, 1), (1, 0, 1)]);
    let mut consumer = group.share_consumer(node.partition(&node.topic_named(&topic.name), 0));
    for count in 1..=3 {
        assert_eq!(consumer.take(1), [(1, 1, count)]);
        assert_eq!(consumer.acknowledge(&[(1, 1, RELEASE)]), OK);
    }
}
