"""The dashboard in headless Chromium, on one cluster under load. The slower checks are in `dashboard`."""

import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from confluent_kafka import Producer
from playwright.sync_api import Browser, Locator, Page, expect

from harness.admin import create_topic, end_offsets
from harness.browser import PHONE, SOME, assert_readable, cells, column, open_page, tab_to
from harness.cluster import Cluster
from harness.node import PARTITIONS
from harness.traffic import Traffic, commit
from harness.waiting import DEADLINE_S, wait_until

MARKUP = ["<script>", "<img src=x onerror=alert(1)>"]
"""Two groups that have read nothing of `orders`, so that their lag grows all the time."""
LONG_TOPICS = ["x" * 240 + ending for ending in ("-blue", "-green")]
LONG_GROUP = "W" * 200 + " & #é/?=%"
PAYMENTS = 12
"""The number of records in `payments`, none of which `LONG_GROUP` has read."""


@pytest.fixture(scope="module")
def shop(binary: Path) -> Iterator[Cluster]:
    """A healthy cluster, in which the group `billing` keeps up with a steady load on `orders`."""
    with (
        TemporaryDirectory(prefix="raudal-test-") as directory,
        closing(Cluster(binary, Path(directory))) as cluster,
    ):
        # With the default timeout, an overloaded machine would fence nodes.
        cluster.found("--set", "offsets.topic.num.partitions=6", "--set", "broker.session.timeout.ms=30000")
        for topic, partitions in {"orders": 6, "payments": PARTITIONS, **dict.fromkeys(LONG_TOPICS, 1)}.items():
            create_topic(cluster.bootstrap, topic, partitions)
        cluster.wait_until_whole("orders", "payments", *LONG_TOPICS)
        producer = Producer({"bootstrap.servers": cluster.bootstrap, "enable.idempotence": True})
        for number in range(PAYMENTS):
            producer.produce("payments", b"paid", key=str(number))
        assert producer.flush(DEADLINE_S) == 0
        for group in MARKUP:
            commit(cluster.bootstrap, group, "orders", [0] * 6)
        commit(cluster.bootstrap, LONG_GROUP, "payments", [0] * PARTITIONS)
        commit(cluster.bootstrap, LONG_GROUP, LONG_TOPICS[0], [0])
        with closing(Traffic(cluster.bootstrap, "orders", "billing", records_per_second=500)) as traffic:
            wait_until(lambda: traffic.consumed > 0, "the group to read")
            yield cluster


def refresh(page: Page) -> None:
    """Returns once the groups have been fetched again. The page does that at once when it becomes visible."""
    with page.expect_request_finished(lambda request: "/groups" in request.url):
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def refresh_until_changed(page: Page, cell: Locator) -> None:
    before = cell.inner_text()
    wait_until(lambda: refresh(page) or cell.inner_text() != before, "a figure to change")


def test_it_shows_a_cluster_under_load(browser: Browser, shop: Cluster) -> None:
    with open_page(browser, shop.nodes[1]) as page:
        for chart in ("bytes", "records", "produce", "fetch"):
            expect(page.locator(f"#{chart} .legend b")).to_have_text([SOME, SOME])
            expect(page.locator(f"#{chart} .curve").last).to_have_attribute("d", re.compile("L"))
        loads = [re.compile(rf"broker {broker} .*\d% CPU[1-9]\S* requests/s") for broker in (1, 1001)]
        expect(page.locator("#shards .shard")).to_have_text(loads)
        expect(page.get_by_role("status")).to_have_text("healthy")
        expect(column(page, "nodes", "State")).to_have_text(["live"] * 3)
        expect(column(page, "nodes", "Brokers")).to_have_text(["1, 1001", "2, 1002", "3, 1003"])
        expect(page.locator("#nodes")).to_contain_text("broker 1003 is shard 1 of node 3")
        expect(page.locator("#nodes").get_by_text("controller")).to_have_count(1)
        expect(cells(page, "groups", "billing")).to_contain_text(["billing", "orders", "Stable", "1"])
        for group in MARKUP:
            expect(cells(page, "groups", group)).to_have_text([group, "orders", "Empty", "0", SOME, re.compile("s$")])
        expect(cells(page, "groups", LONG_GROUP).nth(4)).to_have_text(str(PAYMENTS))
        assert_readable(page, "desktop")

        page.locator("#topics").get_by_role("link", name="payments").click()
        ends = end_offsets(shop.bootstrap, "payments")
        expect(column(page, "partitions", "End")).to_have_text([str(end) for end in ends])
        expect(column(page, "partitions", "State")).to_have_text(["in sync"] * PARTITIONS)
        assert_readable(page)


