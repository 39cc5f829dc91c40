//! What the integration tests share: the binary as a child process, and a bare protocol client.

mod batches;
mod classic_member;
mod cluster;
mod commands;
mod connection;
mod consumer_member;
mod doctor;
mod groups;
mod harm;
mod http;
mod kafka_dir;
mod keyed;
mod life;
mod links;
mod node;
mod partition;
mod process;
mod replicas;
mod restrictions;
mod security;
mod settings;
mod topics;
mod transactions;

use std::time::{Duration, Instant};

pub use batches::*;
pub use classic_member::*;
pub use cluster::*;
pub use connection::*;
pub use consumer_member::*;
pub use doctor::*;
pub use groups::*;
pub use harm::*;
pub use http::*;
pub use kafka_dir::*;
pub use keyed::*;
pub use life::*;
pub use links::*;
pub use node::*;
pub use partition::*;
pub use process::*;
pub use replicas::*;
pub use restrictions::*;
pub use security::*;
pub use settings::*;
pub use topics::*;
pub use transactions::*;

/// How long anything may take before its test fails. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// A long poll that outlasts [`PATIENCE`], so a reply to it shows that something ended it early.
pub const FOREVER_MS: i32 = 600_000;
pub const MIB: usize = 1 << 20;

/// Polls until `probe` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A directory on the build's disk. `/tmp` is often in memory, where nothing is ever cold.
pub fn temp_dir() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}
