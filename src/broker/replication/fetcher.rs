//! The follower's side of a connection: asks for partitions, and appends or truncates as it is told.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::messages::{Ask, Asks, Repair, Supplies, Supply};
use super::repair::{MAX_REPAIRS_PER_FRAME, repair_ask, take_repair};
use super::sources::Source;
use super::{DEFERRAL, KEEPALIVE, MAX_PARTITIONS_PER_FRAME, Replication, SILENCE};
use crate::broker::replicas::{PartitionKey, Replica};
use crate::broker::state::Purpose;
use crate::metadata::ProtocolVersion;
use crate::net::channel::Channel;
use crate::net::internode::{Link, MAX_FRAME_BYTES, PeerError};
use crate::protocol::ids::Offset;
use crate::protocol::wire::DivergingEpoch;
use crate::runtime::env::{Env, race};
use crate::storage::log::Log;

const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// After a failure that an operator should know of, so that the log is not flooded.
const WARNING_PAUSE: Duration = Duration::from_secs(1);
/// No more is read while the shard's write queues hold this much.
const MAX_QUEUED_BYTES: usize = 64 << 20;

type Followed<E> = (Rc<Replica<E>>, Rc<Log<E>>);

struct Fetcher<'a, E: Env> {
    replication: &'a Replication<E>,
    source: &'a Source<E>,
    /// The latest ask for each partition, and whether the leader has yet to answer it.
    asked: BTreeMap<PartitionKey, (Ask, bool)>,
    deferred: BTreeSet<PartitionKey>,
}

impl<E: Env> Replication<E> {
    pub(super) async fn fetch_from(&self, source: &Source<E>) {
        let is_over = || source.agenda.filled.until(|| source.is_over());
        while !source.is_over() {
            let outcome = match race(self.dialer.dial(source.leader, Purpose::ReplicaFetch), is_over()).await
            {
                Some(Ok(stream)) => self.fetch(source, &stream).await,
                Some(Err(error)) => Err(error),
                None => return,
            };
            let news = outcome.err().filter(|error| !error.is_routine());
            news.iter()
                .for_each(|error| tracing::warn!("cannot fetch from broker {}: {error}", source.leader));
            race(E::sleep(if news.is_some() { WARNING_PAUSE } else { RETRY_PAUSE }), is_over()).await;
        }
    }

    async fn fetch(&self, source: &Source<E>, stream: &Channel<E>) -> Result<(), PeerError> {
        let storage = &self.storage;
        let mut link = Link::<E>::new(stream, &self.buffers, MAX_FRAME_BYTES);
        let mut fetcher =
            Fetcher { replication: self, source, asked: BTreeMap::new(), deferred: BTreeSet::new() };
        let mut heard_at = E::now();
        let mut keepalive_at = E::now();
        let mut deferred_until = None::<Instant>;
        while !source.is_over() {
            let now = E::now();
            if now >= keepalive_at {
                keepalive_at = now + KEEPALIVE;
                link.queue(&fetcher.repair_asks());
                // Retention and compaction do not put a partition on the agenda.
                source.replicas.borrow().keys().for_each(|key| source.agenda.add(*key));
            }
            if deferred_until.take_if(|until| *until <= now).is_some() {
                std::mem::take(&mut fetcher.deferred).into_iter().for_each(|key| source.agenda.add(key));
            }
            fetcher.ask(&mut link).await;
            if !fetcher.deferred.is_empty() {
                deferred_until.get_or_insert(now + DEFERRAL);
            }
            let deadline = deferred_until.map_or(keepalive_at, |until| until.min(keepalive_at));
            if Self::wait(&mut link, &source.agenda, || source.is_over(), deadline).await? {
                while let Some((Supplies { supplies, repairs }, frame)) = link.next_message()? {
                    for supply in &supplies {
                        fetcher.take(supply, frame).await?;
                    }
                    for repair in &repairs {
                        Box::pin(fetcher.take_repair(repair, &mut link)).await;
                    }
                }
                while storage.queued_bytes() >= MAX_QUEUED_BYTES && !source.is_over() {
                    E::sleep(Duration::from_millis(1)).await;
                }
                heard_at = E::now();
            } else if E::now() > heard_at + SILENCE {
                return Err(PeerError::timed_out());
            }
            E::yield_if_needed().await;
        }
        Ok(())
    }
}

