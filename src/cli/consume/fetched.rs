//! One partition's part of a fetch, and which of its batches belong to aborted transactions.

use std::collections::BTreeSet;

use crate::protocol::batch::{Header, Marker};
use crate::protocol::ids::{Offset, ProducerId};
use crate::protocol::wire::AbortedTransaction;

pub struct Fetched {
    pub batches: Vec<u8>,
    /// A reader of uncommitted records gets none.
    pub aborted: Vec<AbortedTransaction>,
    pub last_stable_offset: Offset,
}

/// Follows the aborted transactions through the batches of one fetch.
pub struct AbortFilter {
    /// Those that have yet to begin, with the next one last.
    ahead: Vec<AbortedTransaction>,
    aborting: BTreeSet<ProducerId>,
}

impl AbortFilter {
    pub fn new(fetched: &Fetched) -> Self {
        let mut ahead = fetched.aborted.clone();
        ahead.sort_by_key(|transaction| std::cmp::Reverse(transaction.first_offset));
        Self { ahead, aborting: BTreeSet::new() }
    }

    /// Must be called for every batch, in order.
    pub fn is_aborted(&mut self, header: &Header, batch: &[u8]) -> bool {
        while let Some(begun) = self.ahead.pop_if(|next| next.first_offset <= header.last_offset()) {
            self.aborting.insert(begun.producer_id);
        }
        if Marker::parse(header, &batch[Header::LEN..]).is_some_and(|marker| !marker.commits) {
            self.aborting.remove(&header.producer_id);
        }
        header.is_transactional() && self.aborting.contains(&header.producer_id)
    }
}
