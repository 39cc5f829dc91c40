//! Resolves the host names of other nodes, and caches the last answer for each.
//!
//! The system's resolver blocks, for seconds if a name server is down. So each lookup runs on a thread of its own, and
//! outlives the connection attempt that started it. Once a name has been resolved, connections use its cached addresses
//! and never wait for a newer lookup.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::{Linux, side_thread};
use crate::runtime::env::Runtime;
use crate::util::text::printable;

/// A name is looked up again when it is needed at least this long after its last lookup ended.
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// How long a connection waits for a name's first lookup. This is half of `GREETING_TIMEOUT`
/// (`net/internode/greeting.rs`), which must also cover connecting, authenticating and the greeting.
const FIRST_LOOKUP_TIMEOUT: Duration = Duration::from_millis(500);
/// A warning is logged if a name is needed while its lookup has been running for this long.
const SLOW_LOOKUP: Duration = Duration::from_secs(1);
/// The least time between two warnings about slow lookups of one name.
const SLOW_WARNING_PAUSE: Duration = Duration::from_secs(60);
/// The most names in the cache, which allows several for each possible node. Beyond that, the name with the oldest
/// lookup is evicted.
const MAX_NAMES: usize = 4096;
/// The most lookups that run at once. A further name is looked up at a later attempt to connect.
const MAX_LOOKUPS: usize = 64;
/// The most addresses that are kept for one name.
const MAX_ADDRESSES: usize = 64;

/// Resolves `host` with a blocking call, and returns at least one address, with port 0. IPv4 addresses come first,
/// because a listener binds only the first address of its host name, and more clients try IPv4 first.
pub fn look_up(host: &str) -> io::Result<Vec<SocketAddr>> {
    let mut addresses: Vec<_> = (host, 0).to_socket_addrs()?.collect();
    addresses.sort_by_key(SocketAddr::is_ipv6);
    addresses.truncate(MAX_ADDRESSES);
    if addresses.is_empty() {
        Err(io::Error::other("the name has no address"))
    } else {
        Ok(addresses)
    }
}

/// Returns the addresses of `host`, with port 0, without blocking the shard. An IP address needs no lookup.
pub async fn addresses_of(host: &str) -> io::Result<Vec<SocketAddr>> {
    static RESOLVER: LazyLock<Arc<Resolver>> = LazyLock::new(|| Resolver::new(look_up));
    if let Ok(address) = host.parse::<IpAddr>() {
        return Ok(vec![(address, 0).into()]);
    }
    let deadline = Linux::now() + FIRST_LOOKUP_TIMEOUT;
    while Linux::now() < deadline {
        if let Some(answer) = RESOLVER.last_answer(host, Linux::now()) {
            return answer;
        }
        Linux::sleep(Duration::from_millis(2)).await;
    }
    Err(io::Error::other(format!(
        "no name server has answered for {} yet",
        printable(host)
    )))
}

/// The function that resolves a name. Tests replace it.
type LookUp = dyn Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync;

struct Resolver {
    look_up: Box<LookUp>,
    /// The cache. Only new connections and finished lookups take this lock, and nobody holds it during a lookup.
    names: Mutex<HashMap<String, CachedName>>,
}

/// The cached state of one host name.
#[derive(Default)]
struct CachedName {
    /// The addresses from the last lookup that succeeded.
    addresses: Vec<SocketAddr>,
    /// Why the last lookup failed, if it did.
    failure: Option<String>,
    /// When the running lookup began, if there is one.
    looking_up_since: Option<Instant>,
    /// When the last lookup ended.
    looked_up_at: Option<Instant>,
    warned_of_slowness_at: Option<Instant>,
}

impl Resolver {
    fn new(look_up: impl Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            look_up: Box::new(look_up),
            names: Mutex::default(),
        })
    }

    fn names(&self) -> MutexGuard<'_, HashMap<String, CachedName>> {
        self.names.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the cached addresses, or the last error if there are none, or `None` until the name's first lookup has
    /// ended. Starts a new lookup if one is due, and does not wait for it.
    fn last_answer(self: &Arc<Self>, host: &str, now: Instant) -> Option<io::Result<Vec<SocketAddr>>> {
        let mut names = self.names();
        if names.len() >= MAX_NAMES && !names.contains_key(host) {
            let idle = names.iter().filter(|(_, name)| name.looking_up_since.is_none());
            let oldest = idle.min_by_key(|(_, name)| name.looked_up_at)?.0.clone();
            names.remove(&oldest);
        }
        let name = names.entry(host.to_owned()).or_default();
        // Each lookup's thread holds one reference to the resolver, so the reference count tells how many are running.
        let may_start_lookup = Arc::strong_count(self) <= MAX_LOOKUPS;
        if let Some(since) = name.looking_up_since {
            name.warn_if_slow(host, since, now);
        } else if may_start_lookup && name.looked_up_at.is_none_or(|at| now >= at + REFRESH_INTERVAL) {
            name.looking_up_since = Some(now);
            if let Err(error) = self.start_lookup(host.to_owned()) {
                name.finish_lookup(host, Err(error));
            }
        }
        if !name.addresses.is_empty() {
            return Some(Ok(name.addresses.clone()));
        }
        name.failure.clone().map(|failure| Err(io::Error::other(failure)))
    }

    fn start_lookup(self: &Arc<Self>, host: String) -> io::Result<()> {
        let resolver = self.clone();
        let work = move || {
            side_thread::unpin_current_thread();
            let outcome = (resolver.look_up)(&host);
            if let Some(name) = resolver.names().get_mut(&host) {
                name.finish_lookup(&host, outcome);
            }
        };
        std::thread::Builder::new()
            .name("resolver".to_owned())
            .spawn(work)
            .map(drop)
    }
}

