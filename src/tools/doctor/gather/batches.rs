//! Chooses which stored batches to read, and reads them: the newest and oldest batches of logs, and the first batch
//! that each lagging group has yet to read.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::batch_reader::{BatchQuery, BatchReader, BatchSource};
use super::batch_summary::BatchSummarizer;
use super::worker_pool::{JobContext, WorkerPool};
use crate::client::{self, PartitionName};
use crate::protocol::batch::batches;
use crate::protocol::ids::{BrokerId, Offset, Uuid};
use crate::tools::doctor::report::{Cause, UncheckedList};
use crate::tools::doctor::snapshot::{
    BatchSummary, ClusterSnapshot, LogOffsets, Partition, RECENT_S, Unread,
};

/// How many brokers are read at once. The number is small because each thread holds a fetch response and a decompressed
/// batch.
const BROKERS_AT_ONCE: usize = 4;
const MAX_TAILS: usize = 128;
const MAX_TAILS_OF_A_TOPIC: usize = 4;
const TAIL_BYTES: usize = 1 << 20;
const MAX_HEADS: usize = 32;
const HEAD_BYTES: usize = 4 << 20;
const MAX_COMMITTED_OFFSETS: usize = 512;
const COMMITTED_OFFSET_BYTES: usize = 1024;
/// A response stops before a batch that does not fit, and only the next fetch returns that batch. So one read may take
/// several fetches.
const MAX_FETCHES_PER_READ: usize = 4;

/// What a read is for.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// Summarizes the newest batches of a log.
    Tail,
    /// Summarizes the oldest batches of a compacted log.
    Head,
    /// Finds the age of the first record that a group has not read.
    CommittedOffset,
}

/// Where a read starts, and what it is for.
struct ReadStart {
    purpose: Purpose,
    name: PartitionName,
    from: Offset,
}

/// A read of a partition whose leader and offsets are known.
struct PlannedRead {
    purpose: Purpose,
    name: PartitionName,
    topic_id: Uuid,
    leader: BrokerId,
    from: Offset,
    /// The log's end offset in the second sample.
    end: Offset,
}

impl PlannedRead {
    fn query(&self, from: Offset, max_bytes: usize) -> BatchQuery {
        BatchQuery {
            name: self.name.clone(),
            topic_id: self.topic_id,
            leader: self.leader,
            from,
            end: self.end,
            max_bytes: max_bytes as u32,
        }
    }
}

/// All the reads from one broker, which one thread makes.
struct BrokerReads {
    address: String,
    source: Option<BatchSource>,
    reads: Vec<PlannedRead>,
}

enum ReadResult {
    Summary(Box<BatchSummary>),
    Unread(Unread),
}

/// Reads the chosen batches, and adds what they show to the snapshot's partitions and committed offsets.
pub fn read(
    pool: &WorkerPool,
    source: Option<BatchSource>,
    snapshot: &mut ClusterSnapshot,
    unchecked: &mut UncheckedList,
) {
    let jobs = plan_reads(source, snapshot, unchecked);
    let results = pool.run(
        "batches of brokers",
        jobs,
        BROKERS_AT_ONCE,
        unchecked,
        read_from_broker,
    );
    let mut unread_at = BTreeMap::new();
    for (read, result) in results.into_iter().flatten() {
        match result {
            ReadResult::Unread(unread) => {
                unread_at.insert((read.name, read.from), unread);
            }
            ReadResult::Summary(summary) => {
                let Some(partition) = snapshot.partition_mut(&read.name) else {
                    continue;
                };
                if read.purpose == Purpose::Head {
                    partition.head = Some(summary);
                } else {
                    partition.tail = Some(summary);
                }
            }
        }
    }
    for position in snapshot
        .groups
        .iter_mut()
        .flat_map(|group| &mut group.committed_offsets)
    {
        position.unread = unread_at
            .get(&(position.name.clone(), position.committed))
            .copied()
            .unwrap_or_default();
    }
}

