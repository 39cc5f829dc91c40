"""A producer and a consumer that keep running while a test restarts the node.

A partition's nth record names n. With one producer on a new topic, it belongs at offset n and nowhere else, so
comparing the two finds any record that is lost, repeated, reordered or moved.
"""

import itertools
import math
import threading
import time
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from confluent_kafka import KafkaError, Message, Producer, TopicPartition

from harness.confluent import open_consumer
from harness.waiting import DEADLINE_S, wait_until

MAX_UNACKNOWLEDGED = 200
"""The most records that the producer keeps unacknowledged in each partition."""

QUICK_RECONNECTS = {
    "reconnect.backoff.ms": 10,
    "reconnect.backoff.max.ms": 20,
    "retry.backoff.ms": 10,
    "retry.backoff.max.ms": 20,
    # A log line for each refused connection would bury the node's log.
    "log_level": 2,
}


@dataclass(frozen=True)
class Workload:
    value_bytes: int = 1024
    records_per_s: float = math.inf
    """The producer's rate in each partition."""
    max_unacknowledged: int = MAX_UNACKNOWLEDGED
    pause_s: float = 0.001
    """The pause between the producer's bursts."""
    producer_settings: dict[str, object] = field(default_factory=dict)
    consumer_settings: dict[str, object] = field(default_factory=dict)

    def value(self, partition: int, number: int) -> bytes:
        return (b"%07d:%07d " % (partition, number)) * (self.value_bytes // 16)


FLAT_OUT = Workload()


class Background(ABC):
    """Runs on a thread of its own inside a `with` block. Its failures surface in the test."""

    def __init__(self, bootstrap: str, topic: str, partitions: int, workload: Workload = FLAT_OUT) -> None:
        self._workload = workload
        self._bootstrap = bootstrap
        self._topic = topic
        self._stopping = threading.Event()
        self._is_abandoned = False
        self._thread = ThreadPoolExecutor(1)
        self.counts = [0] * partitions
        """Records acknowledged or read so far, in each partition."""

    def __enter__(self) -> Self:
        self._outcome = self._thread.submit(self._run)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._is_abandoned = failure is not None
        self._stopping.set()
        self._thread.shutdown()
        self._outcome.result()

    def wait_for(self, counts: list[int]) -> None:
        def reached() -> bool:
            return all(have >= want for have, want in zip(self.counts, counts, strict=True))

        what = f"{type(self).__name__} to get from {self.counts} to {counts}"
        wait_until(lambda: self._outcome.done() or reached(), what, interval_s=0.005)
        if self._outcome.done():
            self._outcome.result()

    def advance(self, records: int) -> None:
        """Waits until every partition is that many records further."""
        self.wait_for([count + records for count in self.counts])

    @abstractmethod
    def _run(self) -> None: ...


class LiveProducer(Background):
    """An idempotent producer that checks every acknowledged offset. Leaving the block waits for the last one."""

    def _run(self) -> None:
        producer = Producer(
            {
                "bootstrap.servers": self._bootstrap,
                "enable.idempotence": True,
                # Small batches keep several requests in flight for each partition.
                "linger.ms": 0,
                "batch.num.messages": self._workload.max_unacknowledged // 5,
                **QUICK_RECONNECTS,
                **self._workload.producer_settings,
            }
        )
        sent = [0] * len(self.counts)
        started = time.monotonic()
        while not self._stopping.wait(self._workload.pause_s):
            due = (time.monotonic() - started) * self._workload.records_per_s
            for partition, acknowledged in enumerate(self.counts):
                while (number := sent[partition]) < min(due, acknowledged + self._workload.max_unacknowledged):
                    value = self._workload.value(partition, number)
                    on_delivery = partial(self._acknowledge, number)
                    producer.produce(self._topic, value, partition=partition, on_delivery=on_delivery)
                    sent[partition] += 1
            producer.poll(0)
        if self._is_abandoned:
            return
        producer.flush(DEADLINE_S)
        assert self.counts == sent, f"{sent} records were sent, but only {self.counts} acknowledged"

    def _acknowledge(self, number: int, error: KafkaError | None, message: Message) -> None:
        record = f"record {number} of partition {message.partition()}"
        assert error is None, f"{record} failed: {error}"
        # When a batch has timed out and the next succeeds, the client takes the first as stored, at an offset that it
        # never heard. The consumer then checks that offset.
        assert message.offset() in (number, None), f"{record} was acknowledged at offset {message.offset()}"
        self.counts[message.partition()] += 1


class LeaderAckProducer(Background):
    """Sends numbered keys with `acks=1`, no linger and otherwise default settings."""

    def __init__(self, bootstrap: str, topic: str, partitions: int) -> None:
        super().__init__(bootstrap, topic, partitions)
        self.acknowledged: set[int] = set()
        self.ends = [0] * partitions
        """The offset after each partition's last acknowledged record."""

    def _run(self) -> None:
        producer = Producer({"bootstrap.servers": self._bootstrap, "acks": 1, "linger.ms": 0, "log_level": 2})
        keys = itertools.count()
        while not self._stopping.wait(self._workload.pause_s):
            for partition in range(len(self.counts)):
                producer.produce(self._topic, b"record", str(next(keys)), partition, on_delivery=self._acknowledge)
            producer.poll(0)
        producer.flush(0 if self._is_abandoned else DEADLINE_S)

    def _acknowledge(self, error: KafkaError | None, message: Message) -> None:
        assert error is None, error
        self.acknowledged.add(int(message.key()))
        self.counts[message.partition()] += 1
        self.ends[message.partition()] = message.offset() + 1


class LiveConsumer(Background):
    """Reads a `LiveProducer`'s topic from the start and checks every record."""

    def _run(self) -> None:
        settings = {"auto.offset.reset": "error", "check.crcs": True, "fetch.queue.backoff.ms": 10, **QUICK_RECONNECTS}
        with closing(open_consumer(self._bootstrap, settings | self._workload.consumer_settings)) as consumer:
            consumer.assign([TopicPartition(self._topic, partition, 0) for partition in range(len(self.counts))])
            while not self._stopping.is_set():
                for message in consumer.consume(1000, 0.05):
                    assert message.error() is None, message.error()
                    partition = message.partition()
                    number = self.counts[partition]
                    assert (message.offset(), message.value()) == (number, self._workload.value(partition, number)), (
                        f"record {number} of partition {partition} is due, "
                        f"but offset {message.offset()} holds {message.value()[:16]!r}"
                    )
                    self.counts[partition] += 1
