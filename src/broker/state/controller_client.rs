//! Sends a shard's operations to the controller. They go through shard 0, which knows where the controller is.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::rc::Rc;

use bytes::Bytes;

use super::{Counters, MetadataCache};
use crate::metadata::audit::Origin;
use crate::metadata::controller::{CreateInternalTopic, Envelope, InternalOperation, WireOperation};
use crate::net::rpc::LocalClient;
use crate::protocol::wire::{ApiError, ErrorCode};
use crate::runtime::env::Env;

pub struct ControllerClient<E: Env> {
    /// This is `None` once the shard has disconnected.
    to_first_shard: RefCell<Option<LocalClient<Envelope, Bytes>>>,
    counters: Rc<Counters>,
    env: PhantomData<E>,
}

impl<E: Env> ControllerClient<E> {
    pub(super) fn new(to_first_shard: LocalClient<Envelope, Bytes>, counters: Rc<Counters>) -> Self {
        Self {
            to_first_shard: Some(to_first_shard).into(),
            counters,
            env: PhantomData,
        }
    }

    /// Has the controller run `operation`, and returns the reply once every shard of this node has applied the
    /// resulting records. After an error, the operation may or may not have taken effect.
    pub async fn call<O: InternalOperation>(&self, operation: &O) -> Result<O::Reply, ApiError> {
        self.send::<O>(operation.envelope()).await
    }

    /// Like [`Self::call`], for an operation that a client has asked for. Its changes get audit entries.
    pub async fn call_for<O: WireOperation>(
        &self,
        origin: Origin,
        operation: &O,
    ) -> Result<O::Reply, ApiError> {
        let envelope = Envelope {
            origin: Some(origin),
            ..operation.envelope()
        };
        self.send::<O>(envelope).await
    }

    async fn send<O: WireOperation>(&self, envelope: Envelope) -> Result<O::Reply, ApiError> {
        let reply = async {
            let to_first_shard = self.to_first_shard.borrow().clone()?;
            self.counters.cross_shard_messages.add(1);
            O::read_reply(&to_first_shard.call::<E>(envelope).await?).ok()
        };
        let reason =
            "the controller did not answer; most of the nodes in --peers must be up and reach each other";
        reply
            .await
            .ok_or_else(|| ErrorCode::REQUEST_TIMED_OUT.because(reason))
    }

    /// Creates an internal topic if `metadata` lacks it. A failure is ignored, because the client will retry.
    pub async fn create_internal_topic(&self, metadata: &MetadataCache, name: &str) {
        if !metadata.published_image().topics.contains_key(name) {
            let _ = self
                .call(&CreateInternalTopic {
                    name: name.to_owned(),
                })
                .await;
        }
    }

    /// Makes all further calls fail. The node's metadata service ends once every shard has disconnected.
    pub fn disconnect(&self) {
        self.to_first_shard.take();
    }
}
