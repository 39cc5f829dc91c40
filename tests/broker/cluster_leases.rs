//! Leases: a disconnected leader stops serving before it is replaced, and a leader that cannot be replaced keeps
//! serving.

use std::io::Read;

use raudal::protocol::ids::BrokerId;
use raudal::protocol::wire::*;

use crate::support::*;

const NOT_LEADER: ErrorCode = ErrorCode::NOT_LEADER_OR_FOLLOWER;

fn produce_alone(partition: &mut Partition, value: &str) -> Result<i64, ErrorCode> {
    partition.produce_in(newest::<ProduceRequest>(), 1, &batch(&[value]))
}

fn others_than(id: i32) -> [i32; 2] {
    [id % 3 + 1, (id + 1) % 3 + 1]
}

#[test]
fn a_leader_that_is_cut_off_from_its_peers_refuses_everything_before_its_successor_serves() {
    let mut cluster = Cluster::with_links(2, &["auto.leader.rebalance.enable=false"]);
    let mut group = cluster.group("group");
    let cut = group.broker.0 % 1000;
    let others @ [second, third] = others_than(cut);
    let [topic, sole] = [&[1000 + cut, second, third][..], &[cut]].map(|it| cluster.topic_on(it, &[]));
    let [mut old, mut producing, mut fetching] = [(); 3].map(|()| cluster.leader(&topic));
    old.append(&batch(&["a"]));
    group.commit(&topic, &[(0, 1)]);

    cluster.set_links(cut, &others, LinkState::Silent);
    cluster.running.remove(&cut);
    let request = ProduceRequest {
        timeout_ms: FOREVER_MS,
        ..topic.produce_request(-1, &[(0, &batch(&["x"]))])
    };
    producing
        .connection
        .send(newest::<ProduceRequest>(), &request, &[&batch(&["x"])]);
    let request = FetchRequest {
        min_bytes: 1,
        max_wait_ms: FOREVER_MS,
        ..fetching.fetch_request(1)
    };
    fetching.connection.send(newest::<FetchRequest>(), &request, &[]);
    cluster.wait_for_leader(&topic, second);

    assert_eq!(
        (produce_alone(&mut old, "lost"), old.read_errors()),
        (Err(NOT_LEADER), [NOT_LEADER; 3])
    );
    assert_eq!(group.fetch(None).error_code, ErrorCode::COORDINATOR_NOT_AVAILABLE);
    assert_eq!(
        cluster[cut].connect().describe(&topic.name).partitions[0].leader_id,
        BrokerId::NONE
    );
    assert_eq!(
        cluster[cut].connect().state(&topic).unwrap().leader_id,
        BrokerId::NONE
    );
    let request = FindCoordinatorRequest {
        coordinator_keys: vec![group.id.clone()],
        ..Default::default()
    };
    assert_eq!(
        cluster[cut].connect().call(&request).coordinators[0].node_id,
        BrokerId::NONE
    );
    assert_eq!(
        [cut, second].map(|id| cluster[id].get("/ready").status),
        [503, 200]
    );
    assert_eq!(producing.receive_produce().error_code.0, NOT_LEADER);
    assert_eq!(fetching.receive_fetch().0.error_code, NOT_LEADER);
    assert_eq!(cluster.replica(cut, &sole).append(&batch(&["kept"])), 0);

    // The disconnected node closes the connection of a client that keeps asking for metadata, so that the client tries
    // another node.
    let mut asking = cluster[cut].connect();
    wait_for("the connection to end", || {
        asking.send(
            newest::<MetadataRequest>(),
            &metadata_request(&topic.name, false),
            &[],
        );
        let mut size = [0; 4];
        let is_over = asking.read_exact(&mut size).is_err();
        asking
            .read_exact(&mut vec![0; u32::from_be_bytes(size) as usize])
            .unwrap();
        is_over.then_some(())
    });

    cluster.leader(&topic).append(&batch(&["b"]));
    cluster.set_links(cut, &others, LinkState::Connected);
    cluster.running.insert(cut);
    assert_eq!(cluster.agreed_values(&topic), ["a", "b"]);
    assert_eq!(cluster[cut].get("/ready").status, 200);
}

