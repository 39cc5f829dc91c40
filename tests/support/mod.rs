//! The helpers that the integration tests share: the binary as a child process, and a raw Kafka protocol client.

mod backups;
mod batches;
mod classic_member;
mod cleanup;
mod cluster;
mod commands;
mod connection;
mod consumer_member;
mod damage;
mod data_dirs;
mod doctor;
mod groups;
mod http;
mod kafka_dir;
mod keyed;
mod links;
mod node;
mod partition;
mod process;
mod replicas;
mod restrictions;
mod security;
mod settings;
mod share_consumer;
mod share_member;
mod tokens;
mod topics;
mod transactions;
mod uploaded;

use std::time::{Duration, Instant};

pub use backups::*;
pub use batches::*;
pub use classic_member::*;
pub use cleanup::*;
pub use cluster::*;
pub use connection::*;
pub use consumer_member::*;
pub use damage::*;
pub use data_dirs::*;
pub use doctor::*;
pub use groups::*;
pub use http::*;
pub use kafka_dir::*;
pub use keyed::*;
pub use links::*;
pub use node::*;
pub use partition::*;
pub use process::*;
pub use replicas::*;
pub use restrictions::*;
pub use security::*;
pub use settings::*;
pub use share_consumer::*;
pub use share_member::*;
pub use tokens::*;
pub use topics::*;
pub use transactions::*;
pub use uploaded::*;

/// The time after which a test stops waiting for anything and fails.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(30);
/// A timeout that is longer than [`TEST_TIMEOUT`]. If a request with this timeout is answered, something other than the
/// timeout ended its wait.
pub const FOREVER_MS: i32 = 600_000;
pub const MIB: usize = 1 << 20;

/// Calls `probe` until it returns a value. Panics with the description `what` after [`TEST_TIMEOUT`].
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TEST_TIMEOUT;
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Creates a temporary directory on the build's disk. `/tmp` is often in memory, where a read never misses the page
/// cache.
pub fn temp_dir() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}
