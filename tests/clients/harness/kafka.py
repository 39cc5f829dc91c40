"""A real Kafka on loopback, for tests that compare a node with it."""

import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory

from harness import admin
from harness.commands import KAFKA
from harness.ports import free_ports
from harness.waiting import wait_until


@contextmanager
def running_kafka(*settings: str) -> Iterator[str]:
    """Yields the bootstrap address once the broker answers. Each setting is `KEY=VALUE`."""
    port, _controller_port = free_ports(2)
    with (
        TemporaryDirectory(prefix="kafka-test-") as directory,
        subprocess.Popen(
            [KAFKA, "serve", directory, str(port), *settings],
            env={**os.environ, "KAFKA_HEAP": "512m"},
            stdin=subprocess.DEVNULL,
        ) as process,
    ):

        def is_listening() -> bool:
            assert process.poll() is None, f"Kafka exited with status {process.returncode}"
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_until(is_listening, "Kafka to listen")
            admin.topic_names(f"127.0.0.1:{port}")
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()
