//! DeleteRecords moves a partition's log start offset forward, on every replica.
//!
//! Followers make a new start offset durable only at their next checkpoint, and some may be offline. If such a follower
//! became the leader, the deleted records would come back. So for a partition with several replicas, the controller
//! records the new start offset in the metadata before the client gets its response.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::broker::replicas::{OnlineReplica, Role};
use crate::broker::session::{CloseReason, RequestContext};
use crate::broker::state::Shard;
use crate::metadata::audit::{Action, Change, FieldChange, Kind};
use crate::metadata::controller::{ReplicaReport, ReportReplicas};
use crate::metadata::{INTERNAL_TOPICS, ProtocolVersion};
use crate::protocol::ids::{LeaderEpoch, Offset, PartitionIndex, TopicIdPartition};
use crate::protocol::wire::{
    DeleteRecordsRequest, DeleteRecordsResponse, ErrorCode, TrimmedPartition, TrimmedTopic,
};
use crate::runtime::env::{Env, race};

/// How often a request checks whether a backup still needs the records.
const BACKUP_CHECK_PAUSE: Duration = Duration::from_millis(100);

/// A partition's leader, and the offset below which it deletes its records.
struct Deletion<E: Env> {
    leader: OnlineReplica<E>,
    offset: Offset,
}

pub(super) async fn handle<E: Env>(
    shard: &Shard<E>,
    request: DeleteRecordsRequest,
    context: &RequestContext<'_, E>,
) -> Result<DeleteRecordsResponse, CloseReason> {
    let deadline = E::now() + Duration::from_millis(request.timeout_ms.max(0) as u64);
    let deletions = record_and_delete(shard, &request, deadline, context).await;
    let reports = deletions
        .iter()
        .flatten()
        .filter_map(|deletion| deletion.report(shard))
        .collect();
    let has_timed_out =
        race(report_to_controller(shard, reports), E::sleep_until(deadline)).await != Some(true);

    let mut deletions = deletions.into_iter();
    let mut topics = Vec::new();
    for topic in request.topics {
        let mut partitions = Vec::new();
        for (requested, deletion) in topic.partitions.iter().zip(&mut deletions) {
            let low_watermark = match deletion {
                Ok(deletion) => deletion.confirm(shard, has_timed_out, deadline).await,
                Err(code) => Err(code),
            };
            partitions.push(TrimmedPartition {
                partition_index: requested.partition_index,
                low_watermark: low_watermark.unwrap_or(Offset::NONE),
                error_code: low_watermark.err().unwrap_or_default(),
            });
            E::yield_if_needed().await;
        }
        topics.push(TrimmedTopic {
            name: topic.name,
            partitions,
        });
    }
    Ok(DeleteRecordsResponse {
        throttle_time_ms: 0,
        topics,
    })
}

/// Records the request in the audit trail, and then moves the leaders' own start offsets. Returns a result for each of
/// the request's partitions.
async fn record_and_delete<E: Env>(
    shard: &Shard<E>,
    request: &DeleteRecordsRequest,
    deadline: Instant,
    context: &RequestContext<'_, E>,
) -> Vec<Result<Deletion<E>, ErrorCode>> {
    let mut plans = Vec::new();
    for topic in &request.topics {
        for requested in &topic.partitions {
            let found = find_deletion(
                shard,
                &topic.name,
                requested.partition_index,
                requested.offset,
                deadline,
            )
            .await;
            plans.push(found.map(|Deletion { leader, offset }| Plan {
                topic: &topic.name,
                index: requested.partition_index,
                old_start: leader.log.start_offset(),
                new_start: offset,
            }));
            E::yield_if_needed().await;
        }
    }
    let recorded = context.record(&changes_of(plans.iter().flatten())).await;

    let mut deletions = Vec::new();
    let mut failed = BTreeMap::<i16, Vec<Plan<'_>>>::new();
    for plan in plans {
        let deletion = match (plan, &recorded) {
            (Err(code), _) => Err(code),
            (Ok(plan), Err(error)) if plan.deletes_any() => Err(error.code),
            (Ok(plan), _) => {
                let deletion = plan.carry_out(shard, deadline).await;
                deletion.inspect_err(|code| failed.entry(code.0).or_default().push(plan))
            }
        };
        deletions.push(deletion);
        E::yield_if_needed().await;
    }
    for (code, plans) in failed {
        context.record_failures(changes_of(&plans), ErrorCode(code)).await;
    }
    deletions
}

/// A deletion that has passed its checks.
#[derive(Clone, Copy)]
struct Plan<'a> {
    topic: &'a str,
    index: i32,
    old_start: Offset,
    new_start: Offset,
}

impl Plan<'_> {
    fn deletes_any(&self) -> bool {
        self.new_start > self.old_start
    }

    /// Repeats the checks, since the leader may have changed while the plan was recorded, and moves the start offset.
    async fn carry_out<E: Env>(&self, shard: &Shard<E>, deadline: Instant) -> Result<Deletion<E>, ErrorCode> {
        let Deletion { leader, offset } =
            find_deletion(shard, self.topic, self.index, self.new_start, deadline).await?;
        move_start(leader, offset).await
    }
}

/// Returns one change for each topic in which `plans` delete any records.
fn changes_of<'a>(plans: impl IntoIterator<Item = &'a Plan<'a>>) -> Vec<Change> {
    let fields = plans.into_iter().filter(|plan| plan.deletes_any()).map(|plan| {
        let name = format!("partition {} start offset", plan.index);
        (
            plan.topic,
            FieldChange::new(name, Some(plan.old_start), Some(plan.new_start)),
        )
    });
    Change::for_each_name(Kind::Topic, Action::DeleteRecords, fields)
}

