//! The ISR, `min.insync.replicas`, eligible leaders, unclean elections, and reading from followers.

use std::fs::{self, File};

use raudal::protocol::ids::BrokerId;
use raudal::protocol::wire::*;

use crate::support::*;

#[test]
fn a_follower_that_lags_holds_writes_up_until_it_leaves_the_isr_and_rejoins_once_it_has_caught_up() {
    let mut cluster = Cluster::of_three(
        1,
        &["replica.lag.time.max.ms=1500", "broker.session.timeout.ms=60000"],
    );
    let roles @ [leader, other, slow] = cluster.roles();
    let topic = cluster.topic_on(&roles, &[]);
    let mut partition = cluster.leader(&topic);
    partition.append(&batch(&["a"]));
    cluster.pause(slow);
    assert_eq!(
        partition.produce_with_short_timeout(&batch(&["b"])),
        ErrorCode::REQUEST_TIMED_OUT
    );
    assert_eq!(partition.end_offset(), 1);
    assert_eq!(partition.append(&batch(&["c"])), 2);
    cluster.wait_for_isr(&topic, &[leader, other]);
    assert_eq!(cluster.any().connect().live_brokers(), [1, 2, 3]);
    cluster.resume(slow);
    assert_eq!(cluster.agreed_values(&topic), ["a", "b", "c"]);
}

#[test]
fn below_the_minimum_isr_acks_all_is_refused_and_the_high_watermark_stands_still() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [leader, follower, _] = cluster.roles();
    let topic = cluster.topic_on(&[leader, follower], &[]);
    let mut partition = cluster.leader(&topic);
    partition.append(&batch(&["a"]));
    cluster.pause(follower);
    partition.send_produce(newest::<ProduceRequest>(), -1, &batch(&["b"]));
    // A produce that waits for replication does not hold up the next append on its connection.
    partition.send_produce(newest::<ProduceRequest>(), 1, &batch(&["c"]));
    let log = cluster[leader].files(&topic, 0, ".log").remove(0);
    wait_for("both appends", || {
        (log.metadata().unwrap().len() >= 3 * batch(&["a"]).len() as u64).then_some(())
    });
    cluster.stop(follower, Stop::Kill);
    assert_eq!(
        partition.receive_produce().error_code.0,
        ErrorCode::NOT_ENOUGH_REPLICAS_AFTER_APPEND
    );
    assert_eq!(partition.receive_produce().base_offset.0, 2);

    assert_eq!(
        partition.produce(&batch(&["refused"])),
        Err(ErrorCode::NOT_ENOUGH_REPLICAS)
    );
    assert_eq!(
        (partition.end_offset(), values(&partition.fetch(0).unwrap())),
        (1, vec!["a".to_owned()])
    );
    cluster.start(&[follower]);
    partition.wait_for_end(3);
    assert_eq!(cluster.agreed_values(&topic), ["a", "b", "c"]);
}

#[test]
fn the_last_in_sync_replica_cannot_erase_committed_records_by_losing_its_tail() {
    for how in [Stop::Terminate, Stop::Kill] {
        // Turn the journal off, because it would restore the end of the log that this test removes.
        let mut cluster = Cluster::of_three(1, &["raudal.journal.max.batch.bytes=0"]);
        let [_, last, eligible] = cluster.roles();
        let topic = cluster.topic_on(&[last, eligible], &[]);
        let mut partition = cluster.leader(&topic);
        let kept = batch(&["a"]);
        assert_eq!(
            [partition.append(&kept), partition.append(&batch(&["b"]))],
            [0, 1]
        );
        cluster.stop(eligible, how);
        cluster.wait_for_state(&topic, "an eligible leader", |state| {
            state.eligible_leader_replicas == Some(vec![BrokerId(eligible)])
        });
        cluster.stop(last, Stop::Kill);
        let log = File::options()
            .write(true)
            .open(&cluster[last].files(&topic, 0, ".log")[0])
            .unwrap();
        log.set_len(kept.len() as u64).unwrap();
        // A power cut loses only unsynced records, so remove the files that say that these were synced.
        for marks in ["synced.mark", "recovery.checkpoint"].map(|name| cluster[last].files(&topic, 0, name)) {
            marks.iter().for_each(|path| fs::remove_file(path).unwrap());
        }

        cluster.start(&[last]);
        cluster.wait_for_leader(&topic, -1);
        cluster.start(&[eligible]);
        assert_eq!(cluster.agreed_values(&topic), ["a", "b"], "{how:?}");
    }
}

