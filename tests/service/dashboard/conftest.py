import shutil
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.service.harness import RedisServer, Server

PATIENCE_MILLISECONDS = 60_000

expect.set_options(timeout=PATIENCE_MILLISECONDS)


@pytest.fixture(scope="module")  # Playwright holds the thread's event loop, which other modules' tests need.
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        pytest.skip("these tests need Chromium; on Debian: sudo apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def page(browser):
    """A tab of a new profile. A script's error, a breach of the content policy or a foreign request fails the test."""
    faults = []

    def note_message(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    def note_request(request):
        if urlsplit(request.url).hostname != "127.0.0.1":
            faults.append(request.url)

    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE_MILLISECONDS)
        tab = context.new_page()
        tab.on("console", note_message)
        tab.on("request", note_request)
        tab.on("pageerror", lambda error: faults.append(error))
        tab.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        yield tab
    assert faults == []


@pytest.fixture(scope="module", params=["sqlite", "redis"])
def node(request, tmp_path_factory):
    """A server on each store, whose cache begins empty."""
    folder = tmp_path_factory.mktemp("dashboard")
    with RedisServer(folder) as redis:
        flags = [f"--redis-url={redis.url}"] if request.param == "redis" else []
        with Server(folder, *flags) as running:
            running.redis_url = redis.url if flags else None
            yield running
    assert "Traceback" not in running.log


@pytest.fixture
def thread():
    """For work that needs an event loop while Playwright has this thread's."""
    with ThreadPoolExecutor(1) as executor:
        yield executor
