//! Bounds how much one produce request has the node decompress, since a few kilobytes can hold gigabytes.

use super::client_session::Peer;
use crate::config::Settings;
use crate::protocol::wire::{ApiError, ErrorCode};
use crate::runtime::env::Env;

/// Real records rarely compress this well, so up to here the work is in proportion to what the client has sent.
const ORDINARY_RATIO: usize = 64;
const ORDINARY_BYTES: usize = 4 << 20;
/// What a request may take beyond that, in batches of `raudal.max.decompressed.bytes`.
const LARGEST_BATCHES: usize = 2;

pub struct Decompression {
    spent_bytes: usize,
    ordinary_bytes: usize,
    limit_bytes: usize,
    /// Under `acks=0` a client may hang up and still expect its records to be stored.
    awaits_reply: bool,
}

impl Decompression {
    #[inline]
    pub fn new(frame_bytes: usize, awaits_reply: bool, settings: &Settings) -> Self {
        let ordinary_bytes = ORDINARY_BYTES.max(frame_bytes * ORDINARY_RATIO);
        let limit_bytes = ordinary_bytes + LARGEST_BATCHES * settings.max_decompressed_bytes;
        Self { spent_bytes: 0, ordinary_bytes, limit_bytes, awaits_reply }
    }

    #[inline]
    pub fn spend(&mut self, bytes: usize) {
        self.spent_bytes += bytes;
    }

    /// Whether the request has taken extraordinary work, and nobody waits for the result.
    #[inline]
    pub async fn is_abandoned<E: Env>(&self, peer: &Peer<E>) -> bool {
        self.spent_bytes > self.ordinary_bytes && self.awaits_reply && peer.has_hung_up().await
    }

    /// To be called before each compressed batch.
    pub async fn check<E: Env>(&self, peer: &Peer<E>) -> Result<(), ApiError> {
        if self.spent_bytes < self.limit_bytes && !self.is_abandoned(peer).await {
            return Ok(());
        }
        // The batch itself may be sound, so its producer gets a code after which it sends the batch again.
        Err(ErrorCode::NOT_ENOUGH_REPLICAS.because("the request's earlier batches decompress to too much"))
    }
}
