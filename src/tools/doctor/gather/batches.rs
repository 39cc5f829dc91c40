//! Chooses which stored batches to read, and reads them: the ends of logs, and what groups have yet to read.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::tally::Tally;
use super::worker_pool::{Crew, Shift};
use crate::client::{self, Connection, PartitionName, check};
use crate::protocol::batch::batches;
use crate::protocol::ids::{BrokerId, Offset, Uuid};
use crate::protocol::wire::{ErrorCode, FetchPartition, FetchRequest, FetchTopic};
use crate::tools::doctor::observed::{Log, Observed, Partition, RECENT_S, Sample, Unread};
use crate::tools::doctor::report::{Cause, Gaps};

/// Each holds one reply and one decompressed batch.
const BROKERS_AT_ONCE: usize = 4;
const MAX_TAILS: usize = 128;
const MAX_TAILS_OF_A_TOPIC: usize = 4;
const TAIL_BYTES: usize = 1 << 20;
const MAX_HEADS: usize = 32;
const HEAD_BYTES: usize = 4 << 20;
const MAX_POSITIONS: usize = 512;
const POSITION_BYTES: usize = 1024;
/// A reply ends before a batch that does not fit, and only the next one brings that.
const MAX_FETCHES_PER_READ: usize = 4;

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Tail,
    Head,
    Position,
}

struct Read {
    place: Place,
    name: PartitionName,
    topic_id: Uuid,
    from: Offset,
    end: Offset,
}

enum Found {
    Sample(Box<Sample>),
    Unread(Unread),
}

pub fn read(crew: &Crew, seen: &mut Observed, gaps: &mut Gaps) {
    let mut by_leader = BTreeMap::<BrokerId, Vec<Read>>::new();
    for (place, name, from) in positions(seen, gaps).into_iter().chain(ends(seen, gaps)) {
        if let Some((topic, &Partition { leader: Some(leader), log: Some(log), .. })) = seen.partition(&name)
        {
            by_leader.entry(leader).or_default().push(Read {
                place,
                name,
                topic_id: topic.id,
                from,
                end: log.end,
            });
        }
    }
    let jobs =
        by_leader.into_iter().filter_map(|(id, reads)| Some((seen.brokers.get(&id)?.address.clone(), reads)));
    let mut unread = BTreeMap::new();
    for (read, found) in
        crew.run("batches of brokers", jobs.collect(), BROKERS_AT_ONCE, gaps, work).into_iter().flatten()
    {
        match (found, seen.partition_mut(&read.name)) {
            (Found::Unread(found), _) => drop(unread.insert((read.name, read.from), found)),
            (Found::Sample(sample), Some(partition)) if read.place == Place::Head => {
                partition.head = Some(sample)
            }
            (Found::Sample(sample), Some(partition)) => partition.tail = Some(sample),
            (Found::Sample(_), None) => {}
        }
    }
    for position in seen.groups.iter_mut().flat_map(|group| &mut group.positions) {
        position.unread =
            unread.get(&(position.name.clone(), position.committed)).copied().unwrap_or_default();
    }
}

/// The committed offsets whose age matters, those with most of their log unread first.
fn positions(seen: &Observed, gaps: &mut Gaps) -> Vec<(Place, PartitionName, Offset)> {
    let mut ranked = BTreeSet::new();
    for group in &seen.groups {
        for position in &group.positions {
            let Some((topic, Partition { log: Some(log), .. })) = seen.partition(&position.name) else {
                continue;
            };
            let Some(retention_ms) = topic.settings.retention("retention.ms") else { continue };
            let is_safe = group.has_members
                && position.committed >= log.recent_start
                && retention_ms > 2000.0 * RECENT_S;
            if !is_safe && (log.start..log.first_end).contains(&position.committed) {
                let unread = (log.end - position.committed) as f64 / log.records() as f64;
                ranked.insert((Reverse((unread * 1e6) as i64), &position.name, position.committed));
            }
        }
    }
    let reason = format!("only the {MAX_POSITIONS} that are furthest behind are read");
    gaps.note("ages of committed offsets", Cause::Limit, ranked.len().saturating_sub(MAX_POSITIONS), reason);
    ranked
        .into_iter()
        .take(MAX_POSITIONS)
        .map(|(_, name, from)| (Place::Position, name.clone(), from))
        .collect()
}

