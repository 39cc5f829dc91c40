//! CreateTopics creates topics. The request is forwarded to the controller, and is answered once every shard of this
//! node has applied the change.

use crate::broker::session::{
    CloseReason, MutationQuota, OverQuota, RequestContext, mutation_quota_exceeded,
};
use crate::broker::state::Shard;
use crate::protocol::wire::{ApiError, CreateTopicsRequest, CreateTopicsResponse, CreatedTopic, NewTopic};
use crate::runtime::env::Env;
use crate::util::lists::repeated_owned;

const FIRST_WITH_STRICT_QUOTA: i16 = 6;

/// The most topics that one request can create, because the controller lets a request add only this many partitions
/// (`MAX_PARTITIONS_PER_REQUEST`).
const MAX_CREATED: usize = 10_000;
/// The memory charge for a created topic, whose entry in the response lists all its settings.
const CREATED_TOPIC_BYTES: usize = 6 << 10;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: CreateTopicsRequest,
    context: &RequestContext<'_, E>,
) -> Result<CreateTopicsResponse, CloseReason> {
    let over_quota = OverQuota::for_version(context.version, FIRST_WITH_STRICT_QUOTA);
    create(shard, request, over_quota, context).await
}

/// Creates the request's topics, as far as the client's mutation quota allows.
pub(super) async fn create<E: Env>(
    shard: &Shard<E>,
    mut request: CreateTopicsRequest,
    over_quota: OverQuota,
    context: &RequestContext<'_, E>,
) -> Result<CreateTopicsResponse, CloseReason> {
    let topics = std::mem::take(&mut request.topics);
    context
        .charge_memory(topics.len().min(MAX_CREATED) * CREATED_TOPIC_BYTES)
        .await?;
    let duplicates = repeated_owned(topics.iter().map(|topic| &topic.name));
    let expected_partitions = |topic: &NewTopic| {
        let exists = shard
            .metadata
            .borrow_published_image()
            .topics
            .contains_key(topic.name.as_str());
        match topic.num_partitions {
            _ if exists || duplicates.contains(&topic.name) => 0,
            -1 if topic.assignments.is_empty() => shard.config.settings.num_partitions as usize,
            -1 => topic.assignments.len(),
            count => count.max(0) as usize,
        }
    };
    let created_partitions = |response: &CreateTopicsResponse| {
        let created = response
            .topics
            .iter()
            .filter(|topic| !topic.error_code.is_error());
        created.map(|topic| topic.num_partitions as usize).sum()
    };
    let quota = MutationQuota::find(context, over_quota, request.validate_only);
    let change = async move |topics| forward(context, CreateTopicsRequest { topics, ..request }).await;
    let (mut response, refused) = quota
        .apply(topics, expected_partitions, change, created_partitions)
        .await?;
    response.topics.extend(refuse(refused, mutation_quota_exceeded()));
    Ok(response)
}

async fn forward<E: Env>(
    context: &RequestContext<'_, E>,
    request: CreateTopicsRequest,
) -> CreateTopicsResponse {
    context
        .call_controller(&request)
        .await
        .unwrap_or_else(|error| CreateTopicsResponse {
            throttle_time_ms: 0,
            topics: refuse(request.topics, error).collect(),
        })
}

fn refuse(topics: Vec<NewTopic>, error: ApiError) -> impl Iterator<Item = CreatedTopic> {
    topics.into_iter().map(move |topic| CreatedTopic {
        name: topic.name,
        error_code: error.code,
        error_message: Some(error.reason.clone()),
        ..Default::default()
    })
}
