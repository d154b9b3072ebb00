"""The pages that show what the fleet is doing. Each test runs on SQLite and on Redis."""

import asyncio
import json
import subprocess
import time
from collections import Counter
from datetime import datetime
from unittest import mock

from playwright.sync_api import expect

from hlokiln.adapters.repeatable import repeatable
from hlokiln.names import EAGER_OPERATIONS
from service.cache.stores.base import Changes, StoredEntry, slot
from service.cache.stores.redis import RedisStore
from service.cache.stores.sqlite import SqliteStore
from tests.emitters.hlo.support import to_proto
from tests.service.dashboard.support import button, chart, link, named, row, tile, upload
from tests.service.harness import ASYNC, wait_for


def test_the_overview_shows_a_first_command_and_then_updates_its_figures(node, page):
    page.goto(f"{node.url}/admin")
    expect(tile(page, "Hit rate")).to_have_text("–")  # noqa: RUF001
    command = page.locator(".command").first.inner_text()
    replies = [json.loads(subprocess.check_output(["sh", "-c", command], stderr=subprocess.DEVNULL)) for _ in range(4)]
    assert [reply["cache"] for reply in replies] == ["miss", "hit", "hit", "hit"]
    assert node.post("nonsense").status == 400

    link(page, "2 hours").focus()
    expect(tile(page, "Requests")).to_have_text("5")
    expect(tile(page, "Hit rate")).to_have_text("75.0%")
    expect(page.get_by_text("The cache is empty")).to_be_hidden()
    expect(link(page, "square")).to_have_attribute("href", f"/admin/artifacts/{replies[0]['key']}")
    expect(page.locator("#workers")).to_contain_text("idle")
    expect(page.locator(".u-legend", has_text="hit rate")).to_contain_text("%")
    expect(link(page, "2 hours")).to_be_focused()

    seconds = sum(node.get(f"/entries/{replies[0]['key']}").json()["timings"].values())
    for span in ("15 minutes", "2 hours", "24 hours", "30 days"):
        link(page, span).click()
        expect(link(page, span)).to_have_attribute("aria-current", "true")
        assert {label: sum(values) for label, values in chart(page, "Requests").items()} == {
            "hits": 3,
            "misses": 1,
            "failed": 1,
        }
        assert 0.95 < chart(page, "Compile latency")["p99"][0] / seconds < 1.05
        assert abs(sum(chart(page, "Compile time saved")["saved"]) - 3 * seconds) < 1e-5
    assert set(chart(page, "Cache size")["budget"]) == {10 << 30}


def test_jobs_move_from_queued_to_running_and_failures_have_their_cause(node, page):
    page.goto(f"{node.url}/admin/jobs")
    with node.stalled():
        node.wait_for_job(node.submit(named("under_way")), "running")
        node.submit(named("next_in_line"))
        node.warm(named("for_later"), target="aarch64")
        for name in ["rare", *["broken"] * 20]:
            node.post(named(name).replace("add(x, wide)", "add(x, c)"))
        expect(page.locator("#running td.name")).to_have_text(["under_way"])
        expect(page.locator("#queued td.name")).to_have_text(["next_in_line", "for_later"])
        expect(row(page, "for_later")).to_contain_text("aarch64 warming")
        expect(row(page, "broken")).to_contain_text("invalid module instruction 'y' (add)")
        expect(page.locator("#failed td.name")).to_contain_text(["broken", "rare"])
        with node.stalled("parse"):
            node.submit(named("unread"))
            expect(page.locator("#queued")).to_contain_text("1 module still to parse")
        link(page, "Overview").click()
        expect(page.locator("#workers")).to_contain_text("under_way")
        expect(tile(page, "Queued now")).to_have_text("3")
        assert max(chart(page, "Queue depth")["waiting"]) >= 1
    expect(link(page, "for_later")).to_be_visible()


def test_recompiles_say_what_changed(node, page):
    versions = [named("ragged", length) for length in (4, 5, 6)]
    keys = [node.compile(module)["key"] for module in versions]
    node.request("DELETE", f"/entries/{keys[0]}")
    node.request("DELETE", f"/entries/{keys[1]}")
    node.compile(versions[0])
    module = named("portable")
    for target in ("aarch64", "sm_90"):
        node.compile(module, query=f"?target={target}")

    page.goto(f"{node.url}/admin/recompiles")
    expect(page.locator("td.name")).to_have_text(["ragged", "portable"])
    expect(row(page, "portable")).to_contain_text("the target was aarch64, is sm_90")
    link(page, "ragged").click()
    changes = ["had left the cache", "parameter 0 was f32[5], is f32[6]", "was f32[4], is f32[5]", "the first"]
    expect(page.locator("td.prose")).to_contain_text(changes)
    expect(row(page, "evicted")).to_contain_text([keys[1][:12]])
    link(page, keys[2][:12]).click()
    expect(page.locator("section", has_text="Why it was a miss")).to_contain_text(changes[1])
    page.goto(f"{node.url}/admin/artifacts/{keys[0]}")
    expect(page.locator("section", has_text="Why it was a miss")).to_contain_text(changes[0])


