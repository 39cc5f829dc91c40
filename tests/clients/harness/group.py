"""A consumer group whose members are processes.

A member is run as `PROGRAM NAME BOOTSTRAP GROUP TOPIC [KEY=VALUE]...`, with its library's defaults but for starting at
the earliest offset. It subscribes, writes the lines of harness/journal.py to stdout, and commits and leaves when stdin
ends. Any error that the library does not recover from makes it exit. A TOPIC that begins with `^` is a pattern.
"""

import subprocess
from collections.abc import Callable
from pathlib import Path

from confluent_kafka import ConsumerGroupTopicPartitions, KafkaError
from confluent_kafka.admin import AdminClient

from harness.builds import Command
from harness.journal import Journal, Offsets, records_between
from harness.load import QUICK_RECONNECTS
from harness.waiting import DEADLINE_S, wait_until

EAGER = ("group.protocol=classic", "heartbeat.interval.ms=200")
COOPERATIVE = (*EAGER, "partition.assignment.strategy=org.apache.kafka.clients.consumer.CooperativeStickyAssignor")
CONSUMER = ("group.protocol=consumer",)

QUICK_REBALANCES = (
    *("--set", "group.initial.rebalance.delay.ms=0"),
    *("--set", "group.consumer.heartbeat.interval.ms=200"),
    *("--set", "offsets.topic.num.partitions=2"),
)
"""Flags for a node."""

NOT_LOADED = {KafkaError.COORDINATOR_LOAD_IN_PROGRESS, KafkaError.COORDINATOR_NOT_AVAILABLE, KafkaError.NOT_COORDINATOR}


class Group:
    def __init__(self, bootstrap: str, name: str, topic: str, directory: Path) -> None:
        self.bootstrap = bootstrap
        self.name = name
        self.topic = topic
        self.journal = Journal(directory / f"{name}.journal")
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._joins = 0

    @property
    def members(self) -> list[str]:
        """Returns the names of the running members, oldest first."""
        return list(self._processes)

    def join(self, program: Command, *settings: str) -> str:
        """Starts a member without waiting for it to join. Returns its name, which is also its client id."""
        self._joins += 1
        member = f"{self.name}-{self._joins}"
        with self.journal.path.open("ab") as journal:
            self._processes[member] = subprocess.Popen(
                [*program, member, self.bootstrap, self.name, self.topic, *settings],
                stdin=subprocess.PIPE,
                stdout=journal,
            )
        return member

    def leave(self, *members: str) -> None:
        for member in members:
            self._processes[member].stdin.close()
        for member in members:
            assert self._processes[member].wait(DEADLINE_S) == 0, f"{member} failed"
            del self._processes[member]

    def kill(self, member: str) -> None:
        with self._processes.pop(member) as process:
            process.kill()

    def close(self) -> None:
        for member in self.members:
            self.kill(member)

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        def holds() -> object:
            for member, process in self._processes.items():
                assert process.poll() is None, f"{member} exited with status {process.returncode}"
            return condition()

        wait_until(holds, f"{what} in group {self.name}", interval_s=0.02)

    def wait_for_balance(self, partitions: Offsets) -> None:
        """Waits until the running members, and no others, share exactly these partitions evenly."""

        def is_balanced() -> bool:
            shares = [self.journal.owned(member) for member in self.members]
            owned = sorted(partition for share in shares for partition in share)
            return owned == sorted(partitions) and max(map(len, shares)) - min(map(len, shares)) <= 1

        self.wait_until(is_balanced, f"{self.members} to share the partitions")

    def wait_for_reads(self, ends: Offsets) -> None:
        expected = set(records_between({}, ends))
        self.wait_until(lambda: expected <= set(self.journal.reads()), f"reads up to {ends}")

    def wait_for_commits(self, ends: Offsets) -> None:
        self.wait_until(lambda: self.journal.acknowledged() == ends, f"commits of {ends}")

    def settle(self, ends: Offsets) -> None:
        self.wait_for_balance(ends)
        self.wait_for_commits(ends)

    def committed(self) -> Offsets:
        """Returns the group's committed offsets from the broker, once that has loaded the group."""
        client = self._admin()
        offsets: Offsets = {}

        def is_answered() -> bool:
            answers = client.list_consumer_group_offsets([ConsumerGroupTopicPartitions(self.name)])
            answer = answers[self.name]
            if (error := answer.exception(DEADLINE_S)) and error.args[0].code() in NOT_LOADED:
                return False
            offsets.update({f"{item.topic}-{item.partition}": item.offset for item in answer.result().topic_partitions})
            return True

        self.wait_until(is_answered, "the coordinator")
        return offsets

    def protocol(self) -> str:
        """Returns the group's protocol as the broker reports it: `classic` or `consumer`."""
        client = self._admin()
        return client.describe_consumer_groups([self.name])[self.name].result(DEADLINE_S).type.name.lower()

    def _admin(self) -> AdminClient:
        return AdminClient({"bootstrap.servers": self.bootstrap, **QUICK_RECONNECTS})