/// Chooses the reads, and groups them by the partitions' leaders.
fn plan_reads(
    source: Option<BatchSource>,
    snapshot: &ClusterSnapshot,
    unchecked: &mut UncheckedList,
) -> Vec<BrokerReads> {
    let mut starts = choose_committed_offsets(snapshot, unchecked);
    starts.extend(choose_heads_and_tails(snapshot, unchecked));
    let mut by_leader = BTreeMap::<BrokerId, Vec<PlannedRead>>::new();
    for ReadStart { purpose, name, from } in starts {
        let Some((topic, partition)) = snapshot.partition(&name) else {
            continue;
        };
        let Some(leader) = partition.leader else { continue };
        let Some(log) = partition.log else { continue };
        let read = PlannedRead {
            purpose,
            name,
            topic_id: topic.id,
            leader,
            from,
            end: log.end,
        };
        by_leader.entry(leader).or_default().push(read);
    }
    by_leader
        .into_iter()
        .filter_map(|(id, reads)| {
            Some(BrokerReads {
                address: snapshot.brokers.get(&id)?.address.clone(),
                source: source.clone(),
                reads,
            })
        })
        .collect()
}

/// Chooses the committed offsets that `retention.ms` may overtake. The retention check needs the age of the record at
/// each of them. The offsets with the largest share of their log unread come first.
fn choose_committed_offsets(snapshot: &ClusterSnapshot, unchecked: &mut UncheckedList) -> Vec<ReadStart> {
    let mut ranked = BTreeSet::new();
    for group in &snapshot.groups {
        for position in &group.committed_offsets {
            let Some((topic, Partition { log: Some(log), .. })) = snapshot.partition(&position.name) else {
                continue;
            };
            let Some(retention_ms) = topic.settings.retention("retention.ms") else {
                continue;
            };
            // A group with members that lags by less than `RECENT_S` seconds is safe if retention is more than twice
            // that long. The factor 2000 doubles the seconds and converts them to milliseconds.
            let is_safe = group.has_members
                && position.committed >= log.recent_start
                && retention_ms > 2000.0 * RECENT_S;
            if !is_safe && (log.start..log.first_end).contains(&position.committed) {
                let unread = (log.end - position.committed) as f64 / log.records() as f64;
                // The share is ranked in whole millionths, because a float cannot be the key of a set.
                ranked.insert((Reverse((unread * 1e6) as i64), &position.name, position.committed));
            }
        }
    }
    let reason = format!("only the {MAX_COMMITTED_OFFSETS} that are furthest behind are read");
    unchecked.add(
        "ages of committed offsets",
        Cause::Limit,
        ranked.len().saturating_sub(MAX_COMMITTED_OFFSETS),
        reason,
    );
    ranked
        .into_iter()
        .take(MAX_COMMITTED_OFFSETS)
        .map(|(_, name, from)| ReadStart {
            purpose: Purpose::CommittedOffset,
            name: name.clone(),
            from,
        })
        .collect()
}

/// A partition whose batches may be worth reading.
struct Candidate {
    /// The partition's place in its topic by traffic, where 0 is the busiest.
    rank: usize,
    name: PartitionName,
    log: LogOffsets,
    record_bytes: Option<f64>,
    only_compacts: bool,
}

