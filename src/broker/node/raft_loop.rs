//! The Raft loop: takes notes and ticks, lets the controller act if this node leads, and stores the result.

use std::rc::Rc;

use super::active_controller::Leading;
use super::messages::Note;
use super::metadata_service::{Control, View};
use crate::broker::state::QuorumState;
use crate::metadata::raft::{Quorum, QuorumError, RaftMessage, TICK};
use crate::protocol::ids::NodeId;
use crate::runtime::env::{Env, race};

impl<E: Env> Control<E> {
    pub(super) async fn keep_voting(self: &Rc<Self>, mut quorum: Quorum<E>) -> Result<(), QuorumError> {
        let mut leading = Leading::new(self);
        let mut tick_at = E::now() + TICK;
        while !self.is_over() {
            // A quorum of one needs no clock, so an idle standalone node sleeps.
            if E::now() >= tick_at && !self.config.is_standalone() {
                tick_at = E::now() + TICK;
                quorum.tick(quorum.leader().is_some_and(|leader| self.liveness.borrow().is_gone(leader)));
            }
            for (from, note) in self.unread.take() {
                match note {
                    Note::Outdated(_) => return Err(self.exit_as_outdated(from).await),
                    Note::RaftMessage(message) if quorum.has_forgotten_entries(&message) => {
                        return Err(self.exit_as_outdated(from).await);
                    }
                    Note::RaftMessage(message) if self.may_pass(&message) => quorum.step(from, message),
                    Note::Petition(petition) => leading.take_petition(from, petition, &quorum),
                    Note::LeaseExpiry(expiry) => {
                        leading.expiries.take(from, expiry, quorum.image(), quorum.voters())
                    }
                    _ => {}
                }
            }
            self.unread_changed.notify();
            let send = |message: RaftMessage| {
                if self.may_pass(&message) {
                    self.send(message.to, message);
                }
            };
            quorum.advance(send).await?;
            self.show(&quorum);
            if leading.act(&mut quorum)? {
                E::yield_if_needed().await;
                continue;
            }
            let noted = self.unread_changed.until(|| !self.unread.borrow().is_empty() || self.is_over());
            if self.config.is_standalone() {
                noted.await
            } else {
                _ = race(noted, E::sleep_until(tick_at)).await
            }
        }
        Ok(())
    }

    /// Lets the node's other tasks see the quorum's state.
    pub(super) fn show(&self, quorum: &Quorum<E>) {
        let leader = quorum.leader();
        let term = quorum.term();
        let applied = quorum.applied_index();
        self.liveness.borrow_mut().set_leading(leader == Some(quorum.id()));
        self.raft_position.set(quorum.position());
        let mut view = self.view.borrow_mut();
        if (view.leader, view.term, view.applied) != (leader, term, applied) || applied == 0 {
            *view = View {
                leader,
                term,
                applied,
                image: quorum.image().clone(),
                voters: quorum.voters().to_vec(),
            };
            let voters = view.voters.len();
            let is_voter = view.voters.contains(&quorum.id());
            let leader = leader.map(NodeId::of_raft_id);
            self.quorum_state.set(Some(QuorumState { leader, term, applied, voters, is_voter }));
            self.changed.notify();
        }
    }
}
