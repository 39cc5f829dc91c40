"""scripts/cluster starts three nodes for a user, and leaves none behind."""

import os
import re
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest
from confluent_kafka.admin import AdminClient

from harness import admin
from harness.client import Client, round_trip
from harness.commands import KAFKA
from harness.ports import free_ports
from harness.records import sample_records
from harness.waiting import DEADLINE_S


@contextmanager
def script(binary: Path, directory: Path, port: object, *flags: str) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        [KAFKA.with_name("cluster"), *flags],
        env={**os.environ, "RAUDAL_BIN": str(binary), "CLUSTER_DIR": str(directory), "CLUSTER_PORT": str(port)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,
        # A shell cannot trap a signal that it inherits as ignored, as a background job's SIGINT is.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def test_it_says_how_to_connect_passes_flags_on_and_stops_at_ctrl_c(
    binary: Path, scratch: Path, confluent: Client, topic: str
) -> None:
    with script(binary, scratch, free_ports(6)[0], "--shards", "1") as process:
        greeting = ""
        while "Ctrl-C" not in greeting:
            line = process.stdout.readline()
            assert line, greeting
            greeting += line
        (bootstrap,) = re.findall(r"bootstrap\.servers=(\S+)", greeting)
        pids = re.findall(r"process (\d+)", greeting)

        admin.create_topic(bootstrap, topic)
        round_trip(confluent, bootstrap, topic, "none", sample_records(100))
        assert sorted(AdminClient({"bootstrap.servers": bootstrap}).list_topics(timeout=DEADLINE_S).brokers) == [
            1,
            2,
            3,
        ]

        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(DEADLINE_S) == 0

    assert [Path("/proc", pid).exists() for pid in pids] == [False] * 3
    assert ["shard stopped" in log.read_text() for log in scratch.glob("node-*.log")] == [True] * 3


@pytest.mark.parametrize(
    ("port", "complaint"),
    [(None, r"(?s)node \d did not start.*--no-such-flag"), ("many", "CLUSTER_PORT must be a number")],
    ids=["flag", "port"],
)
def test_it_explains_bad_input(binary: Path, scratch: Path, port: str | None, complaint: str) -> None:
    with script(binary, scratch, port or free_ports(6)[0], "--no-such-flag") as process:
        output, _ = process.communicate(timeout=DEADLINE_S)

    assert process.returncode != 0
    assert re.search(complaint, output)
