//! ShareAcknowledge accepts, releases, rejects or renews records that a member of a share group holds, and can close its
//! share session.

use std::rc::Rc;

use super::share_member::{Member, session_key};
use crate::broker::session::{CloseReason, RequestContext, add_leader_endpoint};
use crate::broker::share::ShareSession;
use crate::broker::state::Shard;
use crate::protocol::wire::share_session_epoch::{CLOSE, OPEN};
use crate::protocol::wire::{
    ApiError, ErrorCode, ShareAcknowledgeRequest, ShareAcknowledgeResponse, ShareAcknowledgedPartition,
    ShareAcknowledgedTopic,
};
use crate::runtime::env::Env;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: ShareAcknowledgeRequest,
    context: &RequestContext<'_, E>,
) -> Result<ShareAcknowledgeResponse, CloseReason> {
    let mut response = ShareAcknowledgeResponse::default();
    let session = match find_session(&request, context) {
        Ok(session) => session,
        Err(error) => {
            (response.error_code, response.error_message) = ApiError::parts(Some(error));
            return Ok(response);
        }
    };
    let member = Member::new(shard, context.authorizer, session);
    response.acquisition_lock_timeout_ms = member.settings.lock_duration_ms();
    let closes = request.share_session_epoch == CLOSE;
    let results = member.acknowledge(&request.topics, request.is_renew_ack, closes);
    let mut results = results.await.into_iter();
    for topic in &request.topics {
        let mut partitions = Vec::new();
        for partition in &topic.partitions {
            let failure = match partition.acknowledgement_batches.is_empty() {
                true => None,
                false => results.next().and_then(|(_, failure)| failure),
            };
            let (error, current_leader) = failure.map(|failure| (failure.error, failure.leader)).unzip();
            let current_leader = current_leader.unwrap_or_default();
            add_leader_endpoint(
                shard,
                context.client,
                &current_leader,
                &mut response.node_endpoints,
            );
            let (error_code, error_message) = ApiError::parts(error);
            partitions.push(ShareAcknowledgedPartition {
                partition_index: partition.partition_index,
                error_code,
                error_message,
                current_leader,
            });
        }
        response.responses.push(ShareAcknowledgedTopic {
            topic_id: topic.topic_id,
            partitions,
        });
    }
    Ok(response)
}

fn find_session<E: Env>(
    request: &ShareAcknowledgeRequest,
    context: &RequestContext<'_, E>,
) -> Result<Rc<ShareSession>, ApiError> {
    let key = session_key(
        context.client,
        &request.group_id,
        &request.member_id,
        &context.authorizer,
    )?;
    match request.share_session_epoch {
        OPEN => {
            Err(ErrorCode::INVALID_SHARE_SESSION_EPOCH.because("only ShareFetch can open a share session"))
        }
        epoch => context.shard.shares.sessions.borrow().resume(key, epoch),
    }
}
