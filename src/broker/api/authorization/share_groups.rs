//! The ACLs that the APIs for the membership and the offsets of share groups need.

use std::collections::BTreeMap;

use super::{Authorize, DENIED, Filtered, authorize_whole_request, remove_denied};
use crate::broker::session::Authorizer;
use crate::protocol::ids::Offset;
use crate::protocol::wire::*;
use crate::security::acl::Operation::*;
use crate::security::acl::ResourceType::{Group, Topic};

// Kafka asks only for Describe on the topics. But a subscription stores state in each of their partitions, which hold a
// limited number of groups, so a client that may not read a topic could lock new groups out of it.
authorize_whole_request!(ShareGroupHeartbeatRequest: |authorizer, request| {
    let mut topics = request.subscribed_topic_names.iter().flatten();
    authorizer
        .authorize(Read, Group, &request.group_id)
        .and_then(|()| topics.try_for_each(|name| authorizer.authorize(Read, Topic, name)))
});

impl Authorize for ShareGroupDescribeRequest {
    fn filter_request(&mut self, authorizer: &Authorizer<'_>, _: i16) -> Filtered<Self> {
        let check = |id: &String| authorizer.authorize(Describe, Group, id);
        let deny = |group_id, error_code| DescribedShareGroup {
            error_code,
            group_id,
            ..Default::default()
        };
        Ok(ShareGroupDescribeResponse {
            throttle_time_ms: 0,
            groups: remove_denied(&mut self.group_ids, check, deny),
        })
    }

    /// Replaces a group with an error if its members name a topic that the client may not describe.
    fn filter_response(response: &mut Self::Response, denied: Self::Response, authorizer: &Authorizer<'_>) {
        // A member's assignment changes together with its subscription, and so has no other topics.
        let is_visible = |member: &DescribedShareConsumer| {
            (member.subscribed_topic_names.iter()).all(|name| authorizer.may_describe_topic(name))
        };
        for group in response
            .groups
            .iter_mut()
            .filter(|group| !group.members.iter().all(is_visible))
        {
            *group = DescribedShareGroup {
                error_code: ErrorCode::TOPIC_AUTHORIZATION_FAILED,
                error_message: Some("the group reads topics that this client may not describe".to_owned()),
                group_id: std::mem::take(&mut group.group_id),
                ..Default::default()
            };
        }
        response.groups.extend(denied.groups);
    }
}

impl Authorize for DescribeShareGroupOffsetsRequest {
    fn filter_request(&mut self, authorizer: &Authorizer<'_>, _: i16) -> Filtered<Self> {
        let check_group =
            |group: &ShareGroupToDescribe| authorizer.authorize(Describe, Group, &group.group_id);
        let deny_group = |group: ShareGroupToDescribe, error_code| ShareGroupOffsets {
            group_id: group.group_id,
            topics: Vec::new(),
            error_code,
            error_message: Some(DENIED.to_owned()),
        };
        let check_topic =
            |topic: &ShareTopicToDescribe| authorizer.authorize(Describe, Topic, &topic.topic_name);
        let deny_topic = |topic: ShareTopicToDescribe, error_code| {
            let partitions = topic
                .partitions
                .into_iter()
                .map(|partition_index| SharePartitionOffset {
                    partition_index,
                    start_offset: Offset::NONE,
                    error_code,
                    ..Default::default()
                });
            ShareTopicOffsets {
                topic_name: topic.topic_name,
                partitions: partitions.collect(),
                ..Default::default()
            }
        };
        let mut groups = remove_denied(&mut self.groups, check_group, deny_group);
        groups.extend(self.groups.iter_mut().map(|group| {
            ShareGroupOffsets {
                group_id: group.group_id.clone(),
                topics: (group.topics.iter_mut())
                    .flat_map(|topics| remove_denied(topics, check_topic, deny_topic))
                    .collect(),
                ..Default::default()
            }
        }));
        Ok(DescribeShareGroupOffsetsResponse {
            throttle_time_ms: 0,
            groups,
        })
    }

    /// Adds the errors for denied groups and topics. It also hides topics that the client may not describe, which the
    /// handler returns when a request asks for all of a group's offsets.
    fn filter_response(response: &mut Self::Response, denied: Self::Response, authorizer: &Authorizer<'_>) {
        let (denied_groups, allowed_groups): (Vec<_>, Vec<_>) =
            (denied.groups.into_iter()).partition(|group| group.error_code.is_error());
        let mut denied_topics = BTreeMap::new();
        for group in allowed_groups {
            // If a group is named twice, the handler answers only its first entry.
            denied_topics.entry(group.group_id).or_insert(group.topics);
        }
        for group in response
            .groups
            .iter_mut()
            .filter(|group| !group.error_code.is_error())
        {
            group
                .topics
                .retain(|topic| authorizer.may_describe_topic(&topic.topic_name));
            group
                .topics
                .extend(denied_topics.remove(&group.group_id).unwrap_or_default());
        }
        response.groups.extend(denied_groups);
    }
}

impl Authorize for AlterShareGroupOffsetsRequest {
    fn filter_request(&mut self, authorizer: &Authorizer<'_>, _: i16) -> Filtered<Self> {
        let verdict = authorizer.authorize(Read, Group, &self.group_id);
        verdict.map_err(|error_code| AlterShareGroupOffsetsResponse {
            error_code,
            ..Default::default()
        })?;
        let check = |topic: &ShareTopicToAlter| authorizer.authorize(Read, Topic, &topic.topic_name);
        let deny = |topic: ShareTopicToAlter, error_code| {
            let partitions = topic.partitions.iter().map(|partition| AlteredSharePartition {
                partition_index: partition.partition_index,
                error_code,
                error_message: None,
            });
            AlteredShareTopic {
                partitions: partitions.collect(),
                topic_name: topic.topic_name,
                ..Default::default()
            }
        };
        Ok(AlterShareGroupOffsetsResponse {
            responses: remove_denied(&mut self.topics, check, deny),
            ..Default::default()
        })
    }

    fn filter_response(response: &mut Self::Response, denied: Self::Response, _: &Authorizer<'_>) {
        if !response.error_code.is_error() {
            response.responses.extend(denied.responses);
        }
    }
}

impl Authorize for DeleteShareGroupOffsetsRequest {
    fn filter_request(&mut self, authorizer: &Authorizer<'_>, _: i16) -> Filtered<Self> {
        let verdict = authorizer.authorize(Delete, Group, &self.group_id);
        verdict.map_err(|error_code| DeleteShareGroupOffsetsResponse {
            error_code,
            ..Default::default()
        })?;
        let check = |topic: &ShareTopicToDelete| authorizer.authorize(Read, Topic, &topic.topic_name);
        let deny = |topic: ShareTopicToDelete, error_code| DeletedShareTopic {
            topic_name: topic.topic_name,
            error_code,
            ..Default::default()
        };
        Ok(DeleteShareGroupOffsetsResponse {
            responses: remove_denied(&mut self.topics, check, deny),
            ..Default::default()
        })
    }

    fn filter_response(response: &mut Self::Response, denied: Self::Response, _: &Authorizer<'_>) {
        if !response.error_code.is_error() {
            response.responses.extend(denied.responses);
        }
    }
}
