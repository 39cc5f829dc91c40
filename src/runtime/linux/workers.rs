//! Raises the number of kernel workers that may run a shard's blocking ring operations.
//!
//! The kernel sets that number for a thread from the size of the first ring that the thread creates. glommio's first
//! ring is a probe with one entry. With the resulting single worker, every append, open and sync of the shard would
//! queue behind whichever sync is running, for as long as a second.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io_uring::{IoringRegisterOp, io_uring_register, io_uring_setup};

use super::dir_queues::workers_for_queues;
use super::threads::JobKind;

/// The most workers for one shard, besides those for the queues of several data directories. The kernel starts them only
/// as they are needed.
const MAX_WORKERS: u32 = 32;

/// Creates a bare ring with `entries` submission entries.
fn create_ring(entries: u32) -> io::Result<OwnedFd> {
    // SAFETY: the parameters are all zero, so they refer to no other ring and to no memory.
    Ok(unsafe { io_uring_setup(entries, &mut Default::default()) }?)
}

/// Sets the calling thread's worker limit, and returns the previous limit. A `limit` of 0 changes nothing.
fn exchange_limit(ring: &OwnedFd, limit: u32) -> io::Result<u32> {
    let mut limits = [limit, 0];
    // SAFETY: the call reads and writes two counts: of workers for files, and for sockets.
    unsafe {
        io_uring_register(
            ring,
            IoringRegisterOp::RegisterIowqMaxWorkers,
            limits.as_mut_ptr().cast(),
            2,
        )
    }?;
    Ok(limits[0])
}

/// Raises the calling thread's worker limit. Call this before the thread creates its executor.
pub fn raise_limit() -> io::Result<()> {
    // Before Linux 5.15 the limit cannot be set, so a failure is ignored. Such a kernel takes the limit from the size
    // of this ring, which is the thread's first, and caps it at four workers for each CPU.
    let limit = MAX_WORKERS + workers_for_queues(&JobKind::ALL) as u32;
    let _ = exchange_limit(&create_ring(MAX_WORKERS)?, limit);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::linux::backend::rings_for_test;

    #[test]
    fn a_shard_may_have_many_ring_operations_blocked_at_once() {
        if let Some(executor) = rings_for_test() {
            let read_limit = async || exchange_limit(&create_ring(1).unwrap(), 0).unwrap();
            assert_eq!(executor.run(read_limit).unwrap(), MAX_WORKERS);
        }
    }
}
