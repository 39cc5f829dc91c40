//! The follower's side of a connection, which sends replica fetches and appends or truncates as the leader responds.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::fetcher_manager::FetcherAssignment;
use super::messages::{FollowerMessage, LeaderMessage, RepairResponse, ReplicaFetch, ReplicaFetchResponse};
use super::repair::{MAX_REPAIRS_PER_FRAME, apply_repair, next_repair_request};
use super::{
    DEFERRAL, IDLE_TIMEOUT, KEEPALIVE_INTERVAL, MAX_PARTITIONS_PER_FRAME, Replication, wait_for_work,
};
use crate::broker::replicas::Replica;
use crate::broker::state::Purpose;
use crate::metadata::ProtocolVersion;
use crate::net::channel::Channel;
use crate::net::internode::{Link, MAX_FRAME_BYTES, PeerError};
use crate::protocol::ids::{Offset, TopicIdPartition};
use crate::protocol::wire::DivergingEpoch;
use crate::runtime::env::{Env, race};
use crate::storage::log::{Log, Storage};
use crate::util::fault_point::fault_point;

const RECONNECT_BACKOFF: Duration = Duration::from_millis(50);
/// The longer backoff after a failure that is logged, which keeps the warnings from flooding the log.
const BACKOFF_AFTER_WARNING: Duration = Duration::from_secs(1);
/// The fetcher takes no batches for a data directory whose write queues hold this many bytes, so a slow disk cannot
/// exhaust memory.
const MAX_QUEUED_BYTES: usize = 64 << 20;
const PARTITIONS_PER_YIELD: usize = 256;

/// A follower replica together with its open log.
struct Follower<E: Env> {
    replica: Rc<Replica<E>>,
    log: Rc<Log<E>>,
}

/// The latest replica fetch that was sent for a partition.
struct SentFetch {
    fetch: ReplicaFetch,
    /// Whether the leader has yet to answer the fetch.
    is_pending: bool,
}

/// The state of one connection to a leader.
struct Fetcher<'a, E: Env> {
    replication: &'a Replication<E>,
    assignment: &'a FetcherAssignment<E>,
    sent: BTreeMap<TopicIdPartition, SentFetch>,
    /// The partitions whose next fetch is put off, because they are throttled or the disk is full.
    deferred: BTreeSet<TopicIdPartition>,
}

/// Fetches from one leader until the assignment is empty, and connects again whenever the connection fails.
pub(super) async fn run_fetcher<E: Env>(replication: &Replication<E>, assignment: &FetcherAssignment<E>) {
    while !assignment.is_empty() {
        let dialling = replication.dialer.dial(assignment.leader, Purpose::ReplicaFetch);
        let outcome = match race(dialling, assignment.until_empty()).await {
            Some(Ok(stream)) => {
                let mut fetcher = Fetcher {
                    replication,
                    assignment,
                    sent: BTreeMap::new(),
                    deferred: BTreeSet::new(),
                };
                fetcher.run(&stream).await
            }
            Some(Err(error)) => Err(error),
            None => return,
        };
        let backoff = match outcome {
            Err(error) if !error.is_routine() => {
                tracing::warn!("cannot fetch from broker {}: {error}", assignment.leader);
                BACKOFF_AFTER_WARNING
            }
            _ => RECONNECT_BACKOFF,
        };
        race(E::sleep(backoff), assignment.until_empty()).await;
    }
}

