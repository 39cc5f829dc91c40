"""The dashboard's tables cover everything, and doctor's runs neither show as traffic nor outlast what they found."""

import re
from contextlib import closing
from urllib.request import urlopen

from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic
from playwright.sync_api import Browser, expect

from harness.admin import create_topic
from harness.browser import cells, column, doctors_answer, open_page
from harness.node import Node
from harness.traffic import commit
from harness.waiting import DEADLINE_S


def produce(node: Node, topic: str, count: int) -> None:
    producer = Producer({"bootstrap.servers": node.bootstrap})
    for number in range(count):
        producer.produce(topic, b"x" * 100, key=str(number))
    assert producer.flush(DEADLINE_S) == 0


def test_the_one_lag_among_600_rows_comes_first_and_any_row_can_be_found(browser: Browser, node: Node) -> None:
    topics = [f"topic-{number:03}" for number in range(300)]
    admin = AdminClient({"bootstrap.servers": node.bootstrap})
    for created in admin.create_topics([NewTopic(topic, 1) for topic in topics]).values():
        created.result(DEADLINE_S)
    produce(node, topics[-1], 7)
    for group, last in (("archive", 7), ("warehouse", 0)):
        offsets = [TopicPartition(topic, 0, last if topic == topics[-1] else 0) for topic in topics]
        with closing(Consumer({"bootstrap.servers": node.bootstrap, "group.id": group})) as consumer:
            consumer.commit(offsets=offsets, asynchronous=False)

    with open_page(browser, node) as page:
        first_row = page.locator("#groups tbody tr").first.locator("td")
        expect(first_row).to_contain_text(["warehouse", "topic-299", "Empty", "0", "7"])
        expect(page.locator("#groups .pager")).to_contain_text("1 to 20 of 600")
        page.get_by_label("Search groups").fill("WARE 298")
        expect(column(page, "groups", "Topic")).to_have_text(["topic-298"])

        names, next_page = column(page, "topics", "Topic"), page.locator("#topics").get_by_role("button", name="Next")
        next_page.press("Enter")
        expect(names).to_have_text(topics[20:40])
        expect(next_page).to_be_focused()
        page.get_by_label("Search topics").fill("topic-")
        page.locator("#topics").get_by_role("button", name="Size").click()
        expect(names).to_have_text([topics[-1], *topics[:19]])


def test_doctors_samples_are_not_consumer_traffic(browser: Browser, node: Node) -> None:
    def fetched_records() -> int:
        with urlopen(f"http://{node.http}/metrics", timeout=DEADLINE_S) as response:
            return sum(map(int, re.findall(r"(?m)^raudal_fetched_records_total\S* (\d+)", response.read().decode())))

    create_topic(node.bootstrap, "events", 1, {"cleanup.policy": "compact"})
    produce(node, "events", 5000)
    with open_page(browser, node) as page:
        # Doctor can find this only by fetching the records.
        expect(page.locator("#doctor")).to_contain_text("keys-never-repeat: topic events")
        expect(page.locator("#records .legend b")).to_have_text(["0/s"] * 2)
        expect(page.locator("#fetch .curve")).to_have_count(0)
    assert fetched_records() == 0


def test_a_finding_goes_as_soon_as_the_tables_show_its_remedy(browser: Browser, node: Node) -> None:
    def subjects() -> list[str]:
        return [finding["subject"] for finding in doctors_answer(node)["report"]["findings"]]

    admin = AdminClient({"bootstrap.servers": node.bootstrap})
    create_topic(node.bootstrap, "orders", 1)
    produce(node, "orders", 100)
    for group in ("billing", "ledger"):
        commit(node.bootstrap, group, "orders", [0])
    for deleted in admin.delete_records([TopicPartition("orders", 0, 50)]).values():
        deleted.result(DEADLINE_S)
    with open_page(browser, node) as page:
        expect(page.locator("#doctor .finding").filter(has_text="group-overtaken")).to_have_count(2)
        commit(node.bootstrap, "billing", "orders", [100])
        expect(cells(page, "groups", "billing").nth(4)).to_have_text("0")
        assert subjects() == ["group ledger, topic orders"]
        admin.delete_topics(["orders"])["orders"].result(DEADLINE_S)
        expect(cells(page, "topics", "orders")).to_have_count(0)
        assert subjects() == []
