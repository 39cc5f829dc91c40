"""Chooses each round's fault and kind of target from the seed. Which node that is depends on timing."""

import random
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple


class Fault(StrEnum):
    KILL = "kill -9"
    PAUSE = "SIGSTOP"
    WIPE = "wiped disk"
    EMPTY = "partition emptied"
    ROLL_BACK = "partition rolled back"
    FLIP = "bit flipped"
    CUT_FROM_ALL = "cut from all"
    CUT_FROM_PEERS = "cut from peers"
    CUT_ONE_LINK = "one link cut"


class Round(NamedTuple):
    fault: Fault
    hits_controller: bool
    """Whether the fault hits the controller. Otherwise it hits another node that leads a partition."""
    seed: int
    """The seed for choosing among the nodes that qualify."""


def rounds(seed: int) -> Iterator[Round]:
    """Yields the rounds. Every nine include each fault, and every eighteen aim each fault at both kinds of target."""
    rng = random.Random(seed)
    while True:
        controller_first = rng.sample(list(Fault), len(Fault) // 2)
        for is_first_half in (True, False):
            for fault in rng.sample(list(Fault), len(Fault)):
                yield Round(fault, (fault in controller_first) == is_first_half, rng.getrandbits(32))
