//! Incremental fetch sessions.

use raudal::protocol::ids::Uuid;
use raudal::protocol::wire::*;

use crate::support::*;

struct Session {
    connection: Connection,
    topic: Topic,
    id: i32,
    epoch: i32,
}

impl Session {
    /// Opens a session on each partition of a new topic.
    fn open(node: &Node, partitions: i32) -> Self {
        let topic = node.topic(partitions, &[]);
        let mut connection = node.connect();
        let positions = (0..partitions).map(|index| (index, 0));
        let response = connection.call(&FetchRequest {
            session_epoch: 0,
            ..topic.fetch_request(positions)
        });
        assert_eq!(connection.fetched(&response).len(), partitions as usize);
        assert_ne!(response.session_id, 0);
        Self {
            connection,
            topic,
            id: response.session_id,
            epoch: 0,
        }
    }

    /// Returns the next incremental request, with the positions that have changed.
    fn next(&mut self, moved: &[(i32, i64)]) -> FetchRequest {
        self.epoch += 1;
        let mut request = self.topic.fetch_request(moved.iter().copied());
        request.topics.retain(|topic| !topic.partitions.is_empty());
        FetchRequest {
            session_id: self.id,
            session_epoch: self.epoch,
            ..request
        }
    }

    /// Sends a fetch, and returns each partition in the response with the base offsets of its batches.
    #[track_caller]
    fn call(&mut self, request: &FetchRequest) -> Vec<(i32, Vec<i64>)> {
        self.connection.send(newest::<FetchRequest>(), request, &[]);
        self.receive()
    }

    #[track_caller]
    fn receive(&mut self) -> Vec<(i32, Vec<i64>)> {
        let response = self.connection.receive::<FetchRequest>();
        assert_eq!(
            (response.error_code, response.session_id),
            (ErrorCode::NONE, self.id)
        );
        let found = self.connection.fetched(&response);
        found
            .iter()
            .map(|(partition, bytes)| (partition.partition_index, base_offsets(bytes)))
            .collect()
    }

    #[track_caller]
    fn poll(&mut self, moved: &[(i32, i64)]) -> Vec<(i32, Vec<i64>)> {
        let request = self.next(moved);
        self.call(&request)
    }
}

#[test]
fn an_idle_incremental_fetch_of_1000_partitions_returns_none_of_them() {
    let node = Node::start(1, &[]);
    let mut session = Session::open(&node, 1000);
    assert_eq!(session.poll(&[]), []);
    assert!(session.connection.reply.len() < 32);
    node.partition(&session.topic, 637).append(&batch(&["news"]));
    assert_eq!(session.poll(&[]), [(637, vec![0])]);
    assert_eq!(session.poll(&[(637, 1)]), []);
}

#[test]
fn records_come_again_until_the_client_moves_on_and_when_it_seeks_back() {
    let node = Node::start(1, &[]);
    let mut session = Session::open(&node, 2);
    node.partition(&session.topic, 1).append(&batch(&["news"]));
    assert_eq!(session.poll(&[]), [(1, vec![0])]);
    assert_eq!(session.poll(&[]), [(1, vec![0])]);
    assert_eq!(session.poll(&[(1, 1)]), []);
    assert_eq!(session.poll(&[(1, 0)]), [(1, vec![0])]);
}

#[test]
fn an_append_wakes_an_incremental_long_poll() {
    let node = Node::start(1, &[]);
    let mut session = Session::open(&node, 3);
    let request = FetchRequest {
        max_wait_ms: FOREVER_MS,
        min_bytes: 1,
        ..session.next(&[])
    };
    session.connection.send(newest::<FetchRequest>(), &request, &[]);
    let mut writer = node.partition(&session.topic, 2);
    session.connection.assert_no_reply_yet();
    writer.append(&batch(&["news"]));
    assert_eq!(session.receive(), [(2, vec![0])]);
}

