"""Puts load on a broker, with `raudal bench` or with Kafka's own ProducerPerformance."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from . import host, protocol
from .brokers import TOPIC_PREFIX, Broker
from .options import KAFKA_SCRIPT, MeasurementError, format_cpus
from .results import Sample

# A generator or a broker that is busier than this on its CPUs counts as saturated.
SATURATED = 0.9
MEMORY_PERIOD_S = 0.5
LONGEST_RUN_S = 900
# The exit status of a run that fell behind its --rate. Its latencies show that, so its sample is kept.
MISSED_RATE = 3
KEPT_TOPIC = TOPIC_PREFIX + "kept"

Report = dict[str, Any]


@contextlib.contextmanager
def running_bench(broker: Broker, flags: str) -> Iterator[subprocess.Popen[str]]:
    options = broker.options
    command = [str(options.generator), "bench", *flags.split(), "--json", "--timeout", "60s", "--no-metrics"]
    command += [*broker.client_flags(), "--broker-pid", str(broker.pid)]
    command += ["--cpus", format_cpus(options.load_cpus)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def finish(broker: Broker, process: subprocess.Popen[str]) -> Report:
    """Waits for the generator's report, and adds the broker's highest memory use meanwhile."""
    peak = host.memory_mib(broker.pid)
    for _ in range(int(LONGEST_RUN_S / MEMORY_PERIOD_S)):
        with contextlib.suppress(subprocess.TimeoutExpired):
            output, errors = process.communicate(timeout=MEMORY_PERIOD_S)
            break
        peak = {name: max(peak[name], mib) for name, mib in host.memory_mib(broker.pid).items()}
    else:
        raise MeasurementError(f"raudal bench ran for more than {LONGEST_RUN_S} s")
    if process.returncode not in (0, MISSED_RATE):
        raise MeasurementError(f"raudal bench: {errors.strip()}\n{broker.log.read_text()[-1000:]}".strip())
    if process.returncode == MISSED_RATE:
        print(f"warning: raudal bench: {errors.strip()}", file=sys.stderr)
    return {**json.loads(output), "memory": peak}


def bench(broker: Broker, flags: str) -> Report:
    with running_bench(broker, flags) as process:
        return finish(broker, process)


def summarize(report: Report, record_bytes: int, broker_cpu_count: int, paced: bool) -> Sample:
    """Turns a report into a sample. Sizes count record values before compression, so that codecs can be compared."""
    traffic = report["produced"] or report["consumed"]
    if not traffic["records"]:
        raise MeasurementError("no record moved in the measured window")
    broker_busy = report["broker"]["cores"] / broker_cpu_count
    generator_busy = report["generator"]["utilization"]
    sample = {
        "requests_per_s": traffic["requests_per_s"],
        "mb_per_s": traffic["records_per_s"] * record_bytes / 1e6,
        "request_bytes": traffic["bytes"] / traffic["requests"],
        "cpu_s": report["broker"]["cpu_s"],
        "cpu_us_per_request": report["broker"]["cpu_us_per_request"],
        "cpu_s_per_gib": report["broker"]["cpu_s"] * host.GIB / (traffic["records"] * record_bytes),
        "broker_percent": 100 * broker_busy,
        "generator_percent": 100 * generator_busy,
        "generator_bound": float(not paced and generator_busy > max(SATURATED, broker_busy)),
        **report["memory"],
    }
    for kind, latency in report["latency_us"].items():
        sample |= {f"{kind}_{name}_ms": latency[name] / 1e3 for name in ("p50", "p99", "p99_9", "max")}
    if paced and "e2e" in report["latency_us"]:
        sample["curve_us"] = report["latency_us"]["e2e"]["curve"]
    return sample


def fill(broker: Broker, size_bytes: float, partitions: int = 1, compression: str = "none") -> None:
    """Writes to KEPT_TOPIC, and creates that topic if necessary."""
    records = max(1, int(size_bytes / 1000))
    batch_size = "1MB" if records > 1 else "0"
    flags = f"--partitions {partitions} --records {records} --batch-size {batch_size} --compression {compression}"
    bench(broker, f"produce --topic {KEPT_TOPIC} --keep-topic {flags} --warmup 0 --duration {LONGEST_RUN_S}")


@contextlib.contextmanager
def kept_topic(broker: Broker, size_bytes: float = 0, partitions: int = 1) -> Iterator[str]:
    """Yields a topic that outlives a single run of the generator, with its data already synced to the disk."""
    fill(broker, size_bytes, partitions)
    try:
        os.sync()
        yield KEPT_TOPIC
    finally:
        protocol.delete_topic(broker.port, KEPT_TOPIC)


def java_producer(broker: Broker, topic: str, records: int, flags: str = "", record_bytes: int = 1024) -> Sample:
    """Sends records with the Java client's defaults, which are idempotent with acks=all."""
    command = [str(KAFKA_SCRIPT), "tool", "org.apache.kafka.tools.ProducerPerformance", *flags.split()]
    command += ["--bootstrap-server", f"127.0.0.1:{broker.port}", "--topic", topic]
    command += ["--num-records", str(records), "--record-size", str(record_bytes), "--throughput", "-1"]
    environment = {**os.environ, "JAVA": broker.options.java}
    before_s = host.cpu_s(broker.pid)
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=LONGEST_RUN_S, check=False)
    cpu_s = host.cpu_s(broker.pid) - before_s
    totals = [line for line in done.stdout.splitlines() if line.startswith(f"{records} records sent, ")]
    if done.returncode != 0 or not totals:
        raise MeasurementError(f"ProducerPerformance: {(done.stdout + done.stderr)[-1000:]}")
    return {
        "cpu_s": cpu_s,
        "cpu_s_per_gib": cpu_s * host.GIB / (records * record_bytes),
        "mb_per_s": float(totals[-1].split()[3]) * record_bytes / 1e6,
    }
