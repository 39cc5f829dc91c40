//! Checks whether this host is fit to run a node: io_uring, resource limits, the file system and the CPU governor.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use rustix::process::Resource;

use super::report::{Cause, Finding, Report, Severity, UncheckedList};
use crate::runtime::host_error::HostError;
use crate::runtime::io_mode::{ALLOW_IO_URING, IoMode, RAISE_MEMLOCK, is_io_uring_blocked};
use crate::runtime::limits::{self, RAISE_NOFILE};
use crate::runtime::linux;
use crate::util::words::{count, list_briefly};

/// An open file limit that is enough for some thousands of connections and as many busy partitions.
const AMPLE_DESCRIPTORS: u64 = 16_384;
const SLOW_GOVERNORS: [&str; 4] = ["powersave", "conservative", "ondemand", "userspace"];

/// Why a file system is unfit for a data directory.
struct Flaw {
    severity: Severity,
    /// Completes the sentence "it is on NAME, ...".
    description: &'static str,
}

const IN_MEMORY: Flaw = Flaw {
    severity: Severity::Critical,
    description: "which is in memory, so a reboot loses every record",
};
const REMOTE: Flaw = Flaw {
    severity: Severity::Warning,
    description: "whose locks and syncs are slow, and may not hold",
};
const LAYERED: Flaw = Flaw {
    severity: Severity::Warning,
    description: "which is usually removed with its container",
};

/// Returns the name and the flaw of the file system for which `statfs` reports `magic`, if it is unfit.
fn unfit_file_system(magic: u32) -> Option<(&'static str, Flaw)> {
    match magic {
        0x0102_1994 => Some(("tmpfs", IN_MEMORY)),
        0x8584_58f6 => Some(("ramfs", IN_MEMORY)),
        0x794c_7630 => Some(("overlayfs", LAYERED)),
        0x0000_6969 => Some(("NFS", REMOTE)),
        0xff53_4d42 => Some(("CIFS", REMOTE)),
        0xfe53_4d42 => Some(("SMB", REMOTE)),
        0x0102_1997 => Some(("9p", REMOTE)),
        0x6573_5546 => Some(("FUSE", REMOTE)),
        _ => None,
    }
}

/// Examines this host. The limits that it checks are those of this process, so the doctor should be started in the same
/// way as the node. Like a node, this function raises the process's soft limits to the hard ones before it checks them.
pub fn examine(data_dirs: &[PathBuf], shards: Option<u16>, io: IoMode) -> Result<Report, HostError> {
    let cores = limits::shard_cpus(None, shards, false)?;
    let io = io.for_data_dirs(data_dirs.len());
    let mut unchecked = UncheckedList::default();
    let mut findings = vec![
        locked_memory(cores.len(), io),
        io_uring(io),
        open_files(cores.len(), data_dirs.len()),
    ];
    findings.extend(data_dirs.iter().map(|dir| file_system(dir, &mut unchecked)));
    findings.push(governor(&cores, &mut unchecked));
    let examined = format!(
        "this host, for {} and data in {}",
        count(cores.len(), "shard"),
        Vec::from_iter(data_dirs.iter().map(|dir| dir.display().to_string())).join(", ")
    );
    Ok(Report::new(
        examined,
        findings.into_iter().flatten().collect(),
        unchecked,
    ))
}

/// Capitalizes a remedy and ends it with a full stop.
fn as_sentence(remedy: &str) -> String {
    format!("{}{}.", remedy[..1].to_uppercase(), &remedy[1..])
}

/// Says what becomes of a node that cannot use io_uring. Returns `None` if the node would not try.
fn without_io_uring(io: IoMode) -> Option<&'static str> {
    match io {
        IoMode::Auto => Some("uses threads for disk I/O"),
        IoMode::Uring => Some("cannot start with --io uring"),
        IoMode::Threads => None,
    }
}

fn io_uring(io: IoMode) -> Option<Finding> {
    let consequence = without_io_uring(io)?;
    let error = linux::probe().err()?;
    Some(Finding {
        id: "io-uring-unavailable",
        severity: Severity::critical_if(io == IoMode::Uring),
        subject: "io_uring".to_owned(),
        evidence: format!("a node {consequence}, since setting up a ring fails: {error}"),
        figures: error
            .raw_os_error()
            .map(|errno| ("errno", errno.into()))
            .into_iter()
            .collect(),
        remedy: as_sentence(if is_io_uring_blocked(&error) {
            ALLOW_IO_URING
        } else {
            RAISE_MEMLOCK
        }),
    })
}

