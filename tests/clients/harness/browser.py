"""Opens the dashboard in headless Chromium. Screenshots are left in target/screenshots."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import pytest
from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

from harness.node import Node
from harness.waiting import DEADLINE_S

SCREENSHOTS = Path(__file__).parents[3] / "target" / "screenshots"
DESKTOP = {"width": 1360, "height": 900}
PHONE = {"width": 390, "height": 844}
UNKNOWN = "\N{EN DASH}"
"""What the page shows for a figure that it does not know."""
SOME = re.compile(r"^[1-9]")
"""Matches a figure that is at least 1."""

expect.set_options(timeout=DEADLINE_S * 1000)


@contextmanager
def chromium() -> Iterator[Browser]:
    path = shutil.which("chromium")
    assert path, "chromium is not installed; scripts/test-clients does that"
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=path, args=[only_loopback])) as browser,
    ):
        yield browser


@contextmanager
def open_page(
    browser: Browser, node: Node, address: str = "", scheme: str = "http", **context: object
) -> Iterator[Page]:
    """Opens the dashboard at `address`, such as `#view=topic&name=orders`. `context` goes to Playwright.

    Fails at the end if a script failed, broke the page's security policy or asked another site.
    """
    origin = f"{scheme}://{node.http}/"
    faults: list[str] = []
    with closing(browser.new_page(**{"viewport": DESKTOP, **context})) as page:
        page.set_default_timeout(DEADLINE_S * 1000)
        # The browser logs each request that is refused or not answered, which the page itself reports to its reader.
        page.on("console", lambda line: line.text.startswith("Failed to load resource") or faults.append(line.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("request", lambda request: request.url.startswith(origin) or faults.append(request.url))
        page.goto(origin + address)
        try:
            yield page
        except AssertionError as failure:
            failure.add_note(f"The page's errors: {faults}")
            raise
        assert page.locator("main script, main img").count() == 0, "a user's text has become markup"
    assert faults == []


def cells(page: Page, section: str, name: str) -> Locator:
    """Returns the cells of the rows that start with `name`."""
    first = page.locator("td:first-child").get_by_text(name, exact=True)
    return page.locator(f"#{section} tbody tr").filter(has=first).locator("td")


def column(page: Page, section: str, title: str) -> Locator:
    return page.locator(f'#{section} td[data-label="{title}"]')


def tab_to(page: Page, target: Locator) -> None:
    expect(target).to_be_visible()
    for _ in range(100):
        if target.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail(f"the keyboard does not reach {target}")


def doctors_answer(node: Node) -> dict[str, Any]:
    """Returns what the page would get for its card of findings, if it asked now."""
    with urlopen(f"http://{node.http}/dashboard/doctor", timeout=DEADLINE_S) as response:
        return json.load(response)


def assert_readable(page: Page, screenshot: str | None = None) -> None:
    """Checks that all text has WCAG's AA contrast in both colour schemes, and that nothing is too wide."""
    script = (Path(__file__).parent / "readability.js").read_text()
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        if screenshot:
            page.screenshot(path=SCREENSHOTS / f"{screenshot}-{scheme}.png", full_page=True, caret="initial")
        assert page.evaluate(script) == [], f"in the {scheme} scheme"
