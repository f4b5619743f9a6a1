import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.support import hostile

pytestmark = pytest.mark.xdist_group("hostile")
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome")
def test_the_page_is_whole_offline_and_names_stay_text(hostile_build):
    url, requested = (hostile_build / "report.html").as_uri(), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER, args=OFFLINE, chromium_sandbox=os.geteuid() != 0)
        page = browser.new_page()
        page.on("request", lambda request: requested.append(request.url))
        page.goto(url)
        assert "agree with PyTorch" in page.inner_text("#verdict")
        assert hostile.MODULE in page.inner_text("#modules")
        assert "onnxruntime fp32" in page.inner_text("#attempts")
        assert all(page.is_visible(part) for part in ("#graph svg", "#latency svg", "#time"))
        assert page.locator("script").count() == 0
    assert requested == [url]


def test_names_stay_text_in_markdown_and_paths(hostile_build):
    assert "<script>" not in (hostile_build / "report.md").read_text().replace("\\<", "")
    assert all(path.name.isascii() and " " not in path.name for path in (hostile_build / "repo").iterdir())
