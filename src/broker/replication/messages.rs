//! What a follower's shard and a leader's shard say to each other. An empty message keeps the
//! connection alive.

use crate::broker::replicas::PartitionKey;
use crate::protocol::ids::{LeaderEpoch, Offset, Uuid};
use crate::protocol::wire::{Bytes, DivergingEpoch, Records, structs};

structs! {
    Asks { asks: Vec<Ask>, withdrawn: Vec<Key> } + { 0 => repairs: Vec<RepairAsk> [0..] }
    /// Asks for the batches from an offset on, which the follower has but cannot read.
    #[derive(Copy)]
    RepairAsk { key: Key, leader_epoch: LeaderEpoch, from: Offset }
    #[derive(Copy)]
    Key { topic_id: Uuid, index: u32 }
    /// Replaces any earlier ask for the partition.
    #[derive(Copy)]
    Ask {
        key: Key,
        leader_epoch: LeaderEpoch,
        /// The follower's log: the epoch of its last batch, its end, its start, and how far it is compacted.
        last_epoch: LeaderEpoch,
        end: Offset,
        start: Offset,
        clean_below: Offset,
    }

    Supplies { supplies: Vec<Supply> } + { 0 => repairs: Vec<Repair> [0..] }
    /// `records` is empty if the leader no longer has that offset. One that cannot read it either does not answer.
    Repair { ask: RepairAsk, records: Bytes }
    /// Uses up the ask that it names, unless it has nothing but `news`.
    Supply {
        key: Key,
        leader_epoch: LeaderEpoch,
        asked_end: Offset,
        /// The follower's log parts from the leader's, at the latest where the leader's epoch ends.
        diverging: Option<DivergingEpoch>,
        /// The two logs have nothing in common, and the leader's begins here.
        restart_at: Option<Offset>,
        news: News,
        records: Records,
    }
    #[derive(Copy)]
    News { high_watermark: Offset, start: Offset, all_clean_below: Offset } + {
        // The batches below this offset are too old to keep their producers from expiring.
        0 => producers_expired_below: Offset [0..],
    }
}

impl From<Key> for PartitionKey {
    fn from(key: Key) -> Self {
        (key.topic_id, key.index)
    }
}

impl From<PartitionKey> for Key {
    fn from((topic_id, index): PartitionKey) -> Self {
        Self { topic_id, index }
    }
}
