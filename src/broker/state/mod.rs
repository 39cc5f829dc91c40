//! The [`Shard`], which is the state of one broker, and the small parts of it that have no folder of their own.

mod clients;
mod controller_client;
mod fetch_sessions;
mod lifecycle;
mod metadata_cache;
mod meters;
mod producer_ids;
mod shard_dialer;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

pub use clients::{Clients, WarningLimiter};
pub use controller_client::ControllerClient;
pub use fetch_sessions::{CachedPartition, FetchPlan, FetchSessionCache, SentOffsets, TopicKey};
pub use lifecycle::{Lifecycle, Phase};
pub use metadata_cache::MetadataCache;
pub use meters::{Counter, Counters, Meters, QuorumState, Traffic};
pub use producer_ids::ProducerIds;
pub use shard_dialer::{Purpose, ShardDialer};

use bytes::Bytes;

use crate::broker::coordinators::Coordinators;
use crate::broker::node::{ShardClient, ShardService};
use crate::broker::replicas::{Lease, ReplicaManager, ShardDisks};
use crate::broker::rpc::{ShardRequest, ShardResponse};
use crate::broker::share::SharePartitions;
use crate::broker::tiering::UploadStats;
use crate::broker::transactions::{HangingTransactions, MarkerWriter, TransactionVerifier};
use crate::config::NodeConfig;
use crate::metadata::controller::Envelope;
use crate::net::rpc::{LocalClient, RpcClient};
use crate::protocol::ids::{BrokerId, ShardId};
use crate::runtime::env::{BufferPool, Env};
use crate::storage::bucket::Bucket;
use crate::storage::dirs::DataDirs;
use crate::storage::log::Storage;
use crate::storage::remote::{ManifestCache, RemoteReader};

/// One thread of a node, which clients see as one Kafka broker.
///
/// A shard only holds its parts together. API handlers take the whole shard, and the code below them takes the parts
/// that it needs. No part refers back to the shard.
pub struct Shard<E: Env> {
    pub id: ShardId,
    pub broker_id: BrokerId,
    pub config: Arc<NodeConfig>,
    pub lifecycle: Rc<Lifecycle>,
    pub metadata: Rc<MetadataCache>,
    /// The storage in the first data directory, for the fields that all of the shard's storages share. A log's own disk
    /// is reached through `Log::storage`.
    pub storage: Rc<Storage<E>>,
    /// The object store, if the node has one.
    pub bucket: Option<Rc<Bucket<E>>>,
    pub manifests: Rc<ManifestCache>,
    pub uploads: Rc<UploadStats>,
    /// Serves the records that are only in the object store, if the node has one.
    pub remote_reader: Option<Rc<RemoteReader<E>>>,
    /// The spare buffers of the sockets and the logs. They share one pool, so that one limit bounds them all.
    pub buffers: Rc<BufferPool>,
    pub replicas: Rc<ReplicaManager<E>>,
    pub coordinators: Rc<Coordinators<E>>,
    /// The deliveries to share groups, in the partitions that the shard leads.
    pub shares: Rc<SharePartitions<E>>,
    pub controller: Rc<ControllerClient<E>>,
    pub producer_ids: Rc<ProducerIds<E>>,
    pub dialer: Rc<ShardDialer<E>>,
    /// Sends requests to any shard of the cluster.
    pub rpc: Rc<ShardClient<E>>,
    /// Answers the requests of other shards.
    pub service: Rc<ShardService<E>>,
    pub transaction_verifier: TransactionVerifier<E>,
    pub hanging_transactions: Rc<HangingTransactions<E>>,
    pub clients: Clients,
    pub fetch_sessions: RefCell<FetchSessionCache>,
    pub counters: Rc<Counters>,
    pub meters: Rc<Meters>,
    /// The share of a core that the shard used in the balancer's last round, once there has been one.
    pub recent_cpu: Cell<Option<f64>>,
    /// The state of the metadata quorum, for metrics. Only shard 0 has it.
    pub quorum: Rc<Cell<Option<QuorumState>>>,
}

