//! Enforces `controller_mutation_rate`, which limits the partitions that a client creates and deletes (KIP-599).
//!
//! A topic is accepted as long as its client is within the quota, even if the topic then exceeds it. A client that is
//! over the quota has its further topics refused, or, if its version is too old to know the error, has to wait.

use super::close::CloseReason;
use super::request_context::RequestContext;
use super::throttling::Quota;
use crate::protocol::wire::{ApiError, ErrorCode};
use crate::runtime::env::Env;
use crate::security::quotas::QuotaKind;

/// What happens to a request from a client that is over its quota.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OverQuota {
    /// Its topics are refused, and the connection is throttled. Kafka calls this a strict quota.
    Refuse,
    /// It is carried out whole, once the client is within the quota. Kafka calls this a permissive quota.
    Delay,
    /// Its topics are left out, and the connection is not throttled. This is for topics that Metadata creates, because a
    /// producer needs that connection for the topics that exist.
    LeaveOut,
}

impl OverQuota {
    /// Returns the treatment for a version of an API that has `THROTTLING_QUOTA_EXCEEDED` from `first_strict` on.
    pub fn for_version(version: i16, first_strict: i16) -> Self {
        if version >= first_strict {
            Self::Refuse
        } else {
            Self::Delay
        }
    }
}

/// Returns the error for a topic that [`MutationQuota::apply`] has not let through.
pub fn mutation_quota_exceeded() -> ApiError {
    ErrorCode::THROTTLING_QUOTA_EXCEEDED.because("the client is over its controller_mutation_rate")
}

/// The mutation quota of one request, if it has any.
pub struct MutationQuota<'a, E: Env> {
    context: &'a RequestContext<'a, E>,
    quota: Option<Quota>,
    over_quota: OverQuota,
}

impl<'a, E: Env> MutationQuota<'a, E> {
    /// Looks the quota up. A request that is `validate_only` changes nothing, and so has none.
    pub fn find(context: &'a RequestContext<'a, E>, over_quota: OverQuota, validate_only: bool) -> Self {
        let quota = Quota::of_client(
            context.shard,
            context.client,
            QuotaKind::Mutation,
            context.client_id,
        );
        Self {
            context,
            quota: quota.filter(|_| !validate_only),
            over_quota,
        }
    }

    /// Calls `change` with the `topics` that the quota lets through, and returns its response and the other topics.
    ///
    /// `expected_partitions` says how many partitions a topic will create or delete. It gives 0 for a topic that the
    /// controller will refuse anyway, which then gets the controller's error. `changed_partitions` counts the partitions
    /// in the response, and only those are charged.
    pub async fn apply<T, R>(
        self,
        topics: Vec<T>,
        expected_partitions: impl Fn(&T) -> usize,
        change: impl AsyncFnOnce(Vec<T>) -> R,
        changed_partitions: impl FnOnce(&R) -> usize,
    ) -> Result<(R, Vec<T>), CloseReason> {
        let RequestContext { shard, client, .. } = *self.context;
        let Some(quota) = self.quota else {
            return Ok((change(topics).await, Vec::new()));
        };
        if self.over_quota == OverQuota::Delay {
            quota.wait_until_within(shard, client, 0).await?;
        }
        // Requests on many connections would otherwise all be let through before the first is charged.
        let _turn = shard.clients.mutation_turn.acquire().await;
        let available = quota.available(shard);
        let mut expected = 0;
        let (allowed, refused): (Vec<T>, Vec<T>) = topics.into_iter().partition(|topic| {
            let partitions = expected_partitions(topic);
            let is_allowed =
                self.over_quota == OverQuota::Delay || partitions == 0 || expected as f64 <= available;
            expected += if is_allowed { partitions } else { 0 };
            is_allowed
        });
        let response = change(allowed).await;
        let throttle_time = quota.record_usage(shard, changed_partitions(&response));
        let must_throttle = match self.over_quota {
            OverQuota::Refuse => !refused.is_empty(),
            OverQuota::Delay => true,
            OverQuota::LeaveOut => false,
        };
        if must_throttle {
            client.throttle.extend_to(shard, throttle_time);
        }
        Ok((response, refused))
    }
}
