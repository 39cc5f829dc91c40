"""The `raudal serve` process under test. Its log goes to stderr, which pytest prints when a test fails."""

import json
import os
import subprocess
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from pwd import struct_passwd
from typing import IO

from harness.ports import free_ports
from harness.waiting import DEADLINE_S, wait_until

MAX_SHARDS = 4
PORTS_PER_NODE = 1 + MAX_SHARDS
PARTITIONS = 4
"""The partition count of an auto-created topic, and of any other topic unless a test chooses one."""


def broker_ids(shards: int) -> list[int]:
    return [1 + 1000 * shard for shard in range(shards)]


class Node:
    """A data directory and a set of ports, served by one process at a time."""

    def __init__(
        self, binary: Path, data_dir: Path, host: str = "127.0.0.1", ports: Sequence[int] = (), log: IO | None = None
    ) -> None:
        self.binary = binary
        self.data_dir = data_dir
        self._http_port, first_shard_port, *_ = ports or free_ports(PORTS_PER_NODE)
        self.bootstrap = f"{host}:{first_shard_port}"
        self.http = f"{host}:{self._http_port}"
        self._host = host
        self._log = log
        self._process: subprocess.Popen[bytes] | None = None

    def start(
        self,
        *flags: str,
        shards: int = 2,
        wrapper: Sequence[str] = (),
        user: struct_passwd | None = None,
        wait: bool = True,
    ) -> None:
        """Starts the node and waits until it is ready.

        A `wrapper` command must exec the node, so that it keeps the process id.
        """
        assert self._process is None
        self._process = subprocess.Popen(
            [
                *wrapper,
                self.binary,
                "serve",
                *("--data-dir", self.data_dir),
                *("--listen", self.bootstrap),
                *("--http", self.http),
                *("--shards", str(shards)),
                *("--shard-port-step", "1"),
                *("--set", f"num.partitions={PARTITIONS}"),
                *flags,
            ],
            cwd=self.data_dir.parent,
            env={name: value for name, value in os.environ.items() if not name.startswith("RAUDAL_")},
            stdin=subprocess.DEVNULL,
            stderr=self._log,
            user=user.pw_uid if user else None,
            group=user.pw_gid if user else None,
            extra_groups=[] if user else None,
        )
        if wait:
            self.wait_until_ready()

    def wait_until_ready(self) -> None:
        wait_until(self._is_ready, f"the node at {self.bootstrap} to be ready", interval_s=0.01)

    def wait_for_segments(self) -> None:
        """Waits until the segments' files have all that was acknowledged, some of which may be only in the journal."""

        def are_written() -> bool:
            command = [self.binary, "log", "dump", "--json", self.data_dir]
            dump = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S, check=False)
            lines = map(json.loads, dump.stdout.splitlines())
            sizes = {Path(line["segment"]["file"]): line["segment"]["bytes"] for line in lines if "segment" in line}
            return dump.returncode == 0 and all(
                path.exists() and path.stat().st_size >= size_bytes for path, size_bytes in sizes.items()
            )

        wait_until(are_written, f"the segments in {self.data_dir} to be written")

    def stop(self) -> None:
        process = self._running()
        process.terminate()
        status = process.wait(DEADLINE_S)
        self._process = None
        assert status == 0, "SIGTERM must end the node with status 0"

    def kill(self) -> None:
        self._running()
        self._reap()

    def close(self) -> None:
        """Leaves no process behind, and fails if the node had died or does not stop cleanly."""
        try:
            if self._process:
                self.stop()
        finally:
            self._reap()

    @property
    def is_started(self) -> bool:
        """Returns whether the node was started and not stopped. Fails if it has died since."""
        return bool(self._process and self._running())

    @property
    def pid(self) -> int:
        return self._running().pid

    def shard_threads(self) -> dict[str, list[int]]:
        """Thread ids by name. A thread that a shard spawns without a name inherits the shard's."""
        threads = defaultdict(list)
        for task in Path(f"/proc/{self.pid}/task").iterdir():
            # The kernel's ring workers come and go.
            with suppress(FileNotFoundError, ProcessLookupError):
                name = (task / "comm").read_text().strip()
                if name.startswith("shard-") and name.removeprefix("shard-").isdigit():
                    threads[name].append(int(task.name))
        return dict(threads)

    def _running(self) -> subprocess.Popen[bytes]:
        assert self._process, "the node was not started"
        status = self._process.poll()
        assert status is None, f"the node of {self.data_dir} exited by itself, with status {status}"
        return self._process

    def _reap(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait(DEADLINE_S)
            self._process = None

    def _is_ready(self) -> bool:
        self._running()
        with closing(HTTPConnection(self._host, self._http_port, timeout=DEADLINE_S)) as http:
            try:
                http.request("GET", "/ready")
                with http.getresponse() as response:
                    return response.status == 200
            except ConnectionError:
                return False
