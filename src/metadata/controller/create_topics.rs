//! Decides CreateTopics.

use std::collections::{BTreeMap, BTreeSet};

use super::cordons::mention_cordoned;
use super::topic_name::{check_not_reserved, check_topic_name};
use super::{Operation, Placement, Proposal, placement};
use crate::config::{Overrides, SourcedValue, TopicSettings, check_topic_override};
use crate::metadata::{Partitions, Replica};
use crate::protocol::wire::{
    ApiError, CreateTopicsRequest, CreateTopicsResponse, CreatedTopic, CreatedTopicConfig, ErrorCode,
    NewTopic,
};
use crate::util::lists::repeated;

impl Operation for CreateTopicsRequest {
    type Reply = CreateTopicsResponse;

    fn decide(self, proposal: &mut Proposal<'_>) -> CreateTopicsResponse {
        let mut creator = TopicCreator {
            placement: Placement::new(proposal),
            topics_with_capped_factor: 0,
            proposal,
        };
        let duplicates = repeated(self.topics.iter().map(|topic| &topic.name));
        let mut answered = BTreeSet::new();
        let topics = self
            .topics
            .iter()
            .filter(|topic| answered.insert(&topic.name))
            .map(|topic| {
                let created = if duplicates.contains(&topic.name) {
                    Err(ErrorCode::INVALID_REQUEST.because("the request names this topic more than once"))
                } else {
                    creator.create(topic)
                };
                created.unwrap_or_else(|error| CreatedTopic {
                    name: topic.name.clone(),
                    error_code: error.code,
                    error_message: Some(error.reason),
                    ..Default::default()
                })
            });
        let topics = topics.collect();
        if self.validate_only {
            proposal.records.clear();
        } else if let count @ 1.. = creator.topics_with_capped_factor {
            tracing::warn!(
                "{count} new topic(s) asked for a replication factor above 1, but one node keeps one copy"
            );
        }
        CreateTopicsResponse {
            throttle_time_ms: 0,
            topics,
        }
    }
}

/// Creates the topics of one request.
struct TopicCreator<'a, 'b> {
    proposal: &'a mut Proposal<'b>,
    placement: Placement,
    /// The number of topics that asked for more replicas than there are nodes, which only a standalone node accepts.
    topics_with_capped_factor: usize,
}

impl TopicCreator<'_, '_> {
    fn create(&mut self, topic: &NewTopic) -> Result<CreatedTopic, ApiError> {
        let name = &topic.name;
        check_topic_name(name)?;
        check_not_reserved(name)?;
        if self.proposal.draft.topics.contains_key(name.as_str()) {
            return Err(ErrorCode::TOPIC_ALREADY_EXISTS.because(format!("Topic '{name}' already exists.")));
        }
        if self.proposal.draft.has_colliding_topic(name) {
            let reason = format!("'{name}' collides with a topic whose name differs only in '.' and '_'");
            return Err(ErrorCode::INVALID_TOPIC_EXCEPTION.because(reason));
        }
        let overrides = checked_overrides(topic)?;
        TopicSettings::new(&self.proposal.layers().settings(), &overrides).check()?;
        self.proposal.check_tiering(&Overrides::new(), &overrides)?;
        let assignments = if topic.assignments.is_empty() {
            self.assign_automatically(topic)?
        } else {
            self.assign_as_requested(topic)?
        };

        let num_partitions = assignments.len() as i32;
        let replication_factor = assignments[0].len() as i16;
        let id = self.proposal.add_topic(name, &overrides, assignments);
        let configs = self
            .proposal
            .layers()
            .describe_topic(&overrides)
            .into_iter()
            .map(|mut described| {
                let SourcedValue { source, value, .. } = described.sources.swap_remove(0);
                let name = described.name.to_owned();
                CreatedTopicConfig {
                    name,
                    value: Some(value),
                    config_source: source as i8,
                    ..Default::default()
                }
            });
        Ok(CreatedTopic {
            name: name.clone(),
            topic_id: id,
            num_partitions,
            replication_factor,
            configs: Some(configs.collect()),
            ..Default::default()
        })
    }

    /// Chooses the replicas of a topic that is given by its partition count and its replication factor.
    fn assign_automatically(&mut self, topic: &NewTopic) -> Result<Vec<Vec<Replica>>, ApiError> {
        let settings = self.proposal.settings;
        // A standalone node accepts a factor up to its number of shards, and keeps one copy. Some tools ask for a
        // factor of min(3, brokers), and each shard counts as a broker, so those tools would otherwise fail to start.
        let is_standalone = self.proposal.config.is_standalone();
        let max_factor = if is_standalone {
            self.proposal.draft.all_shards().count()
        } else {
            self.placement.node_count()
        };
        let factor = if topic.replication_factor == -1 {
            settings.default_replication_factor
        } else {
            topic.replication_factor
        };
        if factor < 1 || factor as usize > max_factor {
            let reason = if is_standalone {
                format!("one node keeps one copy, so ask for a replication factor of 1, not {factor}")
            } else {
                let cordoned = mention_cordoned(&self.proposal.draft);
                format!(
                    "the replication factor must be from 1 to the {max_factor} node(s), not {factor}{cordoned}"
                )
            };
            return Err(ErrorCode::INVALID_REPLICATION_FACTOR.because(reason));
        }
        let count = if topic.num_partitions == -1 {
            settings.num_partitions
        } else {
            topic.num_partitions
        };
        if count < 1 {
            return Err(ErrorCode::INVALID_PARTITIONS
                .because(format!("a topic needs at least 1 partition, not {count}")));
        }
        self.placement
            .reserve_partitions(self.proposal, 0, count as usize)?;
        self.topics_with_capped_factor += usize::from(factor as usize > self.placement.node_count());
        Ok(self
            .placement
            .place_partitions(&Partitions::default(), count as usize, factor as usize))
    }

    /// Checks and returns the replicas of a topic that is given by a manual assignment.
    fn assign_as_requested(&mut self, topic: &NewTopic) -> Result<Vec<Vec<Replica>>, ApiError> {
        if topic.num_partitions != -1 || topic.replication_factor != -1 {
            let reason = "with an assignment, the partition count and the replication factor must be -1";
            return Err(ErrorCode::INVALID_REQUEST.because(reason));
        }
        let by_index: BTreeMap<_, _> = topic
            .assignments
            .iter()
            .map(|assigned| (assigned.partition_index, &assigned.broker_ids))
            .collect();
        if !by_index.keys().copied().eq(0..topic.assignments.len() as i32) {
            let reason = "an assignment must name each partition once, counting from 0";
            return Err(ErrorCode::INVALID_REPLICA_ASSIGNMENT.because(reason));
        }
        let factor = topic.assignments[0].broker_ids.len();
        let assignments =
            placement::check_new_assignments(&self.proposal.draft, by_index.into_values(), factor)?;
        self.placement
            .reserve_partitions(self.proposal, 0, assignments.len())?;
        Ok(assignments)
    }
}

/// Checks and returns the settings that the request gives for a topic.
fn checked_overrides(topic: &NewTopic) -> Result<Overrides, ApiError> {
    let refuse = |reason: String| ErrorCode::INVALID_CONFIG.because(reason);
    let checked = topic.configs.iter().map(|config| {
        let value = config
            .value
            .as_ref()
            .ok_or_else(|| refuse(format!("{} has no value", config.name)))?;
        let value = check_topic_override(&config.name, value)?;
        Ok((config.name.clone(), value))
    });
    checked.collect()
}
