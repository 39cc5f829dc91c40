"""Provides the broker for each measurement, and keeps one broker's leftover work out of the other's samples."""

import contextlib
import functools
import itertools
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from . import host
from .brokers import Broker, Kafka, Raudal
from .cluster import NODES, Cluster, KafkaNode, RaudalNode
from .options import KAFKA_SCRIPT, Options
from .results import Sample
from .tls import Tls
from .variants import KAFKA, RAUDAL, options_for, serve_flags

# Kafka must remove a deleted topic's files before the next measurement. By default it would do so a minute later.
PROMPT_DELETION = ["log.segment.delete.delay.ms=300", "log.initial.task.delay.ms=1000"]
# Kafka is suspended while Raudal is measured, and must not fence itself for the heartbeats that it missed.
LONG_LIVED_KAFKA = ["broker.session.timeout.ms=3600000", *PROMPT_DELETION]
# Each load warms Kafka in short slices, so that it runs at least twice. A new load makes the JVM discard compiled code.
WARMUP_SLICE_S = 2.5
RESUME_S = 0.3
MOST_COMPILER_PERCENT = 10

# A warmer puts load on a broker for the given number of seconds.
Warmer = Callable[[Broker, float], object]


class Lab(contextlib.ExitStack):
    def __init__(
        self, options: Options, warmers: list[Warmer], tls_warmers: list[Warmer], cluster_warmers: list[Warmer]
    ) -> None:
        super().__init__()
        self.options = options
        # The time that is left for repeating samples in which the JVM was still compiling.
        self._second_tries_s = options.kafka_warmup_s
        self._warmers = warmers
        self._tls_warmers = tls_warmers
        self._cluster_warmers = cluster_warmers
        # TLS has a JVM of its own, so that neither kind of load spoils the code compiled for the other.
        self._kafkas: dict[Tls | None, Kafka] = {}
        self._kafka_cluster: Cluster | None = None

    @functools.cached_property
    def tls(self) -> Tls:
        tls = Tls(Path(self.enter_context(tempfile.TemporaryDirectory(dir=self.options.work_dir))))
        tls.issue()
        return tls

    def new_broker(self, name: str, flags: str = "", kafka_settings: list[str] | None = None) -> Broker:
        """Returns a broker that has not been started, with an empty directory."""
        os.sync()
        if name == KAFKA:
            return self._new_kafka(self.options.port + 2, kafka_settings or [])
        return self._new_raudal(name, flags)

    @contextlib.contextmanager
    def raudal(self, flags: str, tls: Tls | None = None, name: str = RAUDAL) -> Iterator[Raudal]:
        with self._new_raudal(name, flags, tls) as broker:
            broker.start()
            os.sync()
            yield broker

    @contextlib.contextmanager
    def broker(self, name: str, tls: Tls | None = None) -> Iterator[Broker]:
        """Yields a fresh Raudal, or the shared warmed-up Kafka, which is suspended outside the block."""
        if name != KAFKA:
            with self.raudal("", tls, name) as broker:
                yield broker
            return
        kafka = self._kafkas[tls] = self._kafkas.get(tls) or self._warm_kafka(tls)
        os.kill(kafka.pid, signal.SIGCONT)
        # The timers that fell due while it was suspended fire now, outside the measurement.
        time.sleep(RESUME_S)
        os.sync()
        try:
            yield kafka
            kafka.await_deletions()
        finally:
            os.kill(kafka.pid, signal.SIGSTOP)

    @contextlib.contextmanager
    def cluster(self, name: str, cpus: list[int]) -> Iterator[list[Broker]]:
        """Yields fresh Raudal nodes, or the warmed-up Kafka cluster, which runs until Raudal's first sample."""
        options = self.options
        if name == KAFKA:
            cluster = self._kafka_cluster = self._kafka_cluster or self._warm_kafka_cluster()
            cluster.start_missing(options.all_cpus)
            cluster.pin(cpus)
            yield cluster.nodes
            return
        if self._kafka_cluster:
            self._kafka_cluster.close()
            self._kafka_cluster = None
        with Cluster([RaudalNode(options_for(name, options), node, serve_flags(name)) for node in NODES]) as cluster:
            cluster.start_missing(options.broker_cpus)
            cluster.pin(cpus)
            yield cluster.nodes

    def once_compiled(self, broker: Broker, measure: Callable[[], Sample]) -> Sample:
        """Takes a sample, and repeats it once if the JVM was still compiling. The first try then serves as warm-up."""
        if not isinstance(broker, Kafka):
            return measure()
        sample = with_compiler_share([broker.pid], measure)
        if sample["compiler_percent"] > MOST_COMPILER_PERCENT and self._second_tries_s > 0:
            began_s = time.monotonic()
            broker.await_deletions()
            os.sync()
            sample = with_compiler_share([broker.pid], measure)
            self._second_tries_s -= time.monotonic() - began_s
        return sample

    def _new_raudal(self, name: str, flags: str, tls: Tls | None = None) -> Raudal:
        return Raudal(options_for(name, self.options), [*serve_flags(name), *flags.split()], tls)

    def _new_kafka(self, port: int, settings: list[str], tls: Tls | None = None) -> Kafka:
        download_kafka()
        return Kafka(self.options, port, settings, tls)

    def _warm_kafka(self, tls: Tls | None) -> Kafka:
        """Lets the JVM compile the paths that will be measured, on every CPU, and only then pins it."""
        options = self.options
        print(f"warming Kafka up for {options.kafka_warmup_s:.0f} s", flush=True)
        with contextlib.ExitStack() as on_failure:
            kafka = on_failure.enter_context(self._new_kafka(options.port + (4 if tls else 0), LONG_LIVED_KAFKA, tls))
            kafka.start(options.all_cpus)
            warm(kafka, self._tls_warmers if tls else self._warmers, options.kafka_warmup_s)
            kafka.await_deletions()
            host.pin(kafka.pid, options.broker_cpus)
            self.push(on_failure.pop_all())
        return kafka

    def _warm_kafka_cluster(self) -> Cluster:
        options = self.options
        download_kafka()
        nodes = [KafkaNode(options, node, PROMPT_DELETION) for node in NODES]
        with contextlib.ExitStack() as on_failure:
            cluster = on_failure.enter_context(Cluster([*nodes]))
            cluster.start_missing(options.all_cpus)
            if self._cluster_warmers:
                print(f"warming three Kafka nodes up for {options.cluster_warmup_s:.0f} s", flush=True)
                warm(nodes[0], self._cluster_warmers, options.cluster_warmup_s)
            for node in nodes:
                node.await_deletions()
            self.push(on_failure.pop_all())
        return cluster


def download_kafka() -> None:
    """Downloads Kafka if necessary, so that the download is not timed as part of a broker's start."""
    subprocess.run([KAFKA_SCRIPT, "classpath"], stdout=subprocess.DEVNULL, check=True)


def warm(kafka: Broker, warmers: list[Warmer], duration_s: float) -> None:
    end_s = time.monotonic() + duration_s
    for warmer in itertools.cycle(warmers):
        if (left_s := end_s - time.monotonic()) < 0.1:
            break
        warmer(kafka, min(left_s, WARMUP_SLICE_S))


def with_compiler_share(pids: list[int], measure: Callable[[], Sample]) -> Sample:
    """Adds the compilers' share of the JVMs' CPU, over set-up, warm-up and window together."""
    compiler_s, all_s = sum(map(host.compiler_cpu_s, pids)), sum(map(host.cpu_s, pids))
    sample = measure()
    share = (sum(map(host.compiler_cpu_s, pids)) - compiler_s) / (sum(map(host.cpu_s, pids)) - all_s)
    return sample | {"compiler_percent": max(0, 100 * share)}
