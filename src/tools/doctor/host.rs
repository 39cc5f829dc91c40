//! Examines this host as a node would find it: io_uring, limits, file system and CPU governor.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;

use rustix::process::Resource;

use super::{Cause, Finding, Gaps, Report, Severity};
use crate::runtime::host_error::HostError;
use crate::runtime::limits::{self, ALLOW_IO_URING, RAISE_MEMLOCK, RAISE_NOFILE};
use crate::runtime::uring;
use crate::util::words::{count, some};

/// Enough for some thousands each of connections and busy partitions.
const AMPLE_DESCRIPTORS: u64 = 16_384;
const SLOW_GOVERNORS: [&str; 4] = ["powersave", "conservative", "ondemand", "userspace"];

const IN_MEMORY: (Severity, &str) =
    (Severity::Critical, "which is in memory, so a reboot loses every record");
const REMOTE: (Severity, &str) = (Severity::Warning, "whose locks and syncs are slow, and may not hold");
const LAYERED: (Severity, &str) = (Severity::Warning, "which is usually removed with its container");
/// By the magic number that `statfs` gives.
const UNFIT_FILE_SYSTEMS: [(u32, &str, (Severity, &str)); 8] = [
    (0x0102_1994, "tmpfs", IN_MEMORY),
    (0x8584_58f6, "ramfs", IN_MEMORY),
    (0x794c_7630, "overlayfs", LAYERED),
    (0x0000_6969, "NFS", REMOTE),
    (0xff53_4d42, "CIFS", REMOTE),
    (0xfe53_4d42, "SMB", REMOTE),
    (0x0102_1997, "9p", REMOTE),
    (0x6573_5546, "FUSE", REMOTE),
];

/// Judges the limits of this process, so it should be started as the node is. Like the node, it first raises
/// its soft limits to the hard ones.
pub fn examine(data_dir: &Path, shards: Option<u16>) -> Result<Report, HostError> {
    let cores = limits::cores(None, shards)?;
    let mut gaps = Gaps::default();
    let findings = [
        locked_memory(cores.len()),
        io_uring(),
        open_files(cores.len()),
        file_system(data_dir, &mut gaps),
        governor(&cores, &mut gaps),
    ];
    let examined =
        format!("this host, for {} and data in {}", count(cores.len(), "shard"), data_dir.display());
    Ok(Report::new(examined, findings.into_iter().flatten().collect(), gaps))
}

fn sentence(remedy: &str) -> String {
    format!("{}{}.", remedy[..1].to_uppercase(), &remedy[1..])
}

fn io_uring() -> Option<Finding> {
    let error = uring::probe().err()?;
    Some(Finding {
        id: "io-uring-unavailable",
        severity: Severity::Critical,
        subject: "io_uring".to_owned(),
        evidence: format!("a node cannot start, since setting up a ring fails: {error}"),
        figures: error.raw_os_error().map(|errno| ("errno", errno.into())).into_iter().collect(),
        remedy: sentence(if limits::is_blocked(&error) { ALLOW_IO_URING } else { RAISE_MEMLOCK }),
    })
}

fn locked_memory(shards: usize) -> Option<Finding> {
    let limit = limits::raise(Resource::Memlock);
    let need = uring::MEMLOCK_BYTES_PER_SHARD * shards as u64;
    (limit < need).then(|| Finding {
        id: "memlock-low",
        severity: Severity::critical_if(limit < uring::MEMLOCK_BYTES_PER_SHARD),
        subject: "the memlock limit".to_owned(),
        evidence: format!(
            "it is {} KiB, and a node of {} needs up to {} KiB",
            limit >> 10,
            count(shards, "shard"),
            need >> 10
        ),
        figures: [("limit_bytes", limit as i64), ("needed_bytes", need as i64)].into(),
        remedy: sentence(RAISE_MEMLOCK),
    })
}

fn open_files(shards: usize) -> Option<Finding> {
    let limit = limits::raise(Resource::Nofile);
    let need = limits::descriptors(shards, 0, None).1;
    (limit < need.max(AMPLE_DESCRIPTORS)).then(|| Finding {
        id: "open-files-low",
        severity: Severity::critical_if(limit < need),
        subject: "the open file limit".to_owned(),
        evidence: format!(
            "it is {limit}; a node of {} needs {need} to start, and below {AMPLE_DESCRIPTORS} it is short of \
             connections or keeps reopening its logs",
            count(shards, "shard")
        ),
        figures: [("limit", limit as i64), ("needed", need as i64)].into(),
        remedy: sentence(RAISE_NOFILE),
    })
}

fn file_system(data_dir: &Path, gaps: &mut Gaps) -> Option<Finding> {
    // A directory that the node has yet to create will be on the file system of its nearest parent.
    let nearest =
        data_dir.ancestors().find(|dir| !matches!(dir.try_exists(), Ok(false))).unwrap_or(Path::new("."));
    let found = rustix::fs::statfs(nearest).inspect_err(|error| {
        gaps.note("file systems", Cause::Failed, 1, format!("cannot look at {}: {error}", nearest.display()))
    });
    let magic = found.ok()?.f_type as u32;
    let (_, name, (severity, flaw)) = UNFIT_FILE_SYSTEMS.into_iter().find(|unfit| unfit.0 == magic)?;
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

fn governor(cores: &[usize], gaps: &mut Gaps) -> Option<Finding> {
    let mut slow = BTreeMap::new();
    for core in cores {
        let path = format!("/sys/devices/system/cpu/cpu{core}/cpufreq/scaling_governor");
        match std::fs::read_to_string(&path) {
            Ok(name) => slow.extend(
                SLOW_GOVERNORS.into_iter().find(|slow| *slow == name.trim()).map(|slow| (core, slow)),
            ),
            // Most virtual machines have no say in their frequency.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => {
                gaps.note("CPU governors", Cause::Failed, 1, format!("cannot read {path}: {error}"))
            }
        }
    }
    let name = slow.values().next()?;
    Some(Finding {
        id: "cpu-governor-slow",
        severity: Severity::Warning,
        subject: format!("CPU {}", some(slow.keys())),
        evidence: format!(
            "the governor of {} for shards is {name}, which slows an idle core down and so delays the next request",
            count(slow.len(), "CPU")
        ),
        figures: [("cpus", slow.len() as i64)].into(),
        remedy: "Run `cpupower frequency-set --governor performance` as root.".to_owned(),
    })
}
