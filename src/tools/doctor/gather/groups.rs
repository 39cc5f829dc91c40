//! Samples the groups that one broker coordinates: their committed offsets and their members.

use std::collections::BTreeMap;
use std::time::Instant;

use super::broker_sample::{Round, SampleTarget};
use super::seconds_between;
use super::worker_pool::JobContext;
use crate::client::share::{SharePartitions, start_offsets};
use crate::client::{self, Connection, Offsets, PartitionName, check};
use crate::protocol::wire::ListGroupsRequest;
use crate::protocol::wire::consumer_protocol::PROTOCOL_TYPE;
use crate::tools::doctor::report::Cause;
use crate::tools::doctor::snapshot::{CommittedOffset, Group, Queue, Unread};

// These two limits bound the doctor's memory. They are for the whole cluster, and each broker gets an equal share.
const MAX_GROUPS: usize = 20_000;
const MAX_OFFSETS_AND_MEMBERS: usize = 500_000;
/// The smallest share of [`MAX_OFFSETS_AND_MEMBERS`] that a broker gets, because a single group may be large.
const MIN_OFFSETS_AND_MEMBERS: usize = 2000;

/// One group's state in one round.
pub struct GroupSample {
    read_at: Instant,
    offsets: BTreeMap<String, Offsets>,
    /// The partitions of a share group that could be read.
    shared: SharePartitions,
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
        let found = if group.group_type.eq_ignore_ascii_case("share") {
            read_share_group(broker, &name, context)
        } else {
            let offsets = context.try_request("groups", 1, || broker.committed_offsets(&name));
            offsets.map(|offsets| (offsets, SharePartitions::new()))
        };
        let Some((offsets, shared)) = found else {
            continue;
        };
        entries_left = entries_left.saturating_sub(shared.len());
        let mut commits = GroupSample {
            read_at: Instant::now(),
            offsets,
            shared,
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

/// Returns a share group's start offsets where it has a backlog, and the state of each partition that could be read.
fn read_share_group(
    broker: &mut Connection,
    name: &str,
    context: &mut JobContext,
) -> Option<(BTreeMap<String, Offsets>, SharePartitions)> {
    let mut partitions = context.try_request("groups", 1, || broker.share_partitions(name))?;
    partitions.retain(|partition, state| {
        let readable = check(state.error_code, state.error_message.as_deref(), || {
            format!("read the state of group {name} in {partition}")
        });
        let what = "partitions of share groups";
        context.unchecked.ok_or_add(what, 1, readable).is_some()
    });
    // Kafka's start offset may stay before records that are done, which would look like records that wait.
    let mut with_backlog = partitions.clone();
    with_backlog.retain(|_, state| state.lag != 0);
    Some((start_offsets(&with_backlog).ok()?, partitions))
}

/// Sums up a share group's partitions by topic. A partition that is only in one sample is left out.
fn compare_queues(first: &SharePartitions, second: &SharePartitions) -> BTreeMap<String, Queue> {
    let mut queues = BTreeMap::<_, Queue>::new();
    for (name, now) in second {
        let Some(before) = first.get(name) else {
            continue;
        };
        let add = |sum: &mut i64, more: i64| *sum = sum.saturating_add(more.max(0));
        let queue = queues.entry(name.topic.clone()).or_default();
        add(&mut queue.backlog, now.lag);
        add(
            &mut queue.redeliveries,
            now.redeliveries.saturating_sub(before.redeliveries),
        );
        add(&mut queue.finished, now.start_offset - before.start_offset);
        if before.waiting_dead_letters > 0 && now.dead_letters == before.dead_letters {
            add(&mut queue.blocked_dead_letters, now.waiting_dead_letters);
        }
    }
    queues
}

/// Combines the two samples of each group into committed offsets with their rates. An offset that is only in the second
/// sample has no rate, and is left out.
pub fn compare(first: &BTreeMap<String, GroupSample>, second: BTreeMap<String, GroupSample>) -> Vec<Group> {
    let group = |(name, now): (String, GroupSample)| {
        let mut committed_offsets = Vec::new();
        let mut queues = BTreeMap::new();
        if let Some(before) = first.get(&name) {
            queues = compare_queues(&before.shared, &now.shared);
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
            queues,
        }
    };
    second.into_iter().map(group).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::ids::Offset;
    use crate::protocol::wire::SharePartitionOffset;

    /// Returns a sample in which each partition has this start offset and this count of redeliveries.
    fn sample(partitions: [(i64, i64); 3]) -> SharePartitions {
        let states = partitions.map(|(start, redeliveries)| SharePartitionOffset {
            start_offset: Offset(start),
            redeliveries,
            ..Default::default()
        });
        (0..)
            .map(|index| PartitionName::new("t", index))
            .zip(states)
            .collect()
    }

    #[test]
    fn redeliveries_count_only_between_the_samples_and_not_across_a_change_of_leader() {
        let first = sample([(10, 1000), (20, 0), (30, 500)]);
        let second = sample([(11, 1070), (22, 40), (30, 3)]);
        let queue = compare_queues(&first, &second)["t"];
        assert_eq!((queue.redeliveries, queue.finished), (110, 3));
    }
}
