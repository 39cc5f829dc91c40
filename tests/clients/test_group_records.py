"""Kafka's DumpLogSegments decodes each kind of record in a node's __consumer_offsets, and finds the right values."""

import json
import re
import time
from enum import IntEnum
from typing import Any

from harness import admin
from harness.builds import Command
from harness.commands import kafka_tool
from harness.feed import Feed
from harness.group import CONSUMER, EAGER, Group
from harness.node import Node

Fields = dict[str, Any]

RECORD = re.compile(r"^\| offset: .* key: (\{.*\}) payload: (\{.*\}|<DELETE>)$", re.MULTILINE)
MEMBER_SETTINGS = ("enable.auto.commit=false", "max.poll.interval.ms=123000", "client.rack=north")
VETERAN_SETTINGS = (*EAGER, *MEMBER_SETTINGS, "group.instance.id=veteran", "session.timeout.ms=34000")


class Kind(IntEnum):
    OFFSET = 1
    CLASSIC_GROUP = 2
    GROUP_EPOCH = 3
    MEMBER = 5
    TARGET_EPOCH = 6
    TARGET = 7
    ASSIGNMENT = 8
    PATTERN = 16


def live_records(node: Node, group: Group) -> dict[Kind, list[Fields]]:
    """Returns the records that compaction would keep, each with the fields of its key and of its value."""
    node.wait_for_segments()
    logs = sorted(node.data_dir.glob("__consumer_offsets-*/*.log"))
    report = kafka_tool("DumpLogSegments", "--offsets-decoder", "--files", ",".join(map(str, logs)))
    records = RECORD.findall(report)
    assert len(records) == sum(map(int, re.findall(r" count: (\d+) ", report))), report

    live: dict[Kind, list[Fields]] = {}
    for key_json, value_json in dict(records).items():
        key = json.loads(key_json)
        assert group.name in key["data"].values()
        if value_json != "<DELETE>":
            live.setdefault(Kind(int(key["type"])), []).append(key["data"] | json.loads(value_json)["data"])
    return live


def assert_has(record: Fields, **expected: object) -> None:
    assert {name: record.get(name) for name in expected} == expected


def test_offsets_and_a_classic_group_decode_and_the_consumer_protocol_leaves_nothing_behind(
    quick_node: Node, feed: Feed, group: Group, java_member: Command, topic: str
) -> None:
    start_ms = int(time.time() * 1000)
    veteran = group.join(java_member, *VETERAN_SETTINGS)
    group.settle(ends := feed.append())
    group.topic = f"^{topic}"
    visitor = group.join(java_member, *CONSUMER)
    group.wait_for_balance(ends)
    group.leave(visitor)
    group.wait_for_balance(ends)

    live = live_records(quick_node, group)

    test_ms = range(start_ms, int(time.time() * 1000))
    assert live.keys() == {Kind.OFFSET, Kind.CLASSIC_GROUP}
    assert {f"{item['topic']}-{item['partition']}": item["offset"] for item in live[Kind.OFFSET]} == ends
    for item in live[Kind.OFFSET]:
        assert_has(item, metadata="", topicId=admin.topic_id(group.bootstrap, topic))
        assert item["leaderEpoch"] >= 0
        assert item["commitTimestamp"] in test_ms
    (state,) = live[Kind.CLASSIC_GROUP]
    (member,) = state["members"]
    assert_has(state, protocolType="consumer", protocol="range", leader=member["memberId"])
    assert state["generation"] == group.journal.generation(veteran)
    assert state["currentStateTimestamp"] in test_ms
    assert_has(member, clientId=veteran, clientHost="/127.0.0.1", groupInstanceId="veteran")
    assert_has(member, rebalanceTimeout=123_000, sessionTimeout=34_000)
    assert_has(member["subscription"], topics=[topic], rackId="north")
    assert member["assignment"]["assignedPartitions"] == [{"topic": topic, "partitions": [0, 1, 2, 3]}]


def test_a_group_with_members_of_both_protocols_decodes(
    quick_node: Node, feed: Feed, group: Group, java_member: Command, topic: str
) -> None:
    veteran = group.join(java_member, *VETERAN_SETTINGS)
    group.settle(ends := feed.append())
    group.topic = f"^{topic}"
    newcomer = group.join(java_member, *CONSUMER, *MEMBER_SETTINGS, "group.remote.assignor=range")
    group.wait_for_balance(ends)

    live = live_records(quick_node, group)

    epoch = group.journal.generation(newcomer)
    assert live.keys() == set(Kind) - {Kind.CLASSIC_GROUP}
    assert [item["epoch"] for item in live[Kind.GROUP_EPOCH]] == [epoch]
    assert [item["assignmentEpoch"] for item in live[Kind.TARGET_EPOCH]] == [epoch]
    assert [(item["regularExpression"], item["topics"]) for item in live[Kind.PATTERN]] == [(group.topic, [topic])]

    members = {item["clientId"]: item for item in live[Kind.MEMBER]}
    assert members.keys() == {veteran, newcomer}
    assert_has(members[newcomer], instanceId=None, serverAssignor="range", classicMemberMetadata=None)
    assert_has(members[newcomer], subscribedTopicNames=[], subscribedTopicRegex=group.topic)
    assert_has(members[veteran], instanceId="veteran", serverAssignor=None, subscribedTopicNames=[topic])
    classic = members[veteran]["classicMemberMetadata"]
    assert classic["sessionTimeoutMs"] == 34_000
    assert [protocol["name"] for protocol in classic["supportedProtocols"]] == ["range", "cooperative-sticky"]

    targets = {item["memberId"]: item for item in live[Kind.TARGET]}
    assignments = {item["memberId"]: item for item in live[Kind.ASSIGNMENT]}
    for name, member in members.items():
        assert_has(member, clientHost="/127.0.0.1", rackId="north", rebalanceTimeoutMs=123_000)
        assignment = assignments[member["memberId"]]
        assert_has(assignment, memberEpoch=epoch, state=0, partitionsPendingRevocation=[])
        for (share,) in (targets[member["memberId"]]["topicPartitions"], assignment["assignedPartitions"]):
            assert share["topicId"] == admin.topic_id(group.bootstrap, topic)
            assert {f"{topic}-{index}" for index in share["partitions"]} == group.journal.owned(name)
