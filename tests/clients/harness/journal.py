"""What the members of a group report, in one file and so in the order in which it happened.

A line is `MEMBER KIND NUMBER [PARTITION]...`, and a partition is `TOPIC-INDEX`. Only Java reports more than `read`.

    read       OFFSET      PARTITION
    committed  OFFSET      PARTITION       the broker has acknowledged it
    owns       GENERATION  PARTITION...    the whole assignment, after each rebalance
    resumed    OFFSET      PARTITION       where a partition that the last `owns` added will be read from
    revoked    GENERATION  PARTITION...

In the consumer protocol, the generation is the member's epoch.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

Offsets = dict[str, int]
"""An offset for each partition, by the partition's name."""


class Event(NamedTuple):
    member: str
    kind: str
    number: int
    partitions: frozenset[str]


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.path.touch()
        self._events: list[Event] = []
        self._parsed_bytes = 0

    def events(self, *kinds: str, member: str | None = None) -> list[Event]:
        with self.path.open("rb") as file:
            file.seek(self._parsed_bytes)
            lines, newline, _unfinished = file.read().rpartition(b"\n")
        self._parsed_bytes += len(lines + newline)
        for name, kind, number, *partitions in map(str.split, lines.decode().splitlines()):
            self._events.append(Event(name, kind, int(number), frozenset(partitions)))
        return [event for event in self._events if event.kind in kinds and member in (None, event.member)]

    def reads(self, member: str | None = None) -> list[tuple[str, int]]:
        """Returns the partition and offset of every record that was read, sorted and including repeats."""
        return sorted(_offsets(self.events("read", member=member)))

    def acknowledged(self) -> Offsets:
        """Returns the highest acknowledged commit of each partition."""
        return dict(sorted(_offsets(self.events("committed"))))

    def owned(self, member: str) -> frozenset[str]:
        owned: frozenset[str] = frozenset()
        for event in self.events("owns", "revoked", member=member):
            owned = event.partitions if event.kind == "owns" else owned - event.partitions
        return owned

    def generation(self, member: str) -> int:
        return self.events("owns", member=member)[-1].number

    def check_single_owners(self) -> None:
        owners: dict[tuple[int, str], str] = {}
        for member, _, generation, partitions in self.events("owns"):
            for partition in partitions:
                owner = owners.setdefault((generation, partition), member)
                assert owner == member, f"{owner} and {member} both own {partition} in generation {generation}"

    def check_resumptions(self) -> None:
        """Checks that a new owner starts at or above every commit that was acknowledged before it got the partition."""
        acknowledged: Offsets = {}
        floors: dict[str, Offsets] = {}
        for member, kind, number, partitions in self.events("committed", "owns", "resumed"):
            if kind == "owns":
                floors[member] = dict(acknowledged)
                continue
            (partition,) = partitions
            if kind == "committed":
                acknowledged[partition] = max(number, acknowledged.get(partition, 0))
            else:
                assert number >= floors[member].get(partition, 0), f"{member} resumed {partition} below a commit"


def records_between(starts: Offsets, ends: Offsets) -> list[tuple[str, int]]:
    """Returns every partition and offset from `starts` up to `ends`, in the form of `Journal.reads`."""
    return sorted((name, offset) for name, end in ends.items() for offset in range(starts.get(name, 0), end))


def _offsets(events: Iterable[Event]) -> list[tuple[str, int]]:
    return [(partition, event.number) for event in events for partition in event.partitions]
