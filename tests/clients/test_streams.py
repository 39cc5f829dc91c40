"""A stateful Kafka Streams application counts exactly once across a node's death and the loss of its own state."""

import random
import shutil
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from confluent_kafka import Producer

from harness import admin
from harness.builds import build_java
from harness.cluster import Cluster
from harness.load import QUICK_RECONNECTS
from harness.transactions import NODE_FLAGS, TRANSACTION_TIMEOUT_MS, Reader, Worker
from harness.waiting import DEADLINE_S, wait_until

WORDS = ("río", "arroyo", "cauce", "delta", "orilla", "vado", "presa", "caudal")
WINDOW_MS = 60_000
CHANGELOG = "counter-totals-changelog"
REPARTITION = "counter-totals-repartition"
SETTINGS = (
    f"transaction.timeout.ms={TRANSACTION_TIMEOUT_MS}",
    # A static member takes the killed instance's place without waiting for its session to expire.
    "group.instance.id=counter",
    *("reconnect.backoff.max.ms=100", "retry.backoff.max.ms=100", "fetch.max.wait.ms=50"),
)


class Counting:
    """Sends words while the test waits, so that each fault hits work in progress."""

    def __init__(self, bootstrap: str, application: Worker, counts: Reader, rng: random.Random) -> None:
        self.sent: Counter[str] = Counter()
        self._application = application
        self._counts = counts
        self._rng = rng
        self._start_ms = int(time.time() * 1000) - 3 * WINDOW_MS
        self._producer = Producer({"bootstrap.servers": bootstrap, "enable.idempotence": True, **QUICK_RECONNECTS})

    def advance(self) -> None:
        """Waits until words that are yet to be sent have been counted."""
        goal = self.sent.total() + 100
        wait_until(lambda: self._send() or self._counted() >= goal, f"{goal} words to be counted", interval_s=0.02)

    def finish(self) -> None:
        assert self._producer.flush(DEADLINE_S) == 0
        wait_until(lambda: self._counted() >= self.sent.total(), "every word to be counted", interval_s=0.02)

    def _send(self) -> None:
        for word in self._rng.choices(WORDS, k=5):
            timestamp_ms = self._start_ms + self._rng.randrange(3 * WINDOW_MS)
            self._producer.produce("words", word, str(self.sent.total()), timestamp=timestamp_ms)
            self.sent[f"{word}@{timestamp_ms - timestamp_ms % WINDOW_MS}"] += 1

    def _counted(self) -> int:
        self._application.check()
        self._counts.poll()
        return sum(map(len, self._counts.values.values()))


# Every wait has its own deadline, and the number of rounds has no limit.
@pytest.mark.timeout(0)
def test_windowed_totals_are_exact_after_a_node_is_killed_and_the_state_is_restored_from_its_changelog(
    unstarted_cluster: Cluster, scratch: Path, pytestconfig: pytest.Config
) -> None:
    cluster = unstarted_cluster
    cluster.found(*NODE_FLAGS)
    admin.create_topic(cluster.bootstrap, "words", 3)
    admin.create_topic(cluster.bootstrap, "counts", 1)
    cluster.wait_until_whole("words", "counts")
    rng = random.Random(pytestconfig.getoption("--chaos-seed"))
    state = scratch / "state"
    java, *arguments = build_java("WindowCounts", scratch)
    # A killed JVM leaves its copy of RocksDB's library in the temporary directory.
    command = (java, f"-Djava.io.tmpdir={scratch}", *arguments, cluster.bootstrap, f"state.dir={state}", *SETTINGS)

    with closing(Worker(*command)) as application, closing(Reader(cluster.bootstrap, "counts")) as counts:
        counting = Counting(cluster.bootstrap, application, counts, rng)
        application.start()
        counting.advance()
        for _ in range(pytestconfig.getoption("--chaos-rounds")):
            victim = rng.choice(cluster.wait_until_whole(CHANGELOG, REPARTITION).leaders(CHANGELOG))
            counting.advance()
            cluster.nodes[victim].kill()
            counting.advance()
            application.kill()
            shutil.rmtree(state)
            application.start()
            cluster.start(victim)
            counting.advance()
        counting.finish()

        # A lost or repeated update, or a store that restarted from nothing, would break a sequence.
        assert counts.read_to_end() == {key: list(range(1, total + 1)) for key, total in counting.sent.items()}
