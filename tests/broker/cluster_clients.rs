//! The other client commands on a cluster, whose metadata takes time to spread and whose nodes die.

use crate::support::*;

#[test]
fn a_topic_can_be_used_through_any_node_as_soon_as_a_command_has_changed_it() {
    let cluster = Cluster::of_three(2, &[]);
    let [controller, second, third] = cluster.roles().map(|id| &cluster[id]);
    controller.run("topic create t --partitions 6", "");
    assert_eq!(second.run("consume t", ""), "");
    third.run("produce t -p 5", "a\nb\n");
    second.run("topic trim t --before 1 -p 5", "");
    assert_eq!(controller.run("consume t", ""), "b\n");
    controller.run("topic delete t", "");
    assert_eq!(third.run("topic list", ""), "");

    let words =
        "bench e2e --partitions 6 --connections 6 --batch-size 0 --records 60 --warmup 0 --duration 1m";
    assert_eq!(second.run_json(words)[0]["produced"]["records"], 60);
}

#[test]
fn produce_and_consume_carry_on_when_the_node_that_they_started_from_dies() {
    let mut cluster = Cluster::of_three(1, &[]);
    let doomed = cluster.group("group").broker.0;
    let topic = cluster.topic_on(&[0, 1, 2].map(|step| (doomed - 1 + step) % 3 + 1), &[]);
    let name = &topic.name;
    let mut producer = cluster[doomed].spawn(&format!("produce {name}"), "a\n");
    let mut consumers = ["", " --group group"]
        .map(|flags| cluster[doomed].spawn(&format!("consume {name} -f -n 2{flags}"), ""));
    wait_for("the first record", || {
        consumers
            .iter()
            .all(|consumer| consumer.stdout() == b"a\n")
            .then_some(())
    });

    cluster.stop(doomed, Stop::Kill);
    producer.write_stdin(b"b\n");
    let mut latecomer = cluster.any().spawn(&format!("consume {name} -f -n 2"), "");
    producer.assert_succeeds();
    for consumer in consumers.iter_mut().chain([&mut latecomer]) {
        assert_eq!(consumer.assert_succeeds(), "a\nb\n");
    }
    assert_eq!(
        cluster.any().run_json("group describe group")[0]["partitions"][0]["lag"],
        0
    );
    assert!(cluster.any().run("group list", "").contains("Empty"));
    assert_eq!(
        cluster.any().run_json(&format!("topic describe {name}"))[0]["partitions"][0]["end_offset"],
        2
    );
}

#[test]
fn produce_gives_up_on_a_leader_that_hangs_in_time_to_reach_its_successor() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [controller, silent, other] = cluster.roles();
    let topic = cluster.topic_on(&[silent, other, controller], &[]);
    let mut producer = cluster[silent].spawn(&format!("produce {} --timeout 24", topic.name), "a\n");
    cluster.leader(&topic).wait_for_end(1);
    cluster.pause(silent);
    producer.write_stdin(b"b\n");
    producer.assert_succeeds();
    cluster.resume(silent);
    assert_eq!(cluster.agreed_values(&topic), ["a", "b"]);
}
