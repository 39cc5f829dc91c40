//! The metadata image, which is the state that results from replaying the metadata log. In a running node, only
//! [`Image::replay`] changes an image.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};

use super::audit::AuditTrail;
use super::record::*;
use super::{Address, Node, Partition, Partitions, ProtocolVersion, Replica, ShardLoads};
use crate::config::{GroupSettings, Overrides, SettingLayers, Settings, TimeInBackup, TopicSettings};
use crate::protocol::ids::{BrokerId, NodeId, PartitionIndex, ProducerId, ShardId, TopicIdPartition, Uuid};
use crate::protocol::wire::Endpoint;
use crate::security::acl::Acls;
use crate::security::listener::ListenerConfig;
use crate::security::quotas::Quotas;
use crate::security::users::Users;
use crate::storage::generation::StoreGeneration;

pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
pub const TRANSACTIONS_TOPIC: &str = "__transaction_state";
/// The topics that only the broker writes to.
pub const INTERNAL_TOPICS: [&str; 2] = [OFFSETS_TOPIC, TRANSACTIONS_TOPIC];

static NO_OVERRIDES: Overrides = Overrides::new();

/// A topic's metadata.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topic {
    pub id: Uuid,
    pub name: Arc<str>,
    /// The settings that were set for this topic. The others take the broker's defaults.
    pub overrides: Overrides,
    pub partitions: Partitions,
    /// Where the topic comes from, if `raudal backup restore` created it.
    pub restore: Option<Restore>,
}

impl Topic {
    #[inline]
    pub fn is_internal(&self) -> bool {
        INTERNAL_TOPICS.contains(&&*self.name)
    }

    /// Returns whether a restore has yet to fill the topic, which is closed to clients until then.
    pub fn is_being_restored(&self) -> bool {
        self.restore.as_ref().is_some_and(Restore::is_unfinished)
    }

    /// Returns the settings for the topic's logs, given the broker's `defaults`. Nothing is removed from a log that is
    /// being restored.
    pub fn log_settings(&self, defaults: &Settings) -> TopicSettings {
        let mut settings = TopicSettings::new(defaults, &self.overrides);
        match (self.restore.as_ref()).map(|restore| (restore.stored_since_ms, restore.finished_ms)) {
            None => {}
            Some((from_ms, Some(to_ms))) => settings.time_in_backup = TimeInBackup { from_ms, to_ms },
            Some((_, None)) => {
                settings.compacts = false;
                settings.retention_ms = None;
                settings.retention_bytes = None;
            }
        }
        settings
    }

    pub fn partition(&self, index: PartitionIndex) -> Option<&Partition> {
        self.partitions.get(index.position())
    }

    pub fn indexes(&self) -> impl Iterator<Item = PartitionIndex> + use<> {
        (0..self.partitions.len()).map(PartitionIndex::at)
    }

    pub fn indexed_partitions(&self) -> impl Iterator<Item = (PartitionIndex, &Partition)> {
        PartitionIndex::enumerate(&self.partitions)
    }

    /// Returns the key that identifies one of this topic's partitions throughout the cluster.
    pub fn key(&self, index: PartitionIndex) -> TopicIdPartition {
        TopicIdPartition {
            topic_id: self.id,
            index,
        }
    }
}

