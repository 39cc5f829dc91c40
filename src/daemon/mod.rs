//! Runs a node as a Linux process. It checks the host, locks the data directory, binds the ports and starts the
//! threads.

mod certificates;
mod descriptors;
mod exposure;
pub mod http;
mod http_config;
mod name_template;
mod ports;
mod token_keys;

use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};

pub use exposure::ClusterProtection;
pub use name_template::NameTemplate;
pub use ports::{HostPort, Listen};

use crate::broker::node::{self, ShardLauncher, StopOnDrop};
use crate::config::{Address, NodeConfig};
use crate::metadata::check_data_dirs;
use crate::protocol::ids::BrokerId;
use crate::runtime::host_error::{HostError, failed_to, retry_while_in_use};
use crate::runtime::io_mode::IoMode;
use crate::runtime::linux::{self, Linux};
use crate::runtime::object_store::{StoreClient, StoreConfig};
use crate::runtime::{limits, notify};
use crate::storage::{dirs, lock};

/// The options that concern the host, and so are not part of the `NodeConfig`.
pub struct HostConfig {
    /// The address of each listener, in the same order as `NodeConfig::security.listeners`.
    pub listens: Vec<Listen>,
    /// The address of the cluster port, to which other nodes connect. A standalone node has none.
    pub cluster_listen: Option<HostPort>,
    pub cluster_protection: ClusterProtection,
    /// The number of shards. `None` means one for each CPU.
    pub shards: Option<u16>,
    /// The CPUs to pin the shards to. `None` means all that this process may use, or no pinning if they are shared.
    pub cpus: Option<Vec<usize>>,
    /// Whether the node runs as the image does, on a host that probably has other containers.
    pub is_in_container: bool,
    /// How the shards do their disk I/O.
    pub io: IoMode,
    /// The address for probes, metrics and the dashboard. `None` turns HTTP off.
    pub http: Option<HostPort>,
    /// Whether the operator chose the HTTP address. If not, and the default one is taken, the node runs without HTTP.
    pub http_is_given: bool,
    /// Additional host names that the HTTP server accepts in a `Host` header.
    pub http_hosts: Vec<String>,
}

/// A message to the main thread.
enum Event {
    /// A shard has begun to serve.
    Ready,
    /// A shard has ended.
    Stopped(Result<(), HostError>),
    /// The process has received SIGTERM or SIGINT.
    Signal,
}

/// The listening sockets of one shard.
struct ShardSockets {
    /// One socket for each listener on which the shard accepts connections.
    clients: Vec<TcpListener>,
    /// The cluster port, which only shard 0 has.
    cluster: Option<TcpListener>,
}

/// Runs the node until SIGTERM or SIGINT arrives or a shard fails, and returns when every shard has ended. A shard that
/// stops normally syncs and closes its logs first.
pub fn serve(mut config: NodeConfig, mut host: HostConfig) -> Result<(), HostError> {
    abort_on_panic();
    let cores = limits::shard_cpus(host.cpus.clone(), host.shards, host.is_in_container)?;
    let problems = port_problems(&config, &host, cores.len());
    if !problems.is_empty() {
        let lines: Vec<_> = problems.into_iter().map(|problem| problem.0).collect();
        return Err(HostError(lines.join("\n")));
    }
    host.io.check()?;
    descriptors::share_descriptors(&mut config, cores.len())?;
    // The channel has room for each shard's `Ready` and `Stopped`, and for two signals.
    let (events_to, events) = flume::bounded(2 * cores.len() + 2);
    forward_signals(events_to.clone()).map_err(failed_to("watch for signals"))?;
    dirs::survey(&mut config)?;
    if config.all_dirs().len() > 1 {
        // A directory of another node is refused before a new cluster is founded in an empty one beside it.
        check_data_dirs(&config).map_err(|error| HostError(error.to_string()))?;
    }
    let _locks = dirs::lock_all(&mut config)?;
    linux::separate_directories(&config.all_dirs());
    host.io = host.io.for_data_dirs(config.all_dirs().len());
    let (listeners, ports) = bind_listeners(&mut config, &host.listens, cores.len())?;
    let addresses = match host.listens.first() {
        Some(first) => config.advertised[&first.name].clone(),
        // A node that is only a controller runs one shard, which has no address.
        None => vec![Address::default()],
    };
    certificates::watch(&config.security).map_err(failed_to("start the certificates' thread"))?;
    token_keys::watch(&config.security)?;
    let mut cluster_listener = bind_cluster_port(&mut config, &host, &addresses[0].host)?;

    announce_start(&config, host.io);
    if cores.contains(&None) {
        tracing::info!(
            "the shards are not pinned, since they leave CPUs to other containers; --cpus pins them"
        );
    }
    let http_listener = http_config::bind_http(&mut config, &host)?;
    let object_store = config.object_store.as_ref().map(start_object_store).transpose()?;
    let (mut launchers, stopper) = node::prepare_shards::<Linux>(config, addresses);
    for launcher in &mut launchers {
        launcher.object_store = object_store.clone();
    }
    let is_ready = Arc::new(AtomicBool::new(false));
    if let Some(listener) = http_listener {
        http_config::serve_http(
            listener,
            &host,
            &launchers,
            &cores,
            &listeners[0],
            is_ready.clone(),
        )?;
    }
    for ((launcher, clients), &core) in launchers.into_iter().zip(listeners).zip(&cores) {
        log_listeners(&launcher, &ports, &host.listens, core);
        let sockets = ShardSockets {
            clients,
            cluster: cluster_listener.take(),
        };
        spawn_shard(launcher, sockets, core, host.io, events_to.clone())?;
    }
    supervise(&events, cores.len(), stopper, &is_ready)
}