/// Checks that this shard may delete a partition's records below `offset`, where -1 stands for the high watermark.
/// Waits while a backup needs those records.
async fn find_deletion<E: Env>(
    shard: &Shard<E>,
    topic: &str,
    index: i32,
    offset: Offset,
    deadline: Instant,
) -> Result<Deletion<E>, ErrorCode> {
    if INTERNAL_TOPICS.contains(&topic) {
        return Err(ErrorCode::INVALID_TOPIC_EXCEPTION);
    }
    let find_leader = || {
        let local_topic = shard.replicas.topics().named(topic)?;
        (local_topic.leader(PartitionIndex(index), LeaderEpoch::NONE)).map_err(|refusal| refusal.code)
    };
    let mut leader = find_leader()?;
    let log = &leader.log;
    if log.settings().compacts && !log.settings().deletes {
        return Err(ErrorCode::POLICY_VIOLATION);
    }
    let offset = if offset == Offset::NONE {
        log.high_watermark()
    } else {
        offset
    };
    check_in_range(&leader, offset)?;
    // Kafka Streams deletes what it has processed twice a minute, which would outdate each cut of a long backup.
    while leader.log.is_cleanup_paused() && offset > leader.log.start_offset() {
        if E::now() >= deadline {
            let partition = leader.log.dir().display();
            tracing::info!(%partition, "DeleteRecords has timed out, since a backup has yet to copy the records");
            return Err(ErrorCode::REQUEST_TIMED_OUT);
        }
        E::sleep(BACKUP_CHECK_PAUSE).await;
        leader = find_leader()?;
    }
    Ok(Deletion { leader, offset })
}

fn check_in_range<E: Env>(leader: &OnlineReplica<E>, offset: Offset) -> Result<(), ErrorCode> {
    let is_in_range = (Offset(0)..=leader.log.high_watermark()).contains(&offset);
    is_in_range.then_some(()).ok_or(ErrorCode::OFFSET_OUT_OF_RANGE)
}

/// Moves one partition's log start offset on every replica, whatever the topic's `cleanup.policy`.
pub(super) async fn trim<E: Env>(
    shard: &Shard<E>,
    leader: OnlineReplica<E>,
    offset: Offset,
    deadline: Instant,
) -> Result<Offset, ErrorCode> {
    let deletion = move_start(leader, offset).await?;
    let reported = report_to_controller(shard, Vec::from_iter(deletion.report(shard)));
    let has_timed_out = race(reported, E::sleep_until(deadline)).await != Some(true);
    deletion.confirm(shard, has_timed_out, deadline).await
}

/// Moves the leader's own log start offset.
async fn move_start<E: Env>(leader: OnlineReplica<E>, offset: Offset) -> Result<Deletion<E>, ErrorCode> {
    check_in_range(&leader, offset)?;
    leader
        .log
        .delete_records_before(offset)
        .await
        .map_err(|error| error.code())?;
    Ok(Deletion { leader, offset })
}

/// Sends the new start offsets to the controller. Returns whether it has answered, or `true` if there is nothing to
/// send.
async fn report_to_controller<E: Env>(shard: &Shard<E>, reports: Vec<ReplicaReport>) -> bool {
    if reports.is_empty() {
        return true;
    }
    let sender = shard
        .metadata
        .published_image()
        .node_in_epoch(shard.config.node_id);
    let Some(sender) = sender else { return false };
    shard
        .controller
        .call(&ReportReplicas { sender, reports })
        .await
        .is_ok()
}

impl<E: Env> Deletion<E> {
    /// Returns the report that the controller has yet to record for this deletion, if any. A sole replica needs none,
    /// because it has made its start offset durable itself. Nor is there one while the cluster is on the first
    /// inter-node protocol version, whose metadata has no field for the offset.
    fn report(&self, shard: &Shard<E>) -> Option<ReplicaReport> {
        let TopicIdPartition { topic_id, index } = self.leader.replica.key;
        let state = self.leader.replica.state();
        let is_needed = state.replicas.len() > 1
            && state.deleted_below < self.offset
            && shard.metadata.published_image().protocol_version > ProtocolVersion::FIRST;
        is_needed.then(|| ReplicaReport {
            topic_id,
            index,
            leader_epoch: state.leader_epoch,
            deleted_below: self.offset,
            ..ReplicaReport::default()
        })
    }

    /// Returns the partition's low watermark once every ISR member has moved its start offset. Call this after the
    /// reports have been sent. It fails if this deletion needed a report and the controller has not recorded it.
    async fn confirm(
        &self,
        shard: &Shard<E>,
        has_controller_timed_out: bool,
        deadline: Instant,
    ) -> Result<Offset, ErrorCode> {
        if self.report(shard).is_none() {
            self.wait_for_followers(deadline).await
        } else if has_controller_timed_out {
            Err(ErrorCode::REQUEST_TIMED_OUT)
        } else {
            // The controller answered without recording the offset, as it does for a leader that it has replaced.
            Err(ErrorCode::NOT_LEADER_OR_FOLLOWER)
        }
    }

    /// Waits until every ISR member has moved its log start offset, and returns the lowest of those offsets.
    async fn wait_for_followers(&self, deadline: Instant) -> Result<Offset, ErrorCode> {
        let replica = &self.leader.replica;
        let log = &self.leader.log;
        let has_resigned = || self.leader.role() == Role::Follower || !log.is_online();
        let all_have_deleted = log
            .changed()
            .until(|| replica.lowest_start(log) >= self.offset || has_resigned());
        race(all_have_deleted, E::sleep_until(deadline))
            .await
            .ok_or(ErrorCode::REQUEST_TIMED_OUT)?;
        if has_resigned() {
            Err(ErrorCode::NOT_LEADER_OR_FOLLOWER)
        } else {
            Ok(replica.lowest_start(log))
        }
    }
}