#[test]
fn a_replica_that_is_out_of_sync_leads_only_when_an_unclean_election_is_asked_for() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [_, leader, behind] = cluster.roles();
    let [by_request, by_setting] =
        [(); 2].map(|()| cluster.topic_on(&[leader, behind], &[("min.insync.replicas", "1")]));
    let write = |cluster: &Cluster, value| {
        [&by_request, &by_setting].map(|topic| cluster.leader(topic).append(&batch(&[value])))
    };
    write(&cluster, "a");
    cluster.stop(behind, Stop::Terminate);
    write(&cluster, "lost");
    cluster.stop(leader, Stop::Terminate);
    cluster.start(&[behind]);
    cluster.wait_for_leader(&by_request, -1);

    let mut admin = cluster[behind].connect();
    let refusal = admin.elect(&by_request, election_type::PREFERRED);
    assert_eq!(refusal, ErrorCode::PREFERRED_LEADER_NOT_AVAILABLE);
    assert_eq!(admin.elect(&by_request, election_type::UNCLEAN), OK);
    assert_eq!(admin.state(&by_setting).unwrap().leader_id, BrokerId::NONE);
    admin
        .for_partition(&by_setting, 0)
        .set("unclean.leader.election.enable", "true");
    assert_eq!(write(&cluster, "b"), [1, 1]);
    cluster.start(&[leader]);
    assert_eq!(
        [&by_request, &by_setting].map(|topic| cluster.agreed_values(topic)),
        [["a", "b"]; 2]
    );
}

#[test]
fn a_consumer_is_sent_to_the_follower_in_its_rack_which_serves_only_what_is_committed() {
    let mut cluster = Cluster::of_three(1, &[]);
    let roles @ [_, near, far] = cluster.roles();
    let topic = cluster.topic_on(&roles, &[("min.insync.replicas", "3")]);
    let mut leader = cluster.leader(&topic);
    let mut follower = cluster.replica(near, &topic);
    leader.append(&batch(&["a"]));
    let mut request = FetchRequest {
        rack_id: format!("node-{near}"),
        ..leader.fetch_request(0)
    };
    assert_eq!(leader.fetch_with(&request).0.preferred_read_replica.0, near);
    assert_eq!(
        follower.fetch_in(10, &request).0.error_code,
        ErrorCode::NOT_LEADER_OR_FOLLOWER
    );
    assert_eq!(
        follower.produce(&batch(&["no"])),
        Err(ErrorCode::NOT_LEADER_OR_FOLLOWER)
    );

    cluster.pause(far);
    leader.append_with_acks_1("b");
    (request.min_bytes, request.max_wait_ms) = (1, FOREVER_MS);
    assert_eq!(values(&follower.fetch_with(&request).1), ["a"]);
    request.topics = follower.fetch_request(1).topics;
    follower.connection.send(newest::<FetchRequest>(), &request, &[]);
    leader.connection.assert_serves();
    follower.connection.assert_no_reply_yet();
    cluster.resume(far);
    assert_eq!(values(&follower.receive_fetch().1), ["b"]);
}

#[test]
fn a_consumer_stays_with_the_leader_for_offsets_that_the_follower_in_its_rack_has_deleted() {
    let mut cluster = Cluster::unstarted(1, &["log.retention.check.interval.ms=50"]);
    cluster.peers = vec![1];
    cluster.start(&[1]);
    cluster.args.push("--retention-ms=3600000".into());
    cluster.start(&[2]);
    let topic = cluster.topic_on(&[1, 2], &[("segment.ms", "60000")]);
    let mut leader = cluster.leader(&topic);
    let mut follower = cluster.replica(2, &topic);
    leader.put(2 * HOUR_MS, "k=old");
    leader.put(0, "k=new");
    wait_for("the follower's retention", || {
        (follower.fetch(1).is_ok() && follower.fetch(0).is_err()).then_some(())
    });
    let [early, late] = [0, 1].map(|offset| FetchRequest {
        rack_id: "node-2".into(),
        ..leader.fetch_request(offset)
    });
    let (_, records) = wait_for("the leader to serve the offset itself", || {
        Some(leader.fetch_with(&early)).filter(|(found, _)| found.preferred_read_replica.0 == -1)
    });
    assert_eq!(values(&records), ["old"]);
    assert_eq!(leader.fetch_with(&late).0.preferred_read_replica.0, 2);
}

#[test]
fn a_consumer_is_sent_only_to_a_follower_that_has_its_listener() {
    let mut cluster = Cluster::unstarted(1, &[]);
    cluster.peers = vec![1];
    let common = cluster.args.clone();
    let inside = "--listener=INSIDE:PLAINTEXT://127.0.0.1:0,SPARE:PLAINTEXT://127.0.0.1:0";
    let both = "--listener=INSIDE:PLAINTEXT://127.0.0.1:0,OUTSIDE:PLAINTEXT://127.0.0.1:0";
    for (id, flags) in [
        (1, [both, "--rack=far"]),
        (2, [inside, "--rack=near"]),
        (3, [both, "--rack=near"]),
    ] {
        cluster.args = [common.clone(), flags.map(String::from).into()].concat();
        cluster.start(&[id]);
    }
    for (replicas, expected) in [(&[1, 2][..], -1), (&[1, 2, 3], 3)] {
        let topic = cluster.topic_on(replicas, &[]);
        cluster.leader(&topic).append(&batch(&["a"]));
        let mut outside = Connection::open(cluster[1].port_of("OUTSIDE")).for_partition(&topic, 0);
        let request = FetchRequest {
            rack_id: "near".into(),
            ..outside.fetch_request(0)
        };
        assert_eq!(outside.fetch_with(&request).0.preferred_read_replica.0, expected);
    }
}
