"""Upgrades from the last release with data format 1, which speaks version 1 of the protocol between nodes."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from harness import admin, prometheus
from harness.audit import check_records
from harness.cluster import NODE_IDS, Cluster
from harness.committers import LiveMember, LiveTransactor, begin_and_write, check_values, transactional_producer
from harness.group import Group
from harness.load import MAX_UNACKNOWLEDGED, LiveProducer, Workload
from harness.node import PARTITIONS, Node
from harness.traffic import commit
from harness.transactions import NODE_FLAGS
from harness.waiting import DEADLINE_S, wait_until

RECORDS, TRANSACTIONS = "records", "transactions"
WORKLOAD = Workload(records_per_s=1000)
# This is more than the producer keeps in flight, so the running processes must have acknowledged some of them.
MIN_PROGRESS = 2 * MAX_UNACKNOWLEDGED


@pytest.fixture(scope="session")
def old_binary(io_uring: None) -> Path:
    """The old release, which does not start without io_uring."""
    if "RAUDAL_FORMAT_1_BIN" not in os.environ:
        pytest.fail("Set RAUDAL_FORMAT_1_BIN to a binary built at commit b3b296c, or run scripts/test-clients.")
    return Path(os.environ["RAUDAL_FORMAT_1_BIN"]).resolve(strict=True)


@contextmanager
def load(bootstrap: str, scratch: Path) -> Iterator[Callable[[], None]]:
    """Runs three kinds of client, and audits their work at the end. Yields a function that waits for progress."""
    for topic in (RECORDS, TRANSACTIONS):
        admin.create_topic(bootstrap, topic, settings=admin.SMALLEST_SEGMENTS)

    with LiveMember(bootstrap, RECORDS, PARTITIONS, WORKLOAD) as member:
        with (
            LiveProducer(bootstrap, RECORDS, PARTITIONS, WORKLOAD) as producer,
            LiveTransactor(bootstrap, TRANSACTIONS, PARTITIONS) as transactor,
        ):

            def advance() -> None:
                transactions = [count + 2 for count in transactor.counts]
                producer.advance(MIN_PROGRESS)
                member.wait_for(list(producer.counts))
                transactor.wait_for(transactions)

            advance()
            yield advance
            advance()
        member.wait_for(producer.counts)

    check_records(bootstrap, RECORDS, producer.counts, WORKLOAD)
    assert committed_offsets(bootstrap, RECORDS, scratch) == producer.counts
    transactor.audit()


def committed_offsets(bootstrap: str, group: str, scratch: Path) -> list[int]:
    offsets = Group(bootstrap, group, RECORDS, scratch).committed()
    return [offsets[f"{RECORDS}-{partition}"] for partition in range(PARTITIONS)]


def cluster_versions(cluster: Cluster, binary: Path) -> set[float]:
    """The cluster's protocol version, as each running node of that binary reports it."""
    nodes = [node for node in cluster.nodes.values() if node.is_started and node.binary == binary]
    lines = [line for node in nodes for line in prometheus.get(node.http, "/metrics").decode().splitlines()]
    versions = [float(line.split()[1]) for line in lines if line.startswith("raudal_cluster_protocol_version ")]
    assert len(versions) == len(nodes)
    return set(versions)


def restart_with(cluster: Cluster, node_id: int, binary: Path, *flags: str) -> None:
    cluster.nodes[node_id].stop()
    cluster.nodes[node_id].binary = binary
    cluster.own_flags[node_id] = flags
    cluster.start(node_id)
    cluster.wait_until_whole()


def wipe(node: Node) -> None:
    node.stop()
    shutil.rmtree(node.data_dir)


def check_no_errors(*logs: Path) -> None:
    for log in logs:
        lines = log.read_text().splitlines()
        assert any(" INFO " in line for line in lines), f"{log.name} does not show levels as expected"
        assert [line for line in lines if " ERROR " in line] == []


def test_a_cluster_upgrades_one_node_at_a_time_under_load(
    unstarted_cluster: Cluster, old_binary: Path, binary: Path, scratch: Path
) -> None:
    cluster = unstarted_cluster
    for node in cluster.nodes.values():
        node.binary = old_binary
    cluster.found(*NODE_FLAGS)
    # The controller goes last, so that new nodes first follow an old controller.
    last = cluster.wait_until_whole().controller

    with load(cluster.bootstrap, scratch) as advance:
        for node_id in sorted(set(NODE_IDS) - {last}):
            restart_with(cluster, node_id, binary)
            advance()
            assert cluster_versions(cluster, binary) == {1}

        # A new controller must wait for the old node, both while that is down and when it is back.
        cluster.nodes[last].stop()
        advance()
        assert cluster_versions(cluster, binary) == {1}
        cluster.start(last)
        cluster.wait_until_whole()
        advance()
        assert cluster_versions(cluster, binary) == {1}

        restart_with(cluster, last, binary)
        wait_until(lambda: cluster_versions(cluster, binary) == {2}, "protocol version 2", interval_s=0.05)

    check_no_errors(*(scratch / f"node-{node_id}.log" for node_id in NODE_IDS))


