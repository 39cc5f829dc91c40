"""Fixtures: a fresh node or cluster and a topic name for each test, the four clients, and a consumer group."""

import os
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from playwright.sync_api import Browser

pytest.register_assert_rewrite("harness")

from harness import host, programs  # noqa: E402
from harness.browser import chromium  # noqa: E402
from harness.builds import Command, build_java  # noqa: E402
from harness.client import Client  # noqa: E402
from harness.cluster import Cluster  # noqa: E402
from harness.confluent import Confluent  # noqa: E402
from harness.feed import Feed  # noqa: E402
from harness.group import QUICK_REBALANCES, Group  # noqa: E402
from harness.kcat import Kcat  # noqa: E402
from harness.node import Node  # noqa: E402

# Kafka and its tools end before the JVM's optimising compiler would pay off.
os.environ.setdefault("KAFKA_JAVA_FLAGS", "-XX:TieredStopAtLevel=1")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--kill-rounds", type=int, default=50, help="kill -9 rounds for each storage mode (default: 50)")
    parser.addoption("--chaos-rounds", type=int, default=1, help="rounds of faults in a chaos test (default: 1)")
    parser.addoption("--chaos-seed", type=int, default=0, help="picks those faults' order and victims (default: 0)")


@pytest.fixture(scope="session")
def binary() -> Path:
    if "RAUDAL_BIN" not in os.environ:
        pytest.exit("Set RAUDAL_BIN to the raudal binary, or run scripts/test-clients.", returncode=2)
    return Path(os.environ["RAUDAL_BIN"]).resolve(strict=True)


@pytest.fixture(scope="session")
def io_uring() -> None:
    """Marks a test that cannot run without io_uring. Where that is blocked, pytest's summary lists the test."""
    if not host.allows_io_uring():
        pytest.skip("this test needs io_uring, which is blocked here")


@pytest.fixture
def scratch() -> Iterator[Path]:
    """A directory that, unlike `tmp_path`, is deleted after the test and can be handed to another user."""
    with TemporaryDirectory(prefix="raudal-test-") as directory:
        yield Path(directory)


@pytest.fixture
def unstarted_node(binary: Path, scratch: Path) -> Iterator[Node]:
    with closing(Node(binary, scratch / "data")) as node:
        yield node


@pytest.fixture
def node(unstarted_node: Node) -> Node:
    unstarted_node.start()
    return unstarted_node


@pytest.fixture
def unstarted_cluster(binary: Path, scratch: Path) -> Iterator[Cluster]:
    with closing(Cluster(binary, scratch)) as cluster:
        yield cluster
        for log in sorted(scratch.glob("node-*.log")):
            print(f"== {log.name}", log.read_text(), sep="\n")


@pytest.fixture
def cluster(unstarted_cluster: Cluster) -> Cluster:
    unstarted_cluster.found()
    return unstarted_cluster


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    with chromium() as browser:
        yield browser


@pytest.fixture
def topic(request: pytest.FixtureRequest) -> str:
    return re.sub(r"[\W_]+", "-", request.node.name).strip("-")


@pytest.fixture(scope="session")
def kcat() -> Client:
    return Kcat()


@pytest.fixture(scope="session")
def confluent() -> Client:
    return Confluent()


@pytest.fixture(scope="session")
def java(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Client]:
    with closing(programs.java(tmp_path_factory.mktemp("java"))) as program:
        yield program


@pytest.fixture(scope="session")
def franz(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Client]:
    with closing(programs.franz(tmp_path_factory.mktemp("franz"))) as program:
        yield program


@pytest.fixture(params=["kcat", "confluent", "java", "franz"])
def client(request: pytest.FixtureRequest) -> Client:
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def java_member(tmp_path_factory: pytest.TempPathFactory) -> Command:
    return build_java("Member", tmp_path_factory.mktemp("member"))


@pytest.fixture
def quick_node(unstarted_node: Node) -> Node:
    unstarted_node.start(*QUICK_REBALANCES)
    return unstarted_node


@pytest.fixture
def feed(quick_node: Node, topic: str) -> Feed:
    return Feed(quick_node.bootstrap, topic)


@pytest.fixture
def group(quick_node: Node, topic: str, scratch: Path) -> Iterator[Group]:
    with closing(Group(quick_node.bootstrap, "readers", topic, scratch)) as group:
        yield group
