//! Answers the shard requests behind the dashboard's views of one topic and one group.
//!
//! The node that serves the page has checked the viewer's rights. It also decompresses and searches the batches, so a
//! shard only copies them. None of this counts as consumer traffic.

use std::rc::Rc;
use std::time::Duration;

use crate::broker::coordinators::CoordinatorSet;
use crate::broker::replicas::ReplicaManager;
use crate::broker::rpc::{
    CommittedBatches, GroupDetailsReply, GroupDetailsRequest, ReadBatchesReply, ReadBatchesRequest,
};
use crate::coordinator::group::Coordinator;
use crate::metadata::Image;
use crate::protocol::batch::Header;
use crate::protocol::ids::{LeaderEpoch, Offset};
use crate::protocol::wire::{AbortedTransaction, ErrorCode};
use crate::runtime::env::{Env, race};
use crate::storage::AbortedTxn;
use crate::storage::log::{Log, Slice};
use crate::storage::remote::{RemoteRead, RemoteReader};

/// The largest batch that is sent. Of a larger one, only the header is.
pub const MAX_BATCH_BYTES: usize = 16 << 20;
const MAX_READ_BYTES: usize = 1 << 20;
/// The most segments that one reply has batches from, which matters where segments are small.
const MAX_SLICES: usize = 16;
/// How long a read may take. It is below the timeout of shard requests, which would close the connection. A download
/// from the object store goes on after this time, so a later request finds its batches.
const MAX_READ_TIME: Duration = Duration::from_millis(1500);

/// Copies committed batches of a partition that the shard leads, from the disk or the object store.
pub async fn handle_read_batches<E: Env>(
    replicas: &ReplicaManager<E>,
    remote_reader: Option<&Rc<RemoteReader<E>>>,
    request: ReadBatchesRequest,
) -> Result<ReadBatchesReply, ErrorCode> {
    let topic = replicas.topics().with_id(request.topic_id)?;
    let log = (topic.leader_log(request.index, LeaderEpoch::NONE)).map_err(|error| error.code)?;
    // A new leader's high watermark may still be below records that its predecessor has shown.
    if log.high_watermark() < log.epoch_start() {
        return Err(ErrorCode::OFFSET_NOT_AVAILABLE);
    }
    let reader = BatchReader { log, remote_reader };
    let read = race(reader.read(&request), E::sleep(MAX_READ_TIME)).await;
    Ok(ReadBatchesReply {
        error_code: ErrorCode::NONE,
        batches: vec![read.ok_or(ErrorCode::REQUEST_TIMED_OUT)??],
    })
}

struct BatchReader<'a, E: Env> {
    log: Rc<Log<E>>,
    remote_reader: Option<&'a Rc<RemoteReader<E>>>,
}

impl<E: Env> BatchReader<'_, E> {
    async fn read(&self, request: &ReadBatchesRequest) -> Result<CommittedBatches, ErrorCode> {
        let log = &self.log;
        let stable_end = log.last_stable_offset();
        let high_watermark = log.high_watermark();
        let wanted = match request.timestamp_ms {
            ..0 => request.offset,
            timestamp_ms => self.offset_at(timestamp_ms).await?.unwrap_or(stable_end),
        };
        let log_start = log.start_offset();
        let mut read = CommittedBatches {
            log_start,
            stable_end,
            high_watermark,
            offset: wanted.max(log_start),
            ..Default::default()
        };
        let max_bytes = MAX_READ_BYTES.min(request.max_bytes as usize);
        let mut offset = read.offset;
        let mut bytes = Vec::new();
        for _ in 0..MAX_SLICES {
            if offset >= request.end.min(stable_end) || bytes.len() >= max_bytes {
                break;
            }
            let (Some(slice), aborted) = self
                .find(offset, max_bytes - bytes.len(), bytes.is_empty())
                .await?
            else {
                break;
            };
            let is_too_large = slice.len > MAX_BATCH_BYTES;
            let len = if is_too_large { Header::LEN } else { slice.len };
            (slice.copy_part_to(slice.start, len, &mut bytes).await).map_err(|error| error.code())?;
            read.aborted
                .extend(aborted.iter().map(|transaction| AbortedTransaction {
                    producer_id: transaction.producer_id,
                    first_offset: transaction.first_offset,
                }));
            if is_too_large {
                break;
            }
            offset = slice.next_offset;
            E::yield_if_needed().await;
        }
        read.bytes = bytes.into();
        Ok(read)
    }

    /// Returns the offset of the first record whose timestamp is `timestamp_ms` or later.
    async fn offset_at(&self, timestamp_ms: i64) -> Result<Option<Offset>, ErrorCode> {
        let log = &self.log;
        let found = match self.remote_reader {
            Some(reader) => reader.offset_for_timestamp(log, timestamp_ms).await?,
            None if log.is_remote(log.start_offset()) => return Err(ErrorCode::KAFKA_STORAGE_ERROR),
            None => (log.offset_for_timestamp(timestamp_ms).await).map_err(|error| error.code())?,
        };
        Ok(found.map(|(offset, _)| offset))
    }

    /// Finds the batches from `offset` on, and their aborted transactions. Unlike a fetch, it waits for a download.
    async fn find(
        &self,
        offset: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Result<(Option<Slice<E>>, Vec<AbortedTxn>), ErrorCode> {
        let log = &self.log;
        while log.is_remote(offset) {
            let reader = self.remote_reader.ok_or(ErrorCode::KAFKA_STORAGE_ERROR)?;
            let offsets = offset..log.last_stable_offset();
            match reader.read(log, offsets, max_bytes, at_least_one).await {
                RemoteRead::Found { slice, aborted } => return Ok((slice, aborted)),
                RemoteRead::Missing(miss) => miss.wait().await.map_err(|_| ErrorCode::KAFKA_STORAGE_ERROR)?,
            }
            E::yield_if_needed().await;
        }
        // Retention may have passed the offset during a wait.
        if offset < log.start_offset() {
            return Err(ErrorCode::OFFSET_OUT_OF_RANGE);
        }
        let read = log.read_committed(offset, max_bytes, at_least_one).await;
        let (found, aborted) = read.map_err(|error| error.code())?;
        Ok((found.slice, aborted))
    }
}

/// Describes one of the shard's groups. Like the listing of all groups, it does not wait for the coordinator's log to
/// be committed.
pub fn handle_group_details<E: Env>(
    coordinators: &CoordinatorSet<Coordinator, E>,
    image: &Image,
    request: GroupDetailsRequest,
) -> Result<GroupDetailsReply, ErrorCode> {
    let runtime = coordinators.runtime_at(request.partition)?;
    // A node that is cut off may have been replaced as the coordinator, and would report the group as it once was.
    runtime.log.check_lease()?;
    let details = runtime.peek(|groups| groups.details(&request.name, image));
    Ok(GroupDetailsReply {
        error_code: ErrorCode::NONE,
        details: vec![details.ok_or(ErrorCode::COORDINATOR_LOAD_IN_PROGRESS)??],
    })
}
