//! Finds the transactions that Kafka had decided to commit but had not yet written markers for in every partition.

use std::collections::BTreeMap;

use super::batches::{KafkaLog, LogItem};
use super::record_reader::RecordReader;
use super::{Report, Result};
use crate::coordinator::transaction::{Record, TxnDecision};
use crate::protocol::ids::{PartitionIndex, ProducerId};
use crate::protocol::wire::DecodeError;

/// The unfinished commits, by producer id. There is at most one for each transactional id, so they take no more memory
/// than they did in Kafka.
pub struct CommitDecisions(BTreeMap<ProducerId, TxnDecision>);

impl CommitDecisions {
    /// Replays Kafka's `__transaction_state`, and keeps the transactions whose last state is a decision to commit.
    pub fn read(logs: &[KafkaLog], report: &mut Report) -> Result<Self> {
        let mut by_id = BTreeMap::new();
        for log in logs {
            let mut record_reader = RecordReader::new(&log.dir);
            log.read(report, |item| {
                let LogItem::Batch(header, batch) = item else {
                    return Ok(());
                };
                record_reader.for_each_record(&header, batch, |_, record| {
                    match Record::decode(record.key.unwrap_or_default(), record.value)?
                        .map(Record::into_decision)
                    {
                        Some((id, Some(decision))) if decision.commits => drop(by_id.insert(id, decision)),
                        Some((id, _)) => drop(by_id.remove(&id)),
                        None => {}
                    }
                    Ok::<_, DecodeError>(())
                })
            })?;
        }
        Ok(Self(
            by_id
                .into_values()
                .map(|decision| (decision.producer.id, decision))
                .collect(),
        ))
    }

    /// Returns whether a transaction that is open in a partition must be committed, and adds a warning either way. The
    /// transaction is committed if Kafka had decided to commit it, because its producer may already have been told that
    /// the commit succeeded. Any other is aborted, as Kafka would do at its timeout.
    pub fn commits(
        &self,
        producer_id: ProducerId,
        topic: &str,
        index: PartitionIndex,
        report: &mut Report,
    ) -> bool {
        let mut topics = self
            .0
            .get(&producer_id)
            .into_iter()
            .flat_map(|decision| &decision.topics);
        let commits = topics.any(|listed| listed.topic == topic && listed.partitions.contains(&index.0));
        let problem = match commits {
            true => "completed transactions that Kafka had decided to commit",
            false => "aborted transactions that were still open",
        };
        report.warn(problem, format_args!("producer {producer_id} in {topic}-{index}"));
        commits
    }
}
