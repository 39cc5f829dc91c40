//! Describing and listing producers and transactions.

use raudal::protocol::wire::*;

use crate::support::Generation::*;
use crate::support::*;

#[test]
fn a_transaction_and_its_producer_are_described() {
    let node = Node::for_transactions(1, &[]);
    let mut partition = node.new_partition(&[]);
    let mut producer = node.transactional_producer(Newer);
    assert_eq!(
        (producer.state(), partition.producers()),
        ("Empty".into(), Ok(vec![]))
    );
    partition.put(0, "k=a");
    let before_ms = now_ms();
    producer.write(&mut partition, "k=b k=c");
    let found = producer.describe().unwrap();
    assert_eq!((found.producer_id, found.producer_epoch), producer.identity);
    assert_eq!(
        (&*found.transaction_state, found.transaction_timeout_ms),
        ("Ongoing", FOREVER_MS)
    );
    assert!((before_ms - 1000..=now_ms()).contains(&found.transaction_start_time_ms));
    assert_eq!(
        found.topics,
        [TransactionTopic {
            topic: partition.topic.name.clone(),
            partitions: vec![0]
        }]
    );

    let mut active = || {
        let it = partition.producers().unwrap().remove(0);
        (
            it.producer_id,
            it.producer_epoch,
            it.last_sequence,
            it.current_txn_start_offset.0,
        )
    };
    assert_eq!(active(), (producer.identity.0, 0, 1, 1));
    producer.end(COMMIT);
    assert_eq!(active(), (producer.identity.0, 1, -1, -1));
    assert_eq!(producer.describe().unwrap().topics, []);
    partition.index = 1;
    assert_eq!(partition.producers(), Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION));
}

#[test]
fn transactions_are_listed_by_state_producer_age_and_pattern() {
    let node = Node::for_transactions(1, &[]);
    let [idle, mut open] = ["idle", "open"].map(|id| node.transactional_producer_named(id, Newer).started());
    open.write(&mut node.new_partition(&[]), "k=a");
    let all = ListTransactionsRequest::default;
    let mut connection = node.connect();
    for version in ListTransactionsRequest::VERSIONS {
        assert_eq!(connection.call_in(version, &all()).transaction_states.len(), 2);
    }
    let ongoing = ListTransactionsRequest {
        state_filters: vec!["Ongoing".into(), "Odd".into()],
        ..all()
    };
    let matching = |pattern: &str| ListTransactionsRequest {
        transactional_id_pattern: Some(pattern.into()),
        ..all()
    };
    assert_eq!(connection.call(&ongoing).unknown_state_filters, ["Odd"]);
    assert_eq!(
        connection.call(&matching("(")).error_code,
        ErrorCode::INVALID_REGULAR_EXPRESSION
    );
    for (request, expected) in [
        (
            ListTransactionsRequest {
                duration_filter: HOUR_MS,
                ..ongoing.clone()
            },
            vec![],
        ),
        (ongoing, vec!["open"]),
        (
            ListTransactionsRequest {
                producer_id_filters: vec![idle.identity.0],
                ..all()
            },
            vec!["idle"],
        ),
        (matching("o.*"), vec!["open"]),
        (matching("pe"), vec![]),
    ] {
        let listed = connection.call(&request).transaction_states;
        assert_eq!(
            sorted(listed.iter().map(|it| &*it.transactional_id)),
            expected,
            "{request:?}"
        );
    }
}
