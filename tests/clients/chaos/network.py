"""A network namespace for each node, joined to the clients' by a router that can drop packets.

The router drops them without a word, as a broken switch does, so that both ends have only their timeouts to go by.
"""

import os
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from harness.cluster import NODE_IDS, Host
from harness.commands import run

CLIENTS = 0
"""The id that stands for this process's namespace, where a node id is expected."""


class Network:
    def __init__(self) -> None:
        if os.getpid() != 1 or run("ip", "link", "show", "up"):
            raise SystemExit("chaos: this needs namespaces of its own; run scripts/chaos")
        self._holders = ExitStack()
        self._router = _entering(self._new_namespace())
        run(*self._router, "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
        self._attach(CLIENTS, os.getpid())
        self.hosts = {node_id: self._attach(node_id, self._new_namespace()) for node_id in NODE_IDS}

    def close(self) -> None:
        self._holders.close()

    @contextmanager
    def cut(self, end: int, others: Iterable[int]) -> Iterator[None]:
        """Drops all that passes between `end` and each of the others, in both directions."""
        paths = [path for other in others for path in ((end, other), (other, end))]
        rules = [f"from {_address(source)} to {_address(target)} blackhole" for source, target in paths]
        _ip(self._router, *(f"rule add {rule}" for rule in rules))
        try:
            yield
        finally:
            _ip(self._router, *(f"rule delete {rule}" for rule in rules))

    def _new_namespace(self) -> int:
        """Creates a network namespace, and returns the id of a process that keeps it alive until its stdin ends."""
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        holder = self._holders.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout.readline(), "could not make a network namespace"
        return holder.pid

    def _attach(self, end: int, pid: int) -> Host:
        gateway = f"10.0.{end}.1"
        _ip(
            self._router,
            f"link add name port{end} type veth peer name uplink netns {pid}",
            f"address add {gateway}/24 dev port{end}",
            f"link set port{end} up",
        )
        _ip(
            _entering(pid),
            f"address add {_address(end)}/24 dev uplink",
            "link set lo up",
            "link set uplink up",
            f"route add default via {gateway}",
        )
        return Host(_address(end), _entering(pid))


def _address(end: int) -> str:
    return f"10.0.{end}.2"


def _entering(pid: int) -> Sequence[str]:
    return ("nsenter", f"--net=/proc/{pid}/ns/net")


def _ip(wrapper: Sequence[str], *commands: str) -> None:
    run(*wrapper, "ip", "-batch", "-", stdin="\n".join([*commands, ""]).encode())
