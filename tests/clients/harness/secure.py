"""A node with TLS, SASL and ACLs, and the settings with which each client library connects to it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from harness.commands import run
from harness.node import MAX_SHARDS, PORTS_PER_NODE, Node
from harness.ports import free_ports

Settings = dict[str, str]

PASSWORD = "contraseña del río"
ADMIN_PASSWORD = "first-secret"
CERTIFIED_USER = "CN=orders,O=Shop"
"""The subject of the client certificate."""
DOMAIN = "raudal.test"
"""The certificates are valid for every host in this domain, and for 127.0.0.1."""
LISTENERS = {"SSL": "SSL", "MUTUAL": "SSL", "SASL_SSL": "SASL_SSL"}
"""The security protocol of each listener, by the listener's name."""


def properties(settings: Settings) -> str:
    return "".join(f"{name}={value}\n" for name, value in settings.items())


@dataclass(frozen=True)
class Access:
    bootstrap: str
    authority: Path
    identity: Path | None = None
    """The file with the client's certificate and its key."""
    mechanism: str | None = None
    user: str = ""
    password: str = PASSWORD
    others: Settings = field(default_factory=dict)

    def plus(self, **settings: str) -> Self:
        """Returns a copy with more settings that all libraries share, such as `group_id` for `group.id`."""
        return replace(self, others=self.others | {name.replace("_", "."): value for name, value in settings.items()})

    def for_java(self) -> Settings:
        settings = self._shared() | {"ssl.truststore.type": "PEM", "ssl.truststore.location": str(self.authority)}
        if self.identity:
            settings |= {"ssl.keystore.type": "PEM", "ssl.keystore.location": str(self.identity)}
        if self.mechanism:
            module = "plain.PlainLoginModule" if self.mechanism == "PLAIN" else "scram.ScramLoginModule"
            login = f'username="{self.user}" password="{self.password}"'
            settings["sasl.jaas.config"] = f"org.apache.kafka.common.security.{module} required {login};"
        return settings

    def for_librdkafka(self) -> Settings:
        settings = self._shared() | {"ssl.ca.location": str(self.authority)}
        if self.identity:
            settings |= {"ssl.certificate.location": str(self.identity), "ssl.key.location": str(self.identity)}
        if self.mechanism:
            settings |= {"sasl.username": self.user, "sasl.password": self.password}
        return settings

    def _shared(self) -> Settings:
        sasl = {"security.protocol": "SASL_SSL", "sasl.mechanism": self.mechanism} if self.mechanism else {}
        return {"bootstrap.servers": self.bootstrap, "security.protocol": "SSL", **sasl, **self.others}


class SecureNode(Node):
    """Two shards behind `LISTENERS`. Only the user `admin` may do anything without an ACL."""

    def __init__(self, binary: Path, directory: Path) -> None:
        ports = free_ports(PORTS_PER_NODE + MAX_SHARDS * len(LISTENERS))
        super().__init__(binary, directory / "data", ports=ports)
        self._directory = directory
        self._client_wrapper: list[str] = []
        self._addresses = {
            name: f"127.0.0.1:{port}" for name, port in zip(LISTENERS, ports[PORTS_PER_NODE::MAX_SHARDS], strict=True)
        }
        self._authority = self._certify("authority", "/CN=Authority")
        self._identity = self._certify("client", "/O=Shop/CN=orders")
        self.admin = self.login("admin", password=ADMIN_PASSWORD)

    def start_securely(self, *flags: str, settings: Settings | None = None) -> None:
        password, config = self._directory / "password", self._directory / "server.properties"
        password.write_text(f"{ADMIN_PASSWORD}\n")
        trust = {"ssl.truststore.type": "PEM", "ssl.truststore.location": str(self._authority)}
        config.write_text(properties({**trust, "listener.name.mutual.ssl.client.auth": "required", **(settings or {})}))
        self.start(
            *(f"--listener={name}:{LISTENERS[name]}://{address}" for name, address in self._addresses.items()),
            f"--tls-cert={self._certify('node', '/CN=node')}",
            *(f"--config={config}", "--acls", "--superuser=admin", f"--superuser-password-file={password}"),
            *flags,
        )

    def anonymous(self, listener: str = "SSL") -> Access:
        return Access(self._addresses[listener], self._authority)

    def certified(self) -> Access:
        return Access(self._addresses["MUTUAL"], self._authority, self._identity)

    def login(self, user: str, mechanism: str = "SCRAM-SHA-256", password: str = PASSWORD) -> Access:
        return Access(self._addresses["SASL_SSL"], self._authority, None, mechanism, user, password)

    def command(self, words: str, stdin: str = "", access: Access | None = None) -> str:
        """Runs a `raudal` command, as the superuser unless `access` is given."""
        config = self._directory / "admin.properties"
        config.write_text(properties((access or self.admin).for_java()))
        command = [*self._client_wrapper, self.binary, *words.split(), "--command-config", config]
        return run(*command, stdin=stdin.encode()).decode()

    def _certify(self, name: str, subject: str) -> Path:
        """Returns a file with the certificate and its key. The authority's holds only its certificate."""
        certificate, key = self._directory / f"{name}.pem", self._directory / f"{name}.key"
        new = ["openssl", "req", "-x509", "-subj", subject, "-nodes", "-out", certificate, "-keyout", key]
        new += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        if name == "authority":
            run(*new)
        else:
            signed = ["-CA", self._authority, "-CAkey", self._authority.with_suffix(".key")]
            names = f"subjectAltName=IP:127.0.0.1,DNS:*.{DOMAIN}"
            run(*new, *signed, "-addext", "basicConstraints=CA:FALSE", "-addext", names)
            certificate.write_text(certificate.read_text() + key.read_text())
        return certificate
