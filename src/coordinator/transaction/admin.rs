//! Reports on transactions: for DescribeTransactions and ListTransactions, and for partition leaders that look for
//! hanging transactions.

use std::collections::{BTreeMap, BTreeSet};

use super::{Coordinator, OperationContext, State, TxnMetadata};
use crate::protocol::ids::{PartitionIndex, ProducerId, ProducerIdAndEpoch};
use crate::protocol::wire::{DescribedTransaction, ErrorCode, ListedTransaction};
use crate::util::pattern::Pattern;

/// The size of a transactional id's entry in a ListTransactions response, apart from the id itself.
const LISTED_BYTES: usize = 128;

/// The filters of a ListTransactions request. A filter that is `None` matches every transaction.
pub struct Filter {
    pub states: Option<Vec<State>>,
    pub producer_ids: Option<BTreeSet<ProducerId>>,
    pub begun_before_ms: Option<i64>,
    pub pattern: Option<Pattern>,
}

impl Filter {
    fn matches(&self, id: &str, txn: &TxnMetadata) -> bool {
        self.states
            .as_ref()
            .is_none_or(|states| states.contains(&txn.state))
            && self
                .producer_ids
                .as_ref()
                .is_none_or(|ids| ids.contains(&txn.producer_id))
            && self
                .begun_before_ms
                .is_none_or(|before_ms| txn.begun_ms < before_ms)
            && self.pattern.as_ref().is_none_or(|pattern| pattern.matches(id))
    }
}

/// A coordinator's knowledge of a transaction that is open in some partition. When several coordinators are asked, the
/// answer that comes last in this enum applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TxnStatus {
    /// The coordinator will send no marker, and does not know the transaction to have committed.
    Unknown,
    /// The transaction has committed, and the coordinator will send no further marker.
    Committed,
    /// The coordinator will still send the transaction's marker.
    Pending,
}

/// A transaction that a partition's log shows as open.
#[derive(Clone, Copy)]
pub struct TxnInPartition<'a> {
    pub producer: ProducerIdAndEpoch,
    pub topic: &'a str,
    pub index: PartitionIndex,
}

impl Coordinator {
    /// Describes a transactional id, for DescribeTransactions.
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

    /// Returns the most memory that a response takes to describe `id`. The state counts twice, because a response holds
    /// it both as a structure and encoded.
    pub fn description_bytes(&self, id: &str) -> usize {
        self.get(id).map_or(0, |txn| 2 * txn.bytes(id))
    }

    /// Returns the most memory that a response takes to list every transactional id. Each id counts twice, because a
    /// response holds it both in a structure and encoded.
    pub fn list_bytes(&self) -> usize {
        self.entries.keys().map(|id| LISTED_BYTES + 2 * id.len()).sum()
    }

    /// Returns the transactional ids that match `filter`, for ListTransactions.
    pub fn list(&self, filter: &Filter) -> Vec<ListedTransaction> {
        let all = self.entries.iter().map(|(id, entry)| (id, &entry.txn));
        let wanted = all.filter(|(id, txn)| filter.matches(id, txn));
        let listed = wanted.map(|(id, txn)| ListedTransaction {
            transactional_id: id.to_string(),
            producer_id: txn.producer_id,
            transaction_state: txn.state.name(),
        });
        listed.collect()
    }

    /// Returns the status of each open transaction.
    pub fn statuses(&self, open_transactions: &[TxnInPartition<'_>]) -> Vec<TxnStatus> {
        // The entries are keyed by transactional id, so find all of the producer ids in a single pass.
        let mut txns: BTreeMap<_, _> = open_transactions
            .iter()
            .map(|open| (open.producer.id, None))
            .collect();
        for entry in self.entries.values() {
            txns.entry(entry.txn.producer_id)
                .and_modify(|txn| *txn = Some(&entry.txn));
        }
        let statuses = open_transactions.iter().map(
            |&TxnInPartition {
                 producer,
                 topic,
                 index,
             }| match txns[&producer.id] {
                Some(txn) if txn.has_partition(topic, index) => TxnStatus::Pending,
                Some(txn) if txn.has_committed(producer.epoch) => TxnStatus::Committed,
                _ => TxnStatus::Unknown,
            },
        );
        statuses.collect()
    }

    /// Writes a tombstone for the empty transactional id, which changes nothing because InitProducerId refuses that id.
    /// A coordinator that has been replaced cannot get a record committed. So a reply that waits for this record cannot
    /// come from a coordinator whose state is out of date.
    pub fn prove_leadership(&mut self, context: &mut OperationContext<'_>) {
        self.store("", None, context);
    }
}
