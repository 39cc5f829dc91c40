"""The checks of scripts/chaos pass on correct data and fail on altered data, and its plan has every fault."""

import struct
from itertools import islice, product
from pathlib import Path

import pytest

from chaos import plan
from harness import audit
from harness.load import FLAT_OUT, LiveProducer
from harness.log import Log
from harness.node import Node
from harness.records import Record

ACKNOWLEDGED = [4]


def batch(base_offset: int, epoch: int = 0, body: bytes = b"two records") -> bytes:
    rest = struct.pack(">ibIhi", epoch, 2, 0, 0, 1) + body
    return struct.pack(">qi", base_offset, len(rest)) + rest


SOUND = [batch(0) + batch(2)]


def write_replicas(directory: Path, *replicas: list[bytes]) -> list[Path]:
    """Writes the files of each replica, which is given as a list of segments."""
    data_dirs = [directory / f"node-{number}" for number, _ in enumerate(replicas, 1)]
    for data_dir, segments in zip(data_dirs, replicas, strict=True):
        (data_dir / "events-0").mkdir(parents=True)
        for segment in segments:
            (data_dir / "events-0" / f"{int.from_bytes(segment[:8]):020}.log").write_bytes(segment)
    return data_dirs


def write_records(node: Node, topic: str, numbers: list[int]) -> None:
    Log(node.bootstrap, topic, {}).append([Record(b"", FLAT_OUT.value(0, number), (), 0) for number in numbers])


def test_equal_batches_pass_wherever_the_segments_end(scratch: Path) -> None:
    data_dirs = write_replicas(scratch, SOUND, SOUND, [batch(0), batch(2)])
    assert audit.check_replicas(data_dirs, "events", ACKNOWLEDGED) == 2


@pytest.mark.parametrize(
    "doctored",
    [[], [batch(0)], [batch(0, epoch=1), batch(2)], [batch(0), batch(2, epoch=1)]],
    ids=["empty", "short", "old", "new"],
)
def test_growing_replicas_may_differ_only_past_the_acknowledged_records(scratch: Path, doctored: list[bytes]) -> None:
    data_dirs = write_replicas(scratch, SOUND, [batch(0), batch(2) + batch(4)[:9]], [*SOUND, batch(4)], doctored)

    audit.check_growing_replicas(data_dirs[:-1], "events", ACKNOWLEDGED)
    with pytest.raises(AssertionError, match="differ before offset 4"):
        audit.check_growing_replicas(data_dirs, "events", ACKNOWLEDGED, deadline_s=0)


@pytest.mark.parametrize(
    ("segments", "complaint"),
    [
        pytest.param([], "lacks offset 0", id="empty"),
        pytest.param([batch(0)], "lacks offset 2", id="short"),
        pytest.param([batch(2)], "lacks offset 0", id="gap"),
        pytest.param([batch(0) + batch(0), batch(2)], "lacks offset 2", id="repeated"),
        pytest.param([batch(0), batch(2, epoch=1)], "differ at offset 2", id="epoch"),
        pytest.param([batch(0), batch(2, body=b"two recordz")], "differ at offset 2", id="byte"),
        pytest.param([*SOUND, batch(4)], "goes on past offset 4", id="long"),
    ],
)
def test_a_doctored_replica_fails(scratch: Path, segments: list[bytes], complaint: str) -> None:
    with pytest.raises(AssertionError, match=complaint):
        audit.check_replicas(write_replicas(scratch, SOUND, SOUND, segments), "events", ACKNOWLEDGED)


def test_replicas_that_agree_on_a_loss_fail(scratch: Path) -> None:
    with pytest.raises(AssertionError, match="lacks offset 4"):
        audit.check_replicas(write_replicas(scratch, SOUND, SOUND), "events", [6])


@pytest.mark.parametrize(
    ("numbers", "complaint"),
    [
        pytest.param([0, 1, 2], r"end at \[3\]", id="lost"),
        pytest.param([0, 1, 2, 3, 3], r"end at \[5\]", id="duplicated"),
        pytest.param([0, 1, 1, 3], "record 2 of partition 0 is due", id="lost-and-duplicated"),
        pytest.param([0, 2, 1, 3], "record 1 of partition 0 is due", id="reordered"),
    ],
)
def test_doctored_records_fail_where_sound_ones_pass(node: Node, numbers: list[int], complaint: str) -> None:
    write_records(node, "sound", [0, 1, 2, 3])
    audit.check_records(node.bootstrap, "sound", ACKNOWLEDGED, FLAT_OUT)

    write_records(node, "doctored", numbers)
    with pytest.raises(AssertionError, match=complaint):
        audit.check_records(node.bootstrap, "doctored", ACKNOWLEDGED, FLAT_OUT)


def test_an_acknowledgement_at_the_wrong_offset_fails_the_producer(node: Node, topic: str) -> None:
    write_records(node, topic, [0])
    with (
        pytest.raises(AssertionError, match="record 0 of partition 0 was acknowledged at offset 1"),
        LiveProducer(node.bootstrap, topic, 1) as producer,
    ):
        producer.advance(1)


def test_a_seed_fixes_a_plan_whose_first_rounds_have_every_fault_and_aim() -> None:
    first, again, other = (list(islice(plan.rounds(seed), 18)) for seed in (1, 1, 2))

    assert first == again != other
    assert {round_.fault for round_ in first[:9]} == set(plan.Fault)
    assert {(round_.fault, round_.hits_controller) for round_ in first} == set(product(plan.Fault, (False, True)))