/// The cluster's metadata as of one entry of the metadata log, like Kafka's `MetadataImage`.
///
/// A clone shares its topics with the original, and a change copies only a few tree nodes. So neither costs more in a
/// cluster with many topics. `raudal.max.partitions` bounds the number of partitions that clients can add.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Image {
    /// The random id by which nodes tell their cluster from any other. See also [`Self::reported_cluster_id`].
    pub cluster_id: Uuid,
    /// The id that the operator gave the cluster. Other clusters may have it too, since example files share one.
    pub given_cluster_id: Option<Uuid>,
    /// The version of the protocol between nodes that every node speaks. The version never falls.
    pub protocol_version: ProtocolVersion,
    /// The node that most recently became the active controller. A standalone node does not record itself here.
    pub controller: NodeId,
    /// The registered nodes, whether live or fenced.
    pub nodes: BTreeMap<NodeId, Node>,
    /// The nodes that an operator has removed, and that have not registered since.
    unregistered: BTreeSet<NodeId>,
    pub topics: OrdMap<Arc<str>, Arc<Topic>>,
    /// The name of each topic, by its id.
    topic_names: OrdMap<Uuid, Arc<str>>,
    /// The [`collision_key`] and the id of each topic that has such a key.
    collision_keys: OrdSet<(Arc<str>, Uuid)>,
    /// The deleted topics that may still have objects in the object store.
    pub remote_deletions: OrdSet<Uuid>,
    pub store_generation: StoreGeneration,
    /// The broker settings that were altered at run time. The key is the node, or `None` for the cluster-wide defaults.
    broker_overrides: BTreeMap<Option<NodeId>, Overrides>,
    /// The settings that were set for groups, by group id. A group that has none is not listed.
    pub group_overrides: OrdMap<Arc<str>, Arc<Overrides>>,
    /// The number of partitions in all topics.
    pub partition_count: usize,
    pub shard_loads: ShardLoads,
    /// The first producer id that has not been reserved yet.
    pub next_producer_id: ProducerId,
    // Clones of the image share each of these three until a record changes it. So a reader can detect a change by
    // comparing pointers.
    pub acls: Arc<Acls>,
    pub users: Arc<Users>,
    pub quotas: Arc<Quotas>,
    pub audit: AuditTrail,
}

/// A record contradicts the image, for example by changing a topic that does not exist.
#[derive(Debug, thiserror::Error)]
#[error("a metadata record does not fit the records before it: {0:?}")]
pub struct ReplayError(Box<Record>);

impl Image {
    /// Applies one record to the image.
    pub fn replay(&mut self, record: &Record) -> Result<(), ReplayError> {
        self.try_replay(record)
            .ok_or_else(|| ReplayError(Box::new(record.clone())))
    }

    /// Applies one record, or returns `None` if the record contradicts the image.
    fn try_replay(&mut self, record: &Record) -> Option<()> {
        match record {
            Record::Founding(founding) => {
                self.cluster_id = founding.cluster_id;
                self.given_cluster_id = founding.given_id;
            }
            Record::Node(node) => {
                self.nodes.insert(node.id, node.clone());
                self.unregistered.remove(&node.id);
            }
            Record::NodeRemoval(NodeRemoval { id }) => {
                self.nodes.remove(id)?;
                self.unregistered.insert(*id);
                self.broker_overrides.remove(&Some(*id));
            }
            Record::ControllerChange(succession) => self.controller = succession.controller,
            Record::TopicCreation(creation) => self.create_topic(creation)?,
            Record::TopicDeletion(deletion) => self.delete_topic(deletion.id)?,
            Record::RemoteDeletion(RemoteDeletion {
                topic_id,
                is_finished,
            }) => {
                match is_finished {
                    true => self.remote_deletions.remove(topic_id),
                    false => self.remote_deletions.insert(*topic_id),
                };
            }
            Record::StoreGeneration(generation) => self.store_generation = *generation,
            Record::PartitionChange(change) => self.change_partition(change)?,
            Record::TopicOverrides(TopicOverrides { id, settings }) => {
                self.topic_mut(*id)?.overrides = Override::map(settings);
            }
            Record::TopicRestore(TopicRestore { id, restore }) => {
                self.topic_mut(*id)?.restore = Some(restore.clone());
            }
            Record::BrokerOverrides(BrokerOverrides { node, settings }) => {
                self.broker_overrides.insert(*node, Override::map(settings));
            }
            Record::GroupOverrides(GroupOverrides { group_id, settings }) => {
                match settings.is_empty() {
                    true => self.group_overrides.remove(group_id.as_str()),
                    false => (self.group_overrides)
                        .insert(group_id.as_str().into(), Override::map(settings).into()),
                };
            }
            Record::ProducerIdReservation(reservation) => self.next_producer_id = reservation.next,
            Record::AclCreation(AclCreation { acl }) => Arc::make_mut(&mut self.acls).insert(acl),
            Record::AclDeletion(AclDeletion { acl }) => Arc::make_mut(&mut self.acls).remove(acl),
            Record::CredentialChange(CredentialChange {
                user,
                mechanism,
                credential,
            }) => {
                Arc::make_mut(&mut self.users).set(user, *mechanism, credential.clone());
            }
            Record::DecoyKey(DecoyKey { key }) => {
                Arc::make_mut(&mut self.users).decoy_key = Some(key.clone())
            }
            Record::QuotaChange(QuotaChange { entity, rates }) => {
                Arc::make_mut(&mut self.quotas).set(entity, *rates);
            }
            Record::AuditEntry(entry) => self.audit.push(entry)?,
            Record::ProtocolUpgrade(ProtocolUpgrade { version }) => {
                if *version < self.protocol_version {
                    return None;
                }
                self.protocol_version = *version;
            }
        }
        Some(())
    }

