//! The records of `__transaction_state`, in Kafka's format. Each holds all that is known of one id.

use std::sync::Arc;

use super::Ending;
use crate::protocol::ids::ProducerId;
use crate::protocol::wire::{DecodeError, Reader, TransactionTopic, Wire, Writer, structs};

const KEY_TYPE: i16 = 0;
const VALUE_VERSION: i16 = 1;

/// The discriminants are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Empty = 0,
    Ongoing = 1,
    PrepareCommit = 2,
    PrepareAbort = 3,
    CompleteCommit = 4,
    CompleteAbort = 5,
}

impl State {
    pub const ALL: [Self; 6] = [
        Self::Empty,
        Self::Ongoing,
        Self::PrepareCommit,
        Self::PrepareAbort,
        Self::CompleteCommit,
        Self::CompleteAbort,
    ];

    pub fn name(self) -> String {
        format!("{self:?}")
    }

    /// It is decided, and its markers are being written.
    pub fn is_ending(self) -> bool {
        matches!(self, Self::PrepareCommit | Self::PrepareAbort)
    }

    pub fn commits(self) -> bool {
        matches!(self, Self::PrepareCommit | Self::CompleteCommit)
    }
}

impl Wire for State {
    fn read(&mut self, from: &mut Reader<'_>) -> Result<(), DecodeError> {
        *self = *Self::ALL
            .get(usize::from(from.value::<u8>()?))
            .ok_or(DecodeError::Unknown("state of a transaction"))?;
        Ok(())
    }

    fn write(&self, to: &mut Writer<'_>) {
        (*self as u8).write(to);
    }
}

structs! {
    Txn {
        producer_id: ProducerId,
        epoch: i16,
        timeout_ms: i32,
        state: State,
        /// Sorted, as are the partitions of each.
        topics: Option<Vec<TransactionTopic>>,
        updated_ms: i64,
        begun_ms: i64 = -1,
    } + {
        // The ids before and after the epoch ran out.
        0 => previous_producer_id: ProducerId [1..] = ProducerId::NONE,
        1 => next_producer_id: ProducerId [1..] = ProducerId::NONE,
        // 2 if ending it raised the epoch.
        2 => client_version: i16 [1..],
        // Raudal's own: the epoch with which the producer that lost the current one may ask for it.
        10_000 => last_epoch: i16 [1..] = -1,
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub(super) id: Arc<str>,
    pub(super) txn: Option<Txn>,
}

impl Record {
    /// Appends the key and the value, and says whether there is a value.
    pub fn encode(&self, key: &mut Vec<u8>, value: &mut Vec<u8>) -> bool {
        let marks = &mut Vec::new();
        let to = &mut Writer::new(key, marks, 0, false);
        KEY_TYPE.write(to);
        to.string(Some(&self.id));
        let Some(txn) = &self.txn else { return false };
        let to = &mut Writer::new(value, marks, VALUE_VERSION, true);
        VALUE_VERSION.write(to);
        txn.write(to);
        true
    }

    /// Its id, and the decision in it if that still awaits its markers.
    pub fn into_ending(self) -> (Arc<str>, Option<Ending>) {
        let ending = self.txn.filter(|txn| txn.state.is_ending()).map(|txn| Ending {
            id: self.id.clone(),
            producer: (txn.producer_id, txn.epoch),
            commits: txn.state.commits(),
            topics: txn.topics.unwrap_or_default(),
        });
        (self.id, ending)
    }

    /// Gives `None` for a kind of key that is not known.
    pub fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Option<Self>, DecodeError> {
        let mut key = Reader::new(key, 0, false);
        if key.value::<i16>()? != KEY_TYPE {
            return Ok(None);
        }
        let txn = value.map(|value| Reader::versioned(value, VALUE_VERSION)?.value()).transpose()?;
        Ok(Some(Self { id: key.value::<String>()?.into(), txn }))
    }
}
