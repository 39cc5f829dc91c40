//! The stored form of one share group's progress in one partition. It is that group's value in the log's share state.

use crate::protocol::ids::Offset;
use crate::protocol::wire::{DecodeError, Reader, Wire, Writer, structs};

/// The bits of a range's second field that hold its status. The others hold its delivery count.
const STATUS_BITS: u32 = 2;

structs! {
    StoredState {
        /// The first offset that awaits its dead letter, or `Offset::NONE`. It comes first, so that retention can read
        /// it without decoding the ranges.
        first_dead_letter: Offset = Offset::NONE,
        /// The coordinator's number for this state. A request with a lower one is outdated.
        state_epoch: i64,
        /// Whether `share.auto.offset.reset` has been applied. Until then, `start_offset` is the high watermark at the
        /// time when the group was given the partition.
        is_started: bool,
        /// The group is done with every offset below this.
        start_offset: Offset,
        /// The offsets from `start_offset` on, without gaps. Those after the last range have never been delivered.
        ranges: Vec<StoredRange>,
    }
}

/// Consecutive offsets with the same status and delivery count. It takes two bytes as a rule.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StoredRange {
    pub len: u32,
    pub status: StoredStatus,
    pub delivery_count: u8,
}

/// There is no status for an acquired record, which is stored as it was before the acquisition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StoredStatus {
    #[default]
    Available = 0,
    Done = 1,
    /// A consumer has rejected the record, and it awaits its dead letter.
    Rejected = 2,
    /// The record has reached the limit on deliveries, and awaits its dead letter.
    Exhausted = 3,
}

impl StoredState {
    pub fn decode(value: &[u8]) -> Result<Self, DecodeError> {
        Reader::new(value, 0, true).value()
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        self.write(&mut Writer::new(out, &mut Vec::new(), 0, true));
    }

    /// Returns the `first_dead_letter` of an encoded state, if it has one.
    pub fn first_dead_letter_in(value: &[u8]) -> Option<Offset> {
        let first = Reader::new(value, 0, true).value().ok();
        first.filter(|&offset| offset != Offset::NONE)
    }
}

impl Wire for StoredRange {
    fn read(&mut self, from: &mut Reader<'_>) -> Result<(), DecodeError> {
        use StoredStatus::*;
        self.len = from.varint()?;
        let packed = from.varint()?;
        self.status = [Available, Done, Rejected, Exhausted][packed as usize % (1 << STATUS_BITS)];
        self.delivery_count = u8::try_from(packed >> STATUS_BITS).unwrap_or(u8::MAX);
        Ok(())
    }

    fn write(&self, to: &mut Writer<'_>) {
        to.varint(self.len);
        to.varint(u32::from(self.delivery_count) << STATUS_BITS | self.status as u32);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_encoding_stays_as_it_was_released() {
        let state = StoredState {
            first_dead_letter: Offset(7),
            state_epoch: 2,
            is_started: true,
            start_offset: Offset(7),
            ranges: vec![StoredRange {
                len: 300,
                status: StoredStatus::Exhausted,
                delivery_count: 5,
            }],
        };
        let [seven, two] = [7i64, 2].map(i64::to_be_bytes);
        let expected = [&seven[..], &two, &[1], &seven, &[2, 0xac, 0x02, 5 << 2 | 3, 0]].concat();
        let mut encoded = Vec::new();
        state.encode(&mut encoded);
        assert_eq!(encoded, expected);
        assert_eq!(StoredState::first_dead_letter_in(&encoded), Some(Offset(7)));
        assert_eq!(StoredState::decode(&encoded), Ok(state));
        assert!(StoredState::decode(&encoded[..encoded.len() - 2]).is_err());
    }
}
