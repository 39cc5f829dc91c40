"""A small file system fills up and is freed under live clients. Nothing is lost, and the node never restarts."""

import errno
import shutil
from pathlib import Path

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient

from harness import admin
from harness.load import MAX_UNACKNOWLEDGED, LiveConsumer, LiveProducer
from harness.node import PARTITIONS, Node
from harness.waiting import DEADLINE_S, wait_until

DISK_BYTES = 48 << 20
MORE_THAN_A_SEGMENT = 1100


def start_on_small_disk(node: Node, *flags: str) -> Path:
    """Starts the node on a small file system in its own mount namespace. Returns the path to that from outside."""
    node.data_dir.mkdir()
    mount = f'mount -t tmpfs -o size={DISK_BYTES} tmpfs "$0" && exec "$@"'
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(node.data_dir)]
    node.start("--set", "log.retention.check.interval.ms=50", *flags, wrapper=wrapper)
    return Path(f"/proc/{node.pid}/root{node.data_dir}")


def test_appends_stop_short_of_a_full_disk_and_resume_when_retention_has_freed_space(
    unstarted_node: Node, topic: str
) -> None:
    node = unstarted_node
    disk = start_on_small_disk(node)
    admin.create_topic(node.bootstrap, topic, settings=admin.SMALLEST_SEGMENTS)
    client = AdminClient({"bootstrap.servers": node.bootstrap})

    with LiveConsumer(node.bootstrap, topic, PARTITIONS) as consumer:
        with LiveProducer(node.bootstrap, topic, PARTITIONS) as producer:
            wait_until(lambda: shutil.disk_usage(disk).free <= DISK_BYTES // 10, "the disk to fill")
            reached = list(producer.counts)
            consumer.wait_for(reached)
            assert shutil.disk_usage(disk).free > DISK_BYTES // 20

            trims = [TopicPartition(topic, partition, count) for partition, count in enumerate(reached)]
            for trimmed in client.delete_records(trims).values():
                trimmed.result(DEADLINE_S)
            producer.advance(MORE_THAN_A_SEGMENT)
        consumer.wait_for(producer.counts)


@pytest.mark.parametrize(
    "flags",
    [(), ("--fsync", "interval"), ("--fsync", "never", "--append-io", "ring")],
    ids=["defaults", "interval", "never-ring"],
)
def test_a_disk_that_something_else_fills_only_delays_appends(
    unstarted_node: Node, topic: str, flags: tuple[str, ...]
) -> None:
    node = unstarted_node
    disk = start_on_small_disk(node, "--preallocate-bytes", "0", *flags)
    admin.create_topic(node.bootstrap, topic, settings=admin.SMALLEST_SEGMENTS)
    admin.create_topic(node.bootstrap, "spare")
    client = AdminClient({"bootstrap.servers": node.bootstrap})
    # The filler takes half of the disk first, so that removing it is sure to free enough space.
    filler = disk / "filler"
    filler.write_bytes(bytes(DISK_BYTES // 2))

    with LiveProducer(node.bootstrap, topic, PARTITIONS) as producer:
        producer.advance(MAX_UNACKNOWLEDGED)
        with filler.open("ab", buffering=0) as file, pytest.raises(OSError, match=rf"\[Errno {errno.ENOSPC}\]"):
            file.writelines(bytes(1 << 20) for _ in range(DISK_BYTES >> 20))

        with LiveConsumer(node.bootstrap, topic, PARTITIONS) as consumer:
            consumer.wait_for(list(producer.counts))
        client.delete_topics(["spare"])["spare"].result(DEADLINE_S)

        filler.unlink()
        producer.advance(MORE_THAN_A_SEGMENT)

    assert admin.end_offsets(node.bootstrap, topic) == producer.counts
    with LiveConsumer(node.bootstrap, topic, PARTITIONS) as consumer:
        consumer.wait_for(producer.counts)
