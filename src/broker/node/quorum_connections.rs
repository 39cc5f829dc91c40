//! Sends notes to other nodes, over one connection to each. A note that finds none is dropped.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::discovery::REMINDER;
use super::liveness::PULSE;
use super::messages::{Note, Pulse};
use super::metadata_service::Control;
use crate::config::Address;
use crate::metadata::ProtocolVersion;
use crate::net::channel::Channel;
use crate::net::internode::{Hello, Link, PeerError, dial, until_proof_rejected};
use crate::protocol::ids::NodeId;
use crate::protocol::wire::encode_message;
use crate::runtime::env::{Env, Signal, race};

/// The receiver answers with an empty frame this often while anything arrives, and a sender that hears
/// nothing for much longer connects anew. TCP alone may take minutes to notice that a network has healed.
pub const RECEIPT: Duration = Duration::from_millis(500);
pub const SILENCE: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// Notes are dropped while this much waits for a node.
const MAX_UNSENT_BYTES: usize = 32 << 20;
const MAX_LEARNED: usize = 4096;

#[derive(Default)]
struct Outgoing {
    unsent: RefCell<Vec<u8>>,
    filled: Signal,
    is_up: Cell<bool>,
}

#[derive(Default)]
pub struct Mesh {
    /// Each has a task, which ends when its connection does and nothing more is to be sent.
    outgoing: RefCell<BTreeMap<(NodeId, Address), Rc<Outgoing>>>,
    /// The addresses that nodes have greeted with, by Raft id.
    learned: RefCell<BTreeMap<u64, Address>>,
    warned_at: Cell<Option<Instant>>,
}

impl Mesh {
    pub fn learn(&self, hello: &Hello) {
        let mut learned = self.learned.borrow_mut();
        if learned.len() >= MAX_LEARNED {
            learned.clear();
        }
        learned.insert(hello.raft_id, hello.address.clone());
    }

    /// Logs a failure that an operator should know of, but not at every attempt.
    pub fn warn(&self, now: Instant, with: std::fmt::Arguments<'_>, error: &PeerError) {
        if !error.is_routine() && self.warned_at.get().is_none_or(|at| now >= at + REMINDER) {
            self.warned_at.set(Some(now));
            tracing::warn!("no cluster connection {with}: {error}");
        }
    }
}

impl<E: Env> Control<E> {
    fn route(&self, raft_id: u64) -> Option<(NodeId, Address)> {
        let node = NodeId::of_raft_id(raft_id);
        let learned = || self.mesh.learned.borrow().get(&raft_id).cloned();
        let registered = || self.view.borrow().image.nodes.get(&node)?.cluster_address.clone();
        Some((node, self.config.peers.get(&node).cloned().or_else(learned).or_else(registered)?))
    }

    pub(super) fn reaches(&self, raft_id: u64) -> bool {
        let is_up =
            |route| self.mesh.outgoing.borrow().get(&route).is_some_and(|outgoing| outgoing.is_up.get());
        raft_id == self.raft_id() || self.route(raft_id).is_some_and(is_up)
    }

    pub(super) fn send(self: &Rc<Self>, raft_id: u64, note: impl Into<Note>) {
        if raft_id == self.raft_id() {
            self.deliver(raft_id, note.into());
        } else if let Some(route) = self.route(raft_id).filter(|_| !self.config.is_standalone()) {
            self.send_to(route, &note.into());
        }
    }

    fn send_to(self: &Rc<Self>, route: (NodeId, Address), note: &Note) {
        let mut all = self.mesh.outgoing.borrow_mut();
        let outgoing = all.entry(route).or_insert_with_key(|route| {
            let control = self.clone();
            let route = route.clone();
            let outgoing = Rc::<Outgoing>::default();
            let own = outgoing.clone();
            E::spawn(async move {
                control.unless_over(control.keep_sending(&route, &own)).await;
                control.mesh.outgoing.borrow_mut().remove(&route);
            });
            outgoing
        });
        if outgoing.unsent.borrow().len() < MAX_UNSENT_BYTES {
            encode_message(note, &mut outgoing.unsent.borrow_mut(), &mut Vec::new());
            outgoing.filled.notify();
        }
    }

