//! A transaction's life: ending it, repeats, fencing, timeouts and limits.

use raudal::protocol::ids::ProducerId;
use raudal::protocol::wire::*;

use crate::support::Generation::*;
use crate::support::*;

#[test]
fn a_transaction_over_several_shards_commits_or_aborts_as_a_whole() {
    let node = Node::for_transactions(2, &[]);
    for generation in GENERATIONS {
        let topic = node.topic(2, &[]);
        let mut producer = node.transactional_producer(generation);
        let leaders = node.connect().describe(&topic.name).partitions;
        assert_ne!(leaders[0].leader_id, leaders[1].leader_id);
        let mut partitions = [0, 1].map(|index| node.partition(&topic, index));
        for (words, commits) in [("k=a k=b", COMMIT), ("k=no", ABORT), ("k=c", COMMIT)] {
            partitions
                .iter_mut()
                .for_each(|partition| _ = producer.write(partition, words));
            producer.decide(commits);
        }
        producer.wait_for_state("CompleteCommit");
        assert_eq!(producer.identity.1, if generation == Newer { 3 } else { 0 });
        for partition in &mut partitions {
            assert_eq!(partition.committed(), ["a", "b", "c"], "{generation:?}");
            assert_eq!((partition.stable_offset(), partition.end_offset()), (7, 7));
        }
    }
}

#[test]
fn a_repeated_request_has_no_further_effect() {
    let node = Node::for_transactions(1, &[]);
    for (generation, commits) in GENERATIONS.into_iter().flat_map(|it| [(it, COMMIT), (it, ABORT)]) {
        let mut partition = node.new_partition(&[]);
        let mut producer = node.transactional_producer(generation);
        let bumped = (producer.identity.0, 1);
        assert_eq!([producer.init(), producer.init()], [Ok(bumped); 2]);
        producer.identity = bumped;

        let batch = producer.write(&mut partition, "k=a");
        assert_eq!(
            (producer.add(&partition), producer.send(&mut partition, &batch)),
            (Ok(()), Ok(0))
        );
        let next = producer.try_end(commits).unwrap();
        assert_eq!(producer.try_end(commits), Ok(next));
        partition.wait_for_end(2);
        assert_eq!(producer.try_end(commits), Ok(next));
        assert_eq!(producer.try_end(!commits), Err(ErrorCode::INVALID_TXN_STATE));
        assert_eq!(
            (partition.end_offset(), partition.committed().len()),
            (2, commits.into())
        );
    }
}

#[test]
fn only_a_newer_client_may_abort_nothing_and_none_may_commit_it() {
    let node = Node::for_transactions(1, &[]);
    let [mut older, mut newer] = GENERATIONS.map(|generation| node.transactional_producer(generation));
    let refusals = [older.try_end(COMMIT), older.try_end(ABORT), newer.try_end(COMMIT)];
    assert_eq!(refusals, [Err(ErrorCode::INVALID_TXN_STATE); 3]);
    assert_eq!(newer.try_end(ABORT), Ok((newer.identity.0, 1)));
}

#[test]
fn a_late_end_txn_does_not_end_the_next_transaction() {
    let node = Node::for_transactions(1, &[]);
    let mut partition = node.new_partition(&[]);
    let mut producer = node.transactional_producer(Newer);
    let late = producer.end_request(COMMIT);
    producer.transact(&mut partition, "k=a", COMMIT);
    producer.write(&mut partition, "k=no");
    assert_eq!(
        producer.connection.call(&late).error_code,
        ErrorCode::PRODUCER_FENCED
    );
    assert_eq!(producer.state(), "Ongoing");
    producer.end(ABORT);
    assert_eq!(partition.committed(), ["a"]);
}

