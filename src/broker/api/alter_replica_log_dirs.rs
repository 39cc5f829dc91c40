//! AlterReplicaLogDirs moves replicas of this shard to other data directories, or names the directory for replicas that
//! have yet to arrive.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::config::DirUsage;
use crate::metadata::audit::{Action, Change, FieldChange, Kind};
use crate::protocol::ids::{LeaderEpoch, PartitionIndex, TopicIdPartition};
use crate::protocol::wire::{
    AlterReplicaLogDirsRequest, AlterReplicaLogDirsResponse, ErrorCode, PartitionDirOutcome, TopicDirOutcome,
};
use crate::runtime::env::Env;
use crate::storage::dirs::{DataDir, DirIndex};
use crate::storage::log::Log;

/// No topic has a longer name, so no directory is remembered for one.
const MAX_TOPIC_BYTES: usize = 249;

/// A replica's move as it was before the request changed it.
struct EarlierMove {
    key: TopicIdPartition,
    to: Option<DirIndex>,
    size_bytes: u64,
}

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: AlterReplicaLogDirsRequest,
    context: &RequestContext<'_, E>,
) -> Result<AlterReplicaLogDirsResponse, CloseReason> {
    let disks = &shard.replicas.disks;
    let changes = describe(shard, &request);
    if let Err(error) = context.record(&changes).await {
        return Ok(answer_each(&request, |_, _, _| error.code));
    }
    let mut earlier_moves = Vec::new();
    let mut response = answer_each(&request, |topic, index, path| {
        let altered = alter(shard, topic, index, path).map(|earlier| earlier_moves.push(earlier));
        altered.err().unwrap_or(ErrorCode::NONE)
    });
    // The inventory lets a move go on after a restart.
    if disks.dirs.has_several()
        && let Err(error) = disks.store_inventory().await
    {
        tracing::error!("{error}");
        for EarlierMove { key, to, size_bytes } in earlier_moves {
            let home = disks.dirs.online_home(key).map(|dir| dir.index);
            match to.filter(|&to| home.is_some_and(|home| home != to)) {
                Some(to) => disks.dirs.placement().request_move(key, to, size_bytes),
                None => disks.dirs.placement().cancel_move(key),
            }
            disks.update_inventory(key);
        }
        let outcomes = response
            .results
            .iter_mut()
            .flat_map(|topic| &mut topic.partitions);
        outcomes.for_each(|outcome| outcome.error_code = ErrorCode::KAFKA_STORAGE_ERROR);
        context
            .record_failures(changes, ErrorCode::KAFKA_STORAGE_ERROR)
            .await;
    }
    disks.move_requested.notify();
    Ok(response)
}

/// Describes for the audit trail each replica to which the request gives another directory than it has or is moving to.
fn describe<E: Env>(shard: &Shard<E>, request: &AlterReplicaLogDirsRequest) -> Vec<Change> {
    let dirs = &shard.replicas.disks.dirs;
    if !dirs.has_several() {
        return Vec::new();
    }
    let field = |topic: &str, index: PartitionIndex, path: &Path| {
        let (to, log) = find(shard, topic, index, path).ok()?;
        let old = match log {
            Ok(log) => dirs
                .placement()
                .move_of(log.id().key())
                .or(Some(log.storage().dir)),
            Err(code) if remembers_dir(topic, code) => dirs.placement().preference(topic, index),
            Err(_) => return None,
        };
        let name = format!("partition {index} on node {}", shard.config.node_id);
        let old_path = old.map(|old| dirs.get(old).path.display());
        (old != Some(to.index)).then(|| FieldChange::new(name, old_path, Some(to.path.display())))
    };
    let fields = wanted_dirs(request).into_iter().flat_map(|(topic, paths)| {
        let paths = paths.into_iter();
        paths.filter_map(move |(index, path)| Some((topic, field(topic, PartitionIndex(index), path)?)))
    });
    Change::for_each_name(Kind::Topic, Action::MoveLogDir, fields)
}

/// A replica's log, or the reason why the shard has none.
type FoundLog<E> = Result<Rc<Log<E>>, ErrorCode>;

/// Returns the directory at `path` and the replica's log. Fails if the directory cannot take the replica.
fn find<'a, E: Env>(
    shard: &'a Shard<E>,
    topic: &str,
    index: PartitionIndex,
    path: &Path,
) -> Result<(&'a DataDir, FoundLog<E>), ErrorCode> {
    let to = (shard.replicas.disks.dirs.find(path)).ok_or(ErrorCode::LOG_DIR_NOT_FOUND)?;
    if !to.is_online() {
        return Err(ErrorCode::KAFKA_STORAGE_ERROR);
    }
    let local_topic = shard.replicas.topics().named(topic);
    let found = local_topic.and_then(|local| local.leader_or_follower_log(index, LeaderEpoch::NONE));
    let is_there = found.as_ref().is_ok_and(|log| log.storage().dir == to.index);
    if to.usage != DirUsage::Open && !is_there {
        return Err(ErrorCode::INVALID_REPLICA_ASSIGNMENT);
    }
    Ok((to, found))
}

/// Returns whether a directory is remembered for a replica whose log was not found, with the error `code`.
fn remembers_dir(topic: &str, code: ErrorCode) -> bool {
    code != ErrorCode::KAFKA_STORAGE_ERROR && topic.len() <= MAX_TOPIC_BYTES
}

/// Asks `DirMover` to move a replica, or cancels its move if it is already in the directory.
fn alter<E: Env>(
    shard: &Shard<E>,
    topic: &str,
    index: PartitionIndex,
    path: &Path,
) -> Result<EarlierMove, ErrorCode> {
    let disks = &shard.replicas.disks;
    let (to, found) = find(shard, topic, index, path)?;
    let log = found.map_err(|code| {
        if disks.dirs.has_several() && remembers_dir(topic, code) {
            disks.dirs.placement().prefer(topic, index, to.index);
        }
        match code {
            // Kafka's reassignment tool retries on this code, until the replica has arrived.
            ErrorCode::NOT_LEADER_OR_FOLLOWER => ErrorCode::REPLICA_NOT_AVAILABLE,
            code => code,
        }
    })?;
    let key = log.id().key();
    disks.dirs.placement().take_preference(topic, index);
    let earlier = EarlierMove {
        key,
        to: disks.dirs.placement().move_of(key),
        size_bytes: log.size_bytes(),
    };
    match log.storage().dir == to.index {
        true => disks.dirs.placement().cancel_move(key),
        false => disks
            .dirs
            .placement()
            .request_move(key, to.index, log.size_bytes()),
    }
    disks.update_inventory(key);
    Ok(earlier)
}

/// Returns the directory of each partition, by topic. If the request names a partition several times, only its last
/// directory counts.
fn wanted_dirs(request: &AlterReplicaLogDirsRequest) -> BTreeMap<&str, BTreeMap<i32, &Path>> {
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
    wanted
}

/// Builds the response from the code that `answer` gives each partition.
pub(super) fn answer_each(
    request: &AlterReplicaLogDirsRequest,
    mut answer: impl FnMut(&str, PartitionIndex, &Path) -> ErrorCode,
) -> AlterReplicaLogDirsResponse {
    let results = wanted_dirs(request)
        .into_iter()
        .map(|(topic, paths)| TopicDirOutcome {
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
