//! Builds the dashboard's table of groups, which has a row for each group and each topic that it has offsets in.

use std::cmp::Reverse;
use std::time::Instant;

use serde::Serialize;
use serde_json::Value;

use crate::broker::replicas::Lease;
use crate::coordinator::group::GroupOffsetsLimits;
use crate::daemon::http::access::HttpError;
use crate::daemon::http::collector::MetricsCollector;
use crate::daemon::http::lag::{self, Lag};
use crate::daemon::http::listing::{self, Row, SortKey};
use crate::daemon::http::query::Query;
use crate::util::text::printable;

/// The limits on the whole table. One leader may be asked about all the offsets, and a request between nodes holds at
/// most 250,000 elements.
const LIMITS: GroupOffsetsLimits = GroupOffsetsLimits {
    rows: 100_000,
    offsets: 240_000,
};
/// A group whose oldest unread record has reached this age is far behind.
const FAR_BEHIND_SECONDS: f64 = 60.0;

#[derive(Default, Serialize)]
pub struct GroupRow {
    /// The group's id, for links.
    pub id: String,
    /// The id with escapes for the characters that cannot be shown.
    name: String,
    /// It is `None` in the one row of a group that has no offsets.
    pub topic: Option<String>,
    /// This and the next field are `None` if this node has no lease, so that it may have asked a former coordinator.
    state: Option<String>,
    pub members: Option<u32>,
    pub lag_records: Option<u64>,
    lag_seconds: Option<f64>,
    is_far_behind: bool,
}

impl GroupRow {
    /// Returns a key that is lowest for the worst row. First come the groups that are far behind, then those whose
    /// lag is unknown and so may be large, and then the others by their lag.
    fn rank(&self) -> impl Ord + use<> {
        let is_unknown = self.topic.is_some() && self.lag_records.is_none();
        Reverse((self.is_far_behind, is_unknown, self.lag_records.unwrap_or(0)))
    }
}

impl Row for GroupRow {
    fn texts(&self) -> impl Iterator<Item = &str> {
        [self.name.as_str()].into_iter().chain(self.topic.as_deref())
    }

    fn sort_key(&self, column: &str) -> Option<SortKey<'_>> {
        Some(match column {
            "name" => SortKey::Text(&self.name),
            "topic" => SortKey::text(self.topic.as_deref()),
            "state" => SortKey::text(self.state.as_deref()),
            "members" => SortKey::number(self.members),
            "lag_records" => SortKey::number(self.lag_records),
            "lag_seconds" => SortKey::number(self.lag_seconds.map(|seconds| (seconds * 1e3) as i64)),
            _ => return None,
        })
    }
}

#[derive(Default)]
pub struct GroupTable {
    /// The rows, with the worst first.
    pub rows: Vec<GroupRow>,
    group_count: u64,
    /// The number of groups that did not fit in [`LIMITS`].
    omitted: u64,
    has_missing_coordinators: bool,
}

impl GroupTable {
    pub async fn gather(collector: &MetricsCollector, lease: &Lease) -> Self {
        let image = collector.image().await;
        let groups = lag::list_groups(collector, &image, None, LIMITS).await;
        let log_offsets = lag::query_leaders(collector, &image, &groups, Vec::new()).await;
        let is_current = lease.is_held(Instant::now());
        let mut rows = Vec::new();
        for group in &groups.listed {
            let row = || GroupRow {
                id: group.name.clone(),
                name: printable(&group.name),
                state: is_current.then(|| group.state.clone()),
                members: is_current.then_some(group.members),
                ..GroupRow::default()
            };
            if group.topics.is_empty() {
                rows.push(row());
            }
            rows.extend(group.topics.iter().map(|topic| {
                let lag = is_current.then(|| Lag::of(topic, &image, &log_offsets));
                let Lag { records, seconds } = lag.unwrap_or_default();
                GroupRow {
                    topic: Some(topic.name.clone()),
                    lag_records: records,
                    lag_seconds: seconds,
                    is_far_behind: seconds.is_some_and(|seconds| seconds >= FAR_BEHIND_SECONDS),
                    ..row()
                }
            }));
        }
        rows.sort_by_key(GroupRow::rank);
        Self {
            rows,
            group_count: groups.listed.len() as u64 + groups.omitted,
            omitted: groups.omitted,
            has_missing_coordinators: !is_current || groups.has_missing_coordinators,
        }
    }

    /// Returns the body of `/dashboard/groups`.
    pub fn page(&self, query: &Query) -> Result<Value, HttpError> {
        let mut page = listing::page(&self.rows, query)?;
        page["group_count"] = self.group_count.into();
        page["omitted"] = self.omitted.into();
        page["has_missing_coordinators"] = self.has_missing_coordinators.into();
        Ok(page)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_lag_is_worst_and_an_unknown_one_is_worse_than_a_large_one() {
        let row = |lag_records, is_far_behind| GroupRow {
            topic: Some("orders".to_owned()),
            lag_records,
            is_far_behind,
            ..GroupRow::default()
        };
        let worst_first = [
            row(Some(5), true),
            row(None, false),
            row(Some(900), false),
            row(Some(1), false),
            row(Some(0), false),
        ];
        assert!(worst_first.is_sorted_by(|a, b| a.rank() < b.rank()));
    }
}
