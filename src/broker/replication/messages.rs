//! The messages of the replica fetch protocol, between a follower's shard and a leader's shard.
//!
//! An empty message keeps the connection alive. The order and tags of the fields are part of the protocol between
//! nodes.

use bytes::Bytes;

use crate::protocol::ids::{LeaderEpoch, Offset, TopicIdPartition};
use crate::protocol::wire::{DivergingEpoch, Records, structs};
use crate::storage::log::LogHistory;
use crate::storage::share_state::{ShareChange, ShareVersion};

structs! {
    /// One frame from a follower.
    FollowerMessage {
        fetches: Vec<ReplicaFetch>,
        /// The partitions that the follower no longer fetches from this leader.
        forgotten: Vec<TopicIdPartition>,
    } + { 0 => repairs: Vec<RepairRequest> [0..] }
    /// Asks for the batches from an offset on, because the follower's own copy of them is damaged.
    #[derive(Copy)]
    RepairRequest { key: TopicIdPartition, leader_epoch: LeaderEpoch, from: Offset }
    /// Asks for the batches after the end of the follower's log, and acknowledges all before it. It replaces any
    /// earlier fetch of the partition.
    #[derive(Copy)]
    ReplicaFetch {
        key: TopicIdPartition,
        leader_epoch: LeaderEpoch,
        /// The leader epoch of the follower's last batch.
        last_epoch: LeaderEpoch,
        /// The follower's log end offset, which is the offset to fetch.
        end: Offset,
        /// The follower's log start offset.
        start: Offset,
        /// The offset below which the follower has compacted its log.
        compacted_below: Offset,
    } + {
        /// The version of the share state that the follower has stored locally.
        0 => share_version: ShareVersion [0..],
        /// Whether the follower's disk is too full for batches, so that it asks only for changes of the share state.
        1 => wants_no_batches: bool [0..],
    }

    /// One frame from a leader.
    LeaderMessage { responses: Vec<ReplicaFetchResponse> } + { 0 => repairs: Vec<RepairResponse> [0..] }
    /// Answers a repair request. `records` is empty if the leader has already deleted the requested offset. A leader
    /// whose own copy of that offset is unreadable sends no response.
    RepairResponse { request: RepairRequest, records: Bytes }
    /// Completes a replica fetch. A response that has nothing but `leader_offsets` leaves the fetch pending.
    ReplicaFetchResponse {
        key: TopicIdPartition,
        leader_epoch: LeaderEpoch,
        /// The `end` of the fetch that this response answers.
        fetch_offset: Offset,
        /// Set if the follower must truncate. Its log diverges from the leader's no later than where this epoch ends.
        diverging: Option<DivergingEpoch>,
        /// Set if the two logs have nothing in common. The follower must empty its log, and start it at this offset.
        restart_at: Option<Offset>,
        leader_offsets: LeaderOffsets,
        records: Records,
    } + {
        /// With `restart_at` in a tiered partition, the state of the batches that the follower does not copy.
        0 => history: Option<Box<LogHistory>> [0..],
        1 => share_change: Option<Box<ShareChange>> [0..],
    }
    /// The offsets that a follower learns from its leader.
    #[derive(Copy)]
    LeaderOffsets {
        high_watermark: Offset,
        /// The leader's log start offset.
        start: Offset,
        /// The offset below which all replicas have compacted their logs, so that tombstones there may be removed.
        all_compacted_below: Offset,
    } + {
        /// The batches below this offset are older than `producer.id.expiration.ms`. The follower forgets the producers
        /// that have no later batch, as the leader has done.
        0 => producers_expired_below: Offset [0..],
    }
}
