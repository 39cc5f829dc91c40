//! ShareFetch gives a member of a share group records that no other member holds, and locks them for it.
//!
//! The handler first applies the acknowledgements that come with the request, and waits until they are committed. It
//! then acquires records, and waits if there are none. As with Fetch, the records are sent straight from the logs.

mod acquire;
mod response;

use std::rc::Rc;
use std::time::Duration;

use self::acquire::Acquirer;
use self::response::ResponseBuilder;
use super::share_member::{Member, key_of, session_key};
use crate::broker::session::{
    Authorizer, ClientSession, CloseReason, ELEMENT_BYTES, Quota, RequestFrame, ResponseQueue, decode_request,
};
use crate::broker::share::ShareSession;
use crate::broker::state::Shard;
use crate::protocol::wire::share_acquire_mode::{BATCH_OPTIMIZED, RECORD_LIMIT};
use crate::protocol::wire::share_session_epoch::{CLOSE, OPEN};
use crate::protocol::wire::{ApiError, ErrorCode, ShareFetchRequest, encode_response};
use crate::runtime::env::Env;
use crate::security::quotas::QuotaKind;

/// The memory charge for one range of acquired records in a response.
const ACQUIRED_RANGE_BYTES: usize = 64;

/// Handles the ShareFetch request in `frame`, and sends its response. The response queue must be empty.
pub async fn share_fetch<E: Env>(
    shard: &Shard<E>,
    frame: RequestFrame<'_>,
    response_queue: &mut ResponseQueue<'_, E>,
) -> Result<(), CloseReason> {
    let header = frame.header;
    let client = response_queue.client;
    let mut request = ShareFetchRequest::default();
    decode_request(shard, client, header, &frame.bytes, &mut request).await?;
    let quota = Quota::find(shard, client, QuotaKind::Fetch, &frame.bytes)?;
    drop(frame);
    if let Some(quota) = &quota {
        let sizes = [&mut request.min_bytes, &mut request.max_bytes];
        quota.admit_fetch(shard, response_queue, sizes).await?;
    }

    let mut builder = ResponseBuilder::default();
    let refusal = serve(shard, client, &request, &mut builder).await?;
    (client.add_charge(shard, builder.acquired_range_count() * ACQUIRED_RANGE_BYTES)).await?;
    let (mut response, slices) = builder.build(shard, client);
    (response.error_code, response.error_message) = ApiError::parts(refusal);
    if let Some(quota) = quota {
        quota.record(
            shard,
            client,
            slices.iter().flatten().map(|slice| slice.len).sum(),
        );
    }
    client.charge_request_time(shard);
    response.throttle_time_ms = client.throttle.time_ms();
    // From here on, the watchdog (`server/watchdog.rs`) blames any delay on the client reading slowly.
    client.progress.is_waiting_on_broker.set(false);
    let encode =
        |out: &mut _, marks: &mut _| encode_response::<ShareFetchRequest>(&response, header, out, marks);
    (response_queue.send_with_records(encode, slices.iter().map(Option::as_ref))).await
}

/// Acknowledges and acquires. Returns the error of a request that is refused as a whole.
async fn serve<E: Env>(
    shard: &Shard<E>,
    client: &ClientSession<E>,
    request: &ShareFetchRequest,
    builder: &mut ResponseBuilder<E>,
) -> Result<Option<ApiError>, CloseReason> {
    let start = E::now();
    let max_wait = Duration::from_millis(request.max_wait_ms.max(0) as u64);
    // A long poll ends with the client's login. It would otherwise deliver records long after its token has expired.
    let deadline = client.login.limit_to_session(start + max_wait);
    let authorizer = Authorizer::new(shard, client);
    let session = match update_session(shard, client, request, &authorizer) {
        Ok(session) => session,
        Err(error) => {
            if error.code == ErrorCode::SHARE_SESSION_LIMIT_REACHED {
                // As in Kafka, the error is held back, because clients retry without a pause.
                while client.long_poll(shard, start, deadline, |_| false).await {}
            }
            return Ok(Some(error));
        }
    };
    client
        .add_charge(shard, session.partition_count() * ELEMENT_BYTES)
        .await?;

    let member = Member::new(shard, authorizer, session);
    builder.lock_duration_ms = member.settings.lock_duration_ms();
    let closes = request.share_session_epoch == CLOSE;
    for (key, failure) in member
        .acknowledge(&request.topics, request.is_renew_ack, closes)
        .await
    {
        builder.add_acknowledged(key, failure);
    }
    if !closes && request.max_records > 0 && request.max_bytes > 0 {
        let acquirer = Acquirer::new(&member, client, request).await;
        acquirer.run(start, deadline, builder).await;
    }
    Ok(None)
}

/// Checks the request, opens or finds its share session, and changes that session's partitions.
fn update_session<E: Env>(
    shard: &Shard<E>,
    client: &ClientSession<E>,
    request: &ShareFetchRequest,
    authorizer: &Authorizer<'_>,
) -> Result<Rc<ShareSession>, ApiError> {
    let key = session_key(client, &request.group_id, &request.member_id, authorizer)?;
    check_fields(request).map_err(|reason| ErrorCode::INVALID_REQUEST.because(reason))?;
    let mut sessions = shard.shares.sessions.borrow_mut();
    let session = match request.share_session_epoch {
        OPEN => sessions.open(key, client.id)?,
        epoch => sessions.resume(key, epoch)?,
    };
    let added = (request.topics.iter())
        .flat_map(|topic| (topic.partitions.iter()).map(|it| key_of(topic.topic_id, it.partition_index)));
    // A request that opens a session has nothing to forget, and one that closes it must release the records of all.
    let forgotten = (request.forgotten_topics_data.iter())
        .filter(|_| ![OPEN, CLOSE].contains(&request.share_session_epoch))
        .flat_map(|topic| {
            topic
                .partitions
                .iter()
                .map(|&index| key_of(topic.topic_id, index))
        });
    sessions.change(&session, added, forgotten)?;
    Ok(session)
}

fn check_fields(request: &ShareFetchRequest) -> Result<(), &'static str> {
    let limits = [
        request.max_bytes,
        request.min_bytes,
        request.max_records,
        request.max_wait_ms,
    ];
    let mut partitions = request.topics.iter().flat_map(|topic| &topic.partitions);
    if request.is_renew_ack && limits != [0; 4] {
        Err("a request that renews locks must set MaxBytes, MinBytes, MaxRecords and MaxWaitMs to 0")
    } else if ![BATCH_OPTIMIZED, RECORD_LIMIT].contains(&request.share_acquire_mode) {
        Err("the acquire mode is unknown")
    } else if request.share_session_epoch == OPEN
        && partitions.any(|it| !it.acknowledgement_batches.is_empty())
    {
        Err("a request that opens a share session cannot acknowledge records")
    } else {
        Ok(())
    }
}
