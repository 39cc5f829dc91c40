//! ShareGroupHeartbeat: a member joins, gets its assignment, or leaves.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::assignor::{Pools, Subscriber, assign};
use super::topics::no_room_in;
use super::{Member, ShareGroup, ShareTopics};
use crate::coordinator::group::consumer::{by_topic, sorted};
use crate::coordinator::group::record::{Change, ShareAssignment, ShareMemberMetadata};
use crate::coordinator::group::{Caller, Coordinator, OperationContext};
use crate::metadata::Image;
use crate::protocol::wire::special_epoch::{JOIN, LEAVE};
use crate::protocol::wire::{
    ApiError, Assignment, ErrorCode, ShareGroupHeartbeatRequest as Request,
    ShareGroupHeartbeatResponse as Response,
};

/// The longest member id, which is that of a UUID in its usual form.
const MAX_MEMBER_ID_CHARS: usize = 36;
/// The heartbeat interval while leaders are creating the group's state in some partitions. It is short, so that a new
/// group gets those partitions soon.
const WAITING_INTERVAL_MS: i32 = 200;

/// Validates the parts of a request that do not depend on the group's state.
pub fn check_share_heartbeat(request: &Request) -> Result<(), ApiError> {
    let has_no_topics = request.subscribed_topic_names.as_ref().is_none_or(Vec::is_empty);
    let reason = if request.member_id.trim().is_empty() {
        "the member id is empty"
    } else if request.member_id.chars().count() > MAX_MEMBER_ID_CHARS {
        "the member id is longer than a UUID"
    } else if request.group_id.trim().is_empty() {
        "the group id is empty"
    } else if request
        .rack_id
        .as_ref()
        .is_some_and(|rack| rack.trim().is_empty())
    {
        "the rack id is empty"
    } else if request.member_epoch == JOIN && has_no_topics {
        "a member must join with topic names"
    } else if request.member_epoch < LEAVE {
        "the member epoch is below -1"
    } else {
        return Ok(());
    };
    Err(ErrorCode::INVALID_REQUEST.because(reason))
}

impl Coordinator {
    /// Handles ShareGroupHeartbeat. The request must have passed [`check_share_heartbeat`].
    pub fn share_heartbeat(
        &mut self,
        request: &Request,
        caller: Caller<'_>,
        context: &mut OperationContext<'_>,
    ) -> Result<Response, ApiError> {
        let may_create = request.member_epoch == JOIN;
        self.with_share_group(
            &request.group_id,
            may_create,
            context,
            |share, topics, context| share.heartbeat(request, caller, topics, context),
        )
    }
}

impl ShareGroup {
    fn heartbeat(
        &mut self,
        request: &Request,
        caller: Caller<'_>,
        topics: &mut ShareTopics,
        context: &mut OperationContext<'_>,
    ) -> Result<Response, ApiError> {
        let id = &request.member_id;
        self.check_epoch(id, request.member_epoch)?;
        let mut response = Response {
            member_id: Some(id.clone()),
            member_epoch: LEAVE,
            ..Default::default()
        };
        if request.member_epoch == LEAVE {
            self.remove(id, context);
            return Ok(response);
        }
        self.check_room(request, topics, context.image)?;
        let has_new_subscription = self.add_or_update_member(request, caller, topics, context)?;
        self.update_targets(has_new_subscription, topics, context);
        let member = self.give_target(id, context);
        member.renew_session(context);
        // A client sends its subscription again after an error, which may have cost it the last response.
        let lacks_assignment =
            request.member_epoch != member.epoch || request.subscribed_topic_names.is_some();
        response.assignment = lacks_assignment.then(|| Assignment {
            topic_partitions: by_topic(&member.assigned),
        });
        response.member_epoch = member.epoch;
        response.heartbeat_interval_ms = context.group_settings().share_heartbeat_interval_ms;
        if topics.expects_partitions() {
            response.heartbeat_interval_ms = response.heartbeat_interval_ms.min(WAITING_INTERVAL_MS);
        }
        Ok(response)
    }

    /// Checks that the sender is a member in this epoch or in its previous one, unless it joins.
    fn check_epoch(&self, id: &str, epoch: i32) -> Result<(), ApiError> {
        match self.members.get(id) {
            _ if epoch == JOIN => Ok(()),
            None => Err(ErrorCode::UNKNOWN_MEMBER_ID.because("the group has no such member")),
            Some(member) if [LEAVE, member.epoch, member.previous_epoch].contains(&epoch) => Ok(()),
            Some(member) => Err(ErrorCode::FENCED_MEMBER_EPOCH.because(format!(
                "the member's epoch is {}, not {epoch}; it must join again",
                member.epoch
            ))),
        }
    }