/// Every topic's busiest partition comes before any topic's second.
fn ends(seen: &Observed, gaps: &mut Gaps) -> Vec<(Place, PartitionName, Offset)> {
    let traffic = |log: &Log| Reverse((log.recent_records(), log.records()));
    let mut ranked = Vec::new();
    for (name, topic) in seen.own_topics() {
        let logs = topic.partitions.iter().filter_map(|(&index, found)| Some((index, found.log?, found)));
        let mut logs: Vec<_> = logs.filter(|(_, log, _)| log.records() > 0).collect();
        logs.sort_by_key(|(_, log, _)| traffic(log));
        for (rank, (index, log, found)) in logs.into_iter().take(MAX_TAILS_OF_A_TOPIC).enumerate() {
            ranked.push((
                rank,
                PartitionName::new(name, index),
                log,
                found.record_bytes(),
                topic.only_compacts(),
            ));
        }
    }
    ranked.sort_by_key(|(rank, _, log, ..)| (*rank, traffic(log)));
    let left_out = ranked.drain(MAX_TAILS.min(ranked.len())..).filter(|(rank, ..)| *rank == 0).count();
    gaps.note("batches of topics", Cause::Limit, left_out, format!("only the {MAX_TAILS} busiest are read"));
    let mut reads = Vec::new();
    let mut heads = 0;
    for (rank, name, log, record_bytes, only_compacts) in ranked {
        if rank == 0 && only_compacts {
            heads += 1;
            reads.extend((heads <= MAX_HEADS).then(|| (Place::Head, name.clone(), log.start)));
        }
        let records = (TAIL_BYTES as f64 / record_bytes.unwrap_or(1024.0).max(1.0)).ceil() as i64;
        reads.push((Place::Tail, name, log.start.max(log.end + -records)));
    }
    let reason = format!("only the {MAX_HEADS} busiest are read");
    gaps.note("keys of compacted topics", Cause::Limit, heads.saturating_sub(MAX_HEADS), reason);
    reads
}

fn work((address, reads): (String, Vec<Read>), shift: &mut Shift) -> Vec<(Read, Found)> {
    const WHAT: &str = "samples of batches";
    let opened = shift.open(&address);
    let Some(mut broker) = shift.gaps.take(WHAT, reads.len(), opened) else { return Vec::new() };
    let attempt = |read: Read| {
        let found = shift.ask(WHAT, 1, || match read.place {
            Place::Tail => sample(&mut broker, &read, TAIL_BYTES),
            Place::Head => sample(&mut broker, &read, HEAD_BYTES),
            Place::Position => unread(&mut broker, &read),
        })?;
        Some((read, found))
    };
    reads.into_iter().filter_map(attempt).collect()
}

fn sample(broker: &mut Connection, read: &Read, max_bytes: usize) -> client::Result<Found> {
    let mut tally = Tally::new(read.from);
    let mut left_bytes = max_bytes;
    for _ in 0..MAX_FETCHES_PER_READ {
        if tally.next() < read.end && left_bytes > 0 {
            let bytes = fetch(broker, read, tally.next(), left_bytes)?;
            left_bytes = left_bytes.saturating_sub(tally.add(bytes));
        }
    }
    Ok(Found::Sample(Box::new(tally.finish())))
}

fn unread(broker: &mut Connection, read: &Read) -> client::Result<Found> {
    let bytes = fetch(broker, read, read.from, POSITION_BYTES)?;
    let headers: Vec<_> = batches(bytes).flatten().map(|(header, _)| header).collect();
    let holds_records = headers.iter().find(|header| !header.is_control() && header.record_count > 0);
    Ok(Found::Unread(match (holds_records, headers.last()) {
        (None, Some(last)) if last.next_offset() >= read.end => Unread::OnlyMarkers,
        (Some(header), _) | (None, Some(header)) if header.max_timestamp_ms >= 0 => {
            Unread::Since(header.max_timestamp_ms)
        }
        _ => Unread::Unknown,
    }))
}

fn fetch<'a>(
    broker: &'a mut Connection,
    read: &Read,
    fetch_offset: Offset,
    max_bytes: usize,
) -> client::Result<&'a [u8]> {
    let PartitionName { topic, partition } = read.name.clone();
    let max_bytes = max_bytes as i32;
    let partitions = vec![FetchPartition {
        partition,
        fetch_offset,
        partition_max_bytes: max_bytes,
        ..Default::default()
    }];
    let topics = vec![FetchTopic { topic, topic_id: read.topic_id, partitions }];
    let mut response = broker.call(&FetchRequest { max_bytes, topics, ..Default::default() })?;
    broker.throttle(response.throttle_time_ms);
    let found = response.responses.pop().and_then(|mut topic| topic.partitions.pop()).unwrap_or_default();
    check(response.error_code, None, || format!("read {}", read.name))?;
    // Retention may have taken these records since the first sample, and that is no fault of the cluster's.
    if found.error_code != ErrorCode::OFFSET_OUT_OF_RANGE {
        check(found.error_code, None, || format!("read {}", read.name))?;
    }
    Ok(found.records.in_frame(broker.frame()))
}
