"""Crashes and changes of the shard count lose, repeat and reorder nothing under live clients."""

import random
from collections.abc import Callable

import pytest

from harness import admin
from harness.load import MAX_UNACKNOWLEDGED, LiveConsumer, LiveProducer
from harness.node import PARTITIONS, Node, broker_ids
from harness.segments import log_files

# This is more than the producer keeps in flight, so the running process must have acknowledged some of them.
MIN_PROGRESS = 2 * MAX_UNACKNOWLEDGED
MORE_THAN_A_SEGMENT = 1100


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "flags",
    [(), ("--fsync", "interval"), ("--fsync", "never", "--append-io", "ring")],
    ids=["defaults", "interval", "never-ring"],
)
def test_kill_9_keeps_every_acknowledged_record_at_its_offset(
    unstarted_node: Node, topic: str, flags: tuple[str, ...], pytestconfig: pytest.Config
) -> None:
    node = unstarted_node
    node.start(*flags)
    admin.create_topic(node.bootstrap, topic, settings=admin.SMALLEST_SEGMENTS)
    rng = random.Random(0)

    with LiveProducer(node.bootstrap, topic, PARTITIONS) as producer:
        for _ in range(pytestconfig.getoption("--kill-rounds")):
            producer.advance(rng.randrange(MIN_PROGRESS, 2 * MIN_PROGRESS))
            node.kill()
            node.start(*flags)
        producer.advance(MORE_THAN_A_SEGMENT)

    assert admin.end_offsets(node.bootstrap, topic) == producer.counts
    with LiveConsumer(node.bootstrap, topic, PARTITIONS) as consumer:
        consumer.wait_for(producer.counts)
    for partition in range(PARTITIONS):
        assert len(log_files(node.data_dir, topic, partition)) > 1


@pytest.mark.parametrize("end", [Node.stop, Node.kill], ids=["sigterm", "sigkill"])
def test_restarts_from_2_to_1_to_4_shards_lose_nothing_and_leave_leaders_even(
    node: Node, topic: str, end: Callable[[Node], None]
) -> None:
    partitions = 8
    admin.create_topic(node.bootstrap, topic, partitions, admin.SMALLEST_SEGMENTS)

    with LiveConsumer(node.bootstrap, topic, partitions) as consumer:
        with LiveProducer(node.bootstrap, topic, partitions) as producer:

            def serves_both_clients_evenly(shards: int) -> None:
                producer.advance(MORE_THAN_A_SEGMENT)
                consumer.wait_for(list(producer.counts))
                leaders = admin.partitions_per_leader(node.bootstrap, topic)
                assert leaders == dict.fromkeys(broker_ids(shards), partitions // shards)

            serves_both_clients_evenly(2)
            for shards in (1, 4):
                end(node)
                node.start(shards=shards)
                serves_both_clients_evenly(shards)

        consumer.wait_for(producer.counts)
    assert admin.end_offsets(node.bootstrap, topic, partitions) == producer.counts
