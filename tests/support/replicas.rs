//! Places, elects and reassigns the replicas of a cluster's partitions, and compares their contents.

use raudal::protocol::ids::BrokerId;
use raudal::protocol::wire::*;

use super::*;

pub fn numbers(brokers: &[BrokerId]) -> Vec<i32> {
    brokers.iter().map(|broker| broker.0).collect()
}

fn brokers(ids: &[i32]) -> Vec<BrokerId> {
    ids.iter().copied().map(BrokerId).collect()
}

pub fn quorum_request() -> DescribeQuorumRequest {
    let partitions = vec![QuorumPartition { partition_index: 0 }];
    DescribeQuorumRequest {
        topics: vec![QuorumTopic {
            topic_name: METADATA_TOPIC.into(),
            partitions,
        }],
    }
}

impl Topic {
    /// Returns the request that puts a partition's replica in the data directory `dir`.
    pub fn dir_request(&self, index: i32, dir: &std::path::Path) -> AlterReplicaLogDirsRequest {
        let topic = TopicForDir {
            name: self.name.clone(),
            partitions: vec![index],
        };
        AlterReplicaLogDirsRequest {
            dirs: vec![DestinationDir {
                path: dir.display().to_string(),
                topics: vec![topic],
            }],
        }
    }
}

/// These requests are all about partition 0.
impl Topic {
    pub fn election_request(&self, election_type: i8) -> ElectLeadersRequest {
        let topic_partitions = Some(vec![TopicToElect {
            topic: self.name.clone(),
            partitions: vec![0],
            ..Default::default()
        }]);
        ElectLeadersRequest {
            election_type,
            topic_partitions,
            ..Default::default()
        }
    }

    pub fn reassign_request(&self, replicas: Option<&[i32]>) -> AlterPartitionReassignmentsRequest {
        let partitions = vec![PartitionToReassign {
            partition_index: 0,
            replicas: replicas.map(brokers),
        }];
        let topics = vec![TopicToReassign {
            name: self.name.clone(),
            partitions,
        }];
        AlterPartitionReassignmentsRequest {
            topics,
            ..Default::default()
        }
    }
}

impl Connection {
    pub fn live_brokers(&mut self) -> Vec<i32> {
        let request = MetadataRequest {
            topics: Some(Vec::new()),
            ..Default::default()
        };
        sorted(self.call(&request).brokers.iter().map(|broker| broker.node_id.0))
    }

    /// Returns the ids of the controller, the voters and the observers, or `None` if there is no controller.
    pub fn quorum(&mut self) -> Option<(i32, Vec<i32>, Vec<i32>)> {
        let found = self.call(&quorum_request()).topics.pop()?.partitions.pop()?;
        let ids = |replicas: &[QuorumReplica]| sorted(replicas.iter().map(|replica| replica.replica_id.0));
        (found.error_code == OK).then(|| {
            (
                found.leader_id.0,
                ids(&found.current_voters),
                ids(&found.observers),
            )
        })
    }

    pub fn unregister(&mut self, broker: i32) -> ErrorCode {
        self.call(&UnregisterBrokerRequest {
            broker_id: BrokerId(broker),
            is_forced: false,
        })
        .error_code
    }

    /// Describes partition 0. Returns `None` if this broker does not know the topic.
    pub fn state(&mut self, topic: &Topic) -> Option<DescribedPartition> {
        let topics = vec![TopicToDescribe {
            name: topic.name.clone(),
        }];
        let mut response = self.call(&DescribeTopicPartitionsRequest {
            topics,
            ..Default::default()
        });
        response.topics.remove(0).partitions.into_iter().next()
    }

    pub fn elect(&mut self, topic: &Topic, election_type: i8) -> ErrorCode {
        let response = self.call(&topic.election_request(election_type));
        let found = response.replica_election_results.first();
        found.map_or(response.error_code, |found| found.partition_result[0].error_code)
    }

    pub fn reassign(&mut self, topic: &Topic, replicas: Option<&[i32]>) -> ErrorCode {
        let response = self.call(&topic.reassign_request(replicas));
        response
            .responses
            .first()
            .map_or(response.error_code, |found| found.partitions[0].error_code)
    }

    /// Returns the adding and the removing replicas of each reassignment in progress.
    pub fn reassignments(&mut self) -> Vec<(Vec<i32>, Vec<i32>)> {
        let response = self.call(&ListPartitionReassignmentsRequest::default());
        assert_eq!(response.error_code, OK);
        let partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
        partitions
            .map(|found| (numbers(&found.adding_replicas), numbers(&found.removing_replicas)))
            .collect()
    }
}

impl Node {
    /// Returns whether the node has a directory for partition 0.
    pub fn holds(&self, topic: &Topic) -> bool {
        self.dir().join(format!("{}-0", topic.name)).exists()
    }
}

impl Partition {
    /// Appends one record with `acks=1`, and returns its offset.
    #[track_caller]
    pub fn append_with_acks_1(&mut self, value: &str) -> i64 {
        self.produce_in(newest::<ProduceRequest>(), 1, &batch(&[value]))
            .unwrap()
    }

