"""Wraps the Linux facilities that the harness uses: CPU and memory figures, pinning, the page cache and hardware."""

import contextlib
import ctypes
import os
import platform
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .options import MeasurementError

MIB = 1 << 20
GIB = 1 << 30


def cpu_s(pid: int) -> float:
    """Returns the user and system time of all of a process's threads, including io_uring's workers."""
    clock = ctypes.c_int()
    if errno := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(errno, os.strerror(errno))
    return time.clock_gettime(clock.value)


def compiler_cpu_s(pid: int) -> float:
    """Returns the CPU time of a JVM's compiler threads, which shows whether its warm-up was long enough."""
    total_ns = 0
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if "Compiler" in (task / "comm").read_text():
                total_ns += int((task / "schedstat").read_text().split()[0])
    return total_ns / 1e9


def memory_mib(pid: int) -> dict[str, float]:
    status = Path(f"/proc/{pid}/status").read_text()
    sizes_kib = dict(re.findall(r"^(\w+):\s+(\d+) kB", status, re.MULTILINE))
    if "VmRSS" not in sizes_kib:
        raise MeasurementError("the broker has exited")
    return {"rss_mib": int(sizes_kib["VmRSS"]) / 1024, "anon_mib": int(sizes_kib["RssAnon"]) / 1024}


def pin(pid: int, cpus: list[int]) -> None:
    """Pins every thread of a process. The second pass catches threads that were created during the first."""
    for _ in range(2):
        for task in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(task.name), cpus)


@contextlib.contextmanager
def children_on(cpus: list[int]) -> Iterator[None]:
    """The block runs on `cpus`, and processes that start inside it inherit them."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def evict(logs: list[Path]) -> None:
    """Drops files from the page cache. They must be synced, since dirty pages stay."""
    for log in logs:
        with log.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def remove_partitions(data_dir: Path) -> None:
    """Removes the directories in parallel, because with the `discard` mount option each removal waits for the disk."""
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(shutil.rmtree, filter(Path.is_dir, data_dir.glob("*"))))


def is_free(port: int) -> bool:
    with socket.socket() as probe, contextlib.suppress(OSError):
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(("127.0.0.1", port))
        return True
    return False


def wait_until(condition: Callable[[], bool], what: str, timeout_s: float = 120, pause_s: float = 0.02) -> None:
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline_s:
            raise MeasurementError(f"waited {timeout_s:.0f} s for {what}")
        time.sleep(pause_s)


def find_java() -> str:
    """Returns $JAVA if it is set, or else the newest installed Java, because Kafka performs best on that."""
    if java := os.environ.get("JAVA"):
        return java
    homes = [*Path("/usr/lib/jvm").glob("*"), *map(Path, filter(None, [os.environ.get("JAVA_HOME")]))]
    found = []
    for home in homes:
        with contextlib.suppress(OSError):
            if version := re.search(r'JAVA_VERSION="(\d+)', (home / "release").read_text()):
                found.append((int(version[1]), str(home / "bin" / "java")))
    return max(found)[1] if found else "java"


def first_line(*command: str | Path) -> str:
    """Returns the first line that a command prints, or "unknown" if the command is missing or fails."""
    if not shutil.which(command[0]):
        return "unknown"
    done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    return done.stdout.partition("\n")[0].strip() if done.returncode == 0 else "unknown"


def hardware(work_dir: Path) -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)", cpuinfo, re.MULTILINE)
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / GIB
    virtual = ", virtual machine" if " hypervisor" in cpuinfo else ""
    return {
        "CPU": f"{os.cpu_count()} × {model[1] if model else platform.machine()}{virtual}",
        "Memory": f"{memory_gib:.0f} GiB",
        "Kernel": "Linux " + ".".join(platform.release().split(".")[:2]),
        "File system": first_line("findmnt", "--noheadings", "--output", "FSTYPE", "--target", work_dir),
    }
