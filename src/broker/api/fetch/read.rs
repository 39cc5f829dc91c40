//! Finds the range of batches to send for each partition of a fetch, within the request's size limits.

use std::rc::Rc;
use std::time::Duration;

use super::FIRST_WITH_STORAGE_ERROR;
use super::read_ahead::ReadAhead;
use super::replica_selection::{check_fetch_offset, log_to_read, preferred_read_replica};
use super::wait::WatchedLogs;
use crate::broker::replicas::{LocalTopic, PartitionLookupError};
use crate::broker::session::{Authorizer, ClientSession};
use crate::broker::state::{CachedPartition, FetchPlan, SentOffsets, Shard, TopicKey};
use crate::protocol::ids::{BrokerId, Offset};
use crate::protocol::wire::{
    AbortedTransaction, DivergingEpoch, ErrorCode, FetchPartition, FetchRequest, FetchedPartition,
    READ_COMMITTED, Records,
};
use crate::runtime::env::Env;
use crate::security::acl::Operation;
use crate::storage::AbortedTxn;
use crate::storage::log::{Log, Slice};
use crate::storage::remote::RemoteRead;

/// A fetch of many partitions offers to yield to other tasks after each this many.
const PARTITIONS_PER_YIELD: usize = 64;

/// One partition that the response will include.
pub(super) struct PartitionResult<E: Env> {
    pub index_in_plan: usize,
    pub response: FetchedPartition,
    /// The range of the log to send, if there are records.
    pub slice: Option<Slice<E>>,
    /// The partition's topic, for counting the traffic, if there are records.
    pub local_topic: Option<Rc<LocalTopic<E>>>,
}

/// The results of one pass over a fetch's partitions.
pub(super) struct ReadResults<E: Env> {
    pub partitions: Vec<PartitionResult<E>>,
    /// The plan index of the first partition whose next batch did not fit into the size limits. The session's next
    /// fetch starts there, because the first batch of a response is sent whatever its size.
    pub first_starved_index: Option<usize>,
    /// The reads to make after the response, for partitions whose next batches have yet to be verified.
    pub read_ahead: ReadAhead<E>,
    /// Whether the response has no records, while some are being downloaded for it.
    awaits_download: bool,
    /// Whether a partition has an error because its records cannot be downloaded.
    has_failed_download: bool,
}

impl<E: Env> Default for ReadResults<E> {
    fn default() -> Self {
        Self {
            partitions: Vec::new(),
            first_starved_index: None,
            read_ahead: ReadAhead::default(),
            awaits_download: false,
            has_failed_download: false,
        }
    }
}

impl<E: Env> ReadResults<E> {
    pub fn record_bytes(&self) -> usize {
        self.partitions
            .iter()
            .map(|result| result.response.records.len)
            .sum()
    }

    /// Returns how long the fetch may wait in all, given its own `max_wait` and `remote.fetch.max.wait.ms`.
    #[inline]
    pub fn longest_wait(&self, max_wait: Duration, remote_wait: Duration) -> Duration {
        if self.awaits_download {
            // Records on a slow disk would be waited for too, however short the fetch's own limit.
            max_wait.max(remote_wait)
        } else if self.has_failed_download {
            // The error is not sent at once, because some clients retry without a pause.
            max_wait.min(remote_wait)
        } else {
            max_wait
        }
    }
}

/// Makes one pass over a fetch's partitions. A fetch that waits makes another pass each time that it wakes up.
pub(super) struct Reader<'a, E: Env> {
    shard: &'a Shard<E>,
    client: &'a ClientSession<E>,
    request: &'a FetchRequest,
    version: i16,
    results: &'a mut ReadResults<E>,
    watched_logs: &'a mut WatchedLogs<E>,
    /// The size of the records found so far, which counts against the request's `max_bytes`.
    read_bytes: usize,
    /// The bytes found so far that count towards the request's `min_bytes`.
    available_bytes: usize,
    /// Whether a partition has an error, a diverging epoch or a preferred read replica, which the consumer should learn
    /// without waiting.
    must_respond_now: bool,
}

impl<'a, E: Env> Reader<'a, E> {
    /// Starts a pass, and discards what an earlier one left in `results` and `watched_logs`.
    #[inline]
    pub fn new(
        shard: &'a Shard<E>,
        client: &'a ClientSession<E>,
        request: &'a FetchRequest,
        version: i16,
        results: &'a mut ReadResults<E>,
        watched_logs: &'a mut WatchedLogs<E>,
    ) -> Self {
        results.partitions.clear();
        results.first_starved_index = None;
        results.read_ahead = ReadAhead::default();
        results.awaits_download = false;
        results.has_failed_download = false;
        watched_logs.clear();
        Self {
            shard,
            client,
            request,
            version,
            results,
            watched_logs,
            read_bytes: 0,
            available_bytes: 0,
            must_respond_now: false,
        }
    }

