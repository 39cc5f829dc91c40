"""The check of contrast and width finds the faults that it is meant to find."""

import pytest
from playwright.sync_api import Browser, expect

from harness.browser import assert_readable, open_page
from harness.node import Node


def test_faint_text_and_a_wide_page_are_reported(browser: Browser, node: Node) -> None:
    with open_page(browser, node) as page:
        expect(page.get_by_role("status")).to_have_text("healthy")
        assert_readable(page)
        # On white, #767676 is the lightest grey that passes.
        for style, fault in (("color: #777; background: #fff", "contrast of 4.48"), ("min-width: 200vw", "sideways")):
            page.locator("h1").evaluate("(title, style) => title.style.cssText = style", style)
            with pytest.raises(AssertionError, match=fault):
                assert_readable(page)
