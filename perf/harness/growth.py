"""Measures whether a metadata change costs more in a larger cluster, and whether unused memory is given back."""

import contextlib
import os
import struct
import time
from collections.abc import Callable, Iterator, Sequence

from . import host, protocol
from .brokers import Broker
from .lab import Lab
from .protocol import Connection, array, string
from .results import Sample

CREATE_TOPICS = (19, 2)
FIND_COORDINATOR = (10, 0)
OFFSET_COMMIT = (8, 2)
DELETE_GROUPS = (42, 0)
# The number of topics that are created, altered or deleted one at a time for a figure.
CHANGES = 200
NAMES_PER_REQUEST = 500
# Groups are created through this many connections, so that their commits share syncs.
COMMITS_AT_ONCE = 50
# The time after which the memory that is left is measured.
RELEASE_S = 60

TOPIC_COUNTS = ("1,000 topics", "10,000 topics")
GROUP_COUNTS = ("10,000 groups", "100,000 groups")


def batches(names: Sequence[str]) -> Iterator[Sequence[str]]:
    return (names[start : start + NAMES_PER_REQUEST] for start in range(0, len(names), NAMES_PER_REQUEST))


def numbered(prefix: str, count: float) -> list[str]:
    return [f"{prefix}-{number}" for number in range(max(1, int(count)))]


def count_in(variant: str, lab: Lab) -> float:
    return int(variant.split()[0].replace(",", "")) * lab.options.data_fraction


def check_each(response: bytes, names: Sequence[str], action: str) -> None:
    """Checks a response in which each of `names` is followed by its error code."""
    for name in names:
        code_at = response.index(string(name)) + len(string(name))
        protocol.check(response[code_at : code_at + 2], f"{action} {name}")


def create_topics(connection: Connection, names: Sequence[str]) -> None:
    """Creates topics of one partition each."""
    for batch in batches(names):
        topics = array([string(name) + struct.pack(">ihii", 1, 1, 0, 0) for name in batch])
        body = topics + struct.pack(">i?", protocol.TIMEOUT_S * 1000, False)
        check_each(connection.call(CREATE_TOPICS, body), batch, "create topic")


def delete_topics(connection: Connection, names: Sequence[str]) -> None:
    for batch in batches(names):
        body = array([string(name) for name in batch]) + struct.pack(">i", protocol.TIMEOUT_S * 1000)
        check_each(connection.call(protocol.DELETE_TOPICS, body), batch, "delete topic")


def commit_offsets(broker: Broker, groups: Sequence[str], topic: str) -> None:
    """Creates the groups by committing one offset of `topic` for each."""
    offsets = array([string(topic) + array([struct.pack(">iq", 0, 1) + string("")])])
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(Connection(broker.port)) for _ in groups[:COMMITS_AT_ONCE]]
        host.wait_until(
            lambda: connections[0].call(FIND_COORDINATOR, string(groups[0]))[:2] == b"\0\0", "a coordinator"
        )
        for start in range(0, len(groups), COMMITS_AT_ONCE):
            commits = list(zip(connections, groups[start : start + COMMITS_AT_ONCE], strict=False))
            for connection, group in commits:
                connection.send(OFFSET_COMMIT, string(group) + struct.pack(">ihq", -1, 0, -1) + offsets)
            for connection, group in commits:
                protocol.check(connection.receive()[-2:], f"commit an offset for {group}")


def delete_groups(connection: Connection, groups: Sequence[str]) -> None:
    for batch in batches(groups):
        check_each(connection.call(DELETE_GROUPS, array([string(group) for group in batch])), batch, "delete group")


@contextlib.contextmanager
def one_shard(lab: Lab, flags: str = "") -> Iterator[tuple[Broker, Connection]]:
    """Yields a node whose only shard coordinates every group, and a connection to it."""
    with lab.raudal(f"--shards 1 {flags}") as broker, Connection(broker.port) as connection:
        yield broker, connection


def cpu_ms_each(broker: Broker, names: Sequence[str], change: Callable[[str], None]) -> float:
    """Makes one change for each name, and returns the broker's mean CPU time for a change."""
    os.sync()
    time.sleep(broker.options.warmup_s)
    before_s = host.cpu_s(broker.pid)
    for name in names:
        change(name)
    return 1000 * (host.cpu_s(broker.pid) - before_s) / len(names)


def change_beside_topics(lab: Lab, variant: str) -> Sample:
    existing = numbered("topic", count_in(variant, lab))
    # The changed topics are spread among the existing ones, so that they do not all sort into one place.
    changed = [f"topic-{number * len(existing) // CHANGES}-new-{number}" for number in range(CHANGES)]
    with one_shard(lab) as (broker, connection):

        def alter(name: str) -> None:
            protocol.set_config(broker.port, protocol.TOPIC_RESOURCE, name, "retention.ms", "1000000")

        create_topics(connection, existing)
        return {
            "create_cpu_ms": cpu_ms_each(broker, changed, lambda name: create_topics(connection, [name])),
            "alter_cpu_ms": cpu_ms_each(broker, changed, alter),
            "delete_cpu_ms": cpu_ms_each(broker, changed, lambda name: delete_topics(connection, [name])),
        }


def delete_beside_groups(lab: Lab, variant: str) -> Sample:
    """Deletes topics that each have the offsets of one group, while all the other groups read another topic."""
    deleted = numbered("deleted", CHANGES)
    with one_shard(lab) as (broker, connection):
        create_topics(connection, ["kept", *deleted])
        commit_offsets(broker, numbered("group", count_in(variant, lab)), "kept")
        for name in deleted:
            commit_offsets(broker, [f"reader-of-{name}"], name)
        return {"delete_cpu_ms": cpu_ms_each(broker, deleted, lambda name: delete_topics(connection, [name]))}


@contextlib.contextmanager
def with_connections(broker: Broker, _: Connection, count: float) -> Iterator[None]:
    with contextlib.ExitStack() as connections:
        for _number in range(int(count)):
            connections.enter_context(Connection(broker.port)).call(protocol.API_VERSIONS, b"")
        yield


@contextlib.contextmanager
def with_topics(_: Broker, connection: Connection, count: float) -> Iterator[None]:
    topics = numbered("topic", count)
    create_topics(connection, topics)
    yield
    delete_topics(connection, topics)


@contextlib.contextmanager
def with_groups(broker: Broker, connection: Connection, count: float) -> Iterator[None]:
    groups = numbered("group", count)
    commit_offsets(broker, groups, "kept")
    yield
    delete_groups(connection, groups)


MEMORY_LOADS = {"8,000 connections": with_connections, "10,000 topics": with_topics, "100,000 groups": with_groups}


def memory_after(lab: Lab, variant: str) -> Sample:
    with one_shard(lab, "--max-connections 8100") as (broker, connection):
        # The first group creates `__consumer_offsets`, whose partitions stay.
        create_topics(connection, ["kept"])
        commit_offsets(broker, ["kept"], "kept")
        before_mib = host.memory_mib(broker.pid)["anon_mib"]
        with MEMORY_LOADS[variant](broker, connection, count_in(variant, lab)):
            loaded_mib = host.memory_mib(broker.pid)["anon_mib"]
        time.sleep(RELEASE_S * lab.options.data_fraction)
        return {
            "before_mib": before_mib,
            "loaded_mib": loaded_mib,
            "after_mib": host.memory_mib(broker.pid)["anon_mib"],
        }
