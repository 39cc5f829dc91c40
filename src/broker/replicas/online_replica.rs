//! A replica together with its open log, through which a leader appends and acknowledges.

use std::rc::Rc;

use super::leadership::{RequiredOffset, Role};
use super::replica::Replica;
use crate::protocol::batch::{Header, Marker};
use crate::protocol::ids::{Offset, ProducerIdAndEpoch};
use crate::protocol::wire::{ApiError, ErrorCode};
use crate::runtime::env::Disk;
use crate::storage::log::Log;

/// A replica and the log that it had when it was looked up. The handle keeps that log even after the replica has closed
/// or replaced it, so that a waiting append can still find out its result.
pub struct OnlineReplica<D: Disk> {
    pub replica: Rc<Replica<D>>,
    pub log: Rc<Log<D>>,
}

impl<D: Disk> OnlineReplica<D> {
    #[inline]
    pub fn role(&self) -> Role {
        self.replica.leadership.role()
    }

    /// Fails unless the replica still leads. The role may have changed since the lookup, because validating a large
    /// batch yields to other tasks.
    #[inline]
    pub(super) fn check_leads(&self) -> Result<(), ErrorCode> {
        if self.role() == Role::Follower {
            Err(ErrorCode::NOT_LEADER_OR_FOLLOWER)
        } else {
            Ok(())
        }
    }

    /// Appends a producer's batch with [`Log::append`], unless the replica has stopped leading or
    /// [`Replica::refuses_producers`] holds, as during a handover or a shutdown.
    #[inline]
    pub fn append(&self, header: Header, body: &[u8]) -> Result<Offset, ApiError> {
        self.check_leads()?;
        if self.replica.refuses_producers() {
            return Err(
                ErrorCode::NOT_LEADER_OR_FOLLOWER.because("the partition is moving to another leader")
            );
        }
        self.log.append(header, body)
    }

    /// Appends a transaction marker with [`Log::append_marker`], unless the replica has stopped leading.
    pub fn append_marker(
        &self,
        producer: ProducerIdAndEpoch,
        marker: Marker,
        decision: Offset,
    ) -> Result<bool, ErrorCode> {
        self.check_leads()?;
        self.log.append_marker(producer, marker, decision)
    }

    /// Returns the condition for acknowledging the records below `end`. With `needs_replicas` they must be committed,
    /// as with `acks=all`. Otherwise they need only be stored locally.
    #[inline]
    pub fn required_offset(&self, end: Offset, needs_replicas: bool) -> RequiredOffset {
        self.replica.leadership.required_offset(end, needs_replicas)
    }

    /// Returns the error code with which to answer an append, or `None` if the append must go on waiting.
    /// [`Log::changed`] is notified when the result may have changed.
    #[inline]
    pub fn ack_status(&self, required: RequiredOffset) -> Option<ErrorCode> {
        self.replica
            .leadership
            .ack_status(&self.log, required, || self.replica.has_lease())
    }
}
