//! FindCoordinator: names the shard that leads the internal partition of a group or a transactional id.

use super::Close;
use crate::broker::session::Call;
use crate::broker::state::Shard;
use crate::coordinator::state_machine::partition_for;
use crate::metadata::{INTERNAL_TOPICS, Image};
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::{
    Coordinator, Endpoint, ErrorCode, FindCoordinatorRequest, FindCoordinatorResponse,
};
use crate::runtime::env::Env;

pub const FIRST_WITH_MANY_KEYS: i16 = 4;
const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;
const SHARE: i8 = 2;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: FindCoordinatorRequest,
    call: &Call<'_, E>,
) -> Result<FindCoordinatorResponse, Close> {
    if let Some(topic) = INTERNAL_TOPICS.get(request.key_type as usize) {
        shard.controller.create_internal_topic(&shard.metadata, topic).await;
    }
    let image = shard.metadata.published_image();
    let mut is_explained = false;
    let mut locate = |key: String| match find(shard, &image, call, request.key_type, &key) {
        Ok(Endpoint { node_id, host, port, .. }) => {
            Coordinator { key, node_id, host, port, ..Default::default() }
        }
        Err((error_code, reason)) => {
            // A key may take one byte, so a reason for each would let a small request ask for a huge reply.
            let error_message = (!std::mem::replace(&mut is_explained, true)).then(|| reason.to_owned());
            Coordinator {
                key,
                node_id: BrokerId::NONE,
                host: String::new(),
                port: -1,
                error_code,
                error_message,
            }
        }
    };
    if call.version >= FIRST_WITH_MANY_KEYS {
        let coordinators = request.coordinator_keys.into_iter().map(locate).collect();
        return Ok(FindCoordinatorResponse { coordinators, ..Default::default() });
    }
    let Coordinator { node_id, host, port, error_code, error_message, .. } = locate(request.key);
    Ok(FindCoordinatorResponse { error_code, error_message, node_id, host, port, ..Default::default() })
}

fn find<E: Env>(
    shard: &Shard<E>,
    image: &Image,
    call: &Call<'_, E>,
    key_type: i8,
    key: &str,
) -> Result<Endpoint, (ErrorCode, &'static str)> {
    let unavailable = |reason| (ErrorCode::COORDINATOR_NOT_AVAILABLE, reason);
    let partitions = match key_type {
        GROUP | TRANSACTION => {
            image.topics.get(INTERNAL_TOPICS[key_type as usize]).map(|topic| &topic.partitions)
        }
        SHARE => return Err(unavailable("Raudal has no share groups")),
        _ => return Err((ErrorCode::INVALID_REQUEST, "the key type is unknown")),
    };
    let partition = partitions.map(|partitions| &partitions[partition_for(key, partitions.len())]);
    call.peer
        .doubts
        .note(shard, || !partition.is_some_and(|partition| shard.replicas.knows_current_leader(partition)));
    partition
        .filter(|partition| !shard.replicas.may_be_replaced_in(partition))
        .and_then(|partition| image.endpoint(partition.leader_broker(), call.door))
        .ok_or(unavailable("the coordinator's partition has no leader"))
}
