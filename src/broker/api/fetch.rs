//! Fetch: finds each partition's range, waits if there is too little, and sends it from the files.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::fetch_source::{divergence, log_for, nearer_replica, readable};
use super::{Close, add_endpoint};
use crate::broker::replicas::Refusal;
use crate::broker::session::{ELEMENT_BYTES, FREE_BYTES, Frame, Outbox, Peer, Quota, Rights, decode};
use crate::broker::state::{CachedPartition, FetchPlan, SentOffsets, Shard, TopicKey, Traffic};
use crate::protocol::ids::{BrokerId, Offset, Uuid};
use crate::protocol::wire::{
    AbortedTransaction, DivergingEpoch, ErrorCode, FetchPartition, FetchRequest, FetchResponse,
    FetchedPartition, FetchedTopic, READ_COMMITTED, Records, encode_response,
};
use crate::runtime::env::{Env, Stream, Subscription, race};
use crate::security::quotas::QuotaKind;
use crate::storage::log::{Log, Slice};

const FIRST_WITH_STORAGE_ERROR: i16 = 6;
const FIRST_WITH_TOPIC_IDS: i16 = 13;
const OPEN_SESSION: i32 = 0;
const NO_SESSION: i32 = -1;
/// No topic has a longer name, and a session must not be made to hold one.
const MAX_NAME_BYTES: usize = 255;
/// A partition that the session names, and not the request, is in the reply only when it has news.
const SESSION_PARTITION_BYTES: usize = ELEMENT_BYTES / 2;
/// What a connection may keep from one fetch for the next.
const KEPT_BYTES: usize = 2 * FREE_BYTES;
/// A large fetch waits no longer than this while other requests need its memory.
const WAIT_IN_SHORTAGE: Duration = Duration::from_millis(100);

/// A partition that the reply will name.
struct Outcome<E: Env> {
    /// Its place in the plan.
    place: usize,
    answer: FetchedPartition,
    slice: Option<Slice<E>>,
    /// Its topic's, if there is a slice.
    traffic: Option<Rc<Traffic>>,
}

/// Kept from one request to the next, so that they allocate nothing.
pub struct FetchState<E: Env> {
    request: FetchRequest,
    response: FetchResponse,
    spare_topics: Vec<FetchedTopic>,
    plan: FetchPlan,
    outcomes: Vec<Outcome<E>>,
    /// The first partition whose next batch did not fit. It leads the next fetch, where any size fits.
    passed_over: Option<usize>,
    /// Each log that was looked at, with its high watermark then.
    watched: Vec<(Rc<Log<E>>, Offset)>,
    subscriptions: Vec<Subscription>,
    has_met_quota: bool,
}

impl<E: Env> Default for FetchState<E> {
    fn default() -> Self {
        let (request, response, spare_topics, plan, outcomes, watched, subscriptions) = Default::default();
        Self {
            request,
            response,
            spare_topics,
            plan,
            outcomes,
            passed_over: None,
            watched,
            subscriptions,
            has_met_quota: false,
        }
    }
}

