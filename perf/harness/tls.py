"""The certificates and the cipher suite that both brokers and the generator use in the TLS rows."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

CIPHER_SUITE = "TLS_AES_256_GCM_SHA384"


@dataclass(frozen=True)
class Tls:
    directory: Path

    def issue(self) -> None:
        """An authority, and a certificate of its for loopback, in one file with the key."""
        new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        signed = "-CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        for flags in (
            "-subj /CN=authority -keyout ca.key -out ca.pem",
            f"-subj /CN=broker -keyout broker.key -out broker.crt {signed}",
        ):
            subprocess.run(f"{new} {flags}".split(), cwd=self.directory, capture_output=True, check=True)
        self.store.write_text("".join((self.directory / name).read_text() for name in ("broker.key", "broker.crt")))
        # A client that offers one suite cannot get another from either broker.
        client = ["security.protocol=SSL", f"ssl.cipher.suites={CIPHER_SUITE}"]
        self.client_file.write_text("\n".join([*client, f"ssl.truststore.location={self.directory / 'ca.pem'}"]))

    @property
    def store(self) -> Path:
        return self.directory / "broker.pem"

    @property
    def client_file(self) -> Path:
        return self.directory / "client.properties"

    def serve_flags(self, tls_port: int) -> list[str]:
        return ["--listener", f"SSL://127.0.0.1:{tls_port}", "--tls-cert", str(self.store)]

    def kafka_settings(self, port: int, tls_port: int) -> list[str]:
        """The harness itself still uses the plaintext port, and the controller has the next."""
        advertised = f"PLAINTEXT://127.0.0.1:{port},SSL://127.0.0.1:{tls_port}"
        return [
            f"listeners={advertised},CONTROLLER://127.0.0.1:{port + 1}",
            f"advertised.listeners={advertised}",
            "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SSL:SSL,CONTROLLER:PLAINTEXT",
            "ssl.keystore.type=PEM",
            f"ssl.keystore.location={self.store}",
        ]
