//! The state that the metadata records add up to. It changes only by [`Image::replay`].

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::record::*;
use super::{Address, Partition, ProtocolVersion, Replica};
use crate::config::{Layers, Overrides, Settings};
use crate::protocol::ids::{BrokerId, NodeId, ProducerId, ShardId, Uuid};
use crate::protocol::wire::Endpoint;
use crate::security::acl::Acls;
use crate::security::listener::Door;
use crate::security::quotas::Quotas;
use crate::security::users::Users;

pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
pub const TRANSACTIONS_TOPIC: &str = "__transaction_state";
/// The topics that only the broker writes to.
pub const INTERNAL_TOPICS: [&str; 2] = [OFFSETS_TOPIC, TRANSACTIONS_TOPIC];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topic {
    pub id: Uuid,
    pub name: Arc<str>,
    pub overrides: Overrides,
    pub partitions: Vec<Partition>,
}

impl Topic {
    #[inline]
    pub fn is_internal(&self) -> bool {
        INTERNAL_TOPICS.contains(&&*self.name)
    }
}

/// Copies share their unchanged topics. `raudal.max.partitions` bounds its size.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Image {
    pub cluster_id: Uuid,
    /// The version that every node speaks. It only rises.
    pub protocol_version: ProtocolVersion,
    pub controller: NodeId,
    pub nodes: BTreeMap<NodeId, Node>,
    /// The nodes that an operator has removed, and that have not registered since.
    unregistered: BTreeSet<NodeId>,
    pub topics: BTreeMap<Arc<str>, Arc<Topic>>,
    names: BTreeMap<Uuid, Arc<str>>,
    /// By node, and under `None` for the cluster.
    broker_overrides: BTreeMap<Option<NodeId>, Overrides>,
    pub partition_count: usize,
    pub next_producer_id: ProducerId,
    // Copies share each of these three until it changes, so its address says whether it did.
    pub acls: Arc<Acls>,
    pub users: Arc<Users>,
    pub quotas: Arc<Quotas>,
}

#[derive(Debug, thiserror::Error)]
#[error("a metadata record does not fit the records before it: {0:?}")]
pub struct ReplayError(Box<Record>);

impl Image {
    pub fn replay(&mut self, record: &Record) -> Result<(), ReplayError> {
        self.try_replay(record).ok_or_else(|| ReplayError(Box::new(record.clone())))
    }

    fn try_replay(&mut self, record: &Record) -> Option<()> {
        match record {
            Record::Founding(founding) => self.cluster_id = founding.cluster_id,
            Record::Node(node) => {
                self.nodes.insert(node.id, node.clone());
                self.unregistered.remove(&node.id);
            }
            Record::NodeRemoval(NodeRemoval { id }) => {
                self.nodes.remove(id)?;
                self.unregistered.insert(*id);
                self.broker_overrides.remove(&Some(*id));
            }
            Record::Succession(succession) => self.controller = succession.controller,
            Record::TopicCreation(TopicCreation { id, name, settings }) => {
                let name: Arc<str> = name.as_str().into();
                if self.topics.contains_key(&name) || self.names.contains_key(id) {
                    return None;
                }
                let overrides = Override::map(settings);
                self.names.insert(*id, name.clone());
                self.topics
                    .insert(name.clone(), Arc::new(Topic { id: *id, name, overrides, partitions: vec![] }));
            }
            Record::TopicDeletion(deletion) => {
                let topic = self.topics.remove(&self.names.remove(&deletion.id)?)?;
                self.partition_count -= topic.partitions.len();
            }
            Record::PartitionChange(PartitionChange { topic_id, index, partition }) => {
                partition.replicas.first()?;
                let partitions =
                    &mut Arc::make_mut(self.topics.get_mut(self.names.get(topic_id)?)?).partitions;
                if *index as usize == partitions.len() {
                    partitions.push(partition.clone());
                    self.partition_count += 1;
                } else {
                    partitions.get_mut(*index as usize)?.clone_from(partition);
                }
            }
            Record::TopicOverrides(TopicOverrides { id, settings }) => {
                Arc::make_mut(self.topics.get_mut(self.names.get(id)?)?).overrides = Override::map(settings);
            }
            Record::BrokerOverrides(BrokerOverrides { node, settings }) => {
                self.broker_overrides.insert(*node, Override::map(settings));
            }
            Record::ProducerIdReservation(reservation) => self.next_producer_id = reservation.next,
            Record::AclCreation(AclCreation { acl }) => Arc::make_mut(&mut self.acls).insert(acl),
            Record::AclDeletion(AclDeletion { acl }) => Arc::make_mut(&mut self.acls).remove(acl),
            Record::CredentialChange(CredentialChange { user, mechanism, credential }) => {
                Arc::make_mut(&mut self.users).set(user, *mechanism, credential.clone());
            }
            Record::DecoyKey(DecoyKey { key }) => {
                Arc::make_mut(&mut self.users).decoy_key = Some(key.clone())
            }
            Record::QuotaChange(QuotaChange { entity, rates }) => {
                Arc::make_mut(&mut self.quotas).set(entity, *rates);
            }
            Record::ProtocolUpgrade(ProtocolUpgrade { version }) => {
                if *version < self.protocol_version {
                    return None;
                }
                self.protocol_version = *version;
            }
        }
        Some(())
    }

