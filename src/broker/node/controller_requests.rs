//! Takes operations to the controller, wherever that is: the shards', and the node's own at start and stop.

use std::rc::Rc;
use std::time::Duration;

use super::discovery::REMINDER;
use super::messages::{Petition, Ruling};
use super::metadata_service::Control;
use crate::metadata::controller::{Envelope, RegisterNode, StopNode, UnreplicatedPartition, WireOperation};
use crate::net::rpc::LocalServer;
use crate::protocol::wire::Bytes;
use crate::runtime::env::{Env, TaskLimit, race};

/// How many of the shards' operations may be under way. Further ones wait in their channel.
const MAX_CONTROLLER_CALLS: usize = 64;
/// How long a petition may go without a ruling, unless this node is the controller.
const TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(20);
const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(4);
/// How long a node that has handed over still answers, so that clients learn of the new leaders from it.
const FAREWELL: Duration = Duration::from_millis(200);

impl<E: Env> Control<E> {
    /// Ends the node's part once every shard has left.
    pub(super) async fn serve_controller_calls(self: &Rc<Self>, calls: LocalServer<Envelope, Bytes>) {
        let handle = |envelope| {
            let control = self.clone();
            async move { control.unless_over(control.carry_out(envelope)).await.flatten() }
        };
        calls.serve::<E, MAX_CONTROLLER_CALLS, _>(TaskLimit::default(), handle).await;
        self.finish();
    }

    /// Gives the reply once every shard has applied the operation's records.
    async fn carry_out(self: &Rc<Self>, envelope: Envelope) -> Option<Bytes> {
        let Ruling { reply, index, .. } = self.petition(envelope).await?;
        race(self.changed.until(|| self.published.get() >= index), self.has_lost_patience()).await?;
        reply
    }

    async fn has_lost_patience(&self) {
        E::sleep(TIMEOUT).await;
        // A leader without a quorum steps down, and one with a quorum is merely slow.
        self.changed.until(|| self.view.borrow().leader != Some(self.raft_id())).await;
    }

    /// An operation whose controller is replaced before it answers is sent again, and may then find that
    /// it has already taken effect.
    async fn petition(self: &Rc<Self>, envelope: Envelope) -> Option<Ruling> {
        struct Slot<'a, E: Env>(&'a Control<E>, u64);

        impl<E: Env> Drop for Slot<'_, E> {
            fn drop(&mut self) {
                self.0.rulings.borrow_mut().remove(&self.1);
            }
        }

        let attempts = async {
            loop {
                let reachable = || self.view.borrow().leader.filter(|&leader| self.reaches(leader));
                self.changed.until(|| reachable().is_some()).await;
                let leader = reachable()?;
                let term = self.view.borrow().term;
                let id = E::random();
                self.rulings.borrow_mut().insert(id, None);
                let _slot = Slot(self, id);
                self.send(leader, Petition { id, envelope: envelope.clone() });
                self.changed
                    .until(|| self.rulings.borrow()[&id].is_some() || self.view.borrow().term != term)
                    .await;
                let ruling = self.rulings.borrow_mut().remove(&id).flatten();
                if let Some(ruling) = ruling.filter(|ruling| ruling.reply.is_some()) {
                    return Some(ruling);
                }
                E::sleep(RETRY_PAUSE).await;
            }
        };
        race(attempts, self.has_lost_patience()).await?
    }

    /// Registers the node, and does so again should an operator have removed it while it was cut off.
    pub(super) async fn keep_registered(self: &Rc<Self>, clean_epoch: u64) {
        loop {
            self.changed.until(|| !self.is_registered() && !self.is_leaving.get()).await;
            let registration = RegisterNode { node: self.node.borrow().clone(), clean_epoch }.envelope();
            let registering = async {
                self.petition(registration).await;
                std::future::pending::<()>().await;
            };
            let registered = race(self.changed.until(|| self.is_registered()), registering);
            if race(registered, E::sleep(REMINDER)).await.is_none() && !self.config.is_standalone() {
                let usual = "waiting for a controller; most of the nodes in --peers must be up, and no other may have this --node-id. If half of them have lost their data, see `raudal cluster recover`";
                tracing::warn!("{}", self.why_copy_waits().as_deref().unwrap_or(usual));
            }
        }
    }

    /// Has the shards hand their partitions to other leaders, leaves the cluster, and stops being the controller.
    pub(super) async fn hand_over(
        self: &Rc<Self>,
        depart: flume::Sender<()>,
        departed: flume::Receiver<Vec<UnreplicatedPartition>>,
    ) {
        self.is_leaving.set(true);
        if self.config.is_standalone() || self.published.get() == 0 {
            return;
        }
        let id = self.config.node_id;
        let epoch = self.node.borrow().epoch;
        let handing_over = async {
            self.lease.begin_leaving();
            drop(depart);
            let mut unreplicated = Vec::new();
            while let Ok(partitions) = E::await_other_thread(departed.recv_async()).await {
                unreplicated.extend(partitions);
            }
            if !unreplicated.is_empty() {
                let count = unreplicated.len();
                tracing::warn!(
                    "{count} partition(s) have records that no follower has caught up with, and will wait for this node to return"
                );
            }
            self.give_up_lease();
            self.carry_out(StopNode { id, epoch, unreplicated }.envelope()).await?;
            E::sleep(FAREWELL).await;
            let is_replaced = self.changed.until(|| self.view.borrow().leader != Some(self.raft_id()));
            race(is_replaced, E::sleep(FAREWELL)).await;
            Some(())
        };
        let hopeless = async {
            let has_quorum = || {
                let view = self.view.borrow();
                let liveness = self.liveness.borrow();
                2 * view.voters.iter().filter(|voter| !liveness.is_gone(**voter)).count() > view.voters.len()
            };
            let mut deadline = E::now() + HAND_OVER_TIMEOUT;
            while E::now() < deadline && has_quorum() && !self.is_over() {
                // The node keeps its lease while its shards wait for followers, which has a limit of its own.
                if self.lease.is_held(E::now()) {
                    deadline = E::now() + HAND_OVER_TIMEOUT;
                }
                E::sleep(RETRY_PAUSE).await;
            }
        };
        if race(handing_over, hopeless).await.flatten().is_none() && self.view.borrow().image.is_live(id) {
            tracing::warn!("stopping without handing over, since no controller answers");
        }
    }
}
