//! Builds one page of a topic's records for the dashboard, within limits on bytes and time.
//!
//! The node keeps nothing between pages. Each page ends with a *cursor*, which says where to go on in each partition.

mod record_query;
mod row;
mod scan;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use hyper::StatusCode;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use self::record_query::{Direction, RecordQuery, Wanted};
use self::scan::PartitionScan;
use super::access::HttpError;
use super::collector::MetricsCollector;
use super::query::Query;
use crate::broker::rpc::ReadBatchesReply;
use crate::metadata::Topic;
use crate::net::rpc;
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::ErrorCode;

/// A page starts no further read once it has received, decompressed and kept this many bytes in all.
const MAX_PAGE_WORK_BYTES: usize = 64 << 20;
/// A page starts no further read after this time.
const MAX_PAGE_TIME: Duration = Duration::from_secs(5);
const READS_AT_ONCE: usize = 4;

/// Reads pages of records. All HTTP connections share one.
#[derive(Default)]
pub struct RecordPages {
    /// Is held while a thread searches batches, so that browsing takes at most one core from the shards.
    searching: Arc<Mutex<()>>,
}

impl RecordPages {
    /// Returns the page that `query` asks for. The caller has checked that the viewer may read `topic`.
    pub async fn read(
        &self,
        collector: &MetricsCollector,
        topic: &Topic,
        query: &Query,
    ) -> Result<Value, HttpError> {
        let RecordQuery { wanted, starts, time } = RecordQuery::parse(query, topic)?;
        let mut page = Page {
            searching: &self.searching,
            collector,
            topic,
            scans: starts.into_iter().map(PartitionScan::new).collect(),
            wanted: Arc::new(wanted),
            rows: Vec::new(),
            work_bytes: 0,
            deadline: Instant::now() + MAX_PAGE_TIME,
            silent_leaders: BTreeSet::new(),
        };
        let stopped_after = page.fill().await?;
        let mut answer = page.into_json();
        answer["stopped_after"] = json!(stopped_after);
        answer["time"] = json!(time.map(|time| time.to_string()));
        Ok(answer)
    }
}

/// A page that is being read.
struct Page<'a> {
    searching: &'a Arc<Mutex<()>>,
    collector: &'a MetricsCollector,
    topic: &'a Topic,
    wanted: Arc<Wanted>,
    scans: Vec<PartitionScan>,
    rows: Vec<Value>,
    work_bytes: usize,
    deadline: Instant,
    /// The brokers that have failed to answer, and are not waited for again.
    silent_leaders: BTreeSet<BrokerId>,
}

