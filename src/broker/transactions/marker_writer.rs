//! Writes a transaction's commit or abort markers into the partitions that the shard leads.

use std::rc::Rc;
use std::time::Instant;

use crate::broker::coordinators::Coordinators;
use crate::broker::replicas::{OnlineReplica, ReplicaManager, RequiredOffset, Role};
use crate::broker::rpc::{MarkerPartition, WriteTxnMarkers, WriteTxnMarkersReply};
use crate::metadata::OFFSETS_TOPIC;
use crate::net::rpc;
use crate::protocol::batch::Marker;
use crate::protocol::ids::ProducerIdAndEpoch;
use crate::protocol::wire::ErrorCode;
use crate::runtime::env::{Env, race};
use crate::storage::log::TxnStateVersion;

pub struct MarkerWriter<E: Env> {
    replicas: Rc<ReplicaManager<E>>,
    /// A marker in `__consumer_offsets` must also reach that partition's group coordinator.
    coordinators: Rc<Coordinators<E>>,
}

/// A marker that is in its leader's log, but may not be committed yet.
pub(super) struct AppendedMarker<E: Env> {
    leader: OnlineReplica<E>,
    required_offset: RequiredOffset,
}

impl<E: Env> AppendedMarker<E> {
    /// Returns `NONE` once the marker is committed, or the error that prevents that.
    async fn wait_for_commit(&self, deadline: Instant) -> ErrorCode {
        let ack_status = || self.leader.ack_status(self.required_offset);
        race(
            self.leader.log.changed().until(|| ack_status().is_some()),
            E::sleep_until(deadline),
        )
        .await;
        ack_status().unwrap_or(ErrorCode::REQUEST_TIMED_OUT)
    }
}

impl<E: Env> MarkerWriter<E> {
    pub fn new(replicas: Rc<ReplicaManager<E>>, coordinators: Rc<Coordinators<E>>) -> Self {
        Self {
            replicas,
            coordinators,
        }
    }

    /// Appends all of a request's markers, and then waits for them to be committed.
    pub async fn write_all(&self, request: WriteTxnMarkers) -> WriteTxnMarkersReply {
        let mut appended = Vec::new();
        for &partition in &request.partitions {
            appended.push(self.append(&request, partition, None).await);
            E::yield_if_needed().await;
        }
        // The wait takes at most half of the sender's timeout, which leaves time for the reply to arrive. If the
        // request timed out because of one slow partition, the sender would repeat the markers of all the partitions.
        let deadline = E::now() + rpc::TIMEOUT / 2;
        let mut partition_codes = Vec::new();
        for result in appended {
            partition_codes.push(match result {
                Ok(marker) => marker.wait_for_commit(deadline).await,
                Err(code) => code,
            });
        }
        WriteTxnMarkersReply { partition_codes }
    }

    /// Appends one marker, unless the log finds that it is a repeat or outdated. With an `expected_version`, this fails
    /// if the partition has had a marker of this producer or a new leader epoch since that version was read.
    pub(super) async fn append(
        &self,
        request: &WriteTxnMarkers,
        partition: MarkerPartition,
        expected_version: Option<TxnStateVersion>,
    ) -> Result<AppendedMarker<E>, ErrorCode> {
        let &WriteTxnMarkers {
            producer_id,
            epoch,
            commits,
            coordinator_epoch,
            decision,
            ..
        } = request;
        let local_topic = self.replicas.topics().with_id(partition.topic_id)?;
        let mut group_runtime = None;
        if *local_topic.topic.name == *OFFSETS_TOPIC {
            let runtime = self.coordinators.groups.runtime_at(partition.index)?;
            runtime.loaded().await?;
            // This empty operation fails if the group coordinator has resigned meanwhile. The next coordinator may
            // already be loading the log, and would miss a marker that was appended now.
            runtime.apply(None, |_, _| ())?;
            group_runtime = Some(runtime);
        }
        let leader = local_topic
            .leader(partition.index, partition.leader_epoch)
            .map_err(|refusal| refusal.code)?;
        if leader.role() == Role::LeaderUnderMinIsr {
            return Err(ErrorCode::NOT_ENOUGH_REPLICAS);
        }
        if expected_version.is_some_and(|expected| expected != leader.log.txn_state_version(producer_id)) {
            return Err(ErrorCode::INVALID_TXN_STATE);
        }
        let was_appended = leader.append_marker(
            ProducerIdAndEpoch::new(producer_id, epoch),
            Marker {
                commits,
                coordinator_epoch,
            },
            decision,
        )?;
        if was_appended && let Some(runtime) = group_runtime {
            runtime.apply(None, |groups, context| {
                groups.end_transaction(producer_id, commits, context)
            })?;
        }
        let required_offset = leader.required_offset(leader.log.end_offset(), true);
        Ok(AppendedMarker {
            leader,
            required_offset,
        })
    }
}