fn locked_memory(shards: usize, io: IoMode) -> Option<Finding> {
    let consequence = without_io_uring(io)?;
    let limit = limits::raise_soft_limit(Resource::Memlock);
    let needed = linux::MEMLOCK_BYTES_PER_SHARD * shards as u64;
    (limit < needed).then(|| Finding {
        id: "memlock-low",
        severity: Severity::critical_if(io == IoMode::Uring && limit < linux::MEMLOCK_BYTES_PER_SHARD),
        subject: "the memlock limit".to_owned(),
        evidence: format!(
            "it is {} KiB, and a node of {} needs up to {} KiB for io_uring; with too little, it {consequence}",
            limit >> 10,
            count(shards, "shard"),
            needed >> 10
        ),
        figures: [("limit_bytes", limit as i64), ("needed_bytes", needed as i64)].into(),
        remedy: as_sentence(RAISE_MEMLOCK),
    })
}

fn open_files(shards: usize, dirs: usize) -> Option<Finding> {
    let limit = limits::raise_soft_limit(Resource::Nofile);
    let needed = limits::descriptors_needed(shards, dirs, 0, None).lowest_limit;
    (limit < needed.max(AMPLE_DESCRIPTORS)).then(|| Finding {
        id: "open-files-low",
        severity: Severity::critical_if(limit < needed),
        subject: "the open file limit".to_owned(),
        evidence: format!(
            "it is {limit}; a node of {} needs {needed} to start, and below {AMPLE_DESCRIPTORS} it is short of \
             connections or keeps reopening its logs",
            count(shards, "shard")
        ),
        figures: [("limit", limit as i64), ("needed", needed as i64)].into(),
        remedy: as_sentence(RAISE_NOFILE),
    })
}

fn file_system(data_dir: &Path, unchecked: &mut UncheckedList) -> Option<Finding> {
    // A directory that the node has yet to create will be on the file system of its nearest existing ancestor.
    let nearest = data_dir
        .ancestors()
        .find(|dir| !matches!(dir.try_exists(), Ok(false)))
        .unwrap_or(Path::new("."));
    let found = rustix::fs::statfs(nearest).inspect_err(|error| {
        unchecked.add(
            "file systems",
            Cause::Failed,
            1,
            format!("cannot look at {}: {error}", nearest.display()),
        )
    });
    let magic = found.ok()?.f_type as u32;
    let (
        name,
        Flaw {
            severity,
            description: flaw,
        },
    ) = unfit_file_system(magic)?;
    Some(Finding {
        id: "file-system-unfit",
        severity,
        subject: data_dir.display().to_string(),
        evidence: format!("it is on {name}, {flaw}"),
        figures: [("magic", magic.into())].into(),
        remedy:
            "Give --data-dir a directory on a local ext4 or XFS disk. In a container, mount a volume there."
                .to_owned(),
    })
}

fn governor(cores: &[Option<usize>], unchecked: &mut UncheckedList) -> Option<Finding> {
    let mut slow = BTreeMap::new();
    // A shard that is not pinned may run on any CPU that the process may use.
    let cores = cores.iter().copied().collect::<Option<Vec<_>>>();
    for core in cores.unwrap_or_else(limits::allowed_cpus) {
        let path = format!("/sys/devices/system/cpu/cpu{core}/cpufreq/scaling_governor");
        match std::fs::read_to_string(&path) {
            Ok(name) => slow.extend(
                SLOW_GOVERNORS
                    .into_iter()
                    .find(|slow| *slow == name.trim())
                    .map(|slow| (core, slow)),
            ),
            // Most virtual machines cannot control their CPU frequency, and so have no governor.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => unchecked.add(
                "CPU governors",
                Cause::Failed,
                1,
                format!("cannot read {path}: {error}"),
            ),
        }
    }
    let name = slow.values().next()?;
    Some(Finding {
        id: "cpu-governor-slow",
        severity: Severity::Warning,
        subject: format!("CPU {}", list_briefly(slow.keys())),
        evidence: format!(
            "the governor of {} for shards is {name}, which slows an idle core down and so delays the next request",
            count(slow.len(), "CPU")
        ),
        figures: [("cpus", slow.len() as i64)].into(),
        remedy: "Run `cpupower frequency-set --governor performance` as root.".to_owned(),
    })
}
