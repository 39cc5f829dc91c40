//! Works out which partitions a fetch reads, from its request and its fetch session (KIP-227).

use std::time::Instant;

use super::FIRST_WITH_TOPIC_IDS;
use crate::broker::state::{CachedPartition, FetchPlan, Shard, TopicKey};
use crate::protocol::ids::{PartitionIndex, Uuid};
use crate::protocol::wire::{ErrorCode, FetchPartition, FetchRequest};
use crate::runtime::env::Env;

/// The session epoch of a full fetch that asks for a new session.
const INITIAL_EPOCH: i32 = 0;
/// The session epoch of a full fetch that wants no session.
const FINAL_EPOCH: i32 = -1;
/// No valid topic name is longer than this. A longer name is cut, so that a client cannot fill a session with names.
const MAX_NAME_BYTES: usize = 255;

/// Sets `plan` to the partitions that the request fetches, and returns the id of its fetch session if it has one. A
/// full fetch lists all its partitions. An incremental one takes its session's plan, and lists only the changes.
pub(super) fn update_plan<E: Env>(
    shard: &Shard<E>,
    request: &FetchRequest,
    version: i16,
    plan: &mut FetchPlan,
    now: Instant,
) -> Result<Option<i32>, ErrorCode> {
    let by_id = version >= FIRST_WITH_TOPIC_IDS;
    let mut sessions = shard.fetch_sessions.borrow_mut();
    let is_incremental = ![INITIAL_EPOCH, FINAL_EPOCH].contains(&request.session_epoch);
    if is_incremental {
        *plan = sessions.take(request.session_id, request.session_epoch, by_id, now)?;
        add_requested_partitions(shard, request, by_id, plan);
        remove_forgotten_partitions(shard, request, by_id, plan);
        return Ok(Some(request.session_id));
    }
    sessions.close(request.session_id);
    plan.partitions.clear();
    plan.first_index = 0;
    add_requested_partitions(shard, request, by_id, plan);
    let wants_session = request.session_epoch == INITIAL_EPOCH;
    Ok(if wants_session {
        sessions.open(plan.partitions.len(), by_id, now, E::random)
    } else {
        None
    })
}

/// Moves the plan into its session for the next fetch. Returns the response's session id, which is 0 if the session has
/// been closed.
pub(super) fn return_to_session<E: Env>(shard: &Shard<E>, session_id: i32, plan: &mut FetchPlan) -> i32 {
    let stays_open = shard
        .fetch_sessions
        .borrow_mut()
        .put_back(session_id, std::mem::take(plan));
    if stays_open { session_id } else { 0 }
}

/// Adds the request's partitions to the plan, or updates the offsets and limits of those that it already has.
fn add_requested_partitions<E: Env>(
    shard: &Shard<E>,
    request: &FetchRequest,
    by_id: bool,
    plan: &mut FetchPlan,
) {
    for topic in &request.topics {
        let key = topic_key(shard, &topic.topic, topic.topic_id, by_id);
        for partition in &topic.partitions {
            let cached = plan
                .partitions
                .entry((key.clone(), PartitionIndex(partition.partition)))
                .or_insert(CachedPartition {
                    request: FetchPartition::default(),
                    last_sent_offsets: None,
                });
            cached.request = partition.clone();
        }
    }
}

fn remove_forgotten_partitions<E: Env>(
    shard: &Shard<E>,
    request: &FetchRequest,
    by_id: bool,
    plan: &mut FetchPlan,
) {
    for topic in &request.forgotten_topics_data {
        let key = topic_key(shard, &topic.topic, topic.topic_id, by_id);
        for &index in &topic.partitions {
            plan.partitions.swap_remove(&(key.clone(), PartitionIndex(index)));
        }
    }
}

/// Returns the plan's key for a topic. The name of an existing topic is shared with the metadata, to save an
/// allocation.
fn topic_key<E: Env>(shard: &Shard<E>, name: &str, id: Uuid, by_id: bool) -> TopicKey {
    if by_id {
        return TopicKey::Id(id);
    }
    TopicKey::Name(match shard.replicas.topics().named(name) {
        Ok(local_topic) => local_topic.topic.name.clone(),
        Err(_) => name[..name.floor_char_boundary(MAX_NAME_BYTES)].into(),
    })
}