    async fn keep_sending(self: &Rc<Self>, (node, address): &(NodeId, Address), outgoing: &Outgoing) {
        let own = self.node.borrow().clone();
        let mut hello = Hello {
            cluster_id: self.cluster_id.get(),
            raft_id: own.raft_id(),
            node_epoch: own.epoch,
            run: own.run,
            address: own.cluster_address.unwrap_or_default(),
            ..Hello::default()
        };
        loop {
            hello.versions = self.offered_versions();
            let dialled = dial::<E>(*node, address, &hello, &self.config.security, &self.buffers).await;
            self.liveness
                .borrow_mut()
                .set_refusing(*node, dialled.as_ref().is_err_and(PeerError::is_connection_refused));
            match dialled {
                Ok((stream, proof)) => {
                    outgoing.is_up.set(true);
                    self.changed.notify();
                    race(
                        self.pump(&stream, outgoing),
                        until_proof_rejected::<E>(proof, &self.config.security.nodes),
                    )
                    .await;
                    outgoing.is_up.set(false);
                    self.shorten_lease_from(*node);
                }
                Err(error) => {
                    self.mesh.warn(E::now(), format_args!("to node {node} at {address}"), &error);
                    outgoing.unsent.take();
                    E::sleep(RETRY_PAUSE).await;
                }
            }
            if outgoing.unsent.borrow().is_empty() {
                return;
            }
        }
    }

    async fn pump(&self, stream: &Channel<E>, outgoing: &Outgoing) -> Result<(), PeerError> {
        let mut link = Link::<E>::new(stream, &self.buffers, 0);
        let _subscription = poll_fn(|cx| outgoing.filled.subscribe(cx.waker()).into()).await;
        loop {
            let receipt = poll_fn(|cx| link.poll_sending_from(cx, &outgoing.unsent));
            race(receipt, E::sleep(SILENCE)).await.ok_or_else(PeerError::timed_out)??;
            while link.next_message::<()>()?.is_some() {}
        }
    }

    pub(super) fn pulse(&self) -> Pulse {
        let peers = &self.config.peers;
        Pulse {
            node_epoch: self.node.borrow().epoch,
            wants_vote: peers.is_empty() || peers.contains_key(&self.config.node_id),
            highest_version: ProtocolVersion::NEWEST,
            position: self.raft_position.get(),
        }
    }

    /// Who gets pulses besides the nodes in `--peers`, which lag behind a change of voters. A node that has lost its
    /// metadata may not know the controller or a new voter, so the controller calls every node, and every node answers.
    fn pulse_receivers(&self) -> Vec<u64> {
        let view = self.view.borrow();
        let mut receivers = view.voters.clone();
        receivers.extend(view.leader);
        receivers.extend(self.liveness.borrow().alive());
        if view.leader == Some(self.raft_id()) {
            receivers.extend(view.image.nodes.values().map(|node| node.raft_id()));
        }
        receivers
    }

    pub(super) async fn keep_pulsing(self: &Rc<Self>) {
        let id = self.config.node_id;
        let peers = &self.config.peers;
        let mut pulse = self.pulse();
        self.send(self.raft_id(), pulse);
        while !peers.is_empty() {
            let mut routes = peers.clone();
            routes.extend(self.pulse_receivers().into_iter().filter_map(|raft_id| self.route(raft_id)));
            routes
                .into_iter()
                .filter(|(node, _)| *node != id)
                .for_each(|route| self.send_to(route, &pulse.into()));
            self.ask_for_lease();
            self.log_lease();
            E::sleep(PULSE).await;
            pulse.position = self.raft_position.get();
            self.liveness.borrow_mut().beat();
            self.send(self.raft_id(), pulse);
        }
    }
}
