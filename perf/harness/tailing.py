"""Measures what Kafka's own Java producers and consumer groups cost a broker, with their default settings."""

import functools
import subprocess
from dataclasses import dataclass

from . import clients, host, protocol
from .brokers import TOPIC_PREFIX, Broker, Kafka
from .lab import Lab
from .options import KAFKA_SCRIPT, ROOT
from .results import Sample

TOPIC = TOPIC_PREFIX + "tailed"
RECORDS = 1_000_000
RECORD_BYTES = 1000


@functools.cache
def classpath() -> str:
    """Compiles the clients' program, and returns the class path that runs it."""
    jars = subprocess.run([KAFKA_SCRIPT, "classpath"], capture_output=True, text=True, check=True).stdout.strip()
    classes = ROOT / "target" / "perf" / "classes"
    source = ROOT / "perf" / "clients" / "Tailing.java"
    subprocess.run(["javac", "-proc:none", "-cp", jars, "-d", classes, source], check=True)
    return f"{classes}:{jars}"


@dataclass(frozen=True)
class Tailed:
    """One run of perf/clients/Tailing.java."""

    partitions: int

    def __call__(self, lab: Lab, name: str) -> Sample:
        with lab.broker(name) as broker:
            return lab.once_compiled(broker, lambda: self.on(broker))

    def warm(self, kafka: Broker, _duration_s: float) -> None:
        """Runs the whole workload, because starting the clients alone takes longer than a slice of the warm-up."""
        self.on(kafka)

    def on(self, broker: Broker) -> Sample:
        options = broker.options
        records = max(1000, int(RECORDS * options.data_fraction))
        command = [options.java, "-cp", classpath(), "Tailing", f"127.0.0.1:{broker.port}", TOPIC]
        sample = clients.timed(broker.pid, [*command, str(self.partitions), str(records)])
        if isinstance(broker, Kafka):
            protocol.delete_topic(broker.port, TOPIC)
            broker.await_deletions()
        value_bytes = sample["records"] * RECORD_BYTES
        return {
            "cpu_s_per_gib": sample["cpu_s"] * host.GIB / value_bytes,
            "mb_per_s": value_bytes / 1e6 / sample["duration_s"],
            "broker_percent": 100 * sample["cpu_s"] / sample["duration_s"] / len(options.broker_cpus),
            "generator_percent": 100 * sample["generator_s"] / sample["duration_s"] / len(options.load_cpus),
        }
