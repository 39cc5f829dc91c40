"""The Debian package: what it holds, and that its binary serves as its unit asks."""

import gzip
import json
import os
import pwd
import re
import socket
import subprocess
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from harness import host
from harness.client import Client, round_trip
from harness.commands import KAFKA, run
from harness.node import Node
from harness.records import sample_records
from harness.waiting import DEADLINE_S, wait_until

UNIT = "lib/systemd/system/raudal.service"


@pytest.fixture(scope="module")
def root(binary: Path) -> Iterator[Path]:
    """The unpacked package, where any user can reach it."""
    with TemporaryDirectory(prefix="raudal-test-") as directory:
        package = run("env", f"RAUDAL_BIN={binary}", KAFKA.with_name("deb"), directory).decode().strip()
        run("dpkg-deb", "--raw-extract", package, f"{directory}/root")
        Path(directory).chmod(0o755)
        yield Path(directory, "root")


def assignments(path: Path) -> dict[str, str]:
    return dict(re.findall(r"^(\w+)=(.*)$", path.read_text(), re.MULTILINE))


def system_calls(names: list[str]) -> set[str]:
    """Returns the named system calls, with systemd's groups expanded."""
    calls = {name for name in names if not name.startswith("@")}
    for group in set(names) - calls:
        listing = run("systemd-analyze", "syscall-filter", group).decode()
        calls |= system_calls(re.findall(r"^ +([@\w-]+)$", listing, re.MULTILINE))
    return calls


def test_systemd_accepts_the_unit(root: Path) -> None:
    # The unpacked tree has the program, but none of the system's own units.
    command = ["systemd-analyze", "verify", f"--root={root}", "--recursive-errors=no", "--man=no", root / UNIT]
    result = subprocess.run(command, capture_output=True, text=True, check=False)

    assert (result.returncode, result.stdout + result.stderr) == (0, "")
    assert (root / "DEBIAN/conffiles").read_text().split() == [assignments(root / UNIT)["EnvironmentFile"]]


def test_the_boot_does_not_wait_for_the_unit_and_the_shutdown_does(root: Path, scratch: Path) -> None:
    wants = scratch / "multi-user.target.wants"
    wants.mkdir()
    (scratch / "raudal.service").write_text((root / UNIT).read_text().replace("/usr/bin/raudal", "/bin/true"))
    (wants / "raudal.service").symlink_to("../raudal.service")
    variables = [f"SYSTEMD_UNIT_PATH={scratch}:", "SYSTEMD_LOG_LEVEL=debug"]
    command = ["env", *variables, "systemd-analyze", "verify", "--man=no", "multi-user.target", "raudal.service"]
    dump = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    unit = dump.split("Unit raudal.service:")[1].split("-> Unit ")[0]

    assert "WantedBy: multi-user.target" in unit
    assert re.findall(r"^\s*Before: (\S+)", unit, re.MULTILINE) == ["shutdown.target"]


def test_the_manual_and_the_completions_know_the_flags(root: Path) -> None:
    pages = root / "usr/share/man/man1"
    serve = gzip.decompress((pages / "raudal-serve.1.gz").read_bytes()).decode()
    variables = re.findall(r"^#?(RAUDAL_\w+)=", (root / "etc/raudal/raudal.env").read_text(), re.MULTILINE)
    completion = root / "usr/share/bash-completion/completions/raudal"
    script = f". {completion}; COMP_WORDS=(raudal log import --me) COMP_CWORD=3; _raudal raudal --me; echo $COMPREPLY"

    assert variables
    assert [name for name in variables if name not in serve] == []
    assert {"raudal.1.gz", "raudal-log-import.1.gz"} <= {page.name for page in pages.iterdir()}
    assert run("bash", "-c", script) == b"--metadata-dir\n"


@pytest.mark.parametrize("io", ["auto", "threads"])
def test_the_binary_notifies_and_serves_without_root_within_the_allowed_system_calls(
    root: Path, scratch: Path, confluent: Client, topic: str, io: str
) -> None:
    unit, notify, trace = assignments(root / UNIT), scratch / "notify", scratch / "trace"
    user = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
    variables = [f"{name}={value}" for name, value in assignments(root / "etc/raudal/raudal.env").items()]
    wrapper = ("env", f"NOTIFY_SOCKET={notify}", *variables, "strace", "-D", "-f", "-c", "-U", "name", "-o", str(trace))
    binary = root / unit["ExecStart"].split()[0].lstrip("/")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, closing(Node(binary, scratch / "data")) as node:
        manager.bind(str(notify))
        manager.settimeout(DEADLINE_S)
        for path in (scratch, notify) if user else ():
            os.chown(path, user.pw_uid, user.pw_gid)
        node.start("--io", io, wrapper=wrapper, user=user, wait=False)

        assert manager.recv(4096).startswith(b"STATUS=")
        assert manager.recv(4096).startswith(b"READY=1\n")
        round_trip(confluent, node.bootstrap, topic, "none", sample_records(2000))
        node.stop()
        assert manager.recv(4096).startswith(b"STOPPING=1\n")

    wait_until(lambda: "total" in trace.read_text(), "strace's summary")
    used = set(re.findall(r"^\w+$", trace.read_text(), re.MULTILINE)) - {"syscall", "total"}
    writing_call = "io_uring_enter" if io == "auto" and host.allows_io_uring() else "pwritev2"
    assert {writing_call, "sched_setaffinity", "sendfile"} <= used
    assert used - system_calls(unit["SystemCallFilter"].split()) == set()
    profile = json.loads((root / "usr/share/doc/raudal/deploy/seccomp.json").read_text())
    # The profile fails clone3 with ENOSYS, after which libc uses clone.
    assert used - {name for rule in profile["syscalls"] for name in rule["names"]} <= {"clone3"}
    assert (scratch / "data/meta.properties").stat().st_uid != 0
