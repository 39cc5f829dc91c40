//! Copies a topic's batches unchanged, and ends the transactions that are open in them.

use std::collections::BTreeMap;
use std::path::Path;

use super::batches::Item;
use super::plan::PlannedTopic;
use super::segments::Segments;
use super::transactions::Decisions;
use super::{ImportError, Report, Result, TopicReport, damaged};
use crate::protocol::batch::{Header, Marker};
use crate::protocol::ids::ProducerId;
use crate::runtime::env::Runtime;
use crate::runtime::uring::Uring;
use crate::storage::log::partition_dir;

const MAX_OPEN_TRANSACTIONS: usize = 1 << 20;
/// Kafka stores whatever id a client sends. One above this was made up, and would leave too few to hand out.
const MAX_PRODUCER_ID: ProducerId = ProducerId(1 << 62);

/// What the batches of one partition have shown.
#[derive(Default)]
struct Seen {
    /// Each with its epoch.
    open: BTreeMap<ProducerId, i16>,
}

impl Seen {
    /// This must open and close transactions as recovery does.
    fn note(&mut self, header: &Header, body: &[u8]) {
        if Marker::parse(header, body).is_some() {
            self.open.remove(&header.producer_id);
        } else if header.record_count > 0
            && !header.is_control()
            && header.is_transactional()
            && header.has_producer()
        {
            self.open.insert(header.producer_id, header.producer_epoch);
        }
    }
}

/// Gives the highest producer id in the topic.
pub fn copy(
    topic: &mut PlannedTopic,
    data_dir: Option<&Path>,
    decisions: &Decisions,
    report: &mut Report,
) -> Result<ProducerId> {
    let PlannedTopic { name, id, overrides, settings, partitions } = topic;
    let now_ms = Uring::wall_ms();
    let mut highest_id = ProducerId::NONE;
    let mut counts = TopicReport {
        name: name.clone(),
        id: id.to_string(),
        partitions: partitions.len() as u64,
        settings: overrides.clone(),
        ..TopicReport::default()
    };
    for (index, partition) in partitions.iter_mut().enumerate() {
        let start = partition.log.as_ref().map(|log| log.start).unwrap_or_default();
        let mut segments = Segments::create(data_dir.map(|dir| partition_dir(dir, name, index)), start)?;
        let mut seen = Seen::default();
        if let Some(log) = &partition.log {
            let copied = log.read(report, |item| {
                let (header, body) = match item {
                    Item::Segment(base) => {
                        segments.note_boundary(base);
                        return Ok(());
                    }
                    Item::Batch(header, batch) => (header, &batch[Header::LEN..]),
                };
                seen.note(&header, body);
                if seen.open.len() > MAX_OPEN_TRANSACTIONS {
                    return Err(damaged(
                        &log.dir,
                        format!("over {MAX_OPEN_TRANSACTIONS} transactions are open"),
                    ));
                }
                if header.producer_id <= MAX_PRODUCER_ID {
                    highest_id = highest_id.max(header.producer_id);
                }
                counts.records += if header.is_control() { 0 } else { header.record_count.max(0) as u64 };
                counts.bytes += header.size_bytes as u64;
                segments.append(header, body)
            });
            copied.map_err(|error| with_remedy(error, name))?;
        }
        for (producer_id, epoch) in seen.open {
            let commits = decisions.commits(producer_id, name, index, report);
            // The higher epoch keeps the producer from adding to what has ended.
            let (header, body) = Marker { commits, coordinator_epoch: -1 }
                .batch((producer_id, epoch.saturating_add(1)), now_ms);
            segments.append_new(header, &body)?;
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

fn with_remedy(error: ImportError, topic: &str) -> ImportError {
    match error {
        ImportError::Damaged { .. } => {
            ImportError::Refused(format!("{error}; import another broker's copy, or pass --exclude {topic}"))
        }
        other => other,
    }
}
