"""Partition 0 of a new topic, as confluent-kafka writes, reads, trims and configures it."""

from contextlib import closing

from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, OffsetSpec

from harness import admin
from harness.confluent import open_consumer
from harness.records import Fetched, Headers, Record
from harness.waiting import DEADLINE_S

Row = tuple[int, int, bytes, bytes | None, Headers]
"""Offset, timestamp, key, value and headers. Unlike records, rows differ when their timestamps do."""


def row(offset: int, record: Record) -> Row:
    return offset, record.timestamp_ms, record.key, record.value, record.headers


def rows(fetched: list[Fetched]) -> list[Row]:
    return [row(item.offset, item.record) for item in fetched]


class Log:
    def __init__(self, bootstrap: str, topic: str, settings: dict[str, str], codec: str = "none") -> None:
        self.bootstrap = bootstrap
        self.topic = topic
        admin.create_topic(bootstrap, topic, settings=settings)
        self._admin = AdminClient({"bootstrap.servers": bootstrap})
        self._producer = Producer(
            {"bootstrap.servers": bootstrap, "compression.type": codec, "enable.idempotence": True}
        )

    def append(self, *groups: list[Record]) -> None:
        """Appends groups of records, so that no batch spans two groups."""
        outcomes: set[KafkaError | None] = set()
        for group in groups:
            for record in group:
                self._producer.produce(
                    self.topic,
                    partition=0,
                    key=record.key,
                    value=record.value,
                    headers=list(record.headers),
                    timestamp=record.timestamp_ms,
                    on_delivery=lambda error, _: outcomes.add(error),
                )
            assert self._producer.flush(DEADLINE_S) == 0
        assert outcomes == {None}

    def alter(self, name: str, value: object) -> None:
        entry = ConfigEntry(name, str(value), incremental_operation=AlterConfigOpType.SET)
        resource = ConfigResource(ConfigResource.Type.TOPIC, self.topic, incremental_configs=[entry])
        self._admin.incremental_alter_configs([resource])[resource].result(DEADLINE_S)

    def delete_before(self, offset: int) -> int | str:
        """Deletes the records before `offset`. Returns the new log start offset, or the error's name."""
        (answer,) = self._admin.delete_records([TopicPartition(self.topic, 0, offset)]).values()
        try:
            return answer.result(DEADLINE_S).low_watermark
        except KafkaException as refusal:
            return refusal.args[0].name()

    def start(self) -> int:
        (answer,) = self._admin.list_offsets({TopicPartition(self.topic, 0): OffsetSpec.earliest()}).values()
        return answer.result(DEADLINE_S).offset

    def read(self, offset: int) -> tuple[list[Row], int] | None:
        """Returns the records from `offset` on and the log end offset, or None if `offset` is out of range."""
        settings = {"enable.partition.eof": True, "auto.offset.reset": "error", "fetch.wait.max.ms": 10}
        with closing(open_consumer(self.bootstrap, settings)) as consumer:
            consumer.assign([TopicPartition(self.topic, 0, offset)])
            found = []
            while (message := consumer.poll(DEADLINE_S)) is not None and not message.error():
                headers = tuple(message.headers() or ())
                found.append((message.offset(), message.timestamp()[1], message.key(), message.value(), headers))
            assert message is not None, f"a consumer that started at {offset} never reached the end"
            if "Offset out of range" in message.error().str():
                return None
            assert message.error().code() == KafkaError._PARTITION_EOF
            return found, message.offset()