impl<E: Env> Fetcher<'_, E> {
    /// A replica that still follows this source, with its log.
    fn replica(&self, key: PartitionKey) -> Option<Followed<E>> {
        let replica = self.source.replicas.borrow().get(&key)?.clone();
        let log = replica.log().filter(|_| replica.state().leader_broker() == self.source.leader)?;
        Some((replica, log))
    }

    /// Damage that the leader shares gets no answer, so the choice is random, lest that hold up all the rest.
    fn repair_asks(&self) -> Asks {
        let mut repairs = Vec::new();
        if self.replication.storage.damage_stats.damaged_ranges.get() > 0 {
            let followed =
                Vec::from_iter(self.source.replicas.borrow().keys().filter_map(|key| self.replica(*key)));
            repairs.extend(followed.iter().filter_map(|(replica, log)| repair_ask(replica, log)));
            let first = E::random() as usize % repairs.len().max(1);
            repairs.rotate_left(first);
            repairs.truncate(MAX_REPAIRS_PER_FRAME);
        }
        Asks { repairs, ..Asks::default() }
    }

    async fn take_repair(&self, repair: &Repair, link: &mut Link<'_, E>) {
        let Some((replica, log)) = self.replica(repair.ask.key.into()) else { return };
        if take_repair(&replica, &log, repair).await {
            link.queue(&Asks { repairs: Vec::from_iter(repair_ask(&replica, &log)), ..Asks::default() });
        }
    }

    /// Whether cutting the log at `offset` would destroy committed records, with no unclean election to account for it.
    fn must_keep(&self, replica: &Replica<E>, log: &Log<E>, offset: Offset) -> bool {
        let committed = log.high_watermark();
        let their_epoch = log.epochs().epoch_at(committed + -1);
        // A controller of the first version does not record its unclean elections.
        let is_excused = self.replication.image().protocol_version == ProtocolVersion::FIRST
            || replica.state().unclean_election.is_some_and(|election| election.epoch > their_epoch);
        offset.max(log.start_offset()) < committed && !is_excused
    }

    async fn ask(&mut self, link: &mut Link<'_, E>) {
        let mut message = Asks::default();
        for (place, key) in self.source.agenda.take().into_iter().enumerate() {
            #[cfg(test)]
            crate::testing::sim::Bug::truncate_to_high_watermark(
                self.replica(key),
                self.asked.contains_key(&key),
            )
            .await;
            match self.replica(key) {
                Some((replica, log)) => message.asks.extend(self.next_ask(&replica, &log)),
                None => message.withdrawn.extend(self.asked.remove(&key).map(|(ask, _)| ask.key)),
            }
            if message.asks.len() + message.withdrawn.len() >= MAX_PARTITIONS_PER_FRAME {
                link.queue(&std::mem::take(&mut message));
            }
            if place % 256 == 255 {
                E::yield_if_needed().await;
            }
        }
        if message != Asks::default() {
            link.queue(&message);
        }
    }

    fn next_ask(&mut self, replica: &Replica<E>, log: &Log<E>) -> Option<Ask> {
        replica.listen(&self.source.agenda);
        let ask = Ask {
            key: replica.key.into(),
            leader_epoch: replica.state().leader_epoch,
            last_epoch: log.last_epoch(),
            end: log.end_offset(),
            start: log.start_offset(),
            clean_below: log.clean_below(),
        };
        // An ask acknowledges the whole log, so it waits for the writer, which then puts it on the agenda.
        if self.asked.get(&replica.key) == Some(&(ask, true)) || log.local_ack_offset() < ask.end {
            return None;
        }
        let Replication { config, receiving, .. } = self.replication;
        if replica.may_throttle(config.node_id) && !receiving.is_open(E::now())
            || self.lacks_room(replica.key)
        {
            self.deferred.insert(replica.key);
            return None;
        }
        self.asked.insert(replica.key, (ask, true));
        Some(ask)
    }

    /// Internal topics may use the disk's reserve, as they do on their leader.
    fn lacks_room(&self, (topic_id, _): PartitionKey) -> bool {
        let Replication { storage, replicas, .. } = self.replication;
        storage.disk_budget.is_used_up()
            && !replicas.topics().with_id(topic_id).is_ok_and(|it| it.topic.is_internal())
    }

    async fn take(&mut self, supply: &Supply, frame: &[u8]) -> Result<(), PeerError> {
        let key = supply.key.into();
        let epoch = supply.leader_epoch;
        let Some((replica, log)) =
            self.replica(key).filter(|(replica, _)| replica.state().leader_epoch == epoch)
        else {
            return Ok(());
        };
        let records = supply.records.in_frame(frame);
        let is_news_only = records.is_empty() && supply.diverging.is_none() && supply.restart_at.is_none();
        // An ask that was renewed while its answer was on the way is answered twice.
        let is_current = |(ask, is_open): &&mut (Ask, bool)| {
            *is_open && (ask.end, log.end_offset()) == (supply.asked_end, ask.end)
        };
        // Never the high watermark, which a follower learns late (KIP-101, KIP-279).
        let parting = supply.diverging.as_ref().map(|&DivergingEpoch { epoch: shared, end_offset }| {
            log.epochs().end_of(shared, log.end_offset()).map_or(end_offset, |(_, end)| end.min(end_offset))
        });
        let refused = supply.restart_at.or(parting).filter(|&offset| self.must_keep(&replica, &log, offset));
        match (self.asked.get_mut(&key).filter(is_current), refused) {
            _ if is_news_only => {}
            (None, _) => return Ok(()),
            (Some((_, is_open)), None) => *is_open = false,
            // The ask stays open, so that it is not made again before something changes.
            (Some(_), Some(offset)) => {
                tracing::error!(
                    "the leader of {} lacks the committed records from offset {offset} to {}. This replica keeps them, \
                     and stays out of sync. Copy what you need, and then run `raudal cluster accept-loss` on the partition",
                    log.dir().display(),
                    log.high_watermark() + -1,
                );
                return Ok(());
            }
        }
        self.source.agenda.add(key);
        if let Some(offset) = supply.restart_at {
            tracing::info!(partition = %log.dir().display(), from = offset.0, "copying a partition afresh");
            replica.replace_log((&log, epoch), async |log| log.restart_at(offset).await).await;
        } else if let Some(offset) = parting {
            if !(0..log.end_offset().0).contains(&offset.0) {
                return Err(PeerError::Other(format!(
                    "it wants {} cut at offset {offset}, outside the log",
                    log.dir().display()
                )));
            }
            tracing::info!(partition = %log.dir().display(), from = log.end_offset().0, to = offset.0, "truncating to follow the leader");
            replica.replace_log((&log, epoch), async |log| log.truncate(offset).await).await;
        } else if log.may_have_missed_tombstones(supply.news.all_clean_below) {
            tracing::info!(partition = %log.dir().display(), "copying a compacted partition afresh");
            replica.replace_log((&log, epoch), async |log| log.restart_at(Offset(0)).await).await;
        } else {
            if replica.may_throttle(self.replication.config.node_id) {
                self.replication.receiving.spend(records.len(), E::now());
            }
            self.replication.meters.bytes_from_leaders.add(records.len());
            let copied = log.append_as_follower(records, epoch);
            copied.map_err(|error| {
                PeerError::Other(format!("what it sent for {} is wrong: {error}", log.dir().display()))
            })?;
            replica.hear_leader(&log, supply.news.start, supply.news.high_watermark);
            log.note_all_compacted_below(supply.news.all_clean_below);
            log.forget_producers_below(supply.news.producers_expired_below);
        }
        E::yield_if_needed().await;
        Ok(())
    }
}
