//! Commits a backup's group offsets for the restored topics.

use std::collections::BTreeMap;

use super::requests::Retries;
use super::restore::RestoredTopic;
use super::threads::with_clients;
use super::{BackupError, Result};
use crate::client::{Cluster, check, first_error};
use crate::coordinator::group::ExportedGroup;
use crate::protocol::ids::Uuid;
use crate::protocol::wire::{CommitPartition, CommitTopic, ErrorCode, OffsetCommitRequest};

/// Returns the number of groups that have offsets in `topics`.
pub(super) fn restore_offsets(
    cluster: &Cluster,
    groups: &[ExportedGroup],
    topics: &[RestoredTopic<'_>],
) -> Result<usize> {
    let by_source_id = topics.iter().map(|topic| (topic.source.id, topic)).collect();
    let requests = groups.iter().map(|group| request_for(group, &by_source_id));
    let requests = Vec::from_iter(requests.filter(|request| !request.topics.is_empty()));
    with_clients(cluster, &requests, |cluster, request| {
        Retries::run(cluster, |cluster, _| commit(cluster, request))
    })?;
    Ok(requests.len())
}

fn request_for(group: &ExportedGroup, topics: &BTreeMap<Uuid, &RestoredTopic<'_>>) -> OffsetCommitRequest {
    let by_topic =
        (group.offsets).chunk_by(|left, right| left.partition.topic_id == right.partition.topic_id);
    let topics = by_topic.filter_map(|offsets| {
        let topic = topics.get(&offsets[0].partition.topic_id)?;
        // The offsets get no leader epoch, because a restored log has epochs of its own.
        let partitions = offsets.iter().map(|committed| CommitPartition {
            partition_index: committed.partition.index.0,
            committed_offset: committed.offset,
            committed_metadata: Some(committed.metadata.clone()),
            ..Default::default()
        });
        Some(CommitTopic {
            name: topic.name.to_owned(),
            topic_id: topic.id,
            partitions: partitions.collect(),
        })
    });
    OffsetCommitRequest {
        group_id: group.id.clone(),
        topics: topics.collect(),
        ..Default::default()
    }
}

fn commit(cluster: &mut Cluster, request: &OffsetCommitRequest) -> Result<()> {
    let group = &request.group_id;
    let committed = cluster.with_coordinator(group, |coordinator| {
        // By this request the broker knows that the commit is a tool's, and gives it an audit entry without any limit.
        coordinator.describe_group(group)?;
        let code = first_error(&coordinator.call(request)?.topics);
        check(code, None, || format!("restore the offsets of group {group}"))
    });
    match committed {
        Err(error) if error.code() == Some(ErrorCode::UNKNOWN_MEMBER_ID) => {
            check_already_committed(cluster, request)
        }
        committed => Ok(committed?),
    }
}

/// Accepts a group that has members only if an interrupted run has committed its offsets before they joined.
fn check_already_committed(cluster: &mut Cluster, request: &OffsetCommitRequest) -> Result<()> {
    let group = &request.group_id;
    let current = cluster.committed_offsets(group)?;
    let has_all = request.topics.iter().all(|topic| {
        let offset_of = |index| current.get(&topic.name)?.get(&index).copied();
        (topic.partitions.iter())
            .all(|wanted| offset_of(wanted.partition_index) == Some(wanted.committed_offset))
    });
    has_all.then_some(()).ok_or_else(|| {
        BackupError::Refused(format!(
            "cannot restore the offsets of group {group} while it has members; stop them and run the command again, or \
             pass --no-offsets"
        ))
    })
}
