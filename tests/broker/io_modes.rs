//! `--io`, and hosts that do not allow io_uring. These tests pass whether or not their own host allows it.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::process::Resource;

use crate::support::*;

const WARNING: &str = "WARN using threads for disk I/O";

/// A restriction that runs in a node's process before it starts. It may only make system calls.
type Restrict = fn() -> io::Result<()>;

/// Each way in which a host denies io_uring, with words that the node's explanation must have.
const OBSTACLES: [(Restrict, &str); 5] = [
    (block_io_uring, "seccomp"),
    (|| block_call(libc::SYS_io_uring_setup, libc::ENOSYS), "seccomp"),
    (|| block_call(libc::SYS_io_uring_enter, libc::EPERM), "seccomp"),
    (|| block_call(libc::SYS_io_uring_register, libc::EPERM), "seccomp"),
    (|| limit(Resource::Memlock, 64 << 10), "ulimit -l"),
];

/// Returns the command for a node of two shards that starts under `restrict`.
fn serve_under(restrict: Restrict, dir: &Path, args: &[&str]) -> Command {
    let mut command = serve(dir, 2, &[args, &WITH_HTTP].concat());
    // SAFETY: `restrict` neither allocates nor takes a lock, so it is safe between fork and exec.
    unsafe { command.pre_exec(restrict) };
    command
}

fn shards_on_io_uring(node: &Node) -> f64 {
    node.metrics().sum("raudal_shard_io_uring")
}

/// Checks that a record which the node acknowledges is still there after `kill -9` and an unrestricted start.
fn assert_keeps_a_record(mut node: Node) {
    let mut partition = node.new_partition(&[]);
    partition.append(&batch(&["kept"]));
    assert_eq!(values(&partition.read_all()), ["kept"]);
    node.restart(Stop::Kill);
    assert_eq!(values(&node.partition(&partition.topic, 0).read_all()), ["kept"]);
}

#[test]
fn a_node_that_is_denied_io_uring_uses_threads_and_says_so_once() {
    for (restrict, remedy) in OBSTACLES {
        let node = Node::start_command(|dir| serve_under(restrict, dir, &[]));
        let log = node.process.stderr();
        assert!(log.matches(WARNING).count() == 1 && log.contains(remedy));
        assert_eq!(shards_on_io_uring(&node), 0.0);
        assert_keeps_a_record(node);
    }
}

#[test]
fn a_node_that_demands_io_uring_does_not_start_without_it() {
    for (restrict, remedy) in OBSTACLES {
        let dir = temp_dir();
        let mut command = serve_under(restrict, dir.path(), &["--io", "uring"]);
        Process::spawn(&mut command).assert_fails_with(&["io_uring", remedy, "--io auto"]);
    }
}

#[test]
fn io_uring_is_the_default_wherever_the_host_allows_it() {
    let node = Node::with_http(2, &[]);
    let expected = if host_allows_io_uring() {
        (2.0, false)
    } else {
        (0.0, true)
    };
    assert_eq!(
        (shards_on_io_uring(&node), node.process.stderr().contains(WARNING)),
        expected
    );
}

#[test]
fn threads_that_the_operator_chose_are_no_cause_for_a_warning() {
    let node = Node::start_command(|dir| {
        let mut command = serve(dir, 2, &WITH_HTTP);
        command.env("RAUDAL_IO", "threads");
        command
    });
    assert_eq!(shards_on_io_uring(&node), 0.0);
    assert!(!node.process.stderr().contains(WARNING));
}

#[test]
fn a_node_serves_without_the_other_calls_that_a_container_may_block() {
    const SYS_CACHESTAT: libc::c_long = 451;
    let restrict = || {
        block_io_uring()?;
        [
            SYS_CACHESTAT,
            libc::SYS_mincore,
            libc::SYS_statx,
            libc::SYS_sched_setaffinity,
            libc::SYS_membarrier,
            libc::SYS_mlock,
        ]
        .into_iter()
        .try_for_each(|call| block_call(call, libc::EPERM))
    };
    let node = Node::start_command(|dir| serve_under(restrict, dir, &[]));
    // A batch of this size is served from its file, after a look at the page cache.
    let mut partition = node.new_partition(&[]);
    let large = bulky_batch(700_000);
    partition.append(&large);
    assert_eq!(values(&partition.read_all()), values(&large));
    assert_keeps_a_record(node);
}
