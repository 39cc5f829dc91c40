//! Answers the shard request for the figures of the share groups in the partitions that the shard leads.

use crate::broker::rpc::{QueueFiguresReply, QueueFiguresRequest};
use crate::broker::share::SharePartitions;
use crate::coordinator::group::shortened;
use crate::protocol::ids::TopicIdPartition;
use crate::protocol::wire::{ErrorCode, structs};
use crate::runtime::env::Env;

structs! {
    /// One share group's figures in one partition. The counts are from when its leader took over.
    QueueFigures {
        /// The group's id, shortened if it is long.
        group: String,
        partition: TopicIdPartition,
        backlog: u64,
        in_flight: u64,
        waiting_dead_letters: u64,
        accepted: u64,
        redeliveries: u64,
        expired_locks: u64,
        dead_letters: u64,
        discarded: u64,
    }
}

/// Returns the first figures in the order of groups and partitions, so that a limit always leaves out the same ones.
pub fn handle_queue_figures<E: Env>(
    shares: &SharePartitions<E>,
    request: QueueFiguresRequest,
) -> QueueFiguresReply {
    let mut all = shares.stats();
    all.sort_by(|a, b| (&a.group, a.key).cmp(&(&b.group, b.key)));
    let listed = all
        .iter()
        .take(request.max_rows as usize)
        .map(|stats| QueueFigures {
            group: shortened(&stats.group),
            partition: stats.key,
            backlog: stats.backlog,
            in_flight: stats.in_flight,
            waiting_dead_letters: stats.awaiting_dead_letter,
            accepted: stats.counts.accepted,
            redeliveries: stats.counts.redelivered,
            expired_locks: stats.counts.expired,
            dead_letters: stats.counts.dead_lettered,
            discarded: stats.counts.discarded,
        });
    QueueFiguresReply {
        error_code: ErrorCode::NONE,
        queues: listed.collect(),
        queue_count: all.len() as u64,
    }
}
