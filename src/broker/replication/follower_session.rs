//! The leader's side of a connection: takes a follower's asks, and sends it batches from the files.

use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use super::messages::{Ask, Asks, News, RepairAsk, Supplies, Supply};
use super::repair::{MAX_REPAIRS_PER_FRAME, supply_repair};
use super::{Arrival, DEFERRAL, KEEPALIVE, MAX_PARTITIONS_PER_FRAME, Replication, SILENCE};
use crate::broker::replicas::{Agenda, PartitionKey, Progress};
use crate::broker::rpc;
use crate::broker::session::{Outbox, Peer};
use crate::broker::state::Phase;
use crate::metadata::{Image, NodeInEpoch};
use crate::net::channel::Channel;
use crate::net::internode::{Hello, Link, PeerError, until_too_weak};
use crate::protocol::ids::{LeaderEpoch, NodeId};
use crate::protocol::wire::{DivergingEpoch, Records, encode_message};
use crate::runtime::env::{Env, race};
use crate::storage::log::{Log, Slice};

const MAX_FEEDS: usize = 4096;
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

struct Feed<'a, E: Env> {
    replication: &'a Replication<E>,
    follower: NodeInEpoch,
    image: Arc<Image>,
    /// At most twice `raudal.max.partitions`.
    asked: BTreeMap<PartitionKey, Asked>,
    agenda: Rc<Agenda>,
    deferred: BTreeSet<PartitionKey>,
    outbox: Outbox<'a, E>,
    unsent: Supplies,
    slices: Vec<Option<Slice<E>>>,
}

impl<E: Env> Replication<E> {
    pub(super) async fn keep_feeding(self: &Rc<Self>, arrivals: flume::Receiver<Arrival<E>>) {
        let tickets = Rc::new(());
        while let Ok((hello, proof, detached)) = E::across_shards(arrivals.recv_async()).await {
            self.shard.counters.cross_shard_messages.add(1);
            let Some(stream) =
                Channel::attach(detached).ok().filter(|_| Rc::strong_count(&tickets) <= MAX_FEEDS)
            else {
                continue;
            };
            let replication = self.clone();
            let ticket = tickets.clone();
            E::spawn(async move {
                let shard = &replication.shard;
                let is_over = race(
                    shard.reached(Phase::Stopping),
                    until_too_weak::<E>(proof, &shard.config.security.nodes),
                );
                if let Some(Err(error)) = race(replication.serve(stream, &hello), is_over).await
                    && !error.is_routine()
                {
                    tracing::warn!(
                        "closed the connection from node {}: {error}",
                        NodeId::of_raft_id(hello.raft_id)
                    );
                }
                drop(ticket);
            });
        }
    }

    async fn serve(&self, stream: Channel<E>, hello: &Hello) -> Result<(), PeerError> {
        if hello.has_errands {
            return rpc::serve_peer(&self.shard, &stream).await;
        }
        let peer =
            Peer::new(self.shard.clients.next_connection_id(), stream, Ipv4Addr::UNSPECIFIED.into(), 0);
        race(self.feed(&peer, hello), peer.idle_for(SILENCE)).await.unwrap_or(Ok(()))
    }

    async fn feed(&self, peer: &Peer<E>, hello: &Hello) -> Result<(), PeerError> {
        let mut link = Link::<E>::new(&peer.stream, &self.shard.storage.buffers, MAX_ASKS_FRAME_BYTES);
        let follower = NodeInEpoch { id: NodeId::of_raft_id(hello.raft_id), epoch: hello.node_epoch };
        let (asked, agenda, deferred, unsent, slices) = Default::default();
        let outbox = Outbox::new(&self.shard, peer);
        let mut feed = Feed {
            replication: self,
            follower,
            image: self.image(),
            asked,
            agenda,
            deferred,
            outbox,
            unsent,
            slices,
        };
        let _subscription = poll_fn(|cx| self.shard.topics_changed.subscribe(cx.waker()).into()).await;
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
            while let Some((mut asks, _)) = link.arrived::<Asks>()? {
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
        if self.asked.len() > 2 * self.replication.shard.config.settings.max_partitions {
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
                self.replication.shard.meters.bytes_to_followers.add(supply.records.len);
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
            if let Some(repair) = supply_repair(&self.replication.shard, self.follower.id, ask).await {
                self.unsent.repairs.push(repair);
                self.send().await?;
                self.unsent.repairs.clear();
            }
        }
        Ok(())
    }

    async fn send(&mut self) -> Result<(), PeerError> {
        let encode = |out: &mut _, marks: &mut _| encode_message(&self.unsent, out, marks);
        self.outbox.send_with_records(encode, self.slices.iter().map(Option::as_ref)).await?;
        self.unsent.supplies.clear();
        self.slices.clear();
        Ok(())
    }

    /// What to tell the follower about one partition now, if anything.
    async fn supply(&mut self, key: PartitionKey, is_overdue: bool) -> Option<(Supply, Option<Slice<E>>)> {
        let Replication { shard, sending, .. } = self.replication;
        let asked = self.asked.get_mut(&key)?;
        let replica = shard.topics().replica(key)?;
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
            if !fits(&log, &ask, replica.state().is_trusted(node.id), &mut supply) {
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
