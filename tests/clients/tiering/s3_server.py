"""Runs `scripts/s3-server` with one bucket, and looks into that bucket."""

import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

from harness.commands import run
from harness.ports import free_ports
from harness.waiting import DEADLINE_S, wait_until

SCRIPT = Path(__file__).parents[3] / "scripts" / "s3-server"
BUCKET = "raudal"
PREFIX = "some/prefix"
URL = f"s3://{BUCKET}/{PREFIX}"


class S3Server:
    """The server takes its keys from the AWS variables. It also serves TLS, with a certificate that signs itself."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._port, *_, self._tls_port = free_ports(9)
        self.endpoint = f"http://127.0.0.1:{self._port}"
        self.tls_endpoint = f"https://127.0.0.1:{self._tls_port}"
        self.certificate = directory / "s3.pem"
        self._key = directory / "s3.key"
        self._process: subprocess.Popen[bytes] | None = None
        run(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=s3"),
            *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", self._key, "-out", self.certificate),
        )

    def start(self) -> None:
        """Starts the server, and waits until it stores an object."""
        tls = [f"-s3.port.https={self._tls_port}", f"-s3.cert.file={self.certificate}", f"-s3.key.file={self._key}"]
        with (self._directory / "s3.log").open("ab") as log:
            command = [SCRIPT, "serve", self._directory / "s3", str(self._port), *tls]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)

        def stores() -> bool:
            assert self._process.poll() is None, (self._directory / "s3.log").read_text()[-2000:]
            self._put(BUCKET)
            return self._put(f"{BUCKET}/probe", "--data", "probe" * 1000)

        wait_until(stores, "the S3 server", interval_s=0.3)

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait(DEADLINE_S)
        run(SCRIPT, "clean", str(self._port))

    @contextmanager
    def hanging(self) -> Iterator[None]:
        """During the block, the server accepts requests and answers none. It carries them out afterwards."""
        os.kill(self._process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self._process.pid, signal.SIGCONT)

    def sizes(self, directory: str) -> dict[str, int]:
        """Returns the size of each object under a directory of the prefix."""
        # curl signs the query as it is, so its parameters must be in order and encoded.
        prefix = f"{PREFIX}/{directory}/".replace("/", "%2F")
        answer = run(SCRIPT, "curl", f"{self.endpoint}/{BUCKET}?list-type=2&max-keys=10000&prefix={prefix}")
        listing = ElementTree.fromstring(answer)
        assert listing.findtext("{*}IsTruncated") == "false"
        return {item.findtext("{*}Key"): int(item.findtext("{*}Size")) for item in listing.iterfind("{*}Contents")}

    def _put(self, path: str, *flags: str) -> bool:
        command = [SCRIPT, "curl", "--max-time", "10", "-X", "PUT", *flags, f"{self.endpoint}/{path}"]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0
