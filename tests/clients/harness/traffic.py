"""A steady load on one topic from a thread of the test: a producer, and a group that keeps up with it."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event

from confluent_kafka import Consumer, Producer, TopicPartition

from harness.waiting import DEADLINE_S

VALUE = b"x" * 1000


class Traffic:
    def __init__(self, bootstrap: str, topic: str, group: str, records_per_second: int = 2000) -> None:
        self.produced = 0
        self.consumed = 0
        self._stopping = Event()
        self._pool = ThreadPoolExecutor(1)
        self._run = self._pool.submit(self._keep_going, bootstrap, topic, group, records_per_second)

    def close(self) -> None:
        """Returns once the group has read and committed every record."""
        self._stopping.set()
        self._pool.shutdown()
        self._run.result()

    def _keep_going(self, bootstrap: str, topic: str, group: str, records_per_second: int) -> None:
        producer = Producer({"bootstrap.servers": bootstrap, "enable.idempotence": True})
        reading = {"group.id": group, "auto.offset.reset": "earliest", "auto.commit.interval.ms": 200}
        with closing(Consumer({"bootstrap.servers": bootstrap, "group.protocol": "consumer", **reading})) as consumer:
            consumer.subscribe([topic])
            start = time.monotonic()
            while not self._stopping.is_set():
                producer.poll(0)
                # On a slow machine, keep at most one second's worth of records waiting in the producer.
                capacity = max(0, records_per_second - len(producer))
                due = min(int((time.monotonic() - start) * records_per_second), self.produced + capacity)
                for number in range(self.produced, due):
                    producer.produce(topic, VALUE, key=str(number))
                self.produced = due
                self._read(consumer)
            assert producer.flush(DEADLINE_S) == 0
            deadline = time.monotonic() + DEADLINE_S
            while self.consumed < self.produced and time.monotonic() < deadline:
                self._read(consumer)
            assert self.consumed == self.produced

    def _read(self, consumer: Consumer) -> None:
        for message in consumer.consume(10_000, 0.02):
            assert message.error() is None, message.error()
            self.consumed += 1


def commit(bootstrap: str, group: str, topic: str, offsets: list[int]) -> None:
    """Commits one offset for each partition, for a group that has no members."""
    with closing(Consumer({"bootstrap.servers": bootstrap, "group.id": group})) as consumer:
        consumer.commit(offsets=[TopicPartition(topic, *pair) for pair in enumerate(offsets)], asynchronous=False)