    /// Reads every partition of the plan, and returns whether the response should be sent without waiting for more.
    #[inline]
    pub async fn read_plan(&mut self, plan: &FetchPlan) -> bool {
        let partition_count = plan.partitions.len();
        // A topic's partitions usually follow each other, so the topic is looked up and authorized once for all of
        // them.
        let mut current_topic: Option<(&TopicKey, _)> = None;
        for step in 0..partition_count {
            let index_in_plan = (plan.first_index + step) % partition_count;
            let Some(((key, partition_index), cached)) = plan.partitions.get_index(index_in_plan) else {
                break;
            };
            current_topic.take_if(|(current_key, _)| *current_key != key);
            let (_, found_topic) = current_topic.get_or_insert_with(|| (key, self.find_readable_topic(key)));
            let local_topic = found_topic.as_deref().map_err(|&code| code);

            let mut response = FetchedPartition {
                partition_index: partition_index.0,
                high_watermark: Offset::NONE,
                aborted_transactions: self.is_read_committed().then(Vec::new),
                ..Default::default()
            };
            let read = self
                .read_partition(local_topic, index_in_plan, &cached.request, &mut response)
                .await;
            let slice = read.unwrap_or_else(|refusal| {
                self.report_error(refusal, &mut response);
                None
            });
            response.records = Records::hole(slice.as_ref().map_or(0, |slice| slice.len));
            self.read_bytes += response.records.len;
            if slice.is_some() || has_changed(cached, &response) {
                let local_topic = found_topic.as_ref().ok().filter(|_| slice.is_some()).cloned();
                self.results.partitions.push(PartitionResult {
                    index_in_plan,
                    response,
                    slice,
                    local_topic,
                });
            }
            if (step + 1) % PARTITIONS_PER_YIELD == 0 {
                E::yield_if_needed().await;
            }
        }
        self.results.awaits_download &= self.read_bytes == 0;
        let has_enough = self.available_bytes >= self.clamp_size(self.request.min_bytes);
        partition_count == 0 || self.must_respond_now || (has_enough && !self.results.awaits_download)
    }

    /// Looks a topic up, if the client may read it.
    #[inline]
    fn find_readable_topic(&self, key: &TopicKey) -> Result<Rc<LocalTopic<E>>, ErrorCode> {
        let authorizer = Authorizer::new(self.shard, self.client);
        match key {
            TopicKey::Id(id) => {
                authorizer.authorize_on_topic(Operation::Read, "", Some(*id))?;
                self.shard.replicas.topics().with_id(*id)
            }
            TopicKey::Name(name) => {
                authorizer.authorize_on_topic(Operation::Read, name, None)?;
                self.shard.replicas.topics().named(name)
            }
        }
    }

    /// Fills in one partition's `response`, and returns the range of its log to send. There is no range if the consumer
    /// must first truncate to a diverging epoch, or should read from another replica.
    #[inline]
    async fn read_partition(
        &mut self,
        local_topic: Result<&LocalTopic<E>, ErrorCode>,
        index_in_plan: usize,
        partition: &FetchPartition,
        response: &mut FetchedPartition,
    ) -> Result<Option<Slice<E>>, PartitionLookupError> {
        let local_topic = local_topic?;
        let log = log_to_read(self.shard, local_topic, partition, self.version)?;
        self.watched_logs.watch(&log);
        let slice = if let Some(diverging_epoch) = check_fetch_offset(&log, partition)? {
            response.diverging_epoch = diverging_epoch;
            response.aborted_transactions = None;
            self.must_respond_now = true;
            None
        } else if let Some(replica) = preferred_read_replica(
            self.shard,
            self.client,
            local_topic,
            partition,
            &self.request.rack_id,
        ) {
            response.preferred_read_replica = replica;
            self.must_respond_now = true;
            None
        } else {
            self.read_log(&log, index_in_plan, partition, response).await?
        };
        if !response.error_code.is_error() {
            response.high_watermark = log.high_watermark();
            response.last_stable_offset = log.last_stable_offset();
            response.log_start_offset = log.start_offset();
        }
        Ok(slice)
    }

