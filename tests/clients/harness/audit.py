"""Checks a `LiveProducer`'s topic against the number of records that each partition has acknowledged."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from harness import admin
from harness.load import LiveConsumer, Workload
from harness.segments import Batch, each_batch, log_files
from harness.waiting import DEADLINE_S, wait_until


def check_records(bootstrap: str, topic: str, acknowledged: list[int], workload: Workload) -> None:
    """Checks that a new consumer gets each record once and in order, and no others. The producer must have ended."""
    ends = admin.end_offsets(bootstrap, topic, len(acknowledged))
    assert ends == acknowledged, f"{acknowledged} records were acknowledged, but the partitions end at {ends}"
    with LiveConsumer(bootstrap, topic, len(acknowledged), workload) as consumer:
        consumer.wait_for(acknowledged)


def check_replicas(data_dirs: Sequence[Path], topic: str, acknowledged: list[int]) -> int:
    """Checks that every node has the acknowledged records on its disk, in identical batches.

    Returns the number of batches.
    """
    batches = 0
    for partition, end in enumerate(acknowledged):
        replicas = {data_dir.name: each_batch(*log_files(data_dir, topic, partition)) for data_dir in data_dirs}
        offset = 0
        while offset < end:
            offset = _common_batch(replicas, f"{topic}-{partition}", offset).last_offset + 1
            batches += 1
        longer = [name for name, replica in replicas.items() if offset > end or next(replica, None)]
        assert not longer, f"{topic}-{partition} goes on past offset {end} on {longer}"
    return batches


def check_growing_replicas(
    data_dirs: Sequence[Path], topic: str, acknowledged: list[int], deadline_s: float = DEADLINE_S
) -> None:
    """Checks that the replicas are equal up to the acknowledged records.

    It parses only one segment of each, so it is quick enough to repeat.
    """
    for partition, end in enumerate(acknowledged):
        first, *others = (_written_before(data_dir, topic, partition, end, deadline_s) for data_dir in data_dirs)
        are_equal = first is not None and all(other == first for other in others)
        assert are_equal, f"the replicas of {topic}-{partition} differ before offset {end}"


def _written_before(data_dir: Path, topic: str, partition: int, end: int, deadline_s: float) -> bytes | None:
    """Waits until the segments hold the records before `end`, and returns their bytes.

    A running node writes its segments up to a second after its journal. Returns None if they never get that far.
    """

    def is_written() -> bool:
        return _bytes_before(log_files(data_dir, topic, partition), end) is not None

    with suppress(TimeoutError):
        wait_until(is_written, "the segments", deadline_s=deadline_s)
    return _bytes_before(log_files(data_dir, topic, partition), end)


def _bytes_before(logs: list[Path], end: int) -> bytes | None:
    """Returns the bytes of the batches before offset `end`, or None if the files end earlier."""
    logs = [log for log in logs if int(log.stem) < end]
    parts = [log.read_bytes() for log in logs[:-1]]
    # The last batch may be half written.
    with suppress(AssertionError, struct.error):
        for batch in each_batch(*logs[-1:]):
            parts.append(batch.data)
            if batch.last_offset + 1 >= end:
                return b"".join(parts)
    return None if end else b""


def _common_batch(replicas: dict[str, Iterator[Batch]], partition: str, offset: int) -> Batch:
    batches = {name: next(replica, None) for name, replica in replicas.items()}
    lacking = [name for name, batch in batches.items() if batch is None or batch.base_offset != offset]
    assert not lacking, f"{partition} lacks offset {offset} on {lacking}: {batches}"
    first, *others = batches.values()
    assert all(batch == first for batch in others), f"the replicas of {partition} differ at offset {offset}: {batches}"
    return first
