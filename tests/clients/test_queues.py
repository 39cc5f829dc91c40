"""The share consumers of librdkafka and franz-go work off one queue together, and the checks of a queue can fail."""

from contextlib import closing
from pathlib import Path

import pytest

from harness import admin
from harness.builds import build_go
from harness.commands import run
from harness.deliveries import Deliveries
from harness.node import Node
from harness.workers import CONFLUENT_WORKER, QUICK_QUEUES, Workers

RECORDS = 100
"""The number of records that are added to each of the two partitions at a time."""


def test_more_workers_than_partitions_retry_reject_and_accept(unstarted_node: Node, topic: str, scratch: Path) -> None:
    node = unstarted_node
    # With the longest lock, none expires even on a busy machine.
    node.start(*QUICK_QUEUES, "--set", "group.share.max.record.lock.duration.ms=1h")
    admin.create_topic(node.bootstrap, topic, 2)
    ends = [0, 0]

    def add_records() -> None:
        for partition in range(2):
            run(
                node.binary, "produce", topic, f"-p{partition}", "--bootstrap", node.bootstrap, stdin=b"job\n" * RECORDS
            )
            ends[partition] += RECORDS

    franz_worker = build_go("franz/worker", scratch)
    with closing(Workers(node.binary, node.bootstrap, "workers", topic, scratch)) as workers:
        workers.configure("share.delivery.count.limit=3", "share.record.lock.duration.ms=3600000")
        # Each library first works alone, so that neither can leave all the work to the other.
        for programs in ([CONFLUENT_WORKER], [franz_worker], [CONFLUENT_WORKER, franz_worker] * 2):
            for program in programs:
                workers.join(program)
            workers.wait_until(
                lambda: len(workers.raudal("group", "describe", workers.name)[0]["members"]) == len(workers.members),
                "the workers to join",
            )
            add_records()
            workers.wait_until_drained()
            workers.leave(*workers.members)
        deliveries, dead_letters = workers.deliveries(), workers.dead_letters()

    deliveries.check(ends, dead_letters)
    # A worker that loses a partition to another may release records unseen, so only a lone worker's counts are exact.
    alone = {job: of_job for job, of_job in deliveries.of_job.items() if job[1] < 2 * RECORDS}
    assert {*dead_letters} & alone.keys() == {job for job in alone if job[1] % 100 in (7, 11)}
    for (_, offset), of_job in alone.items():
        last_count = 3 if offset % 100 == 11 else 2 if offset % 10 == 3 else 1
        assert [it.count for it in of_job if it.answered_at] == [*range(1, last_count + 1)], of_job
        assert len(of_job) == last_count, of_job


ACCEPTED_BY_A = "a started, b started, a got 0 0 1, a sends 0 0 accept, a answered 0"


@pytest.mark.parametrize(
    ("journal", "dead_letters", "problem"),
    [
        ("a started, a got 0 0 1, a sends 0 0 reject, a answered 0", [], "neither accepted nor a dead letter"),
        (ACCEPTED_BY_A, [(0, 0)], "wrong end"),
        (ACCEPTED_BY_A, [(0, 1)], "never written"),
        (f"{ACCEPTED_BY_A}, b got 0 0 2, b sends 0 0 accept, b answered 0", [], "came again"),
        (f"{ACCEPTED_BY_A}, c started, c got 0 0 2", [], "came again"),
        (
            "a started, b started, a got 0 0 1, b got 0 0 2, a sends 0 0 release, a answered 0, b sends 0 0 accept, "
            "b answered 0",
            [],
            "two workers at once",
        ),
    ],
)
def test_the_checks_find_a_broken_promise(journal: str, dead_letters: list[tuple[int, int]], problem: str) -> None:
    with pytest.raises(AssertionError, match=problem):
        Deliveries(journal.split(", ")).check([1], dead_letters)
