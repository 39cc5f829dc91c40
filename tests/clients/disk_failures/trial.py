"""Breaks the second disk of node 1 while three producers run, and reads back all that they had acknowledged.

One topic is replicated on all nodes. The other two have a single replica, one on each of node 1's disks.
"""

import errno
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path
from typing import NamedTuple
from urllib.request import urlopen

from harness import admin, audit
from harness.cluster import Cluster
from harness.disk import Disk
from harness.load import LiveProducer, Workload
from harness.waiting import DEADLINE_S, wait_until

WORKLOAD = Workload(records_per_s=200, pause_s=0.01)
PARTITIONS = 6
DISK_TIMEOUT_MS = 15_000
"""Long enough for a busy machine to show progress on the good disk while the other one merely hangs."""


class Load(NamedTuple):
    replicated_topic: str
    replicated: LiveProducer
    on_good_disk: LiveProducer


class Trial:
    def __init__(self, binary: Path, directory: Path) -> None:
        self._cleanup = ExitStack()
        self._cluster = Cluster(binary, directory)
        self._node = self._cluster.nodes[1]
        self._good = Disk(directory / "good.img", self._node.data_dir)
        self._bad = Disk(directory / "bad.img", directory / "node-1-second")
        self._topic_numbers = count()
        self._topics_on_good_disk: list[str] = []

    def start(self, flags: Sequence[str]) -> None:
        for disk in (self._good, self._bad):
            disk.format().mount()
            self._cleanup.callback(disk.unmount)
        self._cleanup.enter_context(closing(self._cluster))
        self._cluster.own_flags[1] = ("--data-dir", str(self._bad.mount_point))
        self._cluster.found("--set", f"raudal.disk.timeout.ms={DISK_TIMEOUT_MS}", *flags)
        # After a fault the first disk has most of the replicas, and gets no new one.
        self._topics_on_good_disk = [self._sole_replica_on(self._good) for _ in FAULTS]

    def close(self) -> None:
        self._cleanup.close()

    def run(self, fault: str) -> int:
        """Injects one fault and mends it. Returns the number of records that were acknowledged and read back."""
        bootstrap = self._cluster.bootstrap
        admin.create_topic(bootstrap, fault, PARTITIONS)
        self._cluster.wait_until_whole(fault)
        assert self._replicas_on(self._bad, fault), "no replica was placed on the second disk"
        topics = {fault: PARTITIONS, self._topics_on_good_disk.pop(): 1, self._sole_replica_on(self._bad): 1}
        with ExitStack() as running:
            producers = [running.enter_context(LiveProducer(bootstrap, *topic, WORKLOAD)) for topic in topics.items()]
            for producer in producers:
                producer.advance(200)
            FAULTS[fault](self, Load(fault, *producers[:2]))
            for producer in producers:
                producer.advance(200)
        self._cluster.wait_until_whole()
        for topic, producer in zip(topics, producers, strict=True):
            audit.check_records(bootstrap, topic, producer.counts, WORKLOAD)
        # Node 1 now has all of these replicas on its first disk.
        dirs = [node.data_dir for node in self._cluster.nodes.values()]
        audit.check_growing_replicas(dirs, fault, producers[0].counts)
        return sum(sum(producer.counts) for producer in producers)

    def fail(self, load: Load) -> None:
        """The disk returns errors. The node is then restarted without it, and again with it."""
        self._bad.fail()
        self._wait_until_rebuilt(load)
        self._node.kill()
        self._bad.unmount()
        self._cluster.start(1)
        assert self._is_bad_disk_offline()
        assert not any(self._bad.mount_point.iterdir()), "the node has written to the bare mount point"
        load.on_good_disk.advance(200)
        self._node.stop()
        self._bad.mount()
        self._cluster.start(1)

    def hang(self, load: Load) -> None:
        """The disk finishes no write, until after the node has given it up."""
        with self._bad.frozen():
            load.on_good_disk.advance(1000)
            assert not self._is_bad_disk_offline(), "the good disk went on only after the other was given up"
            self._wait_until_rebuilt(load)
        self._node.stop()
        self._cluster.start(1)

    def fill_nearly(self, load: Load) -> None:
        """Another program takes all but a little of the disk, so the node can still close its logs and move them."""
        self._fill(load, left_bytes=100 << 20)

    def fill_wholly(self, load: Load) -> None:
        self._fill(load, left_bytes=0)

    def _fill(self, load: Load, left_bytes: int) -> None:
        filler = self._bad.mount_point / "filler"

        def has_moved_while_full() -> bool:
            # Each replica that leaves frees some space, which the other program takes too.
            space = os.statvfs(self._bad.mount_point)
            # Root may also use the blocks that are not counted as available.
            free_bytes = (space.f_bavail if left_bytes else space.f_bfree) * space.f_frsize
            with filler.open("ab") as file:
                try:
                    os.posix_fallocate(file.fileno(), file.tell(), max(free_bytes - left_bytes, 1))
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise
            return not self._replicas_on(self._bad, load.replicated_topic)

        wait_until(has_moved_while_full, "the replicas to leave the full disk", interval_s=0.2)
        self._check_progress(load)
        assert not self._is_bad_disk_offline()
        filler.unlink()
        wait_until(lambda: self._metric("raudal_data_dir_free_bytes") > 1 << 30, "the space to be seen", 0.1)

    def _wait_until_rebuilt(self, load: Load) -> None:
        wait_until(self._is_bad_disk_offline, "the disk to be taken offline", interval_s=0.1)
        topic = load.replicated_topic
        wait_until(lambda: self._replicas_on(self._good, topic) == PARTITIONS, "the replicas to be rebuilt", 0.1)
        self._check_progress(load)

    def _check_progress(self, load: Load) -> None:
        topic = load.replicated_topic
        self._cluster.wait_for(lambda view: all(len(it.in_sync) == 3 for it in view.topics[topic]), "full ISRs")
        load.replicated.advance(200)
        load.on_good_disk.advance(200)

    def _sole_replica_on(self, disk: Disk) -> str:
        """Creates topics with one replica on node 1 until one lands on `disk`, and returns its name."""
        for _ in range(30):
            topic = f"sole{next(self._topic_numbers)}"
            admin.create_placed_topic(self._cluster.bootstrap, topic, [1])
            self._cluster.wait_until_whole(topic)
            if self._replicas_on(disk, topic):
                return topic
        raise AssertionError(f"no replica was placed on {disk.mount_point}")

    @staticmethod
    def _replicas_on(disk: Disk, topic: str) -> int:
        return sum((disk.mount_point / f"{topic}-{index}").exists() for index in range(PARTITIONS))

    def _is_bad_disk_offline(self) -> bool:
        return self._metric("raudal_data_dir_offline") == 1

    def _metric(self, name: str) -> float:
        """Returns one of node 1's metrics about its second disk."""
        with urlopen(f"http://{self._node.http}/metrics", timeout=DEADLINE_S) as response:
            lines = response.read().decode().splitlines()
        (value,) = (line.split()[-1] for line in lines if line.startswith(f'{name}{{dir="{self._bad.mount_point}"'))
        return float(value)


FAULTS: dict[str, Callable[[Trial, Load], None]] = {
    "failed": Trial.fail,
    "hung": Trial.hang,
    "nearly-full": Trial.fill_nearly,
    "full": Trial.fill_wholly,
}