    fn create_topic(&mut self, TopicCreation { id, name, settings }: &TopicCreation) -> Option<()> {
        let name: Arc<str> = name.as_str().into();
        if self.topics.contains_key(&name) || self.topic_names.contains_key(id) {
            return None;
        }
        let topic = Topic {
            id: *id,
            name: name.clone(),
            overrides: Override::map(settings),
            partitions: Partitions::default(),
            restore: None,
        };
        self.collision_keys
            .extend(collision_key(&name).map(|key| (key, *id)));
        self.topic_names.insert(*id, name.clone());
        self.topics.insert(name, Arc::new(topic));
        Some(())
    }

    fn delete_topic(&mut self, id: Uuid) -> Option<()> {
        let name = self.topic_names.remove(&id)?;
        let topic = self.topics.remove(&name)?;
        if let Some(key) = collision_key(&name) {
            self.collision_keys.remove(&(key, id));
        }
        self.partition_count -= topic.partitions.len();
        for partition in &topic.partitions {
            self.shard_loads.remove(partition);
        }
        Some(())
    }

    fn change_partition(&mut self, change: &PartitionChange) -> Option<()> {
        let position = change.index.position();
        let partitions = &mut self.topic_mut(change.topic_id)?.partitions;
        if change.partition.replicas.is_empty() || position > partitions.len() {
            return None;
        }
        let before = partitions.set(position, change.partition.clone());
        self.shard_loads.add(&change.partition);
        match before {
            Some(before) => self.shard_loads.remove(&before),
            None => self.partition_count += 1,
        }
        Some(())
    }

    /// Returns a topic for changing. A topic that another image shares is copied first.
    fn topic_mut(&mut self, id: Uuid) -> Option<&mut Topic> {
        let name = self.topic_names.get(&id)?;
        self.topics.get_mut(name).map(Arc::make_mut)
    }

