//! Sends operations to the controller, whichever node that is, and waits for its responses.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;

use super::local_node::LocalNode;
use super::messages::{ControllerRequest, ControllerResponse};
use super::quorum_connections::QuorumConnections;
use super::quorum_view::QuorumView;
use crate::metadata::controller::Envelope;
use crate::net::rpc::LocalServer;
use crate::runtime::env::{Env, TaskLimit, race};

/// How many of the shards' operations may be in progress. Further ones wait in their channel.
const MAX_CONTROLLER_CALLS: usize = 64;
/// How long a call waits for the response, and how long it then waits for the shards to apply the records. Neither wait
/// times out while this node is the controller.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_BACKOFF: Duration = Duration::from_millis(20);

/// The requests that await a response, by id. A value is `None` until the response has arrived.
type Responses = RefCell<BTreeMap<u64, Option<ControllerResponse>>>;

/// A request's entry in [`Responses`]. Dropping it removes the entry, so that a request that times out leaks nothing.
struct ResponseSlot<'a> {
    responses: &'a Responses,
    id: u64,
}

impl<'a> ResponseSlot<'a> {
    fn new(responses: &'a Responses, id: u64) -> Self {
        responses.borrow_mut().insert(id, None);
        Self { responses, id }
    }

    fn is_filled(&self) -> bool {
        self.responses.borrow()[&self.id].is_some()
    }

    fn take(&self) -> Option<ControllerResponse> {
        self.responses.borrow_mut().remove(&self.id).flatten()
    }
}

impl Drop for ResponseSlot<'_> {
    fn drop(&mut self) {
        self.take();
    }
}

pub struct ControllerRequests<E: Env> {
    node: Rc<LocalNode>,
    view: Rc<QuorumView>,
    connections: Rc<QuorumConnections<E>>,
    responses: Responses,
}

impl<E: Env> ControllerRequests<E> {
    pub fn new(node: Rc<LocalNode>, view: Rc<QuorumView>, connections: Rc<QuorumConnections<E>>) -> Self {
        Self {
            node,
            view,
            connections,
            responses: Responses::default(),
        }
    }

    /// Forwards the shards' calls to the controller, until every shard has disconnected from the channel.
    pub async fn serve_shards(self: &Rc<Self>, calls: LocalServer<Envelope, Bytes>) {
        let handle = |envelope| {
            let this = self.clone();
            async move {
                this.node
                    .unless_stopped(this.call_and_apply(envelope))
                    .await
                    .flatten()
            }
        };
        calls
            .serve::<E, MAX_CONTROLLER_CALLS, _>(TaskLimit::default(), handle)
            .await;
    }

    /// Returns an operation's reply once every shard of this node has applied its records, or `None` after a timeout.
    pub async fn call_and_apply(&self, envelope: Envelope) -> Option<Bytes> {
        let ControllerResponse { reply, index, .. } = self.call(envelope).await?;
        let applied = self.node.changed.until(|| self.view.published_index() >= index);
        race(applied, self.until_timed_out()).await?;
        reply
    }

    /// Returns the controller's response to an operation, or `None` after a timeout.
    ///
    /// If the controller is replaced before it responds, the operation is sent again. The new controller may then find
    /// that the operation has already taken effect.
    pub async fn call(&self, envelope: Envelope) -> Option<ControllerResponse> {
        race(self.send_until_answered(&envelope), self.until_timed_out()).await?
    }

    async fn send_until_answered(&self, envelope: &Envelope) -> Option<ControllerResponse> {
        let connected_controller = || {
            self.view
                .leader()
                .filter(|&leader| self.connections.is_connected_to(leader))
        };
        loop {
            self.node.changed.until(|| connected_controller().is_some()).await;
            let controller = connected_controller()?;
            let term = self.view.snapshot().term;
            let id = E::random();
            let slot = ResponseSlot::new(&self.responses, id);
            self.connections.send(
                controller,
                ControllerRequest {
                    id,
                    envelope: envelope.clone(),
                },
            );
            self.node
                .changed
                .until(|| slot.is_filled() || self.view.snapshot().term != term)
                .await;
            if let Some(response) = slot.take().filter(|response| response.reply.is_some()) {
                return Some(response);
            }
            E::sleep(RETRY_BACKOFF).await;
        }
    }

    async fn until_timed_out(&self) {
        E::sleep(REQUEST_TIMEOUT).await;
        // A controller that has lost its majority steps down. While this node stays the controller, the operation is
        // therefore only slow, and is worth waiting for.
        self.node.changed.until(|| !self.view.is_controller()).await;
    }

    /// Passes a response to the call that waits for it. The response is dropped if that call has given up.
    pub fn handle_response(&self, response: ControllerResponse) {
        self.responses
            .borrow_mut()
            .entry(response.id)
            .and_modify(|slot| *slot = Some(response));
        self.node.changed.notify();
    }
}
