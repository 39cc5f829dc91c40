//! What one operation of a coordinator is given, and what it leaves behind.

use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::record::{Change, Record};
use crate::config::Settings;
use crate::metadata::Image;
use crate::protocol::ids::{ProducerId, Uuid};
use crate::protocol::wire::{JoinGroupResponse, SyncGroupResponse};
use crate::security::policy::Identity;

/// How much of a client's id goes into the member ids made for it.
const MAX_PREFIX_BYTES: usize = 255;

/// Names a request whose answer may come in a later turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub u64);

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Join(JoinGroupResponse),
    Sync(SyncGroupResponse),
}

/// Who sent a request, and in which version.
#[derive(Clone, Copy, Debug)]
pub struct Caller<'a> {
    pub version: i16,
    pub client_id: &'a str,
    pub address: IpAddr,
    /// Who it is, if ACLs apply to it.
    pub limited: Option<&'a Rc<Identity>>,
}

impl Caller<'_> {
    /// The address as Kafka's tools show it.
    pub(super) fn host(&self) -> String {
        format!("/{}", self.address)
    }
}

#[derive(Debug, Default)]
pub struct Effects {
    pub records: Vec<Record>,
    /// Each ticket gets exactly one.
    pub answers: Vec<(Ticket, Answer)>,
}

pub struct Turn<'a> {
    pub(super) now: Instant,
    pub(super) wall_ms: i64,
    pub image: &'a Arc<Image>,
    pub(super) settings: &'a Settings,
    random: &'a mut dyn FnMut() -> u64,
    /// How much more memory the shard's groups may take.
    pub(super) room_bytes: usize,
    /// The group in hand, the room left for its members, and the earliest deadline set in it.
    group: Arc<str>,
    member_room_bytes: usize,
    pub(super) wake: Option<Instant>,
    /// Whose transaction the offsets are committed in.
    pub producer_id: Option<ProducerId>,
    pub effects: Effects,
}

impl<'a> Turn<'a> {
    pub fn new(
        (now, wall_ms): (Instant, i64),
        image: &'a Arc<Image>,
        settings: &'a Settings,
        random: &'a mut dyn FnMut() -> u64,
        used_bytes: usize,
    ) -> Self {
        let room_bytes = settings.group_memory_bytes.saturating_sub(used_bytes);
        let (group, effects) = Default::default();
        Self {
            now,
            wall_ms,
            image,
            settings,
            random,
            room_bytes,
            group,
            member_room_bytes: 0,
            wake: None,
            producer_id: None,
            effects,
        }
    }

    pub(super) fn begin(&mut self, group: Arc<str>, member_room_bytes: usize) {
        (self.group, self.member_room_bytes, self.wake) = (group, member_room_bytes, None);
    }

    pub(super) fn group_id(&self) -> &str {
        &self.group
    }

    /// Whether the group's members may go from `before_bytes` to `after_bytes`.
    pub(super) fn members_may_grow(&self, before_bytes: usize, after_bytes: usize) -> bool {
        after_bytes.saturating_sub(before_bytes) <= self.room_bytes.min(self.member_room_bytes)
    }

    pub(super) fn record(&mut self, change: Change) {
        self.effects.records.push(Record { group: self.group.clone(), change });
    }

    pub(super) fn answer(&mut self, ticket: Ticket, answer: Answer) {
        self.effects.answers.push((ticket, answer));
    }

    pub(super) fn wake_by(&mut self, deadline: Instant) {
        self.wake = Some(self.wake.map_or(deadline, |wake| wake.min(deadline)));
    }

    /// A deadline at which the group will get a tick.
    pub(super) fn deadline_in(&mut self, millis: i32) -> Instant {
        let deadline = self.now + Duration::from_millis(millis.max(0) as u64);
        self.wake_by(deadline);
        deadline
    }

    /// Whether `deadline` has passed. If it has not, the group will get a tick when it does.
    pub(super) fn has_passed(&mut self, deadline: Instant) -> bool {
        if deadline > self.now {
            self.wake_by(deadline);
        }
        deadline <= self.now
    }

    pub(super) fn new_id(&mut self) -> Uuid {
        Uuid::generate(&mut self.random)
    }

    /// A classic member's id: `prefix`, and a UUID in its usual form.
    pub(super) fn new_member_id(&mut self, prefix: &str) -> String {
        let prefix = &prefix[..prefix.floor_char_boundary(MAX_PREFIX_BYTES)];
        let hex = format!("{:032x}", u128::from_be_bytes(self.new_id().0));
        [prefix, &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
    }
}