def test_warming_dropped_and_chosen_files(node, page):
    page.goto(f"{node.url}/admin/warm")
    page.get_by_label("Target").select_option("aarch64")
    page.get_by_label("Pin as").fill("no spaces")
    files = [upload("windows.hlo", "\ufeff" + named("first").replace("\n", "\r\n")), upload("notes.txt", "Buy milk.")]
    page.locator("[type=file]").set_input_files(files)
    expect(page.locator("form .error")).to_contain_text("label has up to 128 letters")

    page.get_by_label("Pin as").fill("v2")
    with node.stalled():
        page.get_by_label("Pin as").press("Enter")  # The files are still chosen.
        expect(row(page, "windows.hlo")).to_contain_text("running to be pinned as v2")
        expect(row(page, "notes.txt")).to_contain_text("failed not pinned line 1")
    expect(row(page, "windows.hlo")).to_contain_text("done pinned as v2 compiled for aarch64")

    script = "text => { const data = new DataTransfer(); data.items.add(new File([text], 'dropped.hlo')); return data }"
    page.dispatch_event(".dropzone", "drop", {"dataTransfer": page.evaluate_handle(script, named("second"))})
    expect(page.locator("#batch h2")).to_have_text("2 of 3 warm 1 failed")
    expect(page.locator("td.pins")).to_have_text(["pinned as v2", "pinned as v2", "not pinned"])
    pins = node.get("/pins").json()["pins"]
    assert [(pin["label"], pin["name"], pin["target"]) for pin in pins] == [
        ("v2", "first", "aarch64"),
        ("v2", "second", "aarch64"),
    ]
    link(row(page, "dropped.hlo"), "compiled").click()
    button(page, "Remove the pin v2").click()
    button(page.get_by_role("dialog"), "Unpin").click()
    wait_for(lambda: len(node.get("/pins").json()["pins"]) == 1)


def test_a_late_label_and_a_corrected_file(node, page):
    pins = page.locator("td.pins")
    page.goto(f"{node.url}/admin/warm")
    page.locator("[type=file]").set_input_files([upload("good.hlo", named("good")), upload("bad.hlo", "HloModule")])
    expect(page.locator("#batch h2")).to_have_text("1 of 2 warm 1 failed")
    page.get_by_label("Pin as").fill("late")
    page.locator("[type=file]").set_input_files(upload("bad.hlo", named("mended")))
    expect(page.locator("#batch h2")).to_have_text("2 of 2 warm")
    expect(pins).to_have_text(["pinned as late", "not pinned"])
    button(page, "Pin the files below too").click()
    expect(pins).to_have_text(["pinned as late", "pinned as late"])
    assert {pin["name"] for pin in node.get("/pins").json()["pins"] if pin["label"] == "late"} == {"good", "mended"}
    node.request("DELETE", "/pins/late")


def test_every_refused_request_is_counted_and_listed_with_its_repeats(node, page):
    before, broken = node.stats()["failures"], named("stubborn").replace("add(x, wide)", "add(x, c)")
    replies = {
        "unknown target 'z80'": node.post(named("astray"), query="?target=z80"),
        "unknown target 'vax'": node.post(named("astray"), ASYNC, "?target=vax"),
        "not valid gzip": node.post(b"plain", {"Content-Encoding": "gzip"}),
        "unsupported media type": node.post(b"plain", {"Content-Encoding": "rot13"}),
        "the body is empty": node.post(b""),
        "modules: Field required": node.request("POST", "/warm", json={}),
    }
    ids = [node.post(broken).headers["X-Request-Id"] for _ in range(10)]
    assert node.stats()["failures"] == before + 16

    page.goto(f"{node.url}/admin/jobs")
    for words, reply in replies.items():
        expect(row(page, words)).to_contain_text(reply.headers["X-Request-Id"])
    repeats = row(page, "stubborn")
    expect(repeats.locator(".times")).to_have_text("10")
    repeats.get_by_text("9 earlier").click()
    ids.append(node.post(broken).headers["X-Request-Id"])
    expect(repeats.locator(".times")).to_have_text("11")
    assert repeats.locator(".ids code").all_inner_texts() == ids[::-1]
    expect(repeats.get_by_text(ids[0])).to_be_visible()  # The refresh has left the list open.