/// Chooses the logs whose newest batches are read, and the compacted logs whose oldest batches are read too. Every
/// topic's busiest partition comes before any topic's second, so that [`MAX_TAILS`] leaves out as few topics as
/// possible.
fn choose_heads_and_tails(snapshot: &ClusterSnapshot, unchecked: &mut UncheckedList) -> Vec<ReadStart> {
    let traffic = |log: &LogOffsets| Reverse((log.recent_records(), log.records()));
    let mut ranked = Vec::new();
    for (name, topic) in snapshot.user_topics() {
        let logs = topic
            .partitions
            .iter()
            .filter_map(|(&index, partition)| Some((index, partition.log?, partition)));
        let mut logs: Vec<_> = logs.filter(|(_, log, _)| log.records() > 0).collect();
        logs.sort_by_key(|(_, log, _)| traffic(log));
        for (rank, (index, log, partition)) in logs.into_iter().take(MAX_TAILS_OF_A_TOPIC).enumerate() {
            ranked.push(Candidate {
                rank,
                name: PartitionName::new(name, index),
                log,
                record_bytes: partition.record_bytes(),
                only_compacts: topic.only_compacts(),
            });
        }
    }
    ranked.sort_by_key(|candidate| (candidate.rank, traffic(&candidate.log)));
    let left_out = ranked
        .drain(MAX_TAILS.min(ranked.len())..)
        .filter(|candidate| candidate.rank == 0)
        .count();
    unchecked.add(
        "batches of topics",
        Cause::Limit,
        left_out,
        format!("only the {MAX_TAILS} busiest are read"),
    );
    let mut reads = Vec::new();
    let mut heads = 0;
    for Candidate {
        rank,
        name,
        log,
        record_bytes,
        only_compacts,
    } in ranked
    {
        if rank == 0 && only_compacts {
            heads += 1;
            if heads <= MAX_HEADS {
                reads.push(ReadStart {
                    purpose: Purpose::Head,
                    name: name.clone(),
                    from: log.start,
                });
            }
        }
        // The read starts about `TAIL_BYTES` before the log's end. Records of unknown size are assumed to take 1 KiB.
        let records = (TAIL_BYTES as f64 / record_bytes.unwrap_or(1024.0).max(1.0)).ceil() as i64;
        reads.push(ReadStart {
            purpose: Purpose::Tail,
            name,
            from: log.start.max(log.end + -records),
        });
    }
    let reason = format!("only the {MAX_HEADS} busiest are read");
    unchecked.add(
        "keys of compacted topics",
        Cause::Limit,
        heads.saturating_sub(MAX_HEADS),
        reason,
    );
    reads
}

/// Makes one broker's reads, and returns the results of those that succeeded.
fn read_from_broker(job: BrokerReads, context: &mut JobContext) -> Vec<(PlannedRead, ReadResult)> {
    let BrokerReads {
        address,
        source,
        reads,
    } = job;
    const WHAT: &str = "samples of batches";
    let opened = match source {
        Some(source) => Ok(BatchReader::Source(source)),
        None => (context.open(&address)).map(|broker| BatchReader::Fetching(broker.into())),
    };
    let Some(mut reader) = context.unchecked.ok_or_add(WHAT, reads.len(), opened) else {
        return Vec::new();
    };
    let attempt = |read: PlannedRead| {
        let found = context.try_request(WHAT, 1, || match read.purpose {
            Purpose::Tail => summarize(&mut reader, &read, TAIL_BYTES),
            Purpose::Head => summarize(&mut reader, &read, HEAD_BYTES),
            Purpose::CommittedOffset => find_unread(&mut reader, &read),
        })?;
        Some((read, found))
    };
    reads.into_iter().filter_map(attempt).collect()
}

/// Reads about `max_bytes` of batches from the start of the read, and summarizes them.
fn summarize(reader: &mut BatchReader, read: &PlannedRead, max_bytes: usize) -> client::Result<ReadResult> {
    let mut summarizer = BatchSummarizer::new(read.from);
    let mut left_bytes = max_bytes;
    for _ in 0..MAX_FETCHES_PER_READ {
        if summarizer.next_offset() < read.end && left_bytes > 0 {
            let bytes = reader.read(read.query(summarizer.next_offset(), left_bytes))?;
            left_bytes = left_bytes.saturating_sub(summarizer.add(&bytes));
        }
    }
    Ok(ReadResult::Summary(Box::new(summarizer.finish())))
}

/// Finds out what a group would read next at its committed offset.
fn find_unread(reader: &mut BatchReader, read: &PlannedRead) -> client::Result<ReadResult> {
    let bytes = reader.read(read.query(read.from, COMMITTED_OFFSET_BYTES))?;
    let headers: Vec<_> = batches(&bytes).flatten().map(|(header, _)| header).collect();
    let holds_records = headers
        .iter()
        .find(|header| !header.is_control() && header.record_count > 0);
    Ok(ReadResult::Unread(match (holds_records, headers.last()) {
        (None, Some(last)) if last.next_offset() >= read.end => Unread::OnlyMarkers,
        (Some(header), _) | (None, Some(header)) if header.max_timestamp_ms >= 0 => {
            Unread::Since(header.max_timestamp_ms)
        }
        _ => Unread::Unknown,
    }))
}
