//! The system calls that the generator needs for clocks, resource limits and CPU pinning.

use std::io;

use rustix::process::Resource;
use rustix::time::{ClockId, Timespec, clock_gettime};

use super::{BenchError, Result, cannot};
use crate::runtime::limits::raise_soft_limit;

pub const NS_PER_S: u64 = 1_000_000_000;

/// Returns the time on the monotonic clock, which the pacing timer also uses.
pub fn now_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * NS_PER_S + now.tv_nsec as u64
}

/// Returns the CPU time of the calling thread.
pub fn thread_cpu_ns() -> u64 {
    let used = clock_gettime(ClockId::ThreadCPUTime);
    used.tv_sec as u64 * NS_PER_S + used.tv_nsec as u64
}

pub fn wall_clock_ms() -> i64 {
    let now = clock_gettime(ClockId::Realtime);
    now.tv_sec * 1000 + now.tv_nsec / 1_000_000
}

pub fn timespec(ns: u64) -> Timespec {
    Timespec {
        tv_sec: (ns / NS_PER_S) as i64,
        tv_nsec: (ns % NS_PER_S) as i64,
    }
}

/// Returns the user and system CPU time of a process, or of this process if `pid` is 0. The time covers every thread,
/// including those that have ended and io_uring's kernel workers.
pub fn process_cpu_s(pid: i32) -> Result<f64> {
    let mut clock = 0;
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: both calls only write through a pointer to a live local of the type that they expect.
    let failure = unsafe {
        match libc::clock_getcpuclockid(pid, &mut clock) {
            0 => (libc::clock_gettime(clock, &mut time) != 0).then(io::Error::last_os_error),
            errno => Some(io::Error::from_raw_os_error(errno)),
        }
    };
    match failure {
        Some(error) => Err(cannot("read the CPU time of --broker-pid")(error)),
        None => Ok(time.tv_sec as f64 + time.tv_nsec as f64 / 1e9),
    }
}

/// Raises the soft limit on open files, and fails early if `connections` would not fit under it.
pub fn allow_connections(connections: u64) -> Result<()> {
    const OTHER_FILES: u64 = 64;
    let files = raise_soft_limit(Resource::Nofile);
    if files < connections + OTHER_FILES {
        let problem = format!("{connections} connections do not fit under the limit of {files} open files");
        return Err(BenchError::Settings(problem));
    }
    Ok(())
}

pub fn pin_this_thread(cpu: usize) -> Result<()> {
    core_affinity::set_for_current(core_affinity::CoreId { id: cpu })
        .then_some(())
        .ok_or_else(|| BenchError::Settings(format!("CPU {cpu} is not available to this process")))
}
