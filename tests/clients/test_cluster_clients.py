"""What producers and consumers see of three nodes: restarts, failovers, followers and full load."""

import json
import operator
import sys
import time
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient

from harness import admin
from harness.builds import SUITE, Command, build_java
from harness.client import Client
from harness.cluster import NODE_IDS, Cluster, node_of
from harness.commands import run
from harness.confluent import open_consumer
from harness.feed import Feed
from harness.group import CONSUMER, EAGER, QUICK_REBALANCES, Group
from harness.journal import records_between
from harness.load import FLAT_OUT, LeaderAckProducer, LiveConsumer, LiveProducer, Workload
from harness.node import PARTITIONS
from harness.waiting import DEADLINE_S, wait_until
from harness.writer import Writer


def test_a_rolling_restart_fails_no_produce_with_default_settings(
    cluster: Cluster, confluent: Client, scratch: Path
) -> None:
    def start_writer(topic: str, program: Command) -> closing[Writer]:
        admin.create_topic(cluster.bootstrap, topic)
        cluster.wait_until_whole(topic)
        return closing(Writer(program, cluster.bootstrap, topic, scratch))

    def stored_keys(writer: Writer) -> list[int]:
        count = sum(admin.end_offsets(cluster.bootstrap, writer.topic))
        return sorted(int(item.record.key) for item in confluent.consume(cluster.bootstrap, writer.topic, count))

    with (
        start_writer("java", build_java("Writer", scratch)) as java,
        start_writer("librdkafka", (sys.executable, SUITE / "harness" / "confluent_writer.py")) as librdkafka,
    ):

        def keep_writing() -> None:
            java.advance(100)
            librdkafka.advance(100)

        for node_id in NODE_IDS:
            keep_writing()
            cluster.nodes[node_id].stop()
            keep_writing()
            cluster.start(node_id)
            cluster.wait_until_whole()
        keep_writing()
        java_count, librdkafka_count = java.finish(), librdkafka.finish()

    assert stored_keys(java) == list(range(java_count))
    # By default this library is not idempotent, so a retry may repeat a record.
    assert set(stored_keys(librdkafka)) == set(range(librdkafka_count))


def test_a_rolling_restart_loses_no_record_that_only_the_leader_acknowledged(
    cluster: Cluster, confluent: Client, topic: str
) -> None:
    admin.create_topic(cluster.bootstrap, topic)
    cluster.wait_until_whole(topic)
    with LeaderAckProducer(cluster.bootstrap, topic, PARTITIONS) as producer:
        for node_id in NODE_IDS:
            producer.advance(100)
            cluster.nodes[node_id].stop()
            producer.advance(100)
            cluster.start(node_id)
            cluster.wait_until_whole()

    ends = partial(admin.end_offsets, cluster.bootstrap, topic)
    wait_until(lambda: all(map(operator.ge, ends(), producer.ends)), "the last records to be committed")
    stored = {item.record.key for item in confluent.consume(cluster.bootstrap, topic, sum(ends()))}
    assert {int(key) for key in stored} >= producer.acknowledged


def test_clients_with_default_settings_leave_a_leader_that_is_cut_off_within_seconds(
    unstarted_cluster: Cluster, scratch: Path, topic: str
) -> None:
    cluster = unstarted_cluster
    cluster.add_relays()
    cluster.found()
    for name in (topic, "java"):
        admin.create_placed_topic(cluster.bootstrap, name, [1, 2, 3])
    cluster.wait_until_whole(topic, "java")
    # Each client starts from the leader, and so has no connection to any other node.
    bootstrap = cluster.nodes[1].bootstrap
    with (
        closing(Writer(build_java("Writer", scratch), bootstrap, "java", scratch)) as java,
        closing(open_consumer(bootstrap, {})) as consumer,
        LeaderAckProducer(bootstrap, topic, 1),
    ):
        consumer.assign([TopicPartition(topic, 0, 0)])
        java.advance(10)
        assert consumer.poll(DEADLINE_S).error() is None

        cluster.cut_off(1)
        cluster.wait_for(lambda view: view.leaders(topic) == [2], "a new leader", asking=[2])
        replaced_at = time.monotonic()

        def reads_from_the_new_leader() -> bool:
            return any(not message.error() and message.leader_epoch() > 0 for message in consumer.consume(1000, 0.05))

        wait_until(reads_from_the_new_leader, "the producer and the consumer to move")
        java.advance(100)
        assert time.monotonic() - replaced_at < 15
        java.finish()


