//! Finds or creates the partition that takes a share partition's dead letters, and appends them on its leader.

use crate::broker::replicas::{OnlineReplica, ReplicaManager, Role};
use crate::broker::rpc::{AppendedBatch, WriteDeadLetters, WriteDeadLettersReply};
use crate::broker::state::Shard;
use crate::config::{DEAD_LETTERS_ENABLE, TopicSettings, accepts_dead_letters};
use crate::metadata::audit::Origin;
use crate::net::rpc;
use crate::protocol::batch::{Header, check_header_and_checksum};
use crate::protocol::ids::{BrokerId, LeaderEpoch, Offset, PartitionIndex, TopicIdPartition};
use crate::protocol::wire::{CreateTopicsRequest, ErrorCode, NewTopic, NewTopicConfig};
use crate::runtime::env::{Env, race};

pub(super) struct Destination {
    pub partition: TopicIdPartition,
    pub leader: BrokerId,
    pub settings: TopicSettings,
}

/// Returns the partition of the topic `name` for the dead letters of the partition `source`. No ACL applies to them, so,
/// as in Kafka, the topic must have the prefix for dead letters and must ask for them.
pub(super) async fn find_destination<E: Env>(
    shard: &Shard<E>,
    name: &str,
    source: PartitionIndex,
) -> Result<Destination, String> {
    let mut image = shard.replicas.applied_image();
    let broker = image
        .layers(shard.config.node_id, &shard.config.settings)
        .settings();
    let prefix = &broker.dead_letter_topic_prefix;
    if !name.starts_with(prefix) {
        return Err(format!(
            "the name of topic {name} must start with {prefix:?}, the brokers' errors.deadletterqueue.topic.name.prefix"
        ));
    }
    if !image.topics.contains_key(name) && broker.auto_create_dead_letter_topics {
        create(shard, name).await?;
        image = shard.replicas.applied_image();
    }
    let topic = (image.topics.get(name))
        .ok_or_else(|| format!("topic {name} does not exist; create it with {DEAD_LETTERS_ENABLE}=true"))?;
    if !accepts_dead_letters(&topic.overrides) {
        return Err(format!(
            "topic {name} needs the setting {DEAD_LETTERS_ENABLE}=true"
        ));
    }
    let position = source.position() % topic.partitions.len();
    let partition = &topic.partitions[position];
    if !partition.has_leader() {
        return Err(format!("partition {position} of topic {name} has no leader"));
    }
    Ok(Destination {
        partition: TopicIdPartition {
            topic_id: topic.id,
            index: PartitionIndex::at(position),
        },
        leader: partition.leader_broker(),
        settings: topic.log_settings(&broker),
    })
}

async fn create<E: Env>(shard: &Shard<E>, name: &str) -> Result<(), String> {
    let topic = NewTopic {
        name: name.to_owned(),
        num_partitions: -1,
        replication_factor: -1,
        configs: vec![NewTopicConfig {
            name: DEAD_LETTERS_ENABLE.to_owned(),
            value: Some("true".to_owned()),
        }],
        ..NewTopic::default()
    };
    let request = CreateTopicsRequest {
        topics: vec![topic],
        ..CreateTopicsRequest::default()
    };
    let origin = Origin::of_node(shard.config.node_id);
    let failure = match shard.controller.call_for(origin, &request).await {
        Ok(response) => (response.topics.into_iter())
            .find(|topic| topic.error_code.is_error() && topic.error_code != ErrorCode::TOPIC_ALREADY_EXISTS)
            .map(|topic| {
                topic
                    .error_message
                    .unwrap_or_else(|| topic.error_code.to_string())
            }),
        Err(error) => Some(error.reason),
    };
    failure.map_or(Ok(()), |reason| {
        Err(format!("topic {name} cannot be created: {reason}"))
    })
}

/// Appends a batch of dead letters as a produce with `acks=all` would, and replies once it is committed.
pub async fn append_dead_letters<E: Env>(
    replicas: &ReplicaManager<E>,
    request: WriteDeadLetters,
) -> WriteDeadLettersReply {
    let mut appended = request.uncommitted;
    let write = async {
        let TopicIdPartition { topic_id, index } = request.partition;
        let topic = replicas.topics().with_id(topic_id)?;
        // In another leader epoch, the offsets of an earlier batch may belong to other records.
        let epoch = appended.map_or(LeaderEpoch::NONE, |batch| batch.leader_epoch);
        let leader = topic.leader(index, epoch).map_err(|refusal| refusal.code)?;
        let batch = match appended {
            Some(batch) => batch,
            None => *appended.insert(append(&leader, &request.batch)?),
        };
        until_committed(&leader, batch.end).await
    };
    // A part of the sender's timeout is left for the reply.
    let result = race(write, E::sleep(rpc::TIMEOUT * 3 / 4)).await;
    WriteDeadLettersReply {
        error_code: (result.unwrap_or(Err(ErrorCode::REQUEST_TIMED_OUT)).err()).unwrap_or(ErrorCode::NONE),
        uncommitted: appended.filter(|_| result.is_none()),
    }
}

fn append<E: Env>(leader: &OnlineReplica<E>, batch: &[u8]) -> Result<AppendedBatch, ErrorCode> {
    let header = check_header_and_checksum(batch).map_err(|_| ErrorCode::CORRUPT_MESSAGE)?;
    if leader.role() == Role::LeaderUnderMinIsr {
        return Err(ErrorCode::NOT_ENOUGH_REPLICAS);
    }
    (leader.append(header, &batch[Header::LEN..])).map_err(|error| error.code)?;
    Ok(AppendedBatch {
        leader_epoch: leader.replica.state().leader_epoch,
        end: leader.log.end_offset(),
    })
}

async fn until_committed<E: Env>(leader: &OnlineReplica<E>, end: Offset) -> Result<(), ErrorCode> {
    let required = leader.required_offset(end, true);
    let status = || leader.ack_status(required);
    leader.log.changed().until(|| status().is_some()).await;
    match status() {
        Some(ErrorCode::NONE) => Ok(()),
        code => Err(code.unwrap_or(ErrorCode::NOT_LEADER_OR_FOLLOWER)),
    }
}
