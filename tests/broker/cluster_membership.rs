//! Nodes that come and go: wiped, foreign, non-voting and replaced ones, and a cluster without a quorum.

use raudal::protocol::wire::*;

use crate::support::*;

#[test]
fn a_wiped_node_is_out_of_the_isr_until_it_has_copied_everything_and_then_votes_again() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [controller, wiped, other] = cluster.roles();
    let topic = cluster.topic_on(&[wiped, other, controller], &[]);
    cluster.leader(&topic).append(&batch(&["a"]));
    cluster.wipe(wiped);
    cluster.start(&[wiped]);
    wait_for("the wiped node to be in sync", || {
        numbers(&cluster[wiped].connect().state(&topic)?.isr_nodes)
            .contains(&wiped)
            .then_some(())
    });
    cluster[wiped].wait_for_segments();
    let log = std::fs::read(&cluster[wiped].files(&topic, 0, ".log")[0]).unwrap();
    assert!(log.starts_with(&cluster.leader(&topic).read_all()));
    assert_eq!(cluster.agreed_values(&topic), ["a"]);

    cluster.wait_for_quorum(&[1, 2, 3], &[]);
    cluster.stop(other, Stop::Kill);
    cluster.wait_for_isr(&topic, &[wiped, controller]);
    assert_eq!(cluster.leader(&topic).append(&batch(&["b"])), 1);
}

#[test]
fn librdkafka_is_told_of_a_fenced_node_for_a_little_longer() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [controller, killed, _] = cluster.roles();
    let mut librdkafka = cluster[controller].connect();
    let client_software_name = "librdkafka".to_owned();
    let client_software_version = "2.16.1".to_owned();
    librdkafka.call_in(
        3,
        &ApiVersionsRequest {
            client_software_name,
            client_software_version,
            ..Default::default()
        },
    );
    cluster.stop(killed, Stop::Kill);
    cluster.wait_for_all("the fencing", |other| !other.live_brokers().contains(&killed));
    assert!(librdkafka.live_brokers().contains(&killed));
}

#[test]
fn a_damaged_replica_is_copied_from_its_leader_again() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [controller, damaged, other] = cluster.roles();
    let topic = cluster.topic_on(&[damaged, other, controller], &[]);
    cluster.leader(&topic).append(&batch(&["a"]));
    cluster.stop(damaged, Stop::Terminate);
    std::fs::write(&cluster[damaged].files(&topic, 0, ".log")[0], "cut").unwrap();
    cluster.start(&[damaged]);
    cluster.wait_for_isr(&topic, &[damaged, other, controller]);
    assert_eq!(cluster.agreed_values(&topic), ["a"]);
    cluster[damaged].wait_for_log_line("will be copied from its leader again");
}

#[test]
fn a_node_with_the_data_of_another_cluster_exits_and_so_does_a_member_without_its_peers() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [_, member, foreign] = cluster.roles();
    cluster.wipe(foreign);
    cluster.peers.clear();
    cluster.launch(foreign);
    cluster[foreign].wait_until_ready();
    let topic = cluster[foreign].topic(1, &[]);
    cluster.stop(foreign, Stop::Terminate);

    cluster.peers = vec![1, 2, 3];
    cluster.launch(foreign);
    cluster[foreign].process.assert_fails_with(&["cluster"]);
    assert!(cluster[foreign].holds(&topic) && cluster.any().connect().state(&topic).is_none());

    cluster.stop(member, Stop::Kill);
    cluster.peers.clear();
    cluster.launch(member);
    cluster[member].process.assert_fails_with(&["--peers"]);
}

#[test]
fn a_node_that_is_not_among_the_peers_holds_replicas_without_a_vote() {
    let mut cluster = Cluster::of_three(1, &[]);
    cluster.start(&[4]);
    cluster.wait_for_quorum(&[1, 2, 3], &[4]);
    let topic = cluster.topic_on(&[4, 1], &[]);
    cluster.leader(&topic).append(&batch(&["a"]));
    assert_eq!(cluster.agreed_values(&topic), ["a"]);
    assert_eq!(cluster[4].connect().create(new_topic(1, &[])).error_code, OK);
}