pub async fn fetch<E: Env>(
    shard: &Shard<E>,
    frame: Frame<'_>,
    state: &mut FetchState<E>,
    outbox: &mut Outbox<'_, E>,
) -> Result<(), Close> {
    let header = frame.header;
    let peer = outbox.peer;
    decode(shard, peer, header, &frame.bytes, &mut state.request).await?;
    let rights = Rights::of(shard, peer);
    let quota = Quota::of(shard, peer, QuotaKind::Fetch, &frame.bytes)?;
    drop(frame);
    let in_session = shard.fetch_sessions.borrow().partition_count(state.request.session_id);
    peer.add_charge(shard, in_session * SESSION_PARTITION_BYTES).await?;
    if let Some(quota) = &quota {
        let burst_bytes = i32::try_from(quota.burst_bytes()).unwrap_or(i32::MAX);
        state.request.max_bytes = state.request.max_bytes.min(burst_bytes);
        state.request.min_bytes = state.request.min_bytes.min(burst_bytes);
        if !std::mem::replace(&mut state.has_met_quota, true) {
            Box::pin(quota.wait_out_debt(shard, peer, 0)).await?;
        }
    }
    let now = E::now();
    let session = match state.start(shard, header.version >= FIRST_WITH_TOPIC_IDS, now) {
        Ok(session) => session,
        Err(error_code) => {
            outbox.push::<FetchRequest>(&FetchResponse { error_code, ..Default::default() }, header);
            return Ok(());
        }
    };
    let deadline = now + Duration::from_millis(state.request.max_wait_ms.max(0) as u64);
    let mut may_wait = deadline > now;
    while !state.look(shard, peer, &rights, header.version).await && may_wait {
        may_wait = state.wait(shard, peer, now, deadline).await;
    }
    state.watched.clear();
    state.compose(shard, peer);
    let record_bytes = || state.outcomes.iter().map(|outcome| outcome.answer.records.len).sum();
    state.response.throttle_time_ms = quota.map_or(0, |quota| quota.charge(shard, peer, record_bytes()));
    let lives = |id: &i32| shard.fetch_sessions.borrow_mut().put_back(*id, std::mem::take(&mut state.plan));
    state.response.session_id = session.filter(lives).unwrap_or(0);

    // From here on it is the client that sets the pace.
    peer.pace.is_excused.set(false);
    let slices = state.outcomes.iter().map(|outcome| outcome.slice.as_ref());
    let sent = outbox
        .send_with_records(
            |out, marks| encode_response::<FetchRequest>(&state.response, header, out, marks),
            slices,
        )
        .await;
    state.outcomes.clear();
    sent
}

impl<E: Env> FetchState<E> {
    /// Whether it may be kept for the next fetch, when no request is charged for it.
    pub fn is_small(&self) -> bool {
        fn room<T>(items: &Vec<T>) -> usize {
            items.capacity() * size_of::<T>()
        }
        let FetchRequest { topics, forgotten_topics_data: forgotten, .. } = &self.request;
        let answered = self.response.responses.iter().chain(&self.spare_topics);
        let nested = (topics.iter().map(|it| it.topic.capacity() + room(&it.partitions)))
            .chain(forgotten.iter().map(|it| it.topic.capacity() + room(&it.partitions)))
            .chain(answered.map(|it| it.topic.capacity() + room(&it.partitions)));
        let outer = [
            room(topics) + room(forgotten) + room(&self.response.responses) + room(&self.spare_topics),
            room(&self.outcomes) + room(&self.watched) + room(&self.subscriptions),
            self.plan.partitions.capacity() * size_of::<((TopicKey, i32), CachedPartition)>(),
        ];
        nested.chain(outer).sum::<usize>() <= KEPT_BYTES
    }

    /// Brings the plan up to date with the request, and returns its session if it has one.
    fn start(&mut self, shard: &Shard<E>, by_id: bool, now: Instant) -> Result<Option<i32>, ErrorCode> {
        let FetchRequest { session_id, session_epoch, topics, forgotten_topics_data, .. } = &self.request;
        let mut sessions = shard.fetch_sessions.borrow_mut();
        let is_incremental = ![OPEN_SESSION, NO_SESSION].contains(session_epoch);
        if is_incremental {
            self.plan = sessions.take(*session_id, *session_epoch, by_id, now)?;
        } else {
            sessions.close(*session_id);
            self.plan.partitions.clear();
            self.plan.first_index = 0;
        }
        let key = |name: &str, id: Uuid| match by_id {
            true => TopicKey::Id(id),
            false => TopicKey::Name(match shard.replicas.topics().named(name) {
                Ok(hosted) => hosted.topic.name.clone(),
                Err(_) => name[..name.floor_char_boundary(MAX_NAME_BYTES)].into(),
            }),
        };
        for topic in topics {
            let key = key(&topic.topic, topic.topic_id);
            for request in &topic.partitions {
                let wanted = self.plan.partitions.entry((key.clone(), request.partition));
                wanted
                    .or_insert(CachedPartition {
                        request: FetchPartition::default(),
                        last_sent_offsets: None,
                    })
                    .request = request.clone();
            }
        }
        if is_incremental {
            for topic in forgotten_topics_data {
                let key = key(&topic.topic, topic.topic_id);
                for &index in &topic.partitions {
                    self.plan.partitions.swap_remove(&(key.clone(), index));
                }
            }
            return Ok(Some(*session_id));
        }
        let wants_session = *session_epoch == OPEN_SESSION;
        Ok(wants_session.then(|| sessions.open(self.plan.partitions.len(), by_id, now, E::random)).flatten())
    }