def test_the_keyboard_searches_sorts_and_opens_and_the_address_keeps_each(browser: Browser, shop: Cluster) -> None:
    with open_page(browser, shop.nodes[1]) as page:
        names = column(page, "topics", "Topic")
        tab_to(page, page.get_by_label("Search topics"))
        page.keyboard.type("XXX")
        expect(names).to_have_text(LONG_TOPICS)
        tab_to(page, page.locator("#topics").get_by_role("button", name="Topic"))
        page.keyboard.press("Enter")
        expect(page.locator("#topics [aria-sort=ascending]")).to_have_text("Topic")
        page.keyboard.press("Space")
        expect(names).to_have_text(LONG_TOPICS[::-1])

        tab_to(page, names.get_by_role("link", name=LONG_TOPICS[0]))
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_be_focused()
        page.reload()
        expect(page.get_by_role("heading", level=2)).to_have_text(f"Topic {LONG_TOPICS[0]}")
        expect(column(page, "partitions", "Partition")).to_have_text(["0"])
        page.go_back()
        expect(page.get_by_label("Search topics")).to_have_value("XXX")
        expect(names).to_have_text(LONG_TOPICS[::-1])

        page.get_by_label("Search groups").fill("nobody")
        expect(page.locator("#groups .body")).to_have_text(re.compile("^No match among [1-9]"))
        page.get_by_label("Search groups").fill("#É/? payments")
        expect(column(page, "groups", "Group")).to_have_text([LONG_GROUP])
        column(page, "groups", "Group").get_by_role("link").click()
        expect(page.get_by_role("heading", level=2)).to_have_text(f"Group {LONG_GROUP}")
        page.get_by_role("link", name="Overview").click()
        expect(page.get_by_label("Search groups")).to_have_value("#É/? payments")


def test_a_refresh_keeps_focus_selection_and_clicks_and_repeats_no_announcement(
    browser: Browser, shop: Cluster
) -> None:
    with open_page(browser, shop.nodes[1]) as page:
        expect(page.get_by_role("status")).to_have_text("healthy")
        page.evaluate("""() => {
            window.repeated = [];
            for (const region of document.querySelectorAll("[role=status], [role=alert]")) {
                let said = region.textContent;
                new MutationObserver(() => {
                    if (region.textContent === said) repeated.push(said);
                    said = region.textContent;
                }).observe(region, { subtree: true, childList: true, characterData: true });
            }
        }""")
        link, lag = page.get_by_role("link", name="<script>"), cells(page, "groups", "<script>").nth(4)
        link.focus()
        refresh_until_changed(page, lag)
        expect(link).to_be_focused()

        # A change of the address reverses the rows, as a change of their lags could.
        for order, first in (("descending", "billing"), ("ascending", MARKUP[1])):
            page.evaluate("hash => location.hash = hash", f"groups.sort=name&groups.order={order}")
            expect(column(page, "groups", "Group").first).to_have_text(first)
            expect(link).to_be_focused()

        lag.select_text()
        selected = page.evaluate("getSelection().toString()")
        wait_until(lambda: refresh(page) or page.locator("#groups [data-paused]").count(), "the card to pause")
        assert page.evaluate("getSelection().toString()") == selected == lag.inner_text()
        assert_readable(page)
        page.evaluate("getSelection().removeAllRanges()")
        expect(lag).not_to_have_text(selected)

        # Doctor's card may grow at any time before the press, and move the link from under the pointer.
        page.locator("#doctor").evaluate("card => card.remove()")
        link.hover()
        page.mouse.down()
        page.evaluate("location.hash = 'groups.sort=name&groups.order=descending'")
        refresh(page)
        refresh(page)
        page.mouse.up()
        expect(page.get_by_role("heading", level=2)).to_have_text("Group <script>")
        assert page.evaluate("repeated") == []


def test_on_a_phone_a_whole_name_and_its_figures_are_visible_together(browser: Browser, shop: Cluster) -> None:
    with open_page(browser, shop.nodes[1], viewport=PHONE) as page:
        for section, name in (("groups", LONG_GROUP), ("topics", LONG_TOPICS[1])):
            row = cells(page, section, name)
            row.first.evaluate("cell => cell.parentElement.scrollIntoView({ block: 'center' })")
            for position in range(6):
                expect(row.nth(position)).to_be_in_viewport(ratio=1)
        expect(column(page, "nodes", "State")).to_have_count(3)
        assert_readable(page, "phone")
        page.locator("#topics").get_by_role("link", name=LONG_TOPICS[1]).click()
        expect(column(page, "partitions", "Size")).to_have_count(1)
        assert_readable(page)
