//! The inputs of one operation on the group coordinator, and the records and responses that the operation produces.

use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::record::{Change, Record};
use crate::config::{GroupSettings, Settings};
use crate::coordinator::state_machine::ContextInputs;
use crate::metadata::Image;
use crate::protocol::ids::{ProducerId, Uuid};
use crate::protocol::wire::{JoinGroupResponse, SyncGroupResponse};
use crate::security::policy::Identity;

/// The most bytes of a client id or instance id that are copied into a generated member id.
const MAX_PREFIX_BYTES: usize = 255;

/// Identifies a JoinGroup or SyncGroup request, whose response may be produced by a later operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WaiterId(pub u64);

/// The response to a request that may have had to wait for the group's other members.
#[derive(Clone, Debug, PartialEq)]
pub enum DelayedResponse {
    Join(JoinGroupResponse),
    Sync(SyncGroupResponse),
}

/// Something that an operation has the runtime do.
pub enum SideEffect {
    Respond(WaiterId, DelayedResponse),
    /// Starts a task that calls [`super::Coordinator::next_share_changes`] for this group, and sends the changes to the
    /// partitions' leaders, until none are left.
    SyncShareState(Arc<str>),
}

/// The client that sent a request, and the request's API version.
#[derive(Clone, Copy, Debug)]
pub struct Caller<'a> {
    pub version: i16,
    pub client_id: &'a str,
    pub address: IpAddr,
    /// The client's identity, or `None` if ACLs do not restrict the client.
    pub acl_identity: Option<&'a Rc<Identity>>,
}

impl Caller<'_> {
    /// Returns the client's address in the form that Kafka's tools show.
    pub(super) fn host(&self) -> String {
        format!("/{}", self.address)
    }
}

/// Gives one operation its inputs, and collects its records and responses.
pub struct OperationContext<'a> {
    pub(super) now: Instant,
    pub(super) wall_ms: i64,
    pub image: &'a Arc<Image>,
    pub(super) settings: &'a Settings,
    random: &'a mut dyn FnMut() -> u64,
    /// How much more memory the shard's groups may take under `raudal.group.memory.bytes`.
    pub(super) free_bytes: usize,
    /// The group that the operation is working on.
    group_id: Arc<str>,
    /// How much more memory the members of `group_id` may take under [`super::MAX_MEMBERSHIP_BYTES`].
    free_membership_bytes: usize,
    /// The earliest time at which the operation has asked for a tick of the group `group_id`.
    pub(super) next_tick: Option<Instant>,
    /// The producer in whose transaction offsets are committed, or `None` outside a transaction.
    pub producer_id: Option<ProducerId>,
    /// The records to append to the log.
    pub(super) records: Vec<Record>,
    /// The responses to waiting requests. Over all operations, each waiter gets exactly one, unless the coordinator
    /// resigns first.
    pub(super) responses: Vec<(WaiterId, DelayedResponse)>,
    /// The groups that need a [`SideEffect::SyncShareState`].
    pub(super) groups_to_sync: Vec<Arc<str>>,
}

impl<'a> OperationContext<'a> {
    pub(super) fn new(inputs: ContextInputs<'a>) -> Self {
        let ContextInputs {
            now,
            wall_ms,
            image,
            settings,
            random,
            used_bytes,
            producer,
        } = inputs;
        Self {
            now,
            wall_ms,
            image,
            settings,
            random,
            free_bytes: settings.group_memory_bytes.saturating_sub(used_bytes),
            group_id: Arc::default(),
            free_membership_bytes: 0,
            next_tick: None,
            producer_id: producer.map(|producer| producer.id),
            records: Vec::new(),
            responses: Vec::new(),
            groups_to_sync: Vec::new(),
        }
    }

    /// Selects the group to which the following records and deadlines belong.
    pub(super) fn select_group(&mut self, group_id: Arc<str>, free_membership_bytes: usize) {
        self.group_id = group_id;
        self.free_membership_bytes = free_membership_bytes;
        self.next_tick = None;
    }

    pub(super) fn group_id(&self) -> &str {
        &self.group_id
    }

    /// Returns the settings in force for the selected group.
    pub(super) fn group_settings(&self) -> GroupSettings<'a> {
        self.image.group_settings(&self.group_id, self.settings)
    }

    /// Returns whether the memory limits allow some of the group's member state to grow from `before_bytes` to
    /// `after_bytes`.
    pub(super) fn members_may_grow(&self, before_bytes: usize, after_bytes: usize) -> bool {
        after_bytes.saturating_sub(before_bytes) <= self.free_bytes.min(self.free_membership_bytes)
    }

    /// Queues a record for the selected group. The caller must make the same change in memory.
    pub(super) fn add_record(&mut self, change: Change) {
        self.records.push(Record {
            group: self.group_id.clone(),
            change,
        });
    }

    /// Queues the response to a waiting request. The runtime sends it once the records so far are committed.
    pub(super) fn respond(&mut self, waiter: WaiterId, response: DelayedResponse) {
        self.responses.push((waiter, response));
    }

    /// Asks for a [`SideEffect::SyncShareState`] for the selected group.
    pub(super) fn start_share_sync(&mut self) {
        self.groups_to_sync.push(self.group_id.clone());
    }

    /// Makes sure that the selected group gets a tick no later than `deadline`. A tick is a call of
    /// [`super::Coordinator::tick`], which acts on the group's deadlines that have passed.
    pub(super) fn schedule_tick(&mut self, deadline: Instant) {
        self.next_tick = Some(
            self.next_tick
                .map_or(deadline, |scheduled| scheduled.min(deadline)),
        );
    }

    /// Returns the time that is `millis` from now, and schedules a tick for that time.
    pub(super) fn deadline_in(&mut self, millis: i32) -> Instant {
        let deadline = self.now + Duration::from_millis(millis.max(0) as u64);
        self.schedule_tick(deadline);
        deadline
    }

    /// Returns whether `deadline` has passed. If it has not, schedules a tick for that time.
    pub(super) fn has_passed(&mut self, deadline: Instant) -> bool {
        if deadline > self.now {
            self.schedule_tick(deadline);
        }
        deadline <= self.now
    }

    pub(super) fn new_id(&mut self) -> Uuid {
        Uuid::generate(&mut self.random)
    }

    /// Generates a classic member's id, which is `prefix` followed by a random UUID in hyphenated form.
    pub(super) fn new_member_id(&mut self, prefix: &str) -> String {
        let prefix = &prefix[..prefix.floor_char_boundary(MAX_PREFIX_BYTES)];
        let hex = format!("{:032x}", u128::from_be_bytes(self.new_id().0));
        [
            prefix,
            &hex[..8],
            &hex[8..12],
            &hex[12..16],
            &hex[16..20],
            &hex[20..],
        ]
        .join("-")
    }
}
