"""Puts a node under load through rounds of power cuts. The disk that one cut leaves is the next round's."""

import random
import re
import subprocess
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from harness.disk import Disk, copy_image
from harness.node import MAX_SHARDS, Node
from harness.waiting import DEADLINE_S, wait_until
from power_cuts import workload
from power_cuts.audit import Audit
from power_cuts.clients import DIES_WITH_PARENT, Clients, Kind, Plan, Report
from power_cuts.workload import Label

NODE_FLAGS = (
    *("--set", "auto.create.topics.enable=false"),
    *("--set", "offsets.topic.num.partitions=4"),
    *("--set", "offsets.topic.segment.bytes=1MiB"),
    *("--set", "transaction.state.log.num.partitions=4"),
    *("--set", "transaction.state.log.segment.bytes=1MiB"),
    # Retention removes the segments of deleted records, which keeps the disk image small.
    *("--set", "log.retention.check.interval.ms=500ms"),
    # A partition would otherwise end a transaction that its coordinator has lost, and so hide the loss.
    *("--set", "transaction.abort.timed.out.transaction.cleanup.interval.ms=1h"),
)
LATEST_CUT_S = 1.5
"""The longest delay of a cut after every kind of work has been acknowledged.

It lets some cuts come after the node's first background syncs.
"""
NEW_SHARDS_SHARE = 0.4
CLEAN_RESTART_SHARE = 0.2


class Trial:
    def __init__(self, binary: Path, directory: Path, flags: Sequence[str], seed: int) -> None:
        self._directory = directory
        self._flags = (*NODE_FLAGS, *flags)
        self._rng = random.Random(seed)
        self._shards = 2
        self._disk = Disk(directory / "disk.img", directory / "disk")
        self._spare_disk = Disk(directory / "spare.img", directory / "spare")
        self._last_cut = directory / "last-cut.img"
        """The image from the last cut. It is never mounted, so that a failed recovery can be repeated."""
        self._log = (directory / "node.log").open("ab")
        self._spare_log = (directory / "spare-node.log").open("ab")
        self._node = Node(binary, self._disk.mount_point / "data", log=self._log)
        self._audit = Audit(binary, self._node.bootstrap)

    def run(self, rounds: int) -> None:
        self._disk.format().mount()
        self._start(self._node)
        for round_number in range(1, rounds + 1):
            self._play(round_number)
        self._stop_and_verify(self._node)
        self._check_logs()

    def close(self) -> None:
        with ExitStack() as cleanup:
            for step in (self._log.close, self._spare_log.close, self._disk.unmount, self._node.close):
                cleanup.callback(step)

    def _play(self, round_number: int) -> None:
        started = time.monotonic()
        shards_before = self._shards
        reports = self._load_and_cut(round_number)
        if self._rng.random() < NEW_SHARDS_SHARE:
            self._shards = self._rng.choice([count for count in range(1, MAX_SHARDS + 1) if count != self._shards])
        self._recover()
        self._audit.check(reports, round_number)
        self._verify_spare_copy()
        if self._rng.random() < CLEAN_RESTART_SHARE:
            self._stop_and_verify(self._node)
            self._start(self._node)
        self._check_logs()

        counts = Counter(report.kind for report in reports)
        print(
            f"{round_number:3}  shards {shards_before} to {self._shards}, {counts[Kind.RECORD_ACKNOWLEDGED]:5} records,"
            f" {counts[Kind.OFFSET_ACKNOWLEDGED]:4} offset commits, {counts[Kind.COMMIT_ACKNOWLEDGED]:3} transactions,"
            f" {counts[Kind.ABORT_ACKNOWLEDGED]:3} aborts, {counts[Kind.ACCEPT_ANSWERED]:4} accepted in a queue,"
            f" in {time.monotonic() - started:.1f} s",
            flush=True,
        )

    def _load_and_cut(self, round_number: int) -> list[Report]:
        ends = [(*partition, end) for partition, end in self._audit.prepare_round(round_number).items()]
        plan = Plan(self._node.bootstrap, round_number, self._rng.getrandbits(32), ends)
        with closing(Clients(plan, self._directory)) as clients:
            _wait_for_every_kind_of_work(clients, round_number)
            time.sleep(self._rng.uniform(0, LATEST_CUT_S))
            clients.check_running()
            self._node.kill()
            # The clients live on during the copy, so that they also report the node's very last answers.
            self._disk.copy_as_after_power_cut(self._last_cut)
        return clients.reports()

    def _recover(self) -> None:
        self._disk.unmount()
        copy_image(self._last_cut, self._disk.image)
        self._disk.mount()
        self._disk.trim()
        self._start(self._node)

    def _verify_spare_copy(self) -> None:
        """Checks the files that recovery leaves.

        A torn tail counts as damage until a start has repaired it, and a running node's files cannot be verified.
        Using a second copy lets the next cut hit a node that has not stopped cleanly since the last one.
        """
        disk = self._spare_disk
        copy_image(self._last_cut, disk.image)
        with ExitStack() as cleanup:
            disk.mount()
            cleanup.callback(disk.unmount)
            node = cleanup.enter_context(
                closing(Node(self._node.binary, disk.mount_point / "data", log=self._spare_log))
            )
            self._start(node)
            self._stop_and_verify(node)
        disk.image.unlink()

    def _start(self, node: Node) -> None:
        node.start(*self._flags, shards=self._shards, wrapper=DIES_WITH_PARENT)

    def _stop_and_verify(self, node: Node) -> None:
        node.stop()
        command = [node.binary, "log", "verify", node.data_dir]
        result = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S, check=False)
        assert result.returncode == 0, f"raudal log verify failed:\n{result.stdout}{result.stderr}"

    def _check_logs(self) -> None:
        for log in (self._log, self._spare_log):
            errors = re.findall(r"^.*\bERROR\b.*$", Path(log.name).read_text(), re.MULTILINE)
            assert not errors, f"{log.name} has {len(errors)} errors, the first of them: {errors[0]}"


def _wait_for_every_kind_of_work(clients: Clients, round_number: int) -> None:
    """Waits for an acknowledgement of each kind of work, since a cut proves nothing about work that had none."""
    missing = {
        (Kind.ACCEPT_ANSWERED, workload.SHARE_GROUP),
        *((Kind.OFFSET_ACKNOWLEDGED, group) for group in workload.GROUPS),
        *((Kind.COMMIT_ACKNOWLEDGED, writer) for writer in workload.WRITERS),
        *((Kind.ABORT_ACKNOWLEDGED, writer) for writer in workload.WRITERS),
        *((Kind.TRANSACTION_READ, writer) for writer in workload.WRITERS),
        *(
            (kind, f"{size.value} in {stream.topic}")
            for kind in (Kind.RECORD_ACKNOWLEDGED, Kind.RECORD_READ)
            for stream in workload.streams(round_number)
            for size in stream.sends_per_s
        ),
    }
    counted = 0

    def is_complete() -> bool:
        nonlocal counted
        clients.check_running()
        reports = clients.reports()
        missing.difference_update(map(_work, reports[counted:]))
        counted = len(reports)
        return not missing

    try:
        wait_until(is_complete, "every kind of work", interval_s=0.02)
    except TimeoutError as timeout:
        timeout.add_note(f"Missing: {sorted(f'{kind} of {subject}' for kind, subject in missing)}")
        raise


def _work(report: Report) -> tuple[Kind, str]:
    if report.kind in (Kind.RECORD_ACKNOWLEDGED, Kind.RECORD_READ):
        label = Label.parse(report.subject)
        return report.kind, f"{label.size().value} in {label.topic}"
    return report.kind, report.subject
