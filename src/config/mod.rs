//! A node's configuration: its flags, its broker settings and the settings of each topic and group.

mod address;
mod cluster_defaults;
mod cpus;
mod file;
mod group;
mod layers;
mod log_dirs;
pub mod loggers;
mod setting;
mod settings;
pub(crate) mod spelling;
mod switches;
mod tiering;
pub(crate) mod time;
mod topic;
pub(crate) mod units;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::PathBuf;

pub use address::{Address, is_same_host};
pub use cpus::{CpuList, CpuListError};
pub use file::{
    ConfigFile, ConfigFileError, KafkaVariables, NamedListener, NodeListener, Origin, Property, Roles,
    StartupSetting, SystemProperties, Variables, is_secret_name, is_service_link, looks_like_setting,
    parse_properties, read_properties, resolve_placeholders, setting_of_variable,
};
pub use group::{
    DEAD_LETTER_TOPIC, GROUP_NUMBERS, GROUP_OPTIONS, GroupNumber, GroupOption, GroupSettings, OffsetReset,
    check_group_override, check_group_timeouts,
};
pub use layers::{
    DescribedSetting, HTTP_ADDRESS_SETTING, SettingLayers, Source, SourcedValue, VERSION_SETTING,
};
pub use log_dirs::{DirUsage, LogDirConfig};
pub use setting::{Kind, Setting, SettingError};
pub use settings::Settings;
pub use switches::{DEAD_LETTERS_ENABLE, TOPIC_SWITCHES, TopicSwitch, accepts_dead_letters};
pub use tiering::{AgeAndSize, REMOTE_STORAGE_ENABLE, TieringSettings, check_tiering_change, is_tiered};
pub use topic::{
    INERT_SETTINGS, InertSetting, Overrides, TOPIC_SETTINGS, TimeInBackup, TopicSetting, TopicSettings,
    USUAL_DECOMPRESSED_BATCH_BYTES, check_broker_override, check_topic_override,
};

use crate::protocol::ids::{NodeId, ShardId, Uuid};
use crate::runtime::object_store::StoreConfig;
use crate::security::policy::Policy;

/// When partition data is synced to the disk, which decides what a power cut can lose.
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

/// How a shard makes the writes that go to the page cache without a sync.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum AppendIo {
    /// The ring under `--fsync always`. Otherwise inline while the disk keeps up, and the ring after a write has stalled
    #[default]
    Auto,
    /// Always through io_uring, or the threads that replace it: never stalls the shard, but costs more CPU
    Ring,
    /// Always by a write call on the shard
    Inline,
}

/// The configuration that a node starts with, which all its shards read.
#[derive(Clone, Debug)]
pub struct NodeConfig {
    pub node_id: NodeId,
    /// The id that a new cluster gets, and that an existing one must have. Without it, a new cluster's id is random.
    pub cluster_id: Option<Uuid>,
    pub rack: Option<String>,
    /// The cluster address of each voter, from `--peers`. It is empty on a standalone node.
    pub peers: BTreeMap<NodeId, Address>,
    /// Whether the node only votes. It then has no listener for clients, and holds no replicas.
    pub is_controller_only: bool,
    /// Whether `process.roles` names only the broker's role. The node is then never made a voter in another's place.
    pub is_broker_only: bool,
    /// The settings that a controller decides by, as far as the operator has given them.
    pub controller_settings: Overrides,
    /// The advertised addresses, by listener name and then by shard.
    pub advertised: BTreeMap<String, Vec<Address>>,
    /// The names of the listeners whose shards share one port, on which only shard 0 accepts connections.
    pub shared_ports: BTreeSet<String>,
    /// The address at which other nodes reach this one.
    pub cluster_address: Option<Address>,
    /// The address to which the HTTP port is bound, if the node has one.
    pub http_address: Option<SocketAddr>,
    /// The data directory that holds the metadata.
    pub data_dir: PathBuf,
    /// The data directories that hold replicas, usually with `data_dir` among them. An empty list stands for `data_dir`.
    pub log_dirs: Vec<LogDirConfig>,
    /// The directory for the cache of remote reads, if that is not the data directory.
    pub remote_cache_dir: Option<PathBuf>,
    pub fsync: Fsync,
    pub append_io: AppendIo,
    /// The store to which topics may be tiered.
    pub object_store: Option<StoreConfig>,
    /// How many segment, index and checkpoint files each shard may hold open.
    pub open_files_per_shard: usize,
    pub settings: Settings,
    /// What the node took from its configuration besides `settings`, for DescribeConfigs.
    pub startup_settings: Vec<StartupSetting>,
    pub security: Policy,
    /// Whether the node may start without enforcing the ACLs that its cluster holds.
    pub may_ignore_acls: bool,
    /// The size of the metadata log after which a snapshot is taken.
    pub metadata_snapshot_bytes: u64,
    /// The fewest logs for which a stop or a replay syncs the whole file system, instead of each log by itself.
    pub shared_sync_min_logs: usize,
}

impl NodeConfig {
    pub fn is_standalone(&self) -> bool {
        self.peers.is_empty()
    }

    /// Returns the indexes of the listeners for which `shard` has a listening socket.
    pub fn listeners_accepting_on(&self, shard: ShardId) -> impl Iterator<Item = usize> {
        let listeners = self.security.listeners.iter().enumerate();
        listeners
            .filter(move |(_, listener)| shard == ShardId(0) || !self.shared_ports.contains(&listener.name))
            .map(|(index, _)| index)
    }
}

impl Default for NodeConfig {
    fn default() -> Self {
        Self {
            node_id: NodeId::default(),
            cluster_id: None,
            rack: None,
            peers: BTreeMap::new(),
            is_controller_only: false,
            is_broker_only: false,
            controller_settings: Overrides::new(),
            advertised: BTreeMap::new(),
            shared_ports: BTreeSet::new(),
            cluster_address: None,
            http_address: None,
            data_dir: PathBuf::new(),
            log_dirs: Vec::new(),
            remote_cache_dir: None,
            fsync: Fsync::default(),
            append_io: AppendIo::default(),
            object_store: None,
            open_files_per_shard: 0,
            settings: Settings::default(),
            startup_settings: Vec::new(),
            security: Policy::default(),
            may_ignore_acls: false,
            metadata_snapshot_bytes: 256 * 1024,
            shared_sync_min_logs: 256,
        }
    }
}
