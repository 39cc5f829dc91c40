//! Builds the dashboard's table of queues, which has a row for each share group and each of its topics.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Instant;

use serde::Serialize;
use serde_json::Value;

use crate::broker::metrics::QueueFigures;
use crate::broker::replicas::Lease;
use crate::daemon::http::access::HttpError;
use crate::daemon::http::collector::MetricsCollector;
use crate::daemon::http::listing::{self, Row, SortKey};
use crate::daemon::http::query::Query;
use crate::daemon::http::queues::list_queues;
use crate::metadata::Partition;
use crate::util::text::printable;

/// The limit on the pairs of a group and a partition that the table sums up.
const MAX_PARTITIONS: u32 = 100_000;

#[derive(Clone, Serialize)]
struct QueueRow {
    /// The group's id, for links.
    id: String,
    /// The id with escapes for the characters that cannot be shown.
    name: String,
    topic: String,
    /// They are `None` if they may lack some of the topic's partitions.
    sums: Option<Sums>,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Sums {
    backlog: u64,
    in_flight: u64,
    redeliveries: u64,
    dead_letters: u64,
    waiting_dead_letters: u64,
}

impl Sums {
    fn add(&mut self, more: &QueueFigures) {
        for (sum, more) in [
            (&mut self.backlog, more.backlog),
            (&mut self.in_flight, more.in_flight),
            (&mut self.redeliveries, more.redeliveries),
            (&mut self.dead_letters, more.dead_letters),
            (&mut self.waiting_dead_letters, more.waiting_dead_letters),
        ] {
            *sum = sum.saturating_add(more);
        }
    }
}

/// Returns a key that is lowest for the worst row. First come the queues whose dead letters wait, then those whose
/// backlog is unknown and so may be large, and then the others by their backlog.
fn rank(sums: Option<Sums>) -> impl Ord {
    let known = sums.unwrap_or_default();
    Reverse((known.waiting_dead_letters > 0, sums.is_none(), known.backlog))
}

impl Row for QueueRow {
    fn texts(&self) -> impl Iterator<Item = &str> {
        [self.name.as_str(), self.topic.as_str()].into_iter()
    }

    fn sort_key(&self, column: &str) -> Option<SortKey<'_>> {
        Some(match column {
            "name" => SortKey::Text(&self.name),
            "topic" => SortKey::Text(&self.topic),
            "backlog" => SortKey::number(self.sums.map(|sums| sums.backlog)),
            "in_flight" => SortKey::number(self.sums.map(|sums| sums.in_flight)),
            "redeliveries" => SortKey::number(self.sums.map(|sums| sums.redeliveries)),
            "dead_letters" => SortKey::number(self.sums.map(|sums| sums.dead_letters)),
            _ => return None,
        })
    }
}

#[derive(Default)]
pub struct QueueTable {
    /// The rows, with the worst first.
    rows: Vec<QueueRow>,
}

impl QueueTable {
    pub async fn gather(collector: &MetricsCollector, lease: &Lease) -> Self {
        let image = collector.image().await;
        let queues = list_queues(collector, &image, None, MAX_PARTITIONS).await;
        let is_current = lease.is_held(Instant::now());
        let cut_group = queues
            .listed
            .last()
            .filter(|_| queues.omitted > 0)
            .map(|last| &last.group);
        let has_answered = |it: &Partition| it.has_leader() && queues.answered.contains(&it.leader_broker());
        let mut rows = BTreeMap::new();
        for figures in &queues.listed {
            let Some(topic) = image.topic_by_id(figures.partition.topic_id) else {
                continue;
            };
            let group = &figures.group;
            let row = rows.entry((group, &topic.name)).or_insert_with(|| QueueRow {
                id: group.clone(),
                name: printable(group),
                topic: topic.name.to_string(),
                sums: (is_current && cut_group != Some(group) && topic.partitions.iter().all(has_answered))
                    .then(Sums::default),
            });
            if let Some(sums) = &mut row.sums {
                sums.add(figures);
            }
        }
        let mut rows: Vec<_> = rows.into_values().collect();
        rows.sort_by_key(|row| rank(row.sums));
        Self { rows }
    }

    /// Returns the body of `/dashboard/queues`. The parameter `group` limits it to one group.
    pub fn page(&self, query: &Query) -> Result<Value, HttpError> {
        let Some(group) = query.get("group") else {
            return listing::page(&self.rows, query);
        };
        let of_group = self
            .rows
            .iter()
            .filter(|row| row.id == group || row.name == group);
        listing::page(&Vec::from_iter(of_group.cloned()), query)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_dead_letters_are_worst_and_an_unknown_backlog_is_worse_than_a_large_one() {
        let sums = |waiting_dead_letters, backlog| {
            Some(Sums {
                waiting_dead_letters,
                backlog,
                ..Sums::default()
            })
        };
        let worst_first = [sums(1, 1), None, sums(0, 900), sums(0, 0)];
        assert!(worst_first.is_sorted_by(|a, b| rank(*a) < rank(*b)));
    }
}
