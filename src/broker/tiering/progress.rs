//! How far a partition's uploads have got, for the metrics and the doctor.

use std::time::Duration;

use crate::broker::replicas::Replica;
use crate::broker::state::Shard;
use crate::protocol::ids::TopicIdPartition;
use crate::runtime::env::Env;
use crate::storage::bucket::NOT_SOLE_USER_YET;

pub struct UploadProgress {
    /// The size of the remote segments.
    pub remote_bytes: u64,
    pub unuploaded_bytes: u64,
    /// For how long an upload has been due without any being confirmed, if one is due.
    pub overdue: Option<Duration>,
}

impl UploadProgress {
    /// Returns `None` unless the replica leads a tiered partition.
    pub fn of<E: Env>(shard: &Shard<E>, replica: &Replica<E>) -> Option<Self> {
        let log = replica.log()?;
        let tiering = log.settings().tiering;
        (tiering.is_enabled && replica.leads()).then(|| Self {
            remote_bytes: log.tiered().map_or(0, |tiered| tiered.extent.size_bytes),
            unuploaded_bytes: log.unconfirmed_bytes(),
            overdue: match shard.bucket {
                Some(_) => (shard.uploads.overdue_since(replica.key)).map(|since| E::now() - since),
                // Nothing measures the time on a node that cannot upload at all.
                None => tiering.uploads().then_some(Duration::ZERO),
            },
        })
    }

    /// Returns why a partition's uploads are held up, as far as that is known.
    pub fn obstacle<E: Env>(shard: &Shard<E>, key: TopicIdPartition) -> Option<String> {
        let Some(bucket) = &shard.bucket else {
            return Some("the node was started without --object-store".to_owned());
        };
        (bucket.last_failure().map(|error| error.message))
            .or_else(|| shard.uploads.last_failures.borrow().get(&key).cloned())
            .or_else(|| (!bucket.is_sole_user()).then(|| NOT_SOLE_USER_YET.to_owned()))
    }
}
