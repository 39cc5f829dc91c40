"""Measures a group coordinator: the cost of a commit, and the time that a large group takes to settle."""

import contextlib
import os
from collections.abc import Iterator

from . import clients, protocol
from .brokers import TOPIC_PREFIX, Broker, Kafka
from .lab import Lab
from .results import Sample

TOPIC = TOPIC_PREFIX + "groups"
COMMITTING_GROUPS = 16
MEMBERS = 200
PARTITIONS = 1000
PROTOCOLS = ("classic", "consumer")


@contextlib.contextmanager
def topic(broker: Broker, partitions: int) -> Iterator[None]:
    clients.run("create", broker.port, TOPIC, f"-partitions {partitions}")
    try:
        yield
    finally:
        # Raudal needs no deletion, because its whole directory is removed after each sample.
        if isinstance(broker, Kafka):
            protocol.delete_topic(broker.port, TOPIC)


def timed(broker: Broker, name: str, flags: str) -> Sample:
    return clients.timed(broker.pid, clients.command(name, broker.port, TOPIC, flags))


def closed_loop(broker: Broker, name: str, count: int, partitions: int, duration_s: float, warmup_s: float) -> Sample:
    """Runs a workload in which `count` clients each commit as fast as the broker answers."""
    flags = f"-clients {count} -partitions {partitions} -warmup {warmup_s}s -duration {duration_s:.3f}s"
    with topic(broker, partitions):
        run = timed(broker, name, flags)
    options = broker.options
    return {
        "commits_per_cpu_s": run["commits"] / run["cpu_s"],
        "requests_per_s": run["commits"] / run["duration_s"],
        "broker_percent": 100 * run["cpu_s"] / run["duration_s"] / len(options.broker_cpus),
        "generator_percent": 100 * run["generator_s"] / run["duration_s"] / len(options.load_cpus),
    }


def commit_for(broker: Broker, duration_s: float, warmup_s: float = 0) -> Sample:
    return closed_loop(broker, "commit", COMMITTING_GROUPS, 1, duration_s, warmup_s)


def commits(lab: Lab, name: str) -> Sample:
    with lab.broker(name) as broker:
        return lab.once_compiled(broker, lambda: commit_for(broker, lab.options.duration_s, lab.options.warmup_s))


def settle_each_protocol(broker: Broker) -> Sample:
    sample: Sample = {}
    for name in PROTOCOLS:
        run = timed(broker, "settle", f"-clients {MEMBERS} -partitions {PARTITIONS} -protocol {name}")
        sample |= {f"{name}_s": run["settle_s"], f"{name}_cpu_s": run["cpu_s"]}
    return sample


def settle(lab: Lab, name: str) -> Sample:
    """Measures both protocols in one sample, because creating and deleting the topic takes as long as a rebalance."""
    with lab.broker(name) as broker, topic(broker, PARTITIONS):
        if isinstance(broker, Kafka) and not broker.has_rebalanced:
            settle_each_protocol(broker)
            broker.has_rebalanced = True
        os.sync()
        return settle_each_protocol(broker)
