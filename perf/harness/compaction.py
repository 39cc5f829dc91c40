"""Compacts 2 GiB with five million keys, beside a paced producer on another topic."""

import contextlib
import os
import time
from pathlib import Path

from . import host, load, protocol
from .experiments import Load
from .lab import Lab
from .results import Sample
from .variants import KAFKA

KEYS = 5_000_000
# With keys and framing, two values of this size for each key fill a little more than two 1 GiB segments.
VALUE_BYTES = 200
BACKOFF = "log.cleaner.backoff.ms=100"
PRODUCER = Load("produce --batch-size 0", rate_per_s=1000, warmup=0.1)


def log_sizes(partition: Path) -> list[int]:
    """Returns the segment sizes in offset order. It retries if compaction removes a segment meanwhile."""
    while True:
        with contextlib.suppress(FileNotFoundError):
            return [path.stat().st_size for path in sorted(partition.glob("*.log"))]


def compaction(lab: Lab, name: str) -> Sample:
    options = lab.options
    with lab.new_broker(name, f"--set {BACKOFF}", [BACKOFF]) as broker:
        # Filling the topic also warms the JVM up, so Kafka may use every CPU until the topic is full.
        broker.start(options.all_cpus if name == KAFKA else None)
        load.fill(broker, 0)
        keys = f"--key-distribution range --record-key-range {KEYS} --command-property batch.size=16384 linger.ms=20"
        with host.children_on(options.all_cpus):
            load.java_producer(broker, load.KEPT_TOPIC, 2 * KEYS, keys, VALUE_BYTES)
        host.pin(broker.pid, options.broker_cpus)
        os.sync()
        quiet = PRODUCER.on(broker)
        # The sizes are read only now, because the last records may reach their segment after their acknowledgement.
        partition = broker.data_dir / f"{load.KEPT_TOPIC}-0"
        sizes = log_sizes(partition)
        # Compaction removes each key's first record, unless the key's second record is in the active segment.
        done_bytes = sum(sizes) * 0.51 + sizes[-1]

        protocol.set_config(broker.port, protocol.TOPIC_RESOURCE, load.KEPT_TOPIC, "cleanup.policy", "compact")
        began_s, finished_s = time.monotonic(), None
        windows: list[Sample] = []
        while finished_s is None and time.monotonic() - began_s < load.LONGEST_RUN_S:
            with load.running_bench(broker, PRODUCER.command(broker)) as producer:
                while producer.poll() is None:
                    if finished_s is None and sum(log_sizes(partition)) <= done_bytes:
                        finished_s = time.monotonic()
                    windows.append(host.memory_mib(broker.pid))
                    time.sleep(0.25)
                windows.append(PRODUCER.summarize(broker, load.finish(broker, producer)))
        if finished_s is None:
            raise TimeoutError("compaction did not finish")
    p99s_ms = sorted(window["ack_p99_ms"] for window in windows if "ack_p99_ms" in window)
    return {
        "compacted_mb_per_s": sum(sizes[:-1]) / 1e6 / (finished_s - began_s),
        "quiet_p99_ms": quiet["ack_p99_ms"],
        "usual_p99_ms": p99s_ms[len(p99s_ms) // 2],
        "worst_p99_ms": p99s_ms[-1],
        "anon_mib": max(window["anon_mib"] for window in windows),
    }
