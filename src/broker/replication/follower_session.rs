//! The leader's side of a connection: takes a follower's asks, and sends it batches from the files.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use super::messages::{Ask, Asks, News, RepairAsk, Supplies, Supply};
use super::repair::{MAX_REPAIRS_PER_FRAME, supply_repair};
use super::{DEFERRAL, KEEPALIVE, MAX_PARTITIONS_PER_FRAME, Replication, SILENCE};
use crate::broker::replicas::{Agenda, PartitionKey, Progress};
use crate::metadata::{Image, NodeInEpoch};
use crate::net::channel::Channel;
use crate::net::internode::{Hello, Link, PeerError};
use crate::net::record_sender::{RecordSender, SendObserver};
use crate::protocol::ids::{LeaderEpoch, NodeId};
use crate::protocol::wire::{DivergingEpoch, Records, encode_message};
use crate::runtime::env::{Env, race};
use crate::storage::log::{Log, Slice};

const MAX_ASKS_FRAME_BYTES: usize = 1 << 20;
/// A partition's share of a frame, unless its next batch is larger, and the size at which a frame leaves.
const PARTITION_BYTES: usize = 1 << 20;
const FRAME_BYTES: usize = 1 << 20;

struct Asked {
    ask: Ask,
    /// It has not been answered.
    is_open: bool,
    /// What the follower has been told since its log was found to fit the leader's.
    told: Option<News>,
}

/// Tracks whether a follower is still taking the bytes that are sent to it.
struct SendProgress<'a, E: Env> {
    last_sent_at: Cell<Instant>,
    replication: &'a Replication<E>,
}

impl<E: Env> SendProgress<'_, E> {
    /// Returns once the socket has taken nothing for [`SILENCE`], not even a keepalive.
    async fn until_stalled(&self) {
        while E::now() < self.last_sent_at.get() + SILENCE {
            E::sleep_until(self.last_sent_at.get() + SILENCE).await;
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

    /// A follower's backlog is bounded by what it has requested, so it needs no memory budget.
    fn on_blocked(&mut self, _held_bytes: usize) -> Result<(), PeerError> {
        Ok(())
    }
}

struct Feed<'a, E: Env> {
    replication: &'a Replication<E>,
    follower: NodeInEpoch,
    image: Arc<Image>,
    /// At most twice `raudal.max.partitions`.
    asked: BTreeMap<PartitionKey, Asked>,
    agenda: Rc<Agenda>,
    deferred: BTreeSet<PartitionKey>,
    stream: &'a Channel<E>,
    progress: &'a SendProgress<'a, E>,
    /// The positions of the record sets in the frame that is being sent.
    holes: Vec<usize>,
    unsent: Supplies,
    slices: Vec<Option<Slice<E>>>,
}

impl<E: Env> Replication<E> {
    /// Serves a follower's connection until it fails or falls silent.
    pub async fn serve_follower(&self, stream: &Channel<E>, hello: &Hello) -> Result<(), PeerError> {
        let progress = SendProgress { last_sent_at: E::now().into(), replication: self };
        race(self.feed(stream, hello, &progress), progress.until_stalled()).await.unwrap_or(Ok(()))
    }

