"""Runs Raudal and Kafka as child processes, each with its own settings and directory."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Self

from . import host, protocol
from .options import KAFKA_SCRIPT, MeasurementError, Options, format_cpus
from .tls import Tls

STOP_TIMEOUT_S = 60
TOPIC_PREFIX = "raudal-bench-"


class Broker:
    """A broker on a directory of its own. Leaving the `with` block ends it and deletes the directory."""

    def __init__(self, options: Options, port: int, tls: Tls | None) -> None:
        self.options = options
        self.port = port
        self.tls = tls
        self.tls_port = port + 2
        self.home = Path(tempfile.mkdtemp(dir=options.work_dir))
        self.data_dir = self.home / "data"
        self.log = self.home / "stderr.log"
        self.environment = {**os.environ, "JAVA": options.java, "NO_COLOR": "1"}
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        host.remove_partitions(self.data_dir)
        shutil.rmtree(self.home)

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def pid(self) -> int:
        if self._process is None or self._process.poll() is not None:
            raise MeasurementError(f"the broker is not running. Its log ends:\n{self.log.read_text()[-2000:]}")
        return self._process.pid

    def command(self) -> list[str]:
        raise NotImplementedError

    def client_flags(self) -> list[str]:
        """Returns the flags with which the load generator connects."""
        if self.tls:
            return ["--bootstrap", f"127.0.0.1:{self.tls_port}", "--command-config", str(self.tls.client_file)]
        return ["--bootstrap", f"127.0.0.1:{self.port}"]

    def has_launched(self) -> bool:
        """Returns whether the process is the broker itself by now, and no longer the script that prepares it."""
        return self.pid > 0

    def start(self, cpus: list[int] | None = None) -> float:
        """Waits for the first reply, and returns the monotonic time at which the broker was launched."""
        # The ports must be free, or the load could reach another program. A killed broker can hold them for a
        # moment, so a first start waits here. A restart does not wait, because that delay is part of its time.
        if self._process is None:
            ports = [self.port, self.tls_port] if self.tls else [self.port]
            host.wait_until(lambda: all(map(host.is_free, ports)), f"ports {ports} (see --port)", timeout_s=5)
        with self.log.open("ab") as log, host.children_on(cpus or self.options.broker_cpus):
            launched_s = time.monotonic()
            self._process = subprocess.Popen(
                self.command(), stdout=log, stderr=log, env=self.environment, start_new_session=True
            )
        if not self.has_launched():
            host.wait_until(self.has_launched, "the broker's launch", pause_s=0.002)
            launched_s = time.monotonic()
        host.wait_until(lambda: self.pid > 0 and protocol.answers(self.port), "a first reply", pause_s=0.001)
        return launched_s

    def stop(self, timeout_s: float = STOP_TIMEOUT_S) -> None:
        os.kill(self.pid, signal.SIGTERM)
        assert self._process is not None
        self._process.wait(timeout_s)

    def kill(self) -> None:
        if self._process is not None and self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


class Raudal(Broker):
    def __init__(self, options: Options, flags: list[str], tls: Tls | None = None) -> None:
        super().__init__(options, options.port + 10, tls)
        self.flags = flags + (tls.serve_flags(self.tls_port) if tls else [])

    def command(self) -> list[str]:
        given = [*self.flags, *self.options.serve_args]
        defaults = {
            "--data-dir": str(self.data_dir),
            "--listen": f"127.0.0.1:{self.port}",
            "--http": f"127.0.0.1:{self.port - 1}",
            "--cpus": format_cpus(self.options.broker_cpus),
            "--shards": str(len(self.options.broker_cpus)),
        }
        return [str(self.options.binary), "serve", *override([w for p in defaults.items() for w in p], given)]

    def stop_and_count(self) -> dict[str, int]:
        """Stops the broker, and adds up the counters that its shards log as they end."""
        self.stop()
        return shard_counters(self.log.read_text())


class Kafka(Broker):
    ID = 1

    def __init__(self, options: Options, port: int, settings: list[str], tls: Tls | None = None) -> None:
        super().__init__(options, port, tls)
        self.threads = len(options.broker_cpus)
        self.settings = settings + (tls.kafka_settings(port, self.tls_port) if tls else [])
        self.first_port = port
        self.has_rebalanced = False

    def command(self) -> list[str]:
        best = [
            f"num.network.threads={self.threads}",
            f"num.io.threads={self.threads}",
            "socket.send.buffer.bytes=-1",
            "socket.receive.buffer.bytes=-1",
        ]
        settings = [*best, *self.settings, *self.options.kafka_settings]
        return [str(KAFKA_SCRIPT), "serve", str(self.home), str(self.first_port), *settings]

    def has_launched(self) -> bool:
        # Formatting the directory takes a JVM of its own, which is not counted against Kafka.
        return b"kafka.Kafka" in Path(f"/proc/{self.pid}/cmdline").read_bytes()

    def resize_io_threads(self, threads: int) -> None:
        """Changes num.io.threads in steps, because Kafka lets a pool at most double or halve at a time."""
        while self.threads != threads:
            step = max(min(threads, 2 * self.threads), (self.threads + 1) // 2)
            protocol.set_config(self.port, protocol.BROKER_RESOURCE, str(self.ID), "num.io.threads", str(step))
            self.threads = step
            # Kafka applies the change after it has acknowledged it, and gives no signal when it is done.
            time.sleep(0.3)

    def await_deletions(self) -> None:
        host.wait_until(lambda: not any(self.data_dir.glob(TOPIC_PREFIX + "*")), "Kafka to delete its files")


def override(flags: list[str], later: list[str]) -> list[str]:
    """Joins two lists of flags that each take a value. The last value of a repeated flag wins, except for --set."""
    words = [part for word in flags + later for part in (word.split("=", 1) if word[:2] == "--" else [word])]
    groups: list[list[str]] = []
    for word in words:
        if word.startswith("--") or not groups:
            groups = [group for group in groups if group[0] != word or word == "--set"] + [[]]
        groups[-1].append(word)
    return [word for group in groups for word in group]


def shard_counters(log: str) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for line in re.findall(r"shard stopped shard=\d+ (.*)", log):
        totals.update({name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", line)})
    if not totals:
        raise MeasurementError("no shard logged its counters when the broker stopped")
    return dict(totals)
