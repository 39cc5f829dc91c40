//! Runs the work of a backup command on several threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use super::Result;
use crate::client::Cluster;

/// How many partitions are handled at once. Each holds one segment in memory.
pub(super) const WORKERS: usize = 8;

/// Returns the result of `work` for each item, in order. Each of `workers` is the state of one thread. After an error, no
/// further item is begun.
pub(super) fn in_parallel<W: Send, T: Sync, R: Send>(
    workers: Vec<W>,
    items: &[T],
    work: impl Fn(&mut W, &T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let next = AtomicUsize::new(0);
    let run = &|mut worker: W| {
        let mut results = Vec::new();
        loop {
            let position = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(position) else {
                return results;
            };
            let result = work(&mut worker, item).inspect_err(|_| next.store(items.len(), Ordering::Relaxed));
            results.push((position, result));
        }
    };
    let mut results: Vec<_> = thread::scope(|scope| {
        let threads = Vec::from_iter((workers.into_iter()).map(|worker| scope.spawn(move || run(worker))));
        let results = threads
            .into_iter()
            .map(|thread| thread.join().expect("a worker has panicked"));
        results.flatten().collect()
    });
    results.sort_by_key(|(position, _)| *position);
    results.into_iter().map(|(_, result)| result).collect()
}

/// Works like [`in_parallel`], and gives each thread a client of its own.
pub(super) fn with_clients<T: Sync, R: Send>(
    cluster: &Cluster,
    items: &[T],
    work: impl Fn(&mut Cluster, &T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let clients = (0..WORKERS.min(items.len())).map(|_| Ok(cluster.connect_again()?));
    in_parallel(clients.collect::<Result<_>>()?, items, work)
}

/// Runs `work`, and meanwhile calls `tick` on another thread after each `interval`.
pub fn repeating<T>(interval: Duration, mut tick: impl FnMut() + Send, work: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        let (_stop_on_drop, stopped) = mpsc::channel::<()>();
        scope.spawn(move || {
            while stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                tick();
            }
        });
        work()
    })
}
