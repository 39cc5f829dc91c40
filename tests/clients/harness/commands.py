"""Running a command to its end, Kafka's tools among them."""

import subprocess
from pathlib import Path

KAFKA = Path(__file__).parents[3] / "scripts" / "kafka"


def run(*command: str | Path, stdin: bytes = b"") -> bytes:
    """Returns stdout. Stderr goes to pytest's report."""
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, check=True).stdout


def kafka_tool(name: str, *args: str) -> str:
    """Returns stdout and stderr together, since the tools report many faults only there and still exit with 0."""
    result = subprocess.run(
        [KAFKA, "tool", name, *args], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    assert result.returncode == 0, result.stdout
    return result.stdout
