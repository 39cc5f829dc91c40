//! Finds the transactions that Kafka had decided to commit, and had not yet marked in every partition.

use std::collections::BTreeMap;

use super::batches::{Item, KafkaLog, Unpacker};
use super::{Report, Result};
use crate::coordinator::transaction::{Ending, Record};
use crate::protocol::ids::ProducerId;
use crate::protocol::wire::DecodeError;

/// At most one for each transactional id that Kafka held in memory.
pub struct Decisions(BTreeMap<ProducerId, Ending>);

impl Decisions {
    pub fn read(logs: &[KafkaLog], report: &mut Report) -> Result<Self> {
        let mut by_id = BTreeMap::new();
        for log in logs {
            let mut unpacker = Unpacker::new(&log.dir);
            log.read(report, |item| {
                let Item::Batch(header, batch) = item else { return Ok(()) };
                unpacker.each_record(&header, batch, |_, record| {
                    match Record::decode(record.key.unwrap_or_default(), record.value)?
                        .map(Record::into_ending)
                    {
                        Some((id, Some(ending))) if ending.commits => drop(by_id.insert(id, ending)),
                        Some((id, _)) => drop(by_id.remove(&id)),
                        None => {}
                    }
                    Ok::<_, DecodeError>(())
                })
            })?;
        }
        Ok(Self(by_id.into_values().map(|ending| (ending.producer.0, ending)).collect()))
    }

    /// Whether a transaction that is open in a partition commits. Its producer may have been told so already.
    /// Any other is aborted, as Kafka would do at its timeout.
    pub fn commits(&self, producer_id: ProducerId, topic: &str, index: usize, report: &mut Report) -> bool {
        let mut topics = self.0.get(&producer_id).into_iter().flat_map(|ending| &ending.topics);
        let commits = topics.any(|it| it.topic == topic && it.partitions.contains(&(index as i32)));
        let problem = match commits {
            true => "completed transactions that Kafka had decided to commit",
            false => "aborted transactions that were still open",
        };
        report.warn(problem, format_args!("producer {producer_id} in {topic}-{index}"));
        commits
    }
}
