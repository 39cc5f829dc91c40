"""Retention, DeleteRecords and compaction leave the same records on a node as on a real Kafka.

Records carry past timestamps, and a limit is set only after they are written, so no result depends on timing.
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka import OFFSET_END

from harness import admin
from harness.client import Client
from harness.kafka import running_kafka
from harness.log import Log, Row, row, rows
from harness.node import Node
from harness.records import CODECS, Record
from harness.waiting import wait_until

HOUR_MS = 3_600_000
NOW_MS = int(time.time()) * 1000
EAGER = ("log.retention.check.interval.ms=100", "log.cleaner.backoff.ms=100")
COMPACTABLE = {"segment.ms": str(HOUR_MS), "min.cleanable.dirty.ratio": "0.0"}

OnBoth = Callable[[Callable[[str], object]], object]


@pytest.fixture(scope="module")
def kafka() -> Iterator[str]:
    small = ("log.cleaner.dedupe.buffer.size=8388608", "offsets.topic.num.partitions=1")
    with running_kafka(*EAGER, "log.initial.task.delay.ms=100", *small) as bootstrap:
        yield bootstrap


@pytest.fixture
def node(unstarted_node: Node) -> Node:
    unstarted_node.start(*(f"--set={setting}" for setting in EAGER))
    return unstarted_node


@pytest.fixture
def on_both(kafka: str, node: Node) -> OnBoth:
    """Runs a script against each broker's address, and returns the result that they must share."""

    def run(script: Callable[[str], object]) -> object:
        with ThreadPoolExecutor() as pool:
            on_kafka, on_node = pool.map(script, (kafka, node.bootstrap))
        assert on_node == on_kafka
        return on_node

    return run


def large_records(count: int, timestamp_ms: int) -> list[list[Record]]:
    """Returns batches of one record. Ten of them fill a segment of the smallest size."""
    return [[Record(b"%d" % index, bytes(100_000), (), timestamp_ms + index)] for index in range(count)]


def numbered(groups: list[list[Record]]) -> list[Row]:
    return [row(offset, record) for offset, record in enumerate(record for group in groups for record in group)]


def latest(groups: list[list[Record]]) -> list[Row]:
    return sorted({key: (offset, time_ms, key, *rest) for offset, time_ms, key, *rest in numbered(groups)}.values())


def updates() -> list[list[Record]]:
    """Returns groups of 100 records. Compaction removes some groups whole, thins out others, and keeps the last two."""
    start_ms = NOW_MS - 10 * HOUR_MS

    def group(version: int, keys: range, is_deletion: bool = False) -> list[Record]:
        return [
            Record(
                key=b"key-%d" % key,
                value=None if is_deletion else b"%d of %d;" % (version, key) * 20,
                headers=(("version", b"%d" % version), ("hop", b"1"), ("hop", b"2"))[: key % 4],
                timestamp_ms=start_ms + 1000 * version + key * 37 % 101,
            )
            for key in keys
        ]

    return [
        group(0, range(100)),
        group(1, range(100)),
        group(2, range(100, 200)),
        group(3, range(100, 200)),
        group(4, range(0, 200, 2)),
        group(5, range(0, 300, 3), is_deletion=True),
    ]


def roller(hours_ago: int) -> list[Record]:
    """Returns a record that is so much later than those before it that it rolls a new segment."""
    return [Record(b"roller-%d" % hours_ago, b"value", (), NOW_MS - hours_ago * HOUR_MS)]


def compacted(bootstrap: str, topic: str, codec: str, sent: list[list[Record]], tombstone_ms: int = HOUR_MS) -> Log:
    log = Log(bootstrap, topic, {**COMPACTABLE, "delete.retention.ms": str(tombstone_ms)}, codec)
    log.append(*sent)
    log.alter("cleanup.policy", "compact")
    wait_until(lambda: len(log.read(0)[0]) <= len(latest(sent)), f"{bootstrap} to compact")
    return log


