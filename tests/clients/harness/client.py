"""What the tests ask of every client library, and the check that they all must pass."""

from typing import Protocol

from harness.node import PARTITIONS
from harness.records import Fetched, Record, by_partition


class Client(Protocol):
    """A library with its default settings, but for the codec, explicit start offsets and no auto-commit.

    Topics have `PARTITIONS` partitions.
    """

    def create(self, bootstrap: str, topic: str) -> None: ...

    def produce(self, bootstrap: str, topic: str, codec: str, records: list[Record]) -> None:
        """Places records by key, and returns once all are acknowledged."""

    def consume(self, bootstrap: str, topic: str, count: int) -> list[Fetched]:
        """Reads `count` records in all, from offset 0 of every partition."""

    def offsets_at(self, bootstrap: str, topic: str, timestamp_ms: int) -> dict[int, int]:
        """Returns each partition's offset for a timestamp, or -1 where every record is older."""


def round_trip(client: Client, bootstrap: str, topic: str, codec: str, sent: list[Record]) -> list[Fetched]:
    """Produces, consumes, and checks that each record came back once, unchanged and in its partition's order."""
    client.produce(bootstrap, topic, codec, sent)
    fetched = client.consume(bootstrap, topic, len(sent))

    assert sorted(item.record.key for item in fetched) == sorted(record.key for record in sent)
    partitions = by_partition(fetched)
    assert sorted(partitions) == list(range(PARTITIONS))
    for items in partitions.values():
        keys = {item.record.key for item in items}
        expected = (record for record in sent if record.key in keys)
        for offset, (item, record) in enumerate(zip(items, expected, strict=True)):
            assert (item.offset, item.record) == (offset, record)
    return fetched
