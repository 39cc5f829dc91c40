//! The ACLs that the APIs for groups and their offsets need.

use std::collections::BTreeMap;

use super::{
    Authorize, Filtered, all_or_nothing, authorize_each_item, authorize_whole_request, remove_denied,
};
use crate::broker::api::offset_commit::refuse_all;
use crate::broker::api::{find_coordinator, join_group, offset_fetch};
use crate::broker::session::Authorizer;
use crate::coordinator::group::FIRST_OFFSETS_WITH_TOPIC_IDS;
use crate::protocol::ids::{BrokerId, Uuid};
use crate::protocol::wire::*;
use crate::security::acl::Operation::*;
use crate::security::acl::ResourceType::{Group, Topic, TransactionalId};

authorize_whole_request!(
    SyncGroupRequest, HeartbeatRequest, LeaveGroupRequest:
    |authorizer, request| authorizer.authorize(Read, Group, &request.group_id)
);
authorize_whole_request!(ConsumerGroupHeartbeatRequest: |authorizer, request| {
    let mut topics = request.subscribed_topic_names.iter().flatten();
    authorizer
        .authorize(Read, Group, &request.group_id)
        .and_then(|()| topics.try_for_each(|name| authorizer.authorize(Describe, Topic, name)))
});
authorize_each_item!(
    DescribeGroupsRequest: groups => groups,
    |authorizer, group_id| authorizer.authorize(Describe, Group, group_id),
    |error_code| DescribedGroup { error_code, group_id, ..Default::default() }
);
authorize_each_item!(
    DeleteGroupsRequest: groups_names => results,
    |authorizer, group_id| authorizer.authorize(Delete, Group, group_id),
    |error_code| DeletedGroup { error_code, group_id, error_message: None }
);

impl Authorize for FindCoordinatorRequest {
    fn filter_request(&mut self, authorizer: &Authorizer<'_>, version: i16) -> Filtered<Self> {
        let kind = if self.key_type == find_coordinator::TRANSACTION {
            TransactionalId
        } else {
            Group
        };
        let check = |key: &String| authorizer.authorize(Describe, kind, key);
        let node_id = BrokerId::NONE;
        let port = -1;
        if version < find_coordinator::FIRST_WITH_MANY_KEYS {
            let deny = |error_code| FindCoordinatorResponse {
                error_code,
                node_id,
                port,
                ..Default::default()
            };
            return all_or_nothing(check(&self.key), deny);
        }
        let deny = |key, error_code| Coordinator {
            key,
            error_code,
            node_id,
            port,
            ..Default::default()
        };
        let denied = FindCoordinatorResponse {
            coordinators: remove_denied(&mut self.coordinator_keys, check, deny),
            ..Default::default()
        };
        // The handler may create an internal topic, so it must not run for a client whose keys were all denied.
        if self.coordinator_keys.is_empty() {
            Err(denied)
        } else {
            Ok(denied)
        }
    }

    fn filter_response(
        response: &mut FindCoordinatorResponse,
        denied: FindCoordinatorResponse,
        _: &Authorizer<'_>,
    ) {
        response.coordinators.extend(denied.coordinators);
    }
}

impl Authorize for JoinGroupRequest {
    fn filter_request(&mut self, authorizer: &Authorizer<'_>, version: i16) -> Filtered<Self> {
        all_or_nothing(authorizer.authorize(Read, Group, &self.group_id), |error_code| {
            JoinGroupResponse {
                error_code,
                protocol_name: (version < join_group::FIRST_WITH_NULL_PROTOCOL).then(String::new),
                ..Default::default()
            }
        })
    }
}

impl Authorize for ListGroupsRequest {
    fn filter_request(&mut self, _: &Authorizer<'_>, _: i16) -> Filtered<Self> {
        Ok(ListGroupsResponse::default())
    }

    /// Hides the groups that the client may not describe. A client that may describe the cluster sees them all.
    fn filter_response(
        response: &mut ListGroupsResponse,
        _: ListGroupsResponse,
        authorizer: &Authorizer<'_>,
    ) {
        if !authorizer.is_allowed_on_cluster(Describe) {
            response
                .groups
                .retain(|group| authorizer.is_allowed(Describe, Group, &group.group_id));
        }
    }
}

impl Authorize for ConsumerGroupDescribeRequest {
    fn filter_request(&mut self, authorizer: &Authorizer<'_>, _: i16) -> Filtered<Self> {
        let deny = |group_id, error_code| DescribedConsumerGroup {
            error_code,
            group_id,
            ..Default::default()
        };
        let groups = remove_denied(
            &mut self.group_ids,
            |id| authorizer.authorize(Describe, Group, id),
            deny,
        );
        Ok(ConsumerGroupDescribeResponse {
            throttle_time_ms: 0,
            groups,
        })
    }

    /// Replaces a group with an error if its members' assignments or subscriptions name a topic that the client may not
    /// describe.
    fn filter_response(response: &mut Self::Response, denied: Self::Response, authorizer: &Authorizer<'_>) {
        for group in &mut response.groups {
            let check = |member: &DescribedConsumer| {
                member
                    .topic_names()
                    .try_for_each(|name| authorizer.authorize(Describe, Topic, name))
            };
            if let Err(error_code) = group.members.iter().try_for_each(check) {
                let error_message =
                    Some("the group reads topics that this client may not describe".to_owned());
                let group_id = std::mem::take(&mut group.group_id);
                *group = DescribedConsumerGroup {
                    error_code,
                    error_message,
                    group_id,
                    ..Default::default()
                };
            }
        }
        response.groups.extend(denied.groups);
    }
}

