//! The requests that both backups and restores send, and their retries.

use std::io::ErrorKind;
use std::thread;
use std::time::{Duration, Instant};

use super::{BackupError, Result};
use crate::broker::api::backup::{DescribeForBackupRequest, DescribeForBackupResponse};
use crate::client::{self, ClientError, Cluster, Connection, check, is_retriable};
use crate::protocol::ids::{BrokerId, TopicIdPartition};
use crate::protocol::wire::{ErrorCode, Request};

const FIRST_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_secs(1);

/// Sends one of Raudal's own requests. ApiVersions does not list those, so there is no version to negotiate.
pub(super) fn call<R: Request>(broker: &mut Connection, request: &R) -> client::Result<R::Response> {
    broker.call_at(request, *R::VERSIONS.end(), &[])
}

/// Decides whether a failed attempt is repeated. It gives up once attempts have failed for the client's retry timeout
/// without getting any further.
pub(super) struct Retries {
    failing_since: Option<Instant>,
    backoff: Duration,
}

impl Default for Retries {
    fn default() -> Self {
        Self {
            failing_since: None,
            backoff: FIRST_BACKOFF,
        }
    }
}

impl Retries {
    /// Repeats `attempt` until it succeeds or fails for good.
    pub fn run<T>(
        cluster: &mut Cluster,
        mut attempt: impl FnMut(&mut Cluster, &mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut retries = Self::default();
        loop {
            match attempt(cluster, &mut retries) {
                Err(BackupError::Cluster(error))
                    if is_retriable(&error) && retries.has_time_left(cluster) =>
                {
                    retries.back_off(cluster);
                }
                result => return result,
            }
        }
    }

    pub fn note_progress(&mut self) {
        *self = Self::default();
    }

    fn has_time_left(&mut self, cluster: &Cluster) -> bool {
        self.failing_since.get_or_insert_with(Instant::now).elapsed() < cluster.options().retry_timeout
    }

    fn back_off(&mut self, cluster: &mut Cluster) {
        thread::sleep(self.backoff);
        if self.backoff == MAX_BACKOFF {
            // The broker that is asked for metadata may be cut off from the cluster, and keep naming old leaders.
            let _ = cluster.switch_metadata_broker();
        }
        self.backoff = MAX_BACKOFF.min(2 * self.backoff);
    }
}

/// Returns the cluster's current metadata.
pub(super) fn describe(
    cluster: &mut Cluster,
    includes_access: bool,
) -> client::Result<DescribeForBackupResponse> {
    let response = call(
        cluster.any_broker()?,
        &DescribeForBackupRequest { includes_access },
    )?;
    let is_denied = response.error_code == ErrorCode::CLUSTER_AUTHORIZATION_FAILED;
    let reason = is_denied.then_some("that needs the ACL ClusterAction on the cluster");
    check(
        response.error_code,
        response.error_message.as_deref().or(reason),
        || "read the cluster's metadata".to_owned(),
    )?;
    Ok(response)
}

/// Works like [`describe`] for a command's first request, and retries. A broker that does not know the request hangs up.
pub(super) fn describe_first(cluster: &mut Cluster) -> Result<DescribeForBackupResponse> {
    Retries::run(cluster, |cluster, _| match describe(cluster, false) {
        Err(ClientError::Io { address, cause, .. }) if cause.kind() == ErrorKind::UnexpectedEof => {
            Err(BackupError::Refused(format!(
                "{address} closed the connection; is it a Raudal node of a release that has `raudal backup`?"
            )))
        }
        described => Ok(described?),
    })
}

/// Looks up a partition's leader. It fails with `UNKNOWN_TOPIC_ID` if the name is gone or belongs to another topic.
pub(super) fn find_leader(
    cluster: &mut Cluster,
    name: &str,
    key: TopicIdPartition,
) -> client::Result<BrokerId> {
    let topic = cluster.metadata(Some(&[name]))?.topics.pop().unwrap_or_default();
    let code = match topic.error_code {
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION => ErrorCode::UNKNOWN_TOPIC_ID,
        ErrorCode::NONE if topic.topic_id != key.topic_id => ErrorCode::UNKNOWN_TOPIC_ID,
        code => code,
    };
    check(code, None, || format!("find topic {name}"))?;
    let partition = (topic.partitions.iter()).find(|partition| partition.partition_index == key.index.0);
    let leader = partition.map_or(BrokerId::NONE, |partition| partition.leader_id);
    check_has_leader(leader, name, key)?;
    Ok(leader)
}

pub(super) fn check_has_leader(leader: BrokerId, name: &str, key: TopicIdPartition) -> client::Result<()> {
    let code = match leader {
        BrokerId::NONE => ErrorCode::LEADER_NOT_AVAILABLE,
        _ => ErrorCode::NONE,
    };
    check(code, None, || format!("find the leader of {name}-{}", key.index))
}
