//! Decides CreateTopics.

use std::collections::{BTreeMap, BTreeSet};

use super::topic_name::{check_not_reserved, check_topic_name, collision_key};
use super::{Operation, Placement, Proposal, placement};
use crate::config::{Overrides, TopicSettings, check_topic_override};
use crate::metadata::Replica;
use crate::protocol::wire::{
    ApiError, CreateTopicsRequest, CreateTopicsResponse, CreatedTopic, CreatedTopicConfig, ErrorCode,
    NewTopic,
};
use crate::util::lists::repeated;

impl Operation for CreateTopicsRequest {
    type Reply = CreateTopicsResponse;

    fn decide(self, proposal: &mut Proposal<'_>) -> CreateTopicsResponse {
        let mut creator = Creator {
            placement: Placement::new(proposal),
            taken: proposal.draft.topics.keys().filter_map(|name| collision_key(name)).collect(),
            wanted_copies: 0,
            proposal,
        };
        let twice = repeated(self.topics.iter().map(|topic| &topic.name));
        let mut answered = BTreeSet::new();
        let topics = self.topics.iter().filter(|topic| answered.insert(&topic.name)).map(|topic| {
            let created = if twice.contains(&topic.name) {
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
        } else if let count @ 1.. = creator.wanted_copies {
            tracing::warn!(
                "{count} new topic(s) asked for a replication factor above 1, but one node keeps one copy"
            );
        }
        CreateTopicsResponse { throttle_time_ms: 0, topics }
    }
}

struct Creator<'a, 'b> {
    proposal: &'a mut Proposal<'b>,
    placement: Placement,
    /// The collision key of each topic that has one.
    taken: BTreeSet<String>,
    /// How many topics asked for more than one copy.
    wanted_copies: usize,
}

impl Creator<'_, '_> {
    fn create(&mut self, topic: &NewTopic) -> Result<CreatedTopic, ApiError> {
        let name = &topic.name;
        check_topic_name(name)?;
        check_not_reserved(name)?;
        if self.proposal.draft.topics.contains_key(name.as_str()) {
            return Err(ErrorCode::TOPIC_ALREADY_EXISTS.because(format!("Topic '{name}' already exists.")));
        }
        let key = collision_key(name);
        if key.as_ref().is_some_and(|key| self.taken.contains(key)) {
            let reason = format!("'{name}' collides with a topic whose name differs only in '.' and '_'");
            return Err(ErrorCode::INVALID_TOPIC_EXCEPTION.because(reason));
        }
        let overrides = overrides(topic)?;
        TopicSettings::new(&self.proposal.layers().settings(), &overrides).check()?;
        let homes = if topic.assignments.is_empty() { self.place(topic)? } else { self.follow(topic)? };

        let num_partitions = homes.len() as i32;
        let replication_factor = homes[0].len() as i16;
        self.taken.extend(key);
        let id = self.proposal.add_topic(name, &overrides, homes);
        let configs = self.proposal.layers().describe_topic(&overrides).into_iter().map(|mut described| {
            let (source, _, value) = described.sources.swap_remove(0);
            let name = described.name.to_owned();
            CreatedTopicConfig { name, value: Some(value), config_source: source as i8, ..Default::default() }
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

    fn place(&mut self, topic: &NewTopic) -> Result<Vec<Vec<Replica>>, ApiError> {
        let settings = self.proposal.settings;
        // Some tools ask for min(3, brokers), and would not start on a standalone node with several shards.
        let (most, unit) = match self.proposal.config.is_standalone() {
            true => (self.proposal.draft.replicas().count(), "broker"),
            false => (self.placement.node_count(), "node"),
        };
        let factor = if topic.replication_factor == -1 {
            settings.default_replication_factor
        } else {
            topic.replication_factor
        };
        if factor < 1 || factor as usize > most {
            let reason =
                format!("the replication factor must be from 1 to the {most} {unit}(s), not {factor}");
            return Err(ErrorCode::INVALID_REPLICATION_FACTOR.because(reason));
        }
        let count = if topic.num_partitions == -1 { settings.num_partitions } else { topic.num_partitions };
        if count < 1 {
            return Err(ErrorCode::INVALID_PARTITIONS
                .because(format!("a topic needs at least 1 partition, not {count}")));
        }
        self.placement.admit(self.proposal, 0, count as usize)?;
        self.wanted_copies += usize::from(factor as usize > self.placement.node_count());
        Ok(self.placement.spread(&[], count as usize, factor as usize))
    }

    fn follow(&mut self, topic: &NewTopic) -> Result<Vec<Vec<Replica>>, ApiError> {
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
        let homes = placement::chosen_for_new(&self.proposal.draft, by_index.into_values(), factor)?;
        self.placement.admit(self.proposal, 0, homes.len())?;
        Ok(homes)
    }
}

fn overrides(topic: &NewTopic) -> Result<Overrides, ApiError> {
    let refuse = |reason: String| ErrorCode::INVALID_CONFIG.because(reason);
    let checked = topic.configs.iter().map(|config| {
        let value = config.value.as_ref().ok_or_else(|| refuse(format!("{} has no value", config.name)))?;
        let value = check_topic_override(&config.name, value)?;
        Ok((config.name.clone(), value))
    });
    checked.collect()
}
