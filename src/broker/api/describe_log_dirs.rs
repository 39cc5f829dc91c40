//! DescribeLogDirs returns the sizes of this shard's replicas in each data directory. Tools ask every broker and combine
//! the responses.

use std::collections::{BTreeMap, BTreeSet};

use crate::broker::replicas::ShardDisks;
use crate::broker::session::{CloseReason, PARTITION_BYTES, RequestContext};
use crate::broker::state::Shard;
use crate::broker::tiering::UploadProgress;
use crate::config::DirUsage;
use crate::protocol::ids::{LeaderEpoch, PartitionIndex, TopicIdPartition};
use crate::protocol::wire::{
    DescribeLogDirsRequest, DescribeLogDirsResponse, ErrorCode, LogDir, SizedPartition, SizedTopic,
};
use crate::runtime::env::Env;
use crate::storage::dirs::{DataDir, DataDirs, DirIndex};
use crate::storage::log::Log;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: DescribeLogDirsRequest,
    context: &RequestContext<'_, E>,
) -> Result<DescribeLogDirsResponse, CloseReason> {
    if request.topics.is_none() {
        let partitions = shard.metadata.published_image().partition_count;
        context.charge_memory(partitions * PARTITION_BYTES).await?;
    }
    let image = shard.metadata.published_image();
    let mut requested = BTreeMap::<&str, BTreeSet<i32>>::new();
    match &request.topics {
        Some(topics) => {
            for topic in topics {
                requested
                    .entry(&topic.topic)
                    .or_default()
                    .extend(&topic.partitions);
            }
        }
        None => requested.extend(
            image
                .topics
                .values()
                .map(|topic| (&*topic.name, (0..topic.partitions.len() as i32).collect())),
        ),
    }
    let disks = &shard.replicas.disks;
    let mut dirs = Vec::new();
    for dir in disks.dirs.all() {
        dirs.push(describe_dir::<E>(&disks.dirs, dir).await);
    }
    for (name, indexes) in requested {
        let describe_partition = |partition_index| {
            let local_topic = shard.replicas.topics().named(name).ok()?;
            let replica = local_topic
                .replica(PartitionIndex(partition_index), LeaderEpoch::NONE)
                .ok()?;
            let log = replica.log()?;
            let mut described = SizedPartition {
                partition_index,
                partition_size: log.size_bytes() as i64,
                ..Default::default()
            };
            if request.wants_traffic {
                let rates = shard.replicas.activity.rates(replica);
                described.written_bytes_per_second = rates.written_bytes_per_second as i64;
                described.fetched_bytes_per_second = rates.fetched_bytes_per_second as i64;
            }
            if let Some(uploads) = UploadProgress::of(shard, replica) {
                describe_uploads(shard, replica.key, uploads, &mut described);
            }
            let current = (log.storage().dir, described);
            Some([current].into_iter().chain(describe_future(disks, &log)))
        };
        for (dir, partition) in indexes.into_iter().filter_map(describe_partition).flatten() {
            let topics = &mut dirs[dir.0].topics;
            match topics.last_mut().filter(|topic| topic.name == name) {
                Some(topic) => topic.partitions.push(partition),
                None => topics.push(SizedTopic {
                    name: name.to_owned(),
                    partitions: vec![partition],
                }),
            }
        }
        E::yield_if_needed().await;
    }
    let cpu = shard.recent_cpu.get().filter(|_| request.wants_traffic);
    Ok(DescribeLogDirsResponse {
        results: dirs,
        cpu_percent: cpu.map_or(-1, |cpu| (100.0 * cpu).round() as i32),
        ..Default::default()
    })
}

/// Adds the fields from which `raudal doctor` learns how the uploads of a tiered partition are doing.
fn describe_uploads<E: Env>(
    shard: &Shard<E>,
    key: TopicIdPartition,
    uploads: UploadProgress,
    described: &mut SizedPartition,
) {
    described.remote_bytes = uploads.remote_bytes as i64;
    described.unuploaded_bytes = uploads.unuploaded_bytes as i64;
    if let Some(overdue) = uploads.overdue {
        described.upload_overdue_ms = overdue.as_millis() as i64;
        described.upload_failure = UploadProgress::obstacle(shard, key).unwrap_or_default();
    }
}

/// Describes a data directory, apart from its replicas.
async fn describe_dir<E: Env>(dirs: &DataDirs, dir: &DataDir) -> LogDir {
    let mut described = LogDir {
        log_dir: dir.path.display().to_string(),
        ..Default::default()
    };
    if !dir.is_online() {
        described.error_code = ErrorCode::KAFKA_STORAGE_ERROR;
        return described;
    }
    described.is_cordoned = dir.usage != DirUsage::Open;
    // One of several disks may hang, so the last measurement serves for them. It is at most a second old.
    let space = match dirs.has_several() {
        true => dirs.placement().space(dir.index),
        false => E::space(&dir.path).await.ok(),
    };
    if let Some(space) = space {
        described.total_bytes = space.total_bytes as i64;
        described.usable_bytes = space.free_bytes as i64;
    }
    described
}

/// Describes the copy of a log that is moving to another data directory, and returns it with that directory.
fn describe_future<E: Env>(disks: &ShardDisks<E>, log: &Log<E>) -> Option<(DirIndex, SizedPartition)> {
    let key = log.id().key();
    let to = disks.dirs.placement().move_of(key)?;
    let progress = disks.move_progress.get().filter(|progress| progress.key == key);
    let copied_below = progress.map(|progress| progress.copied_below).unwrap_or_default();
    let future = SizedPartition {
        partition_index: key.index.0,
        partition_size: progress.map_or(0, |progress| progress.size_bytes as i64),
        offset_lag: (log.end_offset() - copied_below.max(log.first_stored_offset())).max(0),
        is_future_key: true,
        ..Default::default()
    };
    Some((to, future))
}
