//! The rules of the APIs about groups and their offsets.

use std::collections::BTreeMap;

use super::{Rule, Screened, all_or_nothing, each, sift, whole};
use crate::broker::api::offset_commit::refuse_all;
use crate::broker::api::offset_fetch;
use crate::broker::session::Rights;
use crate::coordinator::group::FIRST_OFFSETS_WITH_TOPIC_IDS;
use crate::protocol::ids::{BrokerId, Uuid};
use crate::protocol::wire::*;
use crate::security::acl::Operation::*;
use crate::security::acl::ResourceType::{Group, Topic, TransactionalId};

whole!(
    SyncGroupRequest, HeartbeatRequest, LeaveGroupRequest: |rights, asked| rights.need(Read, Group, &asked.group_id)
);
whole!(ConsumerGroupHeartbeatRequest: |rights, asked| {
    let mut topics = asked.subscribed_topic_names.iter().flatten();
    rights.need(Read, Group, &asked.group_id).and_then(|()| topics.try_for_each(|it| rights.need(Describe, Topic, it)))
});
each!(
    DescribeGroupsRequest: groups => groups,
    |rights, group_id| rights.need(Describe, Group, group_id),
    |error_code| DescribedGroup { error_code, group_id, ..Default::default() }
);
each!(
    DeleteGroupsRequest: groups_names => results,
    |rights, group_id| rights.need(Delete, Group, group_id),
    |error_code| DeletedGroup { error_code, group_id, error_message: None }
);

impl Rule for FindCoordinatorRequest {
    fn screen(&mut self, rights: &Rights<'_>, version: i16) -> Screened<Self> {
        let kind = if self.key_type == 1 { TransactionalId } else { Group };
        let check = |key: &String| rights.need(Describe, kind, key);
        let node_id = BrokerId::NONE;
        let port = -1;
        if version < crate::broker::api::find_coordinator::FIRST_WITH_MANY_KEYS {
            let refuse =
                |error_code| FindCoordinatorResponse { error_code, node_id, port, ..Default::default() };
            return all_or_nothing(check(&self.key), refuse);
        }
        let refuse = |key, error_code| Coordinator { key, error_code, node_id, port, ..Default::default() };
        let refused = FindCoordinatorResponse {
            coordinators: sift(&mut self.coordinator_keys, check, refuse),
            ..Default::default()
        };
        // Looking a key up may create an internal topic.
        if self.coordinator_keys.is_empty() { Err(refused) } else { Ok(refused) }
    }

    fn finish(response: &mut FindCoordinatorResponse, refused: FindCoordinatorResponse, _: &Rights<'_>) {
        response.coordinators.extend(refused.coordinators);
    }
}

impl Rule for JoinGroupRequest {
    fn screen(&mut self, rights: &Rights<'_>, version: i16) -> Screened<Self> {
        all_or_nothing(rights.need(Read, Group, &self.group_id), |error_code| JoinGroupResponse {
            error_code,
            protocol_name: (version < crate::broker::api::join_group::FIRST_WITH_NULL_PROTOCOL)
                .then(String::new),
            ..Default::default()
        })
    }
}

impl Rule for ListGroupsRequest {
    fn screen(&mut self, _: &Rights<'_>, _: i16) -> Screened<Self> {
        Ok(ListGroupsResponse::default())
    }

    fn finish(response: &mut ListGroupsResponse, _: ListGroupsResponse, rights: &Rights<'_>) {
        if !rights.may_on_cluster(Describe) {
            response.groups.retain(|group| rights.may(Describe, Group, &group.group_id));
        }
    }
}

impl Rule for ConsumerGroupDescribeRequest {
    fn screen(&mut self, rights: &Rights<'_>, _: i16) -> Screened<Self> {
        let refuse =
            |group_id, error_code| DescribedConsumerGroup { error_code, group_id, ..Default::default() };
        let groups = sift(&mut self.group_ids, |id| rights.need(Describe, Group, id), refuse);
        Ok(ConsumerGroupDescribeResponse { throttle_time_ms: 0, groups })
    }

    fn finish(response: &mut Self::Response, refused: Self::Response, rights: &Rights<'_>) {
        for group in &mut response.groups {
            let check = |member: &DescribedConsumer| {
                let assigned = member
                    .assignment
                    .topic_partitions
                    .iter()
                    .chain(&member.target_assignment.topic_partitions);
                let mut topics = assigned.map(|it| &it.topic_name).chain(&member.subscribed_topic_names);
                topics.try_for_each(|name| rights.need(Describe, Topic, name))
            };
            if let Err(error_code) = group.members.iter().try_for_each(check) {
                let error_message =
                    Some("the group reads topics that this client may not describe".to_owned());
                let group_id = std::mem::take(&mut group.group_id);
                *group = DescribedConsumerGroup { error_code, error_message, group_id, ..Default::default() };
            }
        }
        response.groups.extend(refused.groups);
    }
}

