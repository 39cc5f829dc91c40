"""The journal that a share group's workers append to, and the checks of what it says.

All workers append to one file, so its lines are in the order in which things happened:

    WORKER started
    WORKER got PARTITION OFFSET DELIVERY_COUNT
    WORKER sends PARTITION OFFSET accept|release|reject     before the acknowledgement is sent
    WORKER answered PARTITION                               after the broker has confirmed what was sent
    WORKER failed PARTITION                                 instead, if the broker may not have taken it
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import pairwise

Job = tuple[int, int]
"""A record's partition and offset."""


def verdict(offset: int, delivery_count: int) -> str:
    """Returns how a worker acknowledges a record. Some fail once, some fail always, and some are refused."""
    if offset % 100 == 7:
        return "reject"
    if offset % 100 == 11 or (offset % 10 == 3 and delivery_count == 1):
        return "release"
    return "accept"


@dataclass
class Delivery:
    worker: str
    count: int
    got_at: int
    """The number of a line of the journal, as are the other moments."""
    sent_at: int | None = None
    verdict: str | None = None
    answered_at: int | None = None


class Deliveries:
    def __init__(self, lines: Iterable[str]) -> None:
        self.of_job: dict[Job, list[Delivery]] = defaultdict(list)
        self._started_at: dict[str, int] = {}
        held: dict[tuple[str, int], dict[int, Delivery]] = defaultdict(dict)
        for moment, line in enumerate(lines):
            match line.split():
                case [worker, "started"]:
                    self._started_at[worker] = moment
                case [worker, "got", partition, offset, count]:
                    delivery = held[worker, int(partition)][int(offset)] = Delivery(worker, int(count), moment)
                    self.of_job[int(partition), int(offset)].append(delivery)
                case [worker, "sends", partition, offset, sent]:
                    delivery = held[worker, int(partition)][int(offset)]
                    delivery.sent_at, delivery.verdict = moment, sent
                case [worker, "answered", partition]:
                    for delivery in held.pop((worker, int(partition))).values():
                        delivery.answered_at = moment
                case [worker, "failed", partition]:
                    del held[worker, int(partition)]
                case _:
                    raise ValueError(f"line {moment + 1} of the journal is {line!r}")

    def check(self, ends: list[int], dead_letters: Collection[Job]) -> None:
        """Checks a queue that has no backlog left. `ends` has the number of records in each partition."""
        jobs = {(partition, offset) for partition, end in enumerate(ends) for offset in range(end)}
        assert not (strangers := {*self.of_job, *dead_letters} - jobs), f"{min(strangers)} was never written"
        for job in sorted(jobs):
            deliveries = self.of_job[job]
            # A worker may have been killed before it learned that its acknowledgement had arrived.
            is_accepted = any(delivery.verdict == "accept" for delivery in deliveries)
            assert is_accepted or job in dead_letters, f"{job} is neither accepted nor a dead letter: {deliveries}"
            answered = [delivery for delivery in deliveries if delivery.answered_at is not None]
            # An answer proves that the worker had the record's lock from getting the record until acknowledging it.
            for first, second in pairwise(answered):
                assert first.sent_at < second.got_at, f"{job} was held by two workers at once: {deliveries}"
            for last in (delivery for delivery in answered if delivery.verdict != "release"):
                assert (last.verdict == "reject") == (job in dead_letters), f"{job} has the wrong end: {deliveries}"
                assert not any(self._follows(other, last) for other in deliveries), (
                    f"{job} came again after its acknowledgement was answered: {deliveries}"
                )

    def _follows(self, other: Delivery, last: Delivery) -> bool:
        """Returns whether the broker must have made the delivery `other` after `last`.

        Its place in the journal does not tell, because a response from a node that was cut off may arrive late.
        """
        has_held_lock = other.answered_at is not None and other.got_at > last.got_at
        return has_held_lock or self._started_at[other.worker] > last.answered_at
