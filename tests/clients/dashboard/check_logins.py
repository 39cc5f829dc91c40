"""The dashboard after a login by password or by certificate."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from confluent_kafka import Consumer
from playwright.sync_api import Browser, Page, expect

from harness.admin import create_topic
from harness.browser import cells, column, open_page
from harness.node import Node
from harness.ports import free_ports
from harness.secure import ADMIN_PASSWORD, CERTIFIED_USER, SecureNode
from harness.waiting import wait_until

HTTPS = {"scheme": "https", "ignore_https_errors": True}


@pytest.fixture
def secure(binary: Path, scratch: Path) -> Iterator[SecureNode]:
    with closing(SecureNode(binary, scratch)) as node:
        node.start_securely()
        node.command("topic create orders --partitions 2")
        yield node


def expect_the_whole_page(page: Page) -> None:
    expect(page.get_by_role("status")).to_have_text("healthy")
    expect(cells(page, "topics", "orders")).to_contain_text(["orders", "in sync", "2"])
    page.get_by_role("link", name="orders").click()
    expect(column(page, "partitions", "Partition")).to_have_text(["0", "1"])


def test_a_password_opens_the_page_over_tls_and_a_wrong_one_does_not(browser: Browser, secure: SecureNode) -> None:
    with open_page(browser, secure, http_credentials={"username": "admin", "password": "wrong"}, **HTTPS) as page:
        expect(page.locator("body")).to_have_text("log in as one of the broker's users")
    login = {"username": "admin", "password": ADMIN_PASSWORD}
    with open_page(browser, secure, http_credentials=login, **HTTPS) as page:
        expect_the_whole_page(page)


def test_a_certificate_opens_the_page_for_as_long_as_its_acl_exists(browser: Browser, secure: SecureNode) -> None:
    identity = secure.certified().identity
    certificates = [{"origin": f"https://{secure.http}", "certPath": identity, "keyPath": identity}]
    acl = f"--principal User:{CERTIFIED_USER} --operation describe --cluster"
    with open_page(browser, secure, client_certificates=certificates, **HTTPS) as page:
        expect(page.locator("body")).to_contain_text("needs an ACL that allows Describe on the cluster")
        secure.command(f"acl add {acl}")
        wait_until(lambda: page.reload().ok, "the ACL to apply")
        expect_the_whole_page(page)
        secure.command(f"acl remove {acl}")
        expect(page.get_by_role("alert")).to_contain_text("needs an ACL")
        expect(page.locator("#partitions td")).to_have_count(0)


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

        with open_page(browser, node, http_credentials={"username": "admin", "password": "correct horse"}) as page:
            expect(page.locator("#doctor .finding").filter(has_text="idle-members")).to_contain_text("<script>")
