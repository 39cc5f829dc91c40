//! Appends each batch of a Produce request to its partition's log, and fills in the response.

use std::rc::Rc;

use super::transaction::TransactionCheck;
use super::validation::{check_size, record_errors, validate_records};
use super::{ACKS_ALL, ACKS_NONE, FIRST_VERSION, FIRST_WITH_TOPIC_IDS, storage_error_code};
use crate::broker::replicas::{LocalTopic, OnlineReplica, PartitionLookupError, Role};
use crate::broker::session::{
    Authorizer, ClientSession, CloseReason, DecompressionBudget, PendingAppend, ProducerPartition,
    RejectedSequences, ResponseQueue, add_leader_endpoint,
};
use crate::broker::state::{Shard, Traffic};
use crate::broker::transactions::{check_first_sequence, explain_verification_error};
use crate::protocol::batch::{Header, check_header_and_checksum};
use crate::protocol::ids::{LeaderEpoch, Offset, PartitionIndex};
use crate::protocol::wire::{
    ApiError, ErrorCode, OverwritableErrorCode, ProducePartition, ProduceRequest, ProduceResponse,
    ProduceTopic, ProducedPartition, RecordError,
};
use crate::runtime::env::{Env, prefetch};
use crate::security::acl::Operation;
use crate::storage::log::Log;

/// How many partitions' logs are prefetched into the CPU's cache at a time.
const PREFETCHED_PARTITIONS: usize = 16;
/// The most invalid records that one response names.
const MAX_RECORD_ERRORS: usize = 10_000;
/// The memory charge for naming one invalid record, including its message.
const RECORD_ERROR_BYTES: usize = 256;

/// The errors whose cause may be gone by the time that the producer's next batch arrives. That batch could then
/// overtake the rejected one, so these rejections are recorded in [`RejectedSequences`].
const RETRIABLE_ERRORS: [ErrorCode; 5] = [
    ErrorCode::NOT_LEADER_OR_FOLLOWER,
    ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
    ErrorCode::UNKNOWN_TOPIC_ID,
    ErrorCode::NOT_ENOUGH_REPLICAS,
    ErrorCode::KAFKA_STORAGE_ERROR,
];

/// The totals over the partitions of a request that have been handled so far.
pub(super) struct AppendSummary {
    pub partition_count: usize,
    pub record_error_count: usize,
    pub first_error: Option<ErrorCode>,
    pub decompression: DecompressionBudget,
}

/// Appends the batches of one request.
pub(super) struct Appender<'a, E: Env> {
    shard: &'a Shard<E>,
    client: &'a ClientSession<E>,
    request: &'a ProduceRequest,
    /// The encoded request, which holds the batches.
    frame: &'a [u8],
    version: i16,
    transaction: TransactionCheck,
    /// The list that receives an entry for each batch that is appended.
    pending_appends: &'a mut Vec<PendingAppend<E>>,
    rejected_sequences: &'a mut RejectedSequences,
    /// Whether `rejected_sequences` had entries before this request. It is usually empty, and then no batch needs to be
    /// looked up in it.
    has_earlier_rejections: bool,
    summary: AppendSummary,
}

impl<'a, E: Env> Appender<'a, E> {
    #[inline]
    pub fn new(
        shard: &'a Shard<E>,
        request: &'a ProduceRequest,
        frame: &'a [u8],
        version: i16,
        transaction: TransactionCheck,
        pending_appends: &'a mut Vec<PendingAppend<E>>,
        response_queue: &'a mut ResponseQueue<'_, E>,
    ) -> Self {
        let decompression = DecompressionBudget::new(frame.len(), request.acks != ACKS_NONE);
        Self {
            shard,
            client: response_queue.client,
            request,
            frame,
            version,
            transaction,
            pending_appends,
            has_earlier_rejections: !response_queue.rejected_sequences.is_empty(),
            rejected_sequences: &mut response_queue.rejected_sequences,
            summary: AppendSummary {
                partition_count: 0,
                record_error_count: 0,
                first_error: None,
                decompression,
            },
        }
    }