#[test]
fn a_late_produce_does_not_leave_a_transaction_hanging() {
    let node = Node::for_transactions(2, &[]);
    for (generation, code) in [
        (Older, ErrorCode::INVALID_TXN_STATE),
        (Newer, ErrorCode::INVALID_PRODUCER_EPOCH),
    ] {
        let topic = node.topic(2, &[]);
        let mut producer = node.transactional_producer(generation);
        let mut partitions = [0, 1].map(|index| node.partition(&topic, index));
        producer.write(&mut partitions[0], "k=a");
        let late = partitions
            .each_ref()
            .map(|partition| producer.batch(partition, "k=late"));
        producer.end(ABORT);
        for ((partition, late), end) in partitions.iter_mut().zip(late).zip([2, 0]) {
            assert_eq!(producer.send(partition, &late), Err(code), "{generation:?}");
            assert_eq!((partition.stable_offset(), partition.end_offset()), (end, end));
        }
    }
}

#[test]
fn partitions_are_added_all_or_none_in_every_version() {
    let node = Node::for_transactions(1, &[]);
    let topic = node.topic(2, &[]);
    let mut producer = node.transactional_producer(Older);
    for version in AddPartitionsToTxnRequest::VERSIONS {
        let refusals = [
            ErrorCode::OPERATION_NOT_ATTEMPTED,
            ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
        ];
        assert_eq!(producer.add_in(version, &topic, &[1, 2]), refusals);
        assert_eq!(producer.add_in(version, &topic, &[0]), [OK]);
        assert_eq!(producer.describe().unwrap().topics[0].partitions, [0]);
    }
}

#[test]
fn a_new_producer_aborts_and_fences_the_one_that_had_its_id() {
    let node = Node::for_transactions(2, &[]);
    for generation in GENERATIONS {
        let mut partition = node.new_partition(&[]);
        let mut old = node.transactional_producer(generation);
        old.write(&mut partition, "k=no");
        let mut new = node.transactional_producer_named(&old.id, generation).started();
        assert!(new.identity.0 == old.identity.0 && new.identity.1 > old.identity.1);
        new.write(&mut partition, "k=a");

        let zombie = old.batch(&partition, "k=zombie");
        assert_eq!(
            old.send(&mut partition, &zombie),
            Err(ErrorCode::INVALID_PRODUCER_EPOCH)
        );
        let refusals = [
            old.add(&partition).err(),
            old.try_end(COMMIT).err(),
            old.init().err(),
        ];
        assert_eq!(refusals, [Some(ErrorCode::PRODUCER_FENCED); 3]);
        for version in EndTxnRequest::VERSIONS {
            let code = if version < 2 {
                ErrorCode::INVALID_PRODUCER_EPOCH
            } else {
                ErrorCode::PRODUCER_FENCED
            };
            assert_eq!(
                old.connection
                    .call_in(version, &old.end_request(ABORT))
                    .error_code,
                code
            );
        }
        new.end(COMMIT);
        assert_eq!(partition.committed(), ["a"]);
    }
}

#[test]
fn a_transaction_that_times_out_is_aborted_and_its_producer_can_start_afresh() {
    let node = Node::for_transactions(1, &[]);
    for generation in GENERATIONS {
        let mut partition = node.new_partition(&[]);
        let mut producer = node.transactional_producer(generation);
        producer.timeout_ms = 500;
        producer = producer.started();
        producer.write(&mut partition, "k=no");
        producer.wait_for_state("CompleteAbort");
        assert_eq!(producer.try_end(COMMIT), Err(ErrorCode::PRODUCER_FENCED));

        producer.timeout_ms = FOREVER_MS;
        producer.started().transact(&mut partition, "k=a", COMMIT);
        assert_eq!(partition.committed(), ["a"]);
    }
}

#[test]
fn a_bad_timeout_an_empty_id_and_the_wrong_shard_are_refused() {
    let node = Node::for_transactions(2, &["transaction.max.timeout.ms=600000"]);
    let mut producer = node.transactional_producer(Newer);
    for timeout_ms in [-1, 0, 600_001] {
        producer.timeout_ms = timeout_ms;
        assert_eq!(producer.init(), Err(ErrorCode::INVALID_TRANSACTION_TIMEOUT));
    }
    producer.timeout_ms = FOREVER_MS;
    producer.connection = node.connect_to(node.brokers.iter().find(|it| it.0 != producer.broker).unwrap().0);
    let refusals = [
        producer.init().err(),
        producer.try_end(ABORT).err(),
        producer.describe().err(),
    ];
    assert_eq!(refusals, [Some(ErrorCode::NOT_COORDINATOR); 3]);
    producer.id.clear();
    assert_eq!(producer.init(), Err(ErrorCode::INVALID_REQUEST));
}

