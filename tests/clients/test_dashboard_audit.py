"""The dashboard's card of administrative changes, in headless Chromium."""

from contextlib import closing
from pathlib import Path

from playwright.sync_api import Browser, expect

from harness.browser import PHONE, assert_readable, column, open_page
from harness.secure import PASSWORD, SecureNode

MARKUP = "<img/src=x>" + "W" * 200


def test_changes_are_shown_as_text_and_only_with_the_acls_of_the_command(
    browser: Browser, binary: Path, scratch: Path
) -> None:
    with closing(SecureNode(binary, scratch)) as node:
        node.start_securely()
        node.command("user set viewer", stdin=PASSWORD)
        node.command("acl add --principal viewer --cluster --operation describe")
        node.command("topic create orders --config retention.ms=1000")
        node.command("config set --topic orders retention.ms=2000")
        node.command(f"group reset-offsets {MARKUP} --topic orders --to earliest --create")
        login = {"username": "viewer", "password": PASSWORD}
        with open_page(browser, node, scheme="https", ignore_https_errors=True, http_credentials=login) as page:
            expect(page.locator("#changes")).to_contain_text("needs an ACL that allows DescribeConfigs")
            expect(page.locator("#changes td")).to_have_count(0)

            node.command("acl add --principal viewer --cluster --operation DescribeConfigs")
            changes = column(page, "changes", "Change")
            expect(changes.first).to_have_text("create acl kafka-cluster")
            expect(changes.nth(1)).to_have_text(f"reset-offsets group {MARKUP}")
            assert_readable(page, "changes")
            page.set_viewport_size(PHONE)
            assert_readable(page)

            page.get_by_label("Search changes").fill("retention alter")
            expect(changes).to_have_text(["alter topic orders"])
            expect(column(page, "changes", "By")).to_have_text(["User:admin"])
            expect(column(page, "changes", "Values")).to_have_text(["retention.ms: 1000 -> 2000"])
