//! Accepts other nodes' connections. It reads the notes of some, and hands followers' to their shard.

use std::future::poll_fn;
use std::rc::Rc;
use std::time::Duration;

use super::dispatch::PeerConnection;
use super::messages::Note;
use super::metadata_service::{Control, MAX_UNREAD_NOTES};
use super::quorum_connections::{RECEIPT, SILENCE};
use crate::net::channel::Channel;
use crate::net::internode::{
    GreetedPeer, Hello, Link, MAX_FRAME_BYTES, PeerError, Welcome, accept_greeting, until_proof_rejected,
};
use crate::protocol::ids::NodeId;
use crate::runtime::env::{Budget, Env, Listener, TaskLimit, race};

/// One for each node that there can be, and some that have yet to greet.
const MAX_CONNECTIONS: usize = 1100;

impl<E: Env> Control<E> {
    pub(super) async fn keep_accepting(self: &Rc<Self>, listener: Option<E::Listener>) {
        let Some(listener) = listener else { return };
        let handshakes = Rc::new(Budget::new(1));
        let connections = TaskLimit::<MAX_CONNECTIONS>::default();
        while let Some(accepted) = self.unless_over(poll_fn(|cx| listener.poll_accept(cx))).await {
            match accepted {
                Ok((stream, from)) if !connections.is_full() => {
                    let control = self.clone();
                    let handshakes = handshakes.clone();
                    connections.spawn::<E>(async move || {
                        if let Some(Err(error)) =
                            control.unless_over(control.take_connection(stream, &handshakes)).await
                        {
                            control.mesh.warn(E::now(), format_args!("from {from}"), &error);
                        }
                    });
                }
                Ok(_) => {}
                Err(_) => E::sleep(Duration::from_millis(100)).await,
            }
            E::yield_if_needed().await;
        }
    }

    async fn take_connection(
        self: &Rc<Self>,
        stream: E::Stream,
        handshakes: &Budget,
    ) -> Result<(), PeerError> {
        let welcome = || Welcome {
            cluster_id: self.cluster_id.get(),
            node: self.config.node_id,
            versions: self.offered_versions(),
            ..Welcome::default()
        };
        let GreetedPeer { stream, hello, proof } =
            accept_greeting::<E>(stream, welcome, &self.config.security, handshakes, &self.buffers).await?;
        let node = NodeId::of_raft_id(hello.raft_id);
        if node == self.config.node_id || node > NodeId::MAX {
            return Err(PeerError::Other(format!(
                "it claims to be node {node}; every node needs a --node-id of its own"
            )));
        }
        if let Some(shard) = hello.shard {
            // The follower comes again if the shard is too busy, or does not exist in this run.
            let detached = stream.detach()?;
            let _ = self
                .peer_connections
                .get(usize::from(shard.0))
                .map(|shard| shard.try_send(PeerConnection { hello, proof, channel: detached }));
            return Ok(());
        }
        self.mesh.learn(&hello);
        self.liveness.borrow_mut().count_connection(node, true);
        let too_weak = until_proof_rejected::<E>(proof, &self.config.security.nodes);
        let outcome = race(self.read_notes(&stream, &hello), too_weak).await.unwrap_or(Ok(()));
        self.liveness.borrow_mut().count_connection(node, false);
        outcome
    }

    async fn read_notes(self: &Rc<Self>, stream: &Channel<E>, hello: &Hello) -> Result<(), PeerError> {
        let mut link = Link::<E>::new(stream, &self.buffers, MAX_FRAME_BYTES);
        let mut receipt_at = E::now();
        loop {
            race(poll_fn(|cx| link.poll_input(cx)), E::sleep(2 * SILENCE))
                .await
                .ok_or_else(PeerError::timed_out)??;
            // The cluster's version may have risen since the greeting, or the metadata was not open yet.
            self.offered_versions().check_overlap(hello.versions)?;
            if E::now() >= receipt_at && link.unsent.is_empty() {
                receipt_at = E::now() + RECEIPT;
                link.queue(&());
            }
            while let Some((note, _)) = link.next_message::<Note>()? {
                // Raft sends again what is dropped, and the pulses behind it must get through.
                let is_full = self.unread.borrow().len() >= MAX_UNREAD_NOTES;
                match note {
                    _ if self.turn_away_if_outdated(hello) => continue,
                    Note::RaftMessage(_) | Note::Outdated(_) | Note::LeaseExpiry(_) if is_full => continue,
                    Note::RaftMessage(_) => self.liveness.borrow_mut().hear_raft(hello.raft_id),
                    Note::Petition(_) => {
                        self.unread_changed.until(|| self.unread.borrow().len() < 2 * MAX_UNREAD_NOTES).await
                    }
                    _ => {}
                }
                self.deliver(hello.raft_id, note);
            }
            E::yield_if_needed().await;
        }
    }
}
