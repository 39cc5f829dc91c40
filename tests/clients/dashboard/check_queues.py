"""The dashboard's table of share groups."""

from playwright.sync_api import Browser, expect

from harness.admin import create_topic
from harness.browser import assert_readable, cells, open_page
from harness.cluster import Cluster
from harness.commands import run

GROUP = "<b>workers</b>"


def test_it_sums_up_a_queue_over_its_leaders(browser: Browser, cluster: Cluster) -> None:
    def raudal(*words: str, stdin: bytes = b"") -> None:
        run(cluster.nodes[1].binary, *words, "--bootstrap", cluster.bootstrap, stdin=stdin)

    create_topic(cluster.bootstrap, "jobs", 3)
    create_topic(cluster.bootstrap, "dlq.jobs", 1, {"errors.deadletterqueue.group.enable": "true"})
    for partition in range(3):
        raudal("produce", "jobs", f"-p{partition}", stdin=b"job\n" * 4)
    with open_page(browser, cluster.nodes[2]) as page:
        expect(cells(page, "topics", "jobs").first).to_be_visible()
        expect(page.locator("#queues")).to_be_hidden()

        raudal("config", "set", "--group", GROUP, "errors.deadletterqueue.topic.name=dlq.jobs")
        raudal("group", "reset-offsets", GROUP, "--create", "--share", "--topic", "jobs", "--to", "earliest")
        consume = ("consume", "jobs", "--share", "--group", GROUP, "--ack")
        raudal(*consume, "release", "-n", "1")
        raudal(*consume, "reject")
        raudal("produce", "jobs", stdin=b"job\n" * 5)
        row = [GROUP, "jobs", "5", "0", "1", "12"]
        expect(cells(page, "queues", GROUP)).to_have_text(row)
        assert_readable(page)

        page.locator("#queues").get_by_text(GROUP).click()
        expect(page.locator("#members")).to_contain_text("type share")
        expect(cells(page, "queues", GROUP)).to_have_text(row)
