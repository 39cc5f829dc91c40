//! The error that stops a node from starting on its host, and a retry for resources that are still in use.

use std::io;
use std::time::{Duration, Instant};

/// A reason why the node cannot run, worded for its operator.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct HostError(pub String);

/// Returns a function for `map_err` that turns an error into the message "cannot `doing`: error".
pub fn failed_to<E: std::fmt::Display>(doing: impl std::fmt::Display) -> impl FnOnce(E) -> HostError {
    move |error| HostError(format!("cannot {doing}: {error}"))
}

/// Repeats `attempt` for up to two seconds while it fails with the error kind `in_use`. After `kill -9`, the dead
/// process's io_uring rings can hold its data directory's lock and its ports for a moment, which would make an
/// immediate restart fail.
pub fn retry_while_in_use<T>(
    in_use: io::ErrorKind,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let deadline = Instant::now() + Duration::from_secs(2);
    loop {
        match attempt() {
            Err(error) if error.kind() == in_use && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(5))
            }
            outcome => return outcome,
        }
    }
}
