"""Kafka Connect and MirrorMaker 2 copy a real Kafka into a node, with the files that docs/migrating.md shows."""

import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, ConfigSource

from harness import admin
from harness.client import Client
from harness.confluent import open_consumer
from harness.connect import POLL_S, Worker, running_worker
from harness.group import QUICK_REBALANCES
from harness.kafka import running_kafka
from harness.node import PARTITIONS, Node
from harness.ports import free_ports
from harness.records import Fetched, Record, by_partition, sample_records
from harness.waiting import DEADLINE_S, wait_until

GUIDE = Path(__file__).parents[2] / "docs" / "migrating.md"
TOPIC = "orders"
GROUP = "billing"
SETTINGS = {"retention.ms": "1234567890", "max.message.bytes": "2000000", "segment.ms": "86400000"}
CONNECTORS = ("records", "groups")
HALF = 200


@pytest.fixture
def kafka() -> Iterator[str]:
    with running_kafka("log.cleaner.dedupe.buffer.size=8388608", "offsets.topic.num.partitions=1") as bootstrap:
        yield bootstrap


def documented_files(addresses: dict[str, str]) -> dict[str, str]:
    guide = re.sub("|".join(map(re.escape, addresses)), lambda found: addresses[found[0]], GUIDE.read_text())
    return dict(re.findall(r"`([\w.]+)`:\n\n```\w+\n(.*?)```", guide, re.DOTALL))


def own_settings(bootstrap: str) -> dict[str, str]:
    client = AdminClient({"bootstrap.servers": bootstrap})
    (answer,) = client.describe_configs([ConfigResource("topic", TOPIC)]).values()
    entries = answer.result(DEADLINE_S).values()
    return {entry.name: entry.value for entry in entries if entry.source == ConfigSource.DYNAMIC_TOPIC_CONFIG.value}


def alter_setting(bootstrap: str, name: str, value: str) -> None:
    client = AdminClient({"bootstrap.servers": bootstrap})
    change = ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
    (answer,) = client.incremental_alter_configs(
        [ConfigResource("topic", TOPIC, incremental_configs=[change])]
    ).values()
    answer.result(DEADLINE_S)


def commit_ends(bootstrap: str) -> None:
    ends = [TopicPartition(TOPIC, *end) for end in enumerate(admin.end_offsets(bootstrap, TOPIC))]
    with closing(open_consumer(bootstrap, {"group.id": GROUP})) as consumer:
        consumer.commit(offsets=ends, asynchronous=False)


def committed(bootstrap: str) -> list[int]:
    with closing(open_consumer(bootstrap, {"group.id": GROUP})) as consumer:
        answers = consumer.committed([TopicPartition(TOPIC, index) for index in range(PARTITIONS)], DEADLINE_S)
    return [answer.offset for answer in answers]


def contents(fetched: list[Fetched]) -> dict[int, list[tuple[Record, int]]]:
    """Returns each partition's records without their offsets, which the copy's transaction markers shift."""
    return {
        partition: [(item.record, item.record.timestamp_ms) for item in items]
        for partition, items in by_partition(fetched).items()
    }


def last_offsets(fetched: list[Fetched]) -> dict[tuple[str, int], int]:
    return {(TOPIC, item.partition): item.offset for item in fetched}


def wait_until_copied(worker: Worker, originals: list[Fetched]) -> None:
    running = {name: ["RUNNING"] for name in CONNECTORS}
    wait_until(lambda: worker.task_states() == running, "a running task of each connector", POLL_S)
    wait_until(lambda: worker.source_offsets("records") == last_offsets(originals), "the last records", POLL_S)


def wait_until_group_is_past(bootstrap: str, copies: list[Fetched]) -> None:
    ends = [offset + 1 for _, offset in sorted(last_offsets(copies).items())]
    wait_until(lambda: committed(bootstrap) == ends, f"the group's offsets to be {ends}", POLL_S)


@pytest.mark.timeout(240)
def test_mirror_maker_copies_records_settings_and_offsets_once_across_a_restart_of_connect(
    kafka: str, unstarted_node: Node, confluent: Client, scratch: Path
) -> None:
    node, address = unstarted_node, f"127.0.0.1:{free_ports(1)[0]}"
    flags = (*QUICK_REBALANCES, "--set=transaction.state.log.num.partitions=2")
    files = documented_files({"kafka:9092": kafka, "raudal:9092": node.bootstrap, "127.0.0.1:8083": address})
    properties = scratch / "worker.properties"
    properties.write_text(files[properties.name])
    records = sample_records(2 * HALF)

    def copy(worker: Worker, count: int) -> None:
        originals = confluent.consume(kafka, TOPIC, count)
        assert len(originals) == count
        wait_until_copied(worker, originals)
        copies = confluent.consume(node.bootstrap, TOPIC, count)
        assert contents(copies) == contents(originals)
        commit_ends(kafka)
        wait_until_group_is_past(node.bootstrap, copies)

    admin.create_topic(kafka, TOPIC, settings=SETTINGS)
    confluent.produce(kafka, TOPIC, "none", records[:HALF])
    commit_ends(kafka)
    node.start(*flags)
    with running_worker(properties, address) as worker:
        for name in CONNECTORS:
            worker.configure(name, files[f"{name}.json"])
        copy(worker, HALF)
        assert own_settings(node.bootstrap) == SETTINGS
        configs, offsets = worker.get("/connectors?expand=info"), worker.source_offsets("records")

    node.kill()
    node.start(*flags)
    alter_setting(kafka, "retention.ms", "-1")
    with running_worker(properties, address) as worker:
        assert worker.get("/connectors?expand=info") == configs
        assert worker.source_offsets("records") == offsets
        confluent.produce(kafka, TOPIC, "none", records[HALF:])
        copy(worker, 2 * HALF)
        altered = SETTINGS | {"retention.ms": "-1"}
        wait_until(lambda: own_settings(node.bootstrap) == altered, "the altered setting", POLL_S)