    /// Returns records that rebuild this image when they are replayed. A snapshot consists of these records.
    pub fn snapshot_records(&self) -> Vec<Record> {
        let mut records: Vec<Record> = vec![
            Founding {
                cluster_id: self.cluster_id,
                given_id: self.given_cluster_id,
            }
            .into(),
            ControllerChange {
                controller: self.controller,
            }
            .into(),
            ProducerIdReservation {
                next: self.next_producer_id,
            }
            .into(),
        ];
        // The snapshot may be sent to a node that speaks only the first protocol version and cannot read a
        // `ProtocolUpgrade`. So that record is left out until the cluster has upgraded.
        if self.protocol_version > ProtocolVersion::FIRST {
            records.push(
                ProtocolUpgrade {
                    version: self.protocol_version,
                }
                .into(),
            );
        }
        records.extend(self.nodes.values().cloned().map(Record::from));
        // No record says only that a node is unregistered, so the snapshot registers a placeholder and removes it.
        for &id in &self.unregistered {
            records.extend([
                Record::from(Node {
                    id,
                    ..Node::default()
                }),
                NodeRemoval { id }.into(),
            ]);
        }
        for (&node, overrides) in &self.broker_overrides {
            records.push(
                BrokerOverrides {
                    node,
                    settings: Override::list(overrides),
                }
                .into(),
            );
        }
        records.extend(self.group_overrides.iter().map(|(id, overrides)| {
            Record::from(GroupOverrides {
                group_id: id.to_string(),
                settings: Override::list(overrides),
            })
        }));
        for topic in self.topics.values() {
            records.push(TopicCreation::new(topic.id, &topic.name, &topic.overrides).into());
            let id = topic.id;
            records.extend((topic.restore.clone()).map(|restore| TopicRestore { id, restore }.into()));
            records.extend(topic.indexed_partitions().map(|(index, partition)| {
                PartitionChange {
                    topic_id: topic.id,
                    index,
                    partition: partition.clone(),
                }
                .into()
            }));
        }
        if self.store_generation.number > 0 {
            records.push(self.store_generation.into());
        }
        records.extend(self.remote_deletions.iter().map(|&topic_id| {
            Record::from(RemoteDeletion {
                topic_id,
                is_finished: false,
            })
        }));
        records.extend(
            self.acls
                .iter()
                .cloned()
                .map(|acl| Record::from(AclCreation { acl })),
        );
        records.extend(
            self.users
                .decoy_key
                .clone()
                .map(|key| Record::from(DecoyKey { key })),
        );
        records.extend(self.users.iter().map(|(user, mechanism, credential)| {
            let user = user.to_owned();
            let credential = Some(credential.clone());
            Record::from(CredentialChange {
                user,
                mechanism,
                credential,
            })
        }));
        records.extend(
            self.quotas
                .iter()
                .map(|(entity, rates)| Record::from(QuotaChange { entity, rates })),
        );
        records.extend(self.audit.entries(..).cloned().map(Record::from));
        records
    }

    /// Returns the broker settings that were altered for `node`, or for the whole cluster if `node` is `None`.
    pub fn broker_overrides(&self, node: Option<NodeId>) -> &Overrides {
        self.broker_overrides.get(&node).unwrap_or(&NO_OVERRIDES)
    }

    /// Returns the settings that were set for a group.
    pub fn overrides_of_group(&self, group_id: &str) -> &Overrides {
        self.group_overrides
            .get(group_id)
            .map_or(&NO_OVERRIDES, |overrides| overrides)
    }