impl<E: Env> Fetcher<'_, E> {
    /// Sends fetches and applies their responses, until the connection fails or the assignment is empty.
    async fn run(&mut self, stream: &Channel<E>) -> Result<(), PeerError> {
        let replication = self.replication;
        let assignment = self.assignment;
        let mut link = Link::<E>::new(stream, &replication.buffers, MAX_FRAME_BYTES);
        let mut last_received_at = E::now();
        let mut keepalive_at = E::now();
        let mut deferred_until = None::<Instant>;
        while !assignment.is_empty() {
            let now = E::now();
            if now >= keepalive_at {
                keepalive_at = now + KEEPALIVE_INTERVAL;
                link.queue(&self.keepalive());
                // Retention and compaction change a log's offsets without marking the partition as dirty, so every
                // partition is checked at each keepalive.
                assignment
                    .replicas
                    .borrow()
                    .keys()
                    .for_each(|key| assignment.dirty.add(*key));
            }
            if deferred_until.take_if(|until| *until <= now).is_some() {
                std::mem::take(&mut self.deferred)
                    .into_iter()
                    .for_each(|key| assignment.dirty.add(key));
            }
            self.send_fetches(&mut link).await;
            if !self.deferred.is_empty() {
                deferred_until.get_or_insert(now + DEFERRAL);
            }
            let deadline = deferred_until.map_or(keepalive_at, |until| until.min(keepalive_at));
            let has_input =
                wait_for_work(&mut link, &assignment.dirty, || assignment.is_empty(), deadline).await?;
            if has_input {
                self.handle_input(&mut link).await?;
                last_received_at = E::now();
            } else if E::now() > last_received_at + IDLE_TIMEOUT {
                return Err(PeerError::timed_out());
            }
            E::yield_if_needed().await;
        }
        Ok(())
    }

    /// Applies the frames that have arrived, and then waits until the write queues can take more.
    async fn handle_input(&mut self, link: &mut Link<'_, E>) -> Result<(), PeerError> {
        while let Some((LeaderMessage { responses, repairs }, frame)) = link.next_message()? {
            for response in &responses {
                self.handle_response(response, frame).await?;
            }
            for repair in &repairs {
                Box::pin(self.handle_repair(repair, link)).await;
            }
        }
        let storages = &self.replication.replicas.disks.storages;
        while storages.iter().all(|storage| is_backlogged(storage)) && !self.assignment.is_empty() {
            E::sleep(Duration::from_millis(1)).await;
        }
        Ok(())
    }

    /// Returns the partition's replica, if its log is open and it still follows this fetcher's leader.
    fn follower(&self, key: TopicIdPartition) -> Option<Follower<E>> {
        let replica = self.assignment.replicas.borrow().get(&key)?.clone();
        let log = replica
            .log()
            .filter(|_| replica.state().leader_broker() == self.assignment.leader)?;
        Some(Follower { replica, log })
    }

    /// Returns a keepalive message, which also requests repairs for some of the damaged logs.
    ///
    /// The logs are chosen from a random starting point. A leader does not answer for a range that is damaged in its
    /// own log too, so always choosing the same logs could block the repair of all the others.
    fn keepalive(&self) -> FollowerMessage {
        let mut repairs = Vec::new();
        if self.replication.storage.damage_stats.damaged_ranges.get() > 0 {
            let replicas = self.assignment.replicas.borrow();
            let followers = replicas.keys().filter_map(|key| self.follower(*key));
            repairs.extend(
                followers.filter_map(|follower| next_repair_request(&follower.replica, &follower.log)),
            );
            let first = E::random() as usize % repairs.len().max(1);
            repairs.rotate_left(first);
            repairs.truncate(MAX_REPAIRS_PER_FRAME);
        }
        FollowerMessage {
            repairs,
            ..FollowerMessage::default()
        }
    }

    /// Applies a repair, and requests the log's next one at once if this one has helped.
    async fn handle_repair(&self, repair: &RepairResponse, link: &mut Link<'_, E>) {
        let Some(Follower { replica, log }) = self.follower(repair.request.key) else {
            return;
        };
        if apply_repair(&replica, &log, repair).await {
            let repairs = Vec::from_iter(next_repair_request(&replica, &log));
            link.queue(&FollowerMessage {
                repairs,
                ..FollowerMessage::default()
            });
        }
    }

    /// Queues a fetch for each dirty partition that needs one, and withdraws those that are no longer followed.
    async fn send_fetches(&mut self, link: &mut Link<'_, E>) {
        let mut message = FollowerMessage::default();
        for (position, key) in self.assignment.dirty.take().into_iter().enumerate() {
            if fault_point!(TruncatesToHighWatermark)
                && !self.sent.contains_key(&key)
                && let Some(Follower { replica, log }) = self.follower(key)
                && log.high_watermark() < log.end_offset()
            {
                let epoch = replica.state().leader_epoch;
                replica
                    .replace_log((&log, epoch), async |log| {
                        log.truncate(log.high_watermark()).await
                    })
                    .await;
            }
            match self.follower(key) {
                Some(follower) => message.fetches.extend(self.next_fetch(&follower)),
                None => message
                    .forgotten
                    .extend(self.sent.remove(&key).map(|sent| sent.fetch.key)),
            }
            if message.fetches.len() + message.forgotten.len() >= MAX_PARTITIONS_PER_FRAME {
                link.queue(&std::mem::take(&mut message));
            }
            if (position + 1) % PARTITIONS_PER_YIELD == 0 {
                E::yield_if_needed().await;
            }
        }
        if message != FollowerMessage::default() {
            link.queue(&message);
        }
    }

    /// Returns the fetch to send for a partition now, if any, and records it as pending.
    fn next_fetch(&mut self, Follower { replica, log }: &Follower<E>) -> Option<ReplicaFetch> {
        replica.subscribe(&self.assignment.dirty);
        let fetch = ReplicaFetch {
            key: replica.key,
            leader_epoch: replica.state().leader_epoch,
            last_epoch: log.last_epoch(),
            end: log.end_offset(),
            start: log.start_offset(),
            compacted_below: log.compacted_below(),
            share_version: log.share_version(),
            // Queues must go on being worked off while the disks are full, as consumer groups go on committing.
            wants_no_batches: log.has_share_state() && self.lacks_disk_space(log),
        };
        let is_already_pending = self
            .sent
            .get(&replica.key)
            .is_some_and(|sent| sent.is_pending && sent.fetch == fetch);
        // A fetch acknowledges the whole log, so it must wait until all of the log is stored locally. When it is,
        // `LogOwner::log_advanced` marks the partition as dirty, and this function runs again.
        let is_stored =
            log.local_ack_offset() >= fetch.end && log.stored_share_version() >= fetch.share_version;
        if is_already_pending || !is_stored {
            return None;
        }
        let Replication {
            config,
            follower_throttle,
            ..
        } = self.replication;
        let is_throttled = replica.may_throttle(config.node_id) && !follower_throttle.has_quota(E::now());
        let lacks_disk_space = self.lacks_disk_space(log);
        replica.awaits_disk_space.set(lacks_disk_space);
        if is_throttled || (lacks_disk_space && !fetch.wants_no_batches) || self.is_on_slow_disk(log) {
            self.deferred.insert(replica.key);
            return None;
        }
        self.sent.insert(
            replica.key,
            SentFetch {
                fetch,
                is_pending: true,
            },
        );
        Some(fetch)
    }

    /// Returns whether the partition must not be fetched because the shard has used up its share of the free disk
    /// space. Internal topics are fetched anyway, and use the space that `raudal.disk.reserve.bytes` keeps free.
    fn lacks_disk_space(&self, log: &Log<E>) -> bool {
        let topics = self.replication.replicas.topics();
        log.storage().disk_budget.is_used_up()
            && !topics
                .with_id(log.id().topic_id)
                .is_ok_and(|local| local.topic.is_internal())
    }

    /// Returns whether the log's disk is one of several, and is far behind. Its partitions then wait by themselves,
    /// because the connection must go on for the other disks.
    fn is_on_slow_disk(&self, log: &Log<E>) -> bool {
        self.replication.replicas.disks.storages.len() > 1 && is_backlogged(log.storage())
    }

    /// Applies one response, unless it is out of date or would destroy committed records.
    async fn handle_response(
        &mut self,
        response: &ReplicaFetchResponse,
        frame: &[u8],
    ) -> Result<(), PeerError> {
        let key = response.key;
        let Some(follower) = self.follower(key) else {
            // If the log is closed for a repair, it will reopen at the same offset. The leader answers each fetch only
            // once, so that fetch must then be sent again.
            if let Some(sent) = self.sent.get_mut(&key) {
                sent.is_pending = false;
            }
            return Ok(());
        };
        if follower.replica.state().leader_epoch != response.leader_epoch {
            return Ok(());
        }
        let log = &follower.log;
        let records = response.records.in_frame(frame);
        let truncate_to = response
            .diverging
            .as_ref()
            .map(|diverging| truncation_offset(log, diverging));
        let discard_from = response.restart_at.or(truncate_to);
        let completes_fetch =
            !records.is_empty() || response.share_change.is_some() || discard_from.is_some();
        if completes_fetch && !self.complete_fetch(&follower, response.fetch_offset, discard_from) {
            return Ok(());
        }
        self.assignment.dirty.add(key);
        if !records.is_empty() && self.is_on_slow_disk(log) {
            // The batches are fetched again once the disk has caught up.
            return Ok(());
        }
        self.update_log(&follower, response, truncate_to, records).await?;
        E::yield_if_needed().await;
        Ok(())
    }

    /// Marks the partition's pending fetch as answered. Returns `false` instead if the response must be ignored.
    /// `discard_from` is the offset to which the response would truncate the log, or at which it would restart it.
    fn complete_fetch(
        &mut self,
        follower: &Follower<E>,
        fetch_offset: Offset,
        discard_from: Option<Offset>,
    ) -> bool {
        let log = &follower.log;
        let lost_from = discard_from.filter(|&offset| self.would_lose_committed_records(follower, offset));
        let Some(sent) = self.sent.get_mut(&follower.replica.key) else {
            return false;
        };
        // If the follower sends a new fetch from the same offset while the response to the previous one is on its way,
        // the leader answers both. Only the first response counts.
        let is_current =
            sent.is_pending && sent.fetch.end == fetch_offset && log.end_offset() == fetch_offset;
        if !is_current {
            return false;
        }
        if let Some(offset) = lost_from {
            // The fetch stays pending, so that it is not sent again until something changes.
            tracing::error!(
                "the leader of {} lacks the committed records from offset {offset} to {}. This replica keeps them, \
                 and stays out of sync. Copy what you need, and then run `raudal cluster accept-loss` on the partition",
                log.dir().display(),
                log.high_watermark() + -1,
            );
            return false;
        }
        sent.is_pending = false;
        true
    }

    /// Returns whether truncating to `offset` would destroy committed records, with no unclean election to justify it.
    fn would_lose_committed_records(&self, Follower { replica, log }: &Follower<E>, offset: Offset) -> bool {
        let high_watermark = log.high_watermark();
        let last_committed_epoch = log.epochs().epoch_at(high_watermark + -1);
        // At the first `ProtocolVersion`, the controller does not record unclean elections. The follower must then
        // assume that there has been one.
        let is_loss_accepted = self.replication.image().protocol_version == ProtocolVersion::FIRST
            || replica
                .state()
                .unclean_election
                .is_some_and(|election| election.epoch > last_committed_epoch);
        offset.max(log.local_start_offset()) < high_watermark && !is_loss_accepted
    }

    /// Restarts, truncates or appends to the log, as the response requires.
    async fn update_log(
        &self,
        follower: &Follower<E>,
        response: &ReplicaFetchResponse,
        truncate_to: Option<Offset>,
        records: &[u8],
    ) -> Result<(), PeerError> {
        let Follower { replica, log } = follower;
        let epoch = response.leader_epoch;
        if let Some(offset) = response.restart_at {
            tracing::info!(partition = %log.dir().display(), from = offset.0, "copying a partition afresh");
            replica
                .replace_log((log, epoch), async |log| {
                    log.restart_with_history(offset, response.history.as_deref())
                        .await
                })
                .await;
        } else if let Some(offset) = truncate_to {
            if !(0..log.end_offset().0).contains(&offset.0) {
                return Err(PeerError::Other(format!(
                    "it wants {} cut at offset {offset}, outside the log",
                    log.dir().display()
                )));
            }
            tracing::info!(partition = %log.dir().display(), from = log.end_offset().0, to = offset.0, "truncating to follow the leader");
            replica
                .replace_log((log, epoch), async |log| log.truncate(offset).await)
                .await;
        } else if log.may_have_missed_tombstones(response.leader_offsets.all_compacted_below) {
            tracing::info!(partition = %log.dir().display(), "copying a compacted partition afresh");
            replica
                .replace_log((log, epoch), async |log| log.restart_at(Offset(0)).await)
                .await;
        } else {
            self.append(follower, response, records)?;
        }
        Ok(())
    }

    /// Appends the leader's batches, of which there may be none, and adopts the leader's share state and offsets.
    fn append(
        &self,
        Follower { replica, log }: &Follower<E>,
        response: &ReplicaFetchResponse,
        records: &[u8],
    ) -> Result<(), PeerError> {
        if replica.may_throttle(self.replication.config.node_id) {
            self.replication.follower_throttle.record(records.len(), E::now());
        }
        self.replication.meters.bytes_from_leaders.add(records.len());
        if !records.is_empty() {
            // The rate at which a replica catches up says nothing about its partition's producers.
            let activity = &self.replication.replicas.activity;
            match replica.state().isr.contains(&self.replication.config.node_id) {
                true => activity.count_write(replica, records.len()),
                false => activity.count_replication(replica, records.len()),
            }
        }
        let wrong = |error: &dyn Display| {
            let dir = log.dir().display();
            PeerError::Other(format!("what it sent for {dir} is wrong: {error}"))
        };
        if let Some(change) = &response.share_change {
            log.apply_share_change(change).map_err(|error| wrong(&error))?;
        }
        log.append_as_follower(records, response.leader_epoch)
            .map_err(|error| wrong(&error))?;
        let offsets = &response.leader_offsets;
        replica.record_leader_offsets(log, offsets.start, offsets.high_watermark);
        log.note_all_compacted_below(offsets.all_compacted_below);
        log.forget_producers_below(offsets.producers_expired_below);
        Ok(())
    }
}

fn is_backlogged<E: Env>(storage: &Storage<E>) -> bool {
    storage.queued_bytes() >= MAX_QUEUED_BYTES
}

/// Returns the offset to truncate to, which is where the diverging epoch ends in this log or the leader's, whichever is
/// earlier.
///
/// A follower never truncates to its high watermark instead. It learns the high watermark late, and would remove
/// committed records (KIP-101, KIP-279).
fn truncation_offset<E: Env>(log: &Log<E>, diverging: &DivergingEpoch) -> Offset {
    match log.epochs().end_of(diverging.epoch, log.end_offset()) {
        Some((_, local_end)) => local_end.min(diverging.end_offset),
        None => diverging.end_offset,
    }
}
