//! How many kernel workers may run a shard's blocking ring operations.
//!
//! The kernel fixes that number for a thread by the size of the first ring that the thread creates.
//! glommio's first is a probe with one entry. Left at that, every append, open and sync of the shard
//! would queue behind whichever sync is running, for as long as a second.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io_uring::{IoringRegisterOp, io_uring_register, io_uring_setup};

/// The kernel starts them as they are needed.
const MAX_WORKERS: u32 = 32;

pub fn ring(entries: u32) -> io::Result<OwnedFd> {
    // SAFETY: the parameters are all zero, so they refer to no other ring and to no memory.
    Ok(unsafe { io_uring_setup(entries, &mut Default::default()) }?)
}

/// Sets the calling thread's limit unless `limit` is 0, and returns what it was.
fn exchange_limit(ring: &OwnedFd, limit: u32) -> io::Result<u32> {
    let mut limits = [limit, 0];
    // SAFETY: the call reads and writes two counts: of workers for files, and for sockets.
    unsafe {
        io_uring_register(ring, IoringRegisterOp::RegisterIowqMaxWorkers, limits.as_mut_ptr().cast(), 2)
    }?;
    Ok(limits[0])
}

/// Must come before the thread's executor.
pub fn allow() -> io::Result<()> {
    // Before Linux 5.15 the limit cannot be set, and this ring's size gives four workers for each CPU.
    let _ = exchange_limit(&ring(MAX_WORKERS)?, MAX_WORKERS);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shard_may_have_many_ring_operations_blocked_at_once() {
        let limit = crate::runtime::uring::run(async || exchange_limit(&ring(1).unwrap(), 0).unwrap());
        assert_eq!(limit.unwrap(), MAX_WORKERS);
    }
}
