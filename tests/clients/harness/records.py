"""Records as the tests send and read them."""

import random
import time
from dataclasses import dataclass, field

CODECS = ("none", "gzip", "snappy", "lz4", "zstd")
"""The codecs, in the order of their ids in a batch's attributes."""

Headers = tuple[tuple[str, bytes], ...]


@dataclass(frozen=True)
class Record:
    key: bytes
    value: bytes | None = field(repr=False)
    headers: Headers
    # The timestamp is not compared, because not every client can choose it.
    timestamp_ms: int = field(compare=False)


@dataclass(frozen=True)
class Fetched:
    partition: int
    offset: int
    record: Record


def sample_records(count: int) -> list[Record]:
    """Binary, compressible records of 1 KiB on average, with unique keys and past timestamps out of order."""
    rng = random.Random(count)
    start_ms = int(time.time() - 3600) * 1000
    header_sets: list[Headers] = [
        (),
        (("origin", "río".encode()), ("hop", b"1"), ("hop", b"2")),
    ]
    return [
        Record(
            key=b"%d\x00\xff" % index,
            value=None if index == count // 3 else rng.randbytes(32) * rng.randrange(16, 49),
            headers=header_sets[index * len(header_sets) // count],
            timestamp_ms=start_ms + 10 * (index + rng.randrange(-20, 20)),
        )
        for index in range(count)
    ]


def by_partition(fetched: list[Fetched]) -> dict[int, list[Fetched]]:
    partitions: dict[int, list[Fetched]] = {}
    for item in fetched:
        partitions.setdefault(item.partition, []).append(item)
    return partitions


def first_offsets_at(fetched: list[Fetched], timestamp_ms: int) -> dict[int, int]:
    """What a lookup by time must answer for each partition: the first record that is not older, or -1."""
    return {
        partition: next((item.offset for item in items if item.record.timestamp_ms >= timestamp_ms), -1)
        for partition, items in by_partition(fetched).items()
    }
