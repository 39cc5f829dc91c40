//! The requests that administer a cluster: its brokers, its controller quorum, reassignments and elections.
//! No call here retries.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

use super::{Cluster, Result, SettingsOwner, check};
use crate::protocol::ids::{BrokerId, Offset};
use crate::protocol::wire::{
    AlterPartitionReassignmentsRequest, Cordon, DescribeClusterRequest, DescribeClusterResponse,
    DescribeLogDirsRequest, DescribeQuorumRequest, DescribedQuorum, ElectLeadersRequest, ErrorCode,
    ListPartitionReassignmentsRequest, METADATA_TOPIC, MovingPartition, PartitionToReassign, QuorumPartition,
    QuorumTopic, SizedPartition, TopicToElect, TopicToReassign, UnregisterBrokerRequest, election_type,
};

const THROTTLE_SETTINGS: [&str; 2] = [
    "leader.replication.throttled.rate",
    "follower.replication.throttled.rate",
];

/// A partition, identified by its topic's name and its index.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct PartitionName {
    pub topic: String,
    pub partition: i32,
}

impl PartitionName {
    pub fn new(topic: &str, partition: i32) -> Self {
        Self {
            topic: topic.to_owned(),
            partition,
        }
    }
}

impl fmt::Display for PartitionName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.partition)
    }
}

/// The answer to DescribeQuorum.
pub struct QuorumDescription {
    pub quorum: DescribedQuorum,
    /// The nodes that vote, and those that are meant to vote but do not yet.
    pub peers: Vec<BrokerId>,
    /// The nodes that are only controllers, and are up.
    pub live_controllers: Vec<BrokerId>,
    /// Those that are down, if the controller says so.
    pub down_controllers: Vec<BrokerId>,
    /// The number of voters that the cluster keeps if it has enough nodes, or 0 if the controller does not say.
    pub kept_voter_count: usize,
    /// The non-voters that are about to become voters.
    pub next_voters: Vec<BrokerId>,
    /// Whether the controller returns each partition to its preferred leader by itself.
    pub rebalances_leaders: bool,
}

impl QuorumDescription {
    /// Returns the voters in order of id.
    pub fn voters(&self) -> Vec<BrokerId> {
        let voters = self.quorum.current_voters.iter().map(|voter| voter.replica_id);
        Vec::from_iter(BTreeSet::from_iter(voters))
    }
}

/// What one broker holds, and how busy it is.
pub struct BrokerUsage {
    /// The size of each replica, and its traffic if the broker reports that.
    pub replicas: BTreeMap<PartitionName, SizedPartition>,
    /// The share of a core that the broker has recently used, if it reports that.
    pub cpu_percent: Option<u32>,
}

impl Cluster {
    /// Describes every registered broker, including those that are fenced.
    pub fn describe_brokers(&mut self) -> Result<DescribeClusterResponse> {
        let request = DescribeClusterRequest {
            include_fenced_brokers: true,
            ..Default::default()
        };
        let found = self.any_broker()?.call(&request)?;
        check(found.error_code, found.error_message.as_deref(), || {
            "list the brokers".to_owned()
        })?;
        Ok(found)
    }

    /// Describes the controller quorum.
    pub fn describe_quorum(&mut self) -> Result<QuorumDescription> {
        let action = || "describe the controller quorum".to_owned();
        let partitions = vec![QuorumPartition { partition_index: 0 }];
        let topics = vec![QuorumTopic {
            topic_name: METADATA_TOPIC.to_owned(),
            partitions,
        }];
        let broker = self.any_broker()?;
        let mut response = broker.call(&DescribeQuorumRequest { topics })?;
        check(response.error_code, response.error_message.as_deref(), action)?;
        let found = response.topics.pop().and_then(|mut topic| topic.partitions.pop());
        let found =
            found.ok_or_else(|| broker.protocol_error("left the quorum out of its answer".to_owned()))?;
        check(found.error_code, found.error_message.as_deref(), action)?;
        let controllers = (response.nodes.iter()).filter(|node| {
            node.listeners
                .iter()
                .any(|listener| listener.name == "CONTROLLER")
        });
        Ok(QuorumDescription {
            live_controllers: controllers.map(|node| node.node_id).collect(),
            quorum: found,
            peers: response.nodes.iter().map(|node| node.node_id).collect(),
            kept_voter_count: response.kept_voter_count.try_into().unwrap_or(0),
            down_controllers: response.down_controllers,
            next_voters: response.next_voters,
            rebalances_leaders: response.rebalances_leaders,
        })
    }