#[test]
fn a_leader_stops_in_time_when_only_the_controller_misses_it_or_a_firewall_makes_it_look_dead() {
    for (state, cut_count) in [
        (LinkState::Silent, 1),
        (LinkState::Refusing, 1),
        (LinkState::Refusing, 2),
    ] {
        let mut cluster = Cluster::with_links(1, &["broker.session.timeout.ms=1000"]);
        let [controller, cut, other] = cluster.roles();
        let topic = cluster.topic_on(&[cut, other, controller], &[]);
        let mut old = cluster.leader(&topic);
        cluster.set_links(cut, &[controller, other][..cut_count], state);
        cluster.running.remove(&cut);
        cluster.wait_for_leader(&topic, other);
        assert_eq!(
            produce_alone(&mut old, "lost"),
            Err(NOT_LEADER),
            "{state:?} to {cut_count} node(s)"
        );
    }
}

#[test]
fn a_leader_serves_without_a_break_while_a_silent_controller_is_replaced() {
    let mut cluster = Cluster::with_links(1, &[]);
    let [controller, leader, other] = cluster.roles();
    let topic = cluster.topic_on(&[leader, other, controller], &[]);
    let mut partition = cluster.leader(&topic);
    cluster.pause(controller);
    wait_for("the old controller to be fenced", || {
        partition.append_with_acks_1("a");
        (!partition.connection.live_brokers().contains(&controller)).then_some(())
    });
}

#[test]
fn without_most_voters_a_partition_goes_on_for_as_long_as_its_in_sync_replicas_follow() {
    let mut cluster = Cluster::unstarted(1, &["broker.session.timeout.ms=1000"]);
    cluster.args.extend(WITH_HTTP.map(String::from));
    cluster.start(&[1, 2, 3, 4]);
    let [controller, voter, other] = cluster.roles();
    let topics = [[voter, 4], [4, voter], [voter, other]].map(|replicas| cluster.topic_on(&replicas, &[]));
    let [mut first, mut second, mut unfollowed] = topics.each_ref().map(|topic| cluster.leader(topic));
    cluster.pause(controller);
    cluster.pause(other);
    wait_for("both nodes to lose their leases", || {
        first.append(&batch(&["a"]));
        second.append(&batch(&["a"]));
        [voter, 4]
            .iter()
            .all(|&id| cluster[id].get("/ready").status == 503)
            .then_some(())
    });
    first.append(&batch(&["b"]));
    second.append(&batch(&["b"]));
    assert_eq!(
        first.connection.describe(&topics[0].name).partitions[0]
            .leader_id
            .0,
        voter
    );
    assert_eq!(produce_alone(&mut unfollowed, "lost"), Err(NOT_LEADER));

    cluster.pause(4);
    wait_for("the follower's promise to end", || {
        produce_alone(&mut first, "c").err()
    });
}

#[test]
fn one_of_two_nodes_keeps_its_lease_since_the_other_cannot_replace_it() {
    let mut cluster = Cluster::unstarted(1, &[]);
    cluster.peers = vec![1, 2];
    cluster.args.extend(WITH_HTTP.map(String::from));
    cluster.start(&[1, 2]);
    let topic = cluster.topic_on(&[1, 2], &[]);
    let mut partition = cluster.leader(&topic);
    partition.append(&batch(&["a"]));
    cluster.stop(2, Stop::Kill);
    assert_eq!(
        partition.produce_with_short_timeout(&batch(&["b"])),
        ErrorCode::REQUEST_TIMED_OUT
    );
    assert_eq!(
        (values(&partition.read_all()), cluster[1].get("/ready").status),
        (vec!["a".into()], 200)
    );
}
