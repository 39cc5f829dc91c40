"""Hands each measurement a broker, so that neither broker pays for what the other did."""

import contextlib
import itertools
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator

from . import host
from .brokers import Broker, Kafka, Raudal
from .options import KAFKA_SCRIPT, Options
from .results import Sample

KAFKA = "kafka"
RAUDAL = "raudal"

LONG_LIVED_KAFKA = [
    # It is suspended while others are measured, and must not fence itself for the missed heartbeats.
    "broker.session.timeout.ms=3600000",
    # A deleted topic's files must go before the next measurement, not a minute into it.
    "log.segment.delete.delay.ms=300",
    "log.initial.task.delay.ms=1000",
]
# Short enough for two passes over the loads, since a new load makes the JVM discard compiled code.
WARMUP_SLICE_S = 2.5
RESUME_S = 0.3
MOST_COMPILER_PERCENT = 10

# Loads a broker for so many seconds.
Warmer = Callable[[Broker, float], object]


class Lab(contextlib.ExitStack):
    def __init__(self, options: Options, warmers: list[Warmer]) -> None:
        super().__init__()
        self.options = options
        # What is left of the time for measuring Kafka again where it was still compiling.
        self._second_tries_s = options.kafka_warmup_s
        self._warmers = warmers
        self._kafka: Kafka | None = None

    def new_broker(self, name: str, serve_flags: str = "", kafka_settings: list[str] | None = None) -> Broker:
        """A broker that has not been started, on an empty directory."""
        os.sync()
        if name == KAFKA:
            return self._new_kafka(self.options.port + 2, kafka_settings or [])
        return Raudal(self.options, serve_flags.split())

    @contextlib.contextmanager
    def raudal(self, serve_flags: str) -> Iterator[Raudal]:
        with Raudal(self.options, serve_flags.split()) as broker:
            broker.start()
            os.sync()
            yield broker

    @contextlib.contextmanager
    def broker(self, name: str, serve_flags: str = "--fsync never") -> Iterator[Broker]:
        """A fresh Raudal, or the one warm Kafka, which runs only inside the block."""
        if name != KAFKA:
            with self.raudal(serve_flags) as broker:
                yield broker
            return
        kafka = self._kafka = self._kafka or self._warm_kafka()
        os.kill(kafka.pid, signal.SIGCONT)
        # The timers that fell due while it was suspended fire now, outside the measurement.
        time.sleep(RESUME_S)
        os.sync()
        try:
            yield kafka
        finally:
            try:
                kafka.await_deletions()
            finally:
                os.kill(kafka.pid, signal.SIGSTOP)

    def once_compiled(self, broker: Broker, measure: Callable[[], Sample]) -> Sample:
        """A JVM that was still compiling gets a second try, with the first as more warm-up."""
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

    def _new_kafka(self, port: int, settings: list[str]) -> Kafka:
        # This downloads Kafka on first use, which no clock should see.
        subprocess.run([KAFKA_SCRIPT, "classpath"], stdout=subprocess.DEVNULL, check=True)
        return Kafka(self.options, port, settings)

    def _warm_kafka(self) -> Kafka:
        """Lets the JVM compile the paths that will be measured, on every CPU, and only then pins it."""
        options = self.options
        print(f"warming Kafka up for {options.kafka_warmup_s:.0f} s", flush=True)
        with contextlib.ExitStack() as on_failure:
            kafka = on_failure.enter_context(self._new_kafka(options.port, LONG_LIVED_KAFKA))
            kafka.start(options.broker_cpus + options.load_cpus)
            warm(kafka, self._warmers, options.kafka_warmup_s)
            kafka.await_deletions()
            host.pin(kafka.pid, options.broker_cpus)
            self.push(on_failure.pop_all())
        return kafka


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
