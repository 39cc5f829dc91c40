//! Bits that flip on the disk are found, kept from consumers, and repaired from another replica.

use std::fs;

use raudal::protocol::wire::*;

use crate::support::*;

const VALUES: [&str; 5] = ["a", "b", "c", "d", "e"];
/// Byte positions in a batch's base offset, length, leader epoch and record. The checksum covers only the last of them.
const PLACES: [usize; 4] = [7, 11, 15, 67];
const EAGER_SCRUB: &str = "raudal.scrub.interval.ms=100";

/// Returns the position in the segment of byte `place` of the batch at `offset`.
fn byte_of(offset: usize, place: usize) -> usize {
    offset * batch(&["a"]).len() + place
}

fn fill(mut partition: Partition) {
    VALUES
        .iter()
        .for_each(|value| _ = partition.append(&batch(&[value])));
}

fn verify(node: &Node) -> Process {
    let mut process = Process::spawn(raudal().args(["log", "verify"]).arg(node.dir()));
    process.wait();
    process
}

#[test]
fn on_one_node_a_damaged_batch_gets_an_error_and_the_rest_stays_readable() {
    let mut node = Node::with_http(1, &[]);
    let topics = PLACES.map(|_| node.topic(1, &[("index.interval.bytes", "0")]));
    topics.iter().for_each(|topic| fill(node.partition(topic, 0)));
    node.stop(Stop::Terminate);
    topics
        .iter()
        .zip(PLACES)
        .for_each(|(topic, place)| flip_bit_on_disk(&node.first_segment(topic), byte_of(2, place)));
    let report = String::from_utf8(verify(&node).stdout()).unwrap();
    assert!(
        topics.iter().all(|topic| report.contains(&topic.name)),
        "{report}"
    );

    node.start_again(1, &["--http", "127.0.0.1:0"]);
    for topic in &topics {
        let mut partition = node.partition(topic, 0);
        assert_eq!(values(&partition.fetch(0).unwrap()), ["a", "b"]);
        assert_eq!(partition.fetch(2), Err(ErrorCode::CORRUPT_MESSAGE));
        assert_eq!(values(&partition.fetch(3).unwrap()), ["d", "e"]);
    }
    node.wait_for_log_line("offsets 2 to 2 cannot be read");
    assert_eq!(node.metrics().sum("raudal_damaged_replicas"), 4.0);
    wait_for("the status", || {
        node.run("cluster status", "")
            .contains("4 partitions are damaged")
            .then_some(())
    });
    assert_eq!(node.doctor().figure("replica-damaged", "partitions"), 4);

    node.run("cluster accept-loss --all", "");
    node.run("cluster status --wait", "");
    for topic in &topics {
        assert_eq!(values(&node.partition(topic, 0).read_all()), ["a", "b", "d", "e"]);
        assert_eq!(node.partition(topic, 0).append(&batch(&["f"])), 5);
    }
}

#[test]
fn a_batch_that_was_served_before_is_checked_again_when_it_comes_from_the_disk() {
    // Use the build's disk, because the system's temporary directory may be in memory, where nothing is read from a
    // disk.
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let node = Node::start_command(|_| serve(dir.path(), 1, &[]));
    let topic = node.topic(1, &[]);
    fill(node.partition(&topic, 0));
    let segment = dir
        .path()
        .join(format!("{}-0/00000000000000000000.log", topic.name));
    wait_for("the segment", || {
        (segment.metadata().ok()?.len() == byte_of(5, 0) as u64).then_some(())
    });
    assert_eq!(values(&node.partition(&topic, 0).fetch(0).unwrap()), VALUES);
    flip_bit_on_disk(&segment, byte_of(2, 67));
    assert_eq!(values(&node.partition(&topic, 0).fetch(0).unwrap()), ["a", "b"]);
}

#[test]
fn replicas_that_are_all_damaged_in_different_places_are_found_by_the_scrub_and_repair_each_other() {
    let cluster = Cluster::of_three(1, &[EAGER_SCRUB, "auto.leader.rebalance.enable=false"]);
    let topic = cluster.topic_on(&[1, 2, 3], &[("index.interval.bytes", "0")]);
    fill(cluster.leader(&topic));
    let segments = [1, 2, 3].map(|id| cluster[id].first_segment(&topic));
    let read = || segments.each_ref().map(|path| fs::read(path).unwrap());
    let sound = wait_for("the segments", || {
        Some(read()).filter(|all| all.iter().all(|it| it.len() == byte_of(5, 0)))
    });

    segments
        .iter()
        .enumerate()
        .for_each(|(offset, path)| flip_bit_on_disk(path, byte_of(offset, PLACES[offset])));
    [1, 2, 3]
        .into_iter()
        .for_each(|id| cluster[id].wait_for_log_line("repaired offsets"));
    assert_eq!(read(), sound);
    cluster.any().run("cluster status --wait", "");
    assert_eq!(cluster.agreed_values(&topic), VALUES);
}

#[test]
fn a_damaged_leader_makes_way_so_that_a_replaced_node_copies_every_partition() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [sound, leader, replaced] = cluster.roles();
    let topics = [(); 3].map(|()| cluster.topic_on(&[leader, sound, replaced], &[]));
    topics.iter().for_each(|topic| fill(cluster.leader(topic)));
    cluster.stop(leader, Stop::Terminate);
    flip_bit_on_disk(&cluster[leader].first_segment(&topics[1]), byte_of(2, 67));
    cluster.start(&[leader]);
    for topic in &topics {
        cluster.wait_for_isr(topic, &[1, 2, 3]);
        cluster.move_leadership(topic, &[leader, sound, replaced]);
    }

    cluster.wipe(replaced);
    cluster.start(&[replaced]);
    topics
        .iter()
        .for_each(|topic| assert_eq!(cluster.agreed_values(topic), VALUES));
    cluster[leader].wait_for_log_line("repaired offsets 2 to 2");
    assert_eq!(
        topics.map(|topic| cluster.state(&topic).leader_id.0),
        [leader, sound, leader]
    );
}

