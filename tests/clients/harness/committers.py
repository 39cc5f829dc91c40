"""A group's member and a transactional producer that keep committing while a test restarts nodes."""

from contextlib import closing

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition

from harness.confluent import open_consumer
from harness.group import NOT_LOADED
from harness.load import QUICK_RECONNECTS, Background
from harness.waiting import DEADLINE_S, wait_until

COORDINATOR_CHANGES = {
    *NOT_LOADED,
    KafkaError._TRANSPORT,
    KafkaError._WAIT_COORD,
    KafkaError.ILLEGAL_GENERATION,
    KafkaError.REBALANCE_IN_PROGRESS,
    KafkaError.UNKNOWN_MEMBER_ID,
}
"""The errors that a commit may get while its coordinator moves or restarts."""


class LiveMember(Background):
    """Reads a `LiveProducer`'s topic in a group of the same name. Its counts are the acknowledged commits."""

    def _run(self) -> None:
        settings = {"group.id": self._topic, "auto.offset.reset": "earliest", "fetch.queue.backoff.ms": 10}
        read = [0] * len(self.counts)
        with closing(open_consumer(self._bootstrap, settings | QUICK_RECONNECTS)) as consumer:
            consumer.subscribe([self._topic])
            while not self._stopping.is_set():
                for message in consumer.consume(1000, 0.05):
                    assert message.error() is None, message.error()
                    partition, offset = message.partition(), message.offset()
                    # After a rebalance the member reads again what it has not committed.
                    assert self.counts[partition] <= offset <= read[partition], (partition, offset, self.counts, read)
                    assert message.value() == self._workload.value(partition, offset)
                    read[partition] = max(read[partition], offset + 1)
                if read != self.counts:
                    self._commit(consumer, read)

    def _commit(self, consumer: Consumer, offsets: list[int]) -> None:
        positions = [TopicPartition(self._topic, *pair) for pair in enumerate(offsets)]
        try:
            errors = [answer.error for answer in consumer.commit(offsets=positions, asynchronous=False) if answer.error]
        except KafkaException as failure:
            errors = [failure.args[0]]
        assert all(error.code() in COORDINATOR_CHANGES for error in errors), errors
        if not errors:
            self.counts = list(offsets)


class LiveTransactor(Background):
    """Aborts and commits in turn, and fails at any error. The nth commit writes n to every partition."""

    def _run(self) -> None:
        producer = transactional_producer(self._bootstrap, self._topic)
        while not self._stopping.wait(0.01):
            begin_and_write(producer, self._topic, len(self.counts), b"aborted")
            producer.abort_transaction(DEADLINE_S)
            begin_and_write(producer, self._topic, len(self.counts), b"%d" % self.counts[0])
            producer.commit_transaction(DEADLINE_S)
            self.counts = [count + 1 for count in self.counts]

    def audit(self) -> None:
        """Checks that a consumer gets each committed transaction once and in order, and no other.

        The producer must have ended.
        """
        committed = [b"%d" % number for number in range(self.counts[0])]
        check_values(self._bootstrap, self._topic, len(self.counts), committed)


def transactional_producer(bootstrap: str, transactional_id: str) -> Producer:
    producer = Producer({"bootstrap.servers": bootstrap, "transactional.id": transactional_id, **QUICK_RECONNECTS})
    producer.init_transactions(DEADLINE_S)
    return producer


def begin_and_write(producer: Producer, topic: str, partitions: int, value: bytes) -> None:
    """Leaves a transaction open, with one acknowledged record in each partition."""
    outcomes: list[KafkaError | None] = []
    producer.begin_transaction()
    for partition in range(partitions):
        producer.produce(topic, value, partition=partition, on_delivery=lambda error, _: outcomes.append(error))
    producer.flush(DEADLINE_S)
    assert outcomes == [None] * partitions


def check_values(
    bootstrap: str, topic: str, partitions: int, expected: list[bytes], isolation: str = "read_committed"
) -> None:
    """Checks that a consumer with that isolation level reads exactly these values from each partition."""
    values: list[list[bytes]] = [[] for _ in range(partitions)]
    finished: set[int] = set()

    def take(message: Message) -> None:
        if not message.error():
            values[message.partition()].append(message.value())
            return
        assert message.error().code() == KafkaError._PARTITION_EOF, message.error()
        # A commit is answered before its markers are written, so the first end may come too early.
        if len(values[message.partition()]) >= len(expected):
            finished.add(message.partition())

    settings = {"isolation.level": isolation, "enable.partition.eof": True, "fetch.wait.max.ms": 50}
    with closing(open_consumer(bootstrap, settings | QUICK_RECONNECTS)) as consumer:
        consumer.assign([TopicPartition(topic, partition, 0) for partition in range(partitions)])

        def has_read_all() -> bool:
            for message in consumer.consume(1000, 0.05):
                take(message)
            return len(finished) == partitions

        wait_until(has_read_all, f"{len(expected)} records in each partition of {topic}")
    assert values == [expected] * partitions
