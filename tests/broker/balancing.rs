//! The balancer that moves partitions between a node's shards, and the pinning of shards to CPUs.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Instant;

use raudal::protocol::wire::*;

use crate::support::*;

/// With these settings, any steady load is enough, and a plan needs only a second.
const EAGER: [&str; 3] = [
    "raudal.balance.shards.enable=true",
    "raudal.balance.interval.ms=200",
    "raudal.balance.busy.percent=1",
];
const MOVED: &str = "balancing the shards: moved";

/// Writes numbered records without idempotence until `is_done`, and returns them. Like a client, it looks the leader up
/// again and retries when it is told that it has the wrong one. Any other error fails the test.
fn write_until(is_done: &AtomicBool, find_leader: impl Fn() -> Partition) -> Vec<String> {
    let deadline = Instant::now() + TEST_TIMEOUT;
    let mut partition = find_leader();
    let mut written = Vec::new();
    while !is_done.load(Ordering::Relaxed) && Instant::now() < deadline {
        let value = written.len().to_string();
        match partition.produce(&batch(&[&value])) {
            Ok(_) => written.push(value),
            Err(ErrorCode::NOT_LEADER_OR_FOLLOWER) => partition = find_leader(),
            Err(code) => panic!("the producer got {code}"),
        }
    }
    written
}

/// Writes to each topic from a thread of its own while `wait` runs. Then checks that each holds its records once.
fn write_during(node: &Node, topics: &[Topic], wait: impl FnOnce()) {
    let is_done = &AtomicBool::new(false);
    thread::scope(|scope| {
        let writers: Vec<_> = topics
            .iter()
            .map(|topic| scope.spawn(move || write_until(is_done, || node.partition(topic, 0))))
            .collect();
        wait();
        is_done.store(true, Ordering::Relaxed);
        for (topic, writer) in topics.iter().zip(writers) {
            let written = writer.join().unwrap();
            // A move that was planned before the writers ended may still be in progress.
            wait_for("the leader to serve the log", || {
                let stored = node.partition(topic, 0).fetch(0).ok()?;
                assert_eq!(values(&stored), written);
                Some(())
            });
        }
    });
}

fn topics_on_shard_0(node: &Node, count: usize) -> Vec<Topic> {
    let topics: Vec<_> = (0..count).map(|_| node.topic(1, &[])).collect();
    for topic in &topics {
        assert_eq!(node.connect().reassign(topic, Some(&[1])), OK);
    }
    topics
}

#[test]
fn busy_partitions_move_to_the_idle_shard_and_each_move_is_logged_and_counted() {
    let node = Node::with_http(2, &EAGER);
    let topics = topics_on_shard_0(&node, 7);
    let (idle, busy) = topics.split_first().unwrap();
    write_during(&node, busy, || {
        node.wait_for_metrics("two moves", |it| {
            it.get("raudal_balancer_moves_total{shard=\"0\"}") >= Some(2.0)
        });
    });
    let log = node.process.stderr();
    let leader_of = |topic: &Topic| node.connect().describe(&topic.name).partitions[0].leader_id.0;
    let moved = busy
        .iter()
        .filter(|topic| leader_of(topic) == 1001 && log.contains(&format!("{MOVED} {}-0,", topic.name)));
    assert!(moved.count() >= 2);
    assert_eq!(leader_of(idle), 1);
}

#[test]
fn leaders_and_followers_move_without_a_duplicate_for_a_producer_that_is_not_idempotent() {
    let cluster = Cluster::of_three(2, &EAGER);
    let topics: Vec<_> = (0..4).map(|_| cluster.topic_on(&[1, 2, 3], &[])).collect();
    write_during(&cluster[1], &topics, || {
        for id in [1, 2] {
            wait_for("a move", || {
                cluster[id].process.stderr().contains(MOVED).then_some(())
            });
        }
    });
}

