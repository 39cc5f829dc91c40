"""Runs three nodes of either broker on loopback."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from . import host
from .brokers import Broker, Kafka, Raudal
from .options import Options

NODES = (1, 2, 3)


def client_port(options: Options, node: int) -> int:
    """Returns a node's client port, spaced as in scripts/kafka. The port after it is for traffic between nodes."""
    return options.port + 10 + 10 * node


class RaudalNode(Raudal):
    def __init__(self, options: Options, node: int, flags: list[str]) -> None:
        peers = ",".join(f"{peer}@127.0.0.1:{client_port(options, peer) + 1}" for peer in NODES)
        super().__init__(options, ["--node-id", str(node), "--peers", peers, "--http", "off", *flags])
        self.port = client_port(options, node)

    def start(self, cpus: list[int] | None = None) -> float:
        """Starts the node, and waits until it has joined the cluster."""
        self.log.write_text("")
        launched_s = super().start(cpus)
        host.wait_until(lambda: self.pid > 0 and " ready\n" in self.log.read_text(), "a node to join")
        return launched_s


class KafkaNode(Kafka):
    def __init__(self, options: Options, node: int, settings: list[str]) -> None:
        super().__init__(options, client_port(options, node), settings)
        self.first_port = client_port(options, NODES[0])
        self.environment |= {"NODE": str(node), "NODES": str(len(NODES))}


class Cluster(contextlib.ExitStack):
    """Leaving the `with` block ends the nodes and deletes their directories."""

    def __init__(self, nodes: list[Broker]) -> None:
        super().__init__()
        self.nodes = [self.enter_context(node) for node in nodes]

    def start_missing(self, cpus: list[int]) -> None:
        """Starts the stopped nodes in parallel, because none becomes ready before a majority runs."""
        with ThreadPoolExecutor(len(self.nodes)) as pool:
            list(pool.map(lambda node: node.start(cpus), (node for node in self.nodes if not node.is_running)))

    def pin(self, cpus: list[int]) -> None:
        for node in self.nodes:
            host.pin(node.pid, cpus)
