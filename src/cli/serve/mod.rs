//! `raudal serve`: turns flags, variables and a file into a node's configuration.

mod check;
mod cluster_id;
mod cluster_secret;
mod data_dirs;
mod listeners;
mod logging;
mod node_listeners;
mod object_store;
mod peers;
mod problems;
mod sasl;
mod security;
mod settings;
mod sources;
mod tls;

use std::path::PathBuf;

use clap::Args;

use self::listeners::ListenerArgs;
use self::logging::LogFormat;
use self::peers::Peers;
use self::problems::Problems;
use self::security::SecurityArgs;
use self::settings::SettingArgs;
use super::object_store_flags::{self, ObjectStoreFlags};
use super::{CommandResult, variables};
use crate::config::loggers::Level;
use crate::config::{AppendIo, ConfigFileError, CpuList, Fsync, NodeConfig, Roles};
use crate::daemon::{self, HostConfig, HostPort};
use crate::protocol::ids::NodeId;
use crate::runtime::io_mode::IoMode;
use crate::runtime::object_store::StoreUrl;

const DEFAULT_HTTP: &str = "127.0.0.1:8092";
const DEFAULT_NODE_ID: NodeId = NodeId(1);

#[derive(Args)]
pub struct ServeArgs {
    #[command(flatten)]
    settings: SettingArgs,
    /// A Kafka server.properties. Flags and variables beat it
    #[arg(long, value_name = "FILE", env = "RAUDAL_CONFIG")]
    config: Option<PathBuf>,
    /// Take settings from KAFKA_* variables and CLUSTER_ID, as the apache/kafka image does. They beat the file
    #[arg(long, env = "RAUDAL_KAFKA_ENV", value_parser = clap::builder::BoolishValueParser::new())]
    kafka_env: bool,
    /// Report every problem of the configuration, print the settings in force with their sources, and exit
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    dirs: data_dirs::DataDirArgs,
    #[command(flatten)]
    listeners: ListenerArgs,
    /// How many shards to run, each a broker with an address of its own [default: one for each CPU]
    #[arg(long, value_name = "N", env = "RAUDAL_SHARDS", value_parser = clap::value_parser!(u16).range(1..=1024))]
    shards: Option<u16>,
    /// The CPUs to pin the shards to, such as 0-3,8 [default: all that the process may use]
    #[arg(long, value_name = "LIST", env = "RAUDAL_CPUS")]
    cpus: Option<CpuList>,
    /// Where the dashboard, /metrics, /health and /ready are served [default: 127.0.0.1:8092, if it is free]
    #[arg(long, value_name = "HOST:PORT|off", env = "RAUDAL_HTTP", value_parser = parse_http)]
    http: Option<Http>,
    /// Further names by which a browser may reach the dashboard, when that has no login
    #[arg(
        long,
        value_name = "NAME,...",
        env = "RAUDAL_HTTP_HOSTS",
        value_delimiter = ','
    )]
    http_hosts: Vec<HostPort>,
    /// How the log on standard error is written
    #[arg(long, value_enum, env = "RAUDAL_LOG_FORMAT", default_value_t)]
    log_format: LogFormat,
    /// The least severe lines that are logged. `raudal config` changes this while the node runs
    #[arg(
        long,
        value_enum,
        ignore_case = true,
        env = "RAUDAL_LOG_LEVEL",
        default_value_t
    )]
    log_level: Level,
    /// When records are synced, and so what a power cut may take
    #[arg(long, value_enum, env = "RAUDAL_FSYNC", default_value_t)]
    fsync: Fsync,
    /// What does the disk I/O
    #[arg(long, value_enum, env = "RAUDAL_IO", default_value_t)]
    io: IoMode,
    /// How appends are written
    #[arg(long, value_enum, env = "RAUDAL_APPEND_IO", default_value_t)]
    append_io: AppendIo,
    /// This node's id. Shard i is the broker with this id + 1000 × i [default: 1]
    #[arg(long, value_name = "N", env = "RAUDAL_NODE_ID", value_parser = clap::value_parser!(u16).range(..=i64::from(NodeId::MAX.0)))]
    node_id: Option<u16>,
    /// The rack that this node's brokers report [default: node-<id> with several shards, else none]
    #[arg(long, value_name = "NAME", env = "RAUDAL_RACK")]
    rack: Option<String>,
    /// The id of a new cluster. The node refuses the data or the peers of another [default: a random id]
    #[arg(
        long,
        value_name = "ID",
        env = "RAUDAL_CLUSTER_ID",
        allow_hyphen_values = true
    )]
    cluster_id: Option<String>,
    /// The voters of the cluster and their cluster ports, the same on every node [default: controller.quorum.voters, else a standalone node]
    #[arg(long, value_name = "ID@HOST:PORT,...", env = "RAUDAL_PEERS")]
    peers: Option<Peers>,
    /// Where other nodes connect [default: this node's entry in --peers, or the file's controller listener]
    #[arg(long, value_name = "HOST:PORT", env = "RAUDAL_CLUSTER_LISTEN", value_parser = parse_host_and_port)]
    cluster_listen: Option<HostPort>,
    /// Where topics with remote.storage.enable=true keep their older records: s3://BUCKET/PREFIX or file:///DIRECTORY
    #[arg(long, value_name = "URL", env = "RAUDAL_OBJECT_STORE", hide_env_values = true, help_heading = object_store_flags::HEADING)]
    object_store: Option<StoreUrl>,
    #[command(flatten)]
    object_store_access: ObjectStoreFlags,
    /// Where the cache of records from the object store is kept [default: in the data directory]
    #[arg(long, value_name = "DIR", env = "RAUDAL_REMOTE_CACHE_DIR", help_heading = object_store_flags::HEADING)]
    remote_cache_dir: Option<PathBuf>,
    #[command(flatten)]
    security: SecurityArgs,
    /// Without --acls, start although the cluster has ACLs, and let every client do everything
    #[arg(long, env = "RAUDAL_IGNORE_ACLS", value_parser = clap::builder::BoolishValueParser::new(), help_heading = "Security")]
    ignore_acls: bool,
}

