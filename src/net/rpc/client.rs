//! Sends a request to any broker of the cluster, over the transport that reaches it.

use std::rc::Rc;

use super::local::LocalClient;
use super::remote::{Connector, RemoteClient};
use super::{Call, Request, Service, TIMEOUT};
use crate::protocol::ids::BrokerId;
use crate::runtime::env::{Runtime, race};

type ResponseOf<S> = <<S as Service>::Request as Request>::Response;

/// One shard's client of the service `S`, which every shard runs.
pub struct RpcClient<S: Service, C> {
    own_id: BrokerId,
    own_service: Rc<S>,
    /// The node's shards, by shard id.
    local: Vec<LocalClient<S::Request, ResponseOf<S>>>,
    remote: RemoteClient<S::Request, C>,
}

impl<S: Service, C: Connector> RpcClient<S, C> {
    pub fn new(
        own_id: BrokerId,
        own_service: Rc<S>,
        local: Vec<LocalClient<S::Request, ResponseOf<S>>>,
        connector: Rc<C>,
    ) -> Self {
        Self {
            own_id,
            own_service,
            local,
            remote: RemoteClient::new(connector),
        }
    }

    /// Sends a request to `broker` and returns its reply. After `None`, the request may or may not have taken effect.
    pub async fn call<K: Call<Request = S::Request>>(
        &self,
        broker: BrokerId,
        request: K,
    ) -> Option<K::Reply> {
        self.send(broker, request.into()).await.map(K::Reply::from)
    }

    /// Works like [`Self::call`], for a caller that only passes the request and its response on.
    pub async fn send(&self, broker: BrokerId, request: S::Request) -> Option<ResponseOf<S>> {
        let (node, shard) = broker.split()?;
        let (own_node, _) = self.own_id.split()?;
        if broker == self.own_id {
            Some(self.own_service.handle(request).await)
        } else if node == own_node {
            let client = self.local.get(usize::from(shard.0))?.clone();
            race(client.call::<C::Env>(request), C::Env::sleep(TIMEOUT)).await?
        } else {
            self.remote.send(broker, request).await
        }
    }
}
