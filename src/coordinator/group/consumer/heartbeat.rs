//! ConsumerGroupHeartbeat: a member joins, reports what it reads, hears what it should read, or leaves.

use std::collections::BTreeSet;

use super::assignors::Assignor;
use super::member::flatten;
use super::{Consumer, Member, Partition, Progress, by_topic, subscriptions};
use crate::coordinator::group::record::{Change, Profile, TaggedOption, Target};
use crate::coordinator::group::{Caller, Turn};
use crate::protocol::wire::special_epoch::{JOIN, LEAVE, LEAVE_STATIC};
use crate::protocol::wire::{
    ApiError, Assignment, ConsumerGroupHeartbeatRequest as Request,
    ConsumerGroupHeartbeatResponse as Response, ErrorCode,
};

const FIRST_WITH_OWN_MEMBER_ID: i16 = 1;
/// How soon a member that waits for partitions is asked to call again.
const WAITING_INTERVAL_MS: i32 = 250;
/// For a member that joins without one. It is the clients' default.
const USUAL_REBALANCE_TIMEOUT_MS: i32 = 300_000;

/// librdkafka joins with nothing but its subscription if it subscribes again just after it has left, and a
/// refusal would be fatal to it.
fn is_bare_join(request: &Request) -> bool {
    request.member_epoch == JOIN && request.rebalance_timeout_ms == -1 && request.topic_partitions.is_none()
}