    #[inline]
    pub fn into_summary(self) -> AppendSummary {
        self.summary
    }

    /// Appends every batch, and overwrites `response` with each partition's base offset or error.
    #[inline]
    pub async fn append_to_each_partition(
        &mut self,
        response: &mut ProduceResponse,
    ) -> Result<(), CloseReason> {
        let topics = &self.request.topic_data;
        response.node_endpoints.clear();
        response.responses.resize_with(topics.len(), Default::default);
        for (topic, topic_response) in topics.iter().zip(&mut response.responses) {
            topic_response.name.clone_from(&topic.name);
            topic_response.topic_id = topic.topic_id;
            topic_response.partition_responses.clear();
            let local_topic = self.find_writable_topic(topic);
            let local_topic = local_topic.as_deref().map_err(|&code| code);
            for (index, partition) in topic.partition_data.iter().enumerate() {
                if let Ok(local_topic) = local_topic
                    && topic.partition_data.len() > 1
                    && index % PREFETCHED_PARTITIONS == 0
                {
                    prefetch_logs(local_topic, &topic.partition_data[index..], self.frame);
                }
                let mut result = ProducedPartition {
                    index: partition.index,
                    base_offset: Offset::NONE,
                    ..Default::default()
                };
                let code = match self.find_leader(local_topic, topic, partition) {
                    Ok(leader) => {
                        let traffic = local_topic.ok().map(|local_topic| &*local_topic.traffic);
                        self.append_to_partition(leader, traffic, partition, &mut result)
                            .await?
                    }
                    Err(PartitionLookupError { code, leader }) => {
                        add_leader_endpoint(self.shard, self.client, &leader, &mut response.node_endpoints);
                        result.current_leader = leader;
                        code
                    }
                };
                result.error_code = self.finish_partition(topic, partition, code);
                topic_response.partition_responses.push(result);
                if self.summary.partition_count > 1 {
                    E::yield_if_needed().await;
                }
            }
        }
        Ok(())
    }

    /// Looks a topic up. Fails if the client may not write to it, if it is internal, or if the request is invalid as a
    /// whole, which Produce can only report partition by partition.
    #[inline]
    fn find_writable_topic(&self, topic: &ProduceTopic) -> Result<Rc<LocalTopic<E>>, ErrorCode> {
        let id = (self.version >= FIRST_WITH_TOPIC_IDS).then_some(topic.topic_id);
        self.transaction.authorization?;
        Authorizer::new(self.shard, self.client).authorize_on_topic(Operation::Write, &topic.name, id)?;
        if self.version < FIRST_VERSION {
            return Err(ErrorCode::UNSUPPORTED_VERSION);
        }
        if !(-1..=1).contains(&self.request.acks) {
            return Err(ErrorCode::INVALID_REQUIRED_ACKS);
        }
        let local_topic = match id {
            Some(id) => self.shard.replicas.topics().with_id(id)?,
            None => self.shard.replicas.topics().named(&topic.name)?,
        };
        if local_topic.topic.is_internal() {
            Err(ErrorCode::INVALID_TOPIC_EXCEPTION)
        } else {
            Ok(local_topic)
        }
    }

    /// Returns the partition's replica, if this shard leads the partition and can take the batch now.
    #[inline]
    fn find_leader(
        &mut self,
        local_topic: Result<&LocalTopic<E>, ErrorCode>,
        topic: &ProduceTopic,
        partition: &ProducePartition,
    ) -> Result<OnlineReplica<E>, PartitionLookupError> {
        let leader = local_topic?.leader(PartitionIndex(partition.index), LeaderEpoch::NONE)?;
        if self.request.acks == ACKS_ALL && leader.role() == Role::LeaderUnderMinIsr {
            return Err(ErrorCode::NOT_ENOUGH_REPLICAS.into());
        }
        if self.has_earlier_rejections && self.would_overtake_rejected_batch(&leader.log, topic, partition) {
            return Err(ErrorCode::NOT_LEADER_OR_FOLLOWER.into());
        }
        Ok(leader)
    }

