"""Reads batches straight from a partition's .log files."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from harness.records import CODECS

# Base offset, length, (leader epoch, magic, CRC), attributes, last offset delta.
HEADER = struct.Struct(">qi9xhi")
BYTES_OUTSIDE_LENGTH = 12
CODEC_MASK = 0b111


@dataclass(frozen=True)
class Batch:
    base_offset: int
    last_offset: int
    size_bytes: int
    codec: str
    data: bytes = field(repr=False)


def log_files(data_dir: Path, topic: str, partition: int) -> list[Path]:
    return sorted((data_dir / f"{topic}-{partition}").glob("[0-9]" * 20 + ".log"))


def batches_in(*logs: Path) -> list[Batch]:
    return list(each_batch(*logs))


def each_batch(*logs: Path) -> Iterator[Batch]:
    for log in logs:
        data = log.read_bytes()
        position = 0
        while position < len(data):
            base_offset, length, attributes, last_offset_delta = HEADER.unpack_from(data, position)
            size_bytes = BYTES_OUTSIDE_LENGTH + length
            assert HEADER.size < size_bytes <= len(data) - position, f"no batch at byte {position} of {log}"
            codec = CODECS[attributes & CODEC_MASK]
            end = position + size_bytes
            yield Batch(base_offset, base_offset + last_offset_delta, size_bytes, codec, data[position:end])
            position = end