#[test]
fn a_group_stays_available_beside_a_damaged_copy_of_its_offsets() {
    let mut cluster = Cluster::of_three(1, &["offsets.topic.num.partitions=1"]);
    let topic = cluster.topic_on(&[1, 2, 3], &[]);
    (1..4).for_each(|offset| cluster.group("readers").commit(&topic, &[(0, offset)]));
    let described = cluster.any().connect().describe("__consumer_offsets");
    let offsets = Topic {
        name: "__consumer_offsets".to_owned(),
        id: described.topic_id,
    };
    let replicas = numbers(&cluster.state(&offsets).replica_nodes);
    cluster.wait_for_isr(&offsets, &replicas);
    cluster.stop(replicas[0], Stop::Terminate);
    flip_bit_on_disk(&cluster[replicas[0]].first_segment(&offsets), 70);
    cluster.start(&[replicas[0]]);
    cluster.wait_for_isr(&offsets, &replicas);

    cluster.any().connect().elect(&offsets, election_type::PREFERRED);
    cluster[replicas[0]].wait_for_log_line("repaired offsets");
    assert_eq!(cluster.group("readers").offsets(&topic), [(0, 3)]);
}

#[test]
fn a_damaged_index_of_aborted_transactions_exposes_nothing_and_is_rebuilt() {
    let mut node = Node::for_transactions(1, &[]);
    let mut partition = node.new_partition(&[]);
    let mut producer = node.transactional_producer(Generation::Newer);
    producer.transact(&mut partition, "k=aborted", false);
    producer.transact(&mut partition, "k=committed", true);
    let topic = partition.topic.clone();
    let expected = partition.committed();
    node.stop(Stop::Terminate);
    // This is the last byte of the producer's id.
    flip_bit_on_disk(&node.files(&topic, 0, ".txnindex")[0], 9);
    assert!(
        String::from_utf8(verify(&node).stdout())
            .unwrap()
            .contains(".txnindex is damaged")
    );

    node.start_again(1, &[]);
    let mut partition = node.partition(&topic, 0);
    let request = partition.committed_request(0);
    assert_eq!(
        partition.fetch_with(&request).0.error_code,
        ErrorCode::KAFKA_STORAGE_ERROR
    );
    wait_for("the rebuilt index", || {
        (partition.fetch_with(&request).0.error_code == OK).then_some(())
    });
    assert_eq!(partition.committed(), expected);
}

#[test]
fn accepting_the_loss_of_an_abort_marker_commits_nothing() {
    let mut node = Node::for_transactions(1, &[]);
    let mut partition = node.new_partition(&[]);
    let mut producer = node.transactional_producer(Generation::Older);
    producer.transact(&mut partition, "k=aborted", false);
    producer.transact(&mut partition, "k=committed", true);
    let topic = partition.topic.clone();
    let expected = partition.committed();
    let marker_byte = headers(&partition.read_all())[0].size_bytes;
    node.stop(Stop::Terminate);
    flip_bit_on_disk(&node.first_segment(&topic), marker_byte + 67);

    node.start_again(1, &[]);
    assert_eq!(
        node.partition(&topic, 0).fetch(1),
        Err(ErrorCode::CORRUPT_MESSAGE)
    );
    node.run(&format!("cluster accept-loss {} 0", topic.name), "");
    wait_for("the salvage", || {
        node.connect().for_partition(&topic, 0).fetch(1).ok()
    });
    assert_eq!(node.partition(&topic, 0).committed(), expected);
}

#[test]
fn a_wrong_digit_in_the_epochs_file_changes_no_answer() {
    let mut node = Node::start(1, &[]);
    let topic = node.topic(1, &[]);
    fill(node.partition(&topic, 0));
    node.restart(Stop::Terminate);
    fill(node.partition(&topic, 0));
    node.stop(Stop::Terminate);
    let path = node.dir_of(&topic).join("leader-epoch-checkpoint");
    assert_eq!(fs::read_to_string(&path).unwrap(), "0\n2\n0 0\n1 5\n");
    fs::write(&path, "0\n2\n0 0\n1 4\n").unwrap();
    assert!(
        String::from_utf8(verify(&node).stdout())
            .unwrap()
            .contains("leader-epoch-checkpoint is damaged")
    );

    node.start_again(1, &[]);
    assert_eq!(node.partition(&topic, 0).epoch_end(0).end_offset.0, 5);
}

#[test]
fn damage_among_deleted_records_does_not_keep_a_follower_from_catching_up() {
    let mut cluster = Cluster::of_three(1, &[]);
    let [other, damaged, away] = cluster.roles();
    let topic = cluster.topic_on(&[damaged, other, away], &[]);
    cluster.stop(away, Stop::Terminate);
    fill(cluster.leader(&topic));
    assert_eq!(cluster.leader(&topic).trim(4), Ok(4));
    cluster.stop(damaged, Stop::Terminate);
    flip_bit_on_disk(&cluster[damaged].first_segment(&topic), byte_of(2, 67));
    cluster.start(&[damaged]);
    cluster.wait_for_isr(&topic, &[damaged, other]);
    cluster.move_leadership(&topic, &[damaged, other, away]);

    cluster.start(&[away]);
    cluster.wait_for_isr(&topic, &[damaged, other, away]);
    cluster[damaged].wait_for_log_line("repaired offsets");
}
