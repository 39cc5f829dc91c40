//! The leader's side of a connection, which takes a follower's replica fetches and answers them with batches.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use super::messages::{
    FollowerMessage, LeaderMessage, LeaderOffsets, RepairRequest, ReplicaFetch, ReplicaFetchResponse,
};
use super::repair::{MAX_REPAIRS_PER_FRAME, read_repair};
use super::{
    DEFERRAL, IDLE_TIMEOUT, KEEPALIVE_INTERVAL, MAX_PARTITIONS_PER_FRAME, Replication, wait_for_work,
};
use crate::broker::replicas::{DirtyPartitions, FollowerOffsets};
use crate::metadata::{Image, NodeInEpoch};
use crate::net::channel::Channel;
use crate::net::internode::{Hello, Link, PeerError};
use crate::net::record_sender::{RecordSender, SendObserver};
use crate::protocol::ids::{LeaderEpoch, Offset, TopicIdPartition};
use crate::protocol::wire::{DivergingEpoch, Records, encode_message};
use crate::runtime::env::{Env, race};
use crate::storage::log::{Log, Slice};

const MAX_FOLLOWER_FRAME_BYTES: usize = 1 << 20;
/// The most bytes in one partition's response, unless its first batch is larger.
const MAX_PARTITION_BYTES: usize = 1 << 20;
/// A frame is sent as soon as its batches add up to this many bytes.
const TARGET_FRAME_BYTES: usize = 1 << 20;
const PARTITIONS_PER_YIELD: usize = 64;

/// The latest replica fetch that has arrived for a partition.
struct ReceivedFetch {
    fetch: ReplicaFetch,
    /// Whether the fetch has yet to be answered.
    is_pending: bool,
    /// The offsets that were last sent to the follower. None are sent until its log is known to match the leader's.
    sent_offsets: Option<LeaderOffsets>,
}

/// One partition's response, with the range of the log that holds its batches.
struct PreparedResponse<E: Env> {
    response: ReplicaFetchResponse,
    slice: Option<Slice<E>>,
}

/// How a follower's log relates to its leader's.
enum LogMatch {
    /// The follower's log is a prefix of the leader's, so the follower can append.
    Prefix,
    /// The follower has batches that the leader lacks, and must truncate.
    Diverges(DivergingEpoch),
    /// The logs have nothing in common, and the follower must start again at this offset.
    RestartAt(Offset),
}

/// Tracks whether a follower is still taking the bytes that are sent to it.
struct SendProgress<'a, E: Env> {
    last_sent_at: Cell<Instant>,
    replication: &'a Replication<E>,
}

impl<E: Env> SendProgress<'_, E> {
    /// Returns once the socket has accepted nothing for [`IDLE_TIMEOUT`], not even a keepalive.
    async fn until_stalled(&self) {
        while E::now() < self.last_sent_at.get() + IDLE_TIMEOUT {
            E::sleep_until(self.last_sent_at.get() + IDLE_TIMEOUT).await;
        }
    }
}

impl<E: Env> SendObserver for &SendProgress<'_, E> {
    type Error = PeerError;

    fn on_sent(&mut self, _bytes: usize) {
        self.last_sent_at.set(E::iteration_start());
    }

    fn on_sent_from_file(&mut self, bytes: usize) {
        self.replication.counters.sendfile_bytes.add(bytes);
        self.on_sent(bytes);
    }

    /// Lets the send wait for the socket without charging a memory budget. A session sends only one frame at a time, so
    /// a slow follower cannot make unsent frames pile up.
    fn on_blocked(&mut self, _held_bytes: usize) -> Result<(), PeerError> {
        Ok(())
    }
}

/// The state of one connection from a follower's shard.
struct FollowerSession<'a, E: Env> {
    replication: &'a Replication<E>,
    follower: NodeInEpoch,
    image: Arc<Image>,
    /// The follower's latest fetch for each partition. The connection is closed if there are more than twice
    /// `raudal.max.partitions`, which leaves room for old partitions that the follower has yet to withdraw.
    fetches: BTreeMap<TopicIdPartition, ReceivedFetch>,
    /// The partitions that may have something new for the follower.
    dirty: Rc<DirtyPartitions>,
    /// The partitions whose response is put off, because they are throttled or have new offsets but no batches.
    deferred: BTreeSet<TopicIdPartition>,
    stream: &'a Channel<E>,
    progress: &'a SendProgress<'a, E>,
    /// The positions of the record sets in the frame that is being sent.
    holes: Vec<usize>,
    /// The next frame, while it is being filled.
    unsent: LeaderMessage,
    /// The batches for each response in `unsent`, in the same order.
    slices: Vec<Option<Slice<E>>>,
}

