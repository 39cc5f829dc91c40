//! What ShareFetch and ShareAcknowledge have in common: identifying the member, and applying its acknowledgements.

use std::rc::Rc;

use crate::broker::replicas::{PartitionLookupError, RequiredShareVersion};
use crate::broker::session::{Authorizer, ClientSession};
use crate::broker::share::{SessionKey, SharePartition, ShareSession, ShareSettings, until_committed};
use crate::broker::state::Shard;
use crate::protocol::ids::{PartitionIndex, TopicIdPartition, Uuid};
use crate::protocol::wire::{AcknowledgementBatch, ApiError, CurrentLeader, ErrorCode, ShareTopic};
use crate::runtime::env::Env;
use crate::security::acl::{Operation, ResourceType};

/// The length of a UUID as text, which is Kafka's limit.
const MAX_MEMBER_ID_BYTES: usize = 36;

/// Returns the key of a request's share session, if its ids are valid and the client may read as that group.
pub(super) fn session_key<'a, E: Env>(
    client: &'a ClientSession<E>,
    group: &'a Option<String>,
    member: &'a Option<String>,
    authorizer: &Authorizer<'_>,
) -> Result<SessionKey<'a>, ApiError> {
    let group =
        (group.as_deref()).ok_or_else(|| ErrorCode::INVALID_REQUEST.because("the group id is null"))?;
    authorizer.authorize(Operation::Read, ResourceType::Group, group)?;
    match member.as_deref() {
        Some(member) if (1..=MAX_MEMBER_ID_BYTES).contains(&member.len()) => Ok(SessionKey {
            user: client.principal(),
            group,
            member,
        }),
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
    /// are committed. Returns the key of each entry that has acknowledgements, in order, with its error if it has one.
    pub async fn acknowledge(
        &self,
        topics: &[ShareTopic],
        is_renew_ack: bool,
        closes_session: bool,
    ) -> Vec<(TopicIdPartition, Option<Failure>)> {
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
        let mut results = Vec::with_capacity(applied.len());
        for (key, applied) in applied {
            let failure = match applied {
                Ok((partition, version)) => {
                    (until_committed(&partition.leader, version).await.err()).map(Failure::from)
                }
                Err(failure) => Some(failure),
            };
            results.push((key, failure));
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