/// Checks what needs no group.
pub fn check_heartbeat(request: &Request, version: i16) -> Result<(), ApiError> {
    let is_blank = |text: &Option<String>| text.as_ref().is_some_and(|text| text.trim().is_empty());
    let epoch = request.member_epoch;
    let is_joining = request.member_epoch == JOIN;
    let needs_member_id = version >= FIRST_WITH_OWN_MEMBER_ID || epoch > 0 || epoch == LEAVE;
    let must_say_all = is_joining && !is_bare_join(request);
    let faults = [
        (needs_member_id && request.member_id.trim().is_empty(), "the member id is empty"),
        (request.group_id.trim().is_empty(), "the group id is empty"),
        (is_blank(&request.instance_id), "the instance id is empty"),
        (is_blank(&request.rack_id), "the rack id is empty"),
        (must_say_all && request.rebalance_timeout_ms == -1, "a member must join with a rebalance timeout"),
        (
            must_say_all && request.topic_partitions.as_ref().is_none_or(|owned| !owned.is_empty()),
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
    if request.server_assignor.as_deref().is_some_and(|name| Assignor::named(name).is_none()) {
        return Err(ErrorCode::UNSUPPORTED_ASSIGNOR.because("the broker's assignors are uniform and range"));
    }
    Ok(())
}

fn explain(code: ErrorCode) -> ApiError {
    code.because(match code {
        ErrorCode::FENCED_INSTANCE_ID => "another member has taken over this instance id",
        ErrorCode::GROUP_MAX_SIZE_REACHED => {
            "the group has reached group.consumer.max.size, or its shard raudal.group.memory.bytes"
        }
        _ => "the group has no such member",
    })
}

impl Consumer {
    pub fn heartbeat(
        &mut self,
        request: &Request,
        caller: Caller<'_>,
        turn: &mut Turn<'_>,
    ) -> Result<Response, ApiError> {
        let epoch = request.member_epoch;
        let instance_id = request.instance_id.as_deref();
        let owned = request.topic_partitions.as_deref().map(flatten);
        let id = match request.member_id.as_str() {
            "" if epoch == JOIN => turn.new_id().to_string(),
            id => id.to_owned(),
        };
        let predecessor = match epoch {
            // It would lose its instance id.
            JOIN if is_bare_join(request) && self.members.contains_key(&id) => {
                return Err(ErrorCode::INVALID_REQUEST.because("a member must join with a rebalance timeout"));
            }
            JOIN => self.predecessor(&id, instance_id)?,
            LEAVE | LEAVE_STATIC => return self.leave(id, instance_id, epoch, turn),
            _ => self
                .member(&id, instance_id)
                .map_err(explain)?
                .check_epoch(epoch, owned.as_ref())
                .map(|()| None)?,
        };
        let before = self.members.get(predecessor.as_ref().unwrap_or(&id));
        let profile =
            updated(before.map(|member| member.profile.clone()).unwrap_or_default(), request, caller);
        self.check_regex(profile.regex.as_deref())?;
        if profile.regex.is_some() {
            self.note_viewer(&id, caller);
        }
        let admitted = self.admit(&id, predecessor, profile, turn);
        admitted.inspect_err(|_| drop(self.viewers.remove(&id))).map_err(explain)?;
        let has_moved = self.advance(&id, owned.as_ref(), turn);

        let member = self.members.get_mut(&id).ok_or_else(|| explain(ErrorCode::UNKNOWN_MEMBER_ID))?;
        member.renew_session(turn);
        if member.progress == Progress::Revoking {
            member.await_action(turn)
        } else {
            member.action_end = None
        }
        // A member that missed a reply shows it by sending everything again, or by reading something else.
        let is_in_doubt = epoch != member.epoch
            || request.rebalance_timeout_ms != -1
            || owned.is_some_and(|owned| !owned.iter().eq(member.assigned.keys()));
        let assignment = || Assignment { topic_partitions: by_topic(member.assigned.keys()) };
        let interval_ms = turn.settings.consumer_heartbeat_interval_ms;
        Ok(Response {
            member_epoch: member.epoch,
            heartbeat_interval_ms: match member.progress {
                Progress::Waiting => interval_ms.min(WAITING_INTERVAL_MS),
                _ => interval_ms,
            },
            assignment: (has_moved || is_in_doubt).then(assignment),
            member_id: Some(id),
            ..Default::default()
        })
    }

    /// The static member whose place a joining one takes.
    fn predecessor(&self, id: &str, instance_id: Option<&str>) -> Result<Option<String>, ApiError> {
        let Some(holder) = instance_id.and_then(|instance| self.instances.get(instance)) else {
            return Ok(None);
        };
        // A classic static member never says that it is leaving.
        let is_there = |member: &Member| member.epoch != LEAVE_STATIC && member.classic().is_none();
        if holder != id && self.members.get(holder).is_some_and(is_there) {
            return Err(ErrorCode::UNRELEASED_INSTANCE_ID.because("a live member has this instance id"));
        }
        Ok(Some(holder.clone()))
    }

    fn leave(
        &mut self,
        id: String,
        instance_id: Option<&str>,
        epoch: i32,
        turn: &mut Turn<'_>,
    ) -> Result<Response, ApiError> {
        let member = self.member(&id, instance_id).map_err(explain)?;
        if epoch == LEAVE_STATIC {
            self.emit(Change::Current(id.clone(), Some(member.parked(LEAVE_STATIC))), turn);
            self.members.entry(id.clone()).and_modify(|member| member.action_end = None);
        } else {
            self.fence(std::slice::from_ref(&id), turn);
        }
        Ok(Response { member_id: Some(id), member_epoch: epoch, ..Default::default() })
    }

    /// Adds a member or updates it, and brings the group's epoch and target up to date.
    pub(super) fn admit(
        &mut self,
        id: &str,
        predecessor: Option<String>,
        profile: Profile,
        turn: &mut Turn<'_>,
    ) -> Result<(), ErrorCode> {
        let before = self.members.get(predecessor.as_deref().unwrap_or(id));
        let has_place = before.is_some() || self.members.len() < turn.settings.max_consumer_members;
        if !has_place || !turn.members_may_grow(before.map_or(0, |it| it.profile.bytes()), profile.bytes()) {
            return Err(ErrorCode::GROUP_MAX_SIZE_REACHED);
        }
        let mut wants_other = before.is_none_or(|before| {
            let Profile { topics, regex, assignor, .. } = &before.profile;
            (topics, regex, assignor) != (&profile.topics, &profile.regex, &profile.assignor)
        });
        let inheritance =
            before.filter(|it| predecessor.as_deref().is_some_and(|old| old != id || it.epoch < 0));
        let inheritance = inheritance.map(|old| (Target { topics: by_topic(&old.target) }, old.parked(JOIN)));
        if let Some(old_id) = predecessor.filter(|old_id| old_id != id) {
            self.remove(&old_id, turn);
            // Whatever the new id held under another instance id is left without an owner.
            wants_other |= self.members.contains_key(id);
        }
        if self.members.get(id).is_none_or(|member| member.profile != profile) {
            self.emit(Change::Profile(id.to_owned(), Some(profile)), turn);
        }
        if let Some((target, current)) = inheritance {
            self.emit(Change::Target(id.to_owned(), Some(target)), turn);
            self.emit(Change::Current(id.to_owned(), Some(current)), turn);
        }
        self.check_subscriptions(wants_other, turn);
        self.update_target(turn);
        Ok(())
    }

    /// Lets a member take its next step, and says whether there was one.
    pub(super) fn advance(
        &mut self,
        id: &str,
        owned: Option<&BTreeSet<Partition>>,
        turn: &mut Turn<'_>,
    ) -> bool {
        let is_held = |partition: &Partition| self.holders.contains_key(partition);
        let Some(next) =
            self.members.get(id).and_then(|member| member.step(self.target_epoch, owned, is_held))
        else {
            return false;
        };
        self.emit(Change::Current(id.to_owned(), Some(next)), turn);
        self.members.entry(id.to_owned()).and_modify(|member| member.action_end = None);
        true
    }
}

impl Member {
    fn check_epoch(&self, epoch: i32, owned: Option<&BTreeSet<Partition>>) -> Result<(), ApiError> {
        let only_missed_reply = || {
            epoch == self.previous_epoch
                && owned.is_some_and(|owned| owned.iter().all(|it| self.assigned.contains_key(it)))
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

fn updated(profile: Profile, request: &Request, caller: Caller<'_>) -> Profile {
    // A member that joins says everything, so nothing carries over from an earlier life.
    let profile = if request.member_epoch == JOIN { Profile::default() } else { profile };
    Profile {
        instance_id: request.instance_id.clone().or(profile.instance_id),
        rack_id: request.rack_id.clone().or(profile.rack_id),
        client_id: caller.client_id.to_owned(),
        client_host: caller.host(),
        topics: request.subscribed_topic_names.clone().map_or(profile.topics, subscriptions::sorted),
        regex: request.subscribed_topic_regex.clone().or(profile.regex).filter(|regex| !regex.is_empty()),
        rebalance_timeout_ms: match request.rebalance_timeout_ms {
            -1 if request.member_epoch == JOIN => USUAL_REBALANCE_TIMEOUT_MS,
            -1 => profile.rebalance_timeout_ms,
            given => given,
        },
        assignor: request.server_assignor.clone().or(profile.assignor),
        classic: TaggedOption(None),
    }
}