impl CachedName {
    /// Stores the outcome of a lookup. A failure keeps the old addresses, and is logged unless it repeats the last one.
    fn finish_lookup(&mut self, host: &str, outcome: io::Result<Vec<SocketAddr>>) {
        self.looking_up_since = None;
        self.looked_up_at = Some(Instant::now());
        let host = printable(host);
        match outcome {
            Ok(addresses) => {
                if self.failure.take().is_some() {
                    tracing::info!("{host} resolves again");
                }
                self.addresses = addresses;
            }
            Err(error) => {
                let failure = format!("cannot resolve {host}: {error}");
                if self.failure.as_ref() != Some(&failure) {
                    let last: Vec<_> = self.addresses.iter().map(SocketAddr::ip).collect();
                    if last.is_empty() {
                        tracing::warn!("{failure}");
                    } else {
                        tracing::warn!("{failure}; going on with its last addresses, {last:?}");
                    }
                }
                self.failure = Some(failure);
            }
        }
    }

    fn warn_if_slow(&mut self, host: &str, since: Instant, now: Instant) {
        let is_due = self
            .warned_of_slowness_at
            .is_none_or(|at| now >= at + SLOW_WARNING_PAUSE);
        if is_due && now >= since + SLOW_LOOKUP {
            self.warned_of_slowness_at = Some(now);
            let host = printable(host);
            tracing::warn!("resolving {host} is slow; check the name servers in /etc/resolv.conf");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(30);
    const OLD: [u8; 4] = [127, 0, 0, 2];
    const NEW: [u8; 4] = [127, 0, 0, 3];

    /// Returns a resolver each of whose lookups lasts until the test sends its outcome.
    fn scripted() -> (Arc<Resolver>, flume::Sender<Option<[u8; 4]>>) {
        let (outcomes, awaited) = flume::unbounded::<Option<[u8; 4]>>();
        let look_up = move |_: &str| {
            awaited
                .recv()
                .ok()
                .flatten()
                .map(|ip| vec![(ip, 0).into()])
                .ok_or(io::Error::other("no reply"))
        };
        (Resolver::new(look_up), outcomes)
    }

    fn lookups(resolver: &Arc<Resolver>) -> usize {
        Arc::strong_count(resolver) - 1
    }

    #[test]
    fn the_last_answer_is_given_at_once_while_a_lookup_is_under_way_and_after_it_fails() {
        let (resolver, outcomes) = scripted();
        let resolve = || {
            let answer = resolver.last_answer("a", Instant::now() + REFRESH_INTERVAL);
            answer.map(|result| result.map_err(|error| error.to_string()))
        };
        let known = |address: [u8; 4]| Some(Ok(vec![SocketAddr::from((address, 0))]));
        assert_eq!(resolve(), None);
        for (outcome, expected) in [
            (None, Some(Err("cannot resolve a: no reply".to_owned()))),
            (Some(OLD), known(OLD)),
            (None, known(OLD)),
            (Some(NEW), known(NEW)),
        ] {
            let is_refreshed = || resolver.names()["a"].looking_up_since.is_none();
            let deadline = Instant::now() + TIMEOUT;
            outcomes.send(outcome).unwrap();
            while !is_refreshed() {
                assert!(Instant::now() < deadline);
                std::thread::yield_now();
            }
            assert_eq!([resolve(), resolve()], [expected.clone(), expected]);
        }
    }

    #[test]
    fn a_name_has_one_lookup_at_a_time_and_lookups_and_names_are_bounded() {
        let (resolver, _outcomes) = scripted();
        for _ in 0..10 {
            assert!(
                resolver
                    .last_answer("a", Instant::now() + REFRESH_INTERVAL)
                    .is_none()
            );
        }
        assert_eq!(lookups(&resolver), 1);
        for number in 0..MAX_NAMES + 10 {
            resolver.last_answer(&number.to_string(), Instant::now());
        }
        assert_eq!(
            (lookups(&resolver), resolver.names().len()),
            (MAX_LOOKUPS, MAX_NAMES)
        );
    }
}
