"""The Java client and kcat get in with the stores that keytool and OpenSSL write, on a node that has such stores."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from harness.builds import build_java
from harness.commands import run
from harness.node import PORTS_PER_NODE, Node
from harness.ports import free_ports
from harness.programs import Program
from harness.secure import Settings, properties

KEYS = Path(__file__).parents[1] / "keys"
PASSWORD = "store-secret"
# This store's certificate is of X.509 version 1, and has its host only in the common name.
USUAL_STORES = {
    "ssl.keystore.location": str(KEYS / "usual.jks"),
    "ssl.keystore.password": PASSWORD,
    "ssl.truststore.location": str(KEYS / "trust.jks"),
}


@pytest.fixture(scope="module")
def address(binary: Path) -> Iterator[str]:
    """The address of a listener that requires a client certificate."""
    *ports, port = free_ports(PORTS_PER_NODE + 1)
    with (
        TemporaryDirectory(prefix="raudal-test-") as directory,
        closing(Node(binary, Path(directory) / "data", ports=ports)) as node,
    ):
        config = Path(directory) / "server.properties"
        config.write_text(properties({**USUAL_STORES, "ssl.client.auth": "required"}))
        node.start(f"--config={config}", f"--listener=SSL://127.0.0.1:{port}", "--advertise=SSL://localhost", shards=1)
        yield f"localhost:{port}"


def write_client_file(directory: Path, address: str, settings: Settings) -> Path:
    file = directory / "client.properties"
    file.write_text(properties({"bootstrap.servers": f"SSL://{address}", "security.protocol": "SSL", **settings}))
    return file


def test_the_java_client_and_the_command_line_share_a_file(
    binary: Path, address: str, topic: str, tmp_path: Path
) -> None:
    versions = ["TLSv1.2", "TLSv1.3"]
    with closing(Program(*build_java("Guest", tmp_path))) as java:
        for version in versions:
            file = write_client_file(tmp_path, address, {**USUAL_STORES, "ssl.enabled.protocols": version})
            assert "refused" not in dict(java.ask(f"send {file} {topic} {version}"))
    assert run(binary, "consume", topic, "--command-config", file).decode().split() == versions


def test_kcat_and_the_command_line_read_the_same_password_from_a_file(
    binary: Path, address: str, topic: str, tmp_path: Path
) -> None:
    password, store = r"back\slash\u1\\", tmp_path / "client.p12"
    pem = run("openssl", "pkcs12", "-in", KEYS / "usual.jks", "-passin", f"pass:{PASSWORD}", "-nodes", "-clcerts")
    (tmp_path / "client.pem").write_bytes(pem)
    run("openssl", "pkcs12", "-export", "-in", tmp_path / "client.pem", "-passout", f"pass:{password}", "-out", store)
    settings = {
        "ssl.ca.location": str(KEYS / "ca.pem"),
        "ssl.keystore.location": str(store),
        "ssl.keystore.password": password,
        "broker.address.family": "v4",
        "message.timeout.ms": "30000",
    }
    file = write_client_file(tmp_path, address, settings)
    run("kcat", "-F", file, "-P", "-t", topic, stdin=b"hello\n")
    assert run(binary, "consume", topic, "--command-config", file) == b"hello\n"