    /// Works out the reply as things stand, and says whether it should go without waiting.
    async fn look(&mut self, shard: &Shard<E>, peer: &Peer<E>, rights: &Rights<'_>, version: i16) -> bool {
        self.outcomes.clear();
        self.watched.clear();
        self.passed_over = None;
        let max_bytes = (self.request.max_bytes.max(0) as usize).min(shard.config.settings.max_fetch_bytes);
        let min_bytes = (self.request.min_bytes.max(0) as usize).min(shard.config.settings.max_fetch_bytes);
        let count = self.plan.partitions.len();
        let mut taken_bytes = 0;
        let mut available_bytes = 0usize;
        let mut is_urgent = count == 0;
        let reads_committed = self.request.isolation_level == READ_COMMITTED;
        let mut topic: Option<(&TopicKey, _)> = None;
        for step in 0..count {
            let place = (self.plan.first_index + step) % count;
            let Some(((key, index), wanted)) = self.plan.partitions.get_index(place) else { break };
            topic.take_if(|(known, _)| *known != key);
            let (_, hosted) = topic.get_or_insert_with(|| (key, readable(shard, rights, key)));
            let mut answer = FetchedPartition {
                partition_index: *index,
                high_watermark: Offset::NONE,
                aborted_transactions: reads_committed.then(Vec::new),
                ..Default::default()
            };
            let found = async {
                let hosted = hosted.as_ref().map_err(|&code| code)?;
                let log = log_for(shard, hosted, &wanted.request, version)?;
                self.watched.push((log.clone(), log.high_watermark()));
                let found = if let Some(diverging) = divergence(&log, &wanted.request)? {
                    (answer.diverging_epoch, answer.aborted_transactions, is_urgent) =
                        (diverging, None, true);
                    None
                } else if let Some(nearer) =
                    nearer_replica(shard, peer, hosted, &wanted.request, &self.request.rack_id)
                {
                    (answer.preferred_read_replica, is_urgent) = (nearer, true);
                    None
                } else {
                    let limit = max_bytes
                        .saturating_sub(taken_bytes)
                        .min(wanted.request.partition_max_bytes.max(0) as usize);
                    let offset = wanted.request.fetch_offset;
                    let at_least_one = taken_bytes == 0;
                    let (found, readable_below) = if reads_committed {
                        let (found, aborted) = log
                            .read_committed(offset, limit, at_least_one)
                            .await
                            .map_err(|error| error.code())?;
                        let named = aborted.iter().map(|it| AbortedTransaction {
                            producer_id: it.producer_id,
                            first_offset: it.first_offset,
                        });
                        answer.aborted_transactions = Some(named.collect());
                        (found, log.last_stable_offset())
                    } else {
                        (
                            log.read(offset, limit, at_least_one).await.map_err(|error| error.code())?,
                            log.high_watermark(),
                        )
                    };
                    available_bytes = available_bytes.saturating_add(found.available_bytes);
                    if found.slice.is_none() && offset < readable_below {
                        self.passed_over.get_or_insert(place);
                    }
                    found.slice
                };
                (answer.high_watermark, answer.last_stable_offset) =
                    (log.high_watermark(), log.last_stable_offset());
                answer.log_start_offset = log.start_offset();
                Ok::<_, Refusal>(found)
            };
            let slice = found.await.unwrap_or_else(|Refusal { code, leader }| {
                let is_too_new = code == ErrorCode::KAFKA_STORAGE_ERROR && version < FIRST_WITH_STORAGE_ERROR;
                answer.error_code = if is_too_new { ErrorCode::NOT_LEADER_OR_FOLLOWER } else { code };
                (answer.current_leader, is_urgent) = (leader, true);
                None
            });
            answer.records = Records::hole(slice.as_ref().map_or(0, |slice| slice.len));
            taken_bytes += answer.records.len;
            let is_news = wanted.last_sent_offsets
                != Some(SentOffsets {
                    high_watermark: answer.high_watermark,
                    log_start_offset: answer.log_start_offset,
                });
            let redirects = answer.diverging_epoch != DivergingEpoch::default()
                || answer.preferred_read_replica != BrokerId::NONE;
            if is_news || slice.is_some() || redirects {
                let traffic = hosted.as_ref().ok().filter(|_| slice.is_some()).map(|it| it.traffic.clone());
                self.outcomes.push(Outcome { place, answer, slice, traffic });
            }
            if step % 64 == 63 {
                E::yield_if_needed().await;
            }
        }
        is_urgent || available_bytes >= min_bytes
    }

