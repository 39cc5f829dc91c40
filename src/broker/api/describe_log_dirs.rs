//! DescribeLogDirs returns the sizes of this shard's replicas. Tools ask every broker and combine the responses.

use std::collections::{BTreeMap, BTreeSet};

use crate::broker::session::{CloseReason, PARTITION_BYTES, RequestContext};
use crate::broker::state::Shard;
use crate::broker::tiering::UploadProgress;
use crate::protocol::ids::{LeaderEpoch, PartitionIndex};
use crate::protocol::wire::{
    DescribeLogDirsRequest, DescribeLogDirsResponse, LogDir, SizedPartition, SizedTopic,
};
use crate::runtime::env::Env;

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
    let mut dir = LogDir {
        log_dir: shard.config.data_dir.display().to_string(),
        ..Default::default()
    };
    for (name, indexes) in requested {
        let describe_partition = |partition_index| {
            let local_topic = shard.replicas.topics().named(name).ok()?;
            let replica = local_topic
                .replica(PartitionIndex(partition_index), LeaderEpoch::NONE)
                .ok()?;
            let mut described = SizedPartition {
                partition_index,
                partition_size: replica.log()?.size_bytes() as i64,
                ..Default::default()
            };
            if request.wants_traffic {
                let rates = shard.replicas.activity.rates(replica);
                described.written_bytes_per_second = rates.written_bytes_per_second as i64;
                described.fetched_bytes_per_second = rates.fetched_bytes_per_second as i64;
            }
            if let Some(uploads) = UploadProgress::of(shard, replica) {
                describe_uploads(shard, uploads, &mut described);
            }
            Some(described)
        };
        let partitions: Vec<_> = indexes.into_iter().filter_map(describe_partition).collect();
        if !partitions.is_empty() {
            dir.topics.push(SizedTopic {
                name: name.to_owned(),
                partitions,
            });
        }
        E::yield_if_needed().await;
    }
    if let Ok(space) = E::space(&shard.config.data_dir).await {
        dir.total_bytes = space.total_bytes as i64;
        dir.usable_bytes = space.free_bytes as i64;
    }
    Ok(DescribeLogDirsResponse {
        results: vec![dir],
        ..Default::default()
    })
}

/// Adds the fields from which `raudal doctor` learns how the uploads of a tiered partition are doing.
fn describe_uploads<E: Env>(shard: &Shard<E>, uploads: UploadProgress, described: &mut SizedPartition) {
    described.remote_bytes = uploads.remote_bytes as i64;
    described.unuploaded_bytes = uploads.unuploaded_bytes as i64;
    if let Some(overdue) = uploads.overdue {
        described.upload_overdue_ms = overdue.as_millis() as i64;
        described.upload_failure = match &shard.bucket {
            Some(bucket) => bucket
                .last_failure()
                .map(|error| error.message)
                .unwrap_or_default(),
            None => "the node was started without --object-store".to_owned(),
        };
    }
}
