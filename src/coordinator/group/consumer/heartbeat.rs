//! ConsumerGroupHeartbeat: a member joins, reports the partitions that it owns, gets its assignment, or leaves.

use std::collections::BTreeSet;

use super::assignors::Assignor;
use super::partitions::flatten;
use super::{ConsumerGroup, Member, MemberState, by_topic, subscriptions};
use crate::coordinator::group::record::{Change, MemberMetadata, TaggedOption, TargetAssignment};
use crate::coordinator::group::{Caller, OperationContext};
use crate::protocol::ids::TopicIdPartition;
use crate::protocol::wire::special_epoch::{JOIN, LEAVE, LEAVE_STATIC};
use crate::protocol::wire::{
    ApiError, Assignment, ConsumerGroupHeartbeatRequest as Request,
    ConsumerGroupHeartbeatResponse as Response, ErrorCode,
};

/// From this version on, the client generates its own member id.
const FIRST_WITH_OWN_MEMBER_ID: i16 = 1;
/// The heartbeat interval for a member that waits for others to release partitions. It is short, so that the member
/// gets them soon after their release.
const WAITING_INTERVAL_MS: i32 = 250;
/// The rebalance timeout of a member that joins without one. This is also the clients' default.
const DEFAULT_REBALANCE_TIMEOUT_MS: i32 = 300_000;

/// Returns whether a join has neither a rebalance timeout nor a list of partitions. librdkafka sends such a join if it
/// subscribes again just after leaving, and would treat a refusal as fatal.
fn is_bare_join(request: &Request) -> bool {
    request.member_epoch == JOIN && request.rebalance_timeout_ms == -1 && request.topic_partitions.is_none()
}

/// Validates the parts of a request that do not depend on the group's state.
pub fn check_heartbeat(request: &Request, version: i16) -> Result<(), ApiError> {
    let is_blank = |text: &Option<String>| text.as_ref().is_some_and(|text| text.trim().is_empty());
    let epoch = request.member_epoch;
    let is_joining = request.member_epoch == JOIN;
    let needs_member_id = version >= FIRST_WITH_OWN_MEMBER_ID || epoch > 0 || epoch == LEAVE;
    let needs_all_fields = is_joining && !is_bare_join(request);
    let faults = [
        (
            needs_member_id && request.member_id.trim().is_empty(),
            "the member id is empty",
        ),
        (request.group_id.trim().is_empty(), "the group id is empty"),
        (is_blank(&request.instance_id), "the instance id is empty"),
        (is_blank(&request.rack_id), "the rack id is empty"),
        (
            needs_all_fields && request.rebalance_timeout_ms == -1,
            "a member must join with a rebalance timeout",
        ),
        (
            needs_all_fields
                && request
                    .topic_partitions
                    .as_ref()
                    .is_none_or(|owned| !owned.is_empty()),
            "a member must join with an empty list of partitions",
        ),
        (
            is_joining
                && request.subscribed_topic_names.is_none()
                && request.subscribed_topic_regex.is_none(),
            "a member must join with topic names or a regular expression",
        ),
        (
            epoch == LEAVE_STATIC && request.instance_id.is_none(),
            "only a static member can leave with epoch -2",
        ),
        (epoch < LEAVE_STATIC, "the member epoch is below -2"),
    ];
    if let Some((_, reason)) = faults.into_iter().find(|(applies, _)| *applies) {
        return Err(ErrorCode::INVALID_REQUEST.because(reason));
    }
    if request
        .server_assignor
        .as_deref()
        .is_some_and(|name| Assignor::named(name).is_none())
    {
        return Err(ErrorCode::UNSUPPORTED_ASSIGNOR.because("the broker's assignors are uniform and range"));
    }
    Ok(())
}

/// Adds a message to the error from looking up or adding a member.
fn with_message(code: ErrorCode) -> ApiError {
    code.because(match code {
        ErrorCode::FENCED_INSTANCE_ID => "another member has taken over this instance id",
        ErrorCode::GROUP_MAX_SIZE_REACHED => {
            "the group has reached group.consumer.max.size, or its shard raudal.group.memory.bytes"
        }
        _ => "the group has no such member",
    })
}