#[test]
fn an_idle_id_is_forgotten_and_one_with_an_open_transaction_is_not() {
    let settings = [
        "transactional.id.expiration.ms=1000",
        "transaction.remove.expired.transaction.cleanup.interval.ms=20",
    ];
    let node = Node::for_transactions(1, &settings);
    let mut partition = node.new_partition(&[]);
    let mut busy = node.transactional_producer(Newer);
    busy.write(&mut partition, "k=a");
    let mut idle = node.transactional_producer(Older);
    wait_for("the id to expire", || {
        idle.describe()
            .err()
            .filter(|it| *it == ErrorCode::TRANSACTIONAL_ID_NOT_FOUND)
    });
    assert_eq!(idle.add(&partition), Err(ErrorCode::INVALID_PRODUCER_ID_MAPPING));
    assert_ne!(idle.init().unwrap().0, idle.identity.0);
    assert_eq!(busy.state(), "Ongoing");
}

#[test]
fn past_the_memory_bound_nothing_new_is_taken_on_and_open_transactions_still_end() {
    let node = Node::for_transactions(1, &["raudal.transaction.memory.bytes=1024"]);
    let mut partition = node.new_partition(&[]);
    let mut producer = node.transactional_producer(Older);
    producer.write(&mut partition, "k=a");
    let refusal = (0..8).find_map(|number| {
        node.transactional_producer_named(&number.to_string(), Newer)
            .init()
            .err()
    });
    assert_eq!(refusal, Some(ErrorCode::POLICY_VIOLATION));
    let refusal = (0..8).find_map(|_| producer.add(&node.new_partition(&[])).err());
    assert_eq!(refusal, Some(ErrorCode::POLICY_VIOLATION));
    producer.end(COMMIT);
    assert_eq!(partition.committed(), ["a"]);
}

#[test]
fn a_deleted_topic_does_not_hold_up_a_commit() {
    let node = Node::for_transactions(1, &[]);
    let mut deleted = node.new_partition(&[]);
    let mut kept = node.new_partition(&[]);
    let mut producer = node.transactional_producer(Newer);
    producer.write(&mut deleted, "k=a");
    assert_eq!(node.connect().delete(None, deleted.topic.id).error_code, OK);
    producer.transact(&mut kept, "k=b", COMMIT);
    assert_eq!(kept.committed(), ["b"]);
}

#[test]
fn two_producers_that_send_zeros_for_no_identity_never_share_one() {
    let node = Node::for_transactions(1, &[]);
    // The first round gets the cluster's very first producer id.
    for name in ["first", "later"] {
        let [mut first, mut second] = [(); 2].map(|()| node.transactional_producer_named(name, Older));
        (first.identity, second.identity) = ((ProducerId(0), 0), (ProducerId(0), 0));
        let mut first = first.started();
        assert_eq!(second.init(), Err(ErrorCode::PRODUCER_FENCED), "{name}");
        assert_eq!(first.init(), Ok((first.identity.0, 1)), "{name}");
        assert_eq!(second.init(), Err(ErrorCode::PRODUCER_FENCED), "{name}");
    }
}

#[test]
fn a_newer_client_cannot_commit_a_second_batch_without_its_first() {
    let node = Node::for_transactions(1, &[]);
    let mut partition = node.new_partition(&[]);
    let mut producer = node.transactional_producer(Newer);
    let [first, second] = ["k=a", "k=b"].map(|words| producer.batch(&partition, words));
    assert_eq!(
        producer.send(&mut partition, &second),
        Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER)
    );
    assert_eq!(
        [first, second].map(|batch| producer.send(&mut partition, &batch)),
        [Ok(0), Ok(1)]
    );
}
