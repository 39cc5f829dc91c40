"""Records the system calls of a node's shards."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.node import Node
from harness.waiting import wait_until

WRITES = ("write", "writev", "pwrite64", "pwritev", "pwritev2")
TRANSFERS = ("sendfile", "splice")


@dataclass(frozen=True)
class Call:
    thread: str
    """The shard's name, or empty for any other thread."""
    name: str
    arguments: str
    """The call's arguments, with the path of each file descriptor."""
    result: int


@contextmanager
def traced(node: Node, trace_dir: Path, *flags: str, shards: int = 2) -> Iterator[list[Call]]:
    """Runs the node for the length of the block. After it, the list holds the calls that succeeded."""
    calls: list[Call] = []
    wrapper = [
        "strace",
        "--daemonize",
        "--follow-forks",
        "--output-separately",
        "--decode-fds=path",
        "--string-limit=0",
        f"--trace={','.join(['io_uring_enter', *WRITES, *TRANSFERS])}",
        f"--output={trace_dir}/trace",
    ]
    node.start(*flags, shards=shards, wrapper=wrapper)
    yield calls

    names = {thread_id: name for name, ids in node.shard_threads().items() for thread_id in ids}
    main_trace = trace_dir / f"trace.{node.pid}"
    node.stop()
    # The main thread's exit is reported after all the others'.
    wait_until(lambda: "+++ exited" in main_trace.read_text(), "strace to finish")
    for trace in trace_dir.glob("trace.*"):
        thread = names.get(int(trace.suffix[1:]), "")
        for name, arguments, result in re.findall(r"^(\w+)\((.*)\) += (\d+)$", trace.read_text(), re.MULTILINE):
            calls.append(Call(thread, name, arguments, int(result)))


def log_bytes(calls: list[Call], names: tuple[str, ...], topic: str) -> int:
    """Returns how many bytes the named calls moved into or out of the topic's .log files."""
    log = re.compile(rf"/{re.escape(topic)}-\d+/\d{{20}}\.log>")
    return sum(call.result for call in calls if call.name in names and log.search(call.arguments))
