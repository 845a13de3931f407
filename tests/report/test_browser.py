import os
import shutil

import pytest
from layout_checks import FIND_LAYOUT_ERRORS, OFFLINE_FLAGS


@pytest.mark.browser
def test_report_renders_offline_without_clipping_at_all_widths(edge_case_report_path):
    from playwright.sync_api import expect, sync_playwright

    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "install Chromium, or set $CHROMIUM to its path"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS)
        page, requests, events = browser.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        for event in ("console", "dialog", "pageerror"):
            page.on(event, lambda payload: events.append(payload))
        page.goto(edge_case_report_path.as_uri())

        assert page.locator("figure").count() > 30
        for width in (1280, 760, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(FIND_LAYOUT_ERRORS) == [], f"at {width} pixels"
        expect(page.locator("h1")).to_contain_text("$a_b$")
        expect(page.locator("#ood")).to_contain_text("<script>alert(1)</script>")

        page.locator(".legend label", has_text="map").click()
        expect(page.locator("#shift .method-0").first).to_have_css("opacity", "1")
        expect(page.locator("#shift .method-1").first).to_have_css("opacity", "0.15")
        assert requests == [edge_case_report_path.as_uri()]
        assert events == []
        browser.close()
