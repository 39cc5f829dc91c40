//! AddPartitionsToTxn: adds partitions to a producer's transaction, or verifies that they have been added.

use std::collections::{BTreeMap, BTreeSet};

use super::record::TxnMetadata;
use super::{Coordinator, LAST_EPOCH, OperationContext, State};
use crate::protocol::ids::{PartitionIndex, ProducerIdAndEpoch};
use crate::protocol::wire::{ErrorCode, TransactionTopic};

/// Returns the partitions of both lists, sorted and without duplicates.
fn merge_topics(existing: &[TransactionTopic], added: &[TransactionTopic]) -> Vec<TransactionTopic> {
    let mut by_topic = BTreeMap::<&str, BTreeSet<i32>>::new();
    for listed in existing.iter().chain(added) {
        by_topic
            .entry(&listed.topic)
            .or_default()
            .extend(&listed.partitions);
    }
    let merged = by_topic.into_iter().map(|(topic, partitions)| TransactionTopic {
        topic: topic.to_owned(),
        partitions: Vec::from_iter(partitions),
    });
    merged.collect()
}

impl Coordinator {
    /// Returns a transactional id's state, if the producer is its current one and no transaction is waiting for
    /// markers.
    fn check_producer(
        &self,
        id: &str,
        ProducerIdAndEpoch {
            id: producer_id,
            epoch,
        }: ProducerIdAndEpoch,
    ) -> Result<&TxnMetadata, ErrorCode> {
        let txn = self.get(id).ok_or(ErrorCode::INVALID_PRODUCER_ID_MAPPING)?;
        if txn.state.is_ending() && [txn.producer_id, txn.next_producer_id].contains(&producer_id) {
            Err(ErrorCode::CONCURRENT_TRANSACTIONS)
        } else if txn.producer_id != producer_id {
            Err(ErrorCode::INVALID_PRODUCER_ID_MAPPING)
        } else if txn.epoch != epoch || epoch == LAST_EPOCH {
            Err(ErrorCode::PRODUCER_FENCED)
        } else {
            Ok(txn)
        }
    }

    /// Adds partitions to the producer's transaction, and begins a transaction if none is open.
    pub fn add_partitions(
        &mut self,
        id: &str,
        producer: ProducerIdAndEpoch,
        topics: &[TransactionTopic],
        context: &mut OperationContext<'_>,
    ) -> Result<(), ErrorCode> {
        let txn = self.check_producer(id, producer)?;
        if self
            .verify_partitions(id, producer, topics)?
            .iter()
            .all(|is_added| *is_added)
        {
            return Ok(());
        }
        let topics = Some(merge_topics(txn.topics(), topics));
        let begun_ms = if txn.state == State::Ongoing {
            txn.begun_ms
        } else {
            context.wall_ms
        };
        let next = TxnMetadata {
            state: State::Ongoing,
            topics,
            begun_ms,
            last_epoch: -1,
            ..*txn
        };
        context.check_memory(next.bytes(id).saturating_sub(txn.bytes(id)))?;
        self.store(id, Some(next), context);
        Ok(())
    }

    /// Returns, for each partition in order, whether it is part of the producer's open transaction.
    pub fn verify_partitions(
        &self,
        id: &str,
        producer: ProducerIdAndEpoch,
        topics: &[TransactionTopic],
    ) -> Result<Vec<bool>, ErrorCode> {
        let txn = self.check_producer(id, producer)?;
        let partitions = topics.iter().flat_map(|listed| {
            listed
                .partitions
                .iter()
                .map(|&partition| txn.has_partition(&listed.topic, PartitionIndex(partition)))
        });
        Ok(partitions.collect())
    }
}
