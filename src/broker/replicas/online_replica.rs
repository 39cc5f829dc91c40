//! A replica together with its open log, through which a leader appends and acknowledges.

use std::rc::Rc;

use super::leadership::{Claim, Role};
use super::replica::Replica;
use crate::protocol::batch::{Header, Marker};
use crate::protocol::ids::{Offset, ProducerId};
use crate::protocol::wire::{ApiError, ErrorCode};
use crate::runtime::env::Disk;
use crate::storage::log::Log;

/// It keeps its log after the replica has closed or replaced that, so a reply that waits still gets its answer.
pub struct OnlineReplica<D: Disk> {
    pub replica: Rc<Replica<D>>,
    pub log: Rc<Log<D>>,
}

impl<D: Disk> OnlineReplica<D> {
    #[inline]
    pub fn role(&self) -> Role {
        self.replica.leadership.role()
    }

    /// The role may have changed since the lookup, because checking a large batch gives way to other tasks.
    #[inline]
    fn check_leads(&self) -> Result<(), ErrorCode> {
        if self.role() == Role::Follower { Err(ErrorCode::NOT_LEADER_OR_FOLLOWER) } else { Ok(()) }
    }

    /// See [`Log::append`].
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

    /// See [`Log::append_marker`].
    pub fn append_marker(
        &self,
        producer: (ProducerId, i16),
        marker: Marker,
        decision: Offset,
    ) -> Result<bool, ErrorCode> {
        self.check_leads()?;
        self.log.append_marker(producer, marker, decision)
    }

    /// What the acknowledgement of the records below `end` must wait for.
    #[inline]
    pub fn claim(&self, end: Offset, needs_replicas: bool) -> Claim {
        self.replica.leadership.claim(end, needs_replicas)
    }

    /// The error code of an append, or `None` while that is open. [`Log::progress`] tells of a change.
    #[inline]
    pub fn outcome(&self, claim: Claim) -> Option<ErrorCode> {
        self.replica.leadership.outcome(&self.log, claim, || self.replica.has_lease())
    }
}