impl ConsumerGroup {
    /// Handles a ConsumerGroupHeartbeat that has passed [`check_heartbeat`].
    pub fn heartbeat(
        &mut self,
        request: &Request,
        caller: Caller<'_>,
        context: &mut OperationContext<'_>,
    ) -> Result<Response, ApiError> {
        let epoch = request.member_epoch;
        let id = match request.member_id.as_str() {
            "" if epoch == JOIN => context.new_id().to_string(),
            id => id.to_owned(),
        };
        if epoch == LEAVE || epoch == LEAVE_STATIC {
            return self.leave(id, request.instance_id.as_deref(), epoch, context);
        }
        let owned = request.topic_partitions.as_deref().map(flatten);
        let predecessor = if epoch == JOIN {
            self.check_join(&id, request)?
        } else {
            let member = self
                .member(&id, request.instance_id.as_deref())
                .map_err(with_message)?;
            member.check_epoch(epoch, owned.as_ref())?;
            None
        };
        self.apply_heartbeat(&id, predecessor, request, caller, context)?;
        let has_changed = self.reconcile(&id, owned.as_ref(), context);

        let member = self
            .members
            .get_mut(&id)
            .ok_or_else(|| with_message(ErrorCode::UNKNOWN_MEMBER_ID))?;
        member.renew_session(context);
        if member.state == MemberState::UnrevokedPartitions {
            member.start_rebalance_timeout(context);
        } else {
            member.rebalance_deadline = None;
        }
        let sends_assignment = has_changed || member.may_have_missed_response(request, owned.as_ref());
        let interval_ms = context.group_settings().consumer_heartbeat_interval_ms;
        Ok(Response {
            member_epoch: member.epoch,
            heartbeat_interval_ms: match member.state {
                MemberState::UnreleasedPartitions => interval_ms.min(WAITING_INTERVAL_MS),
                _ => interval_ms,
            },
            assignment: sends_assignment.then(|| Assignment {
                topic_partitions: by_topic(member.assigned.keys()),
            }),
            member_id: Some(id),
            ..Default::default()
        })
    }

    /// Merges a heartbeat's fields into the member's metadata, and adds or updates the member.
    fn apply_heartbeat(
        &mut self,
        id: &str,
        predecessor: Option<String>,
        request: &Request,
        caller: Caller<'_>,
        context: &mut OperationContext<'_>,
    ) -> Result<(), ApiError> {
        let existing = self.members.get(predecessor.as_deref().unwrap_or(id));
        let known = existing.map(|member| member.metadata.clone()).unwrap_or_default();
        let metadata = merge_metadata(known, request, caller);
        self.check_regex(metadata.regex.as_deref())?;
        if metadata.regex.is_some() {
            self.track_regex_subscriber(id, caller);
        }
        if let Err(code) = self.add_or_update_member(id, predecessor, metadata, context) {
            self.regex_subscribers.remove(id);
            return Err(with_message(code));
        }
        Ok(())
    }

    /// Checks that a member may join. Returns the id of the static member with the same instance id, if there is one.
    /// The joining member replaces that member.
    fn check_join(&self, id: &str, request: &Request) -> Result<Option<String>, ApiError> {
        // A join replaces all of a member's metadata. So a join that omits fields, as `is_bare_join` detects, could
        // erase an existing member's instance id.
        if is_bare_join(request) && self.members.contains_key(id) {
            return Err(ErrorCode::INVALID_REQUEST.because("a member must join with a rebalance timeout"));
        }
        let Some(holder) = request
            .instance_id
            .as_ref()
            .and_then(|instance| self.static_members.get(instance))
        else {
            return Ok(None);
        };
        // A classic static member does not announce that it is stopping, so it can always be replaced.
        let is_live = |member: &Member| member.epoch != LEAVE_STATIC && member.classic().is_none();
        if holder != id && self.members.get(holder).is_some_and(is_live) {
            return Err(ErrorCode::UNRELEASED_INSTANCE_ID.because("a live member has this instance id"));
        }
        Ok(Some(holder.clone()))
    }

    /// Removes a member. A static member that leaves with epoch -2 instead keeps its partitions until its session
    /// expires, so that it gets them back after a restart.
    fn leave(
        &mut self,
        id: String,
        instance_id: Option<&str>,
        epoch: i32,
        context: &mut OperationContext<'_>,
    ) -> Result<Response, ApiError> {
        let member = self.member(&id, instance_id).map_err(with_message)?;
        if epoch == LEAVE_STATIC {
            self.emit(
                Change::CurrentAssignment(id.clone(), Some(member.assignment_across_restart(LEAVE_STATIC))),
                context,
            );
            self.members
                .entry(id.clone())
                .and_modify(|member| member.rebalance_deadline = None);
        } else {
            self.fence(std::slice::from_ref(&id), context);
        }
        Ok(Response {
            member_id: Some(id),
            member_epoch: epoch,
            ..Default::default()
        })
    }

