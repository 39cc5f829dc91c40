"""Counts a node's writes and syncs at the kernel's tracepoints, which also see what goes through io_uring."""

import os
import re
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from harness.commands import run
from harness.disk import Disk

SUBMISSION = "io_uring:io_uring_submit_req"
DIRECT_IO = "iomap:iomap_dio_complete"
"""Completions are counted, since the ring starts a write a second time if the first attempt would have blocked."""
SYNC = "ext4:ext4_sync_file_enter"
"""Every kind of sync passes here once: fsync, fdatasync, the ring's FSYNC, and a write with RWF_DSYNC. The last would
skip it on a device that can force a single write to its medium, which a loop device cannot."""

MINOR_BITS = 20
"""The number of bits for the minor part of a device number inside the kernel."""


@dataclass(frozen=True)
class Events:
    ring_writes: int
    """The write operations that the node submitted to its rings."""
    synced_direct_writes: Counter[int]
    """By inode, the writes that were direct, asynchronous and had RWF_DSYNC. A write call is never asynchronous."""
    syncs: int
    """The number of syncs of all the files and directories on the disk."""


def record(command: list[str | Path], pid: int, disk: Disk, recording: Path) -> tuple[Events, bytes]:
    """Returns what the process `pid` did on the disk while the command ran, and the command's output."""
    major, minor = disk.device
    on_disk = f"dev == {major << MINOR_BITS | minor}"
    output = run(
        *("perf", "record", "--quiet", "--no-buildid", "--mmap-pages", "16M", "--output", recording),
        # The sync that ends an asynchronous write runs on a thread of the kernel's, so all threads are watched.
        "--all-cpus",
        *("--event", SUBMISSION),
        *("--event", DIRECT_IO, "--filter", f"{on_disk} && aio == 1 && ret > 0 && ki_flags & {os.RWF_DSYNC}"),
        *("--event", SYNC, "--filter", on_disk),
        *("--", *command),
    )
    return _parse(recording, pid), output


def _parse(recording: Path, pid: int) -> Events:
    command = ["perf", "script", "--input", recording, "--fields", "trace:pid,event,trace", "--show-lost-events"]
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "PERF_RECORD_LOST" not in text, "perf lost events, so its counts would be too low"
    inodes = re.findall(rf"{DIRECT_IO}: .*\bino[ =](\w+)", text)
    return Events(
        ring_writes=len(re.findall(rf"^ *{pid} +{SUBMISSION}: .*\bopcode WRITE", text, re.MULTILINE)),
        synced_direct_writes=Counter(int(inode, 0) for inode in inodes),
        syncs=text.count(f"{SYNC}:"),
    )