    /// Returns whether this connection has rejected an earlier batch of the same producer. That matters only if the log
    /// does not know the producer, because the log otherwise detects the gap in the sequence itself.
    fn would_overtake_rejected_batch(
        &mut self,
        log: &Log<E>,
        topic: &ProduceTopic,
        partition: &ProducePartition,
    ) -> bool {
        let Some(header) = self.idempotent_header(partition) else {
            return false;
        };
        if log.producers().knows(header.producer_id) {
            return false;
        }
        let key = ProducerPartition::new(
            &topic.name,
            topic.topic_id,
            PartitionIndex(partition.index),
            &header,
        );
        self.rejected_sequences
            .has_rejected_earlier(&key, header.base_sequence, E::iteration_start())
    }

    /// Returns the header of the partition's batch, if it can be parsed and has a producer id.
    fn idempotent_header(&self, partition: &ProducePartition) -> Option<Header> {
        Header::parse(partition.records.in_frame(self.frame))
            .ok()
            .flatten()
            .filter(Header::has_producer)
    }

    /// Appends the partition's batch, and writes its offsets or the details of its error to `result`. Returns the
    /// partition's error code.
    #[inline]
    async fn append_to_partition(
        &mut self,
        leader: OnlineReplica<E>,
        topic_traffic: Option<&Traffic>,
        partition: &ProducePartition,
        result: &mut ProducedPartition,
    ) -> Result<ErrorCode, CloseReason> {
        let batch = partition.records.in_frame(self.frame);
        result.log_start_offset = leader.log.start_offset();
        match self.validate_and_append(&leader, topic_traffic, batch).await {
            Ok(stored) => {
                result.base_offset = stored.base_offset;
                result.log_append_time_ms = if stored.has_log_append_time() {
                    leader.log.append_time_ms(&stored)
                } else {
                    -1
                };
                let required_offset =
                    leader.required_offset(stored.next_offset(), self.request.acks == ACKS_ALL);
                self.pending_appends.push(PendingAppend {
                    leader,
                    required_offset,
                    batch_bytes: batch.len(),
                    index_in_response: self.summary.partition_count,
                });
                Ok(ErrorCode::NONE)
            }
            Err(ApiError { code, reason }) => {
                if [ErrorCode::INVALID_RECORD, ErrorCode::INVALID_TIMESTAMP].contains(&code) {
                    result.record_errors = Box::pin(self.collect_record_errors(&leader.log, batch)).await?;
                }
                result.error_message = Some(reason);
                Ok(code)
            }
        }
    }