    /// Fails if a partition that the member subscribes to has no room for the group, which would otherwise silently miss
    /// its records. The code is one that clients report to their application.
    fn check_room(&self, request: &Request, topics: &ShareTopics, image: &Image) -> Result<(), ApiError> {
        let known = (self.members.get(&request.member_id)).map(|member| &member.metadata.topics);
        let mut names = request
            .subscribed_topic_names
            .as_ref()
            .or(known)
            .into_iter()
            .flatten();
        let full = names.find_map(|name| {
            let topic = image.topics.get(name.as_str())?;
            Some(no_room_in(name, topics.full_partitions(topic.id).next()?))
        });
        full.map_or(Ok(()), |reason| {
            Err(ErrorCode::GROUP_MAX_SIZE_REACHED.because(reason))
        })
    }

    /// Stores the member's metadata, in which a field that the request omits keeps its value. Returns whether the member
    /// is new or has changed its subscription.
    fn add_or_update_member(
        &mut self,
        request: &Request,
        caller: Caller<'_>,
        topics: &ShareTopics,
        context: &mut OperationContext<'_>,
    ) -> Result<bool, ApiError> {
        let known = self
            .members
            .get(&request.member_id)
            .map(|member| &member.metadata);
        let names = request.subscribed_topic_names.clone().map(sorted);
        let metadata = ShareMemberMetadata {
            rack_id: request.rack_id.clone().or_else(|| known?.rack_id.clone()),
            client_id: caller.client_id.to_owned(),
            client_host: caller.host(),
            topics: names.or_else(|| Some(known?.topics.clone())).unwrap_or_default(),
        };
        if known == Some(&metadata) {
            return Ok(false);
        }
        let max_members = context.settings.max_share_members;
        if known.is_none() && self.members.len() >= max_members {
            return Err(ErrorCode::GROUP_MAX_SIZE_REACHED.because(format!(
                "the group has reached group.share.max.size, which is {max_members}"
            )));
        }
        let subscribed = (metadata.topics.iter()).filter_map(|name| context.image.topics.get(name.as_str()));
        let topics_bytes: usize = subscribed.map(|topic| topics.bytes_to_track(topic)).sum();
        if !context.members_may_grow(
            known.map_or(0, |known| known.bytes()),
            metadata.bytes() + topics_bytes,
        ) {
            return Err(ErrorCode::GROUP_MAX_SIZE_REACHED
                .because("the group's shard has reached raudal.group.memory.bytes"));
        }
        let has_new_subscription = known.is_none_or(|known| known.topics != metadata.topics);
        self.emit(
            Change::ShareMember(request.member_id.clone(), Some(metadata)),
            context,
        );
        Ok(has_new_subscription)
    }

    /// Has the leaders create the state of partitions that are new to the group, and divides those that have their state
    /// among the members.
    fn update_targets(
        &mut self,
        has_new_subscription: bool,
        topics: &mut ShareTopics,
        context: &mut OperationContext<'_>,
    ) {
        let image = context.image;
        let must_track = has_new_subscription || self.checked_image.as_ptr() != Arc::as_ptr(image);
        if !must_track && self.assigned_version == Some(topics.version()) {
            return;
        }
        let mut subscribers = BTreeMap::<&str, Vec<Subscriber>>::new();
        for (position, member) in self.members.values().enumerate() {
            for name in &member.metadata.topics {
                subscribers.entry(name).or_default().push(position);
            }
        }
        // The restore will set the group's start offsets in a topic that it is still filling.
        let subscribed = subscribers.into_iter().filter_map(|(name, subscribers)| {
            let topic = image
                .topics
                .get(name)
                .filter(|topic| !topic.is_being_restored())?;
            Some((topic, subscribers))
        });
        let subscribed: Vec<_> = subscribed.collect();
        if must_track {
            self.checked_image = Arc::downgrade(image);
            topics.forget_deleted(context);
            subscribed
                .iter()
                .for_each(|(topic, _)| topics.track(topic, context));
            topics.request_sync(context);
        }
        // A new image can change the targets although the group's state is the same, as when a restore ends.
        let mut pools = Pools::new();
        for (topic, subscribers) in subscribed {
            pools
                .entry(subscribers)
                .or_default()
                .extend(topics.initialized(topic.id));
        }
        let before: Vec<_> = self.members.values().map(|member| &member.target).collect();
        let after = assign(&pools, &before);
        if has_new_subscription || !after.iter().eq(before) {
            self.raise_epoch(context);
        }
        for (member, target) in self.members.values_mut().zip(after) {
            member.target = target;
        }
        self.assigned_version = Some(topics.version());
    }

    /// Moves a member to the group's epoch and to its target assignment, and returns it.
    fn give_target(&mut self, id: &str, context: &mut OperationContext<'_>) -> &mut Member {
        if let Some(member) = self.members.get(id).filter(|member| member.epoch != self.epoch) {
            let assignment = ShareAssignment {
                epoch: self.epoch,
                previous_epoch: member.epoch,
                state: 0,
                assigned: by_topic(&member.target),
            };
            self.emit(Change::ShareAssignment(id.to_owned(), Some(assignment)), context);
        }
        self.members
            .get_mut(id)
            .expect("the heartbeat has added the member")
    }
}
