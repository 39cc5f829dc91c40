"""Manages the topics of a run, and compares the contents of a restarted node with the clients' histories."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from confluent_kafka import OFFSET_BEGINNING, IsolationLevel, KafkaError, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from harness import admin
from harness.commands import run
from harness.load import QUICK_RECONNECTS
from harness.waiting import DEADLINE_S, wait_until
from power_cuts import workload
from power_cuts.clients import Report, quick_consumer, transactional_producer
from power_cuts.history import (
    LostDataError,
    OffsetHistory,
    QueueHistory,
    RecordHistory,
    StoredRecord,
    TransactionHistory,
)
from power_cuts.workload import GROUPS, TRANSACTION_PARTITIONS, TRANSACTION_TOPIC, WRITERS, Partition

CUTS_PER_RECORD = 3
"""A record is checked after this many cuts, and then deleted so that late rounds are as quick as early ones.
Transactions are small, so all of them are checked after every cut."""


class Audit:
    def __init__(self, binary: Path, bootstrap: str) -> None:
        self._binary = binary
        self._bootstrap = bootstrap
        self._partition_counts: dict[str, int] = {}
        self._ends_at_round_starts: deque[dict[Partition, int]] = deque(maxlen=CUTS_PER_RECORD)
        self._records = RecordHistory()
        self._offsets = OffsetHistory()
        self._queue = QueueHistory()
        self._transactions = {writer: TransactionHistory(writer) for writer in WRITERS}

    def prepare_round(self, round_number: int) -> dict[Partition, int]:
        """Creates the topics that the round needs, and deletes old records. Returns where each partition ends."""
        client = self._admin()
        wanted = {stream.topic: stream.partitions for stream in workload.streams(round_number)}
        wanted[TRANSACTION_TOPIC] = TRANSACTION_PARTITIONS
        for topic, partitions in wanted.items():
            if topic not in self._partition_counts:
                self._create_topic(client, topic, partitions)
        if round_number == 1:
            start = ("--topic", workload.QUEUE_TOPIC, "--to", "earliest")
            self._raudal("group", "reset-offsets", workload.SHARE_GROUP, "--create", "--share", *start)
        ends = _ends(client, _partitions(wanted), IsolationLevel.READ_UNCOMMITTED)
        self._ends_at_round_starts.append(ends)
        if round_number > CUTS_PER_RECORD:
            self._delete_topic(client, workload.topic_of_round(round_number - CUTS_PER_RECORD))
            oldest_ends = self._ends_at_round_starts[0]
            lasting = [(topic, index) for topic, index in oldest_ends.keys() & ends if topic != TRANSACTION_TOPIC]
            self._delete_records(client, {partition: oldest_ends[partition] for partition in lasting})
        return ends

    def check(self, reports: list[Report], round_number: int) -> None:
        for history in (self._records, self._offsets, self._queue, *self._transactions.values()):
            history.record_reports(reports)
        self._check_topics()
        plain = {topic: count for topic, count in self._partition_counts.items() if topic != TRANSACTION_TOPIC}
        self._records.check(self._read(_partitions(plain)), round_number)
        for group, offsets in self._committed_offsets(GROUPS).items():
            self._offsets.check(group, offsets)
        self._check_transactions()
        self._check_queue()

    def _check_queue(self) -> None:
        topic = workload.QUEUE_TOPIC
        left = self._raudal("consume", topic, "--share", "--group", workload.SHARE_GROUP, "--format", "{offset}")
        [end] = admin.end_offsets(self._bootstrap, topic, 1)
        self._queue.check([*map(int, left.split())], end)

    def _raudal(self, *words: str) -> bytes:
        return run(self._binary, *words, "--bootstrap", self._bootstrap)

    def _check_topics(self) -> None:
        topics = {topic for topic in admin.topic_names(self._bootstrap) if not topic.startswith("__")}
        if lost := self._partition_counts.keys() - topics:
            raise LostDataError(f"the topics {sorted(lost)}")
        assert topics == self._partition_counts.keys(), f"a deleted topic is back among {sorted(topics)}"

    def _check_transactions(self) -> None:
        partitions = _partitions({TRANSACTION_TOPIC: TRANSACTION_PARTITIONS})
        with ThreadPoolExecutor() as threads:
            list(threads.map(partial(transactional_producer, self._bootstrap), WRITERS))
        ends = partial(_ends, self._admin(), partitions)
        wait_until(
            lambda: ends(IsolationLevel.READ_COMMITTED) == ends(IsolationLevel.READ_UNCOMMITTED),
            "the transactions that were open at the cut to end",
            interval_s=0.02,
        )
        stored = self._read(partitions)
        for writer, offsets in self._committed_offsets(WRITERS).items():
            self._transactions[writer].check(stored, offsets)

    def _read(self, partitions: list[Partition]) -> dict[Partition, list[StoredRecord]]:
        stored: dict[Partition, list[StoredRecord]] = {partition: [] for partition in partitions}
        unfinished = set(partitions)
        with closing(quick_consumer(self._bootstrap, {"enable.partition.eof": True})) as consumer:
            consumer.assign([TopicPartition(*partition, OFFSET_BEGINNING) for partition in partitions])
            while unfinished:
                message = consumer.poll(DEADLINE_S)
                assert message is not None, f"a consumer never reached the end of {sorted(unfinished)}"
                partition = (message.topic(), message.partition())
                if error := message.error():
                    assert error.code() == KafkaError._PARTITION_EOF, f"reading {partition} failed: {error}"
                    unfinished.discard(partition)
                else:
                    stored[partition].append(StoredRecord(message.offset(), message.key().decode(), message.value()))
        return stored

    def _committed_offsets(self, groups: list[str]) -> dict[str, dict[int, int]]:
        """Returns the offsets by group and partition.

        The consumers wait for stable offsets, so an open transaction makes them fail.
        """

        def fetch(group: str) -> dict[int, int]:
            queries = [TopicPartition(TRANSACTION_TOPIC, partition) for partition in workload.COMMITTED_PARTITIONS]
            with closing(quick_consumer(self._bootstrap, {"group.id": group})) as consumer:
                answers = consumer.committed(queries, DEADLINE_S)
            assert not any(answer.error for answer in answers), f"the offsets of {group} are {answers}"
            return {answer.partition: answer.offset for answer in answers}

        with ThreadPoolExecutor() as threads:
            return dict(zip(groups, threads.map(fetch, groups), strict=True))

    def _create_topic(self, client: AdminClient, topic: str, partitions: int) -> None:
        client.create_topics([NewTopic(topic, partitions, config=admin.SMALLEST_SEGMENTS)])[topic].result(DEADLINE_S)
        self._partition_counts[topic] = partitions

    def _delete_topic(self, client: AdminClient, topic: str) -> None:
        client.delete_topics([topic])[topic].result(DEADLINE_S)
        del self._partition_counts[topic]
        self._records.forget_topic(topic)

    def _delete_records(self, client: AdminClient, starts: dict[Partition, int]) -> None:
        requests = [TopicPartition(*partition, start) for partition, start in starts.items()]
        for answer in client.delete_records(requests).values():
            answer.result(DEADLINE_S)
        for partition, start in starts.items():
            self._records.forget_before(partition, start)

    def _admin(self) -> AdminClient:
        return AdminClient({"bootstrap.servers": self._bootstrap, **QUICK_RECONNECTS})


def _partitions(partition_counts: dict[str, int]) -> list[Partition]:
    return [(topic, index) for topic, count in partition_counts.items() for index in range(count)]


def _ends(client: AdminClient, partitions: list[Partition], isolation: IsolationLevel) -> dict[Partition, int]:
    queries = {TopicPartition(*partition): OffsetSpec.latest() for partition in partitions}
    answers = client.list_offsets(queries, isolation_level=isolation)
    return {(query.topic, query.partition): answer.result(DEADLINE_S).offset for query, answer in answers.items()}