/// Makes those of the checks of [`serve`] that bind no listener and write no file, and returns every problem.
pub fn check(config: &NodeConfig, host: &HostConfig) -> Vec<HostError> {
    let cores = limits::shard_cpus(host.cpus.clone(), host.shards, host.is_in_container);
    let shards = cores.as_ref().map_or(1, Vec::len);
    let mut problems = Vec::from_iter(cores.err());
    problems.extend(port_problems(config, host, shards));
    problems.extend(host.listens.iter().flat_map(Listen::problems));
    for (user, address) in [
        ("--http", &host.http),
        ("the cluster address", &host.cluster_listen),
    ] {
        problems.extend(
            address
                .as_ref()
                .and_then(|address| address.check_local(user).err()),
        );
    }
    problems.extend(certificates::date_problems(&config.security));
    problems.extend(
        config
            .object_store
            .as_ref()
            .and_then(|store| StoreClient::start(store).err()),
    );
    problems.extend(lock::check_no_unfinished_import(&config.data_dir).err());
    problems
}

/// Starts the object store's threads. A store that is out of reach does not stop the node, which can serve without it.
fn start_object_store(config: &StoreConfig) -> Result<StoreClient, HostError> {
    if let Err(error) = config.url.create_directory() {
        tracing::warn!("{error}");
    }
    StoreClient::start(config)
}

/// Makes a panic on any thread end the process. Otherwise the remaining shards would go on serving half a node.
fn abort_on_panic() {
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::abort();
    }));
}

/// Returns a problem for each two ports that overlap, and one if the cluster port lacks the protection that it needs.
fn port_problems(config: &NodeConfig, host: &HostConfig, shards: usize) -> Vec<HostError> {
    let http = host.http.as_ref().filter(|_| host.http_is_given);
    let mut problems = ports::overlaps(&host.listens, shards, http, host.cluster_listen.as_ref());
    if let Some(address) = &host.cluster_listen {
        let checked = address.resolve("the cluster address").and_then(|address| {
            exposure::check_cluster_port(&config.security, host.cluster_protection, address)
        });
        problems.extend(checked.err());
    }
    problems
}

/// Binds the cluster port if the node has one, and stores in `config` the address at which other nodes reach it.
fn bind_cluster_port(
    config: &mut NodeConfig,
    host: &HostConfig,
    advertised_host: &str,
) -> Result<Option<TcpListener>, HostError> {
    let Some(address) = &host.cluster_listen else {
        return Ok(None);
    };
    let (listener, reachable) = ports::bind_cluster(address, advertised_host)?;
    config.cluster_address = Some(config.peers.get(&config.node_id).cloned().unwrap_or(reachable));
    Ok(Some(listener))
}

/// Tells the log and the service manager that the node is starting.
fn announce_start(config: &NodeConfig, io: IoMode) {
    let version = env!("CARGO_PKG_VERSION");
    let NodeConfig {
        node_id,
        data_dir,
        fsync,
        append_io,
        ..
    } = config;
    tracing::info!(version, node_id = node_id.0, data_dir = %data_dir.display(), ?fsync, ?append_io, ?io, "starting");
    notify::report_state(notify::STARTING);
}

/// Logs the port and the advertised address of each of a shard's listeners.
fn log_listeners(launcher: &ShardLauncher<Linux>, ports: &Ports, listens: &[Listen], core: Option<usize>) {
    let shard = launcher.id.0;
    let broker_id = BrokerId::of(launcher.config.node_id, launcher.id).0;
    for (index, (ports, Listen { name, .. })) in ports.iter().zip(listens).enumerate() {
        let port = ports[usize::from(shard)];
        let advertised = &launcher.config.advertised[name][usize::from(shard)];
        let message = if index == 0 {
            "shard listening"
        } else {
            "shard also listening"
        };
        tracing::info!(shard, core, broker_id, port, %advertised, listener = %name, "{message}");
    }
}

/// Starts a shard's thread, which sends `events` a message when the shard is ready and another when it has ended.
fn spawn_shard(
    launcher: ShardLauncher<Linux>,
    sockets: ShardSockets,
    core: Option<usize>,
    io_mode: IoMode,
    events: flume::Sender<Event>,
) -> Result<(), HostError> {
    let thread = std::thread::Builder::new().name(format!("shard-{}", launcher.id.0));
    let run = move || {
        let outcome = run_shard(launcher, sockets, core, io_mode, events.clone());
        drop(events.send(Event::Stopped(outcome)));
    };
    thread
        .spawn(run)
        .map(drop)
        .map_err(failed_to("start a shard's thread"))
}

