"""A round's clients, and their reports of what the node told them.

They run in a process of their own, since a client whose broker has gone cannot be stopped quickly in any other way.
"""

import itertools
import json
import random
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from enum import StrEnum, auto
from functools import partial
from pathlib import Path
from typing import NamedTuple

from confluent_kafka import AcknowledgeType, Consumer, KafkaError, Message, Producer, ShareConsumer, TopicPartition

from harness.confluent import open_consumer
from harness.load import QUICK_RECONNECTS
from harness.waiting import DEADLINE_S
from power_cuts import workload
from power_cuts.workload import TRANSACTION_TOPIC, Label, Partition, Size, Stream

DIES_WITH_PARENT = ("setpriv", "--pdeathsig", "KILL")
ABORTED_SHARE = 0.3
PAUSE_S = 0.002


class Kind(StrEnum):
    RECORD_ACKNOWLEDGED = auto()
    RECORD_READ = auto()
    OFFSET_SENT = auto()
    OFFSET_ACKNOWLEDGED = auto()
    COMMIT_SENT = auto()
    COMMIT_ACKNOWLEDGED = auto()
    ABORT_ACKNOWLEDGED = auto()
    TRANSACTION_READ = auto()
    ACCEPT_SENT = auto()
    ACCEPT_ANSWERED = auto()
    FAILED = auto()


class Report(NamedTuple):
    kind: Kind
    subject: str
    """A record's key, a group, a transactional id, or the description of a failure."""
    number: int
    """An offset, or the number of a transaction."""


class Plan(NamedTuple):
    bootstrap: str
    round_number: int
    seed: int
    ends: list[tuple[str, int, int]]
    """The topic, index and end offset of every partition."""


class Clients:
    """Starts the process, and reads its reports."""

    def __init__(self, plan: Plan, directory: Path) -> None:
        self._path = directory / "reports.jsonl"
        self._reports: list[Report] = []
        self._parsed_bytes = 0
        command = [*DIES_WITH_PARENT, sys.executable, "-B", "-m", __name__, json.dumps(plan)]
        with self._path.open("wb") as reports, (directory / "clients.log").open("wb") as log:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=reports, stderr=log)

    def reports(self) -> list[Report]:
        with self._path.open("rb") as file:
            file.seek(self._parsed_bytes)
            lines, newline, _unfinished = file.read().rpartition(b"\n")
        self._parsed_bytes += len(lines + newline)
        for kind, subject, number in map(json.loads, lines.splitlines()):
            self._reports.append(Report(Kind(kind), subject, number))
        return self._reports

    def check_running(self) -> None:
        assert self._process.poll() is None, f"the clients exited with status {self._process.returncode}"
        for kind, subject, _ in self.reports():
            assert kind is not Kind.FAILED, f"a client failed before the power was cut: {subject}"

    def close(self) -> None:
        self._process.kill()
        self._process.wait(DEADLINE_S)


def transactional_producer(bootstrap: str, writer: str) -> Producer:
    """Starts a transactional producer, which aborts the transaction that its predecessor left open."""
    producer = Producer(
        {"bootstrap.servers": bootstrap, "transactional.id": writer, "linger.ms": 0, **QUICK_RECONNECTS}
    )
    # A client that knows the brokers already finds its coordinator at once, and not on a timer.
    producer.list_topics(TRANSACTION_TOPIC, DEADLINE_S)
    producer.init_transactions(DEADLINE_S)
    return producer


def quick_consumer(bootstrap: str, settings: dict[str, object]) -> Consumer:
    quick = {"fetch.wait.max.ms": 20, "fetch.error.backoff.ms": 10, "fetch.queue.backoff.ms": 10, **QUICK_RECONNECTS}
    careful = {"isolation.level": "read_committed", "check.crcs": True, "auto.offset.reset": "error"}
    consumer = open_consumer(bootstrap, quick | careful | settings)
    consumer.list_topics(timeout=DEADLINE_S)
    return consumer


_reporting = threading.Lock()


def _report(kind: Kind, subject: str, number: int = 0) -> None:
    with _reporting:
        print(json.dumps(Report(kind, subject, number)), flush=True)


def _produce(plan: Plan, stream: Stream) -> None:
    def on_delivery(error: KafkaError | None, message: Message) -> None:
        assert error is None, error
        _report(Kind.RECORD_ACKNOWLEDGED, message.key().decode(), message.offset())

    rng = random.Random(f"{plan.seed} {stream.topic}")
    ends: dict[Partition, int] = {(topic, index): end for topic, index, end in plan.ends}
    settings = {"acks": "all", "enable.idempotence": True, "linger.ms": 1, "message.max.bytes": 1 << 20}
    producer = Producer({"bootstrap.servers": plan.bootstrap, **settings, **QUICK_RECONNECTS})
    producer.list_topics(stream.topic, DEADLINE_S)
    sizes, rates = zip(*stream.sends_per_s.items(), strict=True)
    due = time.monotonic()
    # The cut waits until every size has been acknowledged, so each is sent once at the start.
    for size in itertools.chain(sizes, (rng.choices(sizes, rates)[0] for _ in itertools.count())):
        partition = rng.randrange(stream.partitions)
        for value_bytes in _value_sizes(size, rng):
            label = Label(stream.topic, partition, ends[stream.topic, partition], plan.round_number, value_bytes)
            producer.produce(stream.topic, label.value(), label.key(), partition, on_delivery=on_delivery)
            ends[stream.topic, partition] += 1
        due += rng.expovariate(sum(rates))
        producer.poll(0)
        while (left_s := due - time.monotonic()) > 0:
            producer.poll(max(left_s, PAUSE_S))


