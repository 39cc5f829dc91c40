"""Creates the certificates and settings that both brokers and the generator use in the TLS rows."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

CIPHER_SUITE = "TLS_AES_256_GCM_SHA384"


@dataclass(frozen=True)
class Tls:
    directory: Path

    def issue(self) -> None:
        """Creates an authority and a loopback certificate that it signs, and stores that certificate with its key."""
        new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        signed = "-CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        for flags in (
            "-subj /CN=authority -keyout ca.key -out ca.pem",
            f"-subj /CN=broker -keyout broker.key -out broker.crt {signed}",
        ):
            subprocess.run(f"{new} {flags}".split(), cwd=self.directory, capture_output=True, check=True)
        self.store.write_text("".join((self.directory / name).read_text() for name in ("broker.key", "broker.crt")))
        # The client offers only one cipher suite, so both brokers must use the same one.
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
        """Returns Kafka's listener settings. The harness uses the plaintext port, and the controller the next one."""
        advertised = f"PLAINTEXT://127.0.0.1:{port},SSL://127.0.0.1:{tls_port}"
        return [
            f"listeners={advertised},CONTROLLER://127.0.0.1:{port + 1}",
            f"advertised.listeners={advertised}",
            "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SSL:SSL,CONTROLLER:PLAINTEXT",
            "ssl.keystore.type=PEM",
            f"ssl.keystore.location={self.store}",
        ]
