//! Ends the transactions that are open in a partition although no coordinator will ever end them.
//!
//! That takes lost data, as after a power cut or an unclean election, or a coordinator that vouched for a
//! write without knowing that it had been replaced. Left alone, one would stop every reader of committed
//! records for good.

use std::time::Duration;

use super::markers;
use crate::broker::rpc::messages::{Doubt, Inquiry, Marked, Markers, Outcome};
use crate::broker::rpc::send;
use crate::broker::state::Shard;
use crate::coordinator::transaction::{Fate, Producer};
use crate::metadata::TRANSACTIONS_TOPIC;
use crate::protocol::ids::Offset;
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::Env;
use crate::storage::log::Seal;

const MAX_DOUBTS: usize = 4096;

struct Suspect {
    doubt: Doubt,
    partition: Marked,
    seal: Seal,
}

pub(in crate::broker) async fn keep_looking<E: Env>(shard: &Shard<E>) {
    let pause_ms = shard.config.settings.orphan_check_ms;
    loop {
        E::sleep(Duration::from_millis(pause_ms as u64)).await;
        let mut suspects = suspects(shard, E::wall_ms() - pause_ms);
        while !suspects.is_empty() {
            let some = suspects.split_off(suspects.len().saturating_sub(MAX_DOUBTS));
            let doubted = inquire(shard, some, false).await.into_iter().map(|(suspect, _)| suspect).collect();
            for (suspect, fate) in inquire(shard, doubted, true).await {
                end(shard, suspect, fate == Fate::Committed as u8).await;
            }
        }
    }
}

fn suspects<E: Env>(shard: &Shard<E>, begun_before_ms: i64) -> Vec<Suspect> {
    let topics = shard.replicas.topics();
    let mut suspects = Vec::new();
    for replica in topics.replicas().filter(|replica| replica.leads()) {
        let ((topic_id, index), Some(log)) = (replica.key, replica.log()) else { continue };
        for open in log.producers().transactions.open().filter(|open| open.begun_ms <= begun_before_ms) {
            let topic =
                topics.with_id(topic_id).map(|hosted| hosted.topic.name.to_string()).unwrap_or_default();
            suspects.push(Suspect {
                doubt: Doubt {
                    producer_id: open.producer_id,
                    epoch: open.epoch,
                    topic,
                    partition: index as i32,
                },
                partition: Marked {
                    topic_id,
                    index: index as i32,
                    leader_epoch: replica.state().leader_epoch,
                },
                seal: log.seal_of(open.producer_id),
            });
        }
    }
    suspects
}

/// The suspects that no coordinator will end, with their fates. A partition does not know a producer's
/// transactional id, so it asks them all, and gives none unless all have answered.
async fn inquire<E: Env>(shard: &Shard<E>, suspects: Vec<Suspect>, is_final: bool) -> Vec<(Suspect, u8)> {
    let topic = shard.replicas.topics().applied_image.topics.get(TRANSACTIONS_TOPIC).cloned();
    let mut left: Vec<_> = suspects.into_iter().map(|suspect| (suspect, Fate::Unknown as u8)).collect();
    for (partition, state) in (0..).zip(topic.iter().flat_map(|topic| &topic.partitions)) {
        if left.is_empty() {
            break;
        }
        let doubts = left.iter().map(|(suspect, _)| suspect.doubt.clone()).collect();
        let fates = send(shard, state.leader_broker(), Inquiry { partition, is_final, doubts })
            .await
            .unwrap_or_default()
            .fates;
        let updated = left.into_iter().zip(fates).map(|((suspect, known), fate)| (suspect, fate.max(known)));
        left = updated.filter(|(_, fate)| *fate < Fate::Pending as u8).collect();
    }
    left
}

/// Aborts a transaction that is still open although its coordinator has begun the producer's next.
pub(in crate::broker) async fn abort<E: Env>(
    shard: &Shard<E>,
    topic: &str,
    index: i32,
    (producer_id, epoch): Producer,
    seal: Seal,
) {
    let Ok(topic_id) = shard.replicas.topics().named(topic).map(|hosted| hosted.topic.id) else { return };
    let doubt = Doubt { producer_id, epoch, topic: topic.to_owned(), partition: index };
    end(shard, Suspect { doubt, partition: Marked { topic_id, index, leader_epoch: seal.0 }, seal }, false)
        .await;
}

async fn end<E: Env>(shard: &Shard<E>, Suspect { doubt, partition, seal }: Suspect, commits: bool) {
    let Doubt { producer_id, epoch, topic, .. } = doubt;
    let markers = Markers {
        producer_id,
        epoch,
        commits,
        coordinator_epoch: -1,
        decision: Offset::NONE,
        partitions: Vec::new(),
    };
    if markers::write(shard, &markers, partition, Some(seal)).await.is_ok() {
        tracing::warn!(
            topic,
            partition = partition.index,
            producer_id = producer_id.0,
            commits,
            "ended a transaction that no coordinator was going to end"
        );
    }
}

pub(in crate::broker) async fn answer<E: Env>(
    shard: &Shard<E>,
    inquiry: Inquiry,
) -> Result<Outcome, ErrorCode> {
    let doubted: Vec<_> = inquiry
        .doubts
        .iter()
        .map(|it| ((it.producer_id, it.epoch), it.topic.as_str(), it.partition))
        .collect();
    let host = shard.coordinators.transactions.runtime_at(inquiry.partition as usize)?;
    let fates = host.run(|coordinator, turn| {
        if inquiry.is_final {
            coordinator.prove_leadership(turn);
        }
        coordinator.fates(&doubted)
    });
    Ok(Outcome { fates: fates.await?.into_iter().map(|fate| fate as u8).collect(), ..Outcome::default() })
}
