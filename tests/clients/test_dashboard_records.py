"""The dashboard's views of one topic and one group, in headless Chromium. The slower checks are in `dashboard`."""

import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from confluent_kafka import Consumer, Producer
from playwright.sync_api import Browser, Locator, Page, expect

from harness.admin import create_topic
from harness.browser import PHONE, assert_readable, cells, column, open_page, tab_to
from harness.node import Node
from harness.traffic import commit
from harness.waiting import DEADLINE_S, wait_until

START_MS = 1_769_850_000_000
"""The time 2026-01-31T09:00:00Z. Record N is N seconds newer, and is in partition N % 2."""
PLAIN_RECORDS = 60
MARKUP = "<img src=x onerror=alert(1)>"
JSON = r'{"id":12345678901234567890123,"2":1.10,"1":[ ],"id":{"s":"a\"{,:\u00f1  "},"e":[1e400,null]}'
LAID_OUT = r"""{
  "id": 12345678901234567890123,
  "2": 1.10,
  "1": [],
  "id": {
    "s": "a\"{,:\u00f1  "
  },
  "e": [
    1e400,
    null
  ]
}"""
LONG_VALUE = "W" * 50_000
ORDERS = "#view=topic&name=orders"


@pytest.fixture(scope="module")
def store(binary: Path) -> Iterator[Node]:
    """A node whose topic `orders` has plain records, followed by four that are awkward to show."""
    with TemporaryDirectory(prefix="raudal-test-") as directory, closing(Node(binary, Path(directory))) as node:
        node.start("--set", "offsets.topic.num.partitions=2", "--set", "group.initial.rebalance.delay.ms=0")
        create_topic(node.bootstrap, "orders", 2, {"retention.ms": "-1"})
        records = [(f"user-{number % 20}", f"order {number}", {}) for number in range(PLAIN_RECORDS)] + [
            ("json", JSON, {"trace": "t-1", MARKUP: None}),
            (MARKUP, f"<script>alert(1)</script>\x1b\u202e{MARKUP}", {}),
            (b"\xff\x00k", None, {}),
            ("K" * 300, LONG_VALUE, {"h": "W" * 300}),
        ]
        producer = Producer(
            {"bootstrap.servers": node.bootstrap, "enable.idempotence": True, "compression.type": "lz4"}
        )
        for number, (key, value, headers) in enumerate(records):
            producer.produce("orders", value, key, number % 2, timestamp=START_MS + 1000 * number, headers=headers)
        assert producer.flush(DEADLINE_S) == 0
        yield node


def values(page: Page) -> Locator:
    return page.locator(".record summary .value")


def orders(*numbers: int) -> list[str]:
    return [f"order {number}" for number in numbers]


def opened(page: Page, offset_text: str) -> Locator:
    record = page.locator(".record").filter(has=page.get_by_text(offset_text, exact=True))
    record.locator("summary").click()
    return record


def test_a_topic_opens_to_its_settings_and_to_records_that_stay_text(browser: Browser, store: Node) -> None:
    with open_page(browser, store, ORDERS) as page:
        expect(cells(page, "settings", "retention.ms")).to_have_text(["retention.ms", "-1", "topic"])
        page.locator("#settings summary").click()
        expect(cells(page, "settings", "cleanup.policy").nth(1)).to_be_visible()
        page.locator("#settings summary").click()
        expect(page.locator("#records [role=status]")).to_have_text("50 records, newest first.")

        record = opened(page, "partition 0, offset 30")
        assert record.locator("dd.value pre").text_content() == LAID_OUT
        expect(record.locator("li")).to_have_text(["trace = t-1", f"{MARKUP} = null"])
        expect(record.locator(".time")).to_have_text("2026-01-31T09:01:00.000Z")
        record = opened(page, "partition 1, offset 30")
        expect(record.locator("pre")).to_have_text([MARKUP, rf"<script>alert(1)</script>\u001b\u202e{MARKUP}"])
        record = opened(page, "partition 0, offset 31")
        expect(record.locator("dd.key pre")).to_have_text([r"\xff\x00k", "base64 /wBr"])
        expect(record.locator("dd.value")).to_have_text("null")
        assert_readable(page, "records")

        record = opened(page, "partition 1, offset 31")
        expect(record).to_contain_text("cut short")
        record.get_by_role("link", name="Show more of this record").click()
        expect(page.locator("dd.value pre")).to_have_count(1)
        assert page.locator("dd.value pre").inner_text() == LONG_VALUE


