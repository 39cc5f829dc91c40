"""Measures what a small transaction costs a broker."""

from . import groups
from .brokers import Broker
from .lab import Lab
from .results import Sample

# This many producers keep a broker busy even while some of them are in a retry backoff.
PRODUCERS = 64
PARTITIONS = 2


def transact_for(broker: Broker, duration_s: float, warmup_s: float = 0) -> Sample:
    return groups.closed_loop(broker, "transact", PRODUCERS, PARTITIONS, duration_s, warmup_s)


def small_transactions(lab: Lab, name: str) -> Sample:
    with lab.broker(name) as broker:
        return lab.once_compiled(broker, lambda: transact_for(broker, lab.options.duration_s, lab.options.warmup_s))
