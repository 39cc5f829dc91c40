//! DescribeLogDirs: the sizes of this shard's replicas. Tools add up the brokers' answers.

use std::collections::{BTreeMap, BTreeSet};

use super::Close;
use crate::broker::session::{Call, PARTITION_BYTES};
use crate::broker::state::Shard;
use crate::protocol::ids::LeaderEpoch;
use crate::protocol::wire::{
    DescribeLogDirsRequest, DescribeLogDirsResponse, LogDir, SizedPartition, SizedTopic,
};
use crate::runtime::env::Env;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: DescribeLogDirsRequest,
    call: &Call<'_, E>,
) -> Result<DescribeLogDirsResponse, Close> {
    if request.topics.is_none() {
        let partitions = shard.metadata.published_image().partition_count;
        call.make_room(partitions * PARTITION_BYTES).await?;
    }
    let image = shard.metadata.published_image();
    let mut wanted = BTreeMap::<&str, BTreeSet<i32>>::new();
    match &request.topics {
        Some(topics) => {
            topics.iter().for_each(|topic| wanted.entry(&topic.topic).or_default().extend(&topic.partitions))
        }
        None => wanted.extend(
            image.topics.values().map(|topic| (&*topic.name, (0..topic.partitions.len() as i32).collect())),
        ),
    }
    let mut dir = LogDir { log_dir: shard.config.data_dir.display().to_string(), ..Default::default() };
    for (name, indexes) in wanted {
        let size = |partition_index| {
            let log =
                shard.replicas.topics().named(name).ok()?.any_log(partition_index, LeaderEpoch::NONE).ok()?;
            Some(SizedPartition {
                partition_index,
                partition_size: log.size_bytes() as i64,
                ..Default::default()
            })
        };
        let partitions: Vec<_> = indexes.into_iter().filter_map(size).collect();
        if !partitions.is_empty() {
            dir.topics.push(SizedTopic { name: name.to_owned(), partitions });
        }
        E::yield_if_needed().await;
    }
    if let Ok(space) = E::space(&shard.config.data_dir).await {
        (dir.total_bytes, dir.usable_bytes) = (space.total_bytes as i64, space.free_bytes as i64);
    }
    Ok(DescribeLogDirsResponse { results: vec![dir], ..Default::default() })
}