impl<E: Env> Replication<E> {
    /// Serves a follower's connection until it fails or falls silent.
    pub async fn serve_follower(&self, stream: &Channel<E>, hello: &Hello) -> Result<(), PeerError> {
        let progress = SendProgress {
            last_sent_at: E::now().into(),
            replication: self,
        };
        let mut session = FollowerSession {
            replication: self,
            follower: NodeInEpoch {
                id: hello.raft_id.node(),
                epoch: hello.node_epoch,
            },
            image: self.image(),
            fetches: BTreeMap::new(),
            dirty: Rc::default(),
            deferred: BTreeSet::new(),
            stream,
            progress: &progress,
            holes: Vec::new(),
            unsent: LeaderMessage::default(),
            slices: Vec::new(),
        };
        race(session.run(), progress.until_stalled())
            .await
            .unwrap_or(Ok(()))
    }
}

impl<E: Env> FollowerSession<'_, E> {
    async fn run(&mut self) -> Result<(), PeerError> {
        let replication = self.replication;
        let mut link = Link::<E>::new(self.stream, &replication.buffers, MAX_FOLLOWER_FRAME_BYTES);
        let _subscription =
            poll_fn(|cx| replication.replicas.image_applied.subscribe(cx.waker()).into()).await;
        let mut last_received_at = E::now();
        let mut keepalive_at = E::now() + KEEPALIVE_INTERVAL;
        let mut deferred_until = None::<Instant>;
        loop {
            let deadline = deferred_until.map_or(keepalive_at, |until| until.min(keepalive_at));
            let has_image_changed = || replication.has_image_changed(&self.image);
            let has_input = wait_for_work(&mut link, &self.dirty, has_image_changed, deadline).await?;
            let now = E::now();
            if has_input {
                last_received_at = now;
            } else if now > last_received_at + IDLE_TIMEOUT {
                return Err(PeerError::timed_out());
            }
            while let Some((
                FollowerMessage {
                    fetches,
                    forgotten,
                    repairs,
                },
                _,
            )) = link.next_message()?
            {
                self.update_fetches(fetches, forgotten)?;
                if !repairs.is_empty() {
                    Box::pin(self.serve_repairs(repairs)).await?;
                }
            }
            let is_keepalive_due = now >= keepalive_at;
            if replication.has_image_changed(&self.image) {
                self.adopt_new_image();
            }
            if is_keepalive_due {
                // Retention and compaction change a log's offsets without marking the partition as dirty, so every
                // partition is checked at each keepalive.
                self.fetches.keys().for_each(|key| self.dirty.add(*key));
            }
            if deferred_until.take_if(|until| *until <= now).is_some() {
                let overdue = std::mem::take(&mut self.deferred);
                self.serve_partitions(overdue, true).await?;
            }
            self.serve_partitions(self.dirty.take(), false).await?;
            if is_keepalive_due || !self.unsent.responses.is_empty() {
                self.send_frame().await?;
            }
            if is_keepalive_due {
                keepalive_at = now + KEEPALIVE_INTERVAL;
            }
            if !self.deferred.is_empty() {
                deferred_until.get_or_insert(now + DEFERRAL);
            }
            E::yield_if_needed().await;
        }
    }

    /// Moves on to the applied image, and looks again at the waiting fetches that it may have made valid.
    fn adopt_new_image(&mut self) {
        let previous = std::mem::replace(&mut self.image, self.replication.image());
        for replica in self
            .replication
            .replicas
            .topics()
            .replicas_affected_since(&previous)
        {
            if self.fetches.contains_key(&replica.key) {
                self.dirty.add(replica.key);
            }
        }
    }

    /// Drops the `forgotten` partitions, and records the new fetches as pending.
    fn update_fetches(
        &mut self,
        fetches: Vec<ReplicaFetch>,
        forgotten: Vec<TopicIdPartition>,
    ) -> Result<(), PeerError> {
        for key in forgotten {
            self.fetches.remove(&key);
        }
        for fetch in fetches {
            let key = fetch.key;
            let in_same_epoch = self
                .fetches
                .get(&key)
                .filter(|previous| previous.fetch.leader_epoch == fetch.leader_epoch);
            // A follower drops the offsets that arrive while its log is closed, and then repeats its pending fetch.
            let answered = in_same_epoch.filter(|previous| !previous.is_pending);
            let sent_offsets = answered.and_then(|previous| previous.sent_offsets);
            self.fetches.insert(
                key,
                ReceivedFetch {
                    fetch,
                    is_pending: true,
                    sent_offsets,
                },
            );
            self.dirty.add(key);
        }
        if self.fetches.len() > 2 * self.replication.config.settings.max_partitions {
            return Err(PeerError::Other(
                "it asks for more partitions than raudal.max.partitions allows".to_owned(),
            ));
        }
        Ok(())
    }

    /// Adds the responses for these partitions to the next frame, and sends that frame whenever it is full.
    /// `are_overdue` says that the partitions have already been deferred once.
    async fn serve_partitions(
        &mut self,
        keys: BTreeSet<TopicIdPartition>,
        are_overdue: bool,
    ) -> Result<(), PeerError> {
        let mut unsent_bytes = 0;
        for (position, key) in keys.into_iter().enumerate() {
            if let Some(PreparedResponse { response, slice }) = self.process_fetch(key, are_overdue).await {
                let share_bytes = response.share_change.as_ref().map(|change| change.size_bytes());
                unsent_bytes += response.records.len + share_bytes.unwrap_or(0);
                self.replication
                    .meters
                    .bytes_to_followers
                    .add(response.records.len);
                self.unsent.responses.push(response);
                self.slices.push(slice);
            }
            if unsent_bytes >= TARGET_FRAME_BYTES || self.slices.len() >= MAX_PARTITIONS_PER_FRAME {
                unsent_bytes = 0;
                self.send_frame().await?;
            }
            if (position + 1) % PARTITIONS_PER_YIELD == 0 {
                E::yield_if_needed().await;
            }
        }
        Ok(())
    }

    /// Answers repair requests. Each response is sent at once, so that only one is in memory at a time.
    async fn serve_repairs(&mut self, requests: Vec<RepairRequest>) -> Result<(), PeerError> {
        for request in requests.into_iter().take(MAX_REPAIRS_PER_FRAME) {
            if let Some(repair) = read_repair(&self.replication.replicas, self.follower.id, request).await {
                self.unsent.repairs.push(repair);
                self.send_frame().await?;
                self.unsent.repairs.clear();
            }
        }
        Ok(())
    }

    async fn send_frame(&mut self) -> Result<(), PeerError> {
        let buffers = &self.replication.buffers;
        let mut frame = buffers.take(256);
        self.holes.clear();
        encode_message(&self.unsent, &mut frame, &mut self.holes);
        let slices = self.slices.iter().map(Option::as_ref);
        RecordSender::new(self.stream, buffers, &mut self.progress)
            .send(frame, &self.holes, slices)
            .await?;
        self.unsent.responses.clear();
        self.slices.clear();
        Ok(())
    }

    /// Records the follower's progress from its pending fetch of one partition, which may raise the high watermark.
    /// Returns the response to send for that partition now, if there is any.
    async fn process_fetch(
        &mut self,
        key: TopicIdPartition,
        is_overdue: bool,
    ) -> Option<PreparedResponse<E>> {
        let Replication {
            replicas,
            leader_throttle,
            ..
        } = self.replication;
        let received = self.fetches.get_mut(&key)?;
        let replica = replicas.topics().replica(key)?;
        let fetch = received.fetch;
        let node = self.image.nodes.get(&self.follower.id)?;
        let leads_for_follower = || replica.leads_for(node.id, fetch.leader_epoch);
        // A fetch counts only if its connection comes from the node epoch with which the follower is registered. An
        // earlier process of that node may have acknowledged batches that were lost in the restart.
        let log = replica
            .log()
            .filter(|_| node.epoch == self.follower.epoch && leads_for_follower())?;
        replica.subscribe(&self.dirty);
        let mut response = ReplicaFetchResponse {
            key: fetch.key,
            leader_epoch: fetch.leader_epoch,
            fetch_offset: fetch.end,
            ..ReplicaFetchResponse::default()
        };
        let mut slice = None;
        if received.is_pending {
            match compare_logs(&log, &fetch, replica.state().is_electable(node.id)) {
                LogMatch::Prefix => {}
                LogMatch::Diverges(diverging) => response.diverging = Some(diverging),
                LogMatch::RestartAt(offset) => {
                    response.restart_at = Some(offset);
                    response.history = has_history(&log).then(|| log.history_below(offset).into());
                }
            }
            if response.diverging.is_some() || response.restart_at.is_some() {
                received.is_pending = false;
                received.sent_offsets = None;
                return Some(PreparedResponse {
                    response,
                    slice: None,
                });
            }
            log.overtake_share_version(fetch.leader_epoch, fetch.share_version);
            let progress = FollowerOffsets {
                start: fetch.start,
                compacted_below: fetch.compacted_below,
                end: fetch.end,
                share_version: fetch.share_version,
            };
            if replica.record_follower_offsets(&log, self.follower, !node.is_fenced, progress) {
                self.replication.request_report(key);
            }
            let throttle = replica.may_throttle(node.id).then_some(leader_throttle);
            if throttle.is_some_and(|throttle| !throttle.has_quota(E::now())) {
                self.deferred.insert(key);
                return None;
            }
            let max_bytes = throttle.map_or(MAX_PARTITION_BYTES, |throttle| {
                throttle.max_chunk_bytes().min(MAX_PARTITION_BYTES)
            });
            // A failed read is not logged here, because `Log` reports it. The fetch stays pending and is tried again by
            // the next keepalive, unless another replica has become the leader by then.
            if !fetch.wants_no_batches {
                slice = log
                    .read_for_follower(fetch.end, max_bytes)
                    .await
                    .ok()
                    .filter(|_| leads_for_follower())?;
            }
            response.share_change = log.share_change_for_follower(fetch.share_version);
            response.records = Records::hole(slice.as_ref().map_or(0, |slice| slice.len));
            if let Some(throttle) = throttle {
                throttle.record(response.records.len, E::now());
            }
            if let Some(slice) = &slice {
                replicas.activity.count_replication(&replica, slice.len);
            }
            received.is_pending = slice.is_none() && response.share_change.is_none();
        } else if received.sent_offsets.is_none() {
            // The follower was told to truncate or restart, so the leader's offsets may not apply to its log yet.
            return None;
        }
        response.leader_offsets = leader_offsets(&log);
        let has_only_offsets = slice.is_none() && response.share_change.is_none();
        if has_only_offsets && received.sent_offsets == Some(response.leader_offsets) {
            return None;
        }
        if has_only_offsets && !is_overdue {
            // Only the offsets have changed. Under load the next batches carry them soon, which saves a frame.
            self.deferred.insert(key);
            return None;
        }
        received.sent_offsets = Some(response.leader_offsets);
        Some(PreparedResponse { response, slice })
    }
}

