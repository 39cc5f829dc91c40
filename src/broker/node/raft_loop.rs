//! The Raft loop, which feeds messages and clock ticks to Raft, stores the results, and runs the controller while this
//! node leads the quorum.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Instant;

use super::active_controller::ActiveController;
use super::liveness::Liveness;
use super::local_node::LocalNode;
use super::messages::QuorumMessage;
use super::old_copy::OldCopyGuard;
use super::quorum_connections::QuorumConnections;
use super::quorum_view::QuorumView;
use super::raft_inbox::{RaftInbox, ReceivedMessage};
use crate::metadata::raft::{Quorum, QuorumError, RaftMessage, TICK};
use crate::runtime::env::{Env, race};

pub struct RaftLoop<E: Env> {
    pub node: Rc<LocalNode>,
    pub view: Rc<QuorumView>,
    pub liveness: Rc<RefCell<Liveness>>,
    pub inbox: Rc<RaftInbox>,
    pub connections: Rc<QuorumConnections<E>>,
    pub old_copy_guard: Rc<OldCopyGuard<E>>,
}

impl<E: Env> RaftLoop<E> {
    /// Runs until the metadata service stops. After an error the node must exit.
    pub async fn run(&self, mut quorum: Quorum<E>) -> Result<(), QuorumError> {
        let mut controller = ActiveController::new(&self.node, &self.liveness, &self.connections);
        let mut next_tick_at = E::now() + TICK;
        while !self.node.is_stopped() {
            // A standalone node has no Raft heartbeats or elections to time, so it skips the ticks and can sleep while
            // idle.
            if E::now() >= next_tick_at && !self.node.config.is_standalone() {
                next_tick_at = E::now() + TICK;
                let has_leader_exited = quorum
                    .leader()
                    .is_some_and(|leader| self.liveness.borrow().has_exited(leader));
                quorum.tick(has_leader_exited);
            }
            self.process_inbox(&mut quorum, &mut controller).await?;
            quorum.advance(|message| self.send(message)).await?;
            self.share_state(&quorum);
            if controller.step(&mut quorum)? {
                E::yield_if_needed().await;
            } else {
                self.wait_for_work(next_tick_at).await;
            }
        }
        Ok(())
    }

    /// Handles the queued messages. Fails if one of them proves that this node runs on an old copy of its data.
    async fn process_inbox(
        &self,
        quorum: &mut Quorum<E>,
        controller: &mut ActiveController<'_, E>,
    ) -> Result<(), QuorumError> {
        let guard = &self.old_copy_guard;
        for ReceivedMessage { from, message } in self.inbox.take_all() {
            match message {
                QuorumMessage::OldCopyNotice(_) => return Err(guard.record_old_copy(from).await),
                QuorumMessage::RaftMessage(message) if quorum.has_forgotten_entries(&message) => {
                    return Err(guard.record_old_copy(from).await);
                }
                QuorumMessage::RaftMessage(message) if guard.allows(&message) => quorum.step(from, message),
                QuorumMessage::ControllerRequest(request) => controller.enqueue(from, request, quorum),
                QuorumMessage::LeaseExpiry(expiry) => controller.record_lease_expiry(from, expiry, quorum),
                _ => {}
            }
        }
        self.inbox.changed.notify();
        Ok(())
    }

    fn send(&self, message: RaftMessage) {
        if self.old_copy_guard.allows(&message) {
            self.connections.send(message.to, message);
        }
    }

    /// Lets the node's other tasks see the quorum's current state.
    pub fn share_state(&self, quorum: &Quorum<E>) {
        self.liveness
            .borrow_mut()
            .set_controller(quorum.leader() == Some(quorum.id()));
        self.view.update(quorum);
    }

    /// Waits for a message, the next tick, or the end of the service.
    async fn wait_for_work(&self, next_tick_at: Instant) {
        let woken = self
            .inbox
            .changed
            .until(|| !self.inbox.is_empty() || self.node.is_stopped());
        if self.node.config.is_standalone() {
            woken.await;
        } else {
            race(woken, E::sleep_until(next_tick_at)).await;
        }
    }
}
