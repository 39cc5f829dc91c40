"""Kafka's command-line tools for consumers and groups work against a node."""

import re
from functools import partial

import pytest

from harness.builds import Command
from harness.commands import kafka_tool
from harness.feed import Feed
from harness.group import CONSUMER, EAGER, Group


def group_command(group: Group, *args: str) -> list[dict[str, str]]:
    """The rows of the table that the tool prints, by column."""
    report = kafka_tool("ConsumerGroupCommand", "--bootstrap-server", group.bootstrap, *args)
    assert not re.search("Error|Exception|failed", report), report
    lines = [line.replace(" (ID)", " ID").split() for line in report.splitlines() if line.strip()]
    tables = [lines[index:] for index, line in enumerate(lines) if line[0] in ("GROUP", "TOPIC")]
    return [dict(zip(header, row, strict=True)) for header, *rows in tables for row in rows]


def by_partition(rows: list[dict[str, str]], column: str) -> dict[str, str]:
    return {f"{row['TOPIC']}-{row['PARTITION']}": row[column] for row in rows}


def test_console_consumer_prints_every_record_and_commits(feed: Feed, group: Group) -> None:
    ends = feed.append()

    report = kafka_tool(
        "ConsoleConsumer",
        *("--bootstrap-server", group.bootstrap, "--topic", group.topic, "--group", group.name),
        *("--from-beginning", "--max-messages", str(sum(ends.values()))),
    )

    assert report.splitlines().count("record") == sum(ends.values()), report
    assert group.committed() == ends


def test_consumer_performance_reads_every_record_and_commits(feed: Feed, group: Group) -> None:
    ends = feed.append()

    report = kafka_tool(
        "ConsumerPerformance",
        *("--bootstrap-server", group.bootstrap, "--topic", group.topic, "--group", group.name),
        *("--num-records", str(sum(ends.values()))),
    )

    header, row = (line.split(", ") for line in report.splitlines() if line.count(", ") > 5)
    assert row[header.index("data.consumed.in.nMsg")] == str(sum(ends.values()))
    assert group.committed() == ends


@pytest.mark.parametrize(
    ("settings", "kind", "assignor"),
    [(EAGER, "Classic", "range"), (CONSUMER, "Consumer", "uniform")],
    ids=["classic", "consumer"],
)
def test_group_command_lists_and_describes_a_live_group(
    feed: Feed, group: Group, java_member: Command, settings: tuple[str, ...], kind: str, assignor: str
) -> None:
    describe = partial(group_command, group, "--describe", "--group", group.name)
    member = group.join(java_member, *settings)
    group.settle(ends := feed.append())

    assert group_command(group, "--list", "--state", "--type") == [
        {"GROUP": group.name, "TYPE": kind, "STATE": "Stable"}
    ]
    rows = describe()
    assert by_partition(rows, "CURRENT-OFFSET") == {name: str(end) for name, end in ends.items()}
    assert {(row["LAG"], row["CLIENT-ID"], row["HOST"]) for row in rows} == {("0", member, "/127.0.0.1")}
    (row,) = describe("--members", "--verbose")
    assert (row["CLIENT-ID"], row["CURRENT-ASSIGNMENT"]) == (member, f"{group.topic}:0,1,2,3")
    (row,) = describe("--state")
    assert (row["ASSIGNMENT-STRATEGY"], row["STATE"], row["#MEMBERS"]) == (assignor, "Stable", "1")


def test_group_command_resets_and_deletes_offsets_and_deletes_the_group(
    feed: Feed, group: Group, java_member: Command
) -> None:
    change = partial(group_command, group, "--group", group.name)
    member = group.join(java_member, *CONSUMER)
    group.settle(ends := feed.append())
    group.leave(member)

    change("--reset-offsets", "--topic", group.topic, "--shift-by", "-3", "--execute")
    shifted = {name: end - 3 for name, end in ends.items()}
    assert group.committed() == shifted

    rows = change("--delete-offsets", "--topic", f"{group.topic}:0")
    assert by_partition(rows, "STATUS") == {f"{group.topic}-0": "Successful"}
    del shifted[f"{group.topic}-0"]
    assert group.committed() == shifted

    change("--delete")
    assert group_command(group, "--list", "--state") == []
    assert group.committed() == {}
