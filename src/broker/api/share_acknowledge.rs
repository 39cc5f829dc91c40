//! ShareAcknowledge accepts, releases, rejects or renews records that a member of a share group holds, and can close its
//! share session. ShareFetch does the same on the side, with the functions of this file.

use std::collections::BTreeMap;
use std::rc::Rc;

use crate::broker::replicas::{PartitionLookupError, RequiredShareVersion};
use crate::broker::session::{Authorizer, CloseReason, RequestContext, add_leader_endpoint};
use crate::broker::share::{SharePartition, ShareSession, ShareSettings, until_committed};
use crate::broker::state::Shard;
use crate::protocol::ids::{PartitionIndex, TopicIdPartition, Uuid};
use crate::protocol::wire::share_session_epoch::{CLOSE, OPEN};
use crate::protocol::wire::{
    AcknowledgementBatch, ApiError, CurrentLeader, ErrorCode, ShareAcknowledgeRequest,
    ShareAcknowledgeResponse, ShareAcknowledgedPartition, ShareAcknowledgedTopic, ShareTopic,
};
use crate::runtime::env::Env;
use crate::security::acl::{Operation, ResourceType};

/// The length of a UUID as text, which is Kafka's limit.
const MAX_MEMBER_ID_BYTES: usize = 36;

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: ShareAcknowledgeRequest,
    context: &RequestContext<'_, E>,
) -> Result<ShareAcknowledgeResponse, CloseReason> {
    let mut response = ShareAcknowledgeResponse::default();
    let session = match find_session(shard, &request, &context.authorizer) {
        Ok(session) => session,
        Err(error) => {
            (response.error_code, response.error_message) = ApiError::parts(Some(error));
            return Ok(response);
        }
    };
    let member = Member::new(shard, context.authorizer, session);
    response.acquisition_lock_timeout_ms = member.settings.lock_duration_ms();
    let closes = request.share_session_epoch == CLOSE;
    let mut results = member
        .acknowledge(&request.topics, request.is_renew_ack, closes)
        .await;
    for topic in &request.topics {
        let mut partitions = Vec::new();
        for partition in &topic.partitions {
            let failure = results
                .remove(&key_of(topic.topic_id, partition.partition_index))
                .flatten();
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
    shard: &Shard<E>,
    request: &ShareAcknowledgeRequest,
    authorizer: &Authorizer<'_>,
) -> Result<Rc<ShareSession>, ApiError> {
    let (group, member) = check_ids(&request.group_id, &request.member_id, authorizer)?;
    if request.share_session_epoch == OPEN {
        return Err(
            ErrorCode::INVALID_SHARE_SESSION_EPOCH.because("only ShareFetch can open a share session")
        );
    }
    (shard.shares).continue_session(group, member, request.share_session_epoch)
}

/// Returns a request's group id and member id, if they are valid and the client may read as that group.
pub(super) fn check_ids<'a>(
    group: &'a Option<String>,
    member: &'a Option<String>,
    authorizer: &Authorizer<'_>,
) -> Result<(&'a str, &'a str), ApiError> {
    let group =
        (group.as_deref()).ok_or_else(|| ErrorCode::INVALID_REQUEST.because("the group id is null"))?;
    authorizer.authorize(Operation::Read, ResourceType::Group, group)?;
    match member.as_deref() {
        Some(member) if (1..=MAX_MEMBER_ID_BYTES).contains(&member.len()) => Ok((group, member)),
        _ => Err(ErrorCode::INVALID_REQUEST
            .because(format!("a member id must have 1 to {MAX_MEMBER_ID_BYTES} bytes"))),
    }
}

pub(super) fn key_of(topic_id: Uuid, index: i32) -> TopicIdPartition {
    TopicIdPartition {
        topic_id,
        index: PartitionIndex(index),
    }
}

/// The error of one partition.
pub(super) struct Failure {
    pub error: ApiError,
    /// The leader that the client should turn to. It has the default value if there is no hint.
    pub leader: CurrentLeader,
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self {
            error,
            leader: CurrentLeader::default(),
        }
    }
}

impl From<PartitionLookupError> for Failure {
    fn from(PartitionLookupError { code, leader }: PartitionLookupError) -> Self {
        Self {
            error: code.into(),
            leader,
        }
    }
}

impl From<ErrorCode> for Failure {
    fn from(code: ErrorCode) -> Self {
        ApiError::from(code).into()
    }
}

impl Failure {
    /// The error for a partition in which the group has no state. Its code is one that clients retry, because the
    /// coordinator restores a state that was lost together with the log.
    pub fn not_assigned() -> Self {
        (ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
            .because("the share group has not been assigned this partition"))
        .into()
    }
}

/// The member of a share group that has sent a request.
pub(super) struct Member<'a, E: Env> {
    pub shard: &'a Shard<E>,
    authorizer: Authorizer<'a>,
    pub session: Rc<ShareSession>,
    pub settings: ShareSettings,
}

impl<'a, E: Env> Member<'a, E> {
    pub fn new(shard: &'a Shard<E>, authorizer: Authorizer<'a>, session: Rc<ShareSession>) -> Self {
        Self {
            shard,
            authorizer,
            settings: shard.shares.settings_of(&session.group),
            session,
        }
    }

    /// Looks up the group's state in a partition, if the client may read its topic.
    pub fn find(&self, key: TopicIdPartition) -> Result<Option<Rc<SharePartition<E>>>, Failure> {
        (self.authorizer).authorize_on_topic(Operation::Read, "", Some(key.topic_id))?;
        Ok(self.shard.shares.find(&self.session.group, key)?)
    }

    /// Applies the acknowledgements in `topics`, closes the session if asked to, and waits until the acknowledgements
    /// are committed. Returns each acknowledged partition with its error, if it has one.
    pub async fn acknowledge(
        &self,
        topics: &[ShareTopic],
        is_renew_ack: bool,
        closes_session: bool,
    ) -> BTreeMap<TopicIdPartition, Option<Failure>> {
        let mut applied = Vec::new();
        for topic in topics {
            for partition in &topic.partitions {
                let batches = &partition.acknowledgement_batches;
                if !batches.is_empty() {
                    let key = key_of(topic.topic_id, partition.partition_index);
                    applied.push((key, self.apply(key, batches, is_renew_ack)));
                    E::yield_if_needed().await;
                }
            }
        }
        if closes_session {
            self.shard.shares.close_session(&self.session);
        }
        let mut results = BTreeMap::new();
        for (key, applied) in applied {
            let failure = match applied {
                Ok((partition, version)) => {
                    (until_committed(&partition.leader, version).await.err()).map(Failure::from)
                }
                Err(failure) => Some(failure),
            };
            // A partition that the request names twice keeps its first error.
            let result: &mut Option<_> = results.entry(key).or_default();
            *result = result.take().or(failure);
        }
        results
    }

    fn apply(
        &self,
        key: TopicIdPartition,
        batches: &[AcknowledgementBatch],
        is_renew_ack: bool,
    ) -> Result<(Rc<SharePartition<E>>, RequiredShareVersion), Failure> {
        let partition = self.find(key)?.ok_or_else(Failure::not_assigned)?;
        let (member, rules) = (&self.session.member, &self.settings.rules);
        self.shard.shares.update(&partition, |deliveries| {
            deliveries.acknowledge(member, batches, is_renew_ack, E::now(), rules)
        })??;
        // Even an acknowledgement that changes nothing waits, since it may repeat one that is not committed yet.
        let version = partition.leader.required_share_version();
        Ok((partition, version))
    }
}
