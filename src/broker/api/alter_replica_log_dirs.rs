//! AlterReplicaLogDirs names the data directory in which this shard should keep each of some replicas.

use std::collections::BTreeMap;
use std::path::Path;

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::protocol::ids::{LeaderEpoch, PartitionIndex};
use crate::protocol::wire::{
    AlterReplicaLogDirsRequest, AlterReplicaLogDirsResponse, ErrorCode, PartitionDirOutcome, TopicDirOutcome,
};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: AlterReplicaLogDirsRequest,
    _: &RequestContext<'_, E>,
) -> Result<AlterReplicaLogDirsResponse, CloseReason> {
    Ok(answer_each(&request, |topic, index, path| {
        alter(shard, topic, index, path).err().unwrap_or(ErrorCode::NONE)
    }))
}

fn alter<E: Env>(shard: &Shard<E>, topic: &str, index: PartitionIndex, path: &Path) -> Result<(), ErrorCode> {
    if path != shard.config.data_dir {
        return Err(ErrorCode::LOG_DIR_NOT_FOUND);
    }
    let local_topic = shard.replicas.topics().named(topic)?;
    match local_topic.leader_or_follower_log(index, LeaderEpoch::NONE) {
        // Kafka's reassignment tool retries on this code, until the replica has arrived.
        Err(ErrorCode::NOT_LEADER_OR_FOLLOWER) => Err(ErrorCode::REPLICA_NOT_AVAILABLE),
        found => found.map(drop),
    }
}

/// Builds the response from the code that `answer` gives each partition. If the request names a partition several
/// times, only its last directory counts.
pub(super) fn answer_each(
    request: &AlterReplicaLogDirsRequest,
    mut answer: impl FnMut(&str, PartitionIndex, &Path) -> ErrorCode,
) -> AlterReplicaLogDirsResponse {
    let mut wanted = BTreeMap::<&str, BTreeMap<i32, &Path>>::new();
    for dir in &request.dirs {
        for topic in dir.topics.iter().filter(|topic| !topic.partitions.is_empty()) {
            let paths = topic
                .partitions
                .iter()
                .map(|&index| (index, Path::new(&dir.path)));
            wanted.entry(&topic.name).or_default().extend(paths);
        }
    }
    let results = wanted.into_iter().map(|(topic, paths)| TopicDirOutcome {
        topic_name: topic.to_owned(),
        partitions: Vec::from_iter(paths.into_iter().map(|(index, path)| PartitionDirOutcome {
            partition_index: index,
            error_code: answer(topic, PartitionIndex(index), path),
        })),
    });
    AlterReplicaLogDirsResponse {
        throttle_time_ms: 0,
        results: results.collect(),
    }
}
