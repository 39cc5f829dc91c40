"""Every client library can subscribe with its default settings, on a node with default settings."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from harness.builds import SUITE, Command, build_go
from harness.feed import Feed
from harness.group import CONSUMER, Group
from harness.journal import Offsets, records_between
from harness.node import Node

Libraries = dict[str, tuple[Command, tuple[str, ...]]]
"""A member program and its settings, by the name of its group."""


@pytest.fixture(scope="module")
def libraries(java_member: Command, tmp_path_factory: pytest.TempPathFactory) -> Libraries:
    build_dir = tmp_path_factory.mktemp("members")
    confluent = (sys.executable, "-P", SUITE / "harness" / "confluent_member.py")
    return {
        "java-classic": (java_member, ("group.protocol=classic",)),
        "java-consumer": (java_member, CONSUMER),
        "confluent-classic": (confluent, ("group.protocol=classic",)),
        "confluent-consumer": (confluent, CONSUMER),
        "kcat": ((SUITE / "harness" / "kcat_member.sh",), ()),
        "franz": (build_go("franz/member", build_dir), ()),
        "sarama": (build_go("sarama", build_dir), ()),
    }


@pytest.mark.parametrize("shards", [1, 2])
def test_every_library_reads_commits_and_resumes_at_its_commit(
    unstarted_node: Node, libraries: Libraries, topic: str, scratch: Path, shards: int
) -> None:
    def run_once(group: Group, starts: Offsets, ends: Offsets) -> None:
        program, settings = libraries[group.name]
        member = group.join(program, *settings)
        group.wait_for_reads(ends)
        group.leave(member)
        assert group.journal.reads(member) == records_between(starts, ends), group.name
        assert group.committed() == ends, group.name

    node = unstarted_node
    node.start(shards=shards)
    feed = Feed(node.bootstrap, topic)

    # The groups run in parallel, since a classic group waits three seconds for more members each time that it forms.
    with ExitStack() as stack, ThreadPoolExecutor(len(libraries)) as pool:
        groups = [stack.enter_context(closing(Group(node.bootstrap, name, topic, scratch))) for name in libraries]
        for _ in range(2):
            starts, ends = feed.ends, feed.append()
            for outcome in [pool.submit(run_once, group, starts, ends) for group in groups]:
                outcome.result()

        assert [group.name for group in groups if group.protocol() == "consumer"] == [
            "java-consumer",
            "confluent-consumer",
        ]
