"""`raudal consume --key` finds a key's records wherever each client's default partitioner has put them."""

import base64
from pathlib import Path

from harness import admin
from harness.client import Client
from harness.commands import run
from harness.node import Node
from harness.records import sample_records


def test_a_key_is_found_whichever_client_wrote_it(client: Client, node: Node, binary: Path, topic: str) -> None:
    sent = sample_records(8)
    admin.create_topic(node.bootstrap, topic, partitions=31)
    client.produce(node.bootstrap, topic, "none", sent)

    for record in sent:
        key = base64.b64encode(record.key).decode()
        found = run(binary, "consume", topic, "--bootstrap", node.bootstrap, "--key-base64", key, "--format", "{key}")
        assert found == (record.key + b"\n") * sum(other.key == record.key for other in sent)