    /// Waits for an append to any watched log. It says whether there is time to wait once more.
    async fn wait(&mut self, shard: &Shard<E>, peer: &Peer<E>, began: Instant, deadline: Instant) -> bool {
        peer.active_until.set(deadline);
        // They are worked out anew afterwards, and their aborted transactions are not charged for.
        self.outcomes.clear();
        let lease_alarms = shard.replicas.lease_alarms.get();
        let appended = poll_fn(|cx| {
            if shard.replicas.lease_alarms.get() != lease_alarms {
                return Poll::Ready(true);
            }
            if shard.lifecycle.is_stopping() || peer.stream.poll_hangup(cx).is_ready() {
                return Poll::Ready(false);
            }
            if self.watched.iter().any(|(log, seen)| log.high_watermark() != *seen || !log.is_online()) {
                return Poll::Ready(true);
            }
            if self.subscriptions.is_empty() {
                self.subscriptions
                    .extend(self.watched.iter().map(|(log, _)| log.progress().subscribe(cx.waker())));
            }
            Poll::Pending
        });
        let is_in_the_way = async {
            if peer.charge.bytes() == 0 {
                std::future::pending::<()>().await;
            }
            shard.clients.shortage.until(|| shard.clients.are_answers_waiting()).await;
            E::sleep_until(began + WAIT_IN_SHORTAGE).await;
        };
        let appended = race(appended, race(E::sleep_until(deadline), is_in_the_way)).await;
        self.subscriptions.clear();
        peer.timing.began.set(E::now());
        appended == Some(true) && peer.timing.began.get() < deadline
    }

    /// Turns the outcomes into the response, and notes in the plan what it tells.
    fn compose(&mut self, shard: &Shard<E>, peer: &Peer<E>) {
        let FetchResponse { responses, node_endpoints, .. } = &mut self.response;
        self.spare_topics.append(responses);
        node_endpoints.clear();
        let mut current = None;
        for Outcome { place, answer, slice, traffic } in &self.outcomes {
            let Some(((key, _), wanted)) = self.plan.partitions.get_index_mut(*place) else { continue };
            wanted.last_sent_offsets = (!answer.error_code.is_error()).then_some(SentOffsets {
                high_watermark: answer.high_watermark,
                log_start_offset: answer.log_start_offset,
            });
            if let Some((slice, traffic)) = slice.as_ref().zip(traffic.as_ref()) {
                self.plan.first_index = place + 1;
                let records = (slice.next_offset - wanted.request.fetch_offset).max(0) as usize;
                traffic.fetched.add(records, slice.len);
                shard.meters.traffic.fetched.add(records, slice.len);
            }
            add_endpoint(shard, peer, &answer.current_leader, node_endpoints);
            if current.as_ref() != Some(key) {
                current = Some(key.clone());
                let mut topic = self.spare_topics.pop().unwrap_or_default();
                topic.partitions.clear();
                match key {
                    TopicKey::Id(id) => topic.topic_id = *id,
                    TopicKey::Name(name) => name.as_ref().clone_into(&mut topic.topic),
                }
                responses.push(topic);
            }
            responses.last_mut().into_iter().for_each(|topic| topic.partitions.push(answer.clone()));
        }
        self.plan.first_index = self.passed_over.unwrap_or(self.plan.first_index);
    }
}
