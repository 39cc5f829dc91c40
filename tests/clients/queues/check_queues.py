"""Kafka's own tools for share groups work against a node, and so do the commands and the worker of docs/queues.md."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from harness import admin
from harness.commands import kafka_tool, run
from harness.node import PARTITIONS, Node
from harness.waiting import DEADLINE_S
from harness.workers import QUICK_QUEUES, Workers

GUIDE = Path(__file__).parents[3] / "docs" / "queues.md"
JOBS = [f"job-{number}" for number in range(300)]


@pytest.fixture
def queue(unstarted_node: Node, topic: str, scratch: Path) -> Iterator[Workers]:
    """A share group that has `JOBS` to do, and no member yet."""
    node = unstarted_node
    node.start(*QUICK_QUEUES)
    admin.create_topic(node.bootstrap, topic)
    keyed = "".join(f"{job}:{job}\n" for job in JOBS)
    run(node.binary, "produce", topic, "-k", ":", "--bootstrap", node.bootstrap, stdin=keyed.encode())
    with closing(Workers(node.binary, node.bootstrap, "workers", topic, scratch)) as workers:
        workers.configure("share.delivery.count.limit=2")
        yield workers


def tool(queue: Workers, name: str, *args: str) -> str:
    report = kafka_tool(name, "--bootstrap-server", queue.bootstrap, *args)
    assert not re.search("ERROR|Error|Exception", report), report
    return report


def table(report: str) -> list[dict[str, str]]:
    lines = [line.replace(" (ID)", " ID").split() for line in report.splitlines() if line.strip()]
    header, *rows = lines[next(index for index, line in enumerate(lines) if line[0] in ("GROUP", "TOPIC")) :]
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.parametrize(
    ("flags", "deliveries", "dead_letters"), [([], 1, 0), (["--reject"], 1, len(JOBS)), (["--release"], 2, len(JOBS))]
)
def test_console_share_consumer(queue: Workers, flags: list[str], deliveries: int, dead_letters: int) -> None:
    count = str(deliveries * len(JOBS))
    report = tool(
        queue, "ConsoleShareConsumer", "--topic", queue.topic, "--group", queue.name, "--max-messages", count, *flags
    )

    assert Counter(re.findall(r"job-\d+", report)) == dict.fromkeys(JOBS, deliveries)
    queue.wait_until_drained()
    assert len(queue.dead_letters()) == dead_letters


@pytest.mark.parametrize("mode", ["auto", "sync", "async"])
def test_verifiable_share_consumer(queue: Workers, mode: str) -> None:
    report = tool(
        queue,
        "VerifiableShareConsumer",
        *("--topic", queue.topic, "--group-id", "verifiers", "--offset-reset-strategy", "earliest"),
        *("--acknowledgement-mode", mode, "--max-messages", str(len(JOBS)), "--verbose"),
    )

    events = [json.loads(line) for line in report.splitlines() if line.startswith("{")]
    assert sorted(event["value"] for event in events if event["name"] == "record_data") == sorted(JOBS)
    acknowledged = [event for event in events if event["name"] == "offsets_acknowledged"]
    assert sum(event["count"] for event in acknowledged if event["success"]) == len(JOBS), acknowledged


def test_share_consumer_performance(queue: Workers) -> None:
    report = tool(
        queue,
        "ShareConsumerPerformance",
        *("--topic", queue.topic, "--group", queue.name, "--num-records", str(len(JOBS)), "--threads", "3"),
    )

    assert report.splitlines()[-1].split(", ")[5] == str(len(JOBS)), report
    queue.wait_until_drained()


def test_share_group_command(queue: Workers) -> None:
    def command(*args: str) -> str:
        return tool(queue, "ShareGroupCommand", *args)

    named = ("--group", queue.name)
    ends = admin.end_offsets(queue.bootstrap, queue.topic)
    assert command("--list").split() == [queue.name]
    rows = table(command("--describe", *named))
    assert [(row["START-OFFSET"], int(row["LAG"])) for row in rows] == [("0", end) for end in ends]

    worker = queue.join()
    queue.wait_until_drained()
    [member] = table(command("--describe", "--members", *named))
    assert (member["CLIENT-ID"], member["#PARTITIONS"]) == (worker, str(PARTITIONS))
    assert table(command("--describe", "--state", *named))[0]["STATE"] == "Stable"
    queue.leave(worker)
    rows = table(command("--describe", *named))
    assert [(int(row["START-OFFSET"]), row["LAG"]) for row in rows] == [(end, "0") for end in ends]

    command("--reset-offsets", *named, "--topic", queue.topic, "--to-earliest", "--execute")
    assert [row["backlog"] for row in queue.partitions()] == ends
    command("--delete-offsets", *named, "--topic", queue.topic)
    assert queue.partitions() == []
    command("--delete", *named)
    assert queue.raudal("group", "list") == [[]]


def test_the_guide_leads_to_a_worker_pool_with_retries_and_dead_letters(unstarted_node: Node, scratch: Path) -> None:
    node = unstarted_node
    node.start()
    guide = GUIDE.read_text()
    [worker] = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    (scratch / "worker.py").write_text(worker.replace("127.0.0.1:9092", node.bootstrap))
    (scratch / "bin").mkdir()
    (scratch / "bin" / "raudal").symlink_to(node.binary)
    environment = os.environ | {"PATH": f"{scratch / 'bin'}:{os.environ['PATH']}", "RAUDAL_BOOTSTRAP": node.bootstrap}
    pool = Workers(node.binary, node.bootstrap, "workers", "jobs", scratch)
    outputs = []
    with ExitStack() as cleanup:
        for block in re.findall(r"```sh\n(.*?)```", guide, re.DOTALL):
            if "worker.py" in block:
                for _ in range(3):
                    process = cleanup.enter_context(subprocess.Popen([sys.executable, scratch / "worker.py"]))
                    cleanup.callback(process.kill)
                pool.wait_until(lambda: pool.raudal("group", "list") != [[]], "the first worker")
                continue
            command = ["bash", "-euo", "pipefail", "-c", block]
            outputs.append(subprocess.check_output(command, env=environment, text=True, timeout=DEADLINE_S))
            if "raudal produce" in block and len(outputs) > 2:
                pool.wait_until_drained()

    # Each block of output in the guide is what one of its commands prints, though maybe in another order.
    printed = [sorted(output.split()) for output in outputs]
    shown = [sorted(block.split()) for block in re.findall(r"```text\n(.*?)```", guide, re.DOTALL)]
    assert shown
    assert all(words in printed for words in shown), outputs
