"""What the clients write, in a form that can be checked without a copy of it."""

import hashlib
from enum import Enum
from typing import NamedTuple, Self

Partition = tuple[str, int]


class Size(Enum):
    """What a producer sends to a partition at once."""

    SMALL = "100 B records"
    BATCH = "16 KiB batches"
    LARGE = "large records"


SMALL_BYTES = 100
BATCHED_BYTES = 1000
LARGE_BYTES = range(300_000, 1_000_001)


class Stream(NamedTuple):
    """A topic, and the pace at which its one producer writes to it."""

    topic: str
    partitions: int
    sends_per_s: dict[Size, int]


def streams(round_number: int) -> list[Stream]:
    """Returns a round's streams, of which the last is new in each round.

    Their pace bounds how much there is to copy and to read again.
    """
    # Large batches skip the journal, so they are mixed with batches that do not, in the same partitions.
    mixed = {Size.SMALL: 100, Size.BATCH: 20, Size.LARGE: 3}
    return [
        Stream("small", 32, {Size.SMALL: 1000}),
        Stream("batches", 4, {Size.BATCH: 80}),
        Stream("mixed", 2, mixed),
        Stream(QUEUE_TOPIC, 1, {Size.SMALL: 300}),
        Stream(topic_of_round(round_number), 3, mixed),
    ]


def topic_of_round(round_number: int) -> str:
    return f"round-{round_number}"


class Label(NamedTuple):
    """A record's key. It says where the record belongs, and determines its value."""

    topic: str
    partition: int
    offset: int
    round_number: int
    value_bytes: int

    @classmethod
    def parse(cls, key: str) -> Self:
        topic, *numbers = key.split(":")
        return cls(topic, *map(int, numbers))

    def key(self) -> str:
        return ":".join(map(str, self))

    def size(self) -> Size:
        return {SMALL_BYTES: Size.SMALL, BATCHED_BYTES: Size.BATCH}.get(self.value_bytes, Size.LARGE)

    def value(self) -> bytes:
        return hashlib.shake_128(self.key().encode()).digest(self.value_bytes)


GROUPS = [f"group-{index}" for index in range(4)]
"""The groups that commit increasing offsets outside transactions."""

WRITERS = [f"writer-{index}" for index in range(2)]
"""The transactional ids. Each is also the id of a group, whose offsets its transactions set to their own number."""

QUEUE_TOPIC = "jobs"
SHARE_GROUP = "workers"

TRANSACTION_TOPIC = "transactions"
TRANSACTION_PARTITIONS = 6
COMMITTED_PARTITIONS = range(3)
"""The partitions of the transactions' topic for which offsets are committed."""


def first_number(round_number: int) -> int:
    """Returns the first number of a round's offset commits and transactions, so that numbers rise between rounds."""
    return round_number * 1_000_000


def partitions_of_transaction(number: int) -> list[int]:
    """Returns the partitions to which a transaction writes, one record each."""
    return sorted((number + step) % TRANSACTION_PARTITIONS for step in range(4))