impl<E: Env> Shard<E> {
    /// Builds the parts, each from those before it. `local_shards` reaches the node's shards, by shard id.
    pub fn new(
        id: ShardId,
        config: Arc<NodeConfig>,
        dirs: Arc<DataDirs>,
        lease: Arc<Lease>,
        controller: LocalClient<Envelope, Bytes>,
        local_shards: Vec<LocalClient<ShardRequest, ShardResponse>>,
        object_store: Option<E::ObjectStore>,
    ) -> Rc<Self> {
        let broker_id = BrokerId::of(config.node_id, id);
        let lifecycle = Rc::<Lifecycle>::default();
        let metadata = Rc::<MetadataCache>::default();
        let counters = Rc::<Counters>::default();
        let meters = Rc::<Meters>::default();
        let buffers = Rc::<BufferPool>::default();
        let disks = ShardDisks::new(dirs, Storage::for_each_dir(&config, Some(id), &buffers));
        let storage = disks.storages[0].clone();
        let bucket = object_store.map(|store| Rc::new(Bucket::new(store, metadata.clone())));
        let manifests = Rc::<ManifestCache>::default();
        let remote_reader = (bucket.clone())
            .map(|bucket| RemoteReader::new(&config, id, storage.clone(), bucket, manifests.clone()));
        let controller = Rc::new(ControllerClient::new(controller, counters.clone()));
        let producer_ids = Rc::new(ProducerIds::new(controller.clone(), metadata.clone()));
        let coordinators = Rc::new(Coordinators::new(&config));
        let replicas = Rc::new(ReplicaManager::new(
            id,
            config.clone(),
            disks,
            lease,
            lifecycle.clone(),
            meters.clone(),
            coordinators.clone(),
        ));
        let shares = Rc::new(SharePartitions::new(
            config.clone(),
            lifecycle.clone(),
            replicas.clone(),
        ));
        let marker_writer = Rc::new(MarkerWriter::new(replicas.clone(), coordinators.clone()));
        let service = Rc::new(ShardService {
            metadata: metadata.clone(),
            replicas: replicas.clone(),
            remote_reader: remote_reader.clone(),
            coordinators: coordinators.clone(),
            shares: shares.clone(),
            producer_ids: producer_ids.clone(),
            marker_writer: marker_writer.clone(),
        });
        let dialer = Rc::new(ShardDialer {
            config: config.clone(),
            lifecycle: lifecycle.clone(),
            replicas: replicas.clone(),
            buffers: buffers.clone(),
        });
        let rpc = Rc::new(RpcClient::new(
            broker_id,
            service.clone(),
            local_shards,
            dialer.clone(),
        ));
        let hanging_transactions = Rc::new(HangingTransactions::new(
            replicas.clone(),
            rpc.clone(),
            marker_writer,
        ));
        let transaction_verifier =
            TransactionVerifier::new(replicas.clone(), rpc.clone(), hanging_transactions.clone());
        Rc::new(Self {
            id,
            broker_id,
            lifecycle,
            metadata,
            storage,
            bucket,
            manifests,
            remote_reader,
            uploads: Rc::default(),
            buffers,
            replicas,
            coordinators,
            shares,
            controller,
            producer_ids,
            dialer,
            rpc,
            service,
            transaction_verifier,
            hanging_transactions,
            clients: Clients::new(id, &config.settings),
            fetch_sessions: FetchSessionCache::new(config.settings.max_fetch_sessions).into(),
            counters,
            meters,
            recent_cpu: Cell::new(None),
            quorum: Rc::default(),
            config,
        })
    }

    /// Stops the coordinators, and tells every task of the shard to finish.
    pub fn stop(&self) {
        self.coordinators.shut_down();
        self.lifecycle.enter(Phase::Stopping);
    }
}
