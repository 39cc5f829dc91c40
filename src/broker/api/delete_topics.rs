//! DeleteTopics deletes topics by name or by id. The request is forwarded to the controller, and is answered once every
//! shard of this node has applied the change.

use crate::broker::session::{
    CloseReason, MutationQuota, OverQuota, RequestContext, mutation_quota_exceeded,
};
use crate::broker::state::Shard;
use crate::protocol::wire::{
    ApiError, DeleteTopicsRequest, DeleteTopicsResponse, DeletedTopic, TopicToDelete,
};
use crate::runtime::env::Env;
use crate::util::lists::repeated_owned;

const FIRST_WITH_STRICT_QUOTA: i16 = 5;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    mut request: DeleteTopicsRequest,
    context: &RequestContext<'_, E>,
) -> Result<DeleteTopicsResponse, CloseReason> {
    request.merge_topic_names();
    let topics = std::mem::take(&mut request.topics);
    let image = shard.metadata.published_image();
    let key = |topic: &TopicToDelete| (topic.name.clone(), topic.topic_id);
    let duplicates = repeated_owned(&Vec::from_iter(topics.iter().map(key)));
    let expected_partitions = |topic: &TopicToDelete| {
        let found = match &topic.name {
            _ if duplicates.contains(&key(topic)) => None,
            Some(name) => image.topics.get(name.as_str()),
            None => image.topic_by_id(topic.topic_id),
        };
        found.map_or(0, |topic| topic.partitions.len())
    };
    let deleted_partitions = |response: &DeleteTopicsResponse| {
        let deleted = response
            .responses
            .iter()
            .filter(|topic| !topic.error_code.is_error());
        deleted
            .filter_map(|topic| Some(image.topic_by_id(topic.topic_id)?.partitions.len()))
            .sum()
    };
    let over_quota = OverQuota::for_version(context.version, FIRST_WITH_STRICT_QUOTA);
    let quota = MutationQuota::find(context, over_quota, false);
    let change = async move |topics| forward(context, DeleteTopicsRequest { topics, ..request }).await;
    let (mut response, refused) = quota
        .apply(topics, expected_partitions, change, deleted_partitions)
        .await?;
    response
        .responses
        .extend(refuse(refused, mutation_quota_exceeded()));
    Ok(response)
}

async fn forward<E: Env>(
    context: &RequestContext<'_, E>,
    request: DeleteTopicsRequest,
) -> DeleteTopicsResponse {
    context
        .call_controller(&request)
        .await
        .unwrap_or_else(|error| DeleteTopicsResponse {
            throttle_time_ms: 0,
            responses: refuse(request.topics, error).collect(),
        })
}

fn refuse(topics: Vec<TopicToDelete>, error: ApiError) -> impl Iterator<Item = DeletedTopic> {
    topics
        .into_iter()
        .map(move |TopicToDelete { name, topic_id }| DeletedTopic {
            name,
            topic_id,
            error_code: error.code,
            error_message: Some(error.reason.clone()),
        })
}

impl DeleteTopicsRequest {
    /// Moves the entries of `topic_names`, which older versions use, into `topics`, so that later code reads only one
    /// list.
    pub(super) fn merge_topic_names(&mut self) {
        self.topics
            .extend(self.topic_names.drain(..).map(|name| TopicToDelete {
                name: Some(name),
                ..Default::default()
            }));
    }
}