    async fn feed(
        &self,
        stream: &Channel<E>,
        hello: &Hello,
        progress: &SendProgress<'_, E>,
    ) -> Result<(), PeerError> {
        let mut link = Link::<E>::new(stream, &self.buffers, MAX_ASKS_FRAME_BYTES);
        let follower = NodeInEpoch { id: NodeId::of_raft_id(hello.raft_id), epoch: hello.node_epoch };
        let mut feed = Feed {
            replication: self,
            follower,
            image: self.image(),
            asked: BTreeMap::new(),
            agenda: Rc::default(),
            deferred: BTreeSet::new(),
            stream,
            progress,
            holes: Vec::new(),
            unsent: Supplies::default(),
            slices: Vec::new(),
        };
        let _subscription = poll_fn(|cx| self.replicas.image_applied.subscribe(cx.waker()).into()).await;
        let mut heard_at = E::now();
        let mut keepalive_at = E::now() + KEEPALIVE;
        let mut deferred_until = None::<Instant>;
        loop {
            let deadline = deferred_until.map_or(keepalive_at, |until| until.min(keepalive_at));
            let has_input =
                Self::wait(&mut link, &feed.agenda, || self.has_other_image(&feed.image), deadline).await?;
            let now = E::now();
            if has_input {
                heard_at = now;
            } else if now > heard_at + SILENCE {
                return Err(PeerError::timed_out());
            }
            while let Some((mut asks, _)) = link.next_message::<Asks>()? {
                let repairs = std::mem::take(&mut asks.repairs);
                feed.take_asks(asks)?;
                if !repairs.is_empty() {
                    Box::pin(feed.serve_repairs(repairs)).await?;
                }
            }
            let is_keepalive_due = now >= keepalive_at;
            if is_keepalive_due || self.has_other_image(&feed.image) {
                // Retention and compaction do not put a partition on the agenda.
                feed.image = self.image();
                feed.asked.keys().for_each(|key| feed.agenda.add(*key));
            }
            let overdue =
                deferred_until.take_if(|until| *until <= now).map(|_| std::mem::take(&mut feed.deferred));
            feed.serve(overdue.unwrap_or_default(), true).await?;
            feed.serve(feed.agenda.take(), false).await?;
            if is_keepalive_due || !feed.unsent.supplies.is_empty() {
                feed.send().await?;
            }
            if is_keepalive_due {
                keepalive_at = now + KEEPALIVE;
            }
            if !feed.deferred.is_empty() {
                deferred_until.get_or_insert(now + DEFERRAL);
            }
            E::yield_if_needed().await;
        }
    }
}

