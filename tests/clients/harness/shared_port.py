"""A secure node whose shards share one port on each listener, and guests that can resolve the shards' names."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from harness.builds import SUITE, build_go, build_java
from harness.guests import Franz, Java
from harness.node import MAX_SHARDS, broker_ids
from harness.programs import Program
from harness.secure import DOMAIN, LISTENERS, PASSWORD, Access, SecureNode, Settings

BOOTSTRAP_HOST = f"kafka.{DOMAIN}"
LIBRARIES = ["java", "confluent", "franz"]


class SharedPortNode(SecureNode):
    """Broker N is `bN.raudal.test`. Only `command` and the programs of `guest` can resolve that."""

    def __init__(self, binary: Path, directory: Path) -> None:
        super().__init__(binary, directory)
        names = ["localhost", BOOTSTRAP_HOST, *(f"b{broker}.{DOMAIN}" for broker in broker_ids(MAX_SHARDS))]
        (directory / "hosts").write_text(f"127.0.0.1 {' '.join(names)}\n")
        (directory / "nsswitch.conf").write_text("hosts: files\n")
        mounts = 'for file in hosts nsswitch.conf; do mount --bind "$0/$file" "/etc/$file" || exit; done; exec "$@"'
        self._client_wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounts, str(directory)]

    def start_securely(self, *flags: str, settings: Settings | None = None) -> None:
        templates = (f"--advertise={name}://b{{broker}}.{DOMAIN}" for name in LISTENERS)
        super().start_securely(*templates, *flags, settings=settings)

    def login(self, user: str, mechanism: str = "SCRAM-SHA-256", password: str = PASSWORD) -> Access:
        access = super().login(user, mechanism, password)
        return replace(access, bootstrap=access.bootstrap.replace("127.0.0.1", BOOTSTRAP_HOST))

    @contextmanager
    def guest(self, library: str) -> Iterator[Franz]:
        """Builds and runs the program for one of `LIBRARIES`."""
        match library:
            case "java":
                kind, command = Java, build_java("Guest", self._directory)
            case "franz":
                kind, command = Franz, build_go("franz/guest", self._directory)
            case _:
                kind, command = Franz, ("env", f"PYTHONPATH={SUITE}", sys.executable, "-m", "harness.confluent_guest")
        with closing(Program(*self._client_wrapper, *command)) as program:
            yield kind(program)
