"""The confluent-kafka client."""

from contextlib import closing

from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition

from harness import admin
from harness.node import PARTITIONS
from harness.records import Fetched, Record
from harness.waiting import DEADLINE_S


def open_consumer(bootstrap: str, settings: dict[str, object] | None = None) -> Consumer:
    # The library demands a group id even of a consumer that never joins a group.
    return Consumer(
        {"bootstrap.servers": bootstrap, "group.id": "unused", "enable.auto.commit": False, **(settings or {})}
    )


class Confluent:
    def create(self, bootstrap: str, topic: str) -> None:
        admin.create_topic(bootstrap, topic)

    def produce(self, bootstrap: str, topic: str, codec: str, records: list[Record]) -> None:
        producer = Producer({"bootstrap.servers": bootstrap, "compression.type": codec})
        outcomes: set[KafkaError | None] = set()
        for record in records:
            producer.produce(
                topic,
                key=record.key,
                value=record.value,
                headers=list(record.headers),
                timestamp=record.timestamp_ms,
                on_delivery=lambda error, _: outcomes.add(error),
            )
        assert producer.flush(DEADLINE_S) == 0
        assert outcomes == {None}

    def consume(self, bootstrap: str, topic: str, count: int) -> list[Fetched]:
        with closing(open_consumer(bootstrap)) as consumer:
            consumer.assign([TopicPartition(topic, partition, 0) for partition in range(PARTITIONS)])
            fetched = []
            for message in consumer.consume(count, DEADLINE_S):
                assert message.error() is None
                record = Record(message.key(), message.value(), tuple(message.headers() or ()), message.timestamp()[1])
                fetched.append(Fetched(message.partition(), message.offset(), record))
            return fetched

    def offsets_at(self, bootstrap: str, topic: str, timestamp_ms: int) -> dict[int, int]:
        with closing(open_consumer(bootstrap)) as consumer:
            queries = [TopicPartition(topic, partition, timestamp_ms) for partition in range(PARTITIONS)]
            answers = consumer.offsets_for_times(queries, DEADLINE_S)
        assert [answer.error for answer in answers] == [None] * PARTITIONS
        return {answer.partition: answer.offset for answer in answers}
