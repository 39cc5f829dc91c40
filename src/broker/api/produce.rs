//! Produce: validates each batch, hands it to its log, and queues the reply behind the appends.

use std::rc::Rc;
use std::time::Duration;

use super::{Close, add_endpoint};
use crate::broker::replicas::{LocalTopic, OnlineReplica, Refusal, Role};
use crate::broker::session::{Decompression, Gate, Outbox, Peer, Quota, Rights, Stream, decode};
use crate::broker::state::{Shard, Traffic};
use crate::broker::transactions::{
    VerificationGuard, check_first_sequence, explain_verification_error, verify_produce,
};
use crate::config::TopicSettings;
use crate::protocol::batch::{
    BatchError, Compression, Header, RecordRules, check_envelope, check_records, faulty_records, recompress,
};
use crate::protocol::ids::{LeaderEpoch, Offset, Uuid};
use crate::protocol::wire::{
    ApiError, ErrorCode, LateError, ProducePartition, ProduceRequest, ProduceResponse, ProducedPartition,
    RecordError, RequestHeader,
};
use crate::runtime::env::{Env, prefetch};
use crate::security::acl::{Operation, ResourceType};
use crate::security::quotas::QuotaKind;
use crate::storage::log::Log;

/// Older versions carry the record formats 0 and 1.
const FIRST_VERSION: i16 = 3;
const FIRST_WITH_STORAGE_ERROR: i16 = 4;
const FIRST_WITH_ZSTD: i16 = 7;
pub const FIRST_WITH_TOPIC_IDS: i16 = 13;
/// What a request with more topics and partitions than this has allocated is not kept for the next.
const KEPT_ELEMENTS: usize = 1024;
const PREFETCHED_PARTITIONS: usize = 16;
/// The most records that one reply names as faulty.
const MAX_BLAMED: usize = 10_000;
/// What naming one takes, with its message.
const BLAME_BYTES: usize = 256;

/// The refusals that a producer's next batch may not meet any more.
const MAY_PASS: [ErrorCode; 5] = [
    ErrorCode::NOT_LEADER_OR_FOLLOWER,
    ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
    ErrorCode::UNKNOWN_TOPIC_ID,
    ErrorCode::NOT_ENOUGH_REPLICAS,
    ErrorCode::KAFKA_STORAGE_ERROR,
];

/// Kept from one request to the next, so that they allocate nothing.
pub struct ProduceState<E: Env> {
    request: ProduceRequest,
    response: ProduceResponse,
    gates: Vec<Gate<E>>,
}

impl<E: Env> Default for ProduceState<E> {
    fn default() -> Self {
        Self { request: Default::default(), response: Default::default(), gates: Vec::new() }
    }
}

