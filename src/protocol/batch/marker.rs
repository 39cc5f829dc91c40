//! The control batch that ends a transaction in one partition.

use super::{BatchBuilder, Compression, Header, RecordIter};
use crate::protocol::ids::ProducerId;

const ABORT: [u8; 2] = [0, 0];
const COMMIT: [u8; 2] = [0, 1];
/// Far more than a marker takes.
pub const MAX_MARKER_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    pub commits: bool,
    pub coordinator_epoch: i32,
}

impl Marker {
    /// `None` for any other batch. Key and value each open with a version.
    #[inline]
    pub fn parse(header: &Header, body: &[u8]) -> Option<Self> {
        let record = RecordIter::new(header, header.is_control().then_some(body)?).next()?.ok()?;
        let kind = record.key?.get(2..4).filter(|kind| [ABORT, COMMIT].iter().any(|known| known == kind))?;
        let coordinator_epoch = i32::from_be_bytes(*record.value?.get(2..)?.first_chunk()?);
        Some(Self { commits: kind == COMMIT, coordinator_epoch })
    }

    /// The batch's header, and the bytes after it.
    pub fn batch(self, (producer_id, epoch): (ProducerId, i16), now_ms: i64) -> (Header, Vec<u8>) {
        let mut builder = BatchBuilder::default();
        let mut bytes = Vec::new();
        let key = [[0, 0], if self.commits { COMMIT } else { ABORT }].concat();
        builder.push(
            now_ms,
            Some(&key),
            Some(&[&[0, 0], &self.coordinator_epoch.to_be_bytes()[..]].concat()),
            &[],
        );
        let header = builder
            .finish(Compression::None, Some((producer_id, epoch, -1)), &mut bytes)
            .expect("copying cannot fail");
        let body = bytes.split_off(Header::LEN);
        (header.in_transaction().with_control().sealed(&body), body)
    }
}
