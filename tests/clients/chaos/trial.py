"""Puts a cluster under load through rounds of faults, and audits what is left."""

import os
import random
import shutil
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime

from chaos import damage
from chaos.network import CLIENTS, Network
from chaos.plan import Fault, Round
from harness import admin, audit
from harness.cluster import NODE_IDS, Cluster
from harness.load import QUICK_RECONNECTS, LiveConsumer, LiveProducer, Workload
from harness.waiting import wait_until
from harness.workers import CONFLUENT_WORKER, QUICK_QUEUES, Workers

TOPIC = "chaos"
PARTITIONS = 6

# With the defaults, a round would spend 30 s waiting for the ISR to shrink, and 15 s for leadership to spread again.
NODE_FLAGS = ("--set", "replica.lag.time.max.ms=2000", "--set", "leader.imbalance.check.interval.seconds=1")
# The first scrub would otherwise begin 10 s after a start.
EAGER_SCRUB = ("--set", "raudal.scrub.interval.ms=1000")
# A killed worker's partitions and records would otherwise wait 45 s and 30 s for another worker.
QUICK_TAKEOVERS = (
    *("--set", "group.share.session.timeout.ms=1500", "--set", "group.share.min.session.timeout.ms=1500"),
    *("--set", "group.share.record.lock.duration.ms=2000", "--set", "group.share.min.record.lock.duration.ms=2000"),
)
WORKERS = 3

# Clients must give up on a silent leader and find the next one while the fault lasts.
SHORT_TIMEOUTS = {
    "socket.timeout.ms": 1200,
    "socket.connection.setup.timeout.ms": 1000,
    "topic.metadata.refresh.interval.ms": 250,
    "metadata.max.age.ms": 900_000,
}
# Small records at a steady rate make many batches, and logs that a wiped node copies quickly.
WORKLOAD = Workload(
    value_bytes=256,
    records_per_s=150,
    max_unacknowledged=50,
    pause_s=0.01,
    producer_settings={**SHORT_TIMEOUTS, "acks": "all", "request.timeout.ms": 1000, "message.timeout.ms": 0},
    consumer_settings={**SHORT_TIMEOUTS, "fetch.wait.max.ms": 100, "fetch.error.backoff.ms": 50},
)