impl Authorize for OffsetCommitRequest {
    fn filter_request(&mut self, authorizer: &Authorizer<'_>, version: i16) -> Filtered<Self> {
        let response_with = |topics| OffsetCommitResponse {
            throttle_time_ms: 0,
            topics,
        };
        authorizer
            .authorize(Read, Group, &self.group_id)
            .map_err(|code| response_with(refuse_all(std::mem::take(&mut self.topics), code)))?;
        let check = |topic: &CommitTopic| {
            authorizer.authorize_on_topic(
                Read,
                &topic.name,
                (version >= FIRST_OFFSETS_WITH_TOPIC_IDS).then_some(topic.topic_id),
            )
        };
        let denied = response_with(
            remove_denied(&mut self.topics, check, |topic, code| {
                refuse_all(vec![topic], code)
            })
            .concat(),
        );
        if self.topics.is_empty() {
            Err(denied)
        } else {
            Ok(denied)
        }
    }

    fn filter_response(
        response: &mut OffsetCommitResponse,
        denied: OffsetCommitResponse,
        _: &Authorizer<'_>,
    ) {
        response.topics.extend(denied.topics);
    }
}

impl Authorize for OffsetDeleteRequest {
    fn filter_request(&mut self, authorizer: &Authorizer<'_>, _: i16) -> Filtered<Self> {
        authorizer
            .authorize(Delete, Group, &self.group_id)
            .map_err(|error_code| OffsetDeleteResponse {
                error_code,
                ..Default::default()
            })?;
        let deny = |topic: OffsetDeleteTopic, error_code| {
            let partitions = topic.partitions.iter().map(|partition| PartitionOutcome {
                partition_index: partition.partition_index,
                error_code,
            });
            TopicOutcome {
                partitions: partitions.collect(),
                name: topic.name,
                topic_id: Uuid::NONE,
            }
        };
        let topics = remove_denied(
            &mut self.topics,
            |topic| authorizer.authorize(Read, Topic, &topic.name),
            deny,
        );
        Ok(OffsetDeleteResponse {
            topics,
            ..Default::default()
        })
    }

    fn filter_response(
        response: &mut OffsetDeleteResponse,
        denied: OffsetDeleteResponse,
        _: &Authorizer<'_>,
    ) {
        if !response.error_code.is_error() {
            response.topics.extend(denied.topics);
        }
    }
}

impl Authorize for OffsetFetchRequest {
    fn filter_request(&mut self, authorizer: &Authorizer<'_>, version: i16) -> Filtered<Self> {
        let remove_denied_topics = |topics: &mut Option<Vec<OffsetFetchTopic>>| {
            let check = |topic: &OffsetFetchTopic| {
                authorizer.authorize_on_topic(
                    Describe,
                    &topic.name,
                    (version >= FIRST_OFFSETS_WITH_TOPIC_IDS).then_some(topic.topic_id),
                )
            };
            topics
                .as_mut()
                .map(|topics| remove_denied(topics, check, offset_fetch::refuse_topic))
                .unwrap_or_default()
        };
        if version < offset_fetch::FIRST_WITH_MANY_GROUPS {
            let verdict = authorizer.authorize(Describe, Group, &self.group_id);
            verdict.map_err(|code| offset_fetch::refuse_group(self.topics.take(), code, version))?;
            return Ok(OffsetFetchResponse {
                topics: remove_denied_topics(&mut self.topics),
                ..Default::default()
            });
        }
        let deny = |group: OffsetFetchGroup, error_code| CommittedGroup {
            group_id: group.group_id,
            topics: Vec::new(),
            error_code,
        };
        let mut groups = remove_denied(
            &mut self.groups,
            |group| authorizer.authorize(Describe, Group, &group.group_id),
            deny,
        );
        groups.extend(self.groups.iter_mut().map(|group| CommittedGroup {
            group_id: group.group_id.clone(),
            topics: remove_denied_topics(&mut group.topics),
            error_code: ErrorCode::NONE,
        }));
        Ok(OffsetFetchResponse {
            groups,
            ..Default::default()
        })
    }

    /// Adds the errors for denied groups and topics. It also hides topics that the client may not describe, which the
    /// handler returns when a request asks for all of a group's offsets.
    fn filter_response(
        response: &mut OffsetFetchResponse,
        denied: OffsetFetchResponse,
        authorizer: &Authorizer<'_>,
    ) {
        let is_visible = |topic: &CommittedTopic| match topic.name.as_str() {
            "" => authorizer
                .topic_name(topic.topic_id)
                .is_some_and(|name| authorizer.may_describe_topic(&name)),
            name => authorizer.may_describe_topic(name),
        };
        response.topics.retain(is_visible);
        if !response.error_code.is_error() {
            response.topics.extend(denied.topics);
        }
        let (denied_groups, allowed_groups): (Vec<_>, Vec<_>) = denied
            .groups
            .into_iter()
            .partition(|group| group.error_code.is_error());
        // If a group is named twice, the handler answers only its first entry. Reversing lets that entry win in the map
        // too.
        let mut denied_topics: BTreeMap<_, _> = allowed_groups
            .into_iter()
            .rev()
            .map(|group| (group.group_id, group.topics))
            .collect();
        for group in response
            .groups
            .iter_mut()
            .filter(|group| !group.error_code.is_error())
        {
            group.topics.retain(is_visible);
            group
                .topics
                .extend(denied_topics.remove(&group.group_id).unwrap_or_default());
        }
        response.groups.extend(denied_groups);
    }
}