pub async fn produce<E: Env>(
    shard: &Shard<E>,
    header: RequestHeader,
    frame: &[u8],
    state: &mut ProduceState<E>,
    outbox: &mut Outbox<'_, E>,
) -> Result<(), Close> {
    let ProduceState { request, response, gates } = state;
    let version = header.version;
    decode(shard, outbox.peer, header, frame, request).await?;
    shard.counters.produce_requests.add(1);
    shard.counters.produce_bytes.add(frame.len());
    let storage_error = if version >= FIRST_WITH_STORAGE_ERROR {
        ErrorCode::KAFKA_STORAGE_ERROR
    } else {
        ErrorCode::NOT_LEADER_OR_FOLLOWER
    };

    let peer = outbox.peer;
    let quota = Quota::of(shard, peer, QuotaKind::Produce, frame)?;
    if let Some(quota) = quota.as_ref().filter(|_| !peer.has_met_produce_quota.replace(true)) {
        Box::pin(outbox.flush()).await?;
        Box::pin(quota.wait_out_debt(shard, peer, frame.len())).await?;
    }
    let rights = Rights::of(shard, peer);
    let transactional_id = request.transactional_id.as_deref().filter(|id| !id.is_empty());
    let may_transact = transactional_id
        .map_or(Ok(()), |id| rights.need(Operation::Write, ResourceType::TransactionalId, id));
    let admissions = match transactional_id.filter(|_| may_transact.is_ok()) {
        Some(id) => {
            Box::pin(verify_produce(&shard.transaction_verifier, &rights, id, request, frame, version)).await
        }
        None => Vec::new(),
    };
    let needs_replicas = request.acks == -1;
    let has_refused = !outbox.refusals.is_empty();
    let mut place = 0;
    let mut blamed = 0;
    let mut failure = None;
    let mut decompression = Decompression::new(frame.len(), request.acks != 0, &shard.config.settings);
    response.node_endpoints.clear();
    response.responses.resize_with(request.topic_data.len(), Default::default);
    for (topic, answers) in request.topic_data.iter().zip(&mut response.responses) {
        answers.name.clone_from(&topic.name);
        answers.topic_id = topic.topic_id;
        answers.partition_responses.clear();
        let id = (version >= FIRST_WITH_TOPIC_IDS).then_some(topic.topic_id);
        let may_write = may_transact.and_then(|()| rights.need_on_topic(Operation::Write, &topic.name, id));
        let hosted = may_write.and_then(|()| writable(shard, &topic.name, id, request.acks, version));
        for (index, partition) in topic.partition_data.iter().enumerate() {
            if let Ok(hosted) = &hosted
                && topic.partition_data.len() > 1
                && index % PREFETCHED_PARTITIONS == 0
            {
                prefetch_logs(hosted, &topic.partition_data[index..], frame);
            }
            let mut answer =
                ProducedPartition { index: partition.index, base_offset: Offset::NONE, ..Default::default() };
            let leader = hosted
                .as_ref()
                .map_err(|&code| code.into())
                .and_then(|hosted| hosted.leader(partition.index, LeaderEpoch::NONE));
            let batch = partition.records.in_frame(frame);
            let sequenced = || Header::parse(batch).ok().flatten().filter(Header::has_producer);
            let stream = |header: &Header| Stream::of(&topic.name, topic.topic_id, partition.index, header);
            let leader = leader.and_then(|leader| {
                let is_ahead = |header: Header| {
                    !leader.log.producers().knows(header.producer_id)
                        && outbox.refusals.holds_back(
                            &stream(&header),
                            header.base_sequence,
                            E::iteration_start(),
                        )
                };
                if needs_replicas && leader.role() == Role::ShortLeader {
                    Err(ErrorCode::NOT_ENOUGH_REPLICAS.into())
                } else if has_refused && sequenced().is_some_and(is_ahead) {
                    Err(ErrorCode::NOT_LEADER_OR_FOLLOWER.into())
                } else {
                    Ok(leader)
                }
            });
            let code = match leader {
                Ok(leader) => {
                    let log = &leader.log;
                    answer.log_start_offset = log.start_offset();
                    let traffic = hosted.as_ref().ok().map(|hosted| &*hosted.traffic);
                    let admission = admissions.get(place).copied().flatten();
                    let sender = Sender { peer, version, decompression: &mut decompression };
                    match append(shard, &leader, traffic, batch, admission, sender).await {
                        Ok(stored) => {
                            answer.base_offset = stored.base_offset;
                            answer.log_append_time_ms =
                                if stored.has_log_append_time() { log.append_time_ms(&stored) } else { -1 };
                            let claim = leader.claim(stored.next_offset(), needs_replicas);
                            gates.push(Gate { leader, claim, batch_bytes: batch.len(), place });
                            ErrorCode::NONE
                        }
                        Err(ApiError { code, reason }) => {
                            if [ErrorCode::INVALID_RECORD, ErrorCode::INVALID_TIMESTAMP].contains(&code) {
                                answer.record_errors =
                                    Box::pin(blame(shard, log, batch, MAX_BLAMED - blamed)).await;
                                blamed += answer.record_errors.len();
                                peer.add_charge(shard, answer.record_errors.len() * BLAME_BYTES).await?;
                            }
                            answer.error_message = Some(reason);
                            code
                        }
                    }
                }
                Err(Refusal { code, leader }) => {
                    add_endpoint(shard, peer, &leader, &mut response.node_endpoints);
                    answer.current_leader = leader;
                    code
                }
            };
            if MAY_PASS.contains(&code)
                && let Some(first) = sequenced()
            {
                outbox.refusals.remember(stream(&first), first.base_sequence, E::iteration_start());
            }
            answer.error_code =
                LateError(if code == ErrorCode::KAFKA_STORAGE_ERROR { storage_error } else { code });
            failure = failure.or(code.is_error().then_some(code));
            answers.partition_responses.push(answer);
            place += 1;
            if place > 1 {
                E::yield_if_needed().await;
            }
        }
    }

    response.throttle_time_ms = quota.map_or(0, |quota| quota.charge(shard, peer, frame.len()));
    let reply = (request.acks != 0).then_some(&*response);
    // Only followers may take long, so the leader's own copy is waited for whatever the timeout.
    let deadline = needs_replicas
        .then(|| E::iteration_start() + Duration::from_millis(request.timeout_ms.max(0) as u64));
    outbox.push_gated::<ProduceRequest>(reply, header, gates.drain(..), storage_error, deadline);
    let unreported = failure.filter(|_| request.acks == 0);
    if place + blamed + request.topic_data.len() > KEPT_ELEMENTS {
        (*request, *response, *gates) = Default::default();
    }
    if decompression.is_abandoned(peer).await {
        // Its socket may hold many more such requests.
        return Err(Close::Abandoned);
    }
    unreported.map_or(Ok(()), |code| Err(Close::Unacknowledged(code)))
}