    /// The fewest records that replay to this image, for a snapshot.
    pub fn records(&self) -> Vec<Record> {
        let mut records: Vec<Record> = vec![
            Founding { cluster_id: self.cluster_id }.into(),
            Succession { controller: self.controller }.into(),
            ProducerIdReservation { next: self.next_producer_id }.into(),
        ];
        // A node of the first version cannot read this record, and may be the one that gets the snapshot.
        if self.protocol_version > ProtocolVersion::FIRST {
            records.push(ProtocolUpgrade { version: self.protocol_version }.into());
        }
        records.extend(self.nodes.values().cloned().map(Record::from));
        for &id in &self.unregistered {
            records.extend([Record::from(Node { id, ..Node::default() }), NodeRemoval { id }.into()]);
        }
        for (&node, overrides) in &self.broker_overrides {
            records.push(BrokerOverrides { node, settings: Override::list(overrides) }.into());
        }
        for topic in self.topics.values() {
            records.push(TopicCreation::new(topic.id, &topic.name, &topic.overrides).into());
            records.extend((0..).zip(&topic.partitions).map(|(index, partition)| {
                PartitionChange { topic_id: topic.id, index, partition: partition.clone() }.into()
            }));
        }
        records.extend(self.acls.iter().cloned().map(|acl| Record::from(AclCreation { acl })));
        records.extend(self.users.decoy_key.clone().map(|key| Record::from(DecoyKey { key })));
        records.extend(self.users.iter().map(|(user, mechanism, credential)| {
            let user = user.to_owned();
            let credential = Some(credential.clone());
            Record::from(CredentialChange { user, mechanism, credential })
        }));
        records.extend(self.quotas.iter().map(|(entity, rates)| Record::from(QuotaChange { entity, rates })));
        records
    }

    pub fn broker_overrides(&self, node: Option<NodeId>) -> &Overrides {
        static NONE: Overrides = Overrides::new();
        self.broker_overrides.get(&node).unwrap_or(&NONE)
    }

    /// The broker settings of `node`, which started with `started`.
    pub fn layers<'a>(&'a self, node: NodeId, started: &'a Settings) -> Layers<'a> {
        Layers { started, cluster: self.broker_overrides(None), node: self.broker_overrides(Some(node)) }
    }

    pub fn topic_by_id(&self, id: Uuid) -> Option<&Arc<Topic>> {
        self.topics.get(self.names.get(&id)?)
    }

    pub fn has_partition(&self, topic: &str, index: i32) -> bool {
        self.topics.get(topic).is_some_and(|topic| (index as usize) < topic.partitions.len())
    }

    /// Every shard of every node.
    pub fn replicas(&self) -> impl Iterator<Item = Replica> {
        self.nodes.values().flat_map(|node| {
            (0..node.shards.len() as u16).map(|shard| Replica { node: node.id, shard: ShardId(shard) })
        })
    }

    /// Whether the broker is registered, live or not.
    pub fn has_broker(&self, broker: BrokerId) -> bool {
        broker.split().is_some_and(|(node, shard)| {
            self.nodes.get(&node).is_some_and(|it| usize::from(shard.0) < it.shards.len())
        })
    }

    /// The address of a broker, live or not, for a client that came by `door`.
    pub fn endpoint(&self, broker: BrokerId, door: &Door) -> Option<Endpoint> {
        let (node, shard) = broker.split()?;
        let node = self.nodes.get(&node)?;
        let Address { host, port } = node.addresses_for(door)?.get(usize::from(shard.0))?;
        Some(Endpoint {
            node_id: broker,
            host: host.clone(),
            port: (*port).into(),
            rack: Some(node.rack.clone()),
        })
    }

    /// Whether an operator has removed the node. It then counts for nothing, even if `--peers` still lists it.
    pub fn was_unregistered(&self, node: NodeId) -> bool {
        self.unregistered.contains(&node)
    }

    pub fn has_leases(&self) -> bool {
        self.protocol_version >= ProtocolVersion::LEASES
    }

    pub fn is_live(&self, node: NodeId) -> bool {
        self.nodes.get(&node).is_some_and(|node| !node.is_fenced)
    }

    /// The broker that clients should send admin requests to. Any would do, but the controller is nearest.
    pub fn admin_broker(&self, asked: NodeId, door: &Door) -> BrokerId {
        let is_in_reach =
            self.is_live(self.controller) && self.nodes[&self.controller].addresses_for(door).is_some();
        BrokerId::of(if is_in_reach { self.controller } else { asked }, ShardId(0))
    }

    /// As in Kafka, these include the replicas whose node is up but whose storage has failed them.
    pub fn offline_brokers(&self, partition: &Partition) -> Vec<BrokerId> {
        let is_offline = |&&Replica { node, .. }: &&Replica| {
            !self.is_live(node) || partition.damaged.contains(&node) || partition.has_lost_log_on(node)
        };
        partition.replicas.iter().filter(is_offline).map(Replica::broker).collect()
    }
}

impl TopicCreation {
    pub fn new(id: Uuid, name: &str, overrides: &Overrides) -> Self {
        Self { id, name: name.to_owned(), settings: Override::list(overrides) }
    }
}
