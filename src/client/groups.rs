//! Lists, describes and deletes groups, and sends a member's heartbeats. No call here retries.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{Cluster, Connection, Result, check};
use crate::protocol::wire::consumer_protocol::{self, Assignment, PROTOCOL_TYPE};
use crate::protocol::wire::{
    ConsumerGroupDescribeRequest, ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse,
    DeleteGroupsRequest, DescribeGroupsRequest, DescribedAssignment, DescribedConsumerGroup, DescribedGroup,
    DescribedShareGroup, ErrorCode, ListGroupsRequest, ListedGroup, ShareGroupDescribeRequest,
};

const CLASSIC: &str = "classic";
const SHARE: &str = "share";

/// A set of partitions, by topic.
pub type Partitions = BTreeMap<String, BTreeSet<i32>>;

/// The description of a share group, or of a group that uses the classic or the consumer (KIP-848) protocol.
#[derive(Serialize)]
pub struct Group {
    #[serde(rename = "type")]
    pub kind: &'static str,
    /// What the members use the group for, such as `consumer` or `connect`.
    pub protocol_type: String,
    pub state: String,
    pub assignor: String,
    pub members: Vec<GroupMember>,
}

impl Group {
    pub fn is_share_group(&self) -> bool {
        self.kind == SHARE
    }
}

/// One member of a described group.
#[derive(Serialize)]
pub struct GroupMember {
    pub id: String,
    pub instance_id: Option<String>,
    pub client_id: String,
    pub host: String,
    pub assignment: Partitions,
    /// The partitions that the member will own once the other members have revoked them. Only KIP-848 groups
    /// report this, and only when the target assignment is up to date with the group epoch.
    #[serde(skip)]
    pub target: Option<Partitions>,
}

impl GroupMember {
    /// Returns the assignment for people, such as `orders:0,1 payments:2`.
    pub fn assignment_text(&self) -> String {
        let held = self.assignment.iter().map(|(topic, partitions)| {
            let numbers: Vec<_> = partitions.iter().map(i32::to_string).collect();
            format!("{topic}:{}", numbers.join(","))
        });
        held.collect::<Vec<_>>().join(" ")
    }
}

impl Cluster {
    /// Asks every broker for its groups, and returns them sorted by name.
    pub fn list_groups(&mut self) -> Result<Vec<ListedGroup>> {
        let mut groups = BTreeMap::new();
        for broker in self.metadata(Some(&[]))?.brokers {
            let id = broker.node_id;
            let listed = self.broker(id)?.call(&ListGroupsRequest::default())?;
            check(listed.error_code, None, || {
                format!("list the groups of broker {id}")
            })?;
            for mut group in listed.groups {
                // An older broker reports no type, and has only classic groups.
                if group.group_type.is_empty() {
                    group.group_type = CLASSIC.to_owned();
                }
                group.group_type.make_ascii_lowercase();
                groups.insert(group.group_id.clone(), group);
            }
        }
        Ok(groups.into_values().collect())
    }

    /// Describes a group. Returns `None` if no classic, consumer or share group has this name.
    pub fn describe_group(&mut self, group: &str) -> Result<Option<Group>> {
        self.with_coordinator(group, |coordinator| coordinator.describe_group(group))
    }

    pub fn delete_group(&mut self, group: &str) -> Result<()> {
        let request = DeleteGroupsRequest {
            groups_names: vec![group.to_owned()],
        };
        self.with_coordinator(group, |coordinator| {
            let deleted = single_entry(coordinator.call(&request)?.results, coordinator, group)?;
            let advice =
                (deleted.error_code == ErrorCode::NON_EMPTY_GROUP).then_some("stop its members first");
            check(
                deleted.error_code,
                advice.or(deleted.error_message.as_deref()),
                || format!("delete group {group}"),
            )
        })
    }

    /// Sends a ConsumerGroupHeartbeat to the group's coordinator.
    pub fn heartbeat(
        &mut self,
        request: &ConsumerGroupHeartbeatRequest,
    ) -> Result<ConsumerGroupHeartbeatResponse> {
        let group = &request.group_id;
        self.with_coordinator(group, |coordinator| {
            let response = coordinator.call(request)?;
            check(response.error_code, response.error_message.as_deref(), || {
                format!("take part in group {group}")
            })?;
            Ok(response)
        })
    }
}

impl Connection {
    /// Works like [`Cluster::describe_group`], on a connection to the group's coordinator.
    pub fn describe_group(&mut self, group: &str) -> Result<Option<Group>> {
        match self.describe_group_as_each_type(group)? {
            // A member that joins between two requests can change the group's type, so that neither finds it.
            None => self.describe_group_as_each_type(group),
            found => Ok(found),
        }
    }

