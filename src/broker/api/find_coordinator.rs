//! FindCoordinator names the coordinator of a group or a transactional id, which is the shard that leads the key's
//! partition of the internal topic.

use std::rc::Rc;

use crate::broker::coordinators::GroupRuntime;
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::coordinator::state_machine::partition_for;
use crate::metadata::{INTERNAL_TOPICS, Image};
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::{
    Coordinator, Endpoint, ErrorCode, FindCoordinatorRequest, FindCoordinatorResponse,
};
use crate::runtime::env::Env;

pub(super) const FIRST_WITH_MANY_KEYS: i16 = 4;

// The values of the request's `key_type`. The first two are also indexes into `INTERNAL_TOPICS`.
const GROUP: i8 = 0;
pub(super) const TRANSACTION: i8 = 1;
const SHARE: i8 = 2;

/// The reason why a key has no coordinator. Its text is static, because a request may fail for very many keys.
struct LookupError {
    code: ErrorCode,
    reason: &'static str,
}

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: FindCoordinatorRequest,
    context: &RequestContext<'_, E>,
) -> Result<FindCoordinatorResponse, CloseReason> {
    if let Some(topic) = INTERNAL_TOPICS.get(request.key_type as usize) {
        shard
            .controller
            .create_internal_topic(&shard.metadata, topic)
            .await;
    }
    let image = shard.metadata.published_image();
    let mut is_explained = false;
    let mut locate = |key: String| match coordinator_endpoint(shard, &image, context, request.key_type, &key)
    {
        Ok(Endpoint {
            node_id, host, port, ..
        }) => Coordinator {
            key,
            node_id,
            host,
            port,
            ..Default::default()
        },
        Err(LookupError {
            code: error_code,
            reason,
        }) => {
            // Only the first failed key gets a message. A key can be as small as one byte, so a message for each would
            // let a small request ask for a huge response.
            let error_message = (!is_explained).then(|| reason.to_owned());
            is_explained = true;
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
    if context.version >= FIRST_WITH_MANY_KEYS {
        let coordinators = request.coordinator_keys.into_iter().map(locate).collect();
        return Ok(FindCoordinatorResponse {
            coordinators,
            ..Default::default()
        });
    }
    let Coordinator {
        node_id,
        host,
        port,
        error_code,
        error_message,
        ..
    } = locate(request.key);
    Ok(FindCoordinatorResponse {
        error_code,
        error_message,
        node_id,
        host,
        port,
        ..Default::default()
    })
}

/// Returns the address, on the client's listener, of the leader of the key's partition.
fn coordinator_endpoint<E: Env>(
    shard: &Shard<E>,
    image: &Image,
    context: &RequestContext<'_, E>,
    key_type: i8,
    key: &str,
) -> Result<Endpoint, LookupError> {
    let unavailable = |reason| LookupError {
        code: ErrorCode::COORDINATOR_NOT_AVAILABLE,
        reason,
    };
    let partitions = match key_type {
        GROUP | TRANSACTION => image
            .topics
            .get(INTERNAL_TOPICS[key_type as usize])
            .map(|topic| &topic.partitions),
        SHARE => {
            return Err(unavailable(
                "Raudal has no share coordinator; each partition's leader holds its share state",
            ));
        }
        _ => {
            return Err(LookupError {
                code: ErrorCode::INVALID_REQUEST,
                reason: "the key type is unknown",
            });
        }
    };
    let partition = partitions.map(|partitions| &partitions[partition_for(key, partitions.len()).position()]);
    let may_be_stale = || !partition.is_some_and(|partition| shard.replicas.knows_current_leader(partition));
    context.client.stale_metadata.record_response(shard, may_be_stale);
    partition
        .filter(|partition| !shard.replicas.may_be_replaced_in(partition))
        .and_then(|partition| image.endpoint(partition.leader_broker(), context.listener))
        .ok_or(unavailable("the coordinator's partition has no leader"))
}

/// Returns this shard's coordinator for a group, and rejects an empty group id. OffsetCommit and OffsetFetch do not use
/// this, because Kafka allows an empty id there.
pub(super) fn local_group_coordinator<E: Env>(
    shard: &Shard<E>,
    group_id: &str,
) -> Result<Rc<GroupRuntime<E>>, ErrorCode> {
    if group_id.is_empty() {
        Err(ErrorCode::INVALID_GROUP_ID)
    } else {
        shard.coordinators.groups.runtime_for(group_id)
    }
}
