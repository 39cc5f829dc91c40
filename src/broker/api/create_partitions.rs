//! CreatePartitions adds partitions to topics. The request is forwarded to the controller, and is answered once every
//! shard of this node has applied the change.

use std::collections::BTreeMap;

use crate::broker::session::{
    CloseReason, MutationQuota, OverQuota, RequestContext, mutation_quota_exceeded,
};
use crate::broker::state::Shard;
use crate::protocol::wire::{
    ApiError, CreatePartitionsRequest, CreatePartitionsResponse, GrownTopic, TopicToGrow,
};
use crate::runtime::env::Env;
use crate::util::lists::repeated_owned;

const FIRST_WITH_STRICT_QUOTA: i16 = 3;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    mut request: CreatePartitionsRequest,
    context: &RequestContext<'_, E>,
) -> Result<CreatePartitionsResponse, CloseReason> {
    let topics = std::mem::take(&mut request.topics);
    let image = shard.metadata.published_image();
    let duplicates = repeated_owned(topics.iter().map(|topic| &topic.name));
    let added: BTreeMap<String, usize> = topics
        .iter()
        .filter(|topic| !duplicates.contains(&topic.name))
        .filter_map(|topic| {
            let existing = image.topics.get(topic.name.as_str())?.partitions.len();
            Some((
                topic.name.clone(),
                usize::try_from(topic.count).ok()?.checked_sub(existing)?,
            ))
        })
        .collect();
    let added_to = |name: &str| added.get(name).copied().unwrap_or(0);
    let added_partitions = |response: &CreatePartitionsResponse| {
        let grown = response
            .results
            .iter()
            .filter(|topic| !topic.error_code.is_error());
        grown.map(|topic| added_to(&topic.name)).sum()
    };
    let over_quota = OverQuota::for_version(context.version, FIRST_WITH_STRICT_QUOTA);
    let quota = MutationQuota::find(context, over_quota, request.validate_only);
    let change = async move |topics| forward(context, CreatePartitionsRequest { topics, ..request }).await;
    let (mut response, refused) = quota
        .apply(topics, |topic| added_to(&topic.name), change, added_partitions)
        .await?;
    response
        .results
        .extend(refuse(refused, mutation_quota_exceeded()));
    Ok(response)
}

async fn forward<E: Env>(
    context: &RequestContext<'_, E>,
    request: CreatePartitionsRequest,
) -> CreatePartitionsResponse {
    context
        .call_controller(&request)
        .await
        .unwrap_or_else(|error| CreatePartitionsResponse {
            throttle_time_ms: 0,
            results: refuse(request.topics, error).collect(),
        })
}

fn refuse(topics: Vec<TopicToGrow>, error: ApiError) -> impl Iterator<Item = GrownTopic> {
    topics.into_iter().map(move |topic| GrownTopic {
        name: topic.name,
        error_code: error.code,
        error_message: Some(error.reason.clone()),
    })
}