/// Waits until every shard has ended, and returns the first error. Meanwhile it announces when all shards are ready. At
/// a signal, or when any shard ends, it stops the node by dropping `stopper`.
fn supervise(
    events: &flume::Receiver<Event>,
    shards: usize,
    stopper: StopOnDrop,
    is_ready: &AtomicBool,
) -> Result<(), HostError> {
    let mut stopper = Some(stopper);
    let mut starting = shards;
    let mut running = shards;
    let mut outcome = Ok(());
    while running > 0 {
        match events.recv().map_err(failed_to("hear from the shards"))? {
            Event::Ready => starting -= 1,
            Event::Signal if stopper.take().is_some() => {
                tracing::info!("stopping");
                notify::report_state(notify::STOPPING);
            }
            Event::Signal => tracing::info!("still draining and syncing; only SIGKILL cuts that short"),
            Event::Stopped(stopped) => {
                running -= 1;
                stopper = None;
                outcome = outcome.and(stopped);
            }
        }
        let ready_now = starting == 0 && stopper.is_some();
        if !is_ready.swap(ready_now, Ordering::Relaxed) && ready_now {
            tracing::info!("ready");
            notify::report_state(notify::READY);
        }
    }
    outcome
}

/// The bound ports, by listener and then by shard.
type Ports = Vec<Vec<u16>>;

/// Binds every listener, and stores the advertised addresses in `config`. Returns each shard's sockets, in the order of
/// `listens`, and the ports. Only shard 0 has a socket for a shared port.
fn bind_listeners(
    config: &mut NodeConfig,
    listens: &[Listen],
    shards: usize,
) -> Result<(Vec<Vec<TcpListener>>, Ports), HostError> {
    let mut by_shard: Vec<_> = (0..shards).map(|_| Vec::new()).collect();
    let mut ports = Vec::new();
    for (listen, listener) in listens.iter().zip(&config.security.listeners) {
        let bound = listen.bind(shards, config, listens)?;
        exposure::check_listener(
            listener,
            bound.sockets[0].local_addr().map_err(failed_to("read a port"))?,
        );
        if listen.is_shared() {
            exposure::check_names_certified(listener, &bound.advertised);
            config.shared_ports.insert(listener.name.clone());
        }
        by_shard
            .iter_mut()
            .zip(bound.sockets)
            .for_each(|(own, socket)| own.push(socket));
        config.advertised.insert(listener.name.clone(), bound.advertised);
        ports.push(bound.ports);
    }
    Ok((by_shard, ports))
}

/// Pins the current thread to `core` if there is one, and runs a shard on the thread until the shard stops.
fn run_shard(
    launcher: ShardLauncher<Linux>,
    sockets: ShardSockets,
    core: Option<usize>,
    io_mode: IoMode,
    events: flume::Sender<Event>,
) -> Result<(), HostError> {
    if let Some(core) = core
        && !core_affinity::set_for_current(core_affinity::CoreId { id: core })
    {
        // The process may use this CPU, so it is the call that the host forbids. Pinning only saves time.
        tracing::warn!(
            "cannot pin shard {} to CPU {core}, so the kernel places it",
            launcher.id
        );
    }
    let run = async move || {
        let listeners = sockets
            .clients
            .into_iter()
            .map(linux::TcpListener::new)
            .collect::<io::Result<_>>()
            .map_err(failed_to("listen"))?;
        let cluster_listener = sockets
            .cluster
            .map(linux::TcpListener::new)
            .transpose()
            .map_err(failed_to("listen"))?;
        let on_ready = || drop(events.send(Event::Ready));
        launcher
            .run(listeners, cluster_listener, on_ready)
            .await
            .map_err(|error| HostError(error.to_string()))
    };
    io_mode
        .set_up()?
        .run(run)
        .map_err(failed_to("run a shard's event loop"))?
}

/// Starts a thread that turns SIGTERM and SIGINT into events. It also keeps SIGXFSZ, SIGHUP, SIGUSR1 and SIGUSR2 from
/// killing the process.
fn forward_signals(events: flume::Sender<Event>) -> io::Result<()> {
    // A write past `ulimit -f` should fail like any other, and not end the process.
    signal_hook::flag::register(SIGXFSZ, Arc::default())?;
    // A closed terminal, log rotation and reload scripts send SIGHUP, SIGUSR1 or SIGUSR2. By default those would kill
    // the process, which none of the senders intends.
    let mut signals = signal_hook::iterator::Signals::new([SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2])?;
    let forward = move || {
        for signal in signals.forever() {
            if ![SIGTERM, SIGINT].contains(&signal) {
                let name = signal_hook::low_level::signal_name(signal).unwrap_or_default();
                tracing::info!(
                    "ignoring {name}; certificates are read again without it, and SIGTERM stops the node"
                );
            } else if events.send(Event::Signal).is_err() {
                return;
            }
        }
    };
    std::thread::Builder::new()
        .name("signals".to_owned())
        .spawn(forward)
        .map(drop)
}
