//! Looking at transactions: for tools, and for a partition that doubts one of its own.

use std::collections::{BTreeMap, BTreeSet};

use regex::bytes::Regex;

use super::{Coordinator, Producer, State, Turn};
use crate::protocol::ids::ProducerId;
use crate::protocol::wire::{DescribedTransaction, ErrorCode, ListedTransaction};

/// An id in a list, apart from its text.
const LISTED_BYTES: usize = 128;

/// What ListTransactions asks for. `None` lets anything pass.
pub struct Filter {
    pub states: Option<Vec<State>>,
    pub producer_ids: Option<BTreeSet<ProducerId>>,
    pub begun_before_ms: Option<i64>,
    pub pattern: Option<Regex>,
}

/// What a coordinator knows of a transaction that is open in some partition. The highest one counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TxnStatus {
    Unknown,
    Committed,
    /// The coordinator will send its marker.
    Pending,
}

impl Coordinator {
    pub fn describe(&self, id: &str) -> Result<DescribedTransaction, ErrorCode> {
        let txn = self.get(id).ok_or(ErrorCode::TRANSACTIONAL_ID_NOT_FOUND)?;
        Ok(DescribedTransaction {
            error_code: ErrorCode::NONE,
            transactional_id: id.to_owned(),
            transaction_state: txn.state.name(),
            transaction_timeout_ms: txn.timeout_ms,
            transaction_start_time_ms: txn.begun_ms,
            producer_id: txn.producer_id,
            producer_epoch: txn.epoch,
            topics: txn.topics().to_vec(),
        })
    }

    /// The most memory that a reply takes which describes `id`.
    pub fn description_bytes(&self, id: &str) -> usize {
        self.get(id).map_or(0, |txn| 2 * txn.bytes(id))
    }

    /// The most memory that a reply takes which lists every id.
    pub fn list_bytes(&self) -> usize {
        self.entries.keys().map(|id| LISTED_BYTES + 2 * id.len()).sum()
    }

    pub fn list(&self, filter: &Filter) -> Vec<ListedTransaction> {
        let wanted = self.entries.iter().map(|(id, entry)| (id, &entry.txn)).filter(|(id, txn)| {
            filter.states.as_ref().is_none_or(|states| states.contains(&txn.state))
                && filter.producer_ids.as_ref().is_none_or(|ids| ids.contains(&txn.producer_id))
                && filter.begun_before_ms.is_none_or(|before_ms| txn.begun_ms < before_ms)
                && filter.pattern.as_ref().is_none_or(|pattern| pattern.is_match(id.as_bytes()))
        });
        let listed = wanted.map(|(id, txn)| ListedTransaction {
            transactional_id: id.to_string(),
            producer_id: txn.producer_id,
            transaction_state: txn.state.name(),
        });
        listed.collect()
    }

    /// The fate of each transaction, which is named by its producer and a partition in which it is open.
    pub fn statuses(&self, doubted: &[(Producer, &str, i32)]) -> Vec<TxnStatus> {
        let mut txns: BTreeMap<_, _> =
            doubted.iter().map(|((producer_id, _), ..)| (*producer_id, None)).collect();
        for entry in self.entries.values() {
            txns.entry(entry.txn.producer_id).and_modify(|txn| *txn = Some(&entry.txn));
        }
        let statuses =
            doubted.iter().map(|&((producer_id, epoch), topic, partition)| match txns[&producer_id] {
                Some(txn) if txn.holds(topic, partition) => TxnStatus::Pending,
                Some(txn) if txn.has_committed(epoch) => TxnStatus::Committed,
                _ => TxnStatus::Unknown,
            });
        statuses.collect()
    }

    /// Writes a record that changes nothing. Its commit proves that no other coordinator has taken over.
    pub fn prove_leadership(&mut self, turn: &mut Turn<'_>) {
        self.store("", None, turn);
    }
}