#[test]
fn a_voter_is_replaced_by_one_with_another_id() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [controller, kept, old] = cluster.roles();
    cluster.peers = vec![controller, kept, 4];
    cluster.start(&[4]);
    cluster.wait_for_quorum(&[1, 2, 3, 4], &[]);
    assert_eq!(cluster[4].connect().unregister(old), ErrorCode::INVALID_REQUEST);
    assert_eq!(
        cluster[4].connect().unregister(9),
        ErrorCode::BROKER_ID_NOT_REGISTERED
    );
    cluster.stop(old, Stop::Terminate);
    wait_for("the node to be unregistered", || {
        (cluster[4].connect().unregister(old) == OK).then_some(())
    });
    cluster.wait_for_quorum(&sorted([controller, kept, 4]), &[]);

    // If the unregistered node still counted as a voter, the two remaining nodes would be no majority of the four.
    cluster.stop(kept, Stop::Kill);
    cluster.topic_on(&[4], &[]);
}

#[test]
fn an_unregistered_node_gets_no_replica_although_the_others_still_list_it_as_a_peer() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [controller, kept, old] = cluster.roles();
    cluster.stop(old, Stop::Terminate);
    let mut admin = cluster[controller].connect();
    cluster[controller].run(&format!("cluster unregister {old} --force"), "");
    let refused = admin.create(NewTopic {
        replication_factor: 3,
        ..new_topic(1, &[])
    });
    assert_eq!(refused.error_code, ErrorCode::INVALID_REPLICATION_FACTOR);
    cluster.group("group");
    for partition in admin.describe(OFFSETS_TOPIC).partitions {
        assert_eq!(
            sorted(numbers(&partition.replica_nodes)),
            sorted([controller, kept])
        );
    }
}

#[test]
fn a_standalone_node_grows_into_a_cluster_with_its_records_and_offsets() {
    let mut cluster = Cluster::unstarted(1, &[]);
    cluster.peers.clear();
    cluster.start(&[1]);
    let topic = cluster.topic_on(&[1], &[]);
    cluster.leader(&topic).append(&batch(&["a"]));
    cluster.group("group").commit(&topic, &[(0, 1)]);
    cluster.stop(1, Stop::Terminate);

    cluster.peers = vec![1, 2, 3];
    cluster.start(&[1, 2, 3]);
    cluster.wait_for_quorum(&[1, 2, 3], &[]);
    cluster[2].run(
        &format!("cluster rebalance --replication-factor 3 --topic {}", topic.name),
        "",
    );
    cluster.wait_for_all("three copies of the offsets", |connection| {
        connection
            .describe(OFFSETS_TOPIC)
            .partitions
            .iter()
            .all(|partition| partition.isr_nodes.len() == 3)
    });
    cluster.stop(1, Stop::Terminate);
    assert_eq!(values(&cluster.leader(&topic).read_all()), ["a"]);
    assert_eq!(cluster.group("group").offsets(&topic), [(0, 1)]);
}

#[test]
fn a_topic_that_was_deleted_while_a_node_was_down_does_not_return_with_it() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [_, _, away] = cluster.roles();
    let [gone, reborn] = [(); 2].map(|()| cluster.topic_on(&[1, 2, 3], &[]));
    for topic in [&gone, &reborn] {
        cluster.leader(topic).append(&batch(&["old"]));
    }
    cluster.stop(away, Stop::Kill);
    for topic in [&gone, &reborn] {
        assert_eq!(cluster.any().connect().delete(None, topic.id).error_code, OK);
    }
    let reborn = cluster.create(NewTopic {
        name: reborn.name,
        replication_factor: 3,
        ..new_topic(1, &[])
    });
    cluster.leader(&reborn).append(&batch(&["new"]));
    cluster.start(&[away]);
    assert_eq!(cluster.agreed_values(&reborn), ["new"]);
    wait_for("the directory to go", || {
        (!cluster[away].holds(&gone)).then_some(())
    });
}

#[test]
fn without_a_quorum_admin_requests_time_out_and_reads_go_on() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [controller, other, last] = cluster.roles();
    let topic = cluster.topic_on(&[last], &[]);
    let mut partition = cluster.leader(&topic);
    partition.append(&batch(&["a"]));
    for id in [other, controller] {
        cluster.stop(id, Stop::Kill);
    }
    let mut status = cluster[last].spawn("cluster status", "");
    assert_eq!(
        cluster[last].connect().create(new_topic(1, &[])).error_code,
        ErrorCode::REQUEST_TIMED_OUT
    );
    assert!(status.assert_succeeds().contains("there is no controller"));
    assert_eq!(values(&partition.read_all()), ["a"]);
    cluster.start(&[other]);
    cluster.topic_on(&[last], &[]);
}
