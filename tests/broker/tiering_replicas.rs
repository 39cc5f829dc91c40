//! Tiered partitions with several replicas: new replicas, changes of leader and unclean elections.

use raudal::protocol::wire::*;

use crate::support::*;

#[test]
fn a_wiped_replica_copies_only_the_local_tail_and_still_knows_the_epochs_and_producers() {
    let bucket = BucketDir::create();
    let mut cluster = bucket.start_cluster();
    let [first, second, wiped] = cluster.roles();
    let topic = cluster.topic_on(&[first, second, wiped], &ONLY_REMOTE);
    let mut partition = cluster.leader(&topic);
    let idempotent = sequenced_batch(partition.connection.new_producer(), 0, 0);
    assert_eq!(partition.append(&idempotent), 0);
    let first_epoch = cluster.state(&topic).leader_epoch.0;
    cluster.move_leadership(&topic, &[second, first, wiped]);
    cluster.leader(&topic).put(0, "k=a");
    for node in 1..=3 {
        cluster[node].wait_for_first_local_offset(&topic, 3);
    }

    cluster.leader(&topic).set("local.retention.ms", "-2");
    cluster.wipe(wiped);
    cluster.leader(&topic).put(0, "k=b");
    cluster.start(&[wiped]);
    cluster.wait_for_isr(&topic, &[1, 2, 3]);
    assert_eq!(cluster[wiped].first_local_offset(&topic), Some(3));
    cluster.stop(wiped, Stop::Kill);
    cluster.start(&[wiped]);
    cluster.wait_for_isr(&topic, &[1, 2, 3]);
    cluster.move_leadership(&topic, &[wiped, first, second]);

    let mut partition = cluster.leader(&topic);
    assert_eq!(partition.start_offset(), 0);
    assert_eq!(partition.epoch_end(first_epoch).end_offset.0, 2);
    assert_eq!(partition.append(&idempotent), 0);
    assert_eq!(partition.put(0, "k=c"), 4);
    let uploaded = bucket.wait_for_offsets(&topic, 0, 5);
    assert_eq!(values(&uploaded.batches)[2..], ["a", "b", "c"]);
}

#[test]
fn an_unclean_election_loses_no_uploaded_record_and_reuses_no_uploaded_offset() {
    let bucket = BucketDir::create();
    let mut cluster = bucket.start_cluster();
    let [_, leader, behind] = cluster.roles();
    let topic = cluster.topic_on(&[leader, behind], &[ONLY_REMOTE[0], ("min.insync.replicas", "1")]);
    cluster.leader(&topic).put(0, "k=a");
    cluster.stop(behind, Stop::Terminate);
    cluster.leader(&topic).put(0, "k=b k=c");
    // Only the deletion of the local segment shows that the upload has been confirmed.
    cluster.leader(&topic).set("local.retention.ms", "0");
    cluster[leader].wait_for_first_local_offset(&topic, 3);
    cluster.leader(&topic).set("local.retention.ms", "-2");
    cluster.stop(leader, Stop::Terminate);
    cluster.start(&[behind]);
    cluster.wait_for_leader(&topic, -1);
    assert_eq!(
        cluster[behind].connect().elect(&topic, election_type::UNCLEAN),
        OK
    );

    assert_eq!(cluster.leader(&topic).put(0, "k=d"), 3);
    assert_eq!(
        values(&bucket.wait_for_offsets(&topic, 0, 4).batches),
        ["a", "b", "c", "d"]
    );
    cluster.start(&[leader]);
    cluster.wait_for_isr(&topic, &[leader, behind]);
    // The new leader's disk has only a filler in the place of these records.
    let mut partition = cluster.leader(&topic);
    let fetched = wait_for("the download", || {
        partition.fetch(1).ok().filter(|bytes| !bytes.is_empty())
    });
    assert_eq!(values(&fetched)[..2], ["b", "c"]);
    // A consumer that has read them is not told that the log has diverged.
    let uploaded_epoch = headers(&fetched)[0].leader_epoch.0;
    assert_eq!(partition.epoch_end(uploaded_epoch).end_offset.0, 3);
}
