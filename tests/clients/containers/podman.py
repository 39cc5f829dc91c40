"""Running containers with Podman, and producing and consuming with kcat."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path

from harness.commands import run
from harness.waiting import wait_until

IMAGE = "localhost/raudal"
DEPLOY = Path(__file__).parents[3] / "deploy"
READY_LINE = "Transitioning from RECOVERY to RUNNING"
CGROUP_PARENT = "."
"""A relative parent keeps each container under the limits of the tests' own cgroup, and leaves no cgroup behind."""
RUN = ("run", f"--cgroup-parent={CGROUP_PARENT}")
RECORDS = sorted(f"key-{number}:value-{number}" for number in range(100))


def podman(*args: str | Path) -> str:
    return run("podman", *args).decode().strip()


def attempt(*command: str | Path) -> subprocess.CompletedProcess[str]:
    """Runs a command that may fail. Its stderr is part of its stdout."""
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)


def log_of(container: str) -> str:
    return attempt("podman", "logs", container).stdout


def is_healthy(container: str) -> bool:
    """Runs the image's health check. Podman schedules it only where systemd runs."""
    return attempt("podman", "healthcheck", "run", container).returncode == 0


def await_ready(container: str) -> None:
    def is_ready() -> bool:
        assert podman("inspect", "--format={{.State.Running}}", container) == "true"
        return is_healthy(container)

    wait_until(is_ready, f"{container} to be healthy", interval_s=0.2)


def start(*args: str) -> str:
    """Takes the arguments of `podman run`, and returns the container once it is healthy."""
    container = podman(*RUN, "--detach", *args)
    await_ready(container)
    return container


def stop(container: str) -> int:
    """Returns the exit status, which is 137 if the container ignored SIGTERM."""
    podman("stop", "--time=40", container)
    return int(podman("inspect", "--format={{.State.ExitCode}}", container))


def produce(bootstrap: str, topic: str, flags: Sequence[str] = ()) -> None:
    run("kcat", "-P", "-b", bootstrap, "-t", topic, "-K:", *flags, stdin="\n".join(RECORDS).encode())


def consume(bootstrap: str, topic: str, flags: Sequence[str] = ()) -> list[str]:
    return sorted(run("kcat", "-C", "-eq", "-b", bootstrap, "-t", topic, "-K:", *flags).decode().splitlines())


def brokers(bootstrap: str, flags: Sequence[str] = ()) -> dict[int, str]:
    """Returns each broker's advertised address, by its id."""
    metadata = json.loads(run("kcat", "-LJ", "-b", bootstrap, *flags))
    return {broker["id"]: broker["name"] for broker in metadata["brokers"]}
