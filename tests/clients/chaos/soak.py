"""A long trial with every feature at work, in which memory, descriptors and disk must stay flat."""

import os
import re
import statistics
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from chaos.damage import DAMAGING_FAULTS
from chaos.extra_clients import Accounts, Churn
from chaos.plan import Fault, Round
from chaos.trial import NODE_FLAGS, PARTITIONS, TOPIC, WORKLOAD, Trial
from harness import admin
from harness.group import QUICK_REBALANCES
from harness.segments import batches_in, log_files

SURVIVOR = 1
"""The node that is paused instead of restarted, because a restart would hide a leak."""
MIB = 1 << 20
SETTINGS = (
    *("log.retention.check.interval.ms=1000", "log.cleaner.backoff.ms=1000", "log.cleaner.delete.retention.ms=10000"),
    *(f"offsets.topic.segment.bytes={MIB}", f"transaction.state.log.segment.bytes={MIB}"),
    *("transaction.state.log.num.partitions=3", "auto.create.topics.enable=false", "raudal.preallocate.bytes=0"),
)
GROWTH = 1.25
"""The largest allowed ratio of a gauge's mean in the last quarter of the run to its mean in the second quarter."""


class Soak(Trial):
    def run_for(self, minutes: float, rounds: Iterator[Round], flags: Iterable[str]) -> None:
        cluster, bootstrap = self._cluster, self._cluster.bootstrap
        cluster.found(*NODE_FLAGS, *QUICK_REBALANCES, *(f"--set={setting}" for setting in SETTINGS), *flags)
        admin.create_topic(bootstrap, TOPIC, PARTITIONS, admin.SMALLEST_SEGMENTS | {"retention.bytes": str(2 * MIB)})
        admin.create_topic(bootstrap, "accounts", 2, admin.SMALLEST_SEGMENTS | {"cleanup.policy": "compact"})
        cluster.wait_until_whole(TOPIC, "accounts")

        accounts, churn = Accounts(bootstrap, "accounts", 2, WORKLOAD), Churn(bootstrap, "churn", 1, WORKLOAD)
        end, samples = time.monotonic() + 60 * minutes, []
        with self._consumer:
            with self._producer, accounts, churn:
                while time.monotonic() < end:
                    self._play(len(samples) + 1, next(rounds))
                    accounts.wait_for([accounts.counts[0] + 1, 0])
                    churn.wait_for([churn.counts[0] + 1])
                    samples.append(self._gauges())
            self._consumer.wait_for(self._producer.counts)

        accounts.audit()
        cluster.wait_until_whole(TOPIC)
        for node in cluster.nodes.values():
            node.stop()
        self._check_tails()
        print(
            f"{sum(self._producer.counts)} records were read once and in order, {accounts.counts[0]} transactions "
            f"are whole, and {churn.counts[0]} topics and groups came and went, through {len(samples)} faults."
        )
        _check_flat(samples)

    def _inflicted(self, fault: Fault, victim: int, peer: int, witness: int) -> AbstractContextManager[None]:
        # The directories that a repair leaves behind would look like a leak of disk space.
        fault = Fault.KILL if fault in DAMAGING_FAULTS else fault
        is_spared = victim == SURVIVOR and fault in (Fault.KILL, Fault.WIPE)
        return super()._inflicted(Fault.PAUSE if is_spared else fault, victim, peer, witness)

    def _check_before_wipe(self, acknowledged: list[int]) -> None:
        """Does nothing, because each replica applies retention at its own pace, so their files differ."""

    def _check_tails(self) -> None:
        for partition, end in enumerate(self._producer.counts):
            replicas = [batches_in(*log_files(data_dir, TOPIC, partition)) for data_dir in self._data_dirs]
            shared = min(map(len, replicas))
            assert replicas[0][-1].last_offset + 1 == end, f"{TOPIC}-{partition} does not end at {end}"
            assert all(replica[-shared:] == replicas[0][-shared:] for replica in replicas), f"{TOPIC}-{partition}"

    def _gauges(self) -> dict[str, float]:
        node = self._cluster.nodes[SURVIVOR]
        process = Path(f"/proc/{node.pid}")
        memory_kib = int(re.findall(r"RssAnon:\s+(\d+)", (process / "status").read_text())[0])
        disk_bytes = 0
        for directory, _, names in os.walk(node.data_dir):
            for name in names:
                with suppress(FileNotFoundError):
                    disk_bytes += Path(directory, name).stat().st_blocks * 512
        descriptors = len([*(process / "fd").iterdir()])
        return {"memory, MiB": memory_kib / 1024, "descriptors": descriptors, "disk, MiB": disk_bytes / MIB}


def _check_flat(samples: list[dict[str, float]]) -> None:
    """Checks that no gauge has grown.

    The first quarter is left out, since the logs and caches are still filling then.
    """
    assert len(samples) >= 4, "the soak was too short to judge growth"
    grown = []
    for gauge in samples[0]:
        values = [sample[gauge] for sample in samples]
        means = [statistics.mean(values[part * len(values) // 4 : (part + 1) * len(values) // 4]) for part in range(4)]
        print(f"Node {SURVIVOR}'s {gauge}, by quarter:", *(f"{mean:.1f}" for mean in means))
        grown += [gauge] if means[3] > GROWTH * means[1] else []
    assert not grown, f"these have grown: {grown}"
