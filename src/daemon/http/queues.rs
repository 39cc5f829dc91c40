//! Collects the figures of share groups from the partitions' leaders.

use std::collections::BTreeSet;

use futures_util::{StreamExt, stream};
use tokio::time::Instant;

use super::collector::{MetricsCollector, REQUEST_TIMEOUT};
use super::lag::BROKERS_AT_ONCE;
use crate::broker::metrics::QueueFigures;
use crate::broker::rpc::QueueFiguresRequest;
use crate::metadata::Image;
use crate::protocol::ids::{BrokerId, NodeId};

/// The figures of share groups, with an entry for each group and partition.
#[derive(Default)]
pub struct Queues {
    /// The entries that fit within the limit, ordered by group and partition.
    pub listed: Vec<QueueFigures>,
    /// The number of entries that did not fit.
    pub omitted: u64,
    /// The leaders that have answered.
    pub answered: BTreeSet<BrokerId>,
}

/// Asks the leaders on `node`, or with `None` all leaders, for up to `max_rows` entries in all.
pub async fn list_queues(
    collector: &MetricsCollector,
    image: &Image,
    node: Option<NodeId>,
    max_rows: u32,
) -> Queues {
    let mut queues = Queues::default();
    // Until the cluster has share groups, some of its nodes may not know the request.
    if !image.has_share_groups() {
        return queues;
    }
    let partitions = image.topics.values().flat_map(|topic| &topic.partitions);
    let led = partitions.filter(|it| it.has_leader() && node.is_none_or(|node| it.leader == node));
    let leaders: BTreeSet<_> = led.map(|partition| partition.leader_broker()).collect();
    let deadline = Instant::now() + REQUEST_TIMEOUT;
    let requests = leaders.into_iter().map(async |leader| {
        (
            leader,
            collector
                .send(deadline, leader, QueueFiguresRequest { max_rows })
                .await,
        )
    });
    let mut replies = stream::iter(requests).buffer_unordered(BROKERS_AT_ONCE);
    while let Some((leader, reply)) = replies.next().await {
        let Some(reply) = reply.filter(|reply| !reply.error_code.is_error()) else {
            continue;
        };
        queues.answered.insert(leader);
        let Queues { listed, omitted, .. } = &mut queues;
        *omitted = omitted.saturating_add(reply.queue_count.saturating_sub(reply.queues.len() as u64));
        listed.extend(reply.queues);
        listed.sort_by(|a, b| (&a.group, a.partition).cmp(&(&b.group, b.partition)));
        // A partition that is changing its leader may be reported by both.
        listed.dedup_by(|a, b| (&a.group, a.partition) == (&b.group, b.partition));
        *omitted = omitted.saturating_add(listed.len().saturating_sub(max_rows as usize) as u64);
        listed.truncate(max_rows as usize);
    }
    queues
}
