//! `raudal doctor --host`. The machine may have findings of its own, so each test looks at one kind.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::Resource;

use crate::support::*;

fn doctor(data_dir: &str) -> Command {
    let mut command = raudal();
    command.args(["doctor", "--host", "--shards", "2", "--data-dir", data_dir]);
    command
}

/// Runs the doctor after `restrict` has run in its process. `restrict` may only make system calls.
fn under(restrict: fn() -> io::Result<()>) -> DoctorReport {
    with_io_under("auto", restrict)
}

/// Does what [`under`] does, for a node whose `--io` is `mode`.
fn with_io_under(mode: &str, restrict: fn() -> io::Result<()>) -> DoctorReport {
    let mut command = doctor(".");
    command.args(["--io", mode]);
    // SAFETY: `restrict` neither allocates nor takes a lock, so it is safe between fork and exec.
    unsafe { command.pre_exec(restrict) };
    DoctorReport::of(&mut command)
}

#[test]
fn a_blocked_io_uring_is_found() {
    const ID: &str = "io-uring-unavailable";
    let found = under(block_io_uring);
    assert!(
        found.text(ID, "evidence").contains("uses threads") && found.text(ID, "remedy").contains("seccomp")
    );
    assert_eq!(found.text(ID, "severity"), "warning");
    assert_eq!(
        with_io_under("uring", block_io_uring).text(ID, "severity"),
        "critical"
    );
    assert!(!with_io_under("threads", block_io_uring).ids().contains(&ID));
    assert_eq!(under(|| Ok(())).ids().contains(&ID), !host_allows_io_uring());
}

#[test]
fn too_little_locked_memory_is_found() {
    const ID: &str = "memlock-low";
    let too_little = || limit(Resource::Memlock, 64 << 10);
    assert_eq!(under(too_little).text(ID, "severity"), "warning");
    assert_eq!(
        with_io_under("uring", too_little).text(ID, "severity"),
        "critical"
    );
    assert!(!with_io_under("threads", too_little).ids().contains(&ID));
    let found = under(|| limit(Resource::Memlock, 512 << 10));
    assert_eq!(
        (found.text(ID, "severity"), found.figure(ID, "needed_bytes")),
        ("warning", 1 << 20)
    );
    assert!(!under(|| limit(Resource::Memlock, 1 << 20)).ids().contains(&ID));
}

#[test]
fn too_few_open_files_are_found() {
    const ID: &str = "open-files-low";
    assert_eq!(
        under(|| limit(Resource::Nofile, 100)).text(ID, "severity"),
        "critical"
    );
    let found = under(|| limit(Resource::Nofile, 1024));
    assert_eq!(
        (found.text(ID, "severity"), found.figure(ID, "limit")),
        ("warning", 1024)
    );
}

#[test]
fn a_data_directory_in_memory_is_found_before_it_exists() {
    const ID: &str = "file-system-unfit";
    let dir = temp_dir();
    let parent = dir.path().display();
    let command = doctor(&format!("{}/not/yet", dir.path().display()));
    let found = DoctorReport::of(&mut with_mounts(
        &format!("mount -t tmpfs tmpfs '{parent}'"),
        &command,
    ));
    assert!(found.text(ID, "evidence").contains("tmpfs") && found.text(ID, "severity") == "critical");
    assert!(!DoctorReport::of(&mut doctor("/proc/sys")).ids().contains(&ID));
}

#[test]
fn a_governor_that_saves_power_is_found() {
    let with_governor = |name: &str| {
        let setup = format!(
            "cd /sys/devices/system && cpus=$(echo cpu/cpu[0-9]*) && mount -t tmpfs tmpfs cpu && for cpu in $cpus; \
             do mkdir -p $cpu/cpufreq && echo {name} > $cpu/cpufreq/scaling_governor; done"
        );
        DoctorReport::of(&mut with_mounts(&setup, &doctor("/")))
    };
    assert!(
        with_governor("powersave")
            .text("cpu-governor-slow", "evidence")
            .contains("powersave")
    );
    assert!(!with_governor("performance").ids().contains(&"cpu-governor-slow"));
}
