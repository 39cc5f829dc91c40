"""A real Kafka on loopback, for tests that compare a node with it or take its data over."""

import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import admin
from harness.commands import KAFKA
from harness.ports import free_ports
from harness.waiting import DEADLINE_S, wait_until


@dataclass(frozen=True)
class Kafka:
    bootstrap: str
    process: subprocess.Popen[bytes]

    def stop(self) -> None:
        """Stops Kafka cleanly, so that it syncs and closes its logs."""
        self.process.terminate()
        self.process.wait(DEADLINE_S)


@contextmanager
def running_kafka(*settings: str) -> Iterator[str]:
    """Yields the bootstrap address once the broker answers. Each setting is `KEY=VALUE`."""
    with TemporaryDirectory(prefix="kafka-test-") as directory, kafka_in(Path(directory), *settings) as kafka:
        yield kafka.bootstrap


@contextmanager
def kafka_in(directory: Path, *settings: str) -> Iterator[Kafka]:
    """Like `running_kafka`, with files that outlast it. Its logs are in `data` unless a setting says otherwise."""
    port, _controller_port = free_ports(2)
    with subprocess.Popen(
        [KAFKA, "serve", directory, str(port), *settings],
        env={**os.environ, "KAFKA_HEAP": "512m"},
        stdin=subprocess.DEVNULL,
    ) as process:

        def is_listening() -> bool:
            assert process.poll() is None, f"Kafka exited with status {process.returncode}"
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_until(is_listening, "Kafka to listen")
            admin.topic_names(f"127.0.0.1:{port}")
            yield Kafka(f"127.0.0.1:{port}", process)
        finally:
            process.kill()
