//! FindCoordinator: names the shard that leads a group's partition of `__consumer_offsets`.

use super::{Call, Close};
use crate::controller::CreateOffsetsTopic;
use crate::env::Env;
use crate::group::partition_for;
use crate::ids::BrokerId;
use crate::metadata::{Image, OFFSETS_TOPIC};
use crate::shard::Shard;
use crate::wire::{Coordinator, Endpoint, ErrorCode, FindCoordinatorRequest, FindCoordinatorResponse};

const FIRST_WITH_MANY_KEYS: i16 = 4;
const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;
const SHARE: i8 = 2;

pub async fn answer<E: Env>(
    shard: &Shard<E>,
    request: FindCoordinatorRequest,
    call: &Call<'_, E>,
) -> Result<FindCoordinatorResponse, Close> {
    if request.key_type == GROUP && !shard.image().topics.contains_key(OFFSETS_TOPIC) {
        // If it fails, there is no coordinator, and the client asks again.
        let _ = shard.control(&CreateOffsetsTopic {}).await;
    }
    let image = shard.image();
    let mut is_explained = false;
    let mut locate = |key: String| match find(&image, request.key_type, &key) {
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

fn find(image: &Image, key_type: i8, key: &str) -> Result<Endpoint, (ErrorCode, &'static str)> {
    let unavailable = |reason| (ErrorCode::COORDINATOR_NOT_AVAILABLE, reason);
    let partitions = match key_type {
        GROUP => image.topics.get(OFFSETS_TOPIC).map(|topic| &topic.partitions),
        TRANSACTION => return Err(unavailable("Raudal has no transactions")),
        SHARE => return Err(unavailable("Raudal has no share groups")),
        _ => return Err((ErrorCode::INVALID_REQUEST, "the key type is unknown")),
    };
    let leader =
        partitions.map(|partitions| partitions[partition_for(key, partitions.len())].leader_broker());
    leader
        .and_then(|leader| image.endpoint(leader))
        .ok_or(unavailable("the coordinator's partition has no leader"))
}
