"""Which fault each round has, and whom it hits. The seed fixes this; who leads what by then is up to the clock."""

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
    """Otherwise it hits another node, one that leads a partition."""
    seed: int
    """Picks among the nodes that fit."""


def rounds(seed: int) -> Iterator[Round]:
    """Each nine have every fault, and each eighteen aim every fault at both kinds of victim."""
    rng = random.Random(seed)
    while True:
        controller_first = rng.sample(list(Fault), len(Fault) // 2)
        for is_first_half in (True, False):
            for fault in rng.sample(list(Fault), len(Fault)):
                yield Round(fault, (fault in controller_first) == is_first_half, rng.getrandbits(32))
