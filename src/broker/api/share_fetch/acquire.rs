//! Acquires the records for one ShareFetch request, and waits if there are none. This is the job of Kafka's
//! `DelayedShareFetch`.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use super::response::ResponseBuilder;
use crate::broker::api::share_member::{Failure, Member};
use crate::broker::session::ClientSession;
use crate::broker::share::{BatchRead, Place, SharePartition, ShareSettings, log_batches, read_batches};
use crate::config::OffsetReset;
use crate::coordinator::share::Demand;
use crate::protocol::ids::{Offset, TopicIdPartition};
use crate::protocol::wire::share_acquire_mode::BATCH_OPTIMIZED;
use crate::protocol::wire::{AcquiredRecords, ErrorCode, ShareFetchRequest};
use crate::runtime::env::{Env, Subscription};
use crate::storage::log::{ListingOptions, Slice};
use crate::storage::remote::Miss;

/// How often one pass reads a partition again after it has found only markers, aborted records or gaps. The other
/// partitions and the deadline then get their turn.
const MAX_READS_PER_PASS: usize = 64;
/// A response takes no further partition once it has this many ranges of acquired records.
const MAX_ACQUIRED_RANGES: usize = 4096;

/// What a fetch could do in a partition at one moment. A change of this ends the fetch's wait.
#[derive(Default, PartialEq)]
enum Prospect {
    #[default]
    Nothing,
    /// The group's start offset has to be chosen.
    Start,
    /// Records are available from the first offset on. The second is the high watermark, which matters for `min_bytes`.
    Read(Offset, Offset),
    /// The partition has to be looked up again.
    Outdated,
}

/// One partition of the share session.
struct Source<E: Env> {
    key: TopicIdPartition,
    place: Option<Place<E>>,
    /// The prospect when the last pass began.
    seen: Prospect,
    download: Option<(Rc<Miss>, Subscription)>,
    /// An error that does not end the wait, because clients would retry it without a pause.
    delayed_failure: Option<Failure>,
}

impl<E: Env> Source<E> {
    fn new(key: TopicIdPartition) -> Self {
        Self {
            key,
            place: None,
            seen: Prospect::Nothing,
            download: None,
            delayed_failure: None,
        }
    }

    fn prospect(&self, settings: &ShareSettings) -> Prospect {
        let Some(place) = &self.place else {
            return Prospect::Nothing;
        };
        let partition = &place.partition;
        if !partition.is_current() {
            Prospect::Outdated
        } else if place.is_behind_others() || !partition.may_acquire() {
            Prospect::Nothing
        } else if !partition.is_started() {
            Prospect::Start
        } else {
            let high_watermark = partition.leader.log.high_watermark();
            (partition.offsets_to_read(1, settings)).map_or(Prospect::Nothing, |next| {
                Prospect::Read(next.start, high_watermark)
            })
        }
    }

    fn has_changed(&self, settings: &ShareSettings) -> bool {
        let prospect = self.prospect(settings);
        (prospect != Prospect::Nothing && prospect != self.seen)
            || self.download.as_ref().is_some_and(|(miss, _)| miss.is_finished())
    }
}

pub(super) struct Acquirer<'a, E: Env> {
    member: &'a Member<'a, E>,
    client: &'a ClientSession<E>,
    request: &'a ShareFetchRequest,
    waker: Waker,
    acquired_records: i64,
    acquired_bytes: usize,
    acquired_ranges: usize,
}

impl<'a, E: Env> Acquirer<'a, E> {
    pub async fn new(
        member: &'a Member<'a, E>,
        client: &'a ClientSession<E>,
        request: &'a ShareFetchRequest,
    ) -> Self {
        Self {
            member,
            client,
            request,
            waker: poll_fn(|cx| Poll::Ready(cx.waker().clone())).await,
            acquired_records: 0,
            acquired_bytes: 0,
            acquired_ranges: 0,
        }
    }