    /// Tries ConsumerGroupDescribe first, then DescribeGroups for a classic group, and then ShareGroupDescribe.
    fn describe_group_as_each_type(&mut self, group: &str) -> Result<Option<Group>> {
        let action = || format!("describe group {group}");
        if self.version::<ConsumerGroupDescribeRequest>().is_ok() {
            let request = ConsumerGroupDescribeRequest {
                group_ids: vec![group.to_owned()],
                ..Default::default()
            };
            let found = single_entry(self.call(&request)?.groups, self, group)?;
            if !is_of_another_type(found.error_code) {
                check(found.error_code, found.error_message.as_deref(), action)?;
                return Ok(Some(found.into()));
            }
        }
        let request = DescribeGroupsRequest {
            groups: vec![group.to_owned()],
            ..Default::default()
        };
        let found = single_entry(self.call(&request)?.groups, self, group)?;
        // From version 6, a missing group is this error. Earlier versions report it with the state `Dead`.
        if found.error_code != ErrorCode::GROUP_ID_NOT_FOUND {
            check(found.error_code, found.error_message.as_deref(), action)?;
            if found.group_state != "Dead" {
                return Ok(Some(found.into()));
            }
        }
        self.describe_share_group(group)
    }

    /// Returns `None` if no share group has this name, or the broker has no share groups.
    fn describe_share_group(&mut self, group: &str) -> Result<Option<Group>> {
        if self.version::<ShareGroupDescribeRequest>().is_err() {
            return Ok(None);
        }
        let request = ShareGroupDescribeRequest {
            group_ids: vec![group.to_owned()],
            ..Default::default()
        };
        let found = single_entry(self.call(&request)?.groups, self, group)?;
        if is_of_another_type(found.error_code) {
            return Ok(None);
        }
        check(found.error_code, found.error_message.as_deref(), || {
            format!("describe group {group}")
        })?;
        Ok(Some(found.into()))
    }
}

/// Returns whether `code` means that the group is not of the type that was asked for, or that this type is switched off.
fn is_of_another_type(code: ErrorCode) -> bool {
    matches!(
        code,
        ErrorCode::GROUP_ID_NOT_FOUND | ErrorCode::UNSUPPORTED_VERSION
    )
}

/// Returns the one entry of a response to a request about one group.
pub(super) fn single_entry<T>(mut answers: Vec<T>, coordinator: &Connection, group: &str) -> Result<T> {
    answers
        .pop()
        .ok_or_else(|| coordinator.protocol_error(format!("left group {group} out of its answer")))
}

/// Collects an assignment, leaving out the topics that have no partition in it.
fn by_topic(topics: impl Iterator<Item = (String, Vec<i32>)>) -> Partitions {
    let held = topics.filter(|(_, partitions)| !partitions.is_empty());
    held.map(|(topic, partitions)| (topic, partitions.into_iter().collect()))
        .collect()
}

fn partitions(assignment: DescribedAssignment) -> Partitions {
    let topics = assignment.topic_partitions.into_iter();
    by_topic(topics.map(|topic| (topic.topic_name, topic.partitions)))
}

impl From<DescribedShareGroup> for Group {
    fn from(group: DescribedShareGroup) -> Self {
        let members = group.members.into_iter().map(|member| GroupMember {
            id: member.member_id,
            instance_id: None,
            client_id: member.client_id,
            host: member.client_host,
            assignment: partitions(member.assignment),
            target: None,
        });
        Self {
            kind: SHARE,
            protocol_type: SHARE.to_owned(),
            state: group.group_state,
            assignor: group.assignor_name,
            members: members.collect(),
        }
    }
}

impl From<DescribedConsumerGroup> for Group {
    fn from(group: DescribedConsumerGroup) -> Self {
        let is_assigned = group.assignment_epoch == group.group_epoch;
        let members = group.members.into_iter().map(|member| GroupMember {
            id: member.member_id,
            instance_id: member.instance_id,
            client_id: member.client_id,
            host: member.client_host,
            assignment: partitions(member.assignment),
            target: is_assigned.then(|| partitions(member.target_assignment)),
        });
        Self {
            kind: "consumer",
            protocol_type: PROTOCOL_TYPE.to_owned(),
            state: group.group_state,
            assignor: group.assignor_name,
            members: members.collect(),
        }
    }
}

impl From<DescribedGroup> for Group {
    fn from(group: DescribedGroup) -> Self {
        let is_of_consumers = group.protocol_type == PROTOCOL_TYPE;
        let members = group.members.into_iter().map(|member| {
            // The group's leader may put any bytes in `member_assignment`, and it is empty during a rebalance. So bytes
            // that do not decode count as an empty assignment.
            let decoded = consumer_protocol::decode::<Assignment>(&member.member_assignment).ok();
            let assigned = decoded
                .filter(|_| is_of_consumers)
                .unwrap_or_default()
                .0
                .assigned_partitions;
            GroupMember {
                id: member.member_id,
                instance_id: member.group_instance_id,
                client_id: member.client_id,
                host: member.client_host,
                assignment: by_topic(assigned.into_iter().map(|named| (named.topic, named.partitions))),
                target: None,
            }
        });
        Self {
            kind: CLASSIC,
            members: members.collect(),
            protocol_type: group.protocol_type,
            state: group.group_state,
            assignor: group.protocol_data,
        }
    }
}
