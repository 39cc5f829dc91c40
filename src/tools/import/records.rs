//! Copies a topic's batches with their offsets and records unchanged, and ends the transactions that are still open in
//! them.

use std::collections::BTreeMap;
use std::path::Path;

use super::batches::{KafkaLog, LogItem};
use super::plan::PlannedTopic;
use super::segments::SegmentWriter;
use super::transactions::CommitDecisions;
use super::{ImportError, Report, Result, TopicReport, damaged};
use crate::protocol::batch::{Header, Marker};
use crate::protocol::ids::{PartitionIndex, ProducerId, ProducerIdAndEpoch};
use crate::runtime::env::Runtime;
use crate::runtime::linux::Linux;
use crate::storage::log::partition_dir;

const MAX_OPEN_TRANSACTIONS: usize = 1 << 20;
/// Producer ids above this are ignored when the next id is chosen. Kafka stores whatever id a client sends, and a
/// made-up id this high would leave too few to hand out.
const MAX_PRODUCER_ID: ProducerId = ProducerId(1 << 62);

/// The transactions that are open in one partition, as far as its batches have been read.
#[derive(Default)]
struct OpenTransactions {
    /// The epoch of each producer that has an open transaction.
    epochs: BTreeMap<ProducerId, i16>,
}

impl OpenTransactions {
    /// Opens or closes the transaction of the batch's producer. These rules must match those by which a log's recovery
    /// finds open transactions. If recovery found one that this function had missed, the import would have written no
    /// marker for it, and nobody would end it.
    fn update(&mut self, header: &Header, body: &[u8]) {
        if Marker::parse(header, body).is_some() {
            self.epochs.remove(&header.producer_id);
        } else if header.record_count > 0
            && !header.is_control()
            && header.is_transactional()
            && header.has_producer()
        {
            self.epochs.insert(header.producer_id, header.producer_epoch);
        }
    }
}

/// Copies every partition of a topic, and returns the highest producer id in it. Without a `data_dir`, only reads and
/// counts.
pub fn copy(
    topic: &mut PlannedTopic,
    data_dir: Option<&Path>,
    decisions: &CommitDecisions,
    report: &mut Report,
) -> Result<ProducerId> {
    let PlannedTopic {
        name,
        id,
        overrides,
        settings,
        partitions,
    } = topic;
    let now_ms = Linux::wall_ms();
    let mut highest_id = ProducerId::NONE;
    let mut counts = TopicReport {
        name: name.clone(),
        id: id.to_string(),
        partitions: partitions.len() as u64,
        settings: overrides.clone(),
        ..TopicReport::default()
    };
    for (index, partition) in PartitionIndex::enumerate(partitions) {
        let start = partition.log.as_ref().map(|log| log.start).unwrap_or_default();
        let mut segments = SegmentWriter::create(data_dir.map(|dir| partition_dir(dir, name, index)), start)?;
        if let Some(log) = &partition.log {
            let copied = copy_batches(log, &mut segments, &mut counts, report)
                .map_err(|error| with_remedy(error, name))?;
            highest_id = highest_id.max(copied.highest_producer_id);
            for (producer_id, epoch) in copied.transactions.epochs {
                let commits = decisions.commits(producer_id, name, index, report);
                // The marker has a higher epoch, which fences the producer so that it cannot add to the transaction
                // that has ended.
                let marker = Marker {
                    commits,
                    coordinator_epoch: -1,
                };
                let (header, body) = marker.batch(
                    ProducerIdAndEpoch::new(producer_id, epoch.saturating_add(1)),
                    now_ms,
                );
                segments.append_new(header, &body)?;
            }
        }
        if segments.has_gaps && !settings.compacts {
            let problem = "offsets are missing from topics that are not set to be compacted; unless they once were, or log.cleanup.policy said so, segments are lost";
            report.warn(problem, format_args!("{name}-{index}"));
        }
        partition.leader_epoch = partition.leader_epoch.max(segments.epoch);
        partition.offsets = start..segments.finish()?;
    }
    report.add_topic(counts);
    Ok(highest_id)
}

/// What the batches of one log show about its producers.
struct CopiedLog {
    highest_producer_id: ProducerId,
    transactions: OpenTransactions,
}

/// Appends the batches of `log` to `segments`, and adds their records and bytes to `counts`.
fn copy_batches(
    log: &KafkaLog,
    segments: &mut SegmentWriter,
    counts: &mut TopicReport,
    report: &mut Report,
) -> Result<CopiedLog> {
    let mut highest_producer_id = ProducerId::NONE;
    let mut transactions = OpenTransactions::default();
    log.read(report, |item| {
        let (header, body) = match item {
            LogItem::Segment(base) => {
                segments.start_segment_at(base);
                return Ok(());
            }
            LogItem::Batch(header, batch) => (header, &batch[Header::LEN..]),
        };
        transactions.update(&header, body);
        if transactions.epochs.len() > MAX_OPEN_TRANSACTIONS {
            return Err(damaged(
                &log.dir,
                format!("over {MAX_OPEN_TRANSACTIONS} transactions are open"),
            ));
        }
        if header.producer_id <= MAX_PRODUCER_ID {
            highest_producer_id = highest_producer_id.max(header.producer_id);
        }
        if !header.is_control() {
            counts.records += header.record_count.max(0) as u64;
        }
        counts.bytes += header.size_bytes as u64;
        segments.append(header, body)
    })?;
    Ok(CopiedLog {
        highest_producer_id,
        transactions,
    })
}

/// Extends an error about a damaged log with what the operator can do.
fn with_remedy(error: ImportError, topic: &str) -> ImportError {
    match error {
        ImportError::Damaged { .. } => ImportError::Refused(format!(
            "{error}; import another broker's copy, or pass --exclude {topic}"
        )),
        other => other,
    }
}