/// The value of `--http`, which is `None` for `off`.
#[derive(Clone)]
struct Http(Option<HostPort>);

fn parse_http(text: &str) -> Result<Http, String> {
    Ok(Http(if text == "off" {
        None
    } else {
        Some(parse_host_and_port(text)?)
    }))
}

/// Parses an address that must have a port.
fn parse_host_and_port(text: &str) -> Result<HostPort, String> {
    let address: HostPort = text.parse()?;
    address
        .port
        .map(|_| address)
        .ok_or_else(|| "expected HOST:PORT".to_owned())
}

/// Returns the flag's value, or else the file's. The file is consulted only if neither the flag nor its
/// variable was given, so a flag can override an invalid line.
fn or_file<T>(
    flag: Option<T>,
    file: impl FnOnce() -> Result<Option<T>, ConfigFileError>,
) -> Result<Option<T>, ConfigFileError> {
    if flag.is_some() { Ok(flag) } else { file() }
}

/// Starts logging, builds the node's configuration, and runs the node until it stops.
pub fn run(args: ServeArgs) -> CommandResult {
    logging::start(args.log_format, args.log_level);
    let mut problems = Problems::default();
    let variables = variables::read();
    let file = sources::read(&args, &variables, &mut problems)?;
    let flags = check::given_flags(&args.settings.0);
    let cluster_id = cluster_id::given(&args, &variables);
    let is_controller_only = file.has_roles(Roles::ControllerOnly);
    let listeners = args.listeners.resolve(&file, is_controller_only, &mut problems);
    let mut security = args.security.resolve(&file, &listeners, &mut problems);
    let listens: Vec<_> = listeners.into_iter().map(|listener| listener.listen).collect();
    let node_id = problems.note(or_file(args.node_id.map(NodeId), || file.node_id()));
    let node_id = node_id.flatten().unwrap_or(DEFAULT_NODE_ID);
    let dirs = problems.note(args.dirs.resolve(&file)).unwrap_or_default();
    let membership = peers::resolve(
        args.peers,
        args.cluster_listen,
        node_id,
        &file,
        &listens,
        &mut problems,
    );
    let between_nodes = node_listeners::apply(
        &file,
        &membership,
        &listens,
        &args.security,
        &mut security,
        &mut problems,
    );
    let names = listens.iter().map(|listen| listen.name.clone());
    let names: Vec<_> = names.chain(between_nodes.listener).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let object_store = object_store::resolve(args.object_store, &args.object_store_access, &file);
    let mut node = NodeConfig {
        security,
        is_controller_only,
        is_broker_only: file.has_roles(Roles::BrokerOnly),
        node_id,
        cluster_id,
        rack: args.rack.or_else(|| file.rack()),
        data_dir: dirs.metadata,
        log_dirs: dirs.replicas,
        peers: membership.peers,
        may_ignore_acls: args.ignore_acls,
        fsync: args.fsync,
        append_io: args.append_io,
        object_store: problems.note(object_store).flatten(),
        remote_cache_dir: args.remote_cache_dir,
        settings: file.settings.clone(),
        startup_settings: check::startup_settings(&file, &flags, &listens, &names),
        ..Default::default()
    };
    node.apply_cluster_defaults();
    let host = HostConfig {
        listens,
        cluster_protection: between_nodes.protection,
        cluster_listen: membership.cluster_listen,
        shards: is_controller_only.then_some(1).or(args.shards),
        cpus: args.cpus.map(|cpus| cpus.0),
        is_in_container: args.kafka_env,
        io: args.io,
        http_hosts: args.http_hosts.into_iter().map(|name| name.host).collect(),
        http_is_given: args.http.is_some(),
        http: args.http.map_or_else(|| parse_http(DEFAULT_HTTP), Ok)?.0,
    };
    cluster_secret::warn_if_readable_by_all(&args.security.cluster_secret_file);
    sources::warn_of_ignored(&file, args.config.as_deref(), &names);
    if args.check {
        return check::run(&node, &host, &file, &flags, problems);
    }
    problems.into_result()?;
    daemon::serve(node, host).map_err(|error| args.log_format.fatal(error.into()))
}
