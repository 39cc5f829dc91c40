"""Measures how long a node with very many partitions takes to start and to stop."""

import contextlib
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import host, load
from .brokers import TOPIC_PREFIX, Broker
from .lab import Lab
from .results import Sample

# One request may add at most this many partitions.
TOPIC_PARTITIONS = 10_000
START_TOPICS = 10
# While one writer fills the page cache, the other keeps the disk busy with its sync.
BUSY_WRITERS = 2
BUSY_FILE_MIB = 256
LONGEST_STOP_S = 600


def write_to_each_partition(broker: Broker, topics: int) -> None:
    """Appends one record to each partition of these many topics, and creates the topics if necessary."""
    partitions = max(1, int(TOPIC_PARTITIONS * broker.options.data_fraction))
    flags = f"--partitions {partitions} --records {partitions} --batch-size 0 --warmup 0"
    for topic in range(topics):
        load.bench(
            broker, f"produce --topic {TOPIC_PREFIX}{topic} --keep-topic {flags} --duration {load.LONGEST_RUN_S}"
        )


@contextlib.contextmanager
def busy_disk(directory: Path) -> Iterator[None]:
    """Keeps the disk busy during the block, with threads that each rewrite and sync a large file again and again."""
    has_ended = threading.Event()
    has_written = threading.Event()
    mebibyte = os.urandom(host.MIB)

    def rewrite() -> None:
        with tempfile.NamedTemporaryFile(dir=directory) as file:
            while not has_ended.is_set():
                for index in range(BUSY_FILE_MIB):
                    os.pwrite(file.fileno(), mebibyte, index * host.MIB)
                has_written.set()
                os.fsync(file.fileno())

    with ThreadPoolExecutor(BUSY_WRITERS) as pool:
        writers = [pool.submit(rewrite) for _ in range(BUSY_WRITERS)]
        try:
            host.wait_until(has_written.is_set, "the writers that keep the disk busy")
            yield
        finally:
            has_ended.set()
    for writer in writers:
        writer.result()


def timed_stop_s(broker: Broker) -> float:
    with busy_disk(broker.options.work_dir):
        began_s = time.monotonic()
        broker.stop(LONGEST_STOP_S)
        return time.monotonic() - began_s


def start_with_many_partitions(lab: Lab, name: str) -> Sample:
    with lab.broker(name) as broker:
        write_to_each_partition(broker, START_TOPICS)
        broker.stop(LONGEST_STOP_S)
        launched_s = broker.start()
        return {"start_cpu_s": host.cpu_s(broker.pid), "start_s": time.monotonic() - launched_s}


def stop_on_busy_disk(lab: Lab, name: str) -> Sample:
    """Times two stops. The first creates each partition's checkpoint and indexes, and the second replaces files."""
    with lab.broker(name) as broker:
        write_to_each_partition(broker, 1)
        first_stop_s = timed_stop_s(broker)
        broker.start()
        write_to_each_partition(broker, 1)
        return {"first_stop_s": first_stop_s, "later_stop_s": timed_stop_s(broker)}
