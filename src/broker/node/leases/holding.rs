//! Asks for this node's lease, and works out from the grants how long it lasts.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use super::{AFTER_DISCONNECTION, LONGEST_REPLICA_GRANT, usable_micros};
use crate::broker::node::messages::{LeaseGrant, LeaseRequest};
use crate::broker::node::metadata_service::Control;
use crate::metadata::{Image, Node};
use crate::protocol::ids::NodeId;
use crate::runtime::env::{Env, race};

/// How long clients are kept from new metadata while the lease that goes with it has not come.
const FIRST_GRANT_PATIENCE: Duration = Duration::from_secs(1);
const FIRST_GRANT_PAUSE: Duration = Duration::from_millis(10);
/// Where there are no leases, a node's never ends.
const ENDLESS: u64 = u64::MAX;

/// Times are in the measure of [`crate::broker::replicas::Lease::micros_at`].
#[derive(Default)]
pub struct Holder {
    /// The entry that the shards act on, if the node may have a lease by that.
    index: Option<u64>,
    /// When each voter's grant ends, by Raft id.
    from_voters: BTreeMap<u64, u64>,
    /// When the connection to each node last ended. What was asked for before that is void.
    disconnected_at: BTreeMap<NodeId, u64>,
    has_given_up: bool,
    has_logged_loss: bool,
}

impl<E: Env> Control<E> {
    fn lease_duration(&self) -> Duration {
        Duration::from_millis(self.config.settings.node_timeout_ms)
    }

    /// Takes note that the replicas have the roles that `image` gives them, and waits briefly for a missing lease.
    pub(in crate::broker) async fn base_lease_on(self: &Rc<Self>, image: &Image, index: u64) {
        if self.holder.borrow().has_given_up {
            return;
        }
        if self.config.is_standalone() || !image.has_leases() {
            return self.lease.set_end_micros(ENDLESS);
        }
        if self.lease.end_micros() == ENDLESS {
            self.lease.set_end_micros(self.lease.micros_at(E::now()) + usable_micros(self.lease_duration()));
        }
        let allows = |image: &Image| {
            image
                .nodes
                .get(&self.config.node_id)
                .is_some_and(|node| !node.is_fenced && node.may_have_lease(index))
        };
        self.holder.borrow_mut().index = allows(image).then_some(index);
        let is_awaited = || {
            self.holder.borrow().index.is_some()
                && !self.lease.is_held(E::now())
                && allows(&self.view.borrow().image)
        };
        let deadline = E::now() + FIRST_GRANT_PATIENCE;
        while is_awaited() && E::now() < deadline {
            self.ask_for_lease();
            race(self.changed.until(|| !is_awaited()), E::sleep(FIRST_GRANT_PAUSE)).await;
        }
    }

    pub(in crate::broker) fn ask_for_lease(self: &Rc<Self>) {
        let Some(index) = self.holder.borrow().index else { return };
        let now = E::now();
        let view = self.view.borrow();
        let own = self.raft_id();
        let node_epoch = self.node.borrow().epoch;
        let asked_at_micros = self.lease.micros_at(now);
        let request = LeaseRequest { node_epoch, asked_at_micros, index, asks_as_replica: false };
        let is_short_of_voters =
            self.lease.end_micros() > 0 && self.lease.remaining(now) < self.lease_duration() / 2;
        // Such a node's grant as a voter is all that it takes.
        let makes_majority =
            |other: &u64| view.voters.len() <= 3 && view.voters.contains(&own) && view.voters.contains(other);
        let live = view.image.nodes.values().filter(|node| is_short_of_voters && !node.is_fenced);
        for replica in live.map(Node::raft_id).filter(|other| *other != own && !makes_majority(other)) {
            self.send(replica, LeaseRequest { asks_as_replica: true, ..request });
        }
        view.voters.iter().for_each(|&voter| self.send(voter, request));
    }

    pub(in crate::broker) fn take_lease(&self, from: u64, LeaseGrant { request, duration_ms }: LeaseGrant) {
        let mut holder = self.holder.borrow_mut();
        let node = NodeId::of_raft_id(from);
        let now = E::now();
        let earliest = holder.disconnected_at.get(&node).copied().unwrap_or(0);
        if holder.has_given_up
            || request.node_epoch != self.node.borrow().epoch
            || !(earliest..=self.lease.micros_at(now)).contains(&request.asked_at_micros)
        {
            return;
        }
        let duration = Duration::from_millis(duration_ms.into());
        let was_held = self.lease.is_held(now);
        if request.asks_as_replica {
            let end = request.asked_at_micros + usable_micros(duration.min(LONGEST_REPLICA_GRANT));
            self.lease.set_replica_end_micros(node, end);
        }
        holder.from_voters.insert(from, request.asked_at_micros + usable_micros(duration));
        holder.from_voters.retain(|voter, _| self.view.borrow().voters.contains(voter));
        self.lease.set_end_micros(self.granted_until(&holder).max(self.lease.end_micros()));
        if !was_held {
            self.changed.notify();
        }
    }

    /// The time until which enough voters have granted the lease.
    fn granted_until(&self, holder: &Holder) -> u64 {
        let view = self.view.borrow();
        let end_of = |voter: &u64| holder.from_voters.get(voter).copied().unwrap_or(0);
        // One of two voters cannot be fenced without its own report, and no third gets a vote without its knowledge.
        if view.image.nodes.len() <= 2 && view.voters.len() <= 2 && view.voters.contains(&self.raft_id()) {
            return end_of(&self.raft_id());
        }
        let mut ends: Vec<_> = view.voters.iter().map(end_of).collect();
        ends.sort_unstable();
        ends.into_iter().rev().nth(view.voters.len() / 2).unwrap_or(0)
    }

    /// The connection to `node` has ended, so it may take this one for dead and end its grants early.
    pub(in crate::broker) fn shorten_lease_from(self: &Rc<Self>, node: NodeId) {
        let mut holder = self.holder.borrow_mut();
        let now = self.lease.micros_at(E::now());
        let soon = now + usable_micros(AFTER_DISCONNECTION);
        let as_replica = self.lease.replica_end_micros(node);
        holder.disconnected_at.insert(node, now);
        let mut had_granted = as_replica > soon;
        for (_, end) in holder.from_voters.iter_mut().filter(|(voter, _)| NodeId::of_raft_id(**voter) == node)
        {
            had_granted |= *end > soon;
            *end = soon.min(*end);
        }
        if had_granted {
            self.lease.set_replica_end_micros(node, as_replica.min(soon));
            self.lease.set_end_micros(self.granted_until(&holder).max(soon).min(self.lease.end_micros()));
            drop(holder);
            self.ask_for_lease();
        }
    }

    /// Ends the lease for good, so that the controller need not wait for that.
    pub(in crate::broker) fn give_up_lease(&self) {
        self.holder.replace(Holder { has_given_up: true, ..Holder::default() });
        self.lease.give_up();
    }

    /// Tells the operator when the lease has been lost or has come back.
    pub(in crate::broker) fn log_lease(&self) {
        let is_lost = self.lease.end_micros() > 0 && !self.lease.is_held(E::now());
        match (std::mem::replace(&mut self.holder.borrow_mut().has_logged_loss, is_lost), is_lost) {
            (false, true) => tracing::warn!(
                "this node has lost its lease, since it is fenced or cut off from most of the voters; it serves only the partitions that no other node can take over"
            ),
            (true, false) => tracing::info!("this node has a lease again"),
            _ => {}
        }
    }
}
