//! Restrictions that a host may put on a process. A test applies them between fork and exec, or through a namespace.

use std::io;
use std::process::Command;

use rustix::process::{Resource, Rlimit, setrlimit};

pub fn limit(resource: Resource, value: u64) -> io::Result<()> {
    Ok(setrlimit(
        resource,
        Rlimit {
            current: Some(value),
            maximum: Some(value),
        },
    )?)
}

/// Returns whether the tests themselves may use io_uring. They may not under `scripts/without-io-uring`.
pub fn host_allows_io_uring() -> bool {
    io_uring::IoUring::new(1).is_ok()
}

/// Makes `io_uring_setup` fail as it does under Docker's default profile.
pub fn block_io_uring() -> io::Result<()> {
    block_call(libc::SYS_io_uring_setup, libc::EPERM)
}

/// Installs a seccomp filter that fails the system call `number` with `errno`.
pub fn block_call(number: libc::c_long, errno: i32) -> io::Result<()> {
    let step = |code: u32, jf, k| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, number as u32),
        step(
            libc::BPF_RET | libc::BPF_K,
            0,
            libc::SECCOMP_RET_ERRNO | errno as u32,
        ),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    };
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: `program` and `steps` outlive the call, and the kernel copies them.
    match unsafe {
        libc::prctl(
            libc::PR_SET_SECCOMP,
            libc::SECCOMP_MODE_FILTER,
            &raw const program,
        )
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Returns a command that runs the shell commands in `setup` and then `command`, in a mount namespace of their own. It
/// needs no root.
pub fn with_mounts(setup: &str, command: &Command) -> Command {
    let mut outer = Command::new("unshare");
    outer.args([
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        &format!("{setup} && exec \"$@\""),
        "sh",
    ]);
    outer.arg(command.get_program()).args(command.get_args());
    for (name, _) in command.get_envs().filter(|(_, value)| value.is_none()) {
        outer.env_remove(name);
    }
    outer
}
