"""The dashboard's records after a login, from another site, and in a search that reaches its limit."""

import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from confluent_kafka import Producer
from playwright.sync_api import Browser, Response, expect

from harness.admin import create_topic
from harness.browser import cells, open_page
from harness.node import Node
from harness.secure import CERTIFIED_USER, PASSWORD, SecureNode
from harness.waiting import DEADLINE_S, wait_until


@pytest.mark.parametrize("login", ["password", "certificate"])
def test_a_viewer_gets_only_the_records_that_they_may_read(
    browser: Browser, binary: Path, scratch: Path, login: str
) -> None:
    with closing(SecureNode(binary, scratch)) as node:
        node.start_securely()
        for topic in ("orders", "salaries"):
            node.command(f"produce {topic}", stdin=f"secret of {topic}\n")
        if login == "password":
            node.command("user create vera", stdin=f"{PASSWORD}\n")
            user, context = "vera", {"http_credentials": {"username": "vera", "password": PASSWORD}}
        else:
            identity = node.certified().identity
            certificate = {"origin": f"https://{node.http}", "certPath": identity, "keyPath": identity}
            user, context = CERTIFIED_USER, {"client_certificates": [certificate]}
        read_orders = f"--principal User:{user} --operation read --topic orders"
        node.command(f"acl add --principal User:{user} --operation describe --cluster")
        node.command(f"acl add {read_orders}")

        with open_page(browser, node, scheme="https", ignore_https_errors=True, **context) as page:
            answers: list[Response] = []
            page.on("response", lambda response: "/records?" in response.url and answers.append(response))
            page.locator("#topics").get_by_role("link", name="salaries").click()
            expect(page.locator("#records .body")).to_contain_text(f"User:{user} needs an ACL that allows READ")
            expect(page.locator("#settings .body")).to_contain_text("needs an ACL that allows DESCRIBE_CONFIGS")
            expect(cells(page, "partitions", "0")).not_to_have_count(0)
            assert [answer.status for answer in answers] == [403]
            assert "secret" not in page.content() + answers[0].text()

            page.go_back()
            page.locator("#topics").get_by_role("link", name="orders").click()
            expect(page.locator(".record summary .value")).to_have_text(["secret of orders"])

            node.command(f"acl remove {read_orders}")

            def is_refused() -> bool:
                with page.expect_response(lambda response: "/records?" in response.url) as answer:
                    page.get_by_role("button", name="Show", exact=True).click()
                return answer.value.status == 403

            wait_until(is_refused, "the removal of the ACL to apply")
            expect(page.locator("#records .body")).to_contain_text("needs an ACL")
            assert "secret" not in page.content()


class EmptySite(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()


def test_a_page_of_another_site_cannot_make_the_node_read_records(browser: Browser, node: Node) -> None:
    create_topic(node.bootstrap, "orders", 1)
    url = f"http://{node.http}/dashboard/records?topic=orders"
    with HTTPServer(("127.0.0.1", 0), EmptySite) as site, closing(browser.new_page()) as page:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        try:
            wait_until(lambda: page.goto(url).ok, "the records to be shown at the node's own address")
            page.goto(f"http://127.0.0.1:{site.server_port}/")
            with page.expect_response(url) as answer:
                page.evaluate("url => location.assign(url)", url)
            assert answer.value.status == 403
        finally:
            site.shutdown()


def test_a_search_that_stops_at_its_limit_says_so_and_goes_on(browser: Browser, node: Node) -> None:
    create_topic(node.bootstrap, "events", 1)
    producer = Producer({"bootstrap.servers": node.bootstrap, "compression.type": "zstd"})
    producer.produce("events", "needle", "wanted")
    for _ in range(250):
        producer.produce("events", bytes(900_000), "other")
    assert producer.flush(DEADLINE_S) == 0
    with open_page(browser, node, "#view=topic&name=events&records.key=wanted") as page:
        status = page.locator("#records [role=status]")
        expect(status).to_contain_text("No records so far. The search stopped after")
        page.get_by_role("button", name="Search on").click()
        expect(page.locator(".record summary .value")).to_have_text(["needle"])
        expect(status).to_have_text("1 record, newest first. There are no more.")