/// With many partitions, most of an append's time goes to waiting for the memory of a log that has left the CPU's
/// cache. Asking for the next few logs together lets those waits overlap.
fn prefetch_logs<E: Env>(hosted: &LocalTopic<E>, partitions: &[ProducePartition], frame: &[u8]) {
    let with_logs = || {
        partitions.iter().take(PREFETCHED_PARTITIONS).filter_map(|partition| {
            Some((
                partition,
                hosted.replicas().get(partition.index as usize)?.as_ref()?.log_even_if_offline()?,
            ))
        })
    };
    with_logs().for_each(|(_, log)| prefetch(&**log));
    for (partition, log) in with_logs() {
        let batch = partition.records.in_frame(frame);
        if let Ok(Some(header)) = Header::parse(batch) {
            log.prefetch_for_append(header.producer_id, batch.len());
        }
    }
}

/// Finds a topic, by `id` if there is one, unless the request can write to none or clients may not write to it.
#[inline]
fn writable<E: Env>(
    shard: &Shard<E>,
    name: &str,
    id: Option<Uuid>,
    acks: i16,
    version: i16,
) -> Result<Rc<LocalTopic<E>>, ErrorCode> {
    let hosted = match (version, acks, id) {
        (..FIRST_VERSION, ..) => Err(ErrorCode::UNSUPPORTED_VERSION),
        (_, ..-1 | 2.., _) => Err(ErrorCode::INVALID_REQUIRED_ACKS),
        (.., Some(id)) => shard.replicas.topics().with_id(id),
        _ => shard.replicas.topics().named(name),
    }?;
    if hosted.topic.is_internal() { Err(ErrorCode::INVALID_TOPIC_EXCEPTION) } else { Ok(hosted) }
}

/// The request that a batch came in.
struct Sender<'a, E: Env> {
    peer: &'a Peer<E>,
    version: i16,
    decompression: &'a mut Decompression,
}

