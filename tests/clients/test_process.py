"""What the kernel sees of a node: pinned threads, ring appends, zero-copy fetches and no need for root."""

import os
import pwd
import re
import shutil
from pathlib import Path
from urllib.request import urlopen

import pytest

from harness.client import Client, round_trip
from harness.node import PARTITIONS, Node
from harness.records import sample_records
from harness.segments import log_files
from harness.strace import TRANSFERS, WRITES, log_bytes, traced
from harness.waiting import DEADLINE_S

SHARDS = {"shard-0", "shard-1"}
TAIL_BYTES = 256 << 10


def stored_bytes(node: Node, topic: str) -> int:
    logs = [log for partition in range(PARTITIONS) for log in log_files(node.data_dir, topic, partition)]
    assert logs
    return sum(log.stat().st_size for log in logs)


def test_each_shard_is_pinned_to_a_core_of_its_own(node: Node) -> None:
    cores = {name: set().union(*map(os.sched_getaffinity, ids)) for name, ids in node.shard_threads().items()}

    assert {name: len(allowed) for name, allowed in cores.items()} == dict.fromkeys(SHARDS, 1)
    assert len(set().union(*cores.values())) == min(len(SHARDS), len(os.sched_getaffinity(0)))


@pytest.mark.usefixtures("io_uring")
def test_appends_are_submitted_to_io_uring_and_never_written_directly(
    unstarted_node: Node, scratch: Path, confluent: Client, topic: str
) -> None:
    with traced(unstarted_node, scratch) as calls:
        round_trip(confluent, unstarted_node.bootstrap, topic, "none", sample_records(2000))

    assert stored_bytes(unstarted_node, topic) > 0
    assert log_bytes(calls, WRITES, topic) == 0
    assert {call.thread for call in calls if call.name == "io_uring_enter" and call.result > 0} >= SHARDS


def test_io_threads_make_every_append_and_sync_every_journal_write(
    unstarted_node: Node, scratch: Path, confluent: Client, topic: str
) -> None:
    with traced(unstarted_node, scratch, "--io", "threads") as calls:
        # More records would form batches that are large enough to bypass the journal.
        round_trip(confluent, unstarted_node.bootstrap, topic, "none", sample_records(100))

    other_calls = [call for call in calls if call.thread not in SHARDS]
    assert log_bytes(other_calls, WRITES, topic) == stored_bytes(unstarted_node, topic)
    journal_writes = [call for call in calls if call.name in WRITES and ".journal>" in call.arguments]
    assert {(call.thread, call.arguments.split()[-1]) for call in journal_writes} == {("", "RWF_DSYNC")}
    assert "io_uring_enter" not in {call.name for call in calls}


def test_inline_appends_are_written_directly_by_the_shards(
    unstarted_node: Node, scratch: Path, confluent: Client, topic: str
) -> None:
    with traced(unstarted_node, scratch, "--append-io", "inline") as calls:
        round_trip(confluent, unstarted_node.bootstrap, topic, "none", sample_records(2000))

    shard_calls = [call for call in calls if call.thread in SHARDS]
    assert log_bytes(shard_calls, WRITES, topic) == stored_bytes(unstarted_node, topic)


def test_large_fetches_leave_by_sendfile(unstarted_node: Node, scratch: Path, confluent: Client, topic: str) -> None:
    with traced(unstarted_node, scratch) as calls:
        round_trip(confluent, unstarted_node.bootstrap, topic, "none", sample_records(20_000))

    # The end of a partition may still be in memory, and is then copied.
    assert log_bytes(calls, TRANSFERS, topic) > 0.9 * stored_bytes(unstarted_node, topic) - PARTITIONS * TAIL_BYTES > 0


def test_cached_bytes_do_not_count_as_cold_on_overlayfs(
    unstarted_node: Node, scratch: Path, confluent: Client, topic: str
) -> None:
    node, layers = unstarted_node, scratch / "layers"
    layers.mkdir()
    node.data_dir.mkdir()
    mount = (
        'mount -t tmpfs tmpfs "$0" && cd "$0" && mkdir lower upper work'
        ' && mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay "$1" && shift && exec "$@"'
    )
    node.start(wrapper=["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(layers), str(node.data_dir)])

    round_trip(confluent, node.bootstrap, topic, "none", sample_records(20_000))

    with urlopen(f"http://{node.http}/metrics", timeout=DEADLINE_S) as response:
        metrics = response.read().decode()
    assert re.search(r"^raudal_zero_copy_bytes_total\S* [1-9]", metrics, re.MULTILINE)
    assert set(re.findall(r"^raudal_cold_read_bytes_total\S* (\d+)", metrics, re.MULTILINE)) == {"0"}


def test_a_node_serves_without_root(unstarted_node: Node, scratch: Path, confluent: Client, topic: str) -> None:
    node = unstarted_node
    user = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
    if user:
        os.chown(scratch, user.pw_uid, user.pw_gid)
        # The build directory may be closed to other users.
        node.binary = Path(shutil.copy(node.binary, scratch))
        node.binary.chmod(0o755)
    node.start(user=user)

    round_trip(confluent, node.bootstrap, topic, "none", sample_records(2000))

    assert log_files(node.data_dir, topic, 0)[0].stat().st_uid != 0
