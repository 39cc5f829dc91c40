"""A producer and a consumer that keep running while a test restarts the node.

A partition's nth record names n. With one producer on a new topic, it belongs at offset n and nowhere else, so
comparing the two finds any record that is lost, repeated, reordered or moved.
"""

import threading
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Self

from confluent_kafka import KafkaError, Message, Producer, TopicPartition

from harness.confluent import open_consumer
from harness.waiting import DEADLINE_S, wait_until

VALUE_BYTES = 1024
MAX_UNACKNOWLEDGED = 200
"""For each partition."""

QUICK_RECONNECTS = {
    "reconnect.backoff.ms": 10,
    "reconnect.backoff.max.ms": 20,
    "retry.backoff.ms": 10,
    "retry.backoff.max.ms": 20,
    # A log line for each refused connection would bury the node's log.
    "log_level": 2,
}


def _value(partition: int, number: int) -> bytes:
    return (b"%07d:%07d " % (partition, number)) * (VALUE_BYTES // 16)


class _Background(ABC):
    """Runs on a thread of its own inside a `with` block. Its failures surface in the test."""

    def __init__(self, bootstrap: str, topic: str, partitions: int) -> None:
        self._bootstrap = bootstrap
        self._topic = topic
        self._stopping = threading.Event()
        self._thread = ThreadPoolExecutor(1)
        self.counts = [0] * partitions
        """Records acknowledged or read so far, in each partition."""

    def __enter__(self) -> Self:
        self._outcome = self._thread.submit(self._run)
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.shutdown()
        self._outcome.result()

    def wait_for(self, counts: list[int]) -> None:
        def reached() -> bool:
            return all(have >= want for have, want in zip(self.counts, counts, strict=True))

        what = f"{type(self).__name__} to get from {self.counts} to {counts}"
        wait_until(lambda: self._outcome.done() or reached(), what)
        if self._outcome.done():
            self._outcome.result()

    @abstractmethod
    def _run(self) -> None: ...


class LiveProducer(_Background):
    """An idempotent producer that checks every acknowledged offset. Leaving the block waits for the last one."""

    def advance(self, records: int) -> None:
        """Waits until every partition has acknowledged that many more records."""
        self.wait_for([count + records for count in self.counts])

    def _run(self) -> None:
        producer = Producer(
            {
                "bootstrap.servers": self._bootstrap,
                "enable.idempotence": True,
                # Small batches keep several requests in flight for each partition.
                "linger.ms": 0,
                "batch.num.messages": MAX_UNACKNOWLEDGED // 5,
                **QUICK_RECONNECTS,
            }
        )
        sent = 0
        while not self._stopping.is_set():
            while sent < min(self.counts) + MAX_UNACKNOWLEDGED:
                for partition in range(len(self.counts)):
                    on_delivery = partial(self._acknowledge, sent)
                    producer.produce(self._topic, _value(partition, sent), partition=partition, on_delivery=on_delivery)
                sent += 1
            producer.poll(0.05)
        producer.flush(DEADLINE_S)
        assert self.counts == [sent] * len(self.counts), "some records were never acknowledged"

    def _acknowledge(self, number: int, error: KafkaError | None, message: Message) -> None:
        assert error is None
        assert message.offset() == number, f"wrong offset acknowledged in partition {message.partition()}"
        self.counts[message.partition()] += 1


class LiveConsumer(_Background):
    """Reads a `LiveProducer`'s topic from the start and checks every record."""

    def _run(self) -> None:
        settings = {"auto.offset.reset": "error", "check.crcs": True, "fetch.queue.backoff.ms": 10, **QUICK_RECONNECTS}
        with closing(open_consumer(self._bootstrap, settings)) as consumer:
            consumer.assign([TopicPartition(self._topic, partition, 0) for partition in range(len(self.counts))])
            while not self._stopping.is_set():
                for message in consumer.consume(1000, 0.05):
                    assert message.error() is None
                    partition = message.partition()
                    number = self.counts[partition]
                    assert (message.offset(), message.value()) == (number, _value(partition, number))
                    self.counts[partition] += 1