    /// Returns the settings in force for a group, given the `broker` settings that the node started with.
    pub fn group_settings(&self, group_id: &str, broker: &Settings) -> GroupSettings<'_> {
        GroupSettings::new(broker, self.overrides_of_group(group_id))
    }

    /// Returns the layers of broker settings that apply to `node`. `started` holds the settings that the node started
    /// with.
    pub fn layers<'a>(&'a self, node: NodeId, started: &'a Settings) -> SettingLayers<'a> {
        SettingLayers {
            started,
            cluster: self.broker_overrides(None),
            node: self.broker_overrides(Some(node)),
        }
    }

    pub fn topic_by_id(&self, id: Uuid) -> Option<&Arc<Topic>> {
        self.topics.get(self.topic_names.get(&id)?)
    }

    pub fn partition(&self, key: TopicIdPartition) -> Option<&Partition> {
        self.topic_by_id(key.topic_id)?.partition(key.index)
    }

    /// Returns whether some topic's name has the same [`collision_key`] as `name`.
    pub(super) fn has_colliding_topic(&self, name: &str) -> bool {
        collision_key(name).is_some_and(|key| {
            let next = self.collision_keys.get_next(&(key.clone(), Uuid([0; 16])));
            next.is_some_and(|(other_key, _)| *other_key == key)
        })
    }

    pub fn has_partition(&self, topic: &str, index: PartitionIndex) -> bool {
        self.topics
            .get(topic)
            .is_some_and(|topic| topic.partition(index).is_some())
    }

    /// Returns the cluster id that clients are told.
    pub fn reported_cluster_id(&self) -> String {
        self.given_cluster_id.unwrap_or(self.cluster_id).to_string()
    }

    /// Returns every shard of every registered node, whether live or fenced, as a place that could hold a replica.
    pub fn all_shards(&self) -> impl Iterator<Item = Replica> {
        self.nodes.values().flat_map(|node| {
            (0..node.shards.len() as u16).map(|shard| Replica {
                node: node.id,
                shard: ShardId(shard),
            })
        })
    }

    /// Returns whether the broker is a shard of a registered node, which may be fenced.
    pub fn has_broker(&self, broker: BrokerId) -> bool {
        broker.split().is_some_and(|(node, shard)| {
            self.nodes
                .get(&node)
                .is_some_and(|node| usize::from(shard.0) < node.shards.len())
        })
    }

    /// Returns whether the node is registered as a broker, and has a replica of some partition.
    pub fn is_broker_with_replicas(&self, node: NodeId) -> bool {
        let mut partitions = self.topics.values().flat_map(|topic| topic.partitions.iter());
        self.nodes.get(&node).is_some_and(Node::is_broker)
            && partitions.any(|partition| partition.has_replica_on(node))
    }

    /// Returns the address of a registered broker for a client that is connected through `listener`. The broker may be
    /// fenced.
    pub fn endpoint(&self, broker: BrokerId, listener: &ListenerConfig) -> Option<Endpoint> {
        let (node, shard) = broker.split()?;
        let node = self.nodes.get(&node)?;
        let Address { host, port } = node.addresses_for(listener)?.get(usize::from(shard.0))?;
        Some(Endpoint {
            node_id: broker,
            host: host.clone(),
            port: (*port).into(),
            rack: node.reported_rack(),
        })
    }

    /// Returns whether an operator has unregistered the node, and the node has not registered again. The controller
    /// neither waits for such a node nor places replicas on it, even if `--peers` still lists it.
    pub fn was_unregistered(&self, node: NodeId) -> bool {
        self.unregistered.contains(&node)
    }

    /// Returns whether the cluster's protocol version requires leaders to hold a lease.
    pub fn has_leases(&self) -> bool {
        self.protocol_version >= ProtocolVersion::LEASES
    }

    /// Returns whether every node can read audit entries. Until then, changes are only logged.
    pub fn has_audit_trail(&self) -> bool {
        self.protocol_version >= ProtocolVersion::AUDIT_TRAIL
    }

    /// Returns whether every node knows of share groups and of group settings.
    pub fn has_share_groups(&self) -> bool {
        self.protocol_version >= ProtocolVersion::SHARE_GROUPS
    }

    /// Returns whether the node is registered and not fenced.
    pub fn is_live(&self, node: NodeId) -> bool {
        self.nodes.get(&node).is_some_and(|node| !node.is_fenced)
    }

    /// Returns the broker that Metadata names as the controller, to which clients send their admin requests.
    ///
    /// Every broker forwards those requests, but the active controller's node saves a hop. If that node is not live or
    /// has no address for the client's `listener`, the answer is shard 0 of `this_node`.
    pub fn admin_broker(&self, this_node: NodeId, listener: &ListenerConfig) -> BrokerId {
        let is_controller_reachable =
            self.is_live(self.controller) && self.nodes[&self.controller].addresses_for(listener).is_some();
        BrokerId::of(
            if is_controller_reachable {
                self.controller
            } else {
                this_node
            },
            ShardId(0),
        )
    }

    /// Returns the partition's offline replicas. As in Kafka, these include a replica whose node is up but whose log is
    /// damaged or lost.
    pub fn offline_brokers(&self, partition: &Partition) -> Vec<BrokerId> {
        let is_offline = |&&Replica { node, .. }: &&Replica| {
            !self.is_live(node)
                || partition.damaged_replicas.contains(&node)
                || partition.has_lost_log_on(node)
        };
        partition
            .replicas
            .iter()
            .filter(is_offline)
            .map(Replica::broker)
            .collect()
    }
}

/// Returns the name with every '.' replaced by '_', or `None` if the name has neither character. Two names with the
/// same key collide. Kafka refuses such a pair because its metric names cannot tell the two apart.
fn collision_key(name: &str) -> Option<Arc<str>> {
    name.contains(['.', '_']).then(|| name.replace('.', "_").into())
}

impl TopicCreation {
    pub fn new(id: Uuid, name: &str, overrides: &Overrides) -> Self {
        Self {
            id,
            name: name.to_owned(),
            settings: Override::list(overrides),
        }
    }
}
