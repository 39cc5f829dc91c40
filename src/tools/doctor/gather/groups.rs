//! The groups that one broker coordinates: their committed offsets and their members.

use std::collections::BTreeMap;
use std::time::Instant;

use super::broker_sample::{Round, Stop};
use super::seconds_between;
use super::worker_pool::Shift;
use crate::client::{self, Connection, Offsets, PartitionName, check};
use crate::protocol::wire::ListGroupsRequest;
use crate::protocol::wire::consumer_protocol::PROTOCOL_TYPE;
use crate::tools::doctor::observed::{Group, Position, Unread};
use crate::tools::doctor::report::Cause;

// The brokers have equal shares of these.
const MAX_GROUPS: usize = 20_000;
const MAX_OFFSETS_AND_MEMBERS: usize = 500_000;
/// The least share, since a single group may be large.
const MIN_OFFSETS_AND_MEMBERS: usize = 2000;

pub struct Commits {
    at: Instant,
    offsets: BTreeMap<String, Offsets>,
    has_members: bool,
    description: Option<client::Group>,
}

pub fn read(broker: &mut Connection, stop: &Stop, shift: &mut Shift) -> BTreeMap<String, Commits> {
    let listed = shift.ask("groups of brokers", 1, || {
        let listed = broker.call(&ListGroupsRequest::default())?;
        check(listed.error_code, None, || format!("list the groups of broker {}", stop.id))?;
        Ok(listed.groups)
    });
    let mut listed = listed.unwrap_or_default();
    // A share group has no committed offsets.
    listed.retain(|group| !group.group_type.eq_ignore_ascii_case("share"));
    listed.sort_by(|a, b| a.group_id.cmp(&b.group_id));
    let mut room = (MAX_OFFSETS_AND_MEMBERS / stop.brokers).max(MIN_OFFSETS_AND_MEMBERS);
    let mut groups = BTreeMap::new();
    for group in listed {
        if room == 0 || groups.len() >= MAX_GROUPS / stop.brokers {
            let reason =
                format!("broker {} has more groups or offsets than its share of the bounds", stop.id);
            shift.gaps.note("groups", Cause::Limit, 1, reason);
            continue;
        }
        let name = group.group_id;
        let has_members = group.group_state != "Empty";
        let Some(offsets) = shift.ask("groups", 1, || broker.committed_offsets(&name)) else { continue };
        let mut commits = Commits { at: Instant::now(), offsets, has_members, description: None };
        if stop.round == Round::Second && has_members && group.protocol_type == PROTOCOL_TYPE {
            commits.description =
                shift.ask("members of groups", 1, || broker.describe_group(&name)).flatten();
        }
        let members = commits.description.as_ref().map_or(0, |found| found.members.len());
        room = room.saturating_sub(members + commits.offsets.values().map(Offsets::len).sum::<usize>());
        groups.insert(name, commits);
    }
    groups
}

/// An offset that is only in the second sample has no rate, and is left out.
pub fn compare(first: &BTreeMap<String, Commits>, second: BTreeMap<String, Commits>) -> Vec<Group> {
    let group = |(name, now): (String, Commits)| {
        let mut positions = Vec::new();
        if let Some(before) = first.get(&name) {
            let seconds = seconds_between(Some(before.at), Some(now.at));
            for (topic, offsets) in &now.offsets {
                positions.extend(offsets.iter().filter_map(|(&partition, &committed)| {
                    let read = committed - *before.offsets.get(topic)?.get(&partition)?;
                    let name = PartitionName::new(topic, partition);
                    let unread = Unread::Unknown;
                    Some(Position { name, committed, records_per_s: read.max(0) as f64 / seconds, unread })
                }));
            }
        }
        Group { name, has_members: now.has_members, description: now.description, positions }
    };
    second.into_iter().map(group).collect()
}
