"""A share group whose members, called workers, are processes.

A worker is run as `PROGRAM NAME BOOTSTRAP GROUP TOPIC [KEY=VALUE]...`. It acknowledges each record as
harness/deliveries.py says, writes that file's lines to stdout, and leaves when stdin ends.
"""

import json
import os
import signal
import sys
from pathlib import Path

from harness import admin
from harness.builds import Command
from harness.commands import run
from harness.deliveries import Deliveries, Job
from harness.group import Group

CONFLUENT_WORKER = (sys.executable, "-B", "-m", "harness.confluent_worker")

QUICK_QUEUES = (
    *("--set", "group.share.heartbeat.interval.ms=200", "--set", "group.share.min.heartbeat.interval.ms=200"),
    *("--set", "offsets.topic.num.partitions=2"),
)
"""Flags for a node."""


class Workers(Group):
    def __init__(self, binary: Path, bootstrap: str, name: str, topic: str, directory: Path) -> None:
        super().__init__(bootstrap, name, topic, directory)
        self._binary = binary
        self.dead_letter_topic = f"dlq.{topic}"

    def configure(self, *settings: str) -> None:
        """Makes the group start at the earliest record, and gives it a dead-letter topic."""
        admin.create_topic(self.bootstrap, self.dead_letter_topic, 1, {"errors.deadletterqueue.group.enable": "true"})
        dead_letters = f"errors.deadletterqueue.topic.name={self.dead_letter_topic}"
        self.raudal("config", "set", "--group", self.name, dead_letters, *settings)
        reset = ("--create", "--share", "--topic", self.topic, "--to", "earliest")
        self.raudal("group", "reset-offsets", self.name, *reset)

    def join(self, program: Command = CONFLUENT_WORKER, *settings: str) -> str:
        return super().join(program, *settings)

    def kill(self, member: str) -> None:
        # A kill could cut one of the worker's writes to the journal short, whereas a stop lets it end.
        if (process := self._processes[member]).poll() is None:
            os.kill(process.pid, signal.SIGSTOP)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        super().kill(member)

    def raudal(self, *words: str) -> list[dict]:
        """Runs a command of `raudal`, and returns the JSON objects that it prints."""
        output = run(self._binary, *words, "--json", "--bootstrap", self.bootstrap)
        return [json.loads(line) for line in output.splitlines()]

    def partitions(self) -> list[dict]:
        return self.raudal("group", "describe", self.name)[0]["partitions"]

    def wait_until_drained(self) -> None:
        self.wait_until(lambda: {row["backlog"] for row in self.partitions()} == {0}, "the backlog to be worked off")

    def wait_for_answer(self, worker: str) -> None:
        """Waits until the broker has answered another of this worker's acknowledgements."""
        start = self.journal.path.stat().st_size

        def is_answered() -> bool:
            with self.journal.path.open("rb") as file:
                file.seek(start)
                return f"{worker} answered".encode() in file.read()

        self.wait_until(is_answered, f"work by {worker}")

    def deliveries(self) -> Deliveries:
        return Deliveries(self.journal.path.read_text().splitlines())

    def dead_letters(self) -> list[Job]:
        """Returns the records that the dead-letter topic names."""
        records = self.raudal("consume", self.dead_letter_topic)
        headers = [{header["key"]: header["value"] for header in record["headers"]} for record in records]
        assert all((it["__dlq.errors.group"], it["__dlq.errors.topic"]) == (self.name, self.topic) for it in headers)
        return [(int(it["__dlq.errors.partition"]), int(it["__dlq.errors.offset"])) for it in headers]
