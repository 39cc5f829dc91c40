//! Routes what reaches a shard from other shards: their requests, and the connections that other nodes open to it.

use std::rc::Rc;

use crate::broker::browsing;
use crate::broker::coordinators::Coordinators;
use crate::broker::metrics::{handle_queue_figures, lag};
use crate::broker::replicas::ReplicaManager;
use crate::broker::replication::{Replication, handle_share_change};
use crate::broker::rpc::{ShardRequest, ShardResponse};
use crate::broker::share::{SharePartitions, append_dead_letters};
use crate::broker::share_groups::handle_share_state;
use crate::broker::state::{MetadataCache, Phase, ProducerIds, Shard, ShardDialer};
use crate::broker::transactions::{MarkerWriter, handle_txn_status, handle_verify_partitions};
use crate::net::channel::{Channel, Detached};
use crate::net::internode::{Hello, until_proof_rejected};
use crate::net::rpc::{LocalServer, MAX_CONCURRENT_REQUESTS, RpcClient, Service, serve_connection};
use crate::runtime::env::{Env, TaskLimit, race};
use crate::security::nodes::Proof;
use crate::storage::remote::RemoteReader;

/// How many connections from other nodes one shard serves. Further ones are closed.
const MAX_PEER_CONNECTIONS: usize = 4096;

/// Sends shard requests to any shard of the cluster.
pub type ShardClient<E> = RpcClient<ShardService<E>, ShardDialer<E>>;

/// Answers shard requests, with the parts of the shard that their handlers need.
pub struct ShardService<E: Env> {
    pub metadata: Rc<MetadataCache>,
    pub replicas: Rc<ReplicaManager<E>>,
    pub remote_reader: Option<Rc<RemoteReader<E>>>,
    pub coordinators: Rc<Coordinators<E>>,
    pub shares: Rc<SharePartitions<E>>,
    pub producer_ids: Rc<ProducerIds<E>>,
    pub marker_writer: Rc<MarkerWriter<E>>,
}

impl<E: Env> Service for ShardService<E> {
    type Request = ShardRequest;

    async fn handle(&self, request: ShardRequest) -> ShardResponse {
        let Coordinators { groups, transactions } = &*self.coordinators;
        match request {
            ShardRequest::VerifyTxnPartitions(request) => {
                let reply =
                    handle_verify_partitions(&self.replicas, transactions, &self.producer_ids, request).await;
                reply.map_or_else(ShardResponse::failed, Into::into)
            }
            ShardRequest::WriteTxnMarkers(request) => self.marker_writer.write_all(request).await.into(),
            ShardRequest::WriteDeadLetters(request) => {
                append_dead_letters(&self.replicas, request).await.into()
            }
            ShardRequest::TxnStatusRequest(request) => handle_txn_status(transactions, request)
                .await
                .map_or_else(ShardResponse::failed, Into::into),
            ShardRequest::ShareStateRequest(request) => {
                handle_share_state(&self.shares, request).await.into()
            }
            ShardRequest::ShareChangeRequest(request) => handle_share_change(&self.replicas, request).into(),
            ShardRequest::GroupOffsetsRequest(request) => {
                lag::handle_group_offsets(groups, &self.metadata.published_image(), request)
                    .await
                    .into()
            }
            ShardRequest::QueueFiguresRequest(request) => handle_queue_figures(&self.shares, request).into(),
            ShardRequest::LogOffsetsRequest(request) => {
                lag::handle_log_offsets(&self.replicas, self.remote_reader.as_ref(), request)
                    .await
                    .into()
            }
            ShardRequest::ReadBatchesRequest(request) => {
                let read =
                    browsing::handle_read_batches(&self.replicas, self.remote_reader.as_ref(), request);
                Box::pin(read)
                    .await
                    .map_or_else(ShardResponse::failed, Into::into)
            }
            ShardRequest::GroupDetailsRequest(request) => {
                browsing::handle_group_details(groups, &self.metadata.published_image(), request)
                    .map_or_else(ShardResponse::failed, Into::into)
            }
        }
    }
}

/// Answers the requests of the node's other shards.
pub async fn serve_local_requests<E: Env>(
    shard: &Shard<E>,
    requests: LocalServer<ShardRequest, ShardResponse>,
) {
    let handle = |request| {
        shard.counters.cross_shard_messages.add(1);
        let service = shard.service.clone();
        async move { Some(service.handle(request).await) }
    };
    requests
        .serve::<E, MAX_CONCURRENT_REQUESTS, _>(TaskLimit::default(), handle)
        .await;
}

/// A connection from another node, on its way from the cluster port on shard 0 to the shard that it asked for.
pub struct PeerConnection<E: Env> {
    pub hello: Hello,
    /// How the peer has authenticated.
    pub proof: Proof,
    pub channel: Detached<E>,
}

/// Serves each connection that the cluster port hands to this shard, in a task of its own.
pub async fn serve_peer_connections<E: Env>(
    shard: &Rc<Shard<E>>,
    replication: &Rc<Replication<E>>,
    connections: flume::Receiver<PeerConnection<E>>,
) {
    if shard.config.is_standalone() {
        return;
    }
    shard.lifecycle.reached(Phase::Serving).await;
    let tasks = TaskLimit::<MAX_PEER_CONNECTIONS>::default();
    while let Ok(PeerConnection {
        hello,
        proof,
        channel,
    }) = E::await_other_thread(connections.recv_async()).await
    {
        shard.counters.cross_shard_messages.add(1);
        if let Ok(channel) = Channel::attach(channel)
            && !tasks.is_full()
        {
            let shard = shard.clone();
            let replication = replication.clone();
            tasks.spawn::<E>(async move || serve_peer(&shard, &replication, &channel, &hello, proof).await);
        }
    }
}

/// Serves one connection until it ends, the shard stops, or the node no longer accepts the peer's authentication.
async fn serve_peer<E: Env>(
    shard: &Shard<E>,
    replication: &Replication<E>,
    channel: &Channel<E>,
    hello: &Hello,
    proof: Proof,
) {
    let serving = async {
        if hello.is_for_requests {
            serve_connection(&*shard.service, channel, &shard.buffers).await
        } else {
            replication.serve_follower(channel, hello).await
        }
    };
    let must_close = race(
        shard.lifecycle.reached(Phase::Stopping),
        until_proof_rejected::<E>(proof, &shard.config.security.nodes),
    );
    if let Some(Err(error)) = race(serving, must_close).await
        && !error.is_routine()
    {
        tracing::warn!(
            "closed the connection from node {}: {error}",
            hello.raft_id.node()
        );
    }
}
