//! The requests that manage topics, and those that a client needs before it reads or writes: ListOffsets and
//! InitProducerId.

use super::{Cluster, Result, Topic, check};
use crate::protocol::ids::{BrokerId, Offset, ProducerIdAndEpoch, Uuid};
use crate::protocol::wire::{
    CreatePartitionsRequest, CreateTopicsRequest, CreatedTopic, DeleteRecordsRequest, DeleteTopicsRequest,
    ErrorCode, InitProducerIdRequest, ListOffsetsPartition, ListOffsetsRequest, ListOffsetsTopic, NewTopic,
    NewTopicConfig, PartitionToTrim, TopicToDelete, TopicToGrow, TopicToTrim,
};

/// Builds one topic of a CreateTopics request. Pass -1 as either number to get the broker's default.
pub fn new_topic(
    name: &str,
    partitions: i32,
    replication_factor: i16,
    configs: &[(String, String)],
) -> NewTopic {
    let config = |(name, value): &(String, String)| NewTopicConfig {
        name: name.clone(),
        value: Some(value.clone()),
    };
    NewTopic {
        name: name.to_owned(),
        num_partitions: partitions,
        replication_factor,
        assignments: Vec::new(),
        configs: configs.iter().map(config).collect(),
    }
}

impl Cluster {
    /// Creates a topic, unless it would have fewer replicas than it asks for. Its partitions may have no leader yet: see
    /// [`Self::wait_for_leaders`].
    pub fn create_topic(&mut self, topic: NewTopic) -> Result<CreatedTopic> {
        let asked = topic.replication_factor;
        // A standalone node accepts a factor up to its number of shards, and answers with the one that it keeps.
        if asked > 1 {
            let kept = self.send_create_topics(topic.clone(), true)?.replication_factor;
            if (1..asked).contains(&kept) {
                let reason =
                    format!("the cluster would keep {kept} of the {asked} copies, because each needs a node");
                check(ErrorCode::INVALID_REPLICATION_FACTOR, Some(&reason), || {
                    format!("create topic {}", topic.name)
                })?;
            }
        }
        self.send_create_topics(topic, false)
    }

    fn send_create_topics(&mut self, topic: NewTopic, validate_only: bool) -> Result<CreatedTopic> {
        let name = topic.name.clone();
        let request = CreateTopicsRequest {
            topics: vec![topic],
            timeout_ms: self.timeout_ms(),
            validate_only,
        };
        let controller = self.controller()?;
        let created = controller.call(&request)?.topics.pop();
        let created = created
            .ok_or_else(|| controller.protocol_error(format!("left topic {name} out of its answer")))?;
        check(created.error_code, created.error_message.as_deref(), || {
            format!("create topic {name}")
        })?;
        Ok(created)
    }

    /// Returns the number of replicas of the topic's partition that has the fewest.
    pub fn replication_factor(&mut self, name: &str) -> Result<usize> {
        let topic = self.metadata(Some(&[name]))?.topics.pop().unwrap_or_default();
        check(topic.error_code, None, || format!("find topic {name}"))?;
        let counts = topic
            .partitions
            .iter()
            .map(|partition| partition.replica_nodes.len());
        Ok(counts.min().unwrap_or(0))
    }

    /// Deletes a topic, and waits briefly for the other brokers to learn of that.
    pub fn delete_topic(&mut self, name: &str) -> Result<()> {
        let request = DeleteTopicsRequest {
            topics: vec![TopicToDelete {
                name: Some(name.to_owned()),
                topic_id: Uuid::NONE,
            }],
            topic_names: vec![name.to_owned()],
            timeout_ms: self.timeout_ms(),
        };
        // Refresh the brokers' addresses, because `wait_for_propagation` below asks each known broker.
        self.metadata(Some(&[]))?;
        let controller = self.controller()?;
        let deleted = controller.call(&request)?.responses.pop();
        let deleted = deleted
            .ok_or_else(|| controller.protocol_error(format!("left topic {name} out of its answer")))?;
        check(deleted.error_code, deleted.error_message.as_deref(), || {
            format!("delete topic {name}")
        })?;
        self.wait_for_propagation(name, |found| {
            found.error_code.is_error() || found.topic_id != deleted.topic_id
        });
        Ok(())
    }