def test_a_cluster_with_acls_takes_its_secret_in_the_restarts_that_upgrade_it(
    unstarted_cluster: Cluster, old_binary: Path, binary: Path, scratch: Path, topic: str
) -> None:
    cluster, secret = unstarted_cluster, scratch / "cluster.secret"
    secret.write_text(os.urandom(32).hex())
    for node in cluster.nodes.values():
        node.binary = old_binary
    cluster.found("--acls", "--superuser", "ANONYMOUS", "--cluster-plaintext")
    admin.create_topic(cluster.bootstrap, topic)
    cluster.wait_until_whole(topic)

    for node_id in NODE_IDS:
        restart_with(cluster, node_id, binary, "--cluster-secret-file", str(secret))

    logs = [scratch / f"node-{node_id}.log" for node_id in NODE_IDS]
    closed = "the cluster port now admits only nodes with --cluster-secret-file"
    wait_until(lambda: all(closed in log.read_text() for log in logs), "the ports to close", interval_s=0.05)
    cluster.wait_until_whole(topic)
    check_no_errors(*logs)


def test_an_old_node_can_join_only_until_every_node_has_been_upgraded(
    unstarted_cluster: Cluster, old_binary: Path, binary: Path, scratch: Path, topic: str
) -> None:
    cluster = unstarted_cluster
    # Node 1 founds the cluster, and so chooses its version.
    for node_id in (1, 3):
        cluster.nodes[node_id].binary = old_binary
    cluster.found()
    admin.create_topic(cluster.bootstrap, topic)
    cluster.wait_until_whole(topic)
    restart_with(cluster, 1, binary)

    wipe(cluster.nodes[2])
    cluster.nodes[2].binary = old_binary
    cluster.start(2)
    cluster.wait_until_whole(topic)
    assert cluster_versions(cluster, binary) == {1}

    for node_id in (2, 3):
        restart_with(cluster, node_id, binary)
    wait_until(lambda: cluster_versions(cluster, binary) == {2}, "protocol version 2", interval_s=0.05)

    wipe(cluster.nodes[3])
    cluster.nodes[3].binary = old_binary
    cluster.launch(3)
    refusal = "it speaks protocol version 1, but this node and its cluster need version 2; upgrade Raudal on that node"
    wait_until(lambda: refusal in (scratch / "node-1.log").read_text(), "the refusal", interval_s=0.05)
    cluster.wait_for(lambda view: view.live == {1, 2}, "the others to go on without the old node", asking=(1, 2))

    restart_with(cluster, 3, binary)


@pytest.mark.parametrize("end", [Node.stop, Node.kill], ids=["sigterm", "sigkill"])
def test_an_old_directory_opens_whole_and_then_refuses_the_old_release(
    old_binary: Path, binary: Path, scratch: Path, end: Callable[[Node], None]
) -> None:
    log_path, topic, idle_offsets = scratch / "node.log", "left-open", [3, 5, 7, 11]
    with log_path.open("ab") as log, closing(Node(old_binary, scratch / "data", log=log)) as node:
        node.start(*NODE_FLAGS)
        admin.create_topic(node.bootstrap, topic)
        producer = transactional_producer(node.bootstrap, topic)

        with load(node.bootstrap, scratch) as advance:
            commit(node.bootstrap, "idle", RECORDS, idle_offsets)
            begin_and_write(producer, topic, PARTITIONS, b"aborted")
            producer.abort_transaction(DEADLINE_S)
            begin_and_write(producer, topic, PARTITIONS, b"committed")
            producer.commit_transaction(DEADLINE_S)
            begin_and_write(producer, topic, PARTITIONS, b"open")
            # By now each partition has also rolled a segment.
            advance()
            advance()

            end(node)
            assert "raudal.format=1" in (node.data_dir / "meta.properties").read_text().splitlines()
            node.binary = binary
            node.start(*NODE_FLAGS)

        assert committed_offsets(node.bootstrap, "idle", scratch) == idle_offsets
        check_values(node.bootstrap, topic, PARTITIONS, [b"aborted", b"committed", b"open"], "read_uncommitted")
        check_values(node.bootstrap, topic, PARTITIONS, [b"committed"])
        producer.commit_transaction(DEADLINE_S)
        check_values(node.bootstrap, topic, PARTITIONS, [b"committed", b"open"])
    check_no_errors(log_path)

    assert "raudal.format=2" in (node.data_dir / "meta.properties").read_text().splitlines()
    serve = [old_binary, "serve", "--data-dir", node.data_dir, "--listen", "127.0.0.1:0", "--http", "off"]
    refusal = subprocess.run(serve, stderr=subprocess.PIPE, text=True, timeout=DEADLINE_S, check=False)
    assert refusal.returncode == 1
    assert "has data format 2, and this release reads only format 1" in refusal.stderr