#[test]
fn a_forgotten_partition_is_left_out_until_it_is_added_again() {
    let node = Node::start(1, &[]);
    let mut session = Session::open(&node, 2);
    node.partition(&session.topic, 0).append(&batch(&["news"]));
    let forgotten = ForgottenTopic {
        topic_id: session.topic.id,
        partitions: vec![0],
        ..Default::default()
    };
    let request = FetchRequest {
        forgotten_topics_data: vec![forgotten],
        ..session.next(&[])
    };
    assert_eq!(session.call(&request), []);
    assert_eq!(session.poll(&[(0, 0)]), [(0, vec![0])]);
}

#[test]
fn partitions_take_turns_when_the_limit_fits_only_one() {
    let node = Node::start(1, &[]);
    let mut session = Session::open(&node, 3);
    for index in 0..3 {
        node.partition(&session.topic, index).append(&batch(&["news"]));
    }
    let mut served = [(); 3].map(|()| {
        let request = FetchRequest {
            max_bytes: 1,
            ..session.next(&[])
        };
        session
            .call(&request)
            .iter()
            .find(|(_, batches)| !batches.is_empty())
            .unwrap()
            .0
    });
    served.sort();
    assert_eq!(served, [0, 1, 2]);
}

#[test]
fn a_session_outlives_its_connection_and_refuses_a_wrong_epoch_or_id() {
    let node = Node::start(1, &[]);
    let mut session = Session::open(&node, 1);
    session.connection = node.connect();
    let request = session.next(&[]);
    for (wrong, expected) in [
        (
            FetchRequest {
                session_epoch: 7,
                ..request.clone()
            },
            ErrorCode::INVALID_FETCH_SESSION_EPOCH,
        ),
        (
            FetchRequest {
                session_id: session.id ^ 0x1000,
                ..request.clone()
            },
            ErrorCode::FETCH_SESSION_ID_NOT_FOUND,
        ),
    ] {
        let response = session.connection.call(&wrong);
        assert_eq!((response.error_code, response.responses.len()), (expected, 0));
    }
    assert_eq!(session.call(&request), []);
}

#[test]
fn a_session_cannot_switch_from_topic_ids_to_names() {
    let node = Node::start(1, &[]);
    let mut session = Session::open(&node, 1);
    let request = session.next(&[]);
    assert_eq!(
        session.connection.call_in(12, &request).error_code,
        ErrorCode::FETCH_SESSION_TOPIC_ID_ERROR
    );
}

#[test]
fn the_final_epoch_closes_a_session() {
    let node = Node::start(1, &[]);
    let mut session = Session::open(&node, 1);
    let close = FetchRequest {
        session_id: session.id,
        ..session.topic.fetch_request([(0, 0)])
    };
    let response = session.connection.call(&close);
    assert_eq!((response.session_id, response.responses.len()), (0, 1));
    let request = session.next(&[]);
    assert_eq!(
        session.connection.call(&request).error_code,
        ErrorCode::FETCH_SESSION_ID_NOT_FOUND
    );
}

#[test]
fn a_session_reports_that_its_topic_was_deleted() {
    let node = Node::start(1, &[]);
    let mut session = Session::open(&node, 1);
    assert_eq!(session.poll(&[]), []);
    node.connect().delete(Some(&session.topic.name), Uuid::NONE);
    let request = session.next(&[]);
    assert!(
        session.connection.call(&request).responses[0].partitions[0]
            .error_code
            .is_error()
    );
}

#[test]
fn a_batch_above_its_partitions_limit_gets_its_turn_between_busy_neighbours() {
    let node = Node::start(1, &[]);
    let mut session = Session::open(&node, 3);
    for (index, batch) in [batch(&["small"]), bulky_batch(3000), batch(&["small"])]
        .iter()
        .enumerate()
    {
        node.partition(&session.topic, index as i32).append(batch);
    }
    let mut request = session.next(&[(0, 0), (1, 0), (2, 0)]);
    request.topics[0]
        .partitions
        .iter_mut()
        .for_each(|partition| partition.partition_max_bytes = 1000);
    assert_eq!(session.call(&request), [(0, vec![0]), (1, vec![]), (2, vec![0])]);
    assert_eq!(session.poll(&[])[0], (1, vec![0]));
}
