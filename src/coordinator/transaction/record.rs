//! The records of `__transaction_state`, in Kafka's format. Each record holds the whole state of one transactional id.

use std::sync::Arc;

use super::TxnDecision;
use crate::protocol::ids::ProducerId;
use crate::protocol::wire::{DecodeError, Reader, TransactionTopic, Wire, Writer, structs};

const KEY_TYPE: i16 = 0;
const VALUE_VERSION: i16 = 1;

/// The state of a transactional id, as in Kafka. The discriminants are stored in records, so they must not change.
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

    /// Returns Kafka's name for the state, which is also the name of the variant.
    pub fn name(self) -> String {
        format!("{self:?}")
    }

    /// Returns whether the transaction is decided and its markers are still being written.
    pub fn is_ending(self) -> bool {
        matches!(self, Self::PrepareCommit | Self::PrepareAbort)
    }

    /// Returns whether the decision was to commit.
    pub fn commits(self) -> bool {
        matches!(self, Self::PrepareCommit | Self::CompleteCommit)
    }
}

impl Wire for State {
    fn read(&mut self, from: &mut Reader<'_>) -> Result<(), DecodeError> {
        let discriminant = usize::from(from.value::<u8>()?);
        *self = *Self::ALL
            .get(discriminant)
            .ok_or(DecodeError::Unknown("state of a transaction"))?;
        Ok(())
    }

    fn write(&self, to: &mut Writer<'_>) {
        (*self as u8).write(to);
    }
}

structs! {
    /// The state of one transactional id. This is Kafka's `TransactionLogValue`.
    TxnMetadata {
        producer_id: ProducerId,
        epoch: i16,
        timeout_ms: i32,
        state: State,
        /// The transaction's partitions, sorted by topic name and then by index.
        topics: Option<Vec<TransactionTopic>>,
        updated_ms: i64,
        begun_ms: i64 = -1,
    } + {
        /// The producer id that was in use until its epochs ran out.
        0 => previous_producer_id: ProducerId [1..] = ProducerId::NONE,
        /// The producer id that takes over when this transaction completes, because the epochs have run out.
        1 => next_producer_id: ProducerId [1..] = ProducerId::NONE,
        /// This is 2 if the producer's EndTxn bumped the epoch (KIP-890), and otherwise 0.
        2 => client_version: i16 [1..],
        /// The producer's epoch before the last bump. A producer that missed the bump may send this epoch to get the
        /// current one. It is -1 after a new producer has taken the transactional id, and once the next transaction has
        /// begun. Kafka does not have this tag.
        10_000 => last_epoch: i16 [1..] = -1,
    }
}

/// One record of `__transaction_state`: a transactional id with its state, or with `None` for a tombstone.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub(super) id: Arc<str>,
    pub(super) txn: Option<TxnMetadata>,
}

impl Record {
    /// Appends the key and the value to the buffers. Returns `false` for a tombstone, which has no value.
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

    /// Returns the transactional id, with the decision if the record has one whose markers were not yet complete.
    pub fn into_decision(self) -> (Arc<str>, Option<TxnDecision>) {
        let decision = self
            .txn
            .filter(|txn| txn.state.is_ending())
            .map(|txn| TxnDecision {
                id: self.id.clone(),
                producer: txn.producer(),
                commits: txn.state.commits(),
                topics: txn.topics.unwrap_or_default(),
            });
        (self.id, decision)
    }

    /// Decodes a record. Returns `None` for an unknown type of key.
    pub fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Option<Self>, DecodeError> {
        let mut key = Reader::new(key, 0, false);
        if key.value::<i16>()? != KEY_TYPE {
            return Ok(None);
        }
        let txn = value
            .map(|value| Reader::versioned(value, VALUE_VERSION)?.value())
            .transpose()?;
        Ok(Some(Self {
            id: key.value::<String>()?.into(),
            txn,
        }))
    }
}