def test_charts_over_several_days(node, page, thread):
    now, hits_by_age = time.time(), {31: 7000, 20: 500, 3: 40, 2: 9}

    async def fill():
        store = RedisStore(node.redis_url) if node.redis_url else SqliteStore(node.data_dir)
        for days, hits in hits_by_age.items():
            with mock.patch(f"{type(store).__module__}.time", time=lambda days=days: now - days * 86400):
                await store.write(Changes(counts=Counter(hits=hits), peaks={"queued": hits}))
        await store.close()

    thread.submit(asyncio.run, fill()).result()
    page.goto(f"{node.url}/admin?span=24h")
    today = int(tile(page, "Requests").inner_text())
    link(page, "30 days").click()
    expect(tile(page, "Requests")).to_have_text(str(today + 549))
    expect(link(page, "30 days")).to_be_focused()
    assert chart(page, "Queue depth")["waiting"][:3] == [500, 40, 9]

    # Pointing at the busiest interval shows its day and its value. The chart has 120 intervals of 6 hours.
    figure = page.locator("figure", has_text="Requests per 6 h")
    plot = figure.locator(".u-over")
    plot.hover(position={"x": plot.bounding_box()["width"] * (119 - 80) / 119, "y": 20})
    start = datetime.fromtimestamp(slot(6 * 3600, now - 20 * 86400))
    expect(figure.locator(".u-legend")).to_contain_text(f"{start:%b} {start.day} {start:%H:%M}")
    expect(figure.locator(".u-series", has_text="hits")).to_contain_text("500")


def test_eager_operations_are_folded_away_and_never_compared(node, page):
    def eager(length):
        return repeatable(to_proto(named("eager", length)), EAGER_OPERATIONS)

    replies = [node.compile(eager(length)) for length in (5, 6)]
    assert not any(reply.get("why") for reply in replies)
    node.compile(named("real_function"))
    page.goto(f"{node.url}/admin/recompiles")
    expect(page.locator("main")).not_to_contain_text(EAGER_OPERATIONS)
    page.goto(f"{node.url}/admin/artifacts")
    expect(row(page, "real_function")).to_be_visible()
    expect(row(page, EAGER_OPERATIONS)).to_have_count(0)
    link(page, "2 eager operations").click()
    expect(page.locator("td.name")).to_have_text([EAGER_OPERATIONS] * 2)

    with node.stalled():
        job = node.submit(eager(7))
        node.wait_for_job(job, "running")
        page.goto(f"{node.url}/admin/jobs")
        expect(link(page.locator("#running"), "1 eager operation")).to_be_visible()
        expect(page.locator("#running td.name")).to_have_count(0)
        link(page.locator("#running"), "1 eager operation").click()
        expect(page.locator("#running td.name")).to_have_text(EAGER_OPERATIONS)
    node.wait_for_job(job)


def test_searching_sorting_and_paging(node, page, thread):
    record = node.get(f"/entries/{node.compile(named('pattern'))['key']}").json()

    async def fill():
        store, changes = RedisStore(node.redis_url) if node.redis_url else SqliteStore(node.data_dir), Changes()
        for number in range(120):
            fields = record | {"name": f"Layer_{number:03}", "target": "sm_80" if number % 3 else "x86-64-v2"}
            changes.entries[f"{number:064x}"] = StoredEntry(
                json.dumps(fields).encode(), b"x" * (1 + number * 7 % 120 * 99)
            )
            changes.uses[f"{number:064x}"] = 1 + number * 11 % 120
        await store.write(changes)
        await store.close()

    thread.submit(asyncio.run, fill()).result()
    names = page.locator("td.name")
    page.goto(f"{node.url}/admin/artifacts")
    page.keyboard.press("/")
    page.keyboard.type("layer_")
    expect(page.locator(".pager")).to_contain_text("120 artifacts, page 1 of 3")
    for column, first in [("Size", 17), ("Hits", 109), ("Name", 0), ("Name", 119)]:
        page.get_by_role("columnheader").get_by_role("link", name=column).click()
        expect(names.first).to_have_text(f"Layer_{first:03}")
    link(page, "Last").click()
    expect(names).to_have_text([f"Layer_{number:03}" for number in range(19, -1, -1)])

    page.get_by_label("Target").select_option("x86-64-v2")
    expected = [f"Layer_{number:03}" for number in range(117, -1, -3)]
    expect(names).to_have_text(expected)
    page.goto(page.url)  # The URL alone must restore the search, the filter and the order.
    expect(names).to_have_text(expected)
    page.get_by_label("Pinned").check()
    expect(page.get_by_text("No artifact matches.")).to_be_visible()