    /// Makes passes over the session's partitions until one has records or an error, or the time is up.
    pub async fn run(mut self, start: Instant, deadline: Instant, builder: &mut ResponseBuilder<E>) {
        let Member { shard, settings, .. } = self.member;
        let mut sources = self.member.session.partitions_in_turn(Source::new);
        let mut may_wait = deadline > start && self.request.min_bytes > 0 && !sources.is_empty();
        while !self.pass(&mut sources, may_wait, builder).await && may_wait {
            let has_changed = |_: &mut Context<'_>| sources.iter().any(|source| source.has_changed(settings));
            may_wait = self.client.long_poll(shard, start, deadline, has_changed).await;
            // Records that went to a client that has left would lose one of their deliveries.
            if self.client.has_hung_up().await || self.member.session.is_closed() {
                break;
            }
        }
        for source in sources {
            if let Some(failure) = source.delayed_failure {
                builder.add_failure(source.key, failure);
            }
        }
    }

    /// Tries each partition once, and returns whether the response should be sent now.
    async fn pass(
        &mut self,
        sources: &mut [Source<E>],
        may_wait: bool,
        builder: &mut ResponseBuilder<E>,
    ) -> bool {
        let mut has_failed = false;
        for source in sources.iter_mut() {
            if let Err(failure) = self.join_queue(source).await {
                source.place = None;
                builder.add_failure(source.key, failure);
                has_failed = true;
            }
            source.seen = source.prospect(&self.member.settings);
            E::yield_if_needed().await;
        }
        if may_wait && !has_failed && self.step_aside_if_short(sources).await {
            return false;
        }
        for source in sources {
            if self.is_full() {
                break;
            }
            match self.acquire(source).await {
                Ok(Some((acquired, slice))) => builder.add_records(source.key, acquired, slice),
                Ok(None) => {}
                Err(failure) => {
                    builder.add_failure(source.key, failure);
                    has_failed = true;
                }
            }
            E::yield_if_needed().await;
        }
        has_failed || self.acquired_records > 0
    }

    /// Looks the partition up, and takes a place in its queue unless the fetch has one. The group's first fetch also
    /// chooses its start offset.
    async fn join_queue(&self, source: &mut Source<E>) -> Result<(), Failure> {
        source.download = None;
        source.delayed_failure = None;
        let Some(partition) = self.member.find(source.key)? else {
            source.place = None;
            source.delayed_failure = Some(Failure::not_assigned());
            return Ok(());
        };
        source
            .place
            .take_if(|place| place.has_stepped_aside() || !Rc::ptr_eq(&place.partition, &partition));
        let place = (source.place).get_or_insert_with(|| Place::take(partition.clone(), &self.waker));
        if !partition.is_started() && place.has_turn() {
            let start = Box::pin(self.choose_start(&partition)).await?;
            self.member.shard.shares.start(&partition, start)?;
        }
        Ok(())
    }

    /// Applies `share.auto.offset.reset`.
    async fn choose_start(&self, partition: &SharePartition<E>) -> Result<Offset, ErrorCode> {
        let log = &partition.leader.log;
        let age_ms = match self.member.settings.offset_reset {
            // Kafka takes the log's end at this moment, and so skips the records that have come since the assignment.
            OffsetReset::Latest => return Ok(partition.start_offset()),
            OffsetReset::Earliest => return Ok(log.start_offset()),
            OffsetReset::ByDuration { ms } => ms,
        };
        let timestamp_ms = E::wall_ms().saturating_sub(age_ms).max(0);
        let end = log.high_watermark();
        let found = match &self.member.shard.remote_reader {
            Some(reader) => reader.offset_for_timestamp(log, timestamp_ms).await?,
            None if log.is_remote(log.start_offset()) => return Err(ErrorCode::KAFKA_STORAGE_ERROR),
            None => (log.offset_for_timestamp(timestamp_ms).await).map_err(|error| error.code())?,
        };
        Ok(found.map_or(end, |(offset, _)| offset.min(end)))
    }

    /// Returns whether the logs have less than the request's `min_bytes` from the next available records on. The fetch
    /// then steps aside wherever records are available, since other fetches may be content with those.
    ///
    /// Partitions in which it is not the fetch's turn count too. Several fetches that are short of bytes could otherwise
    /// pass the turns around without end.
    async fn step_aside_if_short(&self, sources: &mut [Source<E>]) -> bool {
        let mut missing_bytes = self.clamp_size(self.request.min_bytes);
        if missing_bytes <= 1 {
            return false;
        }
        let mut too_short = Vec::new();
        for Source { place, seen, .. } in sources {
            let Some(place) = place else { continue };
            let Some(offsets) = place.partition.offsets_to_read(1, &self.member.settings) else {
                continue;
            };
            let log = &place.partition.leader.log;
            if offsets.start < log.local_start_offset() {
                return false;
            }
            let prospect = Prospect::Read(offsets.start, log.high_watermark());
            // The next step finds the same error again, and reports it.
            let read = Box::pin(log.read(offsets.start, missing_bytes, true)).await;
            missing_bytes =
                missing_bytes.saturating_sub(read.map_or(usize::MAX, |read| read.available_bytes));
            if missing_bytes == 0 {
                return false;
            }
            too_short.push((place, seen, prospect));
        }
        for (place, seen, prospect) in too_short {
            place.step_aside(&self.waker);
            *seen = prospect;
        }
        true
    }

