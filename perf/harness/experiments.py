"""Measures the single-node rows. An experiment takes the lab and a variant's name, and returns one sample."""

import os
import time
from dataclasses import dataclass

from . import disk, host, load
from .brokers import Broker, Kafka
from .lab import Lab
from .results import Sample
from .variants import DEFAULT_FLAGS, KAFKA, RAUDAL

# This caps the data of one sample. Otherwise a fast broker would outgrow the page cache and be timed against the disk.
MOST_BYTES = 2 * host.GIB


@dataclass(frozen=True)
class Load:
    """One run of `raudal bench`."""

    flags: str
    record_bytes: int = 1000
    rate_per_s: int | None = None
    linger_ms: int | None = None
    kafka_syncs: bool = False
    times_bare_write: bool = False
    uses_tls: bool = False
    kafka_io_threads: int = 0
    most_bytes: int = MOST_BYTES
    # If set, the run ends after most_bytes, however long that takes. The cost of a GiB depends on how much was written
    # before it, and in equal times only the faster broker would reach a segment roll or the kernel's write-back.
    equal_bytes: bool = False
    # These two multiply --duration and --warmup.
    length: float = 1
    warmup: float = 1

    def flat_out(self) -> str:
        limit = f" --records {self.most_bytes // self.record_bytes}" if self.flags.startswith("produce") else ""
        return f"{self.flags} --record-size {self.record_bytes}{limit}"

    def paced(self) -> str:
        rate = f" --rate {self.rate_per_s}" if self.rate_per_s else ""
        linger = f" --linger {self.linger_ms}ms" if self.linger_ms else ""
        return self.flat_out() + rate + linger

    def command(self, broker: Broker) -> str:
        warmup_s, duration_s = broker.options.warmup_s * self.warmup, broker.options.duration_s * self.length
        if self.equal_bytes and broker.options.data_fraction == 1:
            duration_s = load.LONGEST_RUN_S
        flags = f"{self.paced()} --warmup {warmup_s:.3f} --duration {duration_s:.3f}"
        # Raudal's whole directory is removed after each sample, which is quicker than deleting the topic first.
        return flags + (self.kafka_flags() if isinstance(broker, Kafka) else " --keep-topic")

    def kafka_flags(self) -> str:
        return " --topic-config flush.messages=1" if self.kafka_syncs else ""

    def summarize(self, broker: Broker, report: load.Report) -> Sample:
        return load.summarize(report, self.record_bytes, len(broker.options.broker_cpus), bool(self.rate_per_s))

    def on(self, broker: Broker, more_flags: str = "") -> Sample:
        return self.summarize(broker, load.bench(broker, f"{self.command(broker)} {more_flags}"))

    def __call__(self, lab: Lab, name: str) -> Sample:
        sample = self.on_variant(lab, name)
        if self.times_bare_write and name == RAUDAL:
            # The disk's speed drifts, so it is timed right after the broker that waited for it, and on the same CPUs.
            os.sync()
            with host.children_on(lab.options.broker_cpus):
                sample |= disk.bare_synced_write(lab.options.work_dir, lab.options.duration_s)
        return sample

    def on_variant(self, lab: Lab, name: str) -> Sample:
        with lab.broker(name, lab.tls if self.uses_tls else None) as broker:
            if not isinstance(broker, Kafka):
                return self.on(broker)
            usual_threads = broker.threads
            broker.resize_io_threads(max(usual_threads, self.kafka_io_threads))
            try:
                return lab.once_compiled(broker, lambda: self.on(broker))
            finally:
                broker.resize_io_threads(usual_threads)

    def warm(self, kafka: Broker, duration_s: float) -> None:
        """Runs this load with no rate limit, which warms a JVM up faster, unless the rate decides its batch size."""
        flags = self.paced() if self.linger_ms else self.flat_out()
        load.bench(kafka, f"{flags}{self.kafka_flags()} --warmup 0 --duration {duration_s:.2f}")

    def with_serve_flags(self, lab: Lab, serve_flags: str) -> Sample:
        with lab.raudal("" if serve_flags == DEFAULT_FLAGS else serve_flags) as broker:
            return self.on(broker)

    def with_bench_flags(self, lab: Lab, bench_flags: str) -> Sample:
        with lab.broker(RAUDAL) as broker:
            return self.on(broker, bench_flags)

    def with_stored(self, lab: Lab, stored: str) -> Sample:
        size_bytes = int(stored.removesuffix(" GiB")) * host.GIB * lab.options.data_fraction
        with lab.broker(RAUDAL) as broker, load.kept_topic(broker, size_bytes) as topic:
            # The restart frees the buffers that the allocator kept from the fill, which are not a cost of stored data.
            broker.stop()
            broker.start()
            return self.on(broker, f"--topic {topic}")

    def beside_cold_reader(self, lab: Lab, name: str) -> Sample:
        """Produces while a consumer reads another topic from the disk, again and again."""
        size_bytes = host.GIB / 2 * lab.options.data_fraction
        with lab.broker(name) as broker, load.kept_topic(broker, size_bytes) as topic:
            logs = list(broker.data_dir.glob(f"{topic}-*/*.log"))
            passes: list[load.Report] = []
            with load.running_bench(broker, self.command(broker)) as producer:
                while not passes or producer.poll() is None:
                    host.evict(logs)
                    passes.append(load.bench(broker, f"consume --topic {topic} --once"))
                sample = self.summarize(broker, load.finish(broker, producer))
        read_mb = sum(one["consumed"]["bytes"] for one in passes) / 1e6
        return sample | {"cold_mb_per_s": read_mb / sum(one["duration_s"] for one in passes)}


