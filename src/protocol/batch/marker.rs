//! Builds and parses transaction markers: the control batches that end a transaction in one partition.

use super::ProducerSequence;
use super::{BatchBuilder, Compression, Header, RecordIter};
use crate::protocol::ids::ProducerIdAndEpoch;

// The types of control record. A key is a two-byte version followed by the type.
const ABORT: [u8; 2] = [0, 0];
const COMMIT: [u8; 2] = [0, 1];
/// An upper bound on the size of a marker's batch. A real one is far smaller.
pub const MAX_MARKER_BYTES: usize = 1024;

/// The content of a commit or abort marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    pub commits: bool,
    pub coordinator_epoch: i32,
}

impl Marker {
    /// Parses the marker in a batch, or returns `None` if the batch is not a marker.
    #[inline]
    pub fn parse(header: &Header, body: &[u8]) -> Option<Self> {
        if !header.is_control() {
            return None;
        }
        let record = RecordIter::new(header, body).next()?.ok()?;
        // The key and the value each start with a two-byte version.
        let kind = record.key?.get(2..4)?;
        if kind != ABORT && kind != COMMIT {
            return None;
        }
        let coordinator_epoch = i32::from_be_bytes(*record.value?.get(2..)?.first_chunk()?);
        Some(Self {
            commits: kind == COMMIT,
            coordinator_epoch,
        })
    }

    /// Builds the marker's batch for a producer, and returns its header and its body.
    pub fn batch(
        self,
        ProducerIdAndEpoch {
            id: producer_id,
            epoch,
        }: ProducerIdAndEpoch,
        now_ms: i64,
    ) -> (Header, Vec<u8>) {
        let mut builder = BatchBuilder::default();
        let mut bytes = Vec::new();
        let version = [0, 0];
        let key = [version, if self.commits { COMMIT } else { ABORT }].concat();
        let value = [&version[..], &self.coordinator_epoch.to_be_bytes()].concat();
        builder.push(now_ms, Some(&key), Some(&value), &[]);
        let header = builder
            .finish(
                Compression::None,
                Some(ProducerSequence::new(producer_id, epoch, -1)),
                &mut bytes,
            )
            .expect("copying cannot fail");
        let body = bytes.split_off(Header::LEN);
        (
            header.with_transactional().with_control().checksummed(&body),
            body,
        )
    }
}
