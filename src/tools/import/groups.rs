//! Writes `__consumer_offsets` anew, with the offsets that were in force in Kafka's and nothing else.

use std::collections::BTreeMap;
use std::path::Path;

use super::batches::{Item, KafkaLog, Unpacker};
use super::plan::{Plan, PlannedTopic};
use super::segments::Segments;
use super::transactions::Decisions;
use super::{ImportError, Report, Result};
use crate::config::Settings;
use crate::coordinator::group::{Adoption, Record, partition_for};
use crate::metadata::OFFSETS_TOPIC;
use crate::protocol::batch::{BatchBuilder, Compression, Header, Marker};
use crate::protocol::ids::{Offset, Uuid};
use crate::runtime::env::Runtime;
use crate::runtime::uring::Uring;
use crate::storage::log::partition_dir;

const BATCH_BYTES: usize = 256 << 10;

pub fn copy(
    plan: &mut Plan,
    data_dir: Option<&Path>,
    decisions: &Decisions,
    report: &mut Report,
) -> Result<()> {
    let Some(PlannedTopic { partitions, .. }) = &mut plan.offsets else { return Ok(()) };
    let now_ms = Uring::wall_ms();
    let count = partitions.len();
    for (index, partition) in partitions.iter_mut().enumerate() {
        let mut adoption =
            partition.log.as_ref().map(|log| replay(log, report)).transpose()?.unwrap_or_default();
        for producer_id in adoption.open_transactions() {
            adoption
                .end_transaction(producer_id, decisions.commits(producer_id, OFFSETS_TOPIC, index, report));
        }
        for kind in &adoption.unknown_kinds {
            let problem = "left out the state of share groups, streams groups or others that Raudal lacks";
            report.warn(problem, format_args!("records of type {kind} in {OFFSETS_TOPIC}-{index}"));
        }
        let dir = data_dir.map(|dir| partition_dir(dir, OFFSETS_TOPIC, index));
        let mut segments = Segments::create(dir, Offset(0))?;
        for (group, records, was_ahead) in
            adoption.into_records(now_ms, |topic, index| imported_end(&plan.topics, topic, index))
        {
            if partition_for(&group, count) == index {
                if was_ahead {
                    report.warn("moved offsets back to the end of their partitions, for the groups", &group);
                }
                report.totals.groups += 1;
                report.totals.offsets += records.len() as u64 - 1;
                write(&records, now_ms, &mut segments)?;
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

/// An offset for a partition that starts empty would make its group skip new records.
fn imported_end(topics: &BTreeMap<String, PlannedTopic>, name: &str, index: i32) -> Option<(Uuid, Offset)> {
    let topic = topics.get(name)?;
    let partition = topic.partitions.get(index as usize)?;
    partition.log.as_ref().map(|_| (topic.id, partition.offsets.end))
}

fn replay(log: &KafkaLog, report: &mut Report) -> Result<Adoption> {
    let mut adoption = Adoption::default();
    let mut unpacker = Unpacker::new(&log.dir);
    let limit_bytes = Settings::default().group_memory_bytes;
    log.read(report, |item| {
        let Item::Batch(header, batch) = item else { return Ok(()) };
        if let Some(marker) = Marker::parse(&header, &batch[Header::LEN..]) {
            adoption.end_transaction(header.producer_id, marker.commits);
        }
        let producer_id = header.is_transactional().then_some(header.producer_id);
        unpacker.each_record(&header, batch, |_, record| {
            adoption.replay(record.key.unwrap_or_default(), record.value, producer_id)
        })?;
        if adoption.bytes() > limit_bytes {
            return Err(ImportError::Refused(format!(
                "the offsets in {} take over {limit_bytes} bytes of memory; delete unused groups in Kafka, or pass --exclude {OFFSETS_TOPIC}",
                log.dir.display()
            )));
        }
        Ok(())
    })?;
    Ok(adoption)
}

fn write(records: &[Record], now_ms: i64, segments: &mut Segments) -> Result<()> {
    let mut builder = BatchBuilder::default();
    for (place, record) in records.iter().enumerate() {
        let (mut key, mut value, mut batch) = Default::default();
        record.encode(&mut key, &mut value);
        builder.push(now_ms, Some(&key), Some(&value), &[]);
        if place + 1 == records.len() || builder.size_bytes() >= BATCH_BYTES {
            let header = builder.finish(Compression::None, None, &mut batch).expect("copying cannot fail");
            segments.append_new(header, &batch[Header::LEN..])?;
        }
    }
    Ok(())
}
