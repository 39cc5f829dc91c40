//! AlterReplicaLogDirs moves a replica between a node's data directories while it is in use.

use std::sync::atomic::{AtomicBool, Ordering};

use raudal::protocol::wire::*;

use crate::support::*;

const THROTTLE: &str = "replica.alter.log.dirs.io.max.bytes.per.second";

fn set_throttle(node: &Node, bytes_per_second: &str) {
    let change = (config_operation::SET, THROTTLE, bytes_per_second);
    assert_eq!(node.connect().change((resource_type::BROKER, "1"), &[change]), OK);
}

#[test]
fn a_move_shows_as_a_future_replica_can_be_cancelled_and_goes_on_after_a_crash() {
    let extra = ExtraDir::default();
    let mut node = Node::start(1, &extra.flag());
    let topic = node.topic(1, &[("segment.bytes", "1048576")]);
    let (from, to) = (node.first_dir(), &extra.path);
    node.move_to(&topic, &from);
    let sent = Vec::from_iter((0..5).map(|index| index.to_string().repeat(400_000)));
    sent.iter()
        .for_each(|value| _ = node.partition(&topic, 0).append(&batch(&[value])));
    set_throttle(&node, "1000");
    let wait_for_some_bytes = |node: &Node| {
        wait_for("a future replica with some bytes", || {
            let replicas = node.connect().replicas_in_dirs(&topic);
            let [(current_dir, current), (future_dir, future)] = &replicas[..] else {
                panic!("{replicas:?}")
            };
            assert_eq!((current_dir, current.is_future_key), (&from, false));
            assert_eq!(
                (future_dir, future.is_future_key, future.offset_lag),
                (to, true, 5)
            );
            (1..current.partition_size)
                .contains(&future.partition_size)
                .then_some(())
        })
    };

    assert_eq!(node.connect().alter_dir(&topic, to), OK);
    wait_for_some_bytes(&node);
    node.move_to(&topic, &from);
    wait_for("the copy to be removed", || {
        names_of(&topic, to).is_empty().then_some(())
    });

    assert_eq!(node.connect().alter_dir(&topic, to), OK);
    wait_for_some_bytes(&node);
    node.stop(Stop::Kill);
    node.start_again(1, &extra.flag());
    wait_for_some_bytes(&node);
    set_throttle(&node, "1000000000");
    node.wait_until_in(&topic, to);
    wait_for("the old files to be removed", || {
        (names_of(&topic, &from).is_empty() && names_of(&topic, to).len() == 1).then_some(())
    });
    node.partition(&topic, 0).append(&batch(&["after"]));
    node.stop(Stop::Kill);
    for dir in [&from, to] {
        Process::spawn(raudal().args(["log", "verify"]).arg(dir)).assert_succeeds();
    }
    node.start_again(1, &extra.flag());
    assert!(node.values_once_online(&topic) == [sent, vec!["after".to_owned()]].concat());
}

#[test]
fn a_leader_and_a_follower_move_back_and_forth_under_load_and_lose_no_record() {
    let extras = [(); 3].map(|()| ExtraDir::default());
    let cluster = Cluster::of_three_with(&extras);
    let topic = cluster.topic_on(&[1, 2, 3], &[]);
    let mut leader = cluster.leader(&topic);
    let producer = leader.connection.new_producer();
    let is_done = AtomicBool::new(false);
    let produce = || {
        let mut count = 0;
        while count == 0 || !is_done.load(Ordering::Relaxed) {
            // A retry is stored once only if the copy has the producer's state.
            let sent = sequenced_batch(producer, 0, count);
            let offset = wait_for("an acknowledgement", || leader.produce(&sent).ok());
            assert_eq!(offset, i64::from(count));
            count += 2;
        }
        count
    };
    let count = std::thread::scope(|scope| {
        let producing = scope.spawn(produce);
        let moved = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for (id, extra) in [1, 2].into_iter().zip(&extras) {
                for dir in [&extra.path, &cluster[id].first_dir(), &extra.path] {
                    cluster[id].move_to(&topic, dir);
                }
            }
        }));
        is_done.store(true, Ordering::Relaxed);
        moved.unwrap();
        producing.join().unwrap()
    });
    assert_eq!(cluster.agreed_values(&topic).len(), count as usize);
}

#[test]
fn a_replica_that_is_created_later_starts_in_the_directory_that_was_named_for_it() {
    let extra = ExtraDir::default();
    let node = Node::start(1, &extra.flag());
    for _ in 0..3 {
        let topic = Topic::unknown();
        assert_eq!(
            node.connect().alter_dir(&topic, &extra.path),
            ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
        );
        let new = NewTopic {
            name: topic.name.clone(),
            ..new_topic(1, &[])
        };
        assert_eq!(node.connect().create(new).error_code, OK);
        node.wait_until_in(&topic, &extra.path);
    }
}

/// Starts a node with a replica in its first directory, whose move to `extra` is accepted and held up by the throttle.
fn node_with_slow_move(extra: &ExtraDir) -> (Node, Topic, String) {
    let node = Node::start(1, &extra.flag());
    let topic = node.topic(1, &[]);
    node.move_to(&topic, &node.first_dir());
    let value = "a".repeat(900_000);
    node.partition(&topic, 0).append(&batch(&[&value]));
    set_throttle(&node, "1000");
    assert_eq!(node.connect().alter_dir(&topic, &extra.path), OK);
    wait_for("the copy to begin", || names_of(&topic, &extra.path).pop());
    (node, topic, value)
}

#[test]
fn a_move_that_cannot_be_recorded_leaves_the_replica_online_where_it_was() {
    let extra = ExtraDir::default();
    let (mut node, topic, value) = node_with_slow_move(&extra);
    let blocker = node.block_inventory();
    set_throttle(&node, "1000000000");
    node.wait_for_log_line("is cancelled");
    assert!(node.values_once_online(&topic) == [&*value]);
    wait_for("the copy to be removed", || {
        names_of(&topic, &extra.path).is_empty().then_some(())
    });

    assert_eq!(
        node.connect().alter_dir(&topic, &extra.path),
        ErrorCode::KAFKA_STORAGE_ERROR
    );
    assert_eq!(node.connect().replicas_in_dirs(&topic).len(), 1);
    node.partition(&topic, 0).append(&batch(&["b"]));
    node.stop(Stop::Kill);
    std::fs::remove_dir(blocker).unwrap();
    node.start_again(1, &extra.flag());
    assert!(node.values_once_online(&topic) == [&*value, "b"]);
}

#[test]
fn a_complete_copy_whose_move_was_not_committed_is_removed_at_the_start() {
    let extra = ExtraDir::default();
    let (mut node, topic, value) = node_with_slow_move(&extra);
    node.stop(Stop::Kill);
    let name = format!("{}-0", topic.name);
    copy_dir(&node.dir_of(&topic), &extra.path.join(&name));
    node.start_again(1, &extra.flag());
    set_throttle(&node, "1000000000");
    node.wait_until_in(&topic, &extra.path);
    wait_for("only the replica to be left", || {
        (names_of(&topic, &extra.path) == [&*name]).then_some(())
    });
    assert!(node.values_once_online(&topic) == [value]);
}
