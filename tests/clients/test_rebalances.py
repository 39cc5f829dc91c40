"""Partitions move between Java consumers only as far as each protocol and kind of member needs."""

from contextlib import closing
from pathlib import Path

import pytest

from harness.builds import Command
from harness.feed import Feed
from harness.group import CONSUMER, COOPERATIVE, EAGER, Group
from harness.journal import records_between
from harness.node import Node


@pytest.mark.parametrize("settings", [COOPERATIVE, CONSUMER], ids=["cooperative", "consumer"])
def test_a_member_gives_up_only_the_partitions_that_move_to_a_newcomer(
    feed: Feed, group: Group, java_member: Command, settings: tuple[str, ...]
) -> None:
    first = group.join(java_member, *settings)
    group.settle(feed.append())
    second = group.join(java_member, *settings)
    group.wait_for_balance(feed.ends)
    group.settle(feed.append())

    assert [event.partitions for event in group.journal.events("revoked", member=first)] == [
        group.journal.owned(second)
    ]
    assert group.journal.reads() == records_between({}, feed.ends)


@pytest.mark.parametrize("settings", [EAGER, CONSUMER], ids=["classic", "consumer"])
def test_a_static_member_restarts_without_a_rebalance(
    feed: Feed, group: Group, java_member: Command, settings: tuple[str, ...]
) -> None:
    journal = group.journal
    # The first to join leads a classic group, and a leader's return is the harder case.
    leaver = group.join(java_member, *settings, "group.instance.id=leaver")
    group.settle(feed.append())
    stayer = group.join(java_member, *settings, "group.instance.id=stayer")
    group.wait_for_balance(feed.ends)
    share, generation = journal.owned(leaver), journal.generation(stayer)
    rebalances = journal.events("owns", "revoked", member=stayer)

    group.leave(leaver)
    successor = group.join(java_member, *settings, "group.instance.id=leaver")
    group.settle(feed.append())

    assert (journal.owned(successor), journal.generation(successor)) == (share, generation)
    assert journal.events("owns", "revoked", member=stayer) == rebalances
    assert journal.reads() == records_between({}, feed.ends)


def test_a_pattern_on_the_broker_matches_whole_names_of_old_and_new_topics(
    quick_node: Node, java_member: Command, scratch: Path
) -> None:
    bootstrap = quick_node.bootstrap
    ends = Feed(bootstrap, "orders.eu").append()
    Feed(bootstrap, "orders.eu2").append()

    with closing(Group(bootstrap, "matchers", r"^orders\.[a-z]+", scratch)) as group:
        group.join(java_member, *CONSUMER)
        group.settle(ends)
        ends |= Feed(bootstrap, "orders.us").append()
        group.settle(ends)

        assert group.journal.reads() == records_between({}, ends)


def test_a_live_group_rolls_to_the_consumer_protocol_and_back_with_its_offsets(
    feed: Feed, group: Group, java_member: Command
) -> None:
    def settle(protocol: str) -> None:
        group.wait_for_balance(feed.ends)
        group.settle(feed.append())
        assert group.protocol() == protocol

    group.join(java_member, *COOPERATIVE)
    group.join(java_member, *COOPERATIVE)
    settle("classic")
    steps = [(CONSUMER, "consumer"), (CONSUMER, "consumer"), (COOPERATIVE, "consumer"), (COOPERATIVE, "classic")]
    for settings, protocol in steps:
        group.leave(group.members[0])
        group.join(java_member, *settings)
        settle(protocol)

    group.journal.check_single_owners()
    assert group.journal.reads() == records_between({}, feed.ends)
    assert group.committed() == feed.ends
