"""Kafka's tools for running a cluster work against three nodes."""

import json
import re
from functools import partial
from pathlib import Path

from confluent_kafka.admin import AdminClient, ConfigResource

from harness import admin, audit
from harness.cluster import NODE_IDS, Cluster
from harness.commands import kafka_tool
from harness.load import FLAT_OUT, LiveProducer
from harness.node import PARTITIONS
from harness.waiting import DEADLINE_S, wait_until

CRAWL_BYTES_PER_S = "1024"


def tool(cluster: Cluster, name: str, *args: str) -> str:
    running = ",".join(node.bootstrap for node in cluster.nodes.values() if node.is_started)
    return kafka_tool(name, "--bootstrap-server", running, *args)


def fill(cluster: Cluster, topic: str, records: int) -> list[int]:
    with LiveProducer(cluster.bootstrap, topic, 1) as producer:
        producer.advance(records)
    return producer.counts


def throttle_of(cluster: Cluster, broker_id: int) -> str | None:
    client = AdminClient({"bootstrap.servers": cluster.bootstrap})
    (answer,) = client.describe_configs([ConfigResource(ConfigResource.Type.BROKER, str(broker_id))]).values()
    entry = answer.result(DEADLINE_S).get("follower.replication.throttled.rate")
    return entry and entry.value


def test_reassign_partitions_command_generates_throttles_lists_cancels_and_completes_a_move(
    cluster: Cluster, scratch: Path, topic: str
) -> None:
    reassign = partial(tool, cluster, "ReassignPartitionsCommand")
    admin.create_placed_topic(cluster.bootstrap, topic, [1])
    # At the throttled rate, copying this much would take over an hour.
    acknowledged = fill(cluster, topic, 4000)

    topics, move = scratch / "topics.json", scratch / "move.json"
    topics.write_text(json.dumps({"version": 1, "topics": [{"topic": topic}]}))
    report = reassign("--generate", "--topics-to-move-json-file", str(topics), "--broker-list", "2")
    current, proposed = re.findall(r"^\{.*\}$", report, re.MULTILINE)
    assert [json.loads(plan)["partitions"][0]["replicas"] for plan in (current, proposed)] == [[1], [2]]
    move.write_text(proposed)
    with_move = partial(reassign, "--reassignment-json-file", str(move))

    assert "Successfully started" in with_move("--execute", "--throttle", CRAWL_BYTES_PER_S)
    assert f"{topic}-0: replicas: 2,1. adding: 2. removing: 1." in reassign("--list")
    assert f"{topic}-0 is still in progress" in with_move("--verify")
    assert throttle_of(cluster, 2) == CRAWL_BYTES_PER_S

    assert "Successfully cancelled" in with_move("--cancel")
    cluster.wait_for(lambda view: view.topics[topic] == [(1, [1], {1})], "the move to be undone")

    fast = str(50 << 20)
    assert "Successfully started" in with_move("--execute", "--throttle", fast)
    cluster.wait_for(lambda view: view.topics[topic] == [(2, [2], {2})], "the move to end")
    assert throttle_of(cluster, 2) == fast
    assert f"{topic}-0 is completed" in with_move("--verify")
    wait_until(lambda: throttle_of(cluster, 2) != fast, "the throttle to be lifted")

    audit.check_records(cluster.bootstrap, topic, acknowledged, FLAT_OUT)
    wait_until(lambda: not (cluster.nodes[1].data_dir / f"{topic}-0").exists(), "the old replica to be removed")

    # The plan for a rollback names each replica's directory, so the tool also calls AlterReplicaLogDirs.
    assert json.loads(current)["partitions"][0]["log_dirs"] == [str(cluster.nodes[1].data_dir.resolve())]
    move.write_text(current)
    assert "Successfully started moving log directory" in with_move("--execute")
    cluster.wait_for(lambda view: view.topics[topic] == [(1, [1], {1})], "the rollback to end")


def test_leader_election_command_brings_the_preferred_leader_back(unstarted_cluster: Cluster, topic: str) -> None:
    cluster = unstarted_cluster
    cluster.found("--set", "auto.leader.rebalance.enable=false")
    admin.create_placed_topic(cluster.bootstrap, topic, [1, 2, 3])
    cluster.nodes[1].stop()
    cluster.start(1)
    assert cluster.wait_until_whole(topic).leaders(topic) != [1]

    report = tool(cluster, "LeaderElectionCommand", "--election-type", "preferred", "--all-topic-partitions")

    assert f"Successfully completed leader election (PREFERRED) for partitions {topic}-0" in report
    cluster.wait_for(lambda view: view.leaders(topic) == [1], "node 1 to lead")


def test_leader_election_command_elects_a_stale_replica_when_told_to(cluster: Cluster, topic: str) -> None:
    admin.create_placed_topic(cluster.bootstrap, topic, [1, 2], {"min.insync.replicas": "1"})
    cluster.wait_until_whole(topic)
    cluster.nodes[2].stop()
    fill(cluster, topic, 1)
    cluster.nodes[1].kill()
    cluster.start(2)
    cluster.wait_for(lambda view: view.live == {2, 3} and view.leaders(topic) == [None], "the partition to go offline")

    report = tool(cluster, "LeaderElectionCommand", "--election-type", "unclean", "--topic", topic, "--partition", "0")

    assert f"Successfully completed leader election (UNCLEAN) for partitions {topic}-0" in report
    cluster.wait_for(lambda view: view.leaders(topic) == [2], "node 2 to lead")
    assert admin.end_offsets(cluster.nodes[2].bootstrap, topic, 1) == [0]


def test_metadata_quorum_command_describes_the_controller_and_its_followers(cluster: Cluster) -> None:
    controller = cluster.wait_until_whole().controller

    report = tool(cluster, "MetadataQuorumCommand", "describe", "--status")
    status = dict(re.findall(r"^(\w+):\s+(.*)$", report, re.MULTILINE))
    assert int(status["LeaderId"]) == controller
    assert int(status["HighWatermark"]) > 0
    assert sorted(voter["id"] for voter in json.loads(status["CurrentVoters"])) == list(NODE_IDS)
    assert json.loads(status["CurrentObservers"]) == []

    report = tool(cluster, "MetadataQuorumCommand", "describe", "--replication")
    roles = {int(node_id): role for node_id, role in re.findall(r"^(\d+)\s.*\s(\w+)\s*$", report, re.MULTILINE)}
    assert roles == dict.fromkeys(NODE_IDS, "Follower") | {controller: "Leader"}


def test_topic_command_lists_partitions_as_under_replicated_while_a_node_is_down(cluster: Cluster, topic: str) -> None:
    def under_replicated() -> list[int]:
        report = tool(cluster, "TopicCommand", "--describe", "--under-replicated-partitions")
        return sorted(map(int, re.findall(r"Partition: (\d+)\s+Leader: \d+\s+Replicas: \d+,\d+,\d+\s", report)))

    admin.create_topic(cluster.bootstrap, topic)
    cluster.wait_until_whole(topic)

    cluster.nodes[3].kill()
    cluster.wait_for(lambda view: view.live == {1, 2}, "node 3 to be fenced")
    assert under_replicated() == list(range(PARTITIONS))

    cluster.start(3)
    cluster.wait_until_whole(topic)
    assert under_replicated() == []
