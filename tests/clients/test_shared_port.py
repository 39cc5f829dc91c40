"""Real clients reach two shards through one TLS port, by the names that the shards advertise."""

import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from harness.group import QUICK_REBALANCES
from harness.guests import Visit
from harness.node import broker_ids
from harness.shared_port import LIBRARIES, SharedPortNode


@pytest.fixture(scope="module")
def node(binary: Path) -> Iterator[SharedPortNode]:
    with TemporaryDirectory(prefix="raudal-test-") as path, closing(SharedPortNode(binary, Path(path))) as node:
        node.start_securely(*QUICK_REBALANCES)
        yield node


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_client_writes_to_and_reads_from_two_shards_through_one_port(node: SharedPortNode, library: str) -> None:
    with node.guest(library) as guest:
        for broker in broker_ids(2):
            topic = f"{library}-{broker}"
            node.command(f"topic create {topic} --partitions 1")
            node.command(f"cluster move {topic} 0 --to {broker}")

            assert guest.send(node.admin, topic, [topic]) == Visit()
            assert guest.receive(node.admin.plus(group_id=topic), topic, 1) == Visit([topic])
            (partition,) = json.loads(node.command(f"topic describe {topic} --json"))["partitions"]
            assert partition["leader"] == broker
