//! Makes a thread of the store give way to a shard on the same core, without letting it starve.

use std::io;

/// From Linux 6.12 on, a thread that wakes up takes the CPU at once from one with a longer time slice, and otherwise
/// waits for that slice to end. The default slice is at most 3 ms. Older kernels ignore this.
const SLICE_NS: u64 = 4_000_000;

/// Raises the calling thread's nice value by `niceness`, which sets its share of a busy core. Under `SCHED_BATCH`, it
/// also never interrupts a shard when it wakes up. `SCHED_IDLE` would leave it almost nothing of a busy core.
pub fn yield_to_shards(niceness: i32) -> io::Result<()> {
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: libc::SCHED_BATCH as u32,
        sched_flags: 0,
        sched_nice: rustix::process::nice(niceness)?,
        sched_priority: 0,
        sched_runtime: SLICE_NS,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: The kernel only reads the structure, which is valid for the size that it states.
    match unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