fn leader_offsets<E: Env>(log: &Log<E>) -> LeaderOffsets {
    LeaderOffsets {
        high_watermark: log.high_watermark(),
        start: log.start_offset(),
        all_compacted_below: log.all_compacted_below(),
        producers_expired_below: log.producers().expired_below(),
    }
}

/// Returns whether the log goes on in the object store before its first segment, and knows its leader epochs there.
fn has_history<E: Env>(log: &Log<E>) -> bool {
    let first = log.first_stored_offset();
    log.start_offset() < first && log.epochs().epoch_at(first + -1) != LeaderEpoch::NONE
}

/// Compares the follower's log, as `fetch` describes it, with the leader's `log`. `is_electable` says whether the
/// follower is in the ISR or the ELR.
fn compare_logs<E: Env>(log: &Log<E>, fetch: &ReplicaFetch, is_electable: bool) -> LogMatch {
    if fetch.end < log.first_stored_offset() {
        return LogMatch::RestartAt(log.first_stored_offset());
    }
    // An empty log has no leader epoch by which to check its position. If the follower is electable, its position is
    // trusted anywhere within the leader's log. Otherwise it must not skip any record that the leader still serves.
    let max_empty_log_offset = if is_electable {
        log.end_offset()
    } else if has_history(log) {
        // The follower must start again, in order to get that history.
        log.start_offset()
    } else {
        log.start_offset().max(log.first_stored_offset())
    };
    match log.epochs().end_of(fetch.last_epoch, log.end_offset()) {
        Some((epoch, end_offset)) if epoch < fetch.last_epoch || end_offset < fetch.end => {
            LogMatch::Diverges(DivergingEpoch { epoch, end_offset })
        }
        None if fetch.last_epoch != LeaderEpoch::NONE || fetch.end > max_empty_log_offset => {
            LogMatch::RestartAt(log.first_stored_offset())
        }
        _ => LogMatch::Prefix,
    }
}
