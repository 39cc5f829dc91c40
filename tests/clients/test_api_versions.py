"""Every API that a node advertises has the version range that a real Kafka gives it."""

import os
import re
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from harness.commands import KAFKA, kafka_tool
from harness.node import Node, broker_ids
from harness.ports import free_ports
from harness.waiting import wait_until

REQUIRED_APIS = {
    "AddOffsetsToTxn",
    "AddPartitionsToTxn",
    "AlterClientQuotas",
    "AlterConfigs",
    "AlterPartitionReassignments",
    "AlterReplicaLogDirs",
    "AlterShareGroupOffsets",
    "AlterUserScramCredentials",
    "ApiVersions",
    "ConsumerGroupDescribe",
    "ConsumerGroupHeartbeat",
    "CreateAcls",
    "CreatePartitions",
    "CreateTopics",
    "DeleteAcls",
    "DeleteGroups",
    "DeleteRecords",
    "DeleteShareGroupOffsets",
    "DeleteTopics",
    "DescribeAcls",
    "DescribeClientQuotas",
    "DescribeCluster",
    "DescribeConfigs",
    "DescribeGroups",
    "DescribeLogDirs",
    "DescribeProducers",
    "DescribeQuorum",
    "DescribeShareGroupOffsets",
    "DescribeTopicPartitions",
    "DescribeTransactions",
    "DescribeUserScramCredentials",
    "ElectLeaders",
    "EndTxn",
    "Fetch",
    "FindCoordinator",
    "Heartbeat",
    "IncrementalAlterConfigs",
    "InitProducerId",
    "JoinGroup",
    "LeaveGroup",
    "ListConfigResources",
    "ListGroups",
    "ListOffsets",
    "ListPartitionReassignments",
    "ListTransactions",
    "Metadata",
    "OffsetCommit",
    "OffsetDelete",
    "OffsetFetch",
    "OffsetForLeaderEpoch",
    "Produce",
    "SaslAuthenticate",
    "SaslHandshake",
    "ShareAcknowledge",
    "ShareFetch",
    "ShareGroupDescribe",
    "ShareGroupHeartbeat",
    "SyncGroup",
    "TxnOffsetCommit",
    "UnregisterBroker",
}
# Only Kafka's brokers send the later versions, to each other.
SHORTER_RANGES = {"AddPartitionsToTxn": "0 to 3"}


@pytest.fixture
def kafka_bootstrap(scratch: Path) -> Iterator[str]:
    port, _controller_port = free_ports(2)
    command = [KAFKA, "serve", scratch / "kafka", str(port)]

    with subprocess.Popen(command, env={**os.environ, "KAFKA_HEAP": "512m"}) as kafka:

        def is_listening() -> bool:
            assert kafka.poll() is None, "Kafka exited"
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_until(is_listening, "Kafka to listen")
            yield f"127.0.0.1:{port}"
        finally:
            kafka.kill()


def version_ranges(bootstrap: str) -> dict[int, dict[str, str]]:
    """Returns each API's version range, by broker id and then by API name."""
    report = kafka_tool("BrokerApiVersionsCommand", "--bootstrap-server", bootstrap)
    return {
        int(broker_id): dict(re.findall(r"(\w+)\(\d+\): (\d+(?: to \d+)?) ", apis))
        for broker_id, apis in re.findall(r"\(id: (\d+) .*-> \(\n((?:\t.*\n)+)", report)
    }


def test_every_shard_advertises_kafkas_version_ranges(node: Node, kafka_bootstrap: str) -> None:
    (kafka_ranges,) = version_ranges(kafka_bootstrap).values()
    shards = version_ranges(node.bootstrap)

    for ranges in shards.values():
        assert ranges == {api: kafka_ranges.get(api) for api in REQUIRED_APIS | ranges.keys()} | SHORTER_RANGES
    assert sorted(shards) == broker_ids(2)
