//! Runs a node on this Linux host: checks it, takes its ports and directory, and starts the threads.

mod certificates;
mod descriptors;
mod exposure;
pub mod http;
mod http_config;
mod ports;

use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};

pub use certificates::load_certificate;
pub use ports::{HostPort, Listen};

use crate::broker::node::{self, ShardSeed, StopOnDrop};
use crate::config::NodeConfig;
use crate::protocol::ids::BrokerId;
use crate::runtime::host_error::{HostError, failed_to, retry_while_in_use};
use crate::runtime::uring::{self, Uring};
use crate::runtime::{limits, notify};
use crate::storage::lock;

pub struct HostConfig {
    /// One for each door of the node's policy.
    pub listens: Vec<Listen>,
    /// Where other nodes connect. A standalone node has no such port.
    pub cluster_listen: Option<HostPort>,
    /// Whether the properties file asks for TLS or SASL between brokers.
    pub file_protects_cluster: bool,
    /// Left out, one for each CPU.
    pub shards: Option<u16>,
    /// Left out, all that this process may use.
    pub cpus: Option<Vec<usize>>,
    pub http: Option<HostPort>,
    /// Whether the operator chose the HTTP address. If the default one is taken, the node does without.
    pub http_is_given: bool,
    /// Further names that the dashboard answers to.
    pub http_hosts: Vec<String>,
}

enum Event {
    Ready,
    Stopped(Result<(), HostError>),
    Signal,
}

/// Serves until SIGTERM or SIGINT, and returns when all is synced.
pub fn serve(mut config: NodeConfig, host: HostConfig) -> Result<(), HostError> {
    // A shard that has panicked must not leave the others serving half a node.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::abort();
    }));

    let cores = limits::shard_cpus(host.cpus.clone(), host.shards)?;
    let http = host.http.as_ref().filter(|_| host.http_is_given);
    ports::check_overlaps(
        &host.listens,
        cores.len(),
        [("--http", http), ("the cluster port", host.cluster_listen.as_ref())],
    )?;
    if let Some(address) = &host.cluster_listen {
        exposure::check_cluster_port(
            &config.security,
            host.file_protects_cluster,
            address.resolve("the cluster address")?,
        )?;
    }
    limits::check_io_uring(cores.len())?;
    descriptors::share_descriptors(&mut config, cores.len())?;
    let (events_to, events) = flume::bounded(2 * cores.len() + 2);
    forward_signals(events_to.clone()).map_err(failed_to("watch for signals"))?;
    let (data_dir, _lock) = lock::lock(&config.data_dir)?;
    lock::check_no_unfinished_import(&data_dir)?;
    config.data_dir = data_dir;
    let listeners = open_doors(&mut config, &host.listens, cores.len())?;
    let advertised = config.advertised.clone();
    let addresses = config.advertised[&host.listens[0].name].clone();
    certificates::watch(&config.security).map_err(failed_to("start the certificates' thread"))?;
    let mut cluster_listener = None;
    if let Some(address) = &host.cluster_listen {
        let (listener, reachable) = ports::bind_cluster(address, &addresses[0].host)?;
        config.cluster_address = Some(config.peers.get(&config.node_id).cloned().unwrap_or(reachable));
        cluster_listener = Some(listener);
    }

    let node_id = config.node_id;
    let version = env!("CARGO_PKG_VERSION");
    let NodeConfig { data_dir, fsync, append_io, .. } = &config;
    tracing::info!(version, node_id = node_id.0, data_dir = %data_dir.display(), ?fsync, ?append_io, "starting");
    notify::report_state(notify::STARTING);
    let (seeds, stopper) = node::plan::<Uring>(config, addresses);
    let is_ready = Arc::new(AtomicBool::new(false));
    http_config::serve_http(&host, (&seeds, &cores), &listeners[0], is_ready.clone())?;
    for ((seed, listeners), &core) in seeds.into_iter().zip(listeners).zip(&cores) {
        let shard = seed.id.0;
        let broker_id = BrokerId::of(node_id, seed.id).0;
        for (place, (socket, Listen { name, .. })) in listeners.iter().zip(&host.listens).enumerate() {
            let port = socket.local_addr().map_err(failed_to("read a port"))?.port();
            let advertised = &advertised[name][usize::from(shard)];
            let message = if place == 0 { "shard listening" } else { "shard also listening" };
            tracing::info!(shard, core, broker_id, port, %advertised, listener = %name, "{message}");
        }
        let events = events_to.clone();
        let listeners = (listeners, cluster_listener.take());
        let thread = std::thread::Builder::new().name(format!("shard-{shard}"));
        let run = move || drop(events.send(Event::Stopped(run_shard(seed, listeners, core, events.clone()))));
        thread.spawn(run).map_err(failed_to("start a shard's thread"))?;
    }
    supervise(&events, cores.len(), stopper, &is_ready)
}

/// Says when the node is ready, stops it at a signal or at any shard's end, and waits for all its shards.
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
                (running, stopper, outcome) = (running - 1, None, outcome.and(stopped))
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

/// Gives each shard's sockets, in the order of `listens`, and notes what each listener advertises.
fn open_doors(
    config: &mut NodeConfig,
    listens: &[Listen],
    shards: usize,
) -> Result<Vec<Vec<TcpListener>>, HostError> {
    let mut by_shard: Vec<_> = (0..shards).map(|_| Vec::new()).collect();
    for (listen, door) in listens.iter().zip(&config.security.listeners) {
        let (sockets, addresses) = listen.bind(shards, &config.settings, listens)?;
        exposure::check_door(door, sockets[0].local_addr().map_err(failed_to("read a port"))?);
        by_shard.iter_mut().zip(sockets).for_each(|(own, socket)| own.push(socket));
        config.advertised.insert(door.name.clone(), addresses);
    }
    Ok(by_shard)
}

fn run_shard(
    seed: ShardSeed<Uring>,
    (listeners, cluster_listener): (Vec<TcpListener>, Option<TcpListener>),
    core: usize,
    events: flume::Sender<Event>,
) -> Result<(), HostError> {
    if !core_affinity::set_for_current(core_affinity::CoreId { id: core }) {
        return Err(HostError(format!(
            "cannot pin shard {} to CPU {core}; choose others with --cpus",
            seed.id
        )));
    }
    let run = async move || {
        let listeners = listeners
            .into_iter()
            .map(uring::TcpListener::new)
            .collect::<io::Result<_>>()
            .map_err(failed_to("listen"))?;
        let cluster_listener =
            cluster_listener.map(uring::TcpListener::new).transpose().map_err(failed_to("listen"))?;
        let on_ready = || drop(events.send(Event::Ready));
        seed.run(listeners, cluster_listener, on_ready).await.map_err(|error| HostError(error.to_string()))
    };
    uring::run(run).map_err(limits::explain_ring_failure)?
}

fn forward_signals(events: flume::Sender<Event>) -> io::Result<()> {
    // A write past `ulimit -f` should fail like any other, and not end the process.
    signal_hook::flag::register(SIGXFSZ, Arc::default())?;
    // A closed terminal, log rotation and reload scripts send the last three, and none of them means to stop the node.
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
    std::thread::Builder::new().name("signals".to_owned()).spawn(forward).map(drop)
}