    /// Removes a broker's registration from the cluster's metadata. Unless `is_forced`, the controller refuses if the
    /// cluster would then survive the loss of fewer voters.
    pub fn unregister(&mut self, broker_id: BrokerId, is_forced: bool) -> Result<()> {
        let response = self
            .controller()?
            .call(&UnregisterBrokerRequest { broker_id, is_forced })?;
        check(response.error_code, response.error_message.as_deref(), || {
            format!("unregister node {broker_id}")
        })
    }

    /// Keeps new replicas off a broker's node, or allows them again.
    pub fn set_cordoned(&mut self, broker_id: BrokerId, is_cordoned: bool) -> Result<()> {
        let request = AlterPartitionReassignmentsRequest {
            timeout_ms: self.timeout_ms(),
            cordon: Some(Cordon {
                broker_id,
                is_cordoned,
            }),
            ..Default::default()
        };
        let response = self.controller()?.call(&request)?;
        let verb = if is_cordoned { "cordon" } else { "uncordon" };
        let action = || format!("{verb} node {broker_id}");
        check(response.error_code, response.error_message.as_deref(), action)?;
        if response.has_applied_cordon {
            return Ok(());
        }
        let reason = "the controller runs an older release";
        check(ErrorCode::UNSUPPORTED_VERSION, Some(reason), action)
    }

    /// Returns the reassignments in progress.
    pub fn reassignments(&mut self) -> Result<BTreeMap<PartitionName, MovingPartition>> {
        let request = ListPartitionReassignmentsRequest {
            timeout_ms: self.timeout_ms(),
            topics: None,
        };
        let listed = self.controller()?.call(&request)?;
        check(listed.error_code, listed.error_message.as_deref(), || {
            "list the reassignments".to_owned()
        })?;
        let mut all = BTreeMap::new();
        for topic in listed.topics {
            for moving in topic.partitions {
                all.insert(PartitionName::new(&topic.name, moving.partition_index), moving);
            }
        }
        Ok(all)
    }