    /// Raises a topic's number of partitions to `count`, and waits until each partition has a leader.
    pub fn create_partitions(&mut self, name: &str, count: i32) -> Result<()> {
        let action = || format!("add partitions to topic {name}");
        let topics = vec![TopicToGrow {
            name: name.to_owned(),
            count,
            assignments: None,
        }];
        let request = CreatePartitionsRequest {
            topics,
            timeout_ms: self.timeout_ms(),
            validate_only: false,
        };
        let controller = self.controller()?;
        let grown = controller.call(&request)?.results.pop();
        let grown =
            grown.ok_or_else(|| controller.protocol_error(format!("left topic {name} out of its answer")))?;
        check(grown.error_code, grown.error_message.as_deref(), action)?;
        self.retry(|cluster| {
            let is_known = cluster.topic(name)?.leaders.len() >= count as usize;
            check(
                if is_known {
                    ErrorCode::NONE
                } else {
                    ErrorCode::LEADER_NOT_AVAILABLE
                },
                None,
                action,
            )
        })?;
        self.wait_for_propagation(name, |found| found.partitions.len() >= count as usize);
        Ok(())
    }

    /// Deletes a partition's records before `offset`, and returns its new log start offset.
    pub fn delete_records(
        &mut self,
        name: &str,
        partition_index: i32,
        leader: BrokerId,
        offset: Offset,
    ) -> Result<Offset> {
        let partitions = vec![PartitionToTrim {
            partition_index,
            offset,
        }];
        let topics = vec![TopicToTrim {
            name: name.to_owned(),
            partitions,
        }];
        let request = DeleteRecordsRequest {
            topics,
            timeout_ms: self.timeout_ms(),
        };
        let broker = self.broker(leader)?;
        let trimmed = broker
            .call(&request)?
            .topics
            .pop()
            .and_then(|mut topic| topic.partitions.pop());
        let trimmed =
            trimmed.ok_or_else(|| broker.protocol_error(format!("left topic {name} out of its answer")))?;
        // DeleteRecords has no field for an error message, but its `POLICY_VIOLATION` has only one cause.
        let reason = (trimmed.error_code == ErrorCode::POLICY_VIOLATION)
            .then_some("its cleanup.policy does not include delete");
        check(trimmed.error_code, reason, || {
            format!("trim {name}-{partition_index}")
        })?;
        Ok(trimmed.low_watermark)
    }

    /// Returns each partition's offset at `timestamp`, which is a time in milliseconds or a
    /// [`crate::protocol::wire::special_timestamp`]. The offset is [`Offset::NONE`] if the partition has no
    /// record at or after that time.
    ///
    /// Leaders that are still opening their logs are retried, so success also means that every leader is
    /// serving.
    pub fn list_offsets(&mut self, topic: &Topic, timestamp: i64) -> Result<Vec<Offset>> {
        let mut offsets = vec![Offset::NONE; topic.leaders.len()];
        for (leader, partitions) in topic.partitions_by_leader() {
            let to_entry = |&partition_index| ListOffsetsPartition {
                partition_index,
                timestamp,
                ..Default::default()
            };
            let requested = ListOffsetsTopic {
                name: topic.name.clone(),
                partitions: partitions.iter().map(to_entry).collect(),
            };
            let request = ListOffsetsRequest {
                replica_id: BrokerId::NONE,
                isolation_level: 0,
                topics: vec![requested],
                timeout_ms: self.timeout_ms(),
            };
            self.retry(|cluster| {
                let broker = cluster.broker(leader)?;
                let listed: Vec<_> = broker
                    .call(&request)?
                    .topics
                    .into_iter()
                    .flat_map(|topic| topic.partitions)
                    .collect();
                let mismatch =
                    || broker.protocol_error(format!("listed other partitions of {} than asked", topic.name));
                if listed.len() != partitions.len() {
                    return Err(mismatch());
                }
                for partition in listed {
                    let index = partition.partition_index;
                    check(partition.error_code, None, || {
                        format!("list the offsets of {}-{index}", topic.name)
                    })?;
                    *offsets.get_mut(index as usize).ok_or_else(mismatch)? = partition.offset;
                }
                Ok(())
            })?;
        }
        Ok(offsets)
    }

    /// Returns a new producer id and its epoch, for an idempotent producer.
    pub fn init_producer_id(&mut self) -> Result<ProducerIdAndEpoch> {
        let request = InitProducerIdRequest {
            transaction_timeout_ms: i32::MAX,
            ..Default::default()
        };
        self.retry(|cluster| {
            let response = cluster.any_broker()?.call(&request)?;
            let is_denied = response.error_code == ErrorCode::CLUSTER_AUTHORIZATION_FAILED;
            let reason = is_denied.then_some("the ACLs let this user write to no topic");
            check(response.error_code, reason, || "get a producer id".to_owned())?;
            Ok(ProducerIdAndEpoch::new(
                response.producer_id,
                response.producer_epoch,
            ))
        })
    }

    /// Returns the timeout to put in a request. It is nine tenths of the client's own request timeout, so that the
    /// broker's timeout error arrives before the client gives up.
    pub(super) fn timeout_ms(&self) -> i32 {
        i32::try_from(self.options().request_timeout.as_millis() * 9 / 10).unwrap_or(i32::MAX)
    }
}