def test_the_keyboard_pages_and_finds_records_and_the_address_keeps_them(browser: Browser, store: Node) -> None:
    with open_page(browser, store, ORDERS) as page:
        expect(values(page)).to_have_count(50)
        older = page.get_by_role("button", name="Older")
        tab_to(page, older)
        page.keyboard.press("Enter")
        expect(values(page)).to_have_text(orders(*range(13, -1, -1)))
        expect(older).to_be_focused()
        expect(older).to_be_disabled()
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.locator("dd.value:visible")).to_have_text("order 13")
        page.go_back()
        expect(values(page)).to_have_count(50)

        tab_to(page, page.get_by_label("Start at"))
        page.keyboard.press("End")
        for text in ("2026-01-31 09:00:20", "all", "user-7"):
            page.keyboard.press("Tab")
            page.keyboard.type(text)
        page.keyboard.press("Enter")
        expect(values(page)).to_have_text(orders(27, 47))
        expect(page.get_by_label("Key", exact=True)).to_be_focused()
        page.reload()
        expect(page.locator("#records [role=status]")).to_contain_text("from 2026-01-31T09:00:20Z")
        expect(values(page)).to_have_text(orders(27, 47))
        expect(page.get_by_label("Time (UTC)")).to_have_value("2026-01-31 09:00:20")

        page.get_by_label("Start at").select_option("An offset")
        page.get_by_label("Offset", exact=True).fill("99")
        page.get_by_label("Partitions", exact=True).and_(page.locator("input")).fill("1")
        page.keyboard.press("Enter")
        expect(page.locator("#records .body")).to_contain_text("outside partition 1, which starts at 0 and ends at 32")
        expect(values(page)).to_have_count(0)


def test_on_a_phone_a_group_opens_to_its_members_its_lag_and_the_next_record(browser: Browser, store: Node) -> None:
    group = f"{MARKUP} & #é"
    commit(store.bootstrap, group, "orders", [32, 29])
    settings = {
        "group.id": group,
        "client.id": "<b>till</b>",
        "group.instance.id": "W" * 200,
        "enable.auto.commit": False,
    }
    with (
        closing(Consumer({"bootstrap.servers": store.bootstrap, **settings})) as member,
        open_page(browser, store, viewport=PHONE) as page,
    ):
        member.subscribe(["orders"])
        wait_until(lambda: member.poll(0.05), "the member to read")
        page.locator("#groups").get_by_role("link", name=group).click()
        expect(page.locator("#members .facts")).to_contain_text("Stable")
        expect(page.locator("#members td")).to_contain_text(["W" * 200, "<b>till</b>", "127.0.0.1", "orders:0,1"])
        for title, texts in {"Partition": ["1", "0"], "Committed": ["29", "32"], "Lag": ["3", "0"]}.items():
            expect(column(page, "offsets", title)).to_have_text(texts)
        expect(column(page, "offsets", "Owner")).to_have_text([re.compile("^W")] * 2)
        assert_readable(page, "phone-group")

        column(page, "offsets", "Committed").get_by_role("link").click()
        expect(values(page)).to_have_text(["order 59", re.compile("^<script>"), re.compile("^W+…$")])
        for part in (".time", ".place", ".key", ".value"):
            page.locator(".record").first.evaluate("record => record.scrollIntoView({ block: 'center' })")
            expect(page.locator(f".record summary {part}").first).to_be_in_viewport(ratio=1)
        opened(page, "partition 1, offset 30")
        assert_readable(page, "phone-records")
        opened(page, "partition 1, offset 31")
        assert_readable(page)
