"""The dashboard in headless Chromium, on a cluster under load. Screenshots are left in target/screenshots."""

import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from confluent_kafka import Consumer
from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

from harness.admin import create_topic, end_offsets
from harness.cluster import Cluster
from harness.node import PARTITIONS, Node
from harness.ports import free_ports
from harness.traffic import Traffic, commit
from harness.waiting import DEADLINE_S, wait_until

SCREENSHOTS = Path(__file__).parents[2] / "target" / "screenshots"
MARKUP = ["<script>", "<img src=x onerror=alert(1)>"]
SOME = re.compile(r"^[1-9]")

expect.set_options(timeout=DEADLINE_S * 1000)


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not installed; scripts/test-clients does that"
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        with closing(playwright.chromium.launch(executable_path=chromium, args=[only_loopback])) as browser:
            yield browser


def watch(page: Page, origin: str) -> list[str]:
    """Returns a list that collects the page's errors.

    The console's errors include each violation of its security policy.
    """
    faults: list[str] = []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on("request", lambda request: request.url.startswith(origin) or faults.append(request.url))
    return faults


def cells(page: Page, section: str, name: str) -> Locator:
    """Returns the cells of the row that starts with `name`."""
    first = page.locator("td:first-child").get_by_text(name, exact=True)
    return page.locator(f"#{section} tbody tr").filter(has=first).locator("td")


def test_it_shows_a_cluster_under_load_and_then_in_trouble(browser: Browser, unstarted_cluster: Cluster) -> None:
    cluster = unstarted_cluster
    cluster.found("--set", "offsets.topic.num.partitions=6")
    create_topic(cluster.bootstrap, "orders", 6)
    create_topic(cluster.bootstrap, "payments")
    cluster.wait_until_whole("orders", "payments")
    for group in MARKUP:
        commit(cluster.bootstrap, group, "orders", [0] * 6)
    origin = f"http://{cluster.nodes[1].http}/"
    with closing(browser.new_page(viewport={"width": 1360, "height": 900})) as page:
        faults = watch(page, origin)
        with closing(Traffic(cluster.bootstrap, "orders", "billing")) as traffic:
            page.goto(origin)
            for chart in ("bytes", "records", "produce", "fetch"):
                expect(page.locator(f"#{chart} .legend b")).to_have_text([SOME, SOME])
                expect(page.locator(f"#{chart} .curve").last).to_have_attribute("d", re.compile("L.*L"))
            expect(page.locator("#cores .core")).to_have_text([re.compile(r"\d%[1-9]\S* requests/s")] * 2)
            expect(page.locator("#health")).to_have_text("all replicas in sync")
            expect(page.locator("#nodes .tag.good")).to_have_text(["live"] * 3)
            expect(page.locator("#nodes").get_by_text("controller")).to_have_count(1)
            expect(cells(page, "groups", "billing")).to_contain_text(["billing", "orders", "Stable", "1"])
            for group in MARKUP:
                expect(cells(page, "groups", group)).to_have_text(
                    [group, "orders", "Empty", "0", SOME, re.compile(" s$")]
                )
            expect(page.locator("#doctor h3")).to_contain_text("ago")
            expect(page.locator("#doctor")).not_to_contain_text("failed")
            for scheme in ("light", "dark"):
                page.emulate_media(color_scheme=scheme)
                page.screenshot(path=SCREENSHOTS / f"{scheme}.png", full_page=True)

        expect(cells(page, "groups", "<script>").nth(4)).to_have_text(f"{traffic.produced:,}")
        expect(cells(page, "groups", "billing").nth(4)).to_have_text("0")
        ends = [f"{end:,}" for end in end_offsets(cluster.bootstrap, "orders", 6)]
        expect(page.locator("#partitions td:nth-child(6)")).to_have_text(ends)
        page.get_by_label("Filter groups").fill("SCRIPT")
        expect(page.locator("#groups tbody tr")).to_have_count(1)
        page.get_by_role("button", name="payments").click()
        expect(page.locator("#partitions td:nth-child(4)")).to_have_text(["3 of 3"] * PARTITIONS)

        cluster.nodes[3].kill()
        expect(page.locator("#health .tag")).to_have_text(["1 node down", "16 under-replicated"])
        expect(page.locator("#partitions .out")).to_have_text([re.compile("3$")] * PARTITIONS)
        page.screenshot(path=SCREENSHOTS / "trouble.png", full_page=True)
        assert page.locator("main script, main img").count() == 0
        assert faults == []

        cluster.nodes[1].kill()
        expect(page.get_by_role("alert")).to_contain_text("does not answer")


def test_after_a_login_it_shows_doctors_findings_as_text(browser: Browser, unstarted_node: Node, scratch: Path) -> None:
    node, password = unstarted_node, scratch / "password"
    password.write_text("correct horse")
    listener = f"SASL_PLAINTEXT://127.0.0.1:{free_ports(1)[0]}"
    users = ("--superuser", "admin", "--superuser-password-file", str(password))
    node.start("--listener", listener, *users, "--set", "group.initial.rebalance.delay.ms=0", shards=1)
    create_topic(node.bootstrap, "orders", 1)
    with ExitStack() as cleanup:
        settings = {"bootstrap.servers": node.bootstrap, "group.id": "<script>", "heartbeat.interval.ms": 100}
        members = [cleanup.enter_context(closing(Consumer(settings))) for _ in range(2)]
        assigned = set()
        for member in members:
            member.subscribe(["orders"], on_assign=lambda member, _: assigned.add(id(member)))
        wait_until(lambda: [member.poll(0.01) for member in members] and len(assigned) == 2, "the group to form")

        origin = f"http://{node.http}/"
        login = {"username": "admin", "password": "correct horse"}
        page = cleanup.enter_context(closing(browser.new_page(http_credentials=login)))
        faults = watch(page, origin)
        page.goto(origin)
        expect(page.locator("#doctor .finding").filter(has_text="idle-members")).to_contain_text("<script>")
        assert (page.locator("main script").count(), faults) == (0, [])
