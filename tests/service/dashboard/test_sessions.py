"""Signing in and out, on a fleet of two API nodes that require tokens."""

import hashlib
import itertools
import json
import subprocess
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

from service.cache.stores.redis import PREFIX
from service.dashboard.common import sessions
from service.web import tokens
from tests.service.dashboard.proxy import tls_proxy
from tests.service.dashboard.support import ACTION, button, compile_text, link, named, row, sign_in, tile, upload
from tests.service.harness import HLOKILN, Server, environment, problem, wait_for


@pytest.fixture(scope="module")
def second(guarded, tmp_path_factory):
    """Another API node, which shares the first one's Redis and tokens."""
    flags = f"--redis-url={guarded.redis.url}", f"--tokens-file={guarded.tokens_file}"
    with Server(tmp_path_factory.mktemp("second"), *flags) as server:
        yield server
    assert "Traceback" not in server.log


def cookie_of(page):
    (cookie,) = page.context.cookies()
    return cookie["value"].strip('"')


def statuses(cookie, *nodes, name=sessions.COOKIE):
    return [node.get("/admin/warm", {"Cookie": f"{name}={cookie}"}).status for node in nodes]


def mark_of(cookie):
    return f"{PREFIX}:blob:session:{hashlib.sha256(cookie.encode()).hexdigest()}"


def test_signing_in_and_out(guarded, page):
    assert page.goto(f"{guarded.url}/admin/artifacts?sort=hits").status == 401
    for secret, words in [("hlk_guess", "unknown or revoked"), (guarded.secrets["compile"], "this one has compile")]:
        sign_in(page, secret)
        expect(page.locator("form .error")).to_contain_text(words)
    sign_in(page, f" {guarded.secrets['admin']} ")
    expect(page.locator("h1")).to_have_text("Artifacts")
    assert page.url.endswith("?sort=hits")

    (cookie,) = page.context.cookies()
    assert (cookie["httpOnly"], cookie["path"], cookie["sameSite"]) == (True, "/admin", "Lax")
    assert guarded.secrets["admin"] not in cookie["value"]
    copy = {"Cookie": f"{cookie['name']}={cookie['value']}"}
    assert [guarded.get(path, copy).status for path in ("/admin", "/stats")] == [200, 401]
    button(page, "Sign out").click()
    expect(page.locator("h1")).to_have_text("Sign in")
    assert guarded.get("/admin", copy).status == 401


def test_revoking_a_token_ends_its_session(guarded, page):
    secret = tokens.create(guarded.tokens_file, "leaver", "admin")
    wait_for(lambda: guarded.get("/stats", {"Authorization": f"Bearer {secret}"}).status == 200)
    page.goto(f"{guarded.url}/admin")
    sign_in(page, secret)
    expect(page.locator("h1")).to_have_text("Overview")
    playground = page.context.new_page()
    playground.goto(f"{guarded.url}/admin/playground")
    playground.get_by_label("Module").fill("unsaved work")
    tokens.revoke(guarded.tokens_file, "leaver")
    expect(page.locator("h1")).to_have_text("Sign in")
    button(playground, "Compile").click()
    sign_in(playground, guarded.secrets["admin"])
    expect(playground.get_by_label("Module")).to_have_value("unsaved work")


def test_the_sign_in_form_has_a_size_limit(guarded):
    assert "4096 bytes" in problem(guarded.request("POST", "/admin/sign-in", body=b"x" * 5000, headers=ACTION), 413)


def test_the_command_on_the_sign_in_page_makes_a_token_that_works(guarded, page, tmp_path):
    page.goto(f"{guarded.url}/admin")
    variables = environment(PATH=str(Path(HLOKILN).parent), XDG_CACHE_HOME=str(tmp_path))
    command = page.locator("form code").inner_text()
    secret = subprocess.check_output(command, shell=True, cwd=tmp_path, env=variables, text=True).strip()
    wait_for(lambda: guarded.get("/stats", {"Authorization": f"Bearer {secret}"}).status == 200, seconds=20)
    sign_in(page, secret)
    expect(page.locator("h1")).to_have_text("Overview")


def test_a_session_expires_whatever_the_store_says(guarded, signed_in):
    page, secret, redis = signed_in, guarded.secrets["admin"], guarded.redis.client
    (cookie,) = page.context.cookies()
    lifetimes = [cookie["expires"] - time.time(), redis.ttl(mark_of(cookie_of(page)))]
    assert lifetimes == pytest.approx([12 * 3600] * 2, abs=300)

    def dated(age):
        """Return the session's cookie as it would be at this age, with a mark in the store that never expires."""
        value = sessions.cipher(tokens.sha256(secret)).encrypt_at_time(secret.encode(), int(time.time()) - age).decode()
        redis.rpush(mark_of(value), *redis.lrange(mark_of(cookie_of(page)), 0, -1))
        return value

    assert statuses(dated(12 * 3600 - 300), guarded) == [200]
    page.context.add_cookies([cookie | {"value": dated(12 * 3600 + 2)}])
    expect(page.locator("h1")).to_have_text("Sign in")


