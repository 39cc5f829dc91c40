//! Samples the groups that one broker coordinates: their committed offsets and their members.

use std::collections::BTreeMap;
use std::time::Instant;

use super::broker_sample::{Round, SampleTarget};
use super::seconds_between;
use super::worker_pool::JobContext;
use crate::client::{self, Connection, Offsets, PartitionName, check};
use crate::protocol::wire::ListGroupsRequest;
use crate::protocol::wire::consumer_protocol::PROTOCOL_TYPE;
use crate::tools::doctor::report::Cause;
use crate::tools::doctor::snapshot::{CommittedOffset, Group, Unread};

// These two limits bound the doctor's memory. They are for the whole cluster, and each broker gets an equal share.
const MAX_GROUPS: usize = 20_000;
const MAX_OFFSETS_AND_MEMBERS: usize = 500_000;
/// The smallest share of [`MAX_OFFSETS_AND_MEMBERS`] that a broker gets, because a single group may be large.
const MIN_OFFSETS_AND_MEMBERS: usize = 2000;

/// One group's state in one round.
pub struct GroupSample {
    read_at: Instant,
    offsets: BTreeMap<String, Offsets>,
    has_members: bool,
    /// The members and their assignments, which are read only for consumer groups in the second round.
    description: Option<client::Group>,
}

/// Returns a sample of each group that the broker lists, by group id, up to the broker's share of the limits.
pub fn read(
    broker: &mut Connection,
    target: &SampleTarget,
    context: &mut JobContext,
) -> BTreeMap<String, GroupSample> {
    let listed = context.try_request("groups of brokers", 1, || {
        let listed = broker.call(&ListGroupsRequest::default())?;
        check(listed.error_code, None, || {
            format!("list the groups of broker {}", target.id)
        })?;
        Ok(listed.groups)
    });
    let mut listed = listed.unwrap_or_default();
    // A share group has no committed offsets.
    listed.retain(|group| !group.group_type.eq_ignore_ascii_case("share"));
    listed.sort_by(|a, b| a.group_id.cmp(&b.group_id));
    let mut entries_left = (MAX_OFFSETS_AND_MEMBERS / target.broker_count).max(MIN_OFFSETS_AND_MEMBERS);
    let mut groups = BTreeMap::new();
    for group in listed {
        if entries_left == 0 || groups.len() >= MAX_GROUPS / target.broker_count {
            let reason = format!(
                "broker {} has more groups or offsets than its share of the bounds",
                target.id
            );
            context.unchecked.add("groups", Cause::Limit, 1, reason);
            continue;
        }
        let name = group.group_id;
        let has_members = group.group_state != "Empty";
        let Some(offsets) = context.try_request("groups", 1, || broker.committed_offsets(&name)) else {
            continue;
        };
        let mut commits = GroupSample {
            read_at: Instant::now(),
            offsets,
            has_members,
            description: None,
        };
        if target.round == Round::Second && has_members && group.protocol_type == PROTOCOL_TYPE {
            commits.description = context
                .try_request("members of groups", 1, || broker.describe_group(&name))
                .flatten();
        }
        let members = commits
            .description
            .as_ref()
            .map_or(0, |found| found.members.len());
        entries_left =
            entries_left.saturating_sub(members + commits.offsets.values().map(Offsets::len).sum::<usize>());
        groups.insert(name, commits);
    }
    groups
}

/// Combines the two samples of each group into committed offsets with their rates. An offset that is only in the second
/// sample has no rate, and is left out.
pub fn compare(first: &BTreeMap<String, GroupSample>, second: BTreeMap<String, GroupSample>) -> Vec<Group> {
    let group = |(name, now): (String, GroupSample)| {
        let mut committed_offsets = Vec::new();
        if let Some(before) = first.get(&name) {
            let seconds = seconds_between(Some(before.read_at), Some(now.read_at));
            for (topic, offsets) in &now.offsets {
                committed_offsets.extend(offsets.iter().filter_map(|(&partition, &committed)| {
                    let read = committed - *before.offsets.get(topic)?.get(&partition)?;
                    let name = PartitionName::new(topic, partition);
                    let unread = Unread::Unknown;
                    Some(CommittedOffset {
                        name,
                        committed,
                        records_per_s: read.max(0) as f64 / seconds,
                        unread,
                    })
                }));
            }
        }
        Group {
            name,
            has_members: now.has_members,
            description: now.description,
            committed_offsets,
        }
    };
    second.into_iter().map(group).collect()
}
