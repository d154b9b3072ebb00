"""Who may see a page, requests from other sites, and outages, on an API node that has Redis and requires tokens."""

import asyncio
import functools
import http.server
import threading

from playwright.sync_api import expect

from service.cache.stores.redis import RedisStore
from service.dashboard.views import ROUTES
from tests.service.dashboard.support import ACTION, button, link, named, tile
from tests.service.harness import problem


def test_every_route_needs_an_admin(guarded):
    lesser = {"Authorization": f"Bearer {guarded.secrets['compile']}", "Cookie": "hlokiln_session=guess"}
    answered = set()
    for route in ROUTES:
        (method,) = route.methods
        for headers in ({}, lesser):
            reply = guarded.request(method, route.path.replace("{", "").replace("}", ""), headers=headers | ACTION)
            assert "default-src 'none'; script-src 'self'" in reply.headers["Content-Security-Policy"]
            answered |= {route.path} if reply.status != 401 else set()
    assert answered == {"/admin/sign-out", "/admin/trouble", "/admin/static/{path:path}", "/admin/{path:path}"}
    assert guarded.get("/admin", guarded.admin).status == 200
    assert guarded.get("/administration").headers["Content-Type"] == "application/problem+json"


def test_a_page_of_another_origin_can_do_nothing(guarded, signed_in, tmp_path):
    key = guarded.compile(named("precious"), guarded.admin)["key"]
    evict = f"/admin/artifacts/{key}/evict"
    # Another port of the same host counts as the same site, so the browser does send the cookie.
    (tmp_path / "index.html").write_text(
        f'<form method="post" action="{guarded.url}{evict}"><button>Go</button></form>'
    )
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as neighbour:
        threading.Thread(target=neighbour.serve_forever, daemon=True).start()
        other = signed_in.context.new_page()
        other.goto(f"http://127.0.0.1:{neighbour.server_port}/")
        neighbour.shutdown()
    script = "([url, headers]) => fetch(url, {method: 'POST', credentials: 'include', headers}).catch(() => 'refused')"
    assert other.evaluate(script, [guarded.url + evict, ACTION]) == "refused"
    button(other, "Go").click()
    expect(other.locator("body")).to_contain_text("other origins are refused")
    # Even if a proxy removed the Origin header, a plain form would be refused for lacking the script's header.
    assert "own script" in problem(guarded.request("POST", evict, headers=guarded.admin), 403)
    assert guarded.get(f"/artifacts/{key}", guarded.admin).status == 200
    assert guarded.request("POST", evict, headers=guarded.admin | ACTION).status == 204


def test_what_another_node_has_evicted_cannot_be_acted_on(guarded, thread):
    key = guarded.compile(named("elsewhere"), guarded.admin)["key"]

    async def evict():
        store = RedisStore(guarded.redis.url).namespaces()  # An entry for one of the newer targets is in the second.
        assert await store.delete(key)
        await store.close()

    thread.submit(asyncio.run, evict()).result()
    for action in ("pin", "evict"):
        path, headers = f"/admin/artifacts/{key}/{action}", guarded.admin | ACTION
        assert "no artifact" in problem(guarded.request("POST", path, fields={"label": "v1"}, headers=headers), 404)


def test_a_full_redis_shows_a_banner_and_its_failures_are_listed_later(guarded, signed_in):
    link(signed_in, "Jobs").click()
    guarded.redis.client.config_set("maxmemory", 1)
    try:
        assert guarded.post(named("no_room"), guarded.admin).status == 503
        expect(signed_in.locator("#outage")).to_contain_text("maxmemory")
    finally:
        guarded.redis.client.config_set("maxmemory", 0)
    expect(signed_in.locator("#failed")).to_contain_text("no_room")
    expect(signed_in.locator("#outage")).to_be_hidden()


def test_pages_say_when_redis_is_down_and_recover(guarded, signed_in):
    overview, playground, text = signed_in, signed_in.context.new_page(), named("patient")
    requests = int(tile(overview, "Requests").inner_text())
    playground.goto(f"{guarded.url}/admin/playground")
    playground.get_by_label("Module").fill(text)
    searcher = signed_in.context.new_page()
    searcher.goto(f"{guarded.url}/admin/artifacts")
    guarded.redis.stop()
    try:
        searcher.get_by_label("Name or key").fill("absent")
        expect(searcher.locator("#outage")).to_be_visible()
        for page in (overview, playground):
            expect(page.locator("#outage")).to_contain_text("The cache in Redis failed")
        button(playground, "Compile").click()
        expect(playground.locator("form .error")).to_contain_text("Redis")
        latecomer = signed_in.context.new_page()
        assert latecomer.goto(f"{guarded.url}/admin/artifacts").status == 503
        expect(latecomer.locator("main")).to_contain_text("Redis")
    finally:
        guarded.redis.start()
    expect(latecomer.locator("h1")).to_have_text("Artifacts")
    expect(searcher.get_by_text("No artifact matches.")).to_be_visible()
    expect(playground.locator("#outage")).to_be_hidden()
    button(playground, "Compile").click()
    expect(link(playground, "patient")).to_be_visible()
    expect(tile(overview, "Requests")).to_have_text(str(requests + 1))
    expect(overview.locator("#outage")).to_be_hidden()