/// Returns the header as it is stored.
async fn append<E: Env>(
    shard: &Shard<E>,
    leader: &OnlineReplica<E>,
    topic_traffic: Option<&Traffic>,
    batch: &[u8],
    admission: Option<Result<VerificationGuard, ErrorCode>>,
    Sender { peer, version, decompression }: Sender<'_, E>,
) -> Result<Header, ApiError> {
    let log = &leader.log;
    let settings = log.settings();
    check_size(batch.len(), &settings)?;
    let header = check_envelope(batch)?;
    let unnamed = || {
        ErrorCode::INVALID_TXN_STATE
            .because("a request's transactional batches need its transactional id, and one producer")
    };
    let admission = header
        .is_transactional()
        .then(|| admission.ok_or_else(unnamed)?.map_err(explain_verification_error))
        .transpose()?;
    let codec = header.compression()?;
    if codec == Compression::Zstd && version < FIRST_WITH_ZSTD {
        return Err(ErrorCode::UNSUPPORTED_COMPRESSION_TYPE.because("zstd needs Produce version 7 or later"));
    }
    let rules = rules(&settings, E::wall_ms());
    let body = &batch[Header::LEN..];
    let wanted = settings.compression.filter(|wanted| *wanted != codec);
    let (header, recompressed) = if codec == Compression::None && wanted.is_none() {
        (check_records(header, batch, body, &rules)?, None)
    } else {
        decompression.check(peer).await?;
        let check = move |header, batch: &[u8], records: &[u8]| {
            let checked = check_records(header, batch, records, &rules).and_then(|header| match wanted {
                Some(wanted) => {
                    recompress(header, records, wanted).map(|(header, body)| (header, Some(body)))
                }
                None => Ok((header, None)),
            });
            Ok((records.len(), checked))
        };
        let outcome = match wanted {
            Some(_) => Box::pin(shard.storage.with_records_heavy(header, batch, check)).await,
            None => shard.storage.with_records(header, batch, check).await,
        };
        // A codec that fails does not say how far it got.
        decompression.spend(outcome.as_ref().map_or(shard.config.settings.max_decompressed_bytes, |it| it.0));
        let (header, recompressed) = outcome?.1?;
        check_size(header.size_bytes, &settings)?;
        (header, recompressed)
    };
    if log.would_copy(body.len()) {
        Box::pin(log.catch_up()).await;
    }
    if let Some(admission) = admission {
        admission
            .check(log, (header.producer_id, header.producer_epoch))
            .map_err(explain_verification_error)?;
        check_first_sequence(log, &header, version)?;
    }
    let end = log.end_offset();
    let base_offset = leader.append(header, recompressed.as_deref().unwrap_or(body))?;
    // A retry gets an earlier offset, and is not stored again.
    if base_offset == end {
        for traffic in topic_traffic.into_iter().chain([&shard.meters.traffic]) {
            traffic.produced.add(header.record_count as usize, batch.len());
        }
    }
    Ok(Header { base_offset, ..header })
}

/// Clients tell the records that are at fault from those that only shared their batch.
async fn blame<E: Env>(shard: &Shard<E>, log: &Log<E>, batch: &[u8], limit: usize) -> Vec<RecordError> {
    let (Ok(header), rules) = (check_envelope(batch), rules(&log.settings(), E::wall_ms())) else {
        return Vec::new();
    };
    let find = move |header, _: &[u8], records: &[u8]| Ok(faulty_records(&header, records, &rules, limit));
    let faults = shard.storage.with_records(header, batch, find).await.unwrap_or_default();
    let named = |(batch_index, fault): (i32, BatchError)| RecordError {
        batch_index,
        batch_index_error_message: Some(fault.to_string()),
    };
    faults.into_iter().map(named).collect()
}

fn check_size(batch_bytes: usize, settings: &TopicSettings) -> Result<(), ApiError> {
    let limit = settings.max_message_bytes;
    if batch_bytes > limit {
        let reason =
            format!("the batch has {batch_bytes} bytes, and the topic's max.message.bytes is {limit}");
        return Err(ErrorCode::MESSAGE_TOO_LARGE.because(reason));
    }
    Ok(())
}

fn rules(settings: &TopicSettings, now_ms: i64) -> RecordRules {
    if settings.stamps_append_time {
        return RecordRules {
            needs_keys: settings.compacts,
            append_time_ms: Some(now_ms),
            ..RecordRules::default()
        };
    }
    RecordRules {
        needs_keys: settings.compacts,
        earliest_ms: now_ms.saturating_sub(settings.max_timestamp_lag_ms),
        latest_ms: now_ms.saturating_add(settings.max_timestamp_lead_ms),
        append_time_ms: None,
    }
}
