//! The records of the metadata log. Their numbers and fields are part of the stored format.

use crate::config::Overrides;
use crate::ids::{BrokerId, LeaderEpoch, NodeId, ProducerId, ShardId, Uuid};
use crate::wire::{DecodeError, Reader, Wire, Writer, structs};

structs! {
    Founding { cluster_id: Uuid }
    /// A node as it last started, with the address of each of its shards.
    Node { id: NodeId, rack: String, shards: Vec<Address> }
    Address { host: String, port: u16 }
    TopicCreation { id: Uuid, name: String, settings: Vec<Override> }
    Override { name: String, value: String }
    TopicDeletion { id: Uuid }
    /// Replaces all of a topic's own values.
    TopicOverrides { id: Uuid, settings: Vec<Override> }
    /// Replaces all the broker settings altered for a node, or with none for the cluster.
    BrokerOverrides { node: Option<NodeId>, settings: Vec<Override> }
    /// Replaces a partition, or adds the one after a topic's last.
    PartitionChange { topic_id: Uuid, index: u32, partition: Partition }
    Partition { leader: NodeId, leader_epoch: LeaderEpoch, replicas: Vec<Replica>, in_sync: Vec<NodeId> }
    Replica { node: NodeId, shard: ShardId }
    /// Every id below this one has been handed out.
    ProducerIdReservation { next: ProducerId }
}

impl Override {
    pub fn list(overrides: &Overrides) -> Vec<Self> {
        overrides.iter().map(|(name, value)| Self { name: name.clone(), value: value.clone() }).collect()
    }

    pub(super) fn map(list: &[Self]) -> Overrides {
        list.iter().map(|set| (set.name.clone(), set.value.clone())).collect()
    }
}

impl Replica {
    pub fn broker(&self) -> BrokerId {
        BrokerId::of(self.node, self.shard)
    }
}

impl Partition {
    /// The shard of `node` that holds this partition, as a broker.
    pub fn broker_on(&self, node: NodeId) -> BrokerId {
        self.replicas.iter().find(|replica| replica.node == node).map_or(BrokerId::NONE, Replica::broker)
    }

    pub fn leader_broker(&self) -> BrokerId {
        self.broker_on(self.leader)
    }

    pub fn replica_brokers(&self) -> Vec<BrokerId> {
        self.replicas.iter().map(Replica::broker).collect()
    }

    pub fn in_sync_brokers(&self) -> Vec<BrokerId> {
        self.in_sync.iter().map(|&node| self.broker_on(node)).collect()
    }
}

macro_rules! records {
    ($($number:literal => $kind:ident,)*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub enum Record {
            $($kind($kind),)*
        }

        $(impl From<$kind> for Record {
            fn from(record: $kind) -> Self {
                Self::$kind(record)
            }
        })*

        impl Wire for Record {
            fn read(&mut self, from: &mut Reader<'_>) -> Result<(), DecodeError> {
                *self = match from.value::<u8>()? {
                    $($number => Self::$kind(from.value()?),)*
                    _ => return Err(DecodeError::Unknown("kind of metadata record")),
                };
                Ok(())
            }

            fn write(&self, to: &mut Writer<'_>) {
                match self {
                    $(Self::$kind(record) => {
                        to.bytes(&[$number]);
                        record.write(to);
                    })*
                }
            }
        }
    };
}

records! {
    0 => Founding,
    1 => Node,
    2 => TopicCreation,
    3 => TopicDeletion,
    4 => PartitionChange,
    5 => ProducerIdReservation,
    6 => TopicOverrides,
    7 => BrokerOverrides,
}

impl Default for Record {
    fn default() -> Self {
        Founding::default().into()
    }
}