class Trial:
    def __init__(self, cluster: Cluster, network: Network) -> None:
        self._cluster = cluster
        self._network = network
        self._producer = LiveProducer(cluster.bootstrap, TOPIC, PARTITIONS, WORKLOAD)
        self._consumer = LiveConsumer(cluster.bootstrap, TOPIC, PARTITIONS, WORKLOAD)
        self._data_dirs = [node.data_dir for node in cluster.nodes.values()]
        self._rng = random.Random()

    def run(self, rounds: Iterable[Round], flags: Iterable[str]) -> None:
        cluster = self._cluster
        cluster.found(*NODE_FLAGS, *EAGER_SCRUB, *QUICK_QUEUES, *QUICK_TAKEOVERS, *flags)
        admin.create_topic(cluster.bootstrap, TOPIC, PARTITIONS, admin.SMALLEST_SEGMENTS)
        cluster.wait_until_whole(TOPIC)

        node = cluster.nodes[NODE_IDS[0]]
        workers = Workers(node.binary, cluster.bootstrap, "workers", TOPIC, node.data_dir.parent)
        workers.configure()
        with self._consumer, closing(workers):
            with self._producer:
                for number, round_ in enumerate(rounds, 1):
                    _replace_oldest_worker(workers)
                    self._play(number, round_)
            acknowledged = self._producer.counts
            self._consumer.wait_for(acknowledged)
            workers.wait_until_drained()
            workers.leave(*workers.members)

        cluster.wait_until_whole(TOPIC)
        dead_letters = set(workers.dead_letters())
        workers.deliveries().check(acknowledged, dead_letters)
        print(f"The queue's workers accepted every record but for {len(dead_letters)} dead letters.")
        audit.check_records(cluster.bootstrap, TOPIC, acknowledged, WORKLOAD)
        for node in cluster.nodes.values():
            node.stop()
        batches = audit.check_replicas(self._data_dirs, TOPIC, acknowledged)
        print(f"All {sum(acknowledged)} records are there once and in order, in {batches} batches equal on every node.")

    def _play(self, number: int, round_: Round) -> None:
        # Make sure that both clients are working on every partition when the fault comes.
        self._producer.advance(1)
        acknowledged = list(self._producer.counts)
        self._consumer.wait_for(acknowledged)
        if round_.fault in (Fault.WIPE, *damage.DAMAGING_FAULTS):
            self._check_before_wipe(acknowledged)
        self._rng.seed(round_.seed)
        victim, peer, witness = self._choose_nodes(round_)

        role = "controller" if round_.hits_controller else "leader"
        link = f" to node {peer}" if round_.fault is Fault.CUT_ONE_LINK else ""
        what = f"{round_.fault}, {role} node {victim}{link}"
        print(f"{datetime.now(UTC):%H:%M:%S.%f} {number:3} {what:42}", end="", flush=True)
        started = time.monotonic()
        with self._inflicted(round_.fault, victim, peer, witness):
            self._cluster.wait_for(lambda view: not view.is_fully_replicated, "the fault to show", asking=[witness])
            # This is more than can have been in flight, so it shows that every partition accepts writes despite the
            # fault.
            self._producer.advance(WORKLOAD.max_unacknowledged + 1)
            lifted = time.monotonic()
        self._cluster.wait_until_whole(TOPIC)
        print(f"lasted {lifted - started:4.1f} s, healed in {time.monotonic() - lifted:4.1f} s", flush=True)

    def _check_before_wipe(self, acknowledged: list[int]) -> None:
        """Compares the replicas now, because the wipe would destroy the evidence of a replica that has diverged."""
        self._cluster.wait_until_whole(TOPIC)
        audit.check_growing_replicas(self._data_dirs, TOPIC, acknowledged)

    def _choose_nodes(self, round_: Round) -> tuple[int, int, int]:
        """Returns the fault's target, the node at the far end of a link that is cut, and the third node.

        Every replica is in the ISR by then.
        """
        view = self._cluster.wait_for(
            lambda view: view.is_whole and {*view.leaders(TOPIC)} - {view.controller},
            "a leader that is not the controller",
            asking=NODE_IDS[:1],
        )
        leaders = sorted({*view.leaders(TOPIC)} - {view.controller})
        victim = view.controller if round_.hits_controller else self._rng.choice(leaders)
        peer, witness = self._rng.sample([node_id for node_id in NODE_IDS if node_id != victim], 2)
        return victim, peer, witness

    @contextmanager
    def _inflicted(self, fault: Fault, victim: int, peer: int, witness: int) -> Iterator[None]:
        node = self._cluster.nodes[victim]
        match fault:
            case Fault.KILL | Fault.WIPE:
                node.kill()
                if fault is Fault.WIPE:
                    shutil.rmtree(node.data_dir)
                yield
                self._cluster.start(victim)
            case _ if fault in damage.DAMAGING_FAULTS:
                name = (TOPIC, self._rng.randrange(PARTITIONS))
                backup = damage.back_up(node.data_dir, *name)
                self._producer.advance(WORKLOAD.max_unacknowledged + 1)
                node.stop()
                is_repaired = damage.inflict(fault, node.data_dir, name, backup, self._rng)
                yield
                self._cluster.start(victim)
                wait_until(is_repaired, "the repair", interval_s=0.05)
            case Fault.PAUSE:
                os.kill(node.pid, signal.SIGSTOP)
                yield
                os.kill(node.pid, signal.SIGCONT)
            case _:
                far_ends = {
                    Fault.CUT_FROM_ALL: [peer, witness, CLIENTS],
                    Fault.CUT_FROM_PEERS: [peer, witness],
                    Fault.CUT_ONE_LINK: [peer],
                }
                with self._network.cut(victim, far_ends[fault]):
                    yield


def _replace_oldest_worker(workers: Workers) -> None:
    """Kills a worker of the queue, and fills the pool up again. A new worker must get work before the next fault."""
    if workers.members:
        workers.kill(workers.members[0])
    settings = QUICK_RECONNECTS | SHORT_TIMEOUTS | {"fetch.wait.max.ms": 100}
    while len(workers.members) < WORKERS:
        newest = workers.join(CONFLUENT_WORKER, *(f"{name}={value}" for name, value in settings.items()))
    workers.wait_for_answer(newest)