/// The node that balances shows how long the others would have needed.
#[test]
fn nothing_moves_with_the_flag_off_or_after_a_write_with_acks_0() {
    let start = |flag| {
        Node::start(
            2,
            &[quick_group_flags(&EAGER), vec!["--balance-shards", flag]].concat(),
        )
    };
    let nodes = [start("false"), start("true"), start("true")];
    let [off, unacknowledged, control] = &nodes;
    let topics = nodes.each_ref().map(|node| topics_on_shard_0(node, 4));
    for topic in &topics[1] {
        let mut partition = unacknowledged.partition(topic, 0);
        partition.send_produce(newest::<ProduceRequest>(), 0, &batch(&["unacknowledged"]));
        partition.wait_for_end(1);
    }
    let is_done = &AtomicBool::new(false);
    thread::scope(|scope| {
        for (node, topics) in nodes.iter().zip(&topics).take(2) {
            for topic in topics {
                scope.spawn(move || write_until(is_done, || node.partition(topic, 0)));
            }
        }
        // The second wait begins only after a whole window of rounds, which gives the others twice the time.
        for topics in [topics[2].clone(), topics_on_shard_0(control, 4)] {
            let before = control.process.stderr().matches(MOVED).count();
            write_during(control, &topics, || {
                wait_for("a move", || {
                    (control.process.stderr().matches(MOVED).count() > before).then_some(())
                });
            });
        }
        is_done.store(true, Ordering::Relaxed);
    });
    assert!(!off.process.stderr().contains(MOVED) && !unacknowledged.process.stderr().contains(MOVED));
}

#[test]
fn rebalance_spreads_the_partitions_with_traffic_although_the_numbers_are_even() {
    let node = Node::with_http(2, &["raudal.balance.interval.ms=50"]);
    let topic = node.topic(4, &[]);
    let leaders = || {
        let partitions = node.connect().describe(&topic.name).partitions;
        Vec::from_iter(partitions.iter().map(|partition| partition.leader_id.0))
    };
    let busy: Vec<_> = (0..4).filter(|&index| leaders()[index] == 1).collect();
    assert_eq!(node.run("cluster rebalance", ""), "Nothing needs to move.\n");
    let mut partitions = Vec::from_iter(busy.iter().map(|&index| node.partition(&topic, index as i32)));
    wait_for("the plan to move a partition", || {
        for partition in &mut partitions {
            let offset = partition.append(&bulky_batch(MIB / 2));
            partition.fetch(offset).unwrap();
        }
        let plan = node.run_json("cluster rebalance --dry-run").remove(0);
        (plan["changes"] != serde_json::json!([])).then_some(())
    });
    let request = DescribeLogDirsRequest {
        topics: None,
        wants_traffic: true,
    };
    wait_for("the traffic to be reported", || {
        let replica = node.connect().call(&request).results[0].topics[0].partitions[0].clone();
        (replica.written_bytes_per_second > 0 && replica.fetched_bytes_per_second > 0).then_some(())
    });
    wait_for("the busy partitions to be on different shards", || {
        partitions
            .iter_mut()
            .for_each(|partition| _ = partition.produce(&bulky_batch(MIB / 2)));
        assert_eq!(node.run_json("cluster rebalance")[0]["copies"], 0);
        (leaders()[busy[0]] != leaders()[busy[1]]).then_some(())
    });
}

#[test]
fn shards_that_leave_cpus_to_other_containers_are_not_pinned() {
    let own_cpus = rustix::thread::sched_getaffinity(None).unwrap().count();
    let cpus_of_shard_0 = |node: Node| {
        let thread = rustix::process::Pid::from_raw(node.process.threads("shard-0")[0]);
        rustix::thread::sched_getaffinity(thread).unwrap().count()
    };
    // These files describe a quota of this many CPUs for both versions of cgroups, whichever of them the host has.
    let under_quota = |cpus: u32, shards: u32, flags: &[&str]| {
        let setup = format!(
            "mount -t tmpfs none /sys/fs/cgroup && \
             for path in $(cut -d: -f3 /proc/self/cgroup); do for dir in /sys/fs/cgroup$path /sys/fs/cgroup/cpu$path; do \
             mkdir -p $dir && echo cpu > $dir/cgroup.controllers && echo {cpus}000 1000 > $dir/cpu.max && \
             echo {cpus}000 > $dir/cpu.cfs_quota_us && echo 1000 > $dir/cpu.cfs_period_us; done; done"
        );
        Node::start_command(|dir| with_mounts(&setup, &serve(dir, shards as _, flags)))
    };
    let most_cpus = own_cpus / 2 + 1;
    let in_image = &["--kafka-env"];
    assert_eq!(cpus_of_shard_0(under_quota(1, 1, &[])), own_cpus);
    assert_eq!(cpus_of_shard_0(under_quota(own_cpus, 1, &[])), 1);
    assert_eq!(cpus_of_shard_0(under_quota(own_cpus, 1, in_image)), own_cpus);
    assert_eq!(cpus_of_shard_0(under_quota(own_cpus, most_cpus, in_image)), 1);
}
