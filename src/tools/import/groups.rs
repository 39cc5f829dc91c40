//! Writes a new `__consumer_offsets` that holds only the offsets that were current in Kafka's.

use std::collections::BTreeMap;
use std::path::Path;

use super::batches::{KafkaLog, LogItem};
use super::plan::{Plan, PlannedTopic};
use super::record_reader::RecordReader;
use super::segments::SegmentWriter;
use super::transactions::CommitDecisions;
use super::{ImportError, Report, Result};
use crate::config::Settings;
use crate::coordinator::group::{ImportedGroup, ImportedPartition, OffsetImport, Record};
use crate::coordinator::state_machine::partition_for;
use crate::metadata::OFFSETS_TOPIC;
use crate::protocol::batch::{BatchBuilder, Compression, Header, Marker};
use crate::protocol::ids::{Offset, PartitionIndex};
use crate::runtime::env::Runtime;
use crate::runtime::linux::Linux;
use crate::storage::log::partition_dir;

const BATCH_BYTES: usize = 256 << 10;

/// Replays each partition of Kafka's `__consumer_offsets`, and writes its groups' offsets to the partition with the
/// same index. Without a `data_dir`, only reads and counts. The other topics must have been copied first, because their
/// end offsets are needed.
pub fn copy(
    plan: &mut Plan,
    data_dir: Option<&Path>,
    decisions: &CommitDecisions,
    report: &mut Report,
) -> Result<()> {
    let Some(PlannedTopic { partitions, .. }) = &mut plan.offsets else {
        return Ok(());
    };
    let now_ms = Linux::wall_ms();
    let partition_count = partitions.len();
    for (index, partition) in PartitionIndex::enumerate(partitions) {
        let mut offset_import = partition
            .log
            .as_ref()
            .map(|log| replay(log, report))
            .transpose()?
            .unwrap_or_default();
        for producer_id in offset_import.open_transactions() {
            offset_import.end_transaction(
                producer_id,
                decisions.commits(producer_id, OFFSETS_TOPIC, index, report),
            );
        }
        for kind in &offset_import.unknown_kinds {
            let problem =
                "left out the state of share groups, of streams groups or of unknown kinds of groups";
            report.warn(
                problem,
                format_args!("records of type {kind} in {OFFSETS_TOPIC}-{index}"),
            );
        }
        let dir = data_dir.map(|dir| partition_dir(dir, OFFSETS_TOPIC, index));
        let mut segments = SegmentWriter::create(dir, Offset(0))?;
        for ImportedGroup {
            id: group,
            records,
            was_ahead,
        } in offset_import.into_records(now_ms, |topic, index| imported_end(&plan.topics, topic, index))
        {
            if partition_for(&group, partition_count) == index {
                if was_ahead {
                    report.warn(
                        "moved offsets back to the end of their partitions, for the groups",
                        &group,
                    );
                }
                report.totals.groups += 1;
                // A group's last record describes the group itself, and is not an offset.
                report.totals.offsets += records.len() as u64 - 1;
                write_records(&records, now_ms, &mut segments)?;
            } else {
                report.warn(
                    format!("left out offsets from before {OFFSETS_TOPIC} was given more partitions"),
                    group,
                );
            }
        }
        partition.offsets.end = segments.finish()?;
    }
    Ok(())
}

/// Returns the topic id and the end offset of an imported partition. Returns `None` for a partition that is not
/// imported, or that starts empty because no replica of it was found. Such a partition starts again at offset 0, so an
/// old committed offset would make its group skip new records.
fn imported_end(
    topics: &BTreeMap<String, PlannedTopic>,
    name: &str,
    index: PartitionIndex,
) -> Option<ImportedPartition> {
    let topic = topics.get(name)?;
    let partition = topic.partitions.get(index.position())?;
    partition.log.as_ref().map(|_| ImportedPartition {
        topic_id: topic.id,
        end: partition.offsets.end,
    })
}

/// Reads one partition of Kafka's `__consumer_offsets` into memory.
fn replay(log: &KafkaLog, report: &mut Report) -> Result<OffsetImport> {
    let mut offset_import = OffsetImport::default();
    let mut record_reader = RecordReader::new(&log.dir);
    let limit_bytes = Settings::default().group_memory_bytes;
    log.read(report, |item| {
        let LogItem::Batch(header, batch) = item else { return Ok(()) };
        if let Some(marker) = Marker::parse(&header, &batch[Header::LEN..]) {
            offset_import.end_transaction(header.producer_id, marker.commits);
        }
        let producer_id = header.is_transactional().then_some(header.producer_id);
        record_reader.for_each_record(&header, batch, |_, record| {
            offset_import.replay(record.key.unwrap_or_default(), record.value, producer_id)
        })?;
        if offset_import.bytes() > limit_bytes {
            return Err(ImportError::Refused(format!(
                "the offsets in {} take over {limit_bytes} bytes of memory; delete unused groups in Kafka, or pass --exclude {OFFSETS_TOPIC}",
                log.dir.display()
            )));
        }
        Ok(())
    })?;
    Ok(offset_import)
}

/// Appends the records in batches of about [`BATCH_BYTES`].
fn write_records(records: &[Record], now_ms: i64, segments: &mut SegmentWriter) -> Result<()> {
    let mut builder = BatchBuilder::default();
    for (position, record) in records.iter().enumerate() {
        let mut key = Vec::new();
        let mut value = Vec::new();
        record.encode(&mut key, &mut value);
        builder.push(now_ms, Some(&key), Some(&value), &[]);
        if position + 1 == records.len() || builder.size_bytes() >= BATCH_BYTES {
            let mut batch = Vec::new();
            let header = builder
                .finish(Compression::None, None, &mut batch)
                .expect("copying cannot fail");
            segments.append_new(header, &batch[Header::LEN..])?;
        }
    }
    Ok(())
}