def start_and_idle(lab: Lab, name: str) -> Sample:
    with lab.new_broker(name) as broker:
        launched_s = broker.start()
        start_s = time.monotonic() - launched_s
        # A broker may still be starting up just after its first reply, so the idle window begins later.
        time.sleep(lab.options.duration_s)
        before_s = host.cpu_s(broker.pid)
        time.sleep(lab.options.duration_s)
        idle_percent = 100 * (host.cpu_s(broker.pid) - before_s) / lab.options.duration_s
        return {"start_s": start_s, "idle_percent": idle_percent, **host.memory_mib(broker.pid)}


def restart(lab: Lab, name: str) -> Sample:
    options = lab.options
    with lab.new_broker(name) as broker:
        # The first start is not measured, so a JVM may have every CPU for it.
        broker.start(options.all_cpus if name == KAFKA else None)
        load.fill(broker, 2 * host.GIB * options.data_fraction)
        broker.kill()
        launched_s = broker.start()
        load.fill(broker, 0)
        return {"restart_s": time.monotonic() - launched_s}


def idle_partitions(lab: Lab, name: str) -> Sample:
    """Measures the memory of an idle partition. Each gets one record, so that even a lazily opened log is open."""
    partitions = 2000
    flags = f"produce --keep-topic --batch-size 0 --warmup 0 --duration {load.LONGEST_RUN_S}"
    with lab.broker(name) as broker:
        # A first topic makes the broker allocate its fixed buffers, so that they are not counted for the partitions.
        load.bench(broker, f"{flags} --records 100")
        before_mib = host.memory_mib(broker.pid)["anon_mib"]
        load.bench(broker, f"{flags} --partitions {partitions} --records {partitions}")
        time.sleep(lab.options.duration_s)
        return {"partition_kib": (host.memory_mib(broker.pid)["anon_mib"] - before_mib) * 1024 / partitions}


def cross_check(lab: Lab, name: str) -> Sample:
    """Sends a million records with Kafka's tool and with `raudal bench`, in 16 KiB batches on one connection."""
    records = max(1, int(1_000_000 * lab.options.data_fraction))
    with lab.broker(name) as broker, load.kept_topic(broker) as topic:
        sample = load.java_producer(broker, topic, records)
    with lab.broker(name) as broker:
        flags = f"produce --record-size 1KiB --records {records} --warmup 0 --duration {load.LONGEST_RUN_S}"
        return sample | {"bench_cpu_s": load.bench(broker, flags)["broker"]["cpu_s"]}


KEYED_VARIANTS = {
    "1 shard, 400,000 records": (1, 400_000),
    "2 shards, 400,000 records": (2, 400_000),
    "2 shards, 40,000 records": (2, 40_000),
}


def keyed_java_producer(lab: Lab, variant: str) -> Sample:
    shards, records = KEYED_VARIANTS[variant]
    records = max(1, int(records * lab.options.data_fraction))
    with lab.raudal(f"--shards {shards}") as broker:
        load.fill(broker, 0, partitions=8)
        os.sync()
        keys = "--key-distribution random --record-key-range 100000"
        sample = load.java_producer(broker, load.KEPT_TOPIC, records, keys)
        counters = broker.stop_and_count()
    return sample | counters | {"request_bytes": counters["produce_bytes"] / counters["produce_requests"]}
