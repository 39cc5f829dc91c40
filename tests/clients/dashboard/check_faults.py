"""The dashboard shows nothing as true that it does not know, while nodes die and freeze."""

import os
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import Browser, expect

from harness.admin import create_topic
from harness.browser import PHONE, UNKNOWN, assert_readable, cells, column, doctors_answer, open_page
from harness.cluster import Cluster
from harness.commands import run
from harness.node import Node
from harness.traffic import commit


@pytest.fixture
def cluster(unstarted_cluster: Cluster) -> Cluster:
    cluster = unstarted_cluster
    cluster.found("--set", "offsets.topic.num.partitions=6")
    create_topic(cluster.bootstrap, "orders", 6)
    cluster.wait_until_whole("orders")
    commit(cluster.bootstrap, "billing", "orders", [0] * 6)
    return cluster


@contextmanager
def frozen(*nodes: Node) -> Iterator[None]:
    for node in nodes:
        os.kill(node.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for node in nodes:
            os.kill(node.pid, signal.SIGCONT)


@contextmanager
def dead(*nodes: Node) -> Iterator[None]:
    for node in nodes:
        node.kill()
    yield


def test_a_cordoned_node_is_marked(browser: Browser, cluster: Cluster, binary: Path) -> None:
    with open_page(browser, cluster.nodes[1]) as page:
        run(binary, "cluster", "cordon", "2", "--bootstrap", cluster.bootstrap)
        expect(column(page, "nodes", "State").locator(".tag")).to_have_text(["live", "live", "cordoned", "live"])


def test_doctor_never_contradicts_the_tables_about_a_dead_node(browser: Browser, cluster: Cluster) -> None:
    viewed = cluster.nodes[1]

    def doctor_mentions_the_node() -> bool:
        return any(finding["id"] == "node-down" for finding in doctors_answer(viewed)["report"]["findings"])

    with open_page(browser, viewed) as page:
        doctor = page.locator("#doctor")
        expect(doctor).to_contain_text("No findings")
        cluster.nodes[3].kill()
        expect(page.locator("#health .tag")).to_have_text(["node 3 is down", "12 partitions under-replicated"])
        assert doctors_answer(viewed)["is_outdated"] or doctor_mentions_the_node()
        expect(cells(page, "nodes", "3").nth(3)).to_have_text("down")
        expect(column(page, "nodes", "Node").first).to_have_text("3")
        expect(cells(page, "topics", "orders").nth(1)).to_have_text("under-replicated")
        expect(doctor).to_contain_text("node-down: node 3")
        assert_readable(page, "node-down")

        cluster.start(3)
        expect(page.get_by_role("status")).to_have_text("healthy")
        assert not doctor_mentions_the_node()
        expect(doctor).to_contain_text("No findings")


@pytest.mark.parametrize("fault", [dead, frozen])
def test_without_a_quorum_nothing_is_live_or_in_sync(browser: Browser, cluster: Cluster, fault: Callable) -> None:
    others = [cluster.nodes[2], cluster.nodes[3]]
    with open_page(browser, cluster.nodes[1]) as page:
        expect(page.get_by_role("status")).to_have_text("healthy")
        with fault(*others):
            expect(page.locator("#health .tag")).to_have_text(["no controller", "2 nodes are not answering"])
            expect(page.get_by_role("alert")).to_contain_text("not in touch with a controller")
            expect(column(page, "nodes", "State")).to_have_text(["not answering", "not answering", "answering"])
            expect(column(page, "topics", "State")).to_have_text(["unknown"] * 2)
            expect(page.locator("#groups")).to_contain_text("Groups may be missing")
            expect(page.locator("#doctor")).to_contain_text("Without a controller")
            expect(page.locator(".good")).to_have_count(0)
            assert_readable(page, "no-quorum")
            page.set_viewport_size(PHONE)
            page.locator("#topics").get_by_role("link", name="orders").click()
            expect(column(page, "partitions", "ISR")).to_have_text([UNKNOWN] * 6)
            expect(page.locator("#records .gap").first).to_contain_text("was not read")
            assert_readable(page, "no-quorum-phone")
            page.evaluate("location.hash = 'view=group&name=billing'")
            expect(page.locator("#members .body")).to_contain_text(re.compile("Not shown: .*coordinator"))
        if fault is frozen:
            expect(page.locator("#health")).to_have_text("healthy")
            expect(page.locator("#trouble")).to_be_empty()


def test_the_page_of_a_frozen_node_says_that_it_is_out_of_date(browser: Browser, cluster: Cluster) -> None:
    with open_page(browser, cluster.nodes[1]) as page:
        failed_requests: list[str] = []
        page.on("requestfailed", lambda request: failed_requests.append(request.url))
        expect(column(page, "topics", "State")).to_have_text(["in sync"] * 2)
        expect(column(page, "nodes", "State")).to_have_text(["live"] * 3)
        expect(page.locator("#records .legend b")).to_have_text(["0/s"] * 2)
        with frozen(cluster.nodes[1]):
            expect(page.get_by_role("alert")).to_contain_text("Node 1 has not answered since")
            assert failed_requests == [], "the page must not wait for a request to time out"
            expect(page.get_by_role("status")).to_have_text("state unknown")
            expect(column(page, "nodes", "State")).to_have_text(["was live"] * 3)
            expect(page.locator("#topics .note")).to_have_text(re.compile(r"as of \d\d:\d\d:\d\d"))
            expect(page.locator("#records .legend b")).to_have_text([UNKNOWN] * 2)
            expect(page.locator(".good")).to_have_count(0)
            assert_readable(page, "frozen")
        expect(page.get_by_role("status")).to_have_text("healthy")
        expect(column(page, "nodes", "State")).to_have_text(["live"] * 3)


def test_a_frozen_peer_is_not_live_even_before_the_controller_fences_it(
    browser: Browser, unstarted_cluster: Cluster
) -> None:
    cluster = unstarted_cluster
    cluster.found("--set", "broker.session.timeout.ms=600000")
    create_topic(cluster.bootstrap, "orders", 6)
    controller = cluster.wait_until_whole("orders").controller
    peer = controller % 3 + 1
    with open_page(browser, cluster.nodes[controller]) as page, frozen(cluster.nodes[peer]):
        expect(page.get_by_role("status")).to_contain_text(f"node {peer} is not answering")
        expect(column(page, "topics", "State")).to_have_text(re.compile("unknown|under-replicated"))
