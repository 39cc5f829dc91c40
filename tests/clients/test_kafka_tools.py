"""Kafka's command-line tools work against a node."""

import json
import re
from collections import Counter
from functools import partial

import pytest

from harness import admin
from harness.client import Client, round_trip
from harness.commands import kafka_tool, run
from harness.node import Node, broker_ids
from harness.records import by_partition, first_offsets_at, sample_records


def test_topic_command_creates_lists_grows_describes_and_deletes(node: Node, topic: str) -> None:
    topic_command = partial(kafka_tool, "TopicCommand", "--bootstrap-server", node.bootstrap)

    topic_command("--create", "--topic", topic, "--partitions", "2", "--config", "segment.bytes=2097152")
    assert topic_command("--list").split() == [topic]

    topic_command("--alter", "--topic", topic, "--partitions", "6")
    description = topic_command("--describe", "--topic", topic)
    assert re.search(r"PartitionCount: 6\s+ReplicationFactor: 1\s+Configs: \S*segment\.bytes=2097152\b", description)
    rows = re.findall(r"Partition: (\d+)\s+Leader: (\d+)\s+Replicas: \2\s+Isr: \2\s", description)
    assert [int(partition) for partition, _ in rows] == list(range(6))
    assert Counter(int(leader) for _, leader in rows) == dict.fromkeys(broker_ids(2), 3)

    topic_command("--delete", "--topic", topic)
    assert admin.topic_names(node.bootstrap) == set()


def test_config_command_changes_a_log_level_and_the_change_is_audited(node: Node) -> None:
    loggers = ("--entity-type", "broker-loggers", "--entity-name", "1")
    kafka_tool("ConfigCommand", "--bootstrap-server", node.bootstrap, *loggers, "--alter", "--add-config", "root=DEBUG")
    assert "root=DEBUG" in kafka_tool("ConfigCommand", "--bootstrap-server", node.bootstrap, *loggers, "--describe")
    entry = json.loads(run(node.binary, "audit", "--json", "--bootstrap", node.bootstrap))
    assert entry["changes"] == [{"name": "root", "old": "INFO", "new": "DEBUG"}]


@pytest.mark.timeout(300)
def test_producer_performance_sends_a_million_records(node: Node, topic: str) -> None:
    admin.create_topic(node.bootstrap, topic)

    report = kafka_tool(
        "ProducerPerformance",
        *("--bootstrap-server", node.bootstrap, "--topic", topic),
        *("--num-records", "1000000", "--record-size", "1024", "--throughput", "-1"),
    )

    assert re.search(r"^1000000 records sent", report, re.MULTILINE), report
    assert sum(admin.end_offsets(node.bootstrap, topic)) == 1_000_000


def test_get_offset_shell_reports_earliest_latest_max_timestamp_and_a_time(
    node: Node, confluent: Client, topic: str
) -> None:
    def offsets(time: str) -> dict[int, int]:
        report = kafka_tool("GetOffsetShell", "--bootstrap-server", node.bootstrap, "--topic", topic, "--time", time)
        rows = re.findall(rf"^{topic}:(\d+):(\d+)$", report, re.MULTILINE)
        return {int(partition): int(offset) for partition, offset in rows}

    sent = sample_records(2000)
    admin.create_topic(node.bootstrap, topic)
    fetched = round_trip(confluent, node.bootstrap, topic, "zstd", sent)
    partitions = by_partition(fetched)
    middle_ms = sent[len(sent) // 2].timestamp_ms

    assert offsets("earliest") == dict.fromkeys(partitions, 0)
    assert offsets("latest") == {partition: len(items) for partition, items in partitions.items()}
    assert offsets("max-timestamp") == {
        partition: max(items, key=lambda item: item.record.timestamp_ms).offset
        for partition, items in partitions.items()
    }
    assert offsets(str(middle_ms)) == first_offsets_at(fetched, middle_ms)
