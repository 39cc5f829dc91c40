//! What a node was told to do: its flags, its broker settings and each topic's settings.

mod cpus;
mod file;
mod peers;
mod settings;
pub mod spelling;
mod topic;
pub mod units;

use std::collections::BTreeMap;
use std::path::PathBuf;

pub use cpus::CpuList;
pub use file::{ConfigFile, NamedListener, Property, SAID_BY_FLAG, read_properties};
pub use peers::Address;
pub use settings::{Kind, Setting, SettingError, Settings};
pub use topic::{
    Described, INERT_SETTINGS, Layers, Overrides, Source, TOPIC_SETTINGS, TopicSettings,
    check_broker_override, check_topic_override,
};

use crate::protocol::ids::NodeId;
use crate::security::policy::Policy;

/// When partition data is synced, and so what a power cut may take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Fsync {
    /// Acknowledge and serve records only once they are on the disk
    #[default]
    Always,
    /// Sync in the background, without delaying any acknowledgement
    Interval,
    /// Sync only when a segment rolls and at shutdown, as Kafka does by default
    Never,
}

/// How writes that are not synced reach the page cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum AppendIo {
    /// The ring under `--fsync always`. Otherwise inline while the disk keeps up, and the ring after a write has stalled
    #[default]
    Auto,
    /// Always through io_uring: never stalls the shard, but costs more CPU
    Ring,
    /// Always by a write call on the shard
    Inline,
}

#[derive(Clone, Debug, Default)]
pub struct NodeConfig {
    pub node_id: NodeId,
    pub rack: Option<String>,
    /// The voters' cluster addresses. Empty on a standalone node.
    pub peers: BTreeMap<NodeId, Address>,
    /// What each listener, by name, tells clients for each shard.
    pub advertised: BTreeMap<String, Vec<Address>>,
    /// Where other nodes reach this one.
    pub cluster_address: Option<Address>,
    pub data_dir: PathBuf,
    pub fsync: Fsync,
    pub append_io: AppendIo,
    /// How many segment, index and checkpoint files each shard may hold open.
    pub open_files_per_shard: usize,
    pub settings: Settings,
    pub security: Policy,
    /// Whether the node may start without enforcing the ACLs that its cluster holds.
    pub may_ignore_acls: bool,
}
