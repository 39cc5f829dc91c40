//! Writes a share partition's dead letters (KIP-1191).
//!
//! A record is done only when its dead letter is committed. Until then the stored state lists it, so a new leader goes on
//! with the job, and the group cannot get further ahead of it than of any other unfinished record. Nothing gives up
//! after some attempts. The price is that a dead letter may be written twice.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::dead_letter_batch::{DeadLetterBatch, DeadLetterSource};
use super::dead_letter_topic::{Destination, find_destination};
use super::partition::{SharePartition, until_committed};
use crate::broker::rpc::WriteDeadLetters;
use crate::broker::state::Shard;
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::{Budget, Env, race};

/// How many batches of dead letters a shard builds and sends at once.
const MAX_CONCURRENT_WRITES: usize = 8;
const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(3);

pub(super) struct DeadLetterWriter<E: Env> {
    shard: Rc<Shard<E>>,
    writes: Budget,
}

impl<E: Env> DeadLetterWriter<E> {
    pub fn new(shard: Rc<Shard<E>>) -> Self {
        Self {
            shard,
            writes: Budget::new(MAX_CONCURRENT_WRITES),
        }
    }

    /// Writes dead letters until the partition has no more, or is no longer current.
    pub async fn write_all(&self, partition: &Rc<SharePartition<E>>) {
        let mut last_error = None;
        let mut pause = FIRST_RETRY_PAUSE;
        while partition.is_current() && partition.has_dead_letters() {
            let seen = self.shard.replicas.applied_image();
            let error = self.write_some(partition).await.err();
            let previous = std::mem::replace(&mut last_error, error.clone());
            let Some(error) = error else {
                pause = FIRST_RETRY_PAUSE;
                E::yield_if_needed().await;
                continue;
            };
            // A change of leader also fails an attempt or two, which is not worth a warning.
            let next_pause = LONGEST_RETRY_PAUSE.min(2 * pause);
            if next_pause == LONGEST_RETRY_PAUSE && (pause < next_pause || previous.as_ref() != Some(&error))
            {
                tracing::warn!(
                    group = ?partition.group,
                    partition = %partition.leader.log.dir().display(),
                    "cannot write dead letters, and will keep trying: {error}"
                );
            }
            // Most causes end with a change of the metadata, such as a new topic, setting or leader.
            let replicas = &self.shard.replicas;
            let has_new_image = || !Arc::ptr_eq(&seen, &replicas.topics().applied_image);
            race(replicas.image_applied.until(has_new_image), E::sleep(pause)).await;
            pause = next_pause;
        }
        partition.has_dead_letter_writer.set(false);
    }

    /// Has the batch appended once, and keeps asking until its leader knows whether it is committed.
    async fn send(&self, destination: &Destination, mut batch: Bytes) -> ErrorCode {
        let mut uncommitted = None;
        loop {
            let request = WriteDeadLetters {
                partition: destination.partition,
                batch: std::mem::take(&mut batch),
                uncommitted,
            };
            match self.shard.rpc.call(destination.leader, request).await {
                Some(reply) if reply.uncommitted.is_some() => uncommitted = reply.uncommitted,
                reply => return reply.map_or(ErrorCode::REQUEST_TIMED_OUT, |reply| reply.error_code),
            }
        }
    }

    /// Writes one batch. The error is a sentence for the operator.
    async fn write_some(&self, partition: &Rc<SharePartition<E>>) -> Result<(), String> {
        let shard = &*self.shard;
        let leader = &partition.leader;
        let letters: Vec<_> = partition.deliveries.borrow().dead_letters().collect();
        // A rejection that is not committed may be lost, and its record may then be accepted after all.
        let not_stored = |code| format!("the group's state cannot be stored ({code})");
        partition.store().map_err(|error| not_stored(error.code))?;
        (until_committed(leader, leader.required_share_version()).await).map_err(not_stored)?;

        let image = shard.replicas.applied_image();
        let settings = image.group_settings(&partition.group, &shard.config.settings);
        let finish = |offsets: Vec<_>, were_written| {
            let finished = (shard.shares).update(partition, |deliveries| {
                deliveries.finish_dead_letters(offsets.into_iter(), were_written)
            });
            finished.map_err(|error| not_stored(error.code))
        };
        let key = leader.replica.key;
        let source = DeadLetterSource {
            topic: &image
                .topic_by_id(key.topic_id)
                .ok_or("the source topic is deleted")?
                .name,
            index: key.index,
            group: &partition.group,
        };
        // A record of the dead-letter topic itself is there already, and a copy of it would fail again without end.
        let Some(topic) = settings.dead_letter_topic.filter(|&name| name != source.topic) else {
            return finish(
                letters.into_iter().map(|letters| letters.offsets).collect(),
                false,
            );
        };
        let destination = find_destination(shard, topic, source.index).await?;

        let _slot = self.writes.take(1).await;
        let mut batch = DeadLetterBatch::new(source, destination.settings, E::wall_ms());
        if settings.copies_dead_letters {
            (batch
                .add_copies(&leader.log, shard.remote_reader.as_ref(), &letters)
                .await)
                .map_err(|code| format!("the records cannot be read ({code})"))?;
        } else {
            batch.add_without_records(&letters);
        }
        let (bytes, offsets) = batch
            .finish::<E>()
            .await
            .map_err(|reason| format!("topic {topic} {reason}"))?;
        if !partition.is_current() {
            return Err(not_stored(ErrorCode::NOT_LEADER_OR_FOLLOWER));
        }
        match self.send(&destination, bytes.into()).await {
            ErrorCode::NONE => finish(offsets, true),
            code => Err(format!(
                "partition {} of topic {topic} does not take them ({code})",
                destination.partition.index
            )),
        }
    }
}