    /// Acquires records in one partition, and returns them with their batches.
    async fn acquire(
        &mut self,
        source: &mut Source<E>,
    ) -> Result<Option<(Vec<AcquiredRecords>, Slice<E>)>, Failure> {
        let Member {
            shard,
            session,
            settings,
            ..
        } = self.member;
        let Some(place) = &source.place else {
            return Ok(None);
        };
        let partition = &place.partition;
        let log = &partition.leader.log;
        let demand = Demand {
            max_records: i64::from(self.request.max_records) - self.acquired_records,
            takes_whole_batches: self.request.share_acquire_mode == BATCH_OPTIMIZED,
        };
        let options = ListingOptions {
            max_bytes: self
                .clamp_size(self.request.max_bytes)
                .saturating_sub(self.acquired_bytes),
            at_least_one: self.acquired_bytes == 0,
            lists_aborted: settings.reads_committed,
        };
        for _ in 0..MAX_READS_PER_PASS {
            let offsets = place
                .has_turn()
                .then(|| partition.offsets_to_read(demand.max_records, settings));
            let Some(offsets) = offsets.flatten() else {
                break;
            };
            if offsets.start < log.start_offset() {
                (shard.shares).update(partition, |deliveries| deliveries.skip_below(log.start_offset()))?;
                continue;
            }
            let mut listed = match read_batches(log, shard.remote_reader.as_ref(), offsets, options).await? {
                BatchRead::Found(listed) => listed,
                BatchRead::TooLarge => break,
                BatchRead::Missing(miss) => {
                    source.delayed_failure = miss
                        .is_failing(E::now())
                        .then(|| ErrorCode::KAFKA_STORAGE_ERROR.into());
                    let subscription = miss.finished().subscribe(&self.waker);
                    source.download = (!miss.is_finished()).then_some((miss, subscription));
                    break;
                }
            };
            // The read may have waited for the disk.
            if !place.has_turn() || session.is_closed() {
                break;
            }
            let batches = log_batches(&mut listed);
            let acquired = shard.shares.update(partition, |deliveries| {
                deliveries.acquire(&session.member, demand, &batches, E::now(), &settings.rules)
            })?;
            if let Some((first, last)) = acquired.first().zip(acquired.last()) {
                let slice = listed.into_slice_of(first.first_offset..last.last_offset + 1);
                self.count(partition, &acquired, slice.len);
                return Ok(Some((acquired, slice)));
            }
            E::yield_if_needed().await;
        }
        Ok(None)
    }

    /// Counts acquired records against the request's limits, and in the traffic metrics.
    fn count(&mut self, partition: &SharePartition<E>, acquired: &[AcquiredRecords], bytes: usize) {
        let records: i64 = acquired
            .iter()
            .map(|range| range.last_offset - range.first_offset + 1)
            .sum();
        self.acquired_records += records;
        self.acquired_bytes += bytes;
        self.acquired_ranges += acquired.len();
        let (shard, replica) = (self.member.shard, &partition.leader.replica);
        if let Ok(topic) = shard.replicas.topics().with_id(replica.key.topic_id) {
            topic.traffic.fetched.add(records as usize, bytes);
        }
        shard.meters.traffic.fetched.add(records as usize, bytes);
        shard.replicas.activity.count_fetch(replica, bytes);
    }

    fn is_full(&self) -> bool {
        self.acquired_records >= self.request.max_records.into()
            || self.acquired_ranges >= MAX_ACQUIRED_RANGES
    }

    /// Returns a size from the request, limited to between zero and the broker's `fetch.max.bytes`.
    fn clamp_size(&self, requested_bytes: i32) -> usize {
        (requested_bytes.max(0) as usize).min(self.member.shard.config.settings.max_fetch_bytes)
    }
}
