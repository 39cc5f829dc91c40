//! Finds a backup's *cut*: the end offset of every partition, and the group offsets that go with them.
//!
//! 1. The transaction coordinators hold back new commits, and finish those that are decided. Every transaction then has
//!    either all of its commit markers or none.
//! 2. The topics are read, then the groups' offsets and share states, and then the log ends. In that order, no offset is
//!    ahead of the records that its consumer has read or written.
//! 3. The hold ends. If any coordinator has committed since step 1, or has been replaced, the cut is taken again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::manifest::Queue;
use super::queues::read_queues;
use super::requests::{Retries, call, check_has_leader, describe};
use super::{Result, now_ms};
use crate::broker::api::backup::{
    ClusterDescription, ExportOffsetsRequest, HoldCommitsRequest, LogState, PauseCleanupRequest,
    TopicDescription,
};
use crate::client::{self, ClientError, Cluster, check};
use crate::coordinator::group::{ExportedGroup, OffsetsPage};
use crate::metadata::{INTERNAL_TOPICS, OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use crate::protocol::ids::{BrokerId, PartitionIndex, TopicIdPartition};
use crate::protocol::wire::ErrorCode;

/// How long commits stay held if this process dies. It doubles after each cut that turns out to have needed longer.
const FIRST_HOLD: Duration = Duration::from_secs(2);
/// How long a log's cleanup stays paused without a renewal.
pub(super) const CLEANUP_PAUSE: Duration = Duration::from_secs(60);

pub(super) struct Cut {
    pub time_ms: i64,
    pub cluster: ClusterDescription,
    pub topics: Vec<TopicDescription>,
    /// The partitions of `topics`, in order.
    pub partitions: Vec<CutPartition>,
    pub groups: Vec<ExportedGroup>,
    pub queues: Vec<Queue>,
    /// The topics that are left out because their own restore is unfinished.
    pub unfinished_topics: Vec<String>,
}

/// One partition at the cut. Its cleanup is paused.
pub(super) struct CutPartition {
    pub topic: Arc<str>,
    pub key: TopicIdPartition,
    pub leader: BrokerId,
    pub log: LogState,
}

impl CutPartition {
    pub fn name(&self) -> String {
        format!("{}-{}", self.topic, self.key.index)
    }
}

impl Cut {
    pub fn take(cluster: &mut Cluster) -> Result<Self> {
        let mut hold = FIRST_HOLD;
        Retries::run(cluster, |cluster, _| match Self::try_take(cluster, hold)? {
            Some(cut) => Ok(cut),
            None => {
                hold = hold.saturating_mul(2);
                Err(ClientError::Refused {
                    action: "find a consistent cut".to_owned(),
                    code: ErrorCode::REQUEST_TIMED_OUT,
                    reason: Some("transactions committed while the offsets were being read".to_owned()),
                }
                .into())
            }
        })
    }

    /// Returns the cut, or `None` if a transaction may have committed meanwhile.
    fn try_take(cluster: &mut Cluster, hold: Duration) -> client::Result<Option<Self>> {
        let before = describe(cluster, true)?;
        // This opens the connections, stops compaction and finds any missing leader, all before producers have to wait.
        pause_and_read_ends(cluster, &before.topics)?;
        let coordinators = coordinators_of(&before.topics, TRANSACTIONS_TOPIC)?;
        let held = (coordinators.iter())
            .map(|(&broker, partitions)| hold_commits(cluster, broker, partitions, hold))
            .collect::<client::Result<Vec<_>>>();
        let read = held.and_then(|stamps| Ok((stamps, Self::read(cluster)?)));
        let released = Vec::from_iter(
            (coordinators.iter())
                .map(|(&broker, partitions)| hold_commits(cluster, broker, partitions, Duration::ZERO)),
        );
        let (stamps, mut cut) = read?;
        let is_consistent = if coordinators.is_empty() {
            // The cluster's first transaction may have begun and committed meanwhile.
            coordinators_of(&describe(cluster, false)?.topics, TRANSACTIONS_TOPIC)?.is_empty()
        } else {
            released.into_iter().collect::<client::Result<Vec<_>>>()? == stamps
        };
        cut.cluster.access = before.cluster.access;
        cut.cluster.group_settings = before.cluster.group_settings;
        Ok(is_consistent.then_some(cut))
    }

    fn read(cluster: &mut Cluster) -> client::Result<Self> {
        let described = describe(cluster, false)?;
        let OffsetsPage {
            groups, share_groups, ..
        } = read_groups(cluster, &described.topics)?;
        let backed_up = Vec::from_iter(described.topics.iter().filter(|topic| is_backed_up(topic)));
        let queues = read_queues(cluster, share_groups, &backed_up)?;
        let partitions = pause_and_read_ends(cluster, &described.topics)?;
        let unfinished = described.topics.iter().filter(|topic| topic.is_being_restored());
        Ok(Self {
            time_ms: now_ms(),
            cluster: described.cluster,
            unfinished_topics: unfinished.map(|topic| topic.name.clone()).collect(),
            topics: described.topics.into_iter().filter(is_backed_up).collect(),
            partitions,
            groups,
            queues,
        })
    }
}

fn is_backed_up(topic: &TopicDescription) -> bool {
    !INTERNAL_TOPICS.contains(&topic.name.as_str()) && !topic.is_being_restored()
}

/// Returns a topic's partitions with their leaders. It fails if one has none.
pub(super) fn leaders_of(topic: &TopicDescription) -> client::Result<Vec<(TopicIdPartition, BrokerId)>> {
    let topic_id = topic.id;
    let leaders = PartitionIndex::enumerate(&topic.leaders).map(|(index, &leader)| {
        let key = TopicIdPartition { topic_id, index };
        check_has_leader(leader, &topic.name, key).map(|()| (key, leader))
    });
    leaders.collect()
}

/// Returns the partitions of an internal topic by leader, and none if the topic does not exist.
fn coordinators_of(
    topics: &[TopicDescription],
    name: &str,
) -> client::Result<BTreeMap<BrokerId, Vec<PartitionIndex>>> {
    let mut by_leader = BTreeMap::<_, Vec<_>>::new();
    if let Some(topic) = topics.iter().find(|topic| topic.name == name) {
        for (key, leader) in leaders_of(topic)? {
            by_leader.entry(leader).or_default().push(key.index);
        }
    }
    Ok(by_leader)
}

/// Begins or ends a hold, and returns the coordinators' commit stamps.
fn hold_commits(
    cluster: &mut Cluster,
    broker: BrokerId,
    partitions: &[PartitionIndex],
    duration: Duration,
) -> client::Result<Vec<u64>> {
    let request = HoldCommitsRequest {
        partitions: partitions.to_vec(),
        duration_ms: duration.as_millis().try_into().unwrap_or(u32::MAX),
    };
    let response = call(cluster.broker(broker)?, &request)?;
    check(response.error_code, None, || {
        format!("wait for the transactions of broker {broker} to finish")
    })?;
    Ok(response.stamps)
}

/// Returns the pages of all coordinators as one.
fn read_groups(cluster: &mut Cluster, topics: &[TopicDescription]) -> client::Result<OffsetsPage> {
    let mut all = OffsetsPage::default();
    for (broker, partitions) in coordinators_of(topics, OFFSETS_TOPIC)? {
        for partition in partitions {
            let mut after = None;
            loop {
                let response = call(
                    cluster.broker(broker)?,
                    &ExportOffsetsRequest { partition, after },
                )?;
                check(response.error_code, None, || {
                    format!("read the groups of {OFFSETS_TOPIC}-{partition}")
                })?;
                all.groups.extend(response.page.groups);
                all.share_groups.extend(response.page.share_groups);
                after = response.page.last_id;
                if after.is_none() {
                    break;
                }
            }
        }
    }
    Ok(all)
}

fn pause_and_read_ends(
    cluster: &mut Cluster,
    topics: &[TopicDescription],
) -> client::Result<Vec<CutPartition>> {
    let mut partitions = Vec::new();
    for topic in topics.iter().filter(|topic| is_backed_up(topic)) {
        let name: Arc<str> = topic.name.as_str().into();
        partitions.extend(leaders_of(topic)?.into_iter().map(|(key, leader)| CutPartition {
            topic: name.clone(),
            key,
            leader,
            log: LogState::default(),
        }));
    }
    let mut by_leader = BTreeMap::<_, Vec<_>>::new();
    for partition in &mut partitions {
        by_leader.entry(partition.leader).or_default().push(partition);
    }
    for (leader, led) in by_leader {
        let keys = led.iter().map(|partition| partition.key).collect();
        let logs = pause_cleanup(cluster, leader, keys, CLEANUP_PAUSE)?;
        for (partition, log) in led.into_iter().zip(logs) {
            check(log.error_code, None, || {
                format!("find the end of {}", partition.name())
            })?;
            partition.log = log;
        }
    }
    Ok(partitions)
}

/// Pauses the cleanup of some logs, or resumes it for a `duration` of zero. Returns one state for each log.
pub(super) fn pause_cleanup(
    cluster: &mut Cluster,
    leader: BrokerId,
    partitions: Vec<TopicIdPartition>,
    duration: Duration,
) -> client::Result<Vec<LogState>> {
    let request = PauseCleanupRequest {
        partitions,
        duration_ms: duration.as_millis() as u32,
    };
    let broker = cluster.broker(leader)?;
    let response = call(broker, &request)?;
    check(response.error_code, None, || {
        format!("pause the cleanup on broker {leader}")
    })?;
    if response.logs.len() != request.partitions.len() {
        return Err(broker.protocol_error("left a partition out of its answer".to_owned()));
    }
    Ok(response.logs)
}
