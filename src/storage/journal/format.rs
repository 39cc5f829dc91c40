//! The bytes of a journal file. It is a series of *groups*, each written at once, and a group is a series of *entries*,
//! each with batches of one log or a change of its share state. `docs/storage-format.md` has the layout.

use bytes::{Buf, BufMut};

use crate::protocol::ids::{Offset, PartitionIndex, TopicIdPartition, Uuid};
use crate::storage::log::Position;

pub const GROUP_HEADER_BYTES: usize = 32;
pub const ENTRY_HEADER_BYTES: usize = 57;
const CHECKSUM_BYTES: usize = 4;
/// The bits of an entry's flags.
const FOLLOWS_DURABLE: u8 = 1;
const IS_SHARE_CHANGE: u8 = 2;

/// Returns the alignment of groups in a file. A synced group has whole disk sectors to itself, so that a later write
/// that is torn cannot harm it. Groups without syncs need only a small alignment, which is the step in which a reader
/// searches for the next group after an unreadable one.
pub fn block_bytes(is_synced: bool) -> usize {
    if is_synced {
        crate::runtime::env::DIRECT_IO_BYTES
    } else {
        64
    }
}

/// Identifies the log that an entry's batches belong to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogId {
    pub topic_id: Uuid,
    pub partition: PartitionIndex,
    /// A number that separates a log's valid entries from its voided ones. It is zero when the node starts.
    /// [`super::Journal::void_entries_of`] replaces it with a random number, for example when the log is truncated,
    /// reopened or moved to another shard. A replay writes only the entries with the partition's latest incarnation.
    pub incarnation: u64,
}

impl LogId {
    /// Returns the topic id and the partition index, which all incarnations share.
    pub fn key(self) -> TopicIdPartition {
        TopicIdPartition {
            topic_id: self.topic_id,
            index: self.partition,
        }
    }

    /// Returns the id of a partition that no shard has opened since the node started.
    pub fn first(topic_id: Uuid, partition: PartitionIndex) -> Self {
        Self {
            topic_id,
            partition,
            incarnation: 0,
        }
    }
}

/// The header of an entry, which says where in a log its batches belong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryHeader {
    pub log: LogId,
    /// The position at which the batches end. All of an entry's batches lie in the segment that this position names.
    pub end: Position,
    /// Whether all of the log's earlier batches were in the journal or synced in their segments. If one of them
    /// bypassed the journal and was not synced yet, a crash may leave a gap before this entry's batches.
    pub follows_durable: bool,
    /// Whether the entry holds an encoded `ShareChange` in place of batches. `end` and `follows_durable` are then unused.
    pub is_share_change: bool,
}

/// An entry as it is read from a journal file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    pub header: EntryHeader,
    /// The batches, or the change of the share state.
    pub content: &'a [u8],
}

impl EntryHeader {
    pub fn of_share_change(log: LogId) -> Self {
        Self {
            log,
            end: Position::default(),
            follows_durable: false,
            is_share_change: true,
        }
    }

    /// Returns the header's bytes, for an entry with `content_bytes` of content.
    #[inline]
    pub fn encode(&self, content_bytes: usize) -> [u8; ENTRY_HEADER_BYTES] {
        let mut bytes = [0; ENTRY_HEADER_BYTES];
        let mut out = &mut bytes[..];
        out.put_slice(&self.log.topic_id.0);
        out.put_i32(self.log.partition.0);
        out.put_u64(self.log.incarnation);
        out.put_i64(self.end.offset.0);
        out.put_i64(self.end.segment.0);
        out.put_u64(self.end.byte);
        out.put_u8(
            u8::from(self.follows_durable) * FOLLOWS_DURABLE
                + u8::from(self.is_share_change) * IS_SHARE_CHANGE,
        );
        out.put_u32(content_bytes as u32);
        bytes
    }
}

impl<'a> Entry<'a> {
    /// Returns the byte of the segment at which the batches start.
    pub fn start_byte(&self) -> u64 {
        self.header.end.byte - self.content.len() as u64
    }

    /// Takes an entry off the front of `rest`. Returns `None` if it is cut short or names an impossible position.
    fn parse(rest: &mut &'a [u8]) -> Option<Self> {
        let mut head = rest.split_off(..ENTRY_HEADER_BYTES)?;
        let topic_id = Uuid(head.get_u128().to_be_bytes());
        let log = LogId {
            topic_id,
            partition: PartitionIndex(head.get_i32()),
            incarnation: head.get_u64(),
        };
        let end = Position {
            offset: Offset(head.get_i64()),
            segment: Offset(head.get_i64()),
            byte: head.get_u64(),
        };
        let flags = head.get_u8();
        let header = EntryHeader {
            log,
            end,
            follows_durable: flags & FOLLOWS_DURABLE != 0,
            is_share_change: flags & IS_SHARE_CHANGE != 0,
        };
        let content = rest.split_off(..head.get_u32() as usize)?;
        let fits_a_segment =
            end.segment >= Offset(0) && (content.len() as u64..=u32::MAX.into()).contains(&end.byte);
        (fits_a_segment || header.is_share_change).then_some(Self { header, content })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupHeader {
    /// The file's generation. It is random, and new each time that the file is reused, so that groups left from an
    /// earlier use do not count.
    pub generation: u64,
    /// The number of groups that the shard had written before this one, since the node started.
    pub sequence: u64,
    /// Every group whose sequence number is below this value was on the disk before this group was written. If such a
    /// group cannot be read, that is damage and not a write torn by a crash. The value is 0 in a journal without syncs.
    pub durable_below: u64,
}

impl GroupHeader {
    /// Writes this header, with the group's size and checksum, into the first [`GROUP_HEADER_BYTES`] of `group`. The
    /// entries must already follow those bytes.
    pub fn write_into(&self, group: &mut [u8]) {
        let size_bytes = group.len() as u32;
        let (checksum, covered) = group.split_at_mut(CHECKSUM_BYTES);
        let mut out = &mut *covered;
        out.put_u32(size_bytes);
        out.put_u64(self.generation);
        out.put_u64(self.sequence);
        out.put_u64(self.durable_below);
        checksum.copy_from_slice(&crc32fast::hash(covered).to_be_bytes());
    }
}

/// A group as it is read from a journal file.
pub struct Group<'a> {
    pub header: GroupHeader,
    /// The group's size without the padding after it.
    pub size_bytes: usize,
    pub entries: Vec<Entry<'a>>,
}

impl<'a> Group<'a> {
    /// Parses the group at the start of `bytes`. Returns `None` unless there is an intact group of this generation.
    pub fn parse(bytes: &'a [u8], generation: u64) -> Option<Self> {
        let mut head = bytes.get(..GROUP_HEADER_BYTES)?;
        let checksum = head.get_u32();
        let size_bytes = head.get_u32() as usize;
        if head.get_u64() != generation {
            return None;
        }
        let header = GroupHeader {
            generation,
            sequence: head.get_u64(),
            durable_below: head.get_u64(),
        };
        let mut rest = bytes.get(GROUP_HEADER_BYTES..size_bytes)?;
        if crc32fast::hash(&bytes[CHECKSUM_BYTES..size_bytes]) != checksum {
            return None;
        }
        let mut entries = Vec::new();
        while !rest.is_empty() {
            entries.push(Entry::parse(&mut rest)?);
        }
        Some(Self {
            header,
            size_bytes,
            entries,
        })
    }
}
