"""Measures tiered storage against a real S3 server: uploads, cold reads, and very many remote segments."""

import contextlib
import http.client
import os
import re
import statistics
import struct
import time
from collections.abc import Iterator

from . import host, load, protocol, s3
from .brokers import Broker, Raudal
from .experiments import Load
from .lab import Lab
from .options import MeasurementError
from .results import Sample

NOT_TIERED, DISCARDED, STORED = UPLOAD_VARIANTS = ("Not tiered", "Tiered, discarded on arrival", "Tiered, stored")
# Each variant of the cold read has a compression codec, and a delay in seconds for each request to the server.
COLD_READS = {
    "Uncompressed": ("none", 0),
    "Uncompressed, 50 ms added to each request": ("none", 0.05),
    "zstd": ("zstd", 0),
    "zstd, 50 ms added to each request": ("zstd", 0.05),
}
SEGMENT_COUNTS = {"1,000": 1000, "100,000": 100_000}
PRODUCER = Load(
    "produce --batch-size 16KiB --connections 4 --partitions 4", rate_per_s=100_000, length=10, most_bytes=4 * host.GIB
)
# With these settings, a topic that nobody writes to leaves the disk within moments.
EAGER = "--set raudal.remote.upload.interval.ms=0 --set log.retention.check.interval.ms=1000"
FETCH = (1, 4)
STARTS = 5
LOOKUPS = 20
LONGEST_UPLOAD_S = 3600


def store_flags(s3_port: int) -> list[str]:
    return ["--object-store", f"s3://{s3.BUCKET}", "--object-store-endpoint", f"http://127.0.0.1:{s3_port}"]


@contextlib.contextmanager
def tiering_broker(lab: Lab, s3_port: int, flags: str = "") -> Iterator[Raudal]:
    os.sync()
    with Raudal(lab.options, [*store_flags(s3_port), *flags.split()]) as broker:
        broker.environment = s3.environment()
        broker.start()
        yield broker


def metric(broker: Broker, name: str) -> float:
    """Returns the sum over the broker's shards."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", broker.port - 1)) as connection:
        connection.request("GET", "/metrics")
        page = connection.getresponse().read().decode()
    if not (values := re.findall(rf"^raudal_{name}\{{.*}} (\S+)$", page, re.MULTILINE)):
        raise MeasurementError(f"the broker has no metric {name}")
    return sum(map(float, values))


def move_to_bucket(broker: Broker) -> None:
    """Turns tiering on for the kept topic, and waits until none of its records is left on the disk."""
    for name, value in (("remote.storage.enable", "true"), ("local.retention.ms", "0")):
        protocol.set_config(broker.port, protocol.TOPIC_RESOURCE, load.KEPT_TOPIC, name, value)

    def has_left_disk() -> bool:
        with contextlib.suppress(FileNotFoundError):
            logs = broker.data_dir.glob(f"{load.KEPT_TOPIC}-*/*.log")
            return broker.pid > 0 and not any(log.stat().st_size or not int(log.stem) for log in logs)
        return False

    host.wait_until(has_left_disk, "the upload", LONGEST_UPLOAD_S, pause_s=0.2)
    os.sync()


def upload(lab: Lab, variant: str) -> Sample:
    """Produces at a fixed rate. If uploads keep up, each partition ends with less than a remote segment to go."""
    with contextlib.ExitStack() as stack:
        # The server shares its CPUs with the generator, and must not delay that.
        port = stack.enter_context(s3.server(lab.options, niceness=19))
        if variant == DISCARDED:
            port = stack.enter_context(s3.discarding(port, niceness=19))
        broker = stack.enter_context(tiering_broker(lab, port))
        sample = PRODUCER.on(broker, f"--topic-config remote.storage.enable={str(variant != NOT_TIERED).lower()}")
        return sample | {
            "uploaded_mb": metric(broker, "remote_uploaded_bytes_total") / 1e6,
            "backlog_mb": metric(broker, "remote_upload_backlog_bytes") / 1e6,
        }


def cold_read(lab: Lab, variant: str) -> Sample:
    """Reads one partition from the bucket, and then downloads the same objects with curl."""
    compression, delay_s = COLD_READS[variant]
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(s3.server(lab.options))
        if delay_s:
            port = stack.enter_context(s3.delayed(port, delay_s))
        broker = stack.enter_context(tiering_broker(lab, port, EAGER))
        load.fill(broker, 2 * host.GIB * lab.options.data_fraction, compression=compression)
        move_to_bucket(broker)
        # This first download warms the server, so that neither of the measured ones has an advantage.
        s3.download_mb_per_s(port)
        report = load.bench(broker, f"consume --topic {load.KEPT_TOPIC} --once")
        consumer = report["consumed"]["bytes"] / 1e6 / report["duration_s"]
        plain = s3.download_mb_per_s(port)
    return {"mb_per_s": consumer, "plain_mb_per_s": plain, "share_percent": 100 * consumer / plain, **report["memory"]}


def fetch_ms(connection: protocol.Connection, offset: int) -> float:
    """Times the fetch of one batch of the kept topic."""
    partition = struct.pack(">iqi", 0, offset, 1)
    topic = protocol.string(load.KEPT_TOPIC) + protocol.array([partition])
    body = struct.pack(">iiiib", -1, protocol.TIMEOUT_S * 1000, 1, 1, 0) + protocol.array([topic])
    began_s = time.monotonic()
    response = connection.call(FETCH, body)
    elapsed_ms = 1000 * (time.monotonic() - began_s)
    # The batch's offset follows the topic's name, the partition's fields and the length of its records.
    batch_at = 8 + len(protocol.string(load.KEPT_TOPIC)) + 4 + 26 + 4
    if response[batch_at : batch_at + 8] != struct.pack(">q", offset):
        raise MeasurementError(f"the fetch has not returned offset {offset}")
    return elapsed_ms


def many_segments(lab: Lab, variant: str) -> Sample:
    """Makes each record a remote segment, restarts the broker, and fetches from offsets that are in no cache."""
    count = max(5 * LOOKUPS, int(SEGMENT_COUNTS[variant] * lab.options.data_fraction))
    flags = f"{EAGER} --set raudal.remote.segment.bytes=1024 --set remote.log.manager.task.interval.ms=20"
    with s3.server(lab.options) as port, tiering_broker(lab, port, flags) as broker:
        records = f"--records {count} --batch-size 0 --no-idempotence --warmup 0 --duration {load.LONGEST_RUN_S}"
        load.bench(broker, f"produce --topic {load.KEPT_TOPIC} --keep-topic {records}")
        move_to_bucket(broker)
        host.wait_until(lambda: metric(broker, "remote_uploaded_segments_total") >= count, "a segment for each record")
        # The measured starts have the default settings.
        broker.flags = store_flags(port)
        starts_s = []
        for _ in range(STARTS):
            broker.stop()
            launched_s = broker.start()
            starts_s.append(time.monotonic() - launched_s)
        with protocol.Connection(broker.port) as connection:
            lookups_ms = [fetch_ms(connection, count * step // LOOKUPS) for step in reversed(range(LOOKUPS))]
        return {
            "start_s": statistics.median(starts_s),
            "first_lookup_ms": lookups_ms[0],
            "lookup_ms": statistics.median(lookups_ms),
            **host.memory_mib(broker.pid),
        }
