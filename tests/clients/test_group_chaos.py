"""A group stays correct while its members come, go and are killed, and while the node is killed.

The seed fixes the faults, their victims and the records. How they interleave with a rebalance is up to the clock.
For a longer run: `scripts/test-clients -k chaos --chaos-rounds 10 --chaos-seed 7`.
"""

import random
from contextlib import closing
from pathlib import Path

import pytest

from harness.builds import Command
from harness.feed import Feed
from harness.group import CONSUMER, COOPERATIVE, EAGER, QUICK_REBALANCES, Group
from harness.journal import records_between
from harness.node import Node

PARTITIONS = 8
SESSION_MS = 2000
NODE_FLAGS = (
    *QUICK_REBALANCES,
    *("--set", f"group.min.session.timeout.ms={SESSION_MS}"),
    *("--set", f"group.consumer.session.timeout.ms={SESSION_MS}"),
)
CLASSIC_SESSION = f"session.timeout.ms={SESSION_MS}"
# The journal must hold every commit.
MEMBER_SETTINGS = ("enable.auto.commit=false", "reconnect.backoff.max.ms=100", "retry.backoff.max.ms=100")
# A round adds as many members as it removes, and at least one is always running.
FAULTS = ("join", "join", "leave", "kill member", "kill node", "kill node")
FIRST_MEMBERS = 3


class Chaos:
    def __init__(self, node: Node, group: Group, member: Command, settings: tuple[str, ...], seed: int) -> None:
        self.feed = Feed(node.bootstrap, group.topic, PARTITIONS)
        self._node = node
        self._group = group
        self._member = member
        self._settings = (*settings, *MEMBER_SETTINGS)
        self._rng = random.Random(seed)

    def join(self) -> None:
        self._group.join(self._member, *self._settings)

    def run_round(self) -> None:
        for fault in self._rng.sample(FAULTS, len(FAULTS)):
            # Leaving some partitions idle keeps a later commit from covering up a lost one.
            self.feed.append(self._rng.sample(range(PARTITIONS), PARTITIONS // 2))
            self._inflict(fault)
            # Otherwise the next fault hits a group that is still dealing with this one.
            if self._rng.random() < 0.5:
                self._group.wait_for_balance(self.feed.ends)
                self._group.wait_for_reads(self.feed.ends)

    def _inflict(self, fault: str) -> None:
        victim = self._rng.choice(self._group.members)
        print(f"{fault}, with members {self._group.members} and victim {victim}")
        match fault:
            case "join":
                self.join()
            case "leave":
                self._group.leave(victim)
            case "kill member":
                self._group.kill(victim)
            case "kill node":
                self._restart_node()

    def _restart_node(self) -> None:
        self._node.kill()
        acknowledged = self._group.journal.acknowledged()
        # A change in the number of shards also moves the coordinator.
        self._node.start(*NODE_FLAGS, shards=self._rng.choice([1, 2]))
        committed = self._group.committed()
        lost = {name: offset for name, offset in acknowledged.items() if committed.get(name, 0) < offset}
        assert not lost, f"the node came back with {committed}"


# Every wait has its own deadline, and the number of rounds has no limit.
@pytest.mark.timeout(0)
@pytest.mark.parametrize(
    "settings",
    [(*EAGER, CLASSIC_SESSION), (*COOPERATIVE, CLASSIC_SESSION), CONSUMER],
    ids=["eager", "cooperative", "consumer"],
)
def test_no_partition_has_two_owners_and_no_record_or_commit_is_lost(
    unstarted_node: Node, java_member: Command, scratch: Path, settings: tuple[str, ...], pytestconfig: pytest.Config
) -> None:
    node = unstarted_node
    node.start(*NODE_FLAGS)

    with closing(Group(node.bootstrap, "survivors", "events", scratch)) as group:
        chaos = Chaos(node, group, java_member, settings, pytestconfig.getoption("--chaos-seed"))
        for _ in range(FIRST_MEMBERS):
            chaos.join()
        group.wait_for_balance(chaos.feed.append())
        for _ in range(pytestconfig.getoption("--chaos-rounds")):
            chaos.run_round()
        group.wait_for_balance(chaos.feed.ends)
        group.settle(ends := chaos.feed.append())

        group.journal.check_single_owners()
        group.journal.check_resumptions()
        assert set(group.journal.reads()) == set(records_between({}, ends))
        assert group.committed() == ends
