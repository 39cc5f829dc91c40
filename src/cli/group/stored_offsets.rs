//! Reads and changes a group's offsets whatever its type: a consumer group's committed offsets, or a share group's start
//! offsets.

use std::collections::BTreeMap;

use crate::cli::retry::with_retries;
use crate::client::share::start_offsets;
use crate::client::{self, Cluster, NO_MEMBER, Offsets, Topic};

#[derive(Clone, Copy)]
pub struct StoredOffsets<'a> {
    pub group: &'a str,
    pub is_share_group: bool,
}

impl<'a> StoredOffsets<'a> {
    /// Looks up the group's type. A missing group counts as a consumer group, which has no offsets.
    pub fn of(cluster: &mut Cluster, group: &'a str) -> client::Result<Self> {
        let found = with_retries(cluster, |cluster| cluster.describe_group(group))?;
        Ok(Self {
            group,
            is_share_group: found.is_some_and(|found| found.is_share_group()),
        })
    }

    /// Returns all of the offsets, by topic.
    pub fn read(self, cluster: &mut Cluster) -> client::Result<BTreeMap<String, Offsets>> {
        with_retries(cluster, |cluster| {
            if self.is_share_group {
                start_offsets(&cluster.share_partitions(self.group)?)
            } else {
                cluster.committed_offsets(self.group)
            }
        })
    }

    /// Stores `offsets` in one request. `topics` has each topic that they name.
    pub fn write(
        self,
        cluster: &mut Cluster,
        topics: &BTreeMap<String, Topic>,
        offsets: &BTreeMap<&str, Offsets>,
    ) -> client::Result<()> {
        with_retries(cluster, |cluster| {
            if self.is_share_group {
                return cluster.alter_start_offsets(self.group, offsets);
            }
            let offsets = offsets.iter().map(|(&name, offsets)| (&topics[name], offsets));
            cluster.commit_offsets(self.group, NO_MEMBER, offsets)
        })
    }

    /// Deletes the offsets of these partitions. A share group loses those of the whole topic.
    pub fn delete(self, cluster: &mut Cluster, topic: &str, partitions: &[i32]) -> client::Result<()> {
        with_retries(cluster, |cluster| {
            if self.is_share_group {
                cluster.delete_start_offsets(self.group, topic)
            } else {
                cluster.delete_offsets(self.group, topic, partitions)
            }
        })
    }

    /// Deletes the offsets of a whole topic, and returns whether there were any.
    pub fn delete_topic(self, cluster: &mut Cluster, topic: &str) -> client::Result<bool> {
        // A share group may have state in a partition that has no start offset yet.
        let partitions: Vec<_> = if self.is_share_group {
            let states = with_retries(cluster, |cluster| cluster.share_partitions(self.group))?;
            let of_topic = states.into_keys().filter(|name| name.topic == topic);
            of_topic.map(|name| name.partition).collect()
        } else {
            let offsets = self.read(cluster)?.remove(topic).unwrap_or_default();
            offsets.into_keys().collect()
        };
        if partitions.is_empty() {
            return Ok(false);
        }
        self.delete(cluster, topic, &partitions).map(|()| true)
    }
}