    /// Adds a member or updates its metadata, and then brings the group epoch and the target assignment up to date. If
    /// the member replaces the static member `predecessor`, it takes over that member's partitions.
    pub(super) fn add_or_update_member(
        &mut self,
        id: &str,
        predecessor: Option<String>,
        metadata: MemberMetadata,
        context: &mut OperationContext<'_>,
    ) -> Result<(), ErrorCode> {
        let existing = self.members.get(predecessor.as_deref().unwrap_or(id));
        let count_fits = existing.is_some() || self.members.len() < context.settings.max_consumer_members;
        let replaced_bytes = existing.map_or(0, |member| member.metadata.bytes());
        if !count_fits || !context.members_may_grow(replaced_bytes, metadata.bytes()) {
            return Err(ErrorCode::GROUP_MAX_SIZE_REACHED);
        }
        let mut needs_new_epoch =
            existing.is_none_or(|member| !member.metadata.has_same_subscription(&metadata));
        // A static member has restarted if it has a new member id, or if it comes back after leaving with epoch -2.
        let has_restarted = |old: &&Member| {
            predecessor
                .as_deref()
                .is_some_and(|old_id| old_id != id || old.epoch < 0)
        };
        let inherited = existing.filter(has_restarted).map(|old| {
            (
                TargetAssignment {
                    topics: by_topic(&old.target),
                },
                old.assignment_across_restart(JOIN),
            )
        });
        if let Some(old_id) = predecessor.filter(|old_id| old_id != id) {
            self.remove(&old_id, context);
            // `id` may already be a member, with another instance id or with none. The predecessor's partitions then
            // replace that member's own, which need a new owner.
            needs_new_epoch |= self.members.contains_key(id);
        }
        if self
            .members
            .get(id)
            .is_none_or(|member| member.metadata != metadata)
        {
            self.emit(Change::MemberMetadata(id.to_owned(), Some(metadata)), context);
        }
        if let Some((target, current)) = inherited {
            self.emit(Change::TargetAssignment(id.to_owned(), Some(target)), context);
            self.emit(Change::CurrentAssignment(id.to_owned(), Some(current)), context);
        }
        self.update_group_epoch(needs_new_epoch, context);
        self.update_target(context);
        Ok(())
    }

    /// Moves a member one step towards its target assignment, and returns whether its assignment or epoch changed.
    /// `owned` lists the partitions that the member reports owning, if its request has that list.
    pub(super) fn reconcile(
        &mut self,
        id: &str,
        owned: Option<&BTreeSet<TopicIdPartition>>,
        context: &mut OperationContext<'_>,
    ) -> bool {
        let has_owner = |partition: &TopicIdPartition| self.owner_counts.contains_key(partition);
        let Some(next) = self
            .members
            .get(id)
            .and_then(|member| member.next_assignment(self.target_epoch, owned, has_owner))
        else {
            return false;
        };
        self.emit(Change::CurrentAssignment(id.to_owned(), Some(next)), context);
        self.members
            .entry(id.to_owned())
            .and_modify(|member| member.rebalance_deadline = None);
        true
    }
}

impl Member {
    /// Returns whether a request suggests that the member missed the last response. The signs are an old epoch, owned
    /// partitions that differ from the assignment, or a rebalance timeout, which a client sends again when it repeats
    /// all fields after an error.
    fn may_have_missed_response(
        &self,
        request: &Request,
        owned: Option<&BTreeSet<TopicIdPartition>>,
    ) -> bool {
        request.member_epoch != self.epoch
            || request.rebalance_timeout_ms != -1
            || owned.is_some_and(|owned| !owned.iter().eq(self.assigned.keys()))
    }

    /// Checks the epoch in a member's request. The previous epoch is accepted if the member owns only partitions that
    /// are still assigned to it, because it has then merely missed the response with its new epoch.
    fn check_epoch(&self, epoch: i32, owned: Option<&BTreeSet<TopicIdPartition>>) -> Result<(), ApiError> {
        let only_missed_reply = || {
            epoch == self.previous_epoch
                && owned.is_some_and(|owned| {
                    owned
                        .iter()
                        .all(|partition| self.assigned.contains_key(partition))
                })
        };
        if epoch == self.epoch || only_missed_reply() {
            return Ok(());
        }
        let reason = format!(
            "the member's epoch is {}, not {epoch}; it must give up its partitions and join again",
            self.epoch
        );
        Err(ErrorCode::FENCED_MEMBER_EPOCH.because(reason))
    }
}

/// Returns a member's metadata after a heartbeat. A field that the request omits keeps its value, except in a join.
fn merge_metadata(metadata: MemberMetadata, request: &Request, caller: Caller<'_>) -> MemberMetadata {
    // A join starts a new membership, so nothing is kept from an earlier one.
    let metadata = if request.member_epoch == JOIN {
        MemberMetadata::default()
    } else {
        metadata
    };
    MemberMetadata {
        instance_id: request.instance_id.clone().or(metadata.instance_id),
        rack_id: request.rack_id.clone().or(metadata.rack_id),
        client_id: caller.client_id.to_owned(),
        client_host: caller.host(),
        topics: request
            .subscribed_topic_names
            .clone()
            .map_or(metadata.topics, subscriptions::sorted),
        regex: request
            .subscribed_topic_regex
            .clone()
            .or(metadata.regex)
            .filter(|regex| !regex.is_empty()),
        rebalance_timeout_ms: match request.rebalance_timeout_ms {
            -1 if request.member_epoch == JOIN => DEFAULT_REBALANCE_TIMEOUT_MS,
            -1 => metadata.rebalance_timeout_ms,
            given => given,
        },
        assignor: request.server_assignor.clone().or(metadata.assignor),
        classic: TaggedOption(None),
    }
}