impl Page<'_> {
    /// Merges the partitions' records by time, until the page is full or none is left. If a limit ends that early, it
    /// adds the records that have been found so far, and returns the limit's description.
    async fn fill(&mut self) -> Result<Option<String>, HttpError> {
        loop {
            while !self.scans.iter().any(PartitionScan::lacks_next_row) {
                if !self.take_next_row() || self.rows.len() == self.wanted.limit {
                    return Ok(None);
                }
            }
            if let Some(limit) = self.reached_limit() {
                while self.rows.len() < self.wanted.limit && self.take_next_row() {}
                return Ok(Some(limit));
            }
            self.read_round().await?;
        }
    }

    fn reached_limit(&self) -> Option<String> {
        if self.work_bytes >= MAX_PAGE_WORK_BYTES {
            Some(format!("{} MiB", MAX_PAGE_WORK_BYTES >> 20))
        } else {
            (Instant::now() >= self.deadline).then(|| format!("{} seconds", MAX_PAGE_TIME.as_secs()))
        }
    }

    /// Moves the record that comes next in time to the page, and returns whether there was one. Each partition's
    /// records stay in the order of their offsets.
    fn take_next_row(&mut self) -> bool {
        let waiting = self.scans.iter_mut().filter(|scan| !scan.found.is_empty());
        let next = match self.wanted.direction {
            Direction::Forward => waiting.min_by_key(|scan| (scan.found[0].timestamp_ms, scan.index)),
            Direction::Backward => waiting.max_by_key(|scan| (scan.found[0].timestamp_ms, scan.index)),
        };
        let row = next.and_then(|scan| scan.found.pop_front());
        row.map(|row| self.rows.push(row.to_json())).is_some()
    }

    /// Reads once from each partition that needs it, until a limit is reached.
    async fn read_round(&mut self) -> Result<(), HttpError> {
        let due: Vec<_> = (0..self.scans.len())
            .filter(|&position| self.scans[position].needs_read(&self.wanted))
            .collect();
        for positions in due.chunks(READS_AT_ONCE) {
            if self.reached_limit().is_some() {
                break;
            }
            let replies = join_all(positions.iter().map(|&position| self.ask(&self.scans[position]))).await;
            for (&position, reply) in positions.iter().zip(replies) {
                match reply {
                    Ok(reply) => self.search(position, reply).await?,
                    Err(NoReply::NoLeader) => self.scans[position].fail("it has no leader"),
                    Err(NoReply::Silent(leader)) => {
                        self.silent_leaders.insert(leader);
                        self.scans[position].fail(format!("its leader, broker {leader}, does not answer"));
                    }
                }
            }
        }
        Ok(())
    }

    async fn ask(&self, scan: &PartitionScan) -> Result<ReadBatchesReply, NoReply> {
        let partition = self.topic.partition(scan.index);
        let leader = (partition.filter(|partition| partition.has_leader()))
            .ok_or(NoReply::NoLeader)?
            .leader_broker();
        if self.silent_leaders.contains(&leader) {
            return Err(NoReply::Silent(leader));
        }
        let request = scan.request(self.topic.id, &self.wanted);
        let reply = self
            .collector
            .send(Instant::now() + rpc::TIMEOUT, leader, request);
        reply.await.ok_or(NoReply::Silent(leader))
    }

    /// Passes a leader's reply to its scan. Batches are searched off the HTTP thread, which must stay free for probes.
    async fn search(&mut self, position: usize, mut reply: ReadBatchesReply) -> Result<(), HttpError> {
        let scan = &mut self.scans[position];
        match reply.batches.pop().ok_or(reply.error_code) {
            Ok(read) if !scan.is_located() => return scan.locate(&read, &self.wanted),
            // The limit has been reached since the request was sent. The cursor still has these batches ahead of it.
            Ok(_) if self.work_bytes >= MAX_PAGE_WORK_BYTES => {}
            Ok(read) => {
                let searching = Arc::clone(self.searching).lock_owned().await;
                let mut moved = std::mem::take(scan);
                let wanted = self.wanted.clone();
                let max_work_bytes = MAX_PAGE_WORK_BYTES - self.work_bytes;
                let searched = spawn_blocking(move || {
                    let work_bytes = moved.search(read, &wanted, max_work_bytes);
                    drop(searching);
                    (moved, work_bytes)
                });
                let failed = |_| HttpError::new(StatusCode::SERVICE_UNAVAILABLE, "the node is stopping");
                let work_bytes;
                (*scan, work_bytes) = searched.await.map_err(failed)?;
                self.work_bytes += work_bytes;
            }
            // The leader still waits for its disk or the object store, and is asked again in the next round.
            Err(ErrorCode::REQUEST_TIMED_OUT) => {}
            Err(code) => scan.fail(format!("its leader answers {code}")),
        }
        Ok(())
    }

    fn into_json(mut self) -> Value {
        // The next page begins with the partitions that were read least, so that a limit cannot keep them out for ever.
        self.scans.sort_by_key(|scan| scan.read_count);
        let cursor = record_query::cursor(self.scans.iter().map(|scan| scan.resumption(&self.wanted)));
        self.scans.sort_by_key(|scan| scan.index);
        let scans = || self.scans.iter();
        let unread = scans()
            .filter_map(|scan| Some(json!({ "partition": scan.index.0, "reason": scan.failure.as_ref()? })));
        let open_transactions = scans().filter_map(|scan| {
            Some(json!({ "partition": scan.index.0, "offset": scan.open_transaction?.0 }))
        });
        json!({
            "records": self.rows,
            "cursor": scans().any(PartitionScan::has_more).then_some(cursor),
            "offsets_left": scans().map(PartitionScan::offsets_left).sum::<Option<i64>>(),
            "partitions": scans().map(|scan| scan.index.0).collect::<Vec<_>>(),
            "partition_count": self.topic.partitions.len(),
            "unread": unread.collect::<Vec<_>>(),
            "open_transactions": open_transactions.collect::<Vec<_>>(),
        })
    }
}

enum NoReply {
    NoLeader,
    Silent(BrokerId),
}
