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
    install_filter(&mut [
        load(SYSTEM_CALL_OFFSET),
        skip_unless(number as u32, 1),
        answer(libc::SECCOMP_RET_ERRNO | errno as u32),
        answer(libc::SECCOMP_RET_ALLOW),
    ])
}

/// Makes the creation of an IPv6 socket fail as it does on a kernel without IPv6.
pub fn block_ipv6() -> io::Result<()> {
    install_filter(&mut [
        load(SYSTEM_CALL_OFFSET),
        skip_unless(libc::SYS_socket as u32, 3),
        load(FIRST_ARGUMENT_OFFSET),
        skip_unless(libc::AF_INET6 as u32, 1),
        answer(libc::SECCOMP_RET_ERRNO | libc::EAFNOSUPPORT as u32),
        answer(libc::SECCOMP_RET_ALLOW),
    ])
}

const SYSTEM_CALL_OFFSET: usize = std::mem::offset_of!(libc::seccomp_data, nr);
const FIRST_ARGUMENT_OFFSET: usize = std::mem::offset_of!(libc::seccomp_data, args);

fn load(offset: usize) -> libc::sock_filter {
    step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, offset as u32)
}

fn skip_unless(value: u32, skipped_steps: u8) -> libc::sock_filter {
    step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, skipped_steps, value)
}

fn answer(action: u32) -> libc::sock_filter {
    step(libc::BPF_RET | libc::BPF_K, 0, action)
}

fn step(code: u32, jf: u8, k: u32) -> libc::sock_filter {
    libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    }
}

fn install_filter(steps: &mut [libc::sock_filter]) -> io::Result<()> {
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
