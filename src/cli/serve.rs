//! `raudal serve`: turns flags and variables into a node's configuration.

use std::path::PathBuf;

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use super::Outcome;
use crate::config::{AppendIo, CpuList, Fsync, NodeConfig, Setting, Settings};
use crate::host::{self, HostConfig, HostPort, Listen};
use crate::ids::NodeId;

const DEFAULT_HTTP: &str = "127.0.0.1:8092";
const SET_VARIABLE: &str = "RAUDAL_SET";
/// Kafka's names for what our flags say.
const SAID_BY_FLAG: [(&str, &str); 7] = [
    ("advertised.listeners", "--advertise"),
    ("broker.id", "--node-id"),
    ("broker.rack", "--rack"),
    ("listeners", "--listen"),
    ("log.dir", "--data-dir"),
    ("log.dirs", "--data-dir"),
    ("node.id", "--node-id"),
];

#[derive(Args)]
pub struct ServeArgs {
    /// Where logs and metadata are kept
    #[arg(long, value_name = "DIR", env = "RAUDAL_DATA_DIR", default_value = "./raudal-data")]
    data_dir: PathBuf,
    /// The address of shard 0. With port 0, each shard takes a free port
    #[arg(long, value_name = "HOST:PORT", env = "RAUDAL_LISTEN", default_value = "127.0.0.1:9092", value_parser = with_port)]
    listen: HostPort,
    /// The address of shard 0 that clients are told [default: as --listen]
    #[arg(long, value_name = "HOST[:PORT]", env = "RAUDAL_ADVERTISE")]
    advertise: Option<HostPort>,
    /// How many shards to run, each a broker on a port of its own [default: one for each CPU]
    #[arg(long, value_name = "N", env = "RAUDAL_SHARDS", value_parser = clap::value_parser!(u16).range(1..=1024))]
    shards: Option<u16>,
    /// The CPUs to pin the shards to, such as 0-3,8 [default: all that the process may use]
    #[arg(long, value_name = "LIST", env = "RAUDAL_CPUS")]
    cpus: Option<CpuList>,
    /// The distance from one shard's port to the next
    #[arg(long, value_name = "N", env = "RAUDAL_SHARD_PORT_STEP", default_value_t = 100)]
    shard_port_step: u16,
    /// Where /health and /ready are served [default: 127.0.0.1:8092, if it is free]
    #[arg(long, value_name = "HOST:PORT|off", env = "RAUDAL_HTTP", value_parser = http)]
    http: Option<Http>,
    /// When records are synced, and so what a power cut may take
    #[arg(long, value_enum, env = "RAUDAL_FSYNC", default_value_t)]
    fsync: Fsync,
    /// How appends are written
    #[arg(long, value_enum, env = "RAUDAL_APPEND_IO", default_value_t)]
    append_io: AppendIo,
    /// This node's id. Shard i is the broker with this id + 1000 × i
    #[arg(long, value_name = "N", env = "RAUDAL_NODE_ID", default_value_t = 1, value_parser = clap::value_parser!(u16).range(..=i64::from(NodeId::MAX.0)))]
    node_id: u16,
    /// The rack that this node's brokers report [default: node-<id>]
    #[arg(long, value_name = "NAME", env = "RAUDAL_RACK")]
    rack: Option<String>,
    #[command(flatten)]
    settings: SettingArgs,
}

#[derive(Clone)]
struct Http(Option<HostPort>);

fn http(text: &str) -> Result<Http, String> {
    Ok(Http(if text == "off" { None } else { Some(with_port(text)?) }))
}

fn with_port(text: &str) -> Result<HostPort, String> {
    let address: HostPort = text.parse()?;
    address.port.map(|_| address).ok_or_else(|| "expected HOST:PORT".to_owned())
}

/// `--set`, and a flag for each setting that declares one. The pairs are in rising precedence.
struct SettingArgs(Vec<(String, String)>);

fn pair(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or_else(|| format!("expected KEY=VALUE, not '{text}'"))?;
    Ok((name.trim().to_owned(), value.to_owned()))
}

fn named_flags() -> impl Iterator<Item = (&'static Setting, &'static str)> {
    Settings::ALL.iter().filter_map(|setting| Some((setting, setting.flag?)))
}

impl Args for SettingArgs {
    fn augment_args(command: Command) -> Command {
        let help = format!(
            "A broker setting by Kafka's name; may be repeated [env: {SET_VARIABLE}, separated by commas or spaces]"
        );
        let set = Arg::new("set")
            .long("set")
            .value_name("KEY=VALUE")
            .action(ArgAction::Append)
            .value_parser(pair)
            .help(help);
        let flags = named_flags().map(|(setting, flag)| {
            Arg::new(flag)
                .long(flag)
                .value_name("VALUE")
                .allow_negative_numbers(true)
                .env(format!("RAUDAL_{}", flag.to_uppercase().replace('-', "_")))
                .help(format!(
                    "{} [{}, default: {}]",
                    setting.help,
                    setting.name,
                    setting.show(setting.default)
                ))
        });
        command.next_help_heading("Settings").arg(set).args(flags)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for SettingArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let named = |source| {
            named_flags().filter(move |(_, flag)| matches.value_source(flag) == Some(source)).filter_map(
                |(setting, flag)| Some((setting.name.to_owned(), matches.get_one::<String>(flag)?.clone())),
            )
        };
        // clap would drop the whole variable as soon as one `--set` is given.
        let variable = std::env::var_os(SET_VARIABLE).unwrap_or_default().to_string_lossy().replace(',', " ");
        let invalid = |reason| {
            clap::Error::raw(clap::error::ErrorKind::InvalidValue, format!("{SET_VARIABLE}: {reason}"))
        };
        let mut pairs: Vec<_> =
            variable.split_whitespace().map(pair).collect::<Result<_, _>>().map_err(invalid)?;
        pairs.extend(named(ValueSource::EnvVariable));
        pairs.extend(matches.get_many("set").into_iter().flatten().cloned());
        pairs.extend(named(ValueSource::CommandLine));
        Ok(Self(pairs))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|updated| self.0.extend(updated.0))
    }
}

pub fn run(args: ServeArgs) -> Outcome {
    let mut settings = Settings::default();
    for (name, value) in &args.settings.0 {
        if let Some((_, flag)) = SAID_BY_FLAG.iter().find(|(kafka_name, _)| kafka_name == name) {
            return Err(format!("use {flag} in place of the setting {name}").into());
        }
        settings.set(name, value)?;
    }
    let ServeArgs { data_dir, fsync, append_io, rack, .. } = args;
    let node = NodeConfig {
        node_id: NodeId(args.node_id),
        rack,
        data_dir,
        fsync,
        append_io,
        settings,
        ..Default::default()
    };
    let host = HostConfig {
        listen: Listen { address: args.listen, advertise: args.advertise, port_step: args.shard_port_step },
        shards: args.shards,
        cpus: args.cpus.map(|cpus| cpus.0),
        http_is_given: args.http.is_some(),
        http: args.http.map_or_else(|| http(DEFAULT_HTTP), Ok)?.0,
    };
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    Ok(host::serve(node, host)?)
}
