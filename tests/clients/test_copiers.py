"""Transactional copiers copy every record exactly once, while they and the nodes of a cluster are killed.

A copier takes the flags of Kafka's TransactionalMessageCopier. It copies partition 0 of a topic, commits its position
in the same transaction, and aborts one transaction in three. An error that it cannot abort on makes it exit.
For a longer run: `scripts/test-clients -k copiers --chaos-rounds 10 --chaos-seed 7`.
"""

import random
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from confluent_kafka import Producer

from harness import admin
from harness.builds import SUITE, Command, build_go, java_command
from harness.cluster import NODE_IDS, Cluster
from harness.transactions import NODE_FLAGS, TRANSACTION_TIMEOUT_MS, Reader, Worker
from harness.waiting import DEADLINE_S, wait_until

INPUTS = ("north", "south")
"""The input topics.

Each has its own copier, and its name as the key of its records. Their transactions interleave in the output.
"""
OUTPUT = "copies"
RECORDS_PER_ROUND = 20_000
# Small transactions make the copy outlast the faults, and large ones then finish it soon.
SMALL = 4
LARGE = 4000


@pytest.fixture(params=["java", "confluent", "franz"])
def copier(request: pytest.FixtureRequest, tmp_path: Path) -> Command:
    if request.param == "java":
        tool = java_command("org.apache.kafka.tools.TransactionalMessageCopier")
        return (*tool, "--input-partition", "0", "--enable-random-aborts")
    if request.param == "confluent":
        return (sys.executable, "-P", SUITE / "harness" / "confluent_copier.py")
    return build_go("franz/copier", tmp_path)


class Copy:
    def __init__(self, cluster: Cluster, copier: Command, cleanup: ExitStack) -> None:
        self.total = 0
        self._cluster = cluster
        self.committed = cleanup.enter_context(closing(Reader(cluster.bootstrap, OUTPUT)))
        self._written = cleanup.enter_context(closing(Reader(cluster.bootstrap, OUTPUT, "read_uncommitted")))
        self._copiers = [
            Worker(
                *copier,
                *("--broker-list", cluster.bootstrap, "--input-topic", name, "--output-topic", OUTPUT),
                *("--consumer-group", name, "--transactional-id", name),
                *("--transaction-timeout", TRANSACTION_TIMEOUT_MS),
            )
            for name in INPUTS
        ]
        for worker in self._copiers:
            cleanup.callback(worker.close)

    def run_round(self, victims: list[int]) -> None:
        self._feed()
        self._start_copiers(SMALL)
        self._wait_for_commits_and_aborts()
        for victim in victims:
            print(f"killing node {victim}")
            self._cluster.nodes[victim].kill()
            self._wait_for_commits_and_aborts()
            self._cluster.start(victim)
            self._cluster.wait_until_whole()
            self._wait_for_commits_and_aborts()
        self._kill_copiers()
        self._written.poll()
        assert max(map(max, self._written.values.values())) < self.total - 1, "the copy ended before the faults"

        self._start_copiers(LARGE)
        self._wait_for_each(lambda name: self.total - 1 in self.committed.values[name], "the last records")
        self._kill_copiers()

    def _feed(self) -> None:
        producer = Producer({"bootstrap.servers": self._cluster.bootstrap, "enable.idempotence": True})
        for name in INPUTS:
            for number in range(self.total, self.total + RECORDS_PER_ROUND):
                producer.produce(name, str(number), name)
        assert producer.flush(DEADLINE_S) == 0
        self.total += RECORDS_PER_ROUND

    def _start_copiers(self, transaction_size: int) -> None:
        for worker in self._copiers:
            worker.start("--transaction-size", str(transaction_size))

    def _kill_copiers(self) -> None:
        for worker in self._copiers:
            worker.kill()

    def _wait_for_commits_and_aborts(self) -> None:
        """Waits for more than the one transaction that a fault may have caught."""
        self._poll()
        commits = {name: len(self.committed.values[name]) + 3 * SMALL for name in INPUTS}
        repeats = {name: self._repeats(name) + 2 * SMALL for name in INPUTS}
        self._wait_for_each(lambda name: self._repeats(name) >= repeats[name], "aborts")
        self._wait_for_each(lambda name: len(self.committed.values[name]) >= commits[name], "commits")

    def _repeats(self, name: str) -> int:
        """Returns how many records were written more than once, which happens only after an abort."""
        return len(self._written.values[name]) - len(set(self._written.values[name]))

    def _wait_for_each(self, condition: Callable[[str], bool], what: str) -> None:
        wait_until(lambda: self._poll() or all(map(condition, INPUTS)), f"{what} of each copier", interval_s=0.02)

    def _poll(self) -> None:
        for worker in self._copiers:
            worker.check()
        self.committed.poll()
        self._written.poll()


# Every wait has its own deadline, and the number of rounds has no limit.
@pytest.mark.timeout(0)
def test_each_record_is_copied_once_and_in_order_despite_aborts_and_kills(
    unstarted_cluster: Cluster, copier: Command, pytestconfig: pytest.Config
) -> None:
    cluster = unstarted_cluster
    cluster.found(*NODE_FLAGS)
    for topic in (*INPUTS, OUTPUT):
        admin.create_topic(cluster.bootstrap, topic, 1)
    cluster.wait_until_whole(*INPUTS, OUTPUT)
    rng = random.Random(pytestconfig.getoption("--chaos-seed"))

    with ExitStack() as cleanup:
        copy = Copy(cluster, copier, cleanup)
        for _ in range(pytestconfig.getoption("--chaos-rounds")):
            # Killing each node in turn hits every coordinator and leader.
            copy.run_round(rng.sample(NODE_IDS, len(NODE_IDS)))

        expected = {name: list(range(copy.total)) for name in INPUTS}
        assert copy.committed.values == expected
        with closing(Reader(cluster.bootstrap, OUTPUT)) as latecomer:
            assert latecomer.read_to_end() == expected