def test_writing_to_redis_forges_no_session(guarded, signed_in):
    redis, token_sha256 = guarded.redis.client, tokens.sha256(guarded.secrets["admin"])
    (genuine_mark,) = redis.lrange(mark_of(cookie_of(signed_in)), 0, -1)
    # Earlier releases stored the token's hash in each session, so whoever can read Redis may know it.
    earlier_mark = json.dumps({"version": 1, "token_sha256": token_sha256})
    sealed = [sessions.cipher(token_sha256).encrypt(text.encode()).decode() for text in (token_sha256, "hlk_guess")]
    for cookie in ["chosen", token_sha256, *sealed]:
        for mark in (genuine_mark, earlier_mark):
            redis.delete(mark_of(cookie))
            redis.rpush(mark_of(cookie), mark)
            assert statuses(cookie, guarded) + statuses(cookie, guarded, name="hlokiln_session") == [401, 401]
    guarded.request("POST", "/admin/sign-out", headers=ACTION | {"Cookie": "hlokiln_session=chosen"})
    assert not redis.exists(mark_of("chosen"))  # A node of an earlier release would have accepted it.


def test_an_admin_signs_in_evicts_and_signs_out_while_redis_is_full(guarded, second, page):
    key = guarded.compile(named("too_much"), guarded.admin)["key"]
    guarded.redis.client.config_set("maxmemory", 1)
    try:
        page.goto(f"{guarded.url}/admin/artifacts?search=too_much")
        sign_in(page, guarded.secrets["admin"])
        button(page, "Evict").click()
        assert statuses(cookie := cookie_of(page), second) == [200]
        button(page.get_by_role("dialog"), "Evict").click()
        expect(page.get_by_role("status")).to_contain_text("Evicted too_much")
        assert second.get(f"/entries?search={key}", guarded.admin).json()["entries"] == []
        button(page, "Sign out").click()
        expect(page.locator("h1")).to_have_text("Sign in")
        assert statuses(cookie, guarded, second) == [401, 401]
    finally:
        guarded.redis.client.config_set("maxmemory", 0)


def test_signing_out_and_failing_during_an_outage_both_count_afterwards(guarded, second, signed_in):
    page, cookie, module = signed_in, cookie_of(signed_in), named("in_the_dark")
    before = guarded.get("/stats", guarded.admin).json()["failures"]
    guarded.redis.stop()
    try:
        for headers in [{}, {}, {"Prefer": "respond-async"}]:
            assert guarded.post(module, guarded.admin | headers).status == 503
        assert page.reload().status == 503
        button(page, "Sign out").click()
        expect(page.locator("h1")).to_have_text("Sign in")
    finally:
        guarded.redis.start()
    assert statuses(cookie, guarded) == [401]
    wait_for(lambda: statuses(cookie, second) == [401], seconds=20)

    sign_in(page, guarded.secrets["admin"])
    link(page, "Jobs").click()
    expect(row(page, "in_the_dark").first).to_contain_text("unavailable the cache in Redis failed")
    wait_for(lambda: sum(map(int, row(page, "in_the_dark").locator(".times").all_inner_texts())) == 3)
    assert guarded.get("/stats", guarded.admin).json()["failures"] == before + 3


def test_two_nodes_behind_one_address_with_tls(guarded, second, page, tmp_path):
    with tls_proxy(tmp_path, guarded, second) as (url, forwarded):
        page.goto(f"{url}/admin")
        sign_in(page, guarded.secrets["admin"])
        requests = int(tile(page, "Requests").inner_text())
        assert page.context.cookies()[0]["secure"]
        cookie = cookie_of(page)

        link(page, "Playground").click()
        compile_text(page, named("balanced"))
        link(page, "Kernels").click()
        expect(page.locator(".fused")).to_have_text("add")
        link(page, "Warm").click()
        page.wait_for_url("**/warm")
        page.locator("[type=file]").set_input_files(upload("spread.hlo", named("spread")))
        expect(page.locator("#batch h2")).to_have_text("1 of 1 warm")
        page.goto(f"{url}/admin/jobs/")  # This is redirected, and must stay on the proxy's address and on TLS.
        assert page.url == f"{url}/admin/jobs"
        link(page, "Overview").click()
        expect(tile(page, "Requests")).to_have_text(str(requests + 2))
        button(page, "Sign out").click()
        expect(page.locator("h1")).to_have_text("Sign in")
    assert statuses(cookie, guarded, second) == [401, 401]
    # Each action and the page that follows it reached different nodes.
    actions = [position for position, (_, method) in enumerate(forwarded) if method == "POST"]
    assert len(actions) == 4 and all(forwarded[position][0] is not forwarded[position + 1][0] for position in actions)


def test_recompiles_by_two_workers_at_once_have_true_reasons(guarded, second, signed_in):
    page, headers, length_of = signed_in, guarded.admin | {"Prefer": "respond-async"}, {}
    for lengths in [(11, 12), (13, 14)]:  # The first pair has no earlier version, and the second shares one.
        with guarded.stalled(), second.stalled():
            modules = [named("racing", length) for length in lengths]
            assert [guarded.post(module, headers).status for module in modules] == [202, 202]
            wait_for(lambda: guarded.get("/stats", guarded.admin).json()["running"] == 2)
        length_of |= {guarded.compile(module, guarded.admin)["key"][:12]: n for module, n in zip(modules, lengths)}

    page.goto(f"{guarded.url}/admin/recompiles?name=racing")
    lengths = [length_of[key] for key in page.locator("td code").all_inner_texts()]
    changes = [f"parameter 0 was f32[{before}], is f32[{now}]" for now, before in itertools.pairwise(lengths)]
    assert page.locator(".reasons li:first-child").all_inner_texts() == [*changes, "the first compile on record"]
    page.locator("td a").nth(2).click()
    expect(page.locator("section", has_text="Why it was a miss")).to_contain_text(changes[2])
