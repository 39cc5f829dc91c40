"""librdkafka reads a topic whose records are only in the object store, and sits out an outage of that store."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import admin, prometheus
from harness.confluent import Confluent
from harness.node import PARTITIONS, Node
from harness.records import by_partition, first_offsets_at, sample_records
from harness.waiting import DEADLINE_S, wait_until


def failed_reads(node: Node) -> float:
    lines = prometheus.get(node.http, "/metrics").decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("raudal_remote_read_failures_total"))


def test_remote_records_are_read_after_an_outage_and_found_by_time(
    unstarted_node: Node, scratch: Path, topic: str
) -> None:
    node, client, bucket = unstarted_node, Confluent(), scratch / "bucket"
    bucket.mkdir()
    node.start(
        *("--object-store", bucket.as_uri()),
        *("--set", "raudal.remote.upload.interval.ms=0"),
        *("--set", "remote.log.manager.task.interval.ms=20"),
        *("--set", "log.retention.check.interval.ms=50"),
    )
    settings = {"remote.storage.enable": "true", "local.retention.ms": "0", "retention.ms": "-1"}
    admin.create_topic(node.bootstrap, topic, settings=settings)
    sent = sample_records(2000)
    client.produce(node.bootstrap, topic, "lz4", sent)
    ends = admin.end_offsets(node.bootstrap, topic)

    def local_starts() -> list[int]:
        logs = (node.data_dir.glob(f"{topic}-{partition}/*.log") for partition in range(PARTITIONS))
        return [min((int(path.stem) for path in paths), default=-1) for paths in logs]

    wait_until(lambda: local_starts() == ends, "the local segments to go")
    away = bucket.rename(scratch / "away")
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(client.consume, node.bootstrap, topic, len(sent))
        wait_until(lambda: failed_reads(node) >= PARTITIONS, "reads to fail", interval_s=0.05)
        away.rename(bucket)
        fetched = reading.result(DEADLINE_S)

    assert {item.record for item in fetched} == set(sent)
    assert [[item.offset for item in items] for _, items in sorted(by_partition(fetched).items())] == [
        list(range(end)) for end in ends
    ]
    middle_ms = sent[len(sent) // 2].timestamp_ms
    assert client.offsets_at(node.bootstrap, topic, middle_ms) == first_offsets_at(fetched, middle_ms)
