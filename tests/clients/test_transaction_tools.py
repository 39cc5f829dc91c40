"""Kafka's tools describe a node's transactions, and decode what it stores about them."""

import json
import re
from typing import Any

import pytest
from confluent_kafka import Producer

from harness import admin
from harness.commands import kafka_tool
from harness.node import Node
from harness.transactions import NODE_FLAGS
from harness.waiting import DEADLINE_S, wait_until

TOPIC = "orders"
TIMEOUT_MS = 123_000


@pytest.fixture
def busy_node(unstarted_node: Node) -> Node:
    """Offsets 0 to 2 are a committed transaction with its marker, 3 to 5 an aborted one, and 6 and 7 an open one."""
    node = unstarted_node
    node.start(*NODE_FLAGS)
    admin.create_topic(node.bootstrap, TOPIC, 1)
    begin(node, "committed").commit_transaction(DEADLINE_S)
    wait_until(lambda: admin.end_offsets(node.bootstrap, TOPIC, 1) == [3], "the commit marker")
    begin(node, "aborted").abort_transaction(DEADLINE_S)
    wait_until(lambda: admin.end_offsets(node.bootstrap, TOPIC, 1) == [6], "the abort marker")
    begin(node, "open")
    return node


def begin(node: Node, name: str) -> Producer:
    producer = Producer(
        {"bootstrap.servers": node.bootstrap, "transactional.id": name, "transaction.timeout.ms": TIMEOUT_MS}
    )
    producer.init_transactions(DEADLINE_S)
    # Otherwise the client asks for the topic's leader only after a second.
    producer.list_topics(TOPIC, DEADLINE_S)
    producer.begin_transaction()
    for _ in range(2):
        producer.produce(TOPIC, name)
    assert producer.flush(DEADLINE_S) == 0
    return producer


def table(node: Node, *args: str) -> list[dict[str, str]]:
    report = kafka_tool("TransactionsCommand", "--bootstrap-server", node.bootstrap, *args)
    header, *rows = (line.split() for line in report.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_transactions_command_lists_and_describes_transactions_and_producers(busy_node: Node) -> None:
    listed = {row["TransactionalId"]: row for row in table(busy_node, "list")}
    (described,) = table(busy_node, "describe", "--transactional-id", "open")
    producers = table(busy_node, "describe-producers", "--topic", TOPIC, "--partition", "0")

    states = {name: row["TransactionState"] for name, row in listed.items()}
    assert states == {"committed": "CompleteCommit", "aborted": "CompleteAbort", "open": "Ongoing"}
    expected = {
        "CoordinatorId": listed["open"]["Coordinator"],
        "ProducerId": listed["open"]["ProducerId"],
        "TransactionState": "Ongoing",
        "TransactionTimeoutMs": str(TIMEOUT_MS),
        "TopicPartitions": f"{TOPIC}-0",
    }
    assert described.items() >= expected.items()
    assert {row["ProducerId"]: (row["LastSequence"], row["CurrentTransactionStartOffset"]) for row in producers} == {
        row["ProducerId"]: ("1", "6" if name == "open" else "None") for name, row in listed.items()
    }


def test_dump_log_segments_decodes_the_transaction_log_and_the_index_of_aborts(busy_node: Node) -> None:
    busy_node.stop()
    logs = ",".join(map(str, busy_node.data_dir.glob("__transaction_state-*/*.log")))
    (index,) = busy_node.data_dir.glob(f"{TOPIC}-0/*.txnindex")

    report = kafka_tool("DumpLogSegments", "--transaction-log-decoder", "--files", f"{logs},{index}")

    history: dict[str, list[dict[str, Any]]] = {}
    for key, value in re.findall(r"^\| offset: .* key: (\{.*\}) payload: (\{.*\})$", report, re.MULTILINE):
        history.setdefault(json.loads(key)["data"]["transactionalId"], []).append(json.loads(value)["data"])
    assert {name: [item["transactionStatus"] for item in items] for name, items in history.items()} == {
        "committed": ["Empty", "Ongoing", "PrepareCommit", "CompleteCommit"],
        "aborted": ["Empty", "Ongoing", "PrepareAbort", "CompleteAbort"],
        "open": ["Empty", "Ongoing"],
    }, report
    assert history["open"][-1]["transactionTimeoutMs"] == TIMEOUT_MS
    assert history["open"][-1]["transactionPartitions"] == [{"topic": TOPIC, "partitionIds": [0]}]
    aborter = history["aborted"][-1]["producerId"]
    assert re.findall(r"^version: .*", report, re.MULTILINE) == [
        f"version: 0 producerId: {aborter} firstOffset: 3 lastOffset: 5 lastStableOffset: 6"
    ]