    /// Returns the range of whole batches from the fetch offset on that fits into the size limits. For a
    /// `read_committed` fetch, it also lists the aborted transactions of that range in `response`.
    #[inline]
    async fn read_log(
        &mut self,
        log: &Rc<Log<E>>,
        index_in_plan: usize,
        partition: &FetchPartition,
        response: &mut FetchedPartition,
    ) -> Result<Option<Slice<E>>, ErrorCode> {
        let remaining_bytes = self
            .clamp_size(self.request.max_bytes)
            .saturating_sub(self.read_bytes);
        let max_bytes = remaining_bytes.min(partition.partition_max_bytes.max(0) as usize);
        let offset = partition.fetch_offset;
        // The response's first batch is sent even if it is over the limits, or the consumer could never get past it.
        let at_least_one = self.read_bytes == 0;
        if log.is_remote(offset) {
            return Box::pin(self.read_remote(log, index_in_plan, offset, max_bytes, response)).await;
        }
        let found = if self.is_read_committed() {
            let (found, aborted) = log
                .read_committed(offset, max_bytes, at_least_one)
                .await
                .map_err(|error| error.code())?;
            response.aborted_transactions = Some(list_aborted(&aborted));
            found
        } else {
            log.read(offset, max_bytes, at_least_one)
                .await
                .map_err(|error| error.code())?
        };
        self.available_bytes = self.available_bytes.saturating_add(found.available_bytes);
        if found.slice.is_none() && offset < self.readable_end(log) {
            self.results.first_starved_index.get_or_insert(index_in_plan);
        }
        if let Some(slice) = &found.slice
            && slice.precedes_unverified_bytes()
        {
            self.results.read_ahead.add(log, slice.next_offset, max_bytes);
        }
        Ok(found.slice)
    }

    /// Does what [`Self::read_log`] does for an offset in a remote segment. It does not wait for the object store, but
    /// leaves the partition without records until they are in the cache.
    async fn read_remote(
        &mut self,
        log: &Rc<Log<E>>,
        index_in_plan: usize,
        offset: Offset,
        max_bytes: usize,
        response: &mut FetchedPartition,
    ) -> Result<Option<Slice<E>>, ErrorCode> {
        let reader = self.shard.remote_reader.as_ref().filter(|_| log.is_online());
        let reader = reader.ok_or(ErrorCode::KAFKA_STORAGE_ERROR)?;
        let offsets = offset..self.readable_end(log);
        if offsets.is_empty() {
            return Ok(None);
        }
        match reader.read(log, offsets, max_bytes, self.read_bytes == 0).await {
            RemoteRead::Found { slice: None, .. } => {
                self.results.first_starved_index.get_or_insert(index_in_plan);
            }
            RemoteRead::Found { slice, aborted } => {
                // As with a local segment that is no longer active, waiting for `min_bytes` would gain nothing.
                self.available_bytes = usize::MAX;
                if self.is_read_committed() {
                    response.aborted_transactions = Some(list_aborted(&aborted));
                }
                return Ok(slice);
            }
            RemoteRead::Missing(miss) => {
                if miss.is_failing(E::now()) {
                    response.error_code = self.known_code(ErrorCode::KAFKA_STORAGE_ERROR);
                    self.results.has_failed_download = true;
                } else {
                    self.results.awaits_download = true;
                }
                if !miss.is_finished() {
                    self.watched_logs.watch_miss(miss);
                }
            }
        }
        Ok(None)
    }

    /// Writes a partition's error to its `response`.
    fn report_error(&mut self, refusal: PartitionLookupError, response: &mut FetchedPartition) {
        response.error_code = self.known_code(refusal.code);
        response.current_leader = refusal.leader;
        self.must_respond_now = true;
    }

    /// Returns `code`, or a substitute if the client's version does not know it.
    fn known_code(&self, code: ErrorCode) -> ErrorCode {
        if code == ErrorCode::KAFKA_STORAGE_ERROR && self.version < FIRST_WITH_STORAGE_ERROR {
            ErrorCode::NOT_LEADER_OR_FOLLOWER
        } else {
            code
        }
    }

    /// Returns the offset up to which the consumer may read.
    #[inline]
    fn readable_end(&self, log: &Log<E>) -> Offset {
        if self.is_read_committed() {
            log.last_stable_offset()
        } else {
            log.high_watermark()
        }
    }

    #[inline]
    fn is_read_committed(&self) -> bool {
        self.request.isolation_level == READ_COMMITTED
    }

    /// Returns a size from the request, limited to between zero and the broker's `fetch.max.bytes`.
    #[inline]
    fn clamp_size(&self, requested_bytes: i32) -> usize {
        (requested_bytes.max(0) as usize).min(self.shard.config.settings.max_fetch_bytes)
    }
}

#[inline]
fn list_aborted(aborted: &[AbortedTxn]) -> Vec<AbortedTransaction> {
    let entry = |transaction: &AbortedTxn| AbortedTransaction {
        producer_id: transaction.producer_id,
        first_offset: transaction.first_offset,
    };
    aborted.iter().map(entry).collect()
}

/// Returns whether a partition without records must be in the response, because it has a diverging epoch or a preferred
/// read replica, or its offsets differ from those last sent. The offsets always differ in a full fetch, where none have
/// been sent yet, and for a partition with an error, whose high watermark is unset.
#[inline]
fn has_changed(cached: &CachedPartition, response: &FetchedPartition) -> bool {
    let offsets = SentOffsets {
        high_watermark: response.high_watermark,
        log_start_offset: response.log_start_offset,
    };
    cached.last_sent_offsets != Some(offsets)
        || response.diverging_epoch != DivergingEpoch::default()
        || response.preferred_read_replica != BrokerId::NONE
}
