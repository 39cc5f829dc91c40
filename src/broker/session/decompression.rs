//! Limits how much one Produce request makes the node decompress, since a few kilobytes can expand to gigabytes.

use super::client_session::ClientSession;
use crate::protocol::wire::{ApiError, ErrorCode};
use crate::runtime::env::Env;

/// A request that decompresses to at most this many times its size is ordinary. Real records rarely compress better.
const ORDINARY_RATIO: usize = 64;
/// A request that decompresses to at most this many bytes is ordinary, however small it is.
const ORDINARY_BYTES: usize = 4 << 20;
/// How far a request may go beyond the ordinary amount, in multiples of the most that one batch may decompress to.
const EXTRA_LARGEST_BATCHES: usize = 2;

/// Counts the bytes that have been decompressed for one Produce request.
pub struct DecompressionBudget {
    spent_bytes: usize,
    /// The amount above which no further batch is decompressed if the client expects a response and has hung up.
    ordinary_bytes: usize,
    /// This is `false` under `acks=0`, where a client may hang up and still expect its records to be stored.
    expects_response: bool,
}

impl DecompressionBudget {
    #[inline]
    pub fn new(frame_bytes: usize, expects_response: bool) -> Self {
        Self {
            spent_bytes: 0,
            ordinary_bytes: ORDINARY_BYTES.max(frame_bytes * ORDINARY_RATIO),
            expects_response,
        }
    }

    #[inline]
    pub fn spend(&mut self, bytes: usize) {
        self.spent_bytes += bytes;
    }

    /// Returns whether the request has taken more than the ordinary amount, and its client has left without the
    /// response.
    #[inline]
    pub async fn is_abandoned<E: Env>(&self, client: &ClientSession<E>) -> bool {
        self.spent_bytes > self.ordinary_bytes && self.expects_response && client.has_hung_up().await
    }

    /// Fails if the request may not decompress another batch of up to `max_batch_bytes`. Call this before each batch
    /// that needs a codec.
    pub async fn check<E: Env>(
        &self,
        client: &ClientSession<E>,
        max_batch_bytes: usize,
    ) -> Result<(), ApiError> {
        let limit_bytes = self.ordinary_bytes + EXTRA_LARGEST_BATCHES * max_batch_bytes;
        if self.spent_bytes < limit_bytes && !self.is_abandoned(client).await {
            return Ok(());
        }
        // The batch itself may be valid, so the error is a retriable one, after which the producer sends it again.
        Err(ErrorCode::NOT_ENOUGH_REPLICAS.because("the request's earlier batches decompress to too much"))
    }
}
