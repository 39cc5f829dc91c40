"""What the exactly-once tests share: a cluster's flags, a program to kill and restart, and a reader of its output."""

import subprocess
from collections import defaultdict

from confluent_kafka import OFFSET_BEGINNING, KafkaError, TopicPartition

from harness.confluent import open_consumer
from harness.group import QUICK_REBALANCES
from harness.load import QUICK_RECONNECTS
from harness.waiting import DEADLINE_S, wait_until

NODE_FLAGS = (*QUICK_REBALANCES, "--set", "transaction.state.log.num.partitions=3")
TRANSACTION_TIMEOUT_MS = 5000
"""The transaction timeout, which is longer than a failover. A killed program's successor may have to wait this long."""


class Worker:
    """A program that a test kills and restarts. Only one process of it runs at a time."""

    def __init__(self, *command: object) -> None:
        self._command = [*map(str, command)]
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, *args: str) -> None:
        assert self._process is None
        self._process = subprocess.Popen([*self._command, *args], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)

    def check(self) -> None:
        assert not self._process.poll(), f"{self._command} exited with status {self._process.returncode}"

    def kill(self) -> None:
        self.check()
        self.close()

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait(DEADLINE_S)
            self._process = None


class Reader:
    """Follows a topic of one partition, whose keys are text and whose values are numbers."""

    def __init__(self, bootstrap: str, topic: str, isolation: str = "read_committed") -> None:
        self.values: dict[str, list[int]] = defaultdict(list)
        self._is_at_end = False
        settings = {"isolation.level": isolation, "enable.partition.eof": True, "fetch.wait.max.ms": 50}
        self._consumer = open_consumer(bootstrap, {**settings, "fetch.error.backoff.ms": 20, **QUICK_RECONNECTS})
        self._consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING)])

    def poll(self) -> None:
        while (message := self._consumer.poll(0)) is not None:
            if error := message.error():
                assert error.code() == KafkaError._PARTITION_EOF, error
            else:
                self.values[message.key().decode()].append(int(message.value()))
            self._is_at_end = bool(error)

    def read_to_end(self) -> dict[str, list[int]]:
        wait_until(lambda: self.poll() or self._is_at_end, "the end of the topic")
        return self.values

    def close(self) -> None:
        self._consumer.close()