impl<E: Env> Feed<'_, E> {
    fn take_asks(&mut self, Asks { asks, withdrawn, .. }: Asks) -> Result<(), PeerError> {
        withdrawn.into_iter().for_each(|key| _ = self.asked.remove(&key.into()));
        for ask in asks {
            let before =
                self.asked.get(&ask.key.into()).filter(|before| before.ask.leader_epoch == ask.leader_epoch);
            let told = before.and_then(|before| before.told);
            self.asked.insert(ask.key.into(), Asked { ask, is_open: true, told });
            self.agenda.add(ask.key.into());
        }
        if self.asked.len() > 2 * self.replication.config.settings.max_partitions {
            return Err(PeerError::Other(
                "it asks for more partitions than raudal.max.partitions allows".to_owned(),
            ));
        }
        Ok(())
    }

    async fn serve(&mut self, keys: BTreeSet<PartitionKey>, are_overdue: bool) -> Result<(), PeerError> {
        let mut unsent_bytes = 0;
        for (place, key) in keys.into_iter().enumerate() {
            if let Some((supply, slice)) = self.supply(key, are_overdue).await {
                unsent_bytes += supply.records.len;
                self.replication.meters.bytes_to_followers.add(supply.records.len);
                self.unsent.supplies.push(supply);
                self.slices.push(slice);
            }
            if unsent_bytes >= FRAME_BYTES || self.slices.len() >= MAX_PARTITIONS_PER_FRAME {
                unsent_bytes = 0;
                self.send().await?;
            }
            if place % 64 == 63 {
                E::yield_if_needed().await;
            }
        }
        Ok(())
    }

    async fn serve_repairs(&mut self, asks: Vec<RepairAsk>) -> Result<(), PeerError> {
        for ask in asks.into_iter().take(MAX_REPAIRS_PER_FRAME) {
            if let Some(repair) = supply_repair(&self.replication.replicas, self.follower.id, ask).await {
                self.unsent.repairs.push(repair);
                self.send().await?;
                self.unsent.repairs.clear();
            }
        }
        Ok(())
    }

    async fn send(&mut self) -> Result<(), PeerError> {
        let buffers = &self.replication.buffers;
        let mut frame = buffers.take(256);
        self.holes.clear();
        encode_message(&self.unsent, &mut frame, &mut self.holes);
        let slices = self.slices.iter().map(Option::as_ref);
        RecordSender::new(self.stream, buffers, &mut self.progress).send(frame, &self.holes, slices).await?;
        self.unsent.supplies.clear();
        self.slices.clear();
        Ok(())
    }

    /// What to tell the follower about one partition now, if anything.
    async fn supply(&mut self, key: PartitionKey, is_overdue: bool) -> Option<(Supply, Option<Slice<E>>)> {
        let Replication { replicas, sending, .. } = self.replication;
        let asked = self.asked.get_mut(&key)?;
        let replica = replicas.topics().replica(key)?;
        let ask = asked.ask;
        let node = self.image.nodes.get(&self.follower.id)?;
        let is_led_for_it = || replica.leads_for(node.id, ask.leader_epoch);
        // What an earlier run of the follower's node says may have been lost since.
        let log = replica.log().filter(|_| node.epoch == self.follower.epoch && is_led_for_it())?;
        replica.listen(&self.agenda);
        let mut supply =
            Supply { key: ask.key, leader_epoch: ask.leader_epoch, asked_end: ask.end, ..Supply::default() };
        let mut slice = None;
        if asked.is_open {
            if !fits(&log, &ask, replica.state().is_electable(node.id), &mut supply) {
                (asked.is_open, asked.told) = (false, None);
                return Some((supply, None));
            }
            let progress = Progress { start: ask.start, clean_below: ask.clean_below, end: ask.end };
            if replica.hear_follower(&log, self.follower, !node.is_fenced, progress) {
                self.replication.note_proposal();
            }
            let throttle = replica.may_throttle(node.id).then_some(sending);
            if throttle.is_some_and(|throttle| !throttle.is_open(E::now())) {
                self.deferred.insert(key);
                return None;
            }
            let max_bytes =
                throttle.map_or(PARTITION_BYTES, |throttle| throttle.step_bytes().min(PARTITION_BYTES));
            // The log has reported a failure to read. The next keepalive tries again, unless a sound replica leads by then.
            slice = log.read_for_follower(ask.end, max_bytes).await.ok().filter(|_| is_led_for_it())?;
            supply.records = Records::hole(slice.as_ref().map_or(0, |slice| slice.len));
            throttle.inspect(|throttle| throttle.spend(supply.records.len, E::now()));
            asked.is_open = slice.is_none();
        } else {
            asked.told?;
        }
        supply.news = News {
            high_watermark: log.high_watermark(),
            start: log.start_offset(),
            all_clean_below: log.all_compacted_below(),
            producers_expired_below: log.producers().expired_below(),
        };
        if slice.is_none() && asked.told == Some(supply.news) {
            return None;
        }
        if slice.is_none() && !is_overdue {
            // Under load the next batches carry it, for free.
            self.deferred.insert(key);
            return None;
        }
        asked.told = Some(supply.news);
        Some((supply, slice))
    }
}

/// Whether the follower's log is a prefix of the leader's. If not, `supply` says what to do about it.
fn fits<E: Env>(log: &Log<E>, ask: &Ask, is_trusted: bool, supply: &mut Supply) -> bool {
    let shared = log.epochs().end_of(ask.last_epoch, log.end_offset());
    // An empty log has no epoch to vouch for its place, but being in sync does.
    let last_empty_start = if is_trusted { log.end_offset() } else { log.start_offset() };
    match shared {
        _ if ask.end < log.first_stored_offset() => supply.restart_at = Some(log.first_stored_offset()),
        Some((epoch, end_offset)) if epoch < ask.last_epoch || end_offset < ask.end => {
            supply.diverging = Some(DivergingEpoch { epoch, end_offset });
        }
        None if ask.last_epoch != LeaderEpoch::NONE || ask.end > last_empty_start => {
            supply.restart_at = Some(log.first_stored_offset());
        }
        _ => return true,
    }
    false
}
