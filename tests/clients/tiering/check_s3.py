"""Tiered topics on a real S3 server, read by the Java client and librdkafka."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path

import pytest
from confluent_kafka import ElectionType, TopicPartition
from confluent_kafka.admin import AdminClient

from harness import admin
from harness.audit import check_records
from harness.client import Client
from harness.cluster import NODE_IDS, Cluster
from harness.load import LiveConsumer, LiveProducer, Workload
from harness.node import PARTITIONS, Node
from harness.prometheus import get
from harness.records import by_partition, sample_records
from harness.segments import log_files
from harness.waiting import DEADLINE_S, wait_until
from tiering.s3_server import URL, S3Server

TOPIC = "tiered"
ACCESS_KEY, SECRET_KEY = "test-access-key", "test-secret-key"
LOCAL_BYTES = 1 << 20
WORKLOAD = Workload(records_per_s=250, pause_s=0.05)
SEGMENT_RECORDS = LOCAL_BYTES // WORKLOAD.value_bytes
EAGER = (
    *("--object-store", URL, "--object-store-timeout-ms", "5000"),
    *("--set", "remote.log.manager.task.interval.ms=200", "--set", "log.retention.check.interval.ms=1000"),
    *("--set", "raudal.remote.generation.ms=1000"),
    *("--set", "raudal.remote.upload.interval.ms=1000", "--set", "raudal.remote.manifest.page.segments=8"),
)


@pytest.fixture
def s3(scratch: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[S3Server]:
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    with closing(S3Server(scratch)) as server:
        server.start()
        yield server


def metric(name: str, *nodes: Node) -> float:
    """Returns the sum over all shards of these nodes."""
    pages = (get(node.http, "/metrics").decode() for node in nodes)
    values = [float(value) for page in pages for value in re.findall(rf"^raudal_{name}\{{.*}} (\S+)$", page, re.M)]
    assert values, f"no node has the metric {name}"
    return sum(values)


def local_bytes(node: Node, partition: int) -> int:
    while True:
        with suppress(FileNotFoundError):
            return sum(path.stat().st_size for path in log_files(node.data_dir, TOPIC, partition))


def wait(condition: Callable[[], object], what: str) -> None:
    wait_until(condition, what, interval_s=0.2)


def wait_for_small_disks(*nodes: Node) -> None:
    """Waits until each replica has only its local retention, and the segment in which that begins."""
    replicas = [(node, partition) for node in nodes for partition in range(PARTITIONS)]
    wait(lambda: all(local_bytes(*replica) <= 2 * LOCAL_BYTES for replica in replicas), "local retention")


def change_leaders(cluster: Cluster, producer: LiveProducer) -> None:
    for node_id in NODE_IDS:
        cluster.nodes[node_id].stop()
        producer.advance(SEGMENT_RECORDS // 2)
        cluster.start(node_id)
        cluster.wait_until_whole()


def kill_during_uploads(cluster: Cluster, s3: S3Server, producer: LiveProducer, partition: int) -> None:
    """Kills a leader whose requests the server has received and not answered, so that they land after its death."""
    node_id = cluster.wait_until_whole().leaders(TOPIC)[partition]
    node = cluster.nodes[node_id]
    with s3.hanging():
        wait(lambda: metric("remote_upload_overdue_seconds", node) > 1, "an upload to be under way")
        node.kill()
    producer.advance(SEGMENT_RECORDS // 2)
    cluster.start(node_id)


def take_bucket_down(cluster: Cluster, s3: S3Server, producer: LiveProducer, tailing: LiveConsumer) -> None:
    """Producers and tailing consumers go on, the backlog shows, and a reader of old records waits without an error."""
    nodes = cluster.nodes.values()
    wait_for_small_disks(*nodes)
    tailing.wait_for(list(producer.counts))
    failures = metric("object_store_failures_total", *nodes)
    s3.close()
    with LiveConsumer(cluster.bootstrap, TOPIC, PARTITIONS, WORKLOAD) as from_start:
        tailing.advance(3 * SEGMENT_RECORDS)
        wait(lambda: metric("remote_upload_backlog_bytes", *nodes) > 2 * PARTITIONS * LOCAL_BYTES, "a backlog")
        assert metric("object_store_failures_total", *nodes) > failures
        assert metric("remote_read_failures_total", *nodes) > 0
        s3.start()
        from_start.wait_for(list(producer.counts))
    wait_for_small_disks(*nodes)


def wipe(cluster: Cluster, node_id: int) -> None:
    """Wipes a node, checks that it copies only the local tail, and makes it a leader again."""
    node = cluster.nodes[node_id]
    node.kill()
    shutil.rmtree(node.data_dir)
    cluster.wait_for(lambda view: node_id not in view.live, "the node to be fenced")
    cluster.start(node_id)
    cluster.wait_until_whole(TOPIC)
    assert all(int(log_files(node.data_dir, TOPIC, partition)[0].stem) > 0 for partition in range(PARTITIONS))
    client = AdminClient({"bootstrap.servers": cluster.bootstrap})
    partitions = [TopicPartition(TOPIC, partition) for partition in range(PARTITIONS)]
    client.elect_leaders(ElectionType.PREFERRED, partitions).result(DEADLINE_S)
    cluster.wait_for(lambda view: node_id in view.leaders(TOPIC), "the wiped node to lead")


def check_with_java(java: Client, bootstrap: str, acknowledged: list[int]) -> None:
    partitions = by_partition(java.consume(bootstrap, TOPIC, sum(acknowledged)))
    assert [len(partitions[partition]) for partition in range(PARTITIONS)] == acknowledged
    for partition, items in partitions.items():
        for number, item in enumerate(items):
            assert (item.offset, item.record.value) == (number, WORKLOAD.value(partition, number))


@pytest.mark.timeout(900)
def test_a_topic_ten_times_its_local_retention_is_read_back_whole_after_faults(
    s3: S3Server, unstarted_cluster: Cluster, java: Client, scratch: Path
) -> None:
    cluster = unstarted_cluster
    nodes = cluster.nodes.values()
    cluster.found(*EAGER, "--object-store-endpoint", s3.endpoint)
    settings = {"remote.storage.enable": "true", "local.retention.bytes": str(LOCAL_BYTES), **admin.SMALLEST_SEGMENTS}
    admin.create_topic(cluster.bootstrap, TOPIC, settings=settings)
    cluster.wait_until_whole(TOPIC)

    with (
        LiveProducer(cluster.bootstrap, TOPIC, PARTITIONS, WORKLOAD) as producer,
        LiveConsumer(cluster.bootstrap, TOPIC, PARTITIONS, WORKLOAD) as tailing,
    ):
        producer.advance(SEGMENT_RECORDS)
        change_leaders(cluster, producer)
        for partition in range(3):
            kill_during_uploads(cluster, s3, producer, partition)
        cluster.wait_until_whole()
        take_bucket_down(cluster, s3, producer, tailing)
        wipe(cluster, NODE_IDS[0])
        producer.wait_for([10 * SEGMENT_RECORDS] * PARTITIONS)

    wait_for_small_disks(*nodes)
    check_with_java(java, cluster.bootstrap, producer.counts)
    # A restart empties the caches, and has each new leader search for orphans.
    for node in nodes:
        node.stop()
    cluster.start(*NODE_IDS)
    cluster.wait_until_whole(TOPIC)
    check_records(cluster.bootstrap, TOPIC, producer.counts, WORKLOAD)
    assert metric("remote_read_bytes_total", *nodes) >= 8 * PARTITIONS * LOCAL_BYTES

    def holds_no_orphans() -> bool:
        sizes = s3.sizes("topics")
        log_bytes = sum(size for name, size in sizes.items() if name.endswith(".log"))
        manifests = sum(name.endswith(".manifest") for name in sizes)
        return (log_bytes, manifests) == (metric("remote_size_bytes", *nodes), PARTITIONS)

    wait(holds_no_orphans, "the orphans to be deleted")
    client = AdminClient({"bootstrap.servers": cluster.bootstrap})
    client.delete_topics([TOPIC])[TOPIC].result(DEADLINE_S)
    wait(lambda: not s3.sizes("topics"), "the deleted topic's objects to go")
    logs = "".join(log.read_text() for log in scratch.glob("node-*.log"))
    assert "cannot write s3://" in logs
    assert ACCESS_KEY not in logs
    assert SECRET_KEY not in logs


def test_a_server_with_tls_is_used_only_with_its_authority_and_the_right_key(
    s3: S3Server, binary: Path, confluent: Client, scratch: Path
) -> None:
    log_path, key_path = scratch / "node.log", scratch / "secret-key"
    flags = (*EAGER, "--object-store-endpoint", s3.tls_endpoint, "--object-store-secret-key-file", str(key_path))
    trusting = (*flags, "--object-store-ca", str(s3.certificate))
    with log_path.open("ab") as log, closing(Node(binary, scratch / "data", log=log)) as node:
        for key, given, complaint in [(SECRET_KEY, flags, "certificate"), ("wrong", trusting, "SignatureDoesNotMatch")]:
            key_path.write_text(f"{key}\r\n")
            node.start(*given)
            wait(lambda complaint=complaint: re.search(f"cannot list .*{complaint}", log_path.read_text()), complaint)
            node.stop()
        assert not s3.sizes("cluster-id")
        assert ACCESS_KEY not in log_path.read_text()

        key_path.write_text(f"{SECRET_KEY}\r\n")
        node.start(*trusting)
        admin.create_topic(node.bootstrap, TOPIC, settings={"remote.storage.enable": "true", "local.retention.ms": "0"})
        sent = sample_records(200)
        confluent.produce(node.bootstrap, TOPIC, "none", sent)
        wait(lambda: metric("remote_size_bytes", node) > 0, "an upload")
        wait(lambda: not any(local_bytes(node, partition) for partition in range(PARTITIONS)), "an empty disk")
        assert {item.record for item in confluent.consume(node.bootstrap, TOPIC, len(sent))} == set(sent)