    /// Starts to reassign each partition to the given replicas. `None` cancels the partition's reassignment,
    /// if it has one.
    pub fn reassign<'a>(
        &mut self,
        targets: impl Iterator<Item = (&'a PartitionName, Option<&'a [BrokerId]>)>,
    ) -> Result<()> {
        let topics = by_topic(targets.map(|(name, replicas)| {
            (
                name,
                PartitionToReassign {
                    partition_index: name.partition,
                    replicas: replicas.map(Vec::from),
                },
            )
        }));
        let request = AlterPartitionReassignmentsRequest {
            timeout_ms: self.timeout_ms(),
            topics: topics
                .map(|(name, partitions)| TopicToReassign { name, partitions })
                .collect(),
            ..Default::default()
        };
        let response = self.controller()?.call(&request)?;
        check(response.error_code, response.error_message.as_deref(), || {
            "reassign partitions".to_owned()
        })?;
        for topic in response.responses {
            for found in topic.partitions {
                if found.error_code != ErrorCode::NO_REASSIGNMENT_IN_PROGRESS {
                    check(found.error_code, found.error_message.as_deref(), || {
                        format!("reassign {}-{}", topic.name, found.partition_index)
                    })?;
                }
            }
        }
        Ok(())
    }

    /// Elects each partition's preferred leader. A partition is skipped if that replica already leads or is
    /// not in the ISR, or if the partition no longer exists.
    pub fn elect_preferred<'a>(&mut self, partitions: impl Iterator<Item = &'a PartitionName>) -> Result<()> {
        const IGNORED_ERRORS: [ErrorCode; 3] = [
            ErrorCode::ELECTION_NOT_NEEDED,
            ErrorCode::PREFERRED_LEADER_NOT_AVAILABLE,
            ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
        ];
        let topics = by_topic(partitions.map(|name| (name, name.partition)));
        let request = ElectLeadersRequest {
            election_type: election_type::PREFERRED,
            topic_partitions: Some(
                topics
                    .map(|(topic, partitions)| TopicToElect {
                        topic,
                        partitions,
                        resume_at: Vec::new(),
                    })
                    .collect(),
            ),
            timeout_ms: self.timeout_ms(),
        };
        let response = self.controller()?.call(&request)?;
        check(response.error_code, None, || {
            "elect the preferred leaders".to_owned()
        })?;
        for topic in response.replica_election_results {
            for found in topic
                .partition_result
                .iter()
                .filter(|found| !IGNORED_ERRORS.contains(&found.error_code))
            {
                check(found.error_code, found.error_message.as_deref(), || {
                    format!(
                        "elect the preferred leader of {}-{}",
                        topic.topic, found.partition_id
                    )
                })?;
            }
        }
        Ok(())
    }

    /// Requests an unclean election for each partition, so that it continues with the records that are left. The given
    /// offset is the lowest that the partition's next record should get. It travels in [`TopicToElect::resume_at`],
    /// which is Raudal's own field.
    pub fn accept_loss(&mut self, partitions: &BTreeMap<PartitionName, Offset>) -> Result<()> {
        let topics = by_topic(
            partitions
                .iter()
                .map(|(name, offset)| (name, (name.partition, *offset))),
        );
        let topics = topics.map(|(topic, wanted)| {
            let (partitions, resume_at) = wanted.into_iter().unzip();
            TopicToElect {
                topic,
                partitions,
                resume_at,
            }
        });
        let request = ElectLeadersRequest {
            election_type: election_type::UNCLEAN,
            topic_partitions: Some(topics.collect()),
            timeout_ms: self.timeout_ms(),
        };
        let response = self.controller()?.call(&request)?;
        check(response.error_code, None, || "accept the loss".to_owned())?;
        for topic in response.replica_election_results {
            for found in topic.partition_result {
                check(found.error_code, found.error_message.as_deref(), || {
                    format!("accept the loss in {}-{}", topic.topic, found.partition_id)
                })?;
            }
        }
        Ok(())
    }

    /// Sets the cluster-wide default for how fast each broker sends and receives the data of new replicas.
    pub fn throttle(&mut self, bytes_per_second: usize) -> Result<()> {
        let rates = THROTTLE_SETTINGS.map(|name| (name.to_owned(), bytes_per_second.to_string()));
        self.alter_settings(&SettingsOwner::Cluster, &rates, &[])
    }

    /// Returns the size in bytes of each replica that a broker holds.
    pub fn replica_sizes(&mut self, broker: BrokerId) -> Result<BTreeMap<PartitionName, u64>> {
        let replicas = self.broker_usage(broker)?.replicas.into_iter();
        Ok(replicas
            .map(|(name, found)| (name, found.partition_size.max(0) as u64))
            .collect())
    }

    pub fn broker_usage(&mut self, broker: BrokerId) -> Result<BrokerUsage> {
        let request = DescribeLogDirsRequest {
            topics: None,
            wants_traffic: true,
        };
        let response = self.broker(broker)?.call(&request)?;
        check(response.error_code, None, || {
            "describe the log directories".to_owned()
        })?;
        let mut replicas = BTreeMap::new();
        for topic in response.results.into_iter().flat_map(|dir| dir.topics) {
            for found in topic.partitions.into_iter().filter(|found| !found.is_future_key) {
                replicas.insert(PartitionName::new(&topic.name, found.partition_index), found);
            }
        }
        Ok(BrokerUsage {
            replicas,
            cpu_percent: response.cpu_percent.try_into().ok(),
        })
    }
}

/// Groups the entries of a request by topic, which is how Kafka's requests list partitions.
pub fn by_topic<'a, T>(
    items: impl Iterator<Item = (&'a PartitionName, T)>,
) -> impl Iterator<Item = (String, Vec<T>)> {
    let mut topics = BTreeMap::<_, Vec<T>>::new();
    for (name, item) in items {
        topics.entry(name.topic.clone()).or_default().push(item);
    }
    topics.into_iter()
}