impl Rule for OffsetCommitRequest {
    fn screen(&mut self, rights: &Rights<'_>, version: i16) -> Screened<Self> {
        let reply = |topics| OffsetCommitResponse { throttle_time_ms: 0, topics };
        rights
            .need(Read, Group, &self.group_id)
            .map_err(|code| reply(refuse_all(std::mem::take(&mut self.topics), code)))?;
        let check = |it: &CommitTopic| {
            rights.need_on_topic(
                Read,
                &it.name,
                (version >= FIRST_OFFSETS_WITH_TOPIC_IDS).then_some(it.topic_id),
            )
        };
        let refused = reply(sift(&mut self.topics, check, |it, code| refuse_all(vec![it], code)).concat());
        if self.topics.is_empty() { Err(refused) } else { Ok(refused) }
    }

    fn finish(response: &mut OffsetCommitResponse, refused: OffsetCommitResponse, _: &Rights<'_>) {
        response.topics.extend(refused.topics);
    }
}

impl Rule for OffsetDeleteRequest {
    fn screen(&mut self, rights: &Rights<'_>, _: i16) -> Screened<Self> {
        rights
            .need(Delete, Group, &self.group_id)
            .map_err(|error_code| OffsetDeleteResponse { error_code, ..Default::default() })?;
        let refuse = |it: OffsetDeleteTopic, error_code| {
            let partitions = it
                .partitions
                .iter()
                .map(|it| PartitionOutcome { partition_index: it.partition_index, error_code });
            TopicOutcome { partitions: partitions.collect(), name: it.name, topic_id: Uuid::NONE }
        };
        let topics = sift(&mut self.topics, |it| rights.need(Read, Topic, &it.name), refuse);
        Ok(OffsetDeleteResponse { topics, ..Default::default() })
    }

    fn finish(response: &mut OffsetDeleteResponse, refused: OffsetDeleteResponse, _: &Rights<'_>) {
        if !response.error_code.is_error() {
            response.topics.extend(refused.topics);
        }
    }
}

impl Rule for OffsetFetchRequest {
    fn screen(&mut self, rights: &Rights<'_>, version: i16) -> Screened<Self> {
        let sift_topics = |topics: &mut Option<Vec<OffsetFetchTopic>>| {
            let check = |it: &OffsetFetchTopic| {
                rights.need_on_topic(
                    Describe,
                    &it.name,
                    (version >= FIRST_OFFSETS_WITH_TOPIC_IDS).then_some(it.topic_id),
                )
            };
            topics.as_mut().map(|topics| sift(topics, check, offset_fetch::refuse)).unwrap_or_default()
        };
        if version < offset_fetch::FIRST_WITH_MANY_GROUPS {
            let verdict = rights.need(Describe, Group, &self.group_id);
            verdict.map_err(|code| offset_fetch::refuse_group(self.topics.take(), code, version))?;
            return Ok(OffsetFetchResponse { topics: sift_topics(&mut self.topics), ..Default::default() });
        }
        let refuse = |it: OffsetFetchGroup, error_code| CommittedGroup {
            group_id: it.group_id,
            topics: Vec::new(),
            error_code,
        };
        let mut groups = sift(&mut self.groups, |it| rights.need(Describe, Group, &it.group_id), refuse);
        groups.extend(self.groups.iter_mut().map(|it| CommittedGroup {
            group_id: it.group_id.clone(),
            topics: sift_topics(&mut it.topics),
            error_code: ErrorCode::NONE,
        }));
        Ok(OffsetFetchResponse { groups, ..Default::default() })
    }

    /// A request for all of a group's topics gets those that the client may describe.
    fn finish(response: &mut OffsetFetchResponse, refused: OffsetFetchResponse, rights: &Rights<'_>) {
        let is_visible = |it: &CommittedTopic| match it.name.as_str() {
            "" => rights.name_of(it.topic_id).is_some_and(|name| rights.may_see_topic(&name)),
            name => rights.may_see_topic(name),
        };
        response.topics.retain(is_visible);
        if !response.error_code.is_error() {
            response.topics.extend(refused.topics);
        }
        let (denied, partly): (Vec<_>, Vec<_>) =
            refused.groups.into_iter().partition(|it| it.error_code.is_error());
        // Of a group that is named twice, the first is answered.
        let mut partly: BTreeMap<_, _> =
            partly.into_iter().rev().map(|it| (it.group_id, it.topics)).collect();
        for group in response.groups.iter_mut().filter(|it| !it.error_code.is_error()) {
            group.topics.retain(is_visible);
            group.topics.extend(partly.remove(&group.group_id).unwrap_or_default());
        }
        response.groups.extend(denied);
    }
}
