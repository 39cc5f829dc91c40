//! Takes a node out of the cluster in an orderly way before it stops, like Kafka's controlled shutdown.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::controller_requests::ControllerRequests;
use super::leases::{LeaseGrantor, LeaseHolder};
use super::liveness::Liveness;
use super::local_node::LocalNode;
use super::quorum_view::QuorumView;
use crate::broker::replicas::Lease;
use crate::metadata::controller::{StopNode, WireOperation};
use crate::protocol::ids::TopicIdPartition;
use crate::runtime::env::{Env, race};

/// How long the node goes on trying to leave once it no longer holds a lease.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(4);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long a node still answers clients after the controller has fenced it, so that they learn of the new leaders from
/// it. If the node is the controller, it then waits up to this long again for another voter to take over.
const LINGER: Duration = Duration::from_millis(200);

/// Shard 0's ends of the channels that stop the node, in the order of their use.
pub struct ShutdownChannels {
    /// Closes when the node should stop.
    pub stop_requested: flume::Receiver<()>,
    /// Dropping this sender makes the shards hand over the partitions that they lead.
    pub begin_handover: flume::Sender<()>,
    /// Brings one message from each shard, with the partitions whose followers may lack acknowledged records.
    pub handover_results: flume::Receiver<Vec<TopicIdPartition>>,
    /// Dropping this sender makes the shards stop serving.
    pub halt: flume::Sender<()>,
}

pub struct ControlledShutdown<E: Env> {
    pub node: Rc<LocalNode>,
    pub view: Rc<QuorumView>,
    pub liveness: Rc<RefCell<Liveness>>,
    pub controller_requests: Rc<ControllerRequests<E>>,
    pub lease: Arc<Lease>,
    pub lease_holder: Rc<LeaseHolder<E>>,
    pub lease_grantor: Rc<LeaseGrantor<E>>,
}

impl<E: Env> ControlledShutdown<E> {
    /// Waits until the node should stop, leaves the cluster if that is possible, and then halts the shards.
    pub async fn run(&self, channels: ShutdownChannels) {
        let ShutdownChannels {
            stop_requested,
            begin_handover,
            handover_results,
            halt,
        } = channels;
        self.node
            .unless_stopped(E::await_other_thread(stop_requested.recv_async()))
            .await;
        self.try_to_leave(begin_handover, handover_results).await;
        self.lease_grantor.wait_for_all_replica_grants().await;
        drop(halt);
    }

    async fn try_to_leave(
        &self,
        begin_handover: flume::Sender<()>,
        handover_results: flume::Receiver<Vec<TopicIdPartition>>,
    ) {
        self.node.is_leaving.set(true);
        if self.node.config.is_standalone() || !self.view.has_published() {
            return;
        }
        let leaving = self.leave(begin_handover, &handover_results);
        let has_left = race(leaving, self.until_leaving_is_hopeless())
            .await
            .flatten()
            .is_some();
        if !has_left && self.view.image().is_live(self.node.id()) {
            tracing::warn!("stopping without handing over, since no controller answers");
        }
    }

    /// Has the shards hand over their partitions, tells the controller that this node stops, and lets another voter
    /// become the controller if necessary. Returns `None` if the controller does not respond.
    async fn leave(
        &self,
        begin_handover: flume::Sender<()>,
        handover_results: &flume::Receiver<Vec<TopicIdPartition>>,
    ) -> Option<()> {
        self.lease.begin_leaving();
        drop(begin_handover);
        let mut unreplicated = Vec::new();
        while let Ok(partitions) = E::await_other_thread(handover_results.recv_async()).await {
            unreplicated.extend(partitions);
        }
        if !unreplicated.is_empty() {
            let count = unreplicated.len();
            tracing::warn!(
                "{count} partition(s) have records that no follower has caught up with, and will wait for this node to return"
            );
        }
        self.lease_holder.give_up();
        let request = StopNode {
            id: self.node.id(),
            epoch: self.node.epoch(),
            unreplicated,
        };
        self.controller_requests
            .call_and_apply(request.envelope())
            .await?;
        E::sleep(LINGER).await;
        race(
            self.node.changed.until(|| !self.view.is_controller()),
            E::sleep(LINGER),
        )
        .await;
        Some(())
    }

    /// Returns once a majority of the voters can no longer be running, the service has stopped, or the node has been
    /// without a lease for [`LEAVE_TIMEOUT`].
    async fn until_leaving_is_hopeless(&self) {
        let mut deadline = E::now() + LEAVE_TIMEOUT;
        while E::now() < deadline && self.may_have_majority() && !self.node.is_stopped() {
            // The node keeps its lease while its shards wait for their followers. That wait must not use up the
            // deadline, and has its own timeout in `replication/shutdown_handover.rs`.
            if self.lease.is_held(E::now()) {
                deadline = E::now() + LEAVE_TIMEOUT;
            }
            E::sleep(POLL_INTERVAL).await;
        }
    }

    /// Returns whether a majority of the voters may still be running.
    fn may_have_majority(&self) -> bool {
        let quorum = self.view.snapshot();
        let liveness = self.liveness.borrow();
        let running = quorum
            .voters
            .iter()
            .filter(|voter| !liveness.has_exited(**voter))
            .count();
        2 * running > quorum.voters.len()
    }
}
