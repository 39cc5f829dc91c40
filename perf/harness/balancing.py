"""Puts all busy partitions on one of two shards, and measures how the node evens out their load."""

import http.client
import re
import time
from collections import deque
from contextlib import closing
from dataclasses import dataclass

from . import clients, host
from .brokers import TOPIC_PREFIX, Broker
from .lab import Lab
from .options import MeasurementError, format_cpus
from .results import Sample

PARTITIONS = 8
# The load is even once the less busy shard has used this share of the other's CPU time, over this many seconds.
EVEN_SHARE = 0.7
WINDOW_S = 3
LONGEST_WAIT_S = 90
# The quiet period lasts this many times --duration, which makes it a minute by default.
QUIET_LENGTH = 20


@dataclass(frozen=True)
class Reading:
    time_s: float
    cpu_s: list[float]
    moves: float

    @classmethod
    def of(cls, broker: Broker) -> "Reading":
        with closing(http.client.HTTPConnection("127.0.0.1", broker.port - 1, timeout=10)) as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()

        def by_shard(name: str) -> list[float]:
            return [float(value) for value in re.findall(rf"^raudal_{name}_total{{.*}} (\S+)$", text, re.MULTILINE)]

        return cls(time.monotonic(), by_shard("shard_cpu_seconds"), sum(by_shard("balancer_moves")))

    def share_since(self, earlier: "Reading") -> float:
        """Returns the less busy shard's CPU time as a share of the other's."""
        used_s = [now - before for now, before in zip(self.cpu_s, earlier.cpu_s, strict=True)]
        return min(used_s) / max(*used_s, 1e-9)


def wait_until_even(broker: Broker, start: Reading) -> Reading:
    window = deque([start], maxlen=WINDOW_S + 1)
    while len(window) <= WINDOW_S or window[-1].share_since(window[0]) < EVEN_SHARE:
        if window[-1].time_s - start.time_s > LONGEST_WAIT_S:
            raise MeasurementError(f"the load was not even after {LONGEST_WAIT_S} s and {window[-1].moves:.0f} moves")
        time.sleep(1)
        window.append(Reading.of(broker))
    return window[-1]


def balancing(lab: Lab, name: str) -> Sample:
    cpus = lab.options.all_cpus
    with lab.new_broker(name, f"--shards 2 --cpus {format_cpus(cpus[:2])}") as broker:
        broker.start(cpus)
        command = clients.command("crowded", broker.port, TOPIC_PREFIX + "crowded", f"-partitions {PARTITIONS}")
        # On a host with two CPUs, the clients use both, so that they do not slow down only one of the shards.
        with host.children_on(cpus[2:] or cpus), clients.running(command) as workload:
            workload.report()
            start = Reading.of(broker)
            even = wait_until_even(broker, start)
            time.sleep(QUIET_LENGTH * lab.options.duration_s)
            end = Reading.of(broker)
            workload.go_on()
            seen_by_clients = workload.report()
            workload.go_on()
    return seen_by_clients | {
        "even_s": even.time_s - start.time_s,
        "moves": even.moves,
        "later_moves": end.moves - even.moves,
        "later_share_percent": 100 * end.share_since(even),
    }
