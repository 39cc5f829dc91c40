//! DescribeLogDirs and AlterReplicaLogDirs on a node with one data directory. Each shard answers for its own replicas.

use std::path::Path;

use raudal::protocol::wire::*;

use crate::support::*;

fn sizes(dir: &LogDir) -> Vec<(String, i32, i64)> {
    let mut sizes = Vec::new();
    for SizedTopic { name, partitions } in &dir.topics {
        sizes.extend(
            partitions
                .iter()
                .map(|found| (name.clone(), found.partition_index, found.partition_size)),
        );
    }
    sizes.sort();
    sizes
}

#[test]
fn each_shard_reports_the_size_of_its_own_partitions_in_every_version() {
    let node = Node::start(2, &[]);
    let topic = node.topic(4, &[]);
    let sent = [100, 200, 300, 400].map(bulky_batch);
    for (index, batch) in (0..).zip(&sent) {
        node.partition(&topic, index).append(batch);
    }
    let partitions = node.connect().describe(&topic.name).partitions;
    for &(broker, _) in &node.brokers {
        let own = partitions
            .iter()
            .zip(&sent)
            .filter(|(found, _)| found.leader_id == broker);
        let expected: Vec<_> = own
            .map(|(found, batch)| (topic.name.clone(), found.partition_index, batch.len() as i64))
            .collect();
        assert_eq!(expected.len(), 2);
        for version in DescribeLogDirsRequest::VERSIONS {
            let reply = node
                .connect_to(broker)
                .call_in(version, &DescribeLogDirsRequest::default());
            let [dir] = &reply.results[..] else {
                panic!("{reply:?}")
            };
            assert_eq!(
                (reply.error_code, dir.error_code),
                (ErrorCode::NONE, ErrorCode::NONE)
            );
            assert_eq!(Path::new(&dir.log_dir), node.dir().canonicalize().unwrap());
            assert_eq!(sizes(dir), expected, "v{version}");
            assert_eq!(
                (1..=dir.total_bytes).contains(&dir.usable_bytes),
                version >= 4,
                "{dir:?}"
            );
        }
    }
}

#[test]
fn only_the_partitions_that_were_asked_for_and_exist_are_reported() {
    let node = Node::start(1, &[]);
    let [topic, _other] = [3, 1].map(|partitions| node.topic(partitions, &[]).name);
    let ask = |topics| {
        sizes(
            &node
                .connect()
                .call(&DescribeLogDirsRequest {
                    topics: Some(topics),
                    ..Default::default()
                })
                .results[0],
        )
    };
    let asked = [topic.clone(), fresh_name()].map(|topic| TopicToSize {
        topic,
        partitions: vec![1, 7, -1],
    });
    assert_eq!(ask(asked.into()), [(topic, 1, 0)]);
    assert_eq!(ask(Vec::new()), []);
}

#[test]
fn a_replica_may_be_sent_only_to_the_directory_that_it_is_in() {
    let node = Node::start(2, &[]);
    let topic = node.topic(1, &[]);
    let own = node.connect().describe(&topic.name).partitions[0].leader_id;
    let other = node.brokers.iter().find(|(id, _)| *id != own).unwrap().0;
    let dir = node.dir().canonicalize().unwrap();
    for version in AlterReplicaLogDirsRequest::VERSIONS {
        let alter = |broker, index, dir: &Path| {
            let reply = node
                .connect_to(broker)
                .call_in(version, &topic.dir_request(index, dir));
            reply.results[0].partitions[0].error_code
        };
        assert_eq!(alter(own, 0, &dir), ErrorCode::NONE);
        assert_eq!(alter(own, 0, &dir.join("other")), ErrorCode::LOG_DIR_NOT_FOUND);
        assert_eq!(alter(own, 1, &dir), ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
        assert_eq!(alter(other, 0, &dir), ErrorCode::REPLICA_NOT_AVAILABLE);
    }
}
