"""Kafka's DumpLogSegments reads a node's segments and indexes, and finds nothing wrong with them."""

import re
from pathlib import Path

from harness import admin
from harness.client import Client
from harness.commands import kafka_tool
from harness.node import Node
from harness.records import CODECS, sample_records
from harness.segments import batches_in, log_files

SUFFIXES = (".log", ".index", ".timeindex")
# Anything else that the tool prints is a complaint.
HEALTHY_LINE = re.compile(
    r"Dumping \S+"
    r"|Log starting offset: \d+"
    r"|baseOffset: .* isvalid: true"
    r"|\| offset: .*"
    r"|offset: \d+ position: \d+"
    r"|timestamp: \d+ offset: \d+"
    r"|\S+ is empty\."
    # Release 4.4 says this of every segment that starts above 0, Kafka's own included. A real gap adds a line.
    r"|Non-consecutive offsets in \S+|  -1 is followed by \d+"
)


def dump(logs: list[Path]) -> dict[Path, str]:
    """The tool's output for each segment file, after checking that it holds no complaint."""
    files = ",".join(str(log.with_suffix(suffix)) for log in logs for suffix in SUFFIXES)
    report = kafka_tool("DumpLogSegments", "--deep-iteration", "--files", files)
    complaints = [line for line in report.splitlines() if not HEALTHY_LINE.fullmatch(line)]
    assert not complaints, "\n".join(complaints[:50])
    _, *parts = re.split(r"^Dumping (\S+)\n", report, flags=re.MULTILINE)
    return dict(zip(map(Path, parts[::2]), parts[1::2], strict=True))


def test_dump_log_segments_finds_no_mismatch_in_rolled_segments(node: Node, java: Client, topic: str) -> None:
    admin.create_topic(node.bootstrap, topic, partitions=1, settings=admin.SMALLEST_SEGMENTS)
    records = sample_records(5000)
    for codec in CODECS:
        java.produce(node.bootstrap, topic, codec, records)
    node.stop()

    logs = log_files(node.data_dir, topic, 0)
    rolled = logs[:-1]
    assert len(rolled) >= 3
    dumps = dump(logs)

    offsets = [int(offset) for log in logs for offset in re.findall(r"\| offset: (\d+)", dumps[log])]
    assert offsets == list(range(len(records) * len(CODECS)))
    for log in logs:
        assert int(log.stem) == batches_in(log)[0].base_offset
    for log in rolled:
        assert dumps[log.with_suffix(".index")].count("position: ") > 1
        assert dumps[log.with_suffix(".timeindex")].count("timestamp: ") >= 1