    /// Validates a batch and appends it to the leader's log. Returns the header as it is stored, with its base offset.
    #[inline]
    async fn validate_and_append(
        &mut self,
        leader: &OnlineReplica<E>,
        topic_traffic: Option<&Traffic>,
        batch: &[u8],
    ) -> Result<Header, ApiError> {
        let log = &leader.log;
        let settings = log.settings();
        check_size(batch.len(), &settings)?;
        let header = check_header_and_checksum(batch)?;
        let guard = if header.is_transactional() {
            Some(self.transaction.guard_for(self.summary.partition_count)?)
        } else {
            None
        };
        let decompression = &mut self.summary.decompression;
        let validated = validate_records(
            self.shard,
            self.client,
            self.version,
            decompression,
            &settings,
            header,
            batch,
        )
        .await?;
        let header = validated.header;
        let body = &batch[Header::LEN..];
        // The default settings never wait here. The wait applies only to inline writes, which the shard makes itself
        // instead of through io_uring (`--append-io`). A large batch can then go straight from the request to the file,
        // but only when no earlier write is unfinished. A short wait for those costs less than copying the batch into
        // the segment's tail.
        if log.should_wait_to_avoid_copy(body.len()) {
            Box::pin(log.wait_for_earlier_writes()).await;
        }

        // Nothing may be awaited between this check and the append, because the transaction could end meanwhile.
        if let Some(guard) = guard {
            guard
                .check(log, header.producer())
                .map_err(explain_verification_error)?;
            check_first_sequence(log, &header, self.version)?;
        }
        let end_offset = log.end_offset();
        let base_offset = leader.append(header, validated.recompressed_body.as_deref().unwrap_or(body))?;
        // A duplicate from an idempotent producer gets its original offset and is not stored, so it is not counted.
        if base_offset == end_offset {
            for traffic in topic_traffic.into_iter().chain([&self.shard.meters.traffic]) {
                traffic.produced.add(header.record_count as usize, batch.len());
            }
            let activity = &self.shard.replicas.activity;
            activity.count_write(&leader.replica, batch.len());
            if self.request.acks == ACKS_NONE {
                activity.note_acks_none(&leader.replica);
            }
        }
        Ok(Header {
            base_offset,
            ..header
        })
    }

    /// Lists the invalid records of a rejected batch, as far as the response's limit allows. The memory that the list
    /// takes is added to the request's memory charge.
    async fn collect_record_errors(
        &mut self,
        log: &Log<E>,
        batch: &[u8],
    ) -> Result<Vec<RecordError>, CloseReason> {
        let limit = MAX_RECORD_ERRORS - self.summary.record_error_count;
        let errors = record_errors(self.shard, log, batch, limit).await;
        self.summary.record_error_count += errors.len();
        self.client
            .add_charge(self.shard, errors.len() * RECORD_ERROR_BYTES)
            .await?;
        Ok(errors)
    }

    /// Counts a partition as handled with `code`, and remembers a retriable rejection. Returns the code for the
    /// response.
    #[inline]
    fn finish_partition(
        &mut self,
        topic: &ProduceTopic,
        partition: &ProducePartition,
        code: ErrorCode,
    ) -> OverwritableErrorCode {
        if RETRIABLE_ERRORS.contains(&code)
            && let Some(header) = self.idempotent_header(partition)
        {
            let key = ProducerPartition::new(
                &topic.name,
                topic.topic_id,
                PartitionIndex(partition.index),
                &header,
            );
            self.rejected_sequences
                .remember(key, header.base_sequence, E::iteration_start());
        }
        if code.is_error() {
            self.summary.first_error.get_or_insert(code);
        }
        self.summary.partition_count += 1;
        OverwritableErrorCode(if code == ErrorCode::KAFKA_STORAGE_ERROR {
            storage_error_code(self.version)
        } else {
            code
        })
    }
}

/// Asks the CPU to load the logs of the next few `partitions` into its cache. With many partitions, most of an append's
/// time goes to cache misses on its log, and prefetching several logs together lets those misses overlap.
fn prefetch_logs<E: Env>(local_topic: &LocalTopic<E>, partitions: &[ProducePartition], frame: &[u8]) {
    let partitions_with_logs = || {
        partitions
            .iter()
            .take(PREFETCHED_PARTITIONS)
            .filter_map(|partition| {
                let replica = local_topic
                    .replicas()
                    .get(PartitionIndex(partition.index).position())?
                    .as_ref()?;
                Some((partition, replica.log_even_if_offline()?))
            })
    };
    // The `Log` structs come first, because the second pass reads them to find the producer state and the tail.
    partitions_with_logs().for_each(|(_, log)| prefetch(&**log));
    for (partition, log) in partitions_with_logs() {
        let batch = partition.records.in_frame(frame);
        if let Ok(Some(header)) = Header::parse(batch) {
            log.prefetch_for_append(header.producer_id, batch.len());
        }
    }
}
