"""A real Prometheus that scrapes some nodes and evaluates the alert rules that Raudal ships."""

import json
import subprocess
from collections.abc import Iterable
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from harness.ports import free_ports
from harness.waiting import DEADLINE_S, wait_until

DEPLOY = Path(__file__).parents[3] / "deploy"


def get(address: str, path: str) -> bytes:
    with closing(HTTPConnection(address, timeout=DEADLINE_S)) as http:
        http.request("GET", path)
        with http.getresponse() as response:
            body = response.read()
            if response.status == 503:
                raise ConnectionError(body)
            assert response.status == 200, body
            return body


class Prometheus:
    def __init__(self, directory: Path, targets: Iterable[str]) -> None:
        self._address = f"127.0.0.1:{free_ports(1)[0]}"
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(DEPLOY / "alerts.yml")],
            "scrape_configs": [{"job_name": "raudal", "static_configs": [{"targets": list(targets)}]}],
        }
        (directory / "prometheus.yml").write_text(json.dumps(config))
        flags = {
            "config.file": directory / "prometheus.yml",
            "storage.tsdb.path": directory / "prometheus",
            "web.listen-address": self._address,
            "log.level": "warn",
        }
        self._process = subprocess.Popen(["prometheus", *(f"--{name}={value}" for name, value in flags.items())])

    def close(self) -> None:
        self._process.kill()
        self._process.wait(DEADLINE_S)

    def api(self, name: str, **parameters: str) -> Any:  # noqa: ANN401
        return json.loads(get(self._address, f"/api/v1/{name}?{urlencode(parameters)}"))["data"]

    def values(self, query: str) -> list[float]:
        return [float(sample["value"][1]) for sample in self.api("query", query=query)["result"]]

    def wait_for(self, query: str, *expected: float) -> None:
        found: object = None

        def holds() -> bool:
            nonlocal found
            assert self._process.poll() is None, "Prometheus has exited"
            try:
                found = self.values(query)
            except ConnectionError as error:
                found = error
            return found == list(expected)

        try:
            wait_until(holds, f"{query} to be {expected}", interval_s=0.1)
        except TimeoutError as timeout:
            timeout.add_note(f"The last answer: {found}")
            raise
