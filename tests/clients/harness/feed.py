"""A topic that a test fills in steps, for groups to read."""

from collections.abc import Iterable

from confluent_kafka import KafkaError, Message, Producer

from harness import admin
from harness.journal import Offsets
from harness.load import QUICK_RECONNECTS
from harness.node import PARTITIONS
from harness.waiting import DEADLINE_S


class Feed:
    def __init__(self, bootstrap: str, topic: str, partitions: int = PARTITIONS) -> None:
        admin.create_topic(bootstrap, topic, partitions)
        self._topic = topic
        self._producer = Producer({"bootstrap.servers": bootstrap, "enable.idempotence": True, **QUICK_RECONNECTS})
        self._counts = [0] * partitions

    @property
    def ends(self) -> Offsets:
        return {f"{self._topic}-{partition}": count for partition, count in enumerate(self._counts)}

    def append(self, partitions: Iterable[int] | None = None) -> Offsets:
        """Adds 10 + n records to partition n, so that offsets cannot be mixed up unseen. Returns the new ends."""
        for partition in range(len(self._counts)) if partitions is None else partitions:
            for _ in range(10 + partition):
                self._producer.produce(self._topic, b"record", partition=partition, on_delivery=self._acknowledge)
        assert self._producer.flush(DEADLINE_S) == 0
        return self.ends

    def _acknowledge(self, error: KafkaError | None, message: Message) -> None:
        assert error is None
        assert message.offset() == self._counts[message.partition()]
        self._counts[message.partition()] += 1
