//! The objects that describe a backup, and their names. `docs/storage-format.md` shows the layout.
//!
//! A manifest names one segment list for each partition, and a list names remote segments in the format of tiered
//! storage. Lists and segments are named after their content, so backups share them and never write one twice.

use std::fmt;

use super::Totals;
use crate::broker::api::backup::ClusterDescription;
use crate::coordinator::group::ExportedGroup;
use crate::metadata::Override;
use crate::protocol::batch::Header;
use crate::protocol::ids::{Offset, PartitionIndex, TopicIdPartition, Uuid};
use crate::protocol::wire::structs;
use crate::storage::delivery_state::StoredState;
use crate::storage::remote::RemoteSegment;
use crate::storage::stored::{Magic, StoredError, decode_checksummed, encode_checksummed};

pub const MANIFEST_MAGIC: Magic = *b"RAUDALBM";
pub const LIST_MAGIC: Magic = *b"RAUDALBP";
pub const MANIFESTS_DIR: &str = "backups";
pub const DATA_DIR: &str = "backup-data";
const ID_FORMAT: &str = "%Y%m%dT%H%M%S%.3fZ";

structs! {
    /// One backup. It is written last, so a backup that has a manifest is complete.
    Manifest {
        id: String,
        cut_ms: i64,
        cluster: ClusterDescription,
        topics: Vec<BackedUpTopic>,
        groups: Vec<ExportedGroup>,
    } + { 0 => queues: Vec<Queue> [0..] }
    BackedUpTopic {
        id: Uuid,
        name: String,
        settings: Vec<Override>,
        replication_factor: i16,
        /// The time that the records had already spent in earlier backups, as far as it still delayed their expiry.
        extra_retention_ms: i64,
        partitions: Vec<BackedUpPartition>,
    }
    #[derive(Copy)]
    BackedUpPartition {
        /// The log start offset. The first segment may begin earlier.
        start: Offset,
        end: Offset,
        size_bytes: u64,
        /// The segments, or `None` if the partition is empty.
        list: Option<ListId>,
    }

    /// The progress of one share group.
    Queue { group_id: String, partitions: Vec<QueuePartition> }
    QueuePartition { partition: TopicIdPartition, state: StoredState }

    /// Names a [`SegmentList`] within its partition's directory. The newest list has the highest sequence.
    #[derive(Copy, Eq, PartialOrd, Ord)]
    ListId { sequence: u64, digest: u64 }
    /// Consecutive segments of one partition.
    SegmentList {
        /// The partition's end at the cut for which the segments were read. A list that only records the progress of an
        /// unfinished backup ends earlier.
        cut_end: Offset,
        segments: Vec<ListedSegment>,
    }
    #[derive(Copy)]
    ListedSegment { segment: RemoteSegment, last_batch_crc: u32 }
}

impl Manifest {
    pub fn encode(&self) -> Vec<u8> {
        encode_checksummed(MANIFEST_MAGIC, self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, StoredError> {
        decode_checksummed(MANIFEST_MAGIC, bytes)
    }

    pub fn totals(&self) -> Totals {
        Totals {
            groups: self.groups.len() + self.queues.len(),
            ..BackedUpTopic::totals(&self.topics)
        }
    }
}

impl BackedUpTopic {
    pub fn keyed_partitions(&self) -> impl Iterator<Item = (TopicIdPartition, &BackedUpPartition)> {
        let topic_id = self.id;
        PartitionIndex::enumerate(&self.partitions)
            .map(move |(index, partition)| (TopicIdPartition { topic_id, index }, partition))
    }

    pub fn totals<'a>(topics: impl IntoIterator<Item = &'a Self>) -> Totals {
        let mut totals = Totals::default();
        for topic in topics {
            totals.topics += 1;
            totals.partitions += topic.partitions.len();
            let sizes = topic.partitions.iter().map(|partition| partition.size_bytes);
            totals.bytes = sizes.fold(totals.bytes, u64::saturating_add);
        }
        totals
    }
}

impl ListedSegment {
    /// Returns whether `header` is that of the segment's last batch. Two logs that have the same batch at one offset and
    /// in one leader epoch also agree before it, apart from compaction.
    pub fn ends_with(&self, header: &Header) -> bool {
        header.next_offset() == self.segment.extent.end
            && header.leader_epoch == self.segment.last_epoch
            && header.crc == self.last_batch_crc
    }
}

impl ListId {
    /// Parses a name without its directory. Returns `None` for a name that `Display` does not write.
    pub fn parse(text: &str) -> Option<Self> {
        let (sequence, digest) = text.strip_suffix(".list")?.split_once('-')?;
        let id = Self {
            sequence: sequence.parse().ok()?,
            digest: u64::from_str_radix(digest, 16).ok()?,
        };
        (id.to_string() == text).then_some(id)
    }
}

impl fmt::Display for ListId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:010}-{:016x}.list", self.sequence, self.digest)
    }
}

/// Returns the first 64 bits of the SHA-256 of an object's content.
pub fn digest(bytes: &[u8]) -> u64 {
    let hash = ring::digest::digest(&ring::digest::SHA256, bytes);
    u64::from_be_bytes(std::array::from_fn(|index| hash.as_ref()[index]))
}

/// Returns the id of a backup that was made at `time_ms`, such as `20260131T090000.000Z`. Ids sort by time.
pub fn backup_id(time_ms: i64) -> String {
    let time = jiff::Timestamp::from_millisecond(time_ms).unwrap_or_default();
    time.strftime(ID_FORMAT).to_string()
}

/// Returns the time in a backup's id, or `None` if `id` is not one.
pub fn time_of_id(id: &str) -> Option<i64> {
    let time = jiff::civil::DateTime::strptime(ID_FORMAT, id).ok()?;
    let time_ms = jiff::tz::Offset::UTC.to_timestamp(time).ok()?.as_millisecond();
    (backup_id(time_ms) == id).then_some(time_ms)
}

pub fn manifest_name(id: &str) -> String {
    format!("{MANIFESTS_DIR}/{id}.manifest")
}

pub fn partition_dir(key: TopicIdPartition) -> String {
    format!("{DATA_DIR}/{}/{}", key.topic_id, key.index)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_that_were_written_here_parse() {
        assert_eq!(backup_id(1_769_850_000_120), "20260131T090000.120Z");
        assert_eq!(time_of_id("20260131T090000.120Z"), Some(1_769_850_000_120));
        assert_eq!(time_of_id("notes"), None);
        let id = ListId {
            sequence: 3,
            digest: 0xab,
        };
        assert_eq!(ListId::parse(&id.to_string()), Some(id));
        assert_eq!(ListId::parse("3-ab.list"), None);
    }
}