@pytest.mark.parametrize("settings", [EAGER, CONSUMER], ids=["classic", "consumer"])
def test_a_group_carries_on_when_its_coordinator_is_killed(
    unstarted_cluster: Cluster, java_member: Command, scratch: Path, topic: str, settings: tuple[str, ...]
) -> None:
    cluster = unstarted_cluster
    cluster.found(*QUICK_REBALANCES)
    feed = Feed(cluster.bootstrap, topic)
    client = AdminClient({"bootstrap.servers": cluster.bootstrap})

    with closing(Group(cluster.bootstrap, "readers", topic, scratch)) as group:
        for _ in range(2):
            group.join(java_member, *settings, "enable.auto.commit=false")
        group.wait_for_balance(feed.ends)
        group.settle(before := feed.append())
        cluster.wait_until_whole()
        coordinator = client.describe_consumer_groups([group.name])[group.name].result(DEADLINE_S).coordinator

        cluster.nodes[node_of(coordinator.id)].kill()

        assert group.committed() == before
        group.settle(feed.append())
        # The new coordinator can also rebalance.
        group.leave(group.members[0])
        group.wait_for_balance(feed.ends)
        group.settle(ends := feed.append())

        group.journal.check_single_owners()
        group.journal.check_resumptions()
        assert group.journal.reads() == records_between({}, ends)
        assert group.committed() == ends


def test_a_consumer_reads_from_the_follower_in_its_rack(cluster: Cluster, topic: str) -> None:
    received_bytes: Counter[int] = Counter()

    def take_statistics(report: str) -> None:
        for broker in json.loads(report)["brokers"].values():
            received_bytes[broker["nodeid"]] = broker["rxbytes"]

    admin.create_placed_topic(cluster.bootstrap, topic, [1, 2, 3])
    with LiveProducer(cluster.bootstrap, topic, 1) as producer:
        producer.advance(500)
    written_bytes = producer.counts[0] * FLAT_OUT.value_bytes
    assert cluster.wait_until_whole(topic).leaders(topic) == [1]

    settings = {"client.rack": "node-3", "statistics.interval.ms": 50, "stats_cb": take_statistics}
    with LiveConsumer(cluster.bootstrap, topic, 1, Workload(consumer_settings=settings)) as consumer:
        consumer.wait_for(producer.counts)
        wait_until(lambda: received_bytes[1] + received_bytes[2] + received_bytes[3] > written_bytes, "statistics")

    assert received_bytes[3] > written_bytes, received_bytes


def test_full_load_causes_no_failover(unstarted_cluster: Cluster, binary: Path, topic: str) -> None:
    cluster = unstarted_cluster
    partitions = 6
    cluster.found("--set", "log.retention.check.interval.ms=200")
    # Retention keeps the data of a fast machine within bounds.
    small = dict.fromkeys(("segment.bytes", "retention.bytes"), str(8 << 20))
    admin.create_topic(cluster.bootstrap, topic, partitions, small)
    before = cluster.wait_until_whole(topic)

    # The load lasts four times as long as the heartbeat timeout after which a node is fenced.
    load = ("--connections", "12", "--warmup", "0s", "--duration", "8s")
    run(binary, "bench", "produce", "--bootstrap", cluster.bootstrap, "--topic", topic, *load)

    assert min(admin.end_offsets(cluster.bootstrap, topic, partitions)) > 0
    assert admin.leader_epochs(cluster.bootstrap, topic, partitions) == [0] * partitions
    assert cluster.wait_until_whole(topic) == before
