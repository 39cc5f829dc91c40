"""Measures three nodes with three copies and `acks=all`: cost, latency, and the pause when a leader dies."""

import os
import secrets
from dataclasses import dataclass

from . import clients, host, load
from .brokers import TOPIC_PREFIX, Broker
from .cluster import NODES
from .experiments import Load
from .lab import Lab, with_compiler_share
from .options import Options
from .results import Sample
from .variants import KAFKA, RAUDAL

UNREPLICATED = "raudal, one node"
COPIES = f"--replication-factor {len(NODES)} --topic-config min.insync.replicas=2"
# Three JVMs that share one core can write this much within some tens of seconds.
WINDOW_BYTES = 256 * host.MIB
WARMUP_RECORDS_PER_S = 500


def new_topic() -> str:
    """Returns a new topic name. Topics are never deleted, so that no sample includes the cost of a deletion."""
    return TOPIC_PREFIX + secrets.token_hex(4)


@dataclass(frozen=True)
class Replicated:
    """Runs a load on a cluster.

    The generator reads the CPU clock of only one process. So the warm-up and the measured window are separate runs
    of the generator, and the harness reads the clocks of all nodes around the second.
    """

    base: Load

    def warm(self, node: Broker, duration_s: float) -> None:
        load.bench(node, f"{self.base.flat_out()} {COPIES} --warmup 0 --duration {duration_s:.2f}")

    def window(self, options: Options) -> str:
        if rate_per_s := self.base.rate_per_s:
            return f"--rate {rate_per_s} --duration {options.duration_s * self.base.length:.3f}"
        records = max(1, int(WINDOW_BYTES * options.data_fraction / self.base.record_bytes))
        return f"--records {records} --duration {load.LONGEST_RUN_S}"

    def on(self, nodes: list[Broker]) -> Sample:
        first, pids = nodes[0], [node.pid for node in nodes]
        topic, is_replicated = new_topic(), len(nodes) > 1
        flags = f"{self.base.flags} --record-size {self.base.record_bytes} --topic {topic} --warmup 0"
        warmup = f"--keep-topic --rate {WARMUP_RECORDS_PER_S} --duration {first.options.warmup_s:.3f}"
        load.bench(first, f"{flags} {warmup} {COPIES * is_replicated}")
        os.sync()
        before_s = sum(map(host.cpu_s, pids))
        report = load.bench(first, f"{flags} {self.window(first.options)}")
        cpu_s = sum(map(host.cpu_s, pids)) - before_s
        if is_replicated:
            clients.run("in-sync", first.port, topic)
        return self.base.summarize(first, with_broker_cpu(report, cpu_s))

    def __call__(self, lab: Lab, name: str) -> Sample:
        if name == UNREPLICATED:
            with lab.broker(RAUDAL) as broker:
                return self.on([broker])
        # A paced load needs little CPU, so the nodes may use its CPUs too. Three JVMs would queue for a single core.
        cpus = lab.options.all_cpus if self.base.rate_per_s else lab.options.broker_cpus
        with lab.cluster(name, cpus) as nodes:
            if name == KAFKA:
                return with_compiler_share([node.pid for node in nodes], lambda: self.on(nodes))
            return self.on(nodes)


def with_broker_cpu(report: load.Report, cpu_s: float) -> load.Report:
    per_request_us = cpu_s * 1e6 / max(1, report["produced"]["requests"])
    broker = {"cpu_s": cpu_s, "cores": cpu_s / report["duration_s"], "cpu_us_per_request": per_request_us}
    return report | {"broker": broker}


@dataclass(frozen=True)
class Failover:
    kills_controller: bool

    def __call__(self, lab: Lab, name: str) -> Sample:
        flags = f"-warmup {lab.options.warmup_s}s -kill-controller={self.kills_controller}"
        with (
            lab.cluster(name, lab.options.all_cpus) as nodes,
            clients.running(clients.command("failover", nodes[0].port, new_topic(), flags)) as writer,
        ):
            nodes[NODES.index(writer.report()["node"])].kill()
            writer.go_on()
            sample = writer.report()
            writer.go_on()
        return sample
