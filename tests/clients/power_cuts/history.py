"""What the node has promised, from the clients' reports, and the checks of what it holds after a power cut.

Whatever a check finds has been read by a consumer too, so it must survive every later cut.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from power_cuts import workload
from power_cuts.clients import Kind, Report
from power_cuts.workload import Label, Partition


class LostDataError(Exception):
    """Something that was acknowledged or read has gone."""


class StoredRecord(NamedTuple):
    offset: int
    key: str
    value: bytes


class RecordHistory:
    """The history of the records outside transactions."""

    def __init__(self) -> None:
        self._starts: dict[Partition, int] = defaultdict(int)
        self._promised: dict[Partition, dict[int, Label]] = defaultdict(dict)

    def record_reports(self, reports: Iterable[Report]) -> None:
        for kind, key, offset in reports:
            if kind in (Kind.RECORD_ACKNOWLEDGED, Kind.RECORD_READ):
                label = Label.parse(key)
                assert offset == label.offset, f"a client reported {kind} at offset {offset} for {label}"
                earlier = self._promised[label.topic, label.partition].setdefault(offset, label)
                assert earlier == label, f"clients were told of both {earlier} and {label}"

    def forget_before(self, partition: Partition, offset: int) -> None:
        self._starts[partition] = offset
        self._promised[partition] = {at: label for at, label in self._promised[partition].items() if at >= offset}

    def forget_topic(self, topic: str) -> None:
        for partition in [partition for partition in self._promised if partition[0] == topic]:
            del self._promised[partition]

    def check(self, stored: dict[Partition, list[StoredRecord]], round_number: int) -> None:
        self._check_none_lost(stored)
        for partition, records in stored.items():
            for due_offset, record in enumerate(records, self._starts[partition]):
                place = f"offset {record.offset} of {partition}"
                assert record.offset == due_offset, f"{place} was read where offset {due_offset} was due"
                label = Label.parse(record.key)
                assert (label.topic, label.partition, label.offset) == (*partition, due_offset), f"{place} has {label}"
                assert record.value == label.value(), f"{place} has another value than was sent"
                is_expected = label.round_number == round_number or due_offset in self._promised[partition]
                assert is_expected, f"{place} has {label}, which an earlier cut had taken"
                self._promised[partition][due_offset] = label

    def _check_none_lost(self, stored: dict[Partition, list[StoredRecord]]) -> None:
        lost: list[Label] = []
        for partition, promised in self._promised.items():
            keys = {record.offset: record.key for record in stored.get(partition, [])}
            lost += (label for offset, label in promised.items() if keys.get(offset) != label.key())
        if lost:
            total = sum(map(len, self._promised.values()))
            raise LostDataError(f"{len(lost)} of {total} records that were acknowledged or read, such as {min(lost)}")


class QueueHistory:
    """The history of the share group, whose topic has one partition."""

    def __init__(self) -> None:
        self._sent: set[int] = set()
        self._answered: set[int] = set()

    def record_reports(self, reports: Iterable[Report]) -> None:
        for kind, _, offset in reports:
            if kind is Kind.ACCEPT_SENT:
                self._sent.add(offset)
            elif kind is Kind.ACCEPT_ANSWERED:
                self._answered.add(offset)

    def check(self, left: list[int], end: int) -> None:
        """Checks the offsets that the group still had to deliver after a cut, and which have now been accepted."""
        if again := self._answered.intersection(left):
            raise LostDataError(f"{len(again)} answered acknowledgements of the queue, such as of offset {min(again)}")
        if skipped := set(range(end)).difference(self._sent, left):
            raise LostDataError(f"{len(skipped)} records that the queue never delivered, such as offset {min(skipped)}")
        self._sent.update(left)
        self._answered.update(left)


class OffsetHistory:
    """The history of the offsets that are committed outside transactions. A group has at most one commit in flight."""

    def __init__(self) -> None:
        self._promised: dict[str, dict[int, int]] = defaultdict(dict)
        self._last_sent: dict[str, int] = {}

    def record_reports(self, reports: Iterable[Report]) -> None:
        for kind, group, offset in reports:
            if kind is Kind.OFFSET_SENT:
                self._last_sent[group] = offset
            elif kind is Kind.OFFSET_ACKNOWLEDGED:
                self._promised[group] = dict.fromkeys(workload.COMMITTED_PARTITIONS, offset)

    def check(self, group: str, stored: dict[int, int]) -> None:
        for partition, promised in self._promised[group].items():
            offset = stored[partition]
            if offset < promised:
                raise LostDataError(f"{group} committed offset {promised} of partition {partition}, but has {offset}")
            assert offset <= self._last_sent[group], f"{group} has offset {offset}, which it never committed"
        self._promised[group] = stored


class TransactionHistory:
    """The history of one transactional id's transactions, by their numbers."""

    def __init__(self, writer: str) -> None:
        self._writer = writer
        self._promised: set[int] = set()
        self._commits_sent: set[int] = set()

    def record_reports(self, reports: Iterable[Report]) -> None:
        for kind, writer, number in reports:
            if writer == self._writer and kind is Kind.COMMIT_SENT:
                self._commits_sent.add(number)
            elif writer == self._writer and kind in (Kind.COMMIT_ACKNOWLEDGED, Kind.TRANSACTION_READ):
                self._promised.add(number)

    def check(self, stored: dict[Partition, list[StoredRecord]], offsets: dict[int, int]) -> None:
        """Checks the group's offsets, and what a `read_committed` consumer gets once no transaction is open."""
        writer = self._writer
        partitions_of: dict[int, list[int]] = defaultdict(list)
        for (_, partition), records in sorted(stored.items()):
            numbers = [int(record.value) for record in records if record.key == writer]
            assert numbers == sorted(set(numbers)), f"partition {partition} repeats or reorders records of {writer}"
            for number in numbers:
                partitions_of[number].append(partition)

        if uncommitted := (self._promised | partitions_of.keys()) - self._commits_sent:
            raise AssertionError(f"transactions {sorted(uncommitted)} of {writer} were read but never committed")
        if lost := self._promised - partitions_of.keys():
            raise LostDataError(f"{len(lost)} committed transactions of {writer}, such as number {min(lost)}")
        for number, partitions in partitions_of.items():
            if partitions != (written := workload.partitions_of_transaction(number)):
                raise LostDataError(f"transaction {number} of {writer} wrote to {written}, but is in {partitions}")

        last = max(partitions_of)
        mismatch = f"the last committed transaction of {writer} is {last}, but its group has the offsets {offsets}"
        if min(offsets.values()) < last:
            raise LostDataError(mismatch)
        assert max(offsets.values()) == last, mismatch

        # A commit that was in flight at the cut has been decided now, and must stay as it is.
        self._promised = set(partitions_of)
        self._commits_sent = set(partitions_of)
