"""Runs a cluster of three nodes, and reads its state from their metadata. Node N logs to `node-N.log`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from harness.node import PORTS_PER_NODE, Node
from harness.ports import free_ports
from harness.relay import Relay
from harness.waiting import wait_until

NODE_IDS = (1, 2, 3)


def node_of(broker_id: int) -> int:
    return broker_id % 1000


class Host(NamedTuple):
    address: str = "127.0.0.1"
    wrapper: Sequence[str] = ()
    """The prefix that runs a command in the node's environment."""


LOOPBACK = dict.fromkeys(NODE_IDS, Host())


class Partition(NamedTuple):
    """A partition's state, with node ids in place of broker ids."""

    leader: int | None
    replicas: list[int]
    in_sync: set[int]


class View(NamedTuple):
    """One node's metadata, with node ids in place of broker ids."""

    controller: int
    live: set[int]
    topics: dict[str, list[Partition]]

    @property
    def is_fully_replicated(self) -> bool:
        partitions = (partition for topic in self.topics.values() for partition in topic)
        return all(partition.leader and partition.in_sync == set(partition.replicas) for partition in partitions)

    @property
    def is_whole(self) -> bool:
        return self.live == set(NODE_IDS) and self.controller in NODE_IDS and self.is_fully_replicated

    def leaders(self, topic: str) -> list[int | None]:
        return [partition.leader for partition in self.topics[topic]]


class Cluster:
    def __init__(self, binary: Path, directory: Path, hosts: Mapping[int, Host] = LOOPBACK) -> None:
        self.nodes: dict[int, Node] = {}
        self.own_flags: dict[int, Sequence[str]] = {}
        """The extra flags that each node gets at its next start, besides those that all nodes get."""
        self._hosts = hosts
        self._cleanup = ExitStack()
        ports = iter(free_ports(len(NODE_IDS) * (1 + PORTS_PER_NODE)))
        for node_id in NODE_IDS:
            log = self._cleanup.enter_context((directory / f"node-{node_id}.log").open("ab"))
            node_ports = [next(ports) for _ in range(PORTS_PER_NODE)]
            self.nodes[node_id] = Node(binary, directory / f"node-{node_id}", hosts[node_id].address, node_ports, log)
            self._cleanup.callback(_end, self.nodes[node_id])
        self._cluster_ports = {node_id: (hosts[node_id].address, next(ports)) for node_id in NODE_IDS}
        self._relays: dict[tuple[int, int], Relay] = {}
        self._flags: list[str] = []
        self.bootstrap = ",".join(node.bootstrap for node in self.nodes.values())

    def found(self, *flags: str) -> None:
        """Starts the nodes for the first time. Each later start has the same flags."""
        self._flags += flags
        self.start(*NODE_IDS)
        self.wait_until_whole()

    def add_relays(self) -> None:
        """Lets `cut_off` work on the nodes that start after this."""
        for source, target in permutations(NODE_IDS, 2):
            self._relays[source, target] = self._cleanup.enter_context(closing(Relay(self._cluster_ports[target])))

    def cut_off(self, node_id: int) -> None:
        """Cuts a node off from the other nodes for good, but not from its clients."""
        for ends, relay in self._relays.items():
            if node_id in ends:
                relay.cut()

    def _peers_of(self, node_id: int) -> str:
        addresses = {peer: f"{host}:{port}" for peer, (host, port) in self._cluster_ports.items()}
        addresses |= {target: relay.address for (source, target), relay in self._relays.items() if source == node_id}
        return ",".join(f"{peer}@{address}" for peer, address in addresses.items())

    def launch(self, node_id: int) -> None:
        """Starts a node without waiting until it is ready."""
        peers = self._peers_of(node_id)
        flags = ("--node-id", str(node_id), "--peers", peers, *self._flags, *self.own_flags.get(node_id, ()))
        self.nodes[node_id].start(*flags, wrapper=self._hosts[node_id].wrapper, wait=False)

    def start(self, *node_ids: int) -> None:
        for node_id in node_ids:
            self.launch(node_id)
        for node_id in node_ids:
            self.nodes[node_id].wait_until_ready()

    def close(self) -> None:
        """Leaves no process behind, and fails if a node had died."""
        self._cleanup.close()

    def wait_for(self, condition: Callable[[View], object], what: str, asking: Sequence[int] = ()) -> View:
        """Waits until the nodes that are asked, by default all that run, have one view and it meets the condition."""
        views: list[View | None] = []

        def holds() -> bool:
            running = [node_id for node_id, node in self.nodes.items() if node.is_started]
            views.clear()
            for node_id in asking or running:
                views.append(view := _view(self.nodes[node_id]))
                if view is None or view != views[0] or not condition(view):
                    return False
            return True

        try:
            wait_until(holds, what, interval_s=0.05)
        except TimeoutError as timeout:
            timeout.add_note(f"The last answers: {views}")
            raise
        return views[0]

    def wait_until_whole(self, *topics: str) -> View:
        """Waits until every node is live and knows these topics, and every replica is in the ISR."""
        return self.wait_for(
            lambda view: view.is_whole and view.topics.keys() >= set(topics), "every replica to be in sync"
        )


def _end(node: Node) -> None:
    if node.is_started:
        node.kill()


def _view(node: Node) -> View | None:
    # Use a new client, which knows no other broker and so must ask this one.
    client = AdminClient({"bootstrap.servers": node.bootstrap, "log_level": 2})
    try:
        metadata = client.list_topics(timeout=1)
    except KafkaException:
        return None
    topics = {
        name: [
            Partition(
                node_of(partition.leader) if partition.leader >= 0 else None,
                [*map(node_of, partition.replicas)],
                {*map(node_of, partition.isrs)},
            )
            for _, partition in sorted(topic.partitions.items())
        ]
        for name, topic in metadata.topics.items()
    }
    return View(metadata.controller_id, {*map(node_of, metadata.brokers)}, topics)
