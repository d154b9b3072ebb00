"""A real browser and real servers for the dashboard's tests."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from service.web import tokens
from tests.service.dashboard.support import sign_in
from tests.service.harness import RedisServer, Server

TIMEOUT_MILLISECONDS = 60_000
# The headless shell is Chromium's engine without the toolbar and windows, which take most of a test's time to draw.
BROWSERS = ["chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"]
# Shortens the pause before each call of `watch` in static/live.js, so that no test waits seconds for a refresh.
QUICK_POLLING = """
{
  const schedule = setTimeout;
  window.setTimeout = (action, delay, ...rest) => schedule(action, action.name === "watch" ? 300 : delay, ...rest);
}"""

expect.set_options(timeout=TIMEOUT_MILLISECONDS)


@pytest.fixture(scope="module")
def browser():
    """One browser for each test file. Playwright holds the thread's event loop, which other files' tests need."""
    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    if program is None:
        pytest.skip("these tests need Chromium; on Debian: sudo apt-get install chromium-headless-shell")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def page(browser):
    """A tab in a new profile. A script error, a content policy breach or a request to another host fails the test."""
    faults = []

    def note_message(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    def note_request(request):
        if urlsplit(request.url).hostname != "127.0.0.1":
            faults.append(request.url)

    with browser.new_context(ignore_https_errors=True) as context:
        context.set_default_timeout(TIMEOUT_MILLISECONDS)
        context.add_init_script(QUICK_POLLING)
        tab = context.new_page()
        tab.on("console", note_message)
        tab.on("request", note_request)
        tab.on("pageerror", lambda error: faults.append(error))
        tab.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        yield tab
    assert faults == []


@pytest.fixture(scope="module", params=["sqlite", "redis"])
def node(request, tmp_path_factory):
    """A server whose cache begins empty, once on SQLite and once on Redis."""
    folder = tmp_path_factory.mktemp("dashboard")
    with RedisServer(folder) as redis:
        flags = [f"--redis-url={redis.url}"] if request.param == "redis" else []
        with Server(folder, *flags) as running:
            running.redis_url = redis.url if flags else None
            yield running
    assert "Traceback" not in running.log


@pytest.fixture
def thread():
    """Another thread for running coroutines, because Playwright holds this thread's event loop."""
    with ThreadPoolExecutor(1) as executor:
        yield executor


@pytest.fixture(scope="session")
def guarded(tmp_path_factory):
    """An API node that has Redis and requires tokens."""
    folder = tmp_path_factory.mktemp("guarded") / "it's here"
    folder.mkdir()
    path = folder / "data" / "tokens.json"
    secrets = {scope: tokens.create(path, scope, scope) for scope in ("compile", "admin")}
    with RedisServer(folder) as redis, Server(folder, f"--redis-url={redis.url}") as server:
        server.redis, server.secrets, server.tokens_file = redis, secrets, path
        server.admin = {"Authorization": f"Bearer {secrets['admin']}"}
        yield server
    assert "Traceback" not in server.log
    assert secrets["admin"] not in server.log


@pytest.fixture
def signed_in(guarded, page):
    page.goto(f"{guarded.url}/admin")
    sign_in(page, guarded.secrets["admin"])
    expect(page.locator("h1")).to_have_text("Overview")
    return page
