"""A Kafka Connect worker in distributed mode, with MirrorMaker's connectors. Its log goes to stderr."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from harness.commands import KAFKA
from harness.waiting import DEADLINE_S, wait_until

MIRROR_MAKER_VERSION = "4.3.2"
POLL_S = 0.2


@dataclass(frozen=True)
class Worker:
    address: str
    process: subprocess.Popen[bytes]

    def get(self, path: str) -> Any:  # noqa: ANN401
        return self._request("GET", path)

    def configure(self, connector: str, settings: str) -> None:
        self._request("PUT", f"/connectors/{connector}/config", settings)

    def task_states(self) -> dict[str, list[str]]:
        """Returns the states of each connector's tasks. A failed task shows as its stack trace."""
        return {
            name: [task.get("trace", task["state"]) for task in connector["status"]["tasks"]]
            for name, connector in self.get("/connectors?expand=status").items()
        }

    def source_offsets(self, connector: str) -> dict[tuple[str, int], int]:
        """Returns the offset of the last record that a MirrorMaker connector has copied from each partition."""
        return {
            (entry["partition"]["topic"], entry["partition"]["partition"]): entry["offset"]["offset"]
            for entry in self.get(f"/connectors/{connector}/offsets")["offsets"]
        }

    def is_healthy(self) -> bool:
        assert self.process.poll() is None, f"the worker exited with status {self.process.returncode}"
        try:
            return self._exchange("GET", "/health", None)[0] == 200
        except ConnectionError:
            return False

    def _request(self, method: str, path: str, body: str | None = None) -> object:
        status, reply = self._exchange(method, path, body)
        assert status in (200, 201), reply
        return json.loads(reply)

    def _exchange(self, method: str, path: str, body: str | None) -> tuple[int, bytes]:
        with closing(HTTPConnection(self.address, timeout=DEADLINE_S)) as http:
            http.request(method, path, body, {"Content-Type": "application/json"})
            with http.getresponse() as response:
                return response.status, response.read()


@contextmanager
def running_worker(properties: Path, address: str) -> Iterator[Worker]:
    """Yields the worker once it is healthy at `address`, which `properties` must name, and ends it with SIGTERM."""
    flags = "-Xmx256m -XX:+UseSerialGC -XX:TieredStopAtLevel=1"
    with subprocess.Popen(
        [KAFKA, "tool", "org.apache.kafka.connect.cli.ConnectDistributed", properties],
        env={**os.environ, "KAFKA_VERSION": MIRROR_MAKER_VERSION, "KAFKA_JAVA_FLAGS": flags},
        stdin=subprocess.DEVNULL,
    ) as process:
        try:
            worker = Worker(address, process)
            wait_until(worker.is_healthy, "the worker to start", POLL_S)
            yield worker
            process.terminate()
            process.wait(DEADLINE_S)
        finally:
            process.kill()