def _value_sizes(size: Size, rng: random.Random) -> list[int]:
    match size:
        case Size.SMALL:
            return [workload.SMALL_BYTES]
        case Size.BATCH:
            return [workload.BATCHED_BYTES] * 16
        case Size.LARGE:
            return [rng.choice(workload.LARGE_BYTES)]


def _tail(plan: Plan) -> None:
    consumer = quick_consumer(plan.bootstrap, {})
    consumer.assign([TopicPartition(*end) for end in plan.ends])
    while True:
        message = consumer.poll()
        assert message.error() is None, message.error()
        if message.topic() == TRANSACTION_TOPIC:
            _report(Kind.TRANSACTION_READ, message.key().decode(), int(message.value()))
        else:
            _report(Kind.RECORD_READ, message.key().decode(), message.offset())


def _work_off_queue(plan: Plan) -> None:
    """Accepts the queue's records. It first releases some, so that the stored state is more than a start offset."""
    settings = {"group.id": workload.SHARE_GROUP, "share.acknowledgement.mode": "explicit", **QUICK_RECONNECTS}
    consumer = ShareConsumer({"bootstrap.servers": plan.bootstrap, **settings})
    consumer.subscribe([workload.QUEUE_TOPIC])
    while True:
        accepted = []
        for message in consumer.poll():
            assert message.error() is None, message.error()
            if message.offset() % 3 == 0 and message.delivery_count() == 1:
                consumer.acknowledge(message, AcknowledgeType.RELEASE)
            else:
                _report(Kind.ACCEPT_SENT, workload.SHARE_GROUP, message.offset())
                consumer.acknowledge(message, AcknowledgeType.ACCEPT)
                accepted.append(message.offset())
        errors = list(consumer.commit_sync().values())
        assert not any(errors), errors
        for offset in accepted if errors == [None] else []:
            _report(Kind.ACCEPT_ANSWERED, workload.SHARE_GROUP, offset)


def _offsets(number: int) -> list[TopicPartition]:
    return [TopicPartition(TRANSACTION_TOPIC, partition, number) for partition in workload.COMMITTED_PARTITIONS]


def _commit_offsets(plan: Plan, group: str) -> None:
    consumer = quick_consumer(plan.bootstrap, {"group.id": group})
    for number in itertools.count(workload.first_number(plan.round_number)):
        _report(Kind.OFFSET_SENT, group, number)
        answers = consumer.commit(offsets=_offsets(number), asynchronous=False)
        assert not any(answer.error for answer in answers), answers
        _report(Kind.OFFSET_ACKNOWLEDGED, group, number)
        time.sleep(PAUSE_S)


def _transact(plan: Plan, writer: str) -> None:
    rng = random.Random(f"{plan.seed} {writer}")
    producer = transactional_producer(plan.bootstrap, writer)
    group = open_consumer(plan.bootstrap, {"group.id": writer, **QUICK_RECONNECTS}).consumer_group_metadata()
    first_number = workload.first_number(plan.round_number)
    for number in itertools.count(first_number):
        producer.begin_transaction()
        for partition in workload.partitions_of_transaction(number):
            producer.produce(TRANSACTION_TOPIC, str(number), writer, partition)
        producer.send_offsets_to_transaction(_offsets(number), group)
        # An abort would otherwise drop the records before they are sent.
        producer.flush()
        if number == first_number or rng.random() < ABORTED_SHARE:
            producer.abort_transaction()
            _report(Kind.ABORT_ACKNOWLEDGED, writer, number)
        else:
            _report(Kind.COMMIT_SENT, writer, number)
            producer.commit_transaction()
            _report(Kind.COMMIT_ACKNOWLEDGED, writer, number)


def _run_and_report_failure(client: Callable[[], None]) -> None:
    try:
        client()
    except Exception:
        _report(Kind.FAILED, traceback.format_exc())


def _run_until_killed(plan: Plan) -> None:
    clients = [
        partial(_tail, plan),
        partial(_work_off_queue, plan),
        *(partial(_produce, plan, stream) for stream in workload.streams(plan.round_number)),
        *(partial(_commit_offsets, plan, group) for group in workload.GROUPS),
        *(partial(_transact, plan, writer) for writer in workload.WRITERS),
    ]
    threads = [threading.Thread(target=_run_and_report_failure, args=[client]) for client in clients]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


if __name__ == "__main__":
    _run_until_killed(Plan(*json.loads(sys.argv[1])))
