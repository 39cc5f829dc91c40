//! One partition's part of a fetch response, and which of its batches hold records for a consumer.

use std::collections::BTreeSet;

use crate::protocol::batch::{BatchError, Header, Marker, batches};
use crate::protocol::ids::{Offset, ProducerId};
use crate::protocol::wire::AbortedTransaction;

/// The data that a fetch returned for one partition.
pub struct Fetched {
    pub batches: Vec<u8>,
    /// The aborted transactions that overlap `batches`. A `read_uncommitted` fetch gets none.
    pub aborted: Vec<AbortedTransaction>,
    pub last_stable_offset: Offset,
}

/// One batch of [`Fetched`], whose checksum matches.
pub struct FetchedBatch<'a> {
    pub header: Header,
    pub bytes: &'a [u8],
    /// Whether consumers skip the batch, because it is a control batch or belongs to an aborted transaction.
    pub is_hidden: bool,
}

impl Fetched {
    /// Checks and returns the whole batches, in order.
    pub fn checked_batches(&self) -> impl Iterator<Item = Result<FetchedBatch<'_>, BatchError>> {
        let mut filter = AbortFilter::new(self);
        batches(&self.batches).map(move |batch| {
            let (header, bytes) = batch?;
            if !header.checksum_matches(bytes) {
                return Err(BatchError::Checksum);
            }
            Ok(FetchedBatch {
                header,
                bytes,
                is_hidden: filter.is_aborted(&header, bytes) || header.is_control(),
            })
        })
    }
}

/// Tracks which producers are inside an aborted transaction, while the batches of one fetch are read in
/// order.
struct AbortFilter {
    /// The aborted transactions that have not begun yet, sorted so that the next one is last.
    upcoming: Vec<AbortedTransaction>,
    /// The producers whose aborted transaction has begun, and whose abort marker has not been reached.
    aborting: BTreeSet<ProducerId>,
}

impl AbortFilter {
    fn new(fetched: &Fetched) -> Self {
        let mut upcoming = fetched.aborted.clone();
        upcoming.sort_by_key(|transaction| std::cmp::Reverse(transaction.first_offset));
        Self {
            upcoming,
            aborting: BTreeSet::new(),
        }
    }

    /// Returns whether the batch belongs to an aborted transaction. Call it for every batch, in order,
    /// including the markers.
    fn is_aborted(&mut self, header: &Header, batch: &[u8]) -> bool {
        while let Some(begun) = self
            .upcoming
            .pop_if(|next| next.first_offset <= header.last_offset())
        {
            self.aborting.insert(begun.producer_id);
        }
        if Marker::parse(header, &batch[Header::LEN..]).is_some_and(|marker| !marker.commits) {
            self.aborting.remove(&header.producer_id);
        }
        header.is_transactional() && self.aborting.contains(&header.producer_id)
    }
}