    #[track_caller]
    pub fn wait_for_end(&mut self, expected: i64) {
        wait_for(&format!("the log to end at {expected}"), || {
            (self.end_offset() == expected).then_some(())
        });
    }

    /// Produces with `acks=all` and a timeout of 100 ms, and returns the error code.
    #[track_caller]
    pub fn produce_with_short_timeout(&mut self, batch: &[u8]) -> ErrorCode {
        let request = ProduceRequest {
            timeout_ms: 100,
            ..self.topic.produce_request(-1, &[(self.index, batch)])
        };
        self.connection
            .send(newest::<ProduceRequest>(), &request, &[batch]);
        self.receive_produce().error_code.0
    }
}

impl Cluster {
    /// Creates a topic, and waits until every running node knows it.
    #[track_caller]
    pub fn create(&self, topic: NewTopic) -> Topic {
        let created = self.any().connect().create(topic);
        assert_eq!(created.error_code, OK, "{:?}", created.error_message);
        let topic = Topic {
            name: created.name,
            id: created.topic_id,
        };
        self.wait_for_all("the new topic", |connection| {
            connection.describe(&topic.name).topic_id == topic.id
        });
        topic
    }

    /// Creates a topic of one partition, with its replicas on these brokers.
    #[track_caller]
    pub fn topic_on(&self, replicas: &[i32], configs: &[(&str, &str)]) -> Topic {
        let assignments = vec![ReplicaAssignment {
            partition_index: 0,
            broker_ids: brokers(replicas),
        }];
        self.create(NewTopic {
            replication_factor: -1,
            assignments,
            ..new_topic(-1, configs)
        })
    }

    /// Describes partition 0 as the first running node sees it.
    #[track_caller]
    pub fn state(&self, topic: &Topic) -> DescribedPartition {
        self.any().connect().state(topic).expect("a known topic")
    }

    #[track_caller]
    pub fn wait_for_state(&self, topic: &Topic, what: &str, test: impl Fn(&DescribedPartition) -> bool) {
        self.wait_for_all(what, |connection| {
            connection.state(topic).is_some_and(|state| test(&state))
        });
    }

    #[track_caller]
    pub fn wait_for_isr(&self, topic: &Topic, expected: &[i32]) {
        let what = format!("the ISR {expected:?}");
        let expected = sorted(brokers(expected));
        self.wait_for_state(topic, &what, |state| sorted(state.isr_nodes.clone()) == expected);
    }

    #[track_caller]
    pub fn wait_for_leader(&self, topic: &Topic, leader: i32) {
        self.wait_for_state(topic, &format!("the leader {leader}"), |state| {
            state.leader_id.0 == leader
        });
    }

    /// Moves the leadership of partition 0, by reassigning it to `replicas` and electing the first of them.
    #[track_caller]
    pub fn move_leadership(&self, topic: &Topic, replicas: &[i32]) {
        let mut admin = self.any().connect();
        assert_eq!(admin.reassign(topic, Some(replicas)), OK);
        assert!([OK, ErrorCode::ELECTION_NOT_NEEDED].contains(&admin.elect(topic, election_type::PREFERRED)));
        self.wait_for_leader(topic, replicas[0]);
    }

    /// Connects to one broker for requests about partition 0, whether that broker is the leader or not.
    pub fn replica(&self, broker: i32, topic: &Topic) -> Partition {
        self[broker % 1000]
            .connect_to(BrokerId(broker))
            .for_partition(topic, 0)
    }

    /// Waits until a running node leads partition 0 and answers ListOffsets, and connects to it.
    #[track_caller]
    pub fn leader(&self, topic: &Topic) -> Partition {
        wait_for("a leader that serves", || {
            let leader =
                Some(self.state(topic).leader_id.0).filter(|id| self.running.contains(&(id % 1000)))?;
            let mut partition = self.replica(leader, topic);
            (partition.list(special_timestamp::LATEST).error_code == OK).then_some(partition)
        })
    }

    /// Waits until all replicas are in the ISR and serve exactly the leader's bytes. Returns the records' values.
    #[track_caller]
    pub fn agreed_values(&self, topic: &Topic) -> Vec<String> {
        let replicas = numbers(&self.state(topic).replica_nodes);
        self.wait_for_isr(topic, &replicas);
        wait_for("the replicas to agree", || {
            let log = self.leader(topic).read_all();
            let agrees = |&broker: &i32| self.replica(broker, topic).fetch(0).as_ref() == Ok(&log);
            replicas.iter().all(agrees).then(|| values(&log))
        })
    }

    /// Waits until a running node coordinates the group and has loaded it, and connects to that node.
    #[track_caller]
    pub fn group(&self, id: &str) -> Group {
        let request = FindCoordinatorRequest {
            coordinator_keys: vec![id.into()],
            ..Default::default()
        };
        wait_for("a coordinator", || {
            let found = self.any().connect().call(&request).coordinators.remove(0);
            let node = Some(found.node_id.0 % 1000)
                .filter(|id| found.error_code == OK && self.running.contains(id))?;
            let mut group = self[node].group_at(id, found.node_id);
            (group.fetch(None).error_code == OK).then_some(group)
        })
    }
}
