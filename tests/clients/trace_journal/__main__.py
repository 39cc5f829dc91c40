"""Traces produce requests that touch few and many partitions, and checks the node's writes and syncs."""

import argparse
import json
import os
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from harness import strace
from harness.commands import run
from harness.disk import Disk
from harness.node import Node
from trace_journal import kernel

FEW_PARTITIONS = 1
MANY_PARTITIONS = 50
MAX_REQUESTS = 2000
DEFAULT_MAX_GROWTH = 1.25
BACKGROUND_SYNCS_PER_S = 16 * 6
"""A shard checkpoints up to 16 partitions a second. Each syncs a segment, indexes, a checkpoint and a directory."""

JOURNAL_OR_SEGMENT = re.compile(r"<[^>]*(/journal/shard-\d+-\d+\.journal|/\d{20}\.log)>")


@dataclass(frozen=True)
class Sample:
    partitions: int
    """The number of partitions in each request."""
    requests: int
    duration_s: float
    ring_writes: int
    journal_writes: int
    """The number of journal writes that were direct, asynchronous and had RWF_DSYNC."""
    syncs: int


def main() -> int:
    parser = argparse.ArgumentParser("scripts/trace-journal", description=__doc__)
    parser.add_argument("flags", nargs="*", metavar="SERVE_FLAG", help="after --, more flags for the node")
    parser.add_argument(
        "--max-growth",
        type=float,
        default=DEFAULT_MAX_GROWTH,
        metavar="RATIO",
        help=f"of the syncs for a request with {MANY_PARTITIONS} partitions to those with one (default: %(default)s)",
    )
    options = parser.parse_args()
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)

    with ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="raudal-trace-")))
        disk = Disk(directory / "disk.img", directory / "disk").format()
        disk.mount()
        cleanup.callback(disk.unmount)
        node = cleanup.enter_context(closing(Node(Path(os.environ["RAUDAL_BIN"]), disk.mount_point / "data")))
        # One shard leads every partition, so that one request can touch them all.
        with strace.traced(node, directory, *options.flags, shards=1) as calls:
            few, many = (measure(node, disk, directory, count) for count in (FEW_PARTITIONS, MANY_PARTITIONS))

    print_table([few, many])
    faults = [*journal_faults(few), *journal_faults(many), *write_call_faults(calls)]
    faults += growth_faults(few, many, options.max_growth)
    for fault in faults:
        print(f"Failed: {fault}", file=sys.stderr)
    if not faults:
        print("Passed. No write call touched a journal or a segment.")
    return 1 if faults else 0


def measure(node: Node, disk: Disk, directory: Path, partitions: int) -> Sample:
    bench: list[str | Path] = [
        *(node.binary, "bench", "produce", "--bootstrap", node.bootstrap, "--json", "--warmup", "0s"),
        *("--topic", f"traced-{partitions}", "--keep-topic", "--partitions", str(partitions)),
        *("--partitions-per-request", str(partitions), "--in-flight", "1", "--record-size", "100", "--batch-size", "0"),
    ]
    # The first run creates the topic and its files, which takes syncs of its own.
    run(*bench, "--duration", "1s")

    journals = journal_inodes(node)
    bench += ["--duration", "3s", "--records", str(MAX_REQUESTS * partitions)]
    started = time.monotonic()
    events, report = kernel.record(bench, node.pid, disk, directory / f"perf-{partitions}.data")
    duration_s = time.monotonic() - started
    journals |= journal_inodes(node)
    return Sample(
        partitions=partitions,
        requests=json.loads(report)["produced"]["requests"],
        duration_s=duration_s,
        ring_writes=events.ring_writes,
        journal_writes=sum(events.synced_direct_writes[inode] for inode in journals),
        syncs=events.syncs,
    )


def journal_inodes(node: Node) -> set[int]:
    return {journal.stat().st_ino for journal in node.data_dir.glob("journal/shard-*.journal")}


def print_table(samples: list[Sample]) -> None:
    print("partitions  requests  ring writes  synced direct journal writes    syncs  syncs per request")
    for sample in samples:
        print(
            f"{sample.partitions:10}  {sample.requests:8}  {sample.ring_writes:11}  {sample.journal_writes:28}"
            f"  {sample.syncs:7}  {sample.syncs / sample.requests:17.2f}",
            flush=True,
        )


def journal_faults(sample: Sample) -> Iterator[str]:
    """Yields each problem with the journal's writes. With one request in flight, no two can share a write or a sync."""
    requests = f"{sample.requests} requests to {sample.partitions} partitions"
    if sample.journal_writes < sample.requests:
        yield f"{requests} made only {sample.journal_writes} direct, asynchronous journal writes with RWF_DSYNC"
    if sample.ring_writes < sample.journal_writes:
        yield f"{requests} made {sample.journal_writes} journal writes, but only {sample.ring_writes} ring writes"
    if sample.syncs < sample.requests:
        yield f"{requests} were acknowledged after only {sample.syncs} syncs"


def write_call_faults(calls: list[strace.Call]) -> Iterator[str]:
    writes = [call for call in calls if call.name in strace.WRITES]
    assert any("/metadata/" in call.arguments or "/.lock" in call.arguments for call in writes), "strace named no file"
    targets = ((call.name, JOURNAL_OR_SEGMENT.search(call.arguments)) for call in writes)
    for (name, suffix), count in Counter((name, Path(found[1]).suffix) for name, found in targets if found).items():
        yield f"{count} {name} calls wrote to {suffix} files"


def growth_faults(few: Sample, many: Sample, max_growth: float) -> Iterator[str]:
    allowed = max_growth * few.syncs / few.requests * many.requests + BACKGROUND_SYNCS_PER_S * many.duration_s
    if many.syncs > allowed:
        yield (
            f"syncs grow with the partitions in a request: {many.requests} requests to {many.partitions} partitions"
            f" took {many.syncs}, where {allowed:.0f} would match the requests to {few.partitions}"
        )
    elif allowed > many.requests * many.partitions / 2:
        yield f"only {many.requests} requests ran in {many.duration_s:.1f} s, too few to tell from background syncs"


sys.exit(main())
