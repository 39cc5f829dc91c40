//! The interface between a coordinator's state machine and the runtime that stores its records.
//!
//! A state machine does no I/O. An operation changes the state at once, and leaves in its context the records that
//! describe the change and any side effects. The runtime in `broker/coordinators` appends those records and has the
//! side effects performed.

use std::sync::Arc;
use std::time::Instant;

use crate::config::Settings;
use crate::metadata::Image;
use crate::protocol::batch::Marker;
use crate::protocol::ids::{PartitionIndex, ProducerId, ProducerIdAndEpoch};
use crate::protocol::wire::DecodeError;

/// Returns the partition of an internal topic that holds `key`, which is a group id or a transactional id.
///
/// This is Java's `String.hashCode`, as in Kafka. It must never change, because stored data depends on it.
pub fn partition_for(key: &str, partitions: usize) -> PartitionIndex {
    let hash = key
        .encode_utf16()
        .fold(0i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
    PartitionIndex::at(hash.checked_abs().unwrap_or(0) as usize % partitions)
}

/// The kind of state that a pass over a coordinator's keys removes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sweep<'a> {
    /// Removes the committed offsets of topics that no longer exist.
    DeletedTopics,
    /// Works like `DeletedTopics`, but visits only the groups that have offsets under this topic name.
    DeletedTopic(&'a str),
    /// Removes the offsets, groups or transactional ids whose retention time has passed. The group coordinator also
    /// removes the offsets of deleted topics in this pass.
    Expired,
}

/// Everything that an operation may know about the world outside its state machine.
pub struct ContextInputs<'a> {
    pub now: Instant,
    pub wall_ms: i64,
    pub image: &'a Arc<Image>,
    pub settings: &'a Settings,
    pub random: &'a mut dyn FnMut() -> u64,
    /// The memory that all of the shard's state machines of this kind use together.
    pub used_bytes: usize,
    /// The producer in whose transaction the operation's records are written, if any.
    pub producer: Option<ProducerIdAndEpoch>,
}

/// The work that an operation leaves for the runtime.
pub struct OperationOutput<M: CoordinatorStateMachine> {
    pub records: Vec<M::Record>,
    pub side_effects: Vec<M::SideEffect>,
}

/// An entry of a coordinator's log, as it is read back during loading.
pub enum LogEntry<R> {
    Record {
        record: R,
        timestamp_ms: i64,
    },
    /// A transaction marker, which commits or aborts the producer's earlier records.
    Marker {
        producer_id: ProducerId,
        marker: Marker,
    },
}

/// The state of one partition of an internal topic, like Kafka's `CoordinatorShard`.
pub trait CoordinatorStateMachine: Default + 'static {
    /// The internal topic that stores the records.
    const TOPIC: &'static str;
    /// Gives one operation its inputs, and collects its output.
    type Context<'a>;
    type Record: Send + 'static;
    /// Something that must happen outside the state machine, such as answering a request that has been waiting.
    type SideEffect;

    /// Makes the context for one operation.
    fn begin_operation(inputs: ContextInputs<'_>) -> Self::Context<'_>;
    /// Returns the records and side effects that an operation has left in its context.
    fn finish_operation(context: Self::Context<'_>) -> OperationOutput<Self>;

    /// Appends the record's key and value to the buffers. Returns `false` for a tombstone, which has no value.
    fn encode(record: &Self::Record, key: &mut Vec<u8>, value: &mut Vec<u8>) -> bool;
    /// Decodes a stored record. Returns `None` for a kind of record that should be skipped.
    fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Option<Self::Record>, DecodeError>;
    /// Applies an entry of the log during loading.
    fn load(&mut self, entry: LogEntry<Self::Record>, context: &mut Self::Context<'_>);

    /// Returns an estimate of the memory that the state takes.
    fn memory_bytes(&self) -> usize;
    /// Returns the time at which [`Self::tick`] next has something to do.
    fn next_deadline(&self) -> Option<Instant>;
    /// Acts on one deadline that has passed, and returns whether there was one.
    fn tick(&mut self, context: &mut Self::Context<'_>) -> bool;
    /// Returns the pause between two sweeps for expired state.
    fn expiry_interval_ms(settings: &Settings) -> u64;
    /// Returns whether [`Sweep::DeletedTopic`] would visit any key for the topic with this name.
    fn has_state_for_topic(&self, _name: &str) -> bool {
        false
    }
    /// Sweeps the first key that follows `after`, and returns that key. Returns `None` when the sweep is complete.
    fn sweep(
        &mut self,
        sweep: Sweep<'_>,
        after: Option<&str>,
        context: &mut Self::Context<'_>,
    ) -> Option<Arc<str>>;
}