@pytest.mark.parametrize(
    ("setting", "limit", "start"),
    [("retention.ms", HOUR_MS, 20), ("retention.bytes", 2_000_000, 10)],
)
def test_retention_deletes_only_whole_segments_beyond_the_limit(
    on_both: OnBoth, topic: str, setting: str, limit: int, start: int
) -> None:
    sent = large_records(25, NOW_MS - 2 * HOUR_MS) + large_records(10, NOW_MS)

    def script(bootstrap: str) -> object:
        log = Log(bootstrap, topic, admin.SMALLEST_SEGMENTS)
        log.append(*sent)
        log.alter(setting, limit)
        wait_until(lambda: log.start() >= start, f"{bootstrap} to delete segments")
        return log.read(start - 1), log.read(start), log.start()

    assert on_both(script) == (None, (numbered(sent)[start:], 35), start)


def test_an_idle_log_expires_whole_and_its_offsets_go_on(on_both: OnBoth, topic: str) -> None:
    old, new = large_records(3, NOW_MS - 2 * HOUR_MS), large_records(1, NOW_MS)

    def script(bootstrap: str) -> object:
        log = Log(bootstrap, topic, {})
        log.append(*old)
        log.alter("retention.ms", HOUR_MS)
        wait_until(lambda: log.start() >= 3, f"{bootstrap} to delete everything")
        emptied = log.read(3)
        log.append(*new)
        return emptied, log.read(2), log.read(3)

    assert on_both(script) == (([], 3), None, (numbered(old + new)[3:], 4))


def test_delete_records_moves_the_start_forward_even_into_a_batch(on_both: OnBoth, topic: str) -> None:
    sent = updates()

    def script(bootstrap: str) -> object:
        log = Log(bootstrap, topic, {}, "lz4")
        log.append(*sent)
        answers = [log.delete_before(offset) for offset in (150, 50, 601)]
        trimmed = log.start(), log.read(149), log.read(150)
        return answers, trimmed, log.delete_before(OFFSET_END), log.read(600)

    assert on_both(script) == (
        [150, 150, "OFFSET_OUT_OF_RANGE"],
        (150, None, (numbered(sent)[150:], 600)),
        600,
        ([], 600),
    )


@pytest.mark.parametrize("codec", CODECS)
def test_compaction_keeps_each_keys_last_record_unchanged(
    on_both: OnBoth, kcat: Client, topic: str, codec: str
) -> None:
    sent = [*updates(), roller(8)]
    kept = latest(sent)
    # These offsets are in a removed range at the start, in one in the middle, and in a batch that was thinned out.
    removed = (0, 250, 350)
    assert not {offset for offset, *_ in kept} & set(removed)

    def script(bootstrap: str) -> object:
        log = compacted(bootstrap, topic, codec, sent)
        return log.start(), [log.read(offset) for offset in removed], rows(kcat.consume(bootstrap, topic, len(kept)))

    tails = [([item for item in kept if item[0] >= offset], 601) for offset in removed]
    assert on_both(script) == (0, tails, kept)


def test_tombstones_go_once_their_time_is_up(on_both: OnBoth, topic: str) -> None:
    sent = [*updates(), roller(8)]
    kept = [item for item in latest([*sent, roller(6)]) if item[3] is not None]

    def script(bootstrap: str) -> object:
        log = compacted(bootstrap, topic, "zstd", sent, tombstone_ms=0)
        # Kafka removes them in a later pass, which takes a newly closed segment.
        log.append(roller(6))
        wait_until(lambda: len(log.read(0)[0]) <= len(kept), f"{bootstrap} to remove tombstones")
        return log.read(0), log.read(550)

    assert on_both(script) == ((kept, 602), (kept[-2:], 602))


@pytest.mark.parametrize("codec", ["none", "zstd"])
@pytest.mark.parametrize("client", ["java", "franz"], indirect=True)
def test_other_clients_read_across_what_compaction_removed(client: Client, node: Node, topic: str, codec: str) -> None:
    sent = [*updates(), roller(8)]
    compacted(node.bootstrap, topic, codec, sent)

    assert rows(client.consume(node.bootstrap, topic, len(latest(sent)))) == latest(sent)
