"""Hands each measurement a broker, so that neither broker pays for what the other did."""

import contextlib
import itertools
import os
import signal
import subprocess
import time
from collections.abc import Iterator

from . import host, load
from .brokers import Broker, Kafka, Raudal
from .options import KAFKA_SCRIPT, Options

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


class Lab(contextlib.ExitStack):
    def __init__(self, options: Options, warmup_loads: list[str]) -> None:
        super().__init__()
        self.options = options
        # What is left of the time for measuring Kafka again where it was still compiling.
        self.second_tries_s = options.kafka_warmup_s
        self._warmup_loads = warmup_loads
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
            end_s = time.monotonic() + options.kafka_warmup_s
            for flags in itertools.cycle(self._warmup_loads):
                if (left_s := end_s - time.monotonic()) < 0.1:
                    break
                load.bench(kafka, f"{flags} --warmup 0 --duration {min(left_s, WARMUP_SLICE_S):.2f}")
            kafka.await_deletions()
            host.pin(kafka.pid, options.broker_cpus)
            self.push(on_failure.pop_all())
        return kafka
