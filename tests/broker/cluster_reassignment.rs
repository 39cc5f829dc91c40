//! Reassignments: copying to other nodes, throttled or cancelled, and moving between shards.

use std::os::unix::fs::MetadataExt;

use raudal::protocol::wire::*;

use crate::support::*;

fn throttle(cluster: &Cluster, rate: &str) {
    let names = [
        "leader.replication.throttled.rate",
        "follower.replication.throttled.rate",
    ];
    let changes = names.map(|name| (config_operation::SET, name, rate));
    assert_eq!(
        cluster
            .any()
            .connect()
            .change((resource_type::BROKER, ""), &changes),
        OK
    );
}

#[test]
fn a_throttled_reassignment_can_be_cancelled_and_a_freed_one_moves_the_records() {
    let cluster = Cluster::of_three(1, &[]);
    let topic = cluster.topic_on(&[1, 2], &[]);
    let mut partition = cluster.leader(&topic);
    let mut admin = cluster[1].connect();
    throttle(&cluster, "1000");
    // The throttle does not apply to replicas that are already in the ISR.
    for _ in 0..8 {
        partition.append(&bulky_batch(MIB / 2));
    }
    let log = partition.read_all();
    assert_eq!(admin.reassign(&topic, Some(&[3, 2])), OK);
    wait_for("the copy to begin", || cluster[3].holds(&topic).then_some(()));
    assert_eq!(admin.reassignments(), [(vec![3], vec![1])]);
    assert_eq!(admin.reassign(&topic, None), OK);
    assert_eq!(
        (
            admin.reassignments(),
            sorted(numbers(&cluster.state(&topic).replica_nodes))
        ),
        (vec![], vec![1, 2])
    );
    wait_for("the partial copy to go", || {
        (!cluster[3].holds(&topic)).then_some(())
    });

    assert_eq!(admin.reassign(&topic, Some(&[3, 2])), OK);
    throttle(&cluster, "1000000000");
    cluster.wait_for_isr(&topic, &[2, 3]);
    wait_for("the old copy to go", || (!cluster[1].holds(&topic)).then_some(()));
    assert!(cluster.replica(3, &topic).fetch(0).is_ok() && cluster.leader(&topic).read_all() == log);
}

#[test]
fn a_move_to_another_shard_keeps_the_very_same_files() {
    let cluster = Cluster::of_three(2, &[]);
    let topic = cluster.topic_on(&[1, 2], &[]);
    let mut old = cluster.leader(&topic);
    old.append(&batch(&["a"]));
    // Keep the files open, so that new files could not get the same inode numbers.
    let open = || [1, 2].map(|id| std::fs::File::open(&cluster[id].files(&topic, 0, ".log")[0]).unwrap());
    let before = open();
    let epoch = cluster.state(&topic).leader_epoch;
    let mut admin = cluster[1].connect();
    assert_eq!(admin.reassign(&topic, Some(&[1001, 1002])), OK);
    cluster.wait_for_leader(&topic, 1001);
    assert_eq!(admin.reassignments(), []);
    assert!(cluster.state(&topic).leader_epoch > epoch);
    assert_eq!(cluster.leader(&topic).append(&batch(&["b"])), 1);
    assert_eq!(
        old.produce(&batch(&["no"])),
        Err(ErrorCode::NOT_LEADER_OR_FOLLOWER)
    );
    assert_eq!(cluster.agreed_values(&topic), ["a", "b"]);
    let [before, after] = [before, open()].map(|files| files.map(|file| file.metadata().unwrap().ino()));
    assert_eq!(before, after);
}

#[test]
fn a_reassignment_to_no_broker_an_unknown_one_or_one_node_twice_is_refused() {
    let node = Node::start(2, &[]);
    let topic = node.topic(1, &[]);
    let mut admin = node.connect();
    for replicas in [&[][..], &[9], &[2001], &[-1], &[1, 1], &[1, 1001]] {
        assert_eq!(
            admin.reassign(&topic, Some(replicas)),
            ErrorCode::INVALID_REPLICA_ASSIGNMENT,
            "{replicas:?}"
        );
    }
    assert_eq!(
        admin.reassign(&Topic::unknown(), Some(&[1])),
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
    );
}
