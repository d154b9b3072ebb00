"""An artifact's pages, and the actions on an artifact."""

import json
import re

import pytest
from playwright.sync_api import expect

from benchmarks.workloads import WORKLOADS
from hlokiln.runtime.artifact import Artifact
from tests.emitters.support import lower
from tests.service.dashboard.support import button, compile_text, link, named, row, upload
from tests.service.harness import ROOT, wait_for

MARKUP = """<img src=x onerror=alert(1)>"'></title><script>alert(2)</script>{{7*7}}&amp;"""


@pytest.fixture(scope="module")
def transformer(server):
    """The key of a compiled 12-layer transformer, whose listings run to several pages."""
    function, arguments = WORKLOADS["transformer"]()
    return server.compile(lower(function, *arguments), query="?target=x86-64-v3")["key"]


def shown_lines(page):
    page.wait_for_load_state()  # The first lines of a listing show while the rest are still arriving.
    return page.locator(".code code").all_text_contents()


def test_a_transformer_is_drawn_as_one_layer(server, page, transformer):
    page.goto(f"{server.url}/admin/artifacts/{transformer}")
    # One layer is drawn apart if the first also computes what all layers share, such as the mask.
    expect(page.locator(".picture .head")).to_contain_text([re.compile("1[12] times")])
    assert page.locator(".picture li").count() < 20
    expect(page.locator(".launch", has_text="tanh").first).to_contain_text("matmul")
    expect(page.get_by_label("Time by stage").locator("th")).to_have_text(["simplify", "fuse", "emit", "llvm", "pack"])
    expect(row(page, "results")).to_contain_text("192.0 KiB")
    expect(page.get_by_label("Parameters").locator("li")).to_have_count(97)
    kernel = page.locator(".launch", has_text="rsqrt").get_by_role("link").first
    name = kernel.inner_text()
    kernel.click()
    expect(page.locator(".code :target code")).to_have_text(f"{name} {{")
    page.go_back()
    link(page.locator(".launch", has_text=name).first, "LLVM IR").click()
    expect(page.locator(".code :target code")).to_contain_text(f"@{name}(")


@pytest.mark.parametrize(("title", "part"), [("HLO", "hlo"), ("LLVM IR", "llvm"), ("Assembly", "asm")])
def test_a_long_listing_is_highlighted_paged_and_searched(server, page, transformer, title, part):
    lines = server.get(f"/artifacts/{transformer}/{part}").data.decode().splitlines()
    page.goto(f"{server.url}/admin/artifacts/{transformer}")
    controls = page.locator(".card > .fields")  # A search by role or label is slow across 1,000 highlighted lines.
    link(page.locator(".tabs"), title).click()
    link(controls, "Next").click()
    expect(page.locator("#L1001")).to_be_visible()
    assert shown_lines(page) == lines[1000:2000]
    colours = "spans => new Set(spans.map((span) => getComputedStyle(span).color)).size"
    assert page.locator(".code span").evaluate_all(colours) >= 3

    controls.get_by_text("Go to").click()
    name = page.locator(".menu a").last.inner_text()
    page.locator(".menu a").last.click()
    expect(page.locator(".code :target")).to_contain_text(name)
    expect(page.locator(".code :target > a")).to_be_in_viewport()

    sought = {"hlo": "TANH(", "llvm": "ret void", "asm": "retq"}[part]
    matches = [line for line in lines if sought.lower() in line]
    controls.get_by_label("Find lines").fill(sought)
    page.keyboard.press("Enter")
    expect(controls.get_by_text(f"{len(matches)} lines match")).to_be_visible()
    assert shown_lines(page) == matches
    plain_text = page.request.get(server.url + link(controls, "Plain text").get_attribute("href"))
    assert plain_text.text().splitlines() == lines


def test_finding_ignores_the_kind_of_white_space_and_shows_a_match_far_along_a_line(server, page):
    values = ", ".join(str(7000 + number) for number in range(400))
    module = f"""HloModule table
    ENTRY main {{
      x = s32[400] parameter(0)
      ROOT y = s32[400] add(x, s32[400] constant({{{values}}}))
    }}"""
    key = server.compile(module, query="?target=x86-64-v3")["key"]
    line = re.search(r"\tsubq\t\$\d+, %rsp", server.get(f"/artifacts/{key}/asm").data.decode())[0]
    for part, sought, shown in [("asm", " ".join(line.split()), line), ("hlo", "7298,  7299", "7298, 7299")]:
        page.goto(f"{server.url}/admin/artifacts/{key}/{part}")
        page.get_by_label("Find lines").fill(sought)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        assert shown in shown_lines(page)[0][:80]
        expect(page.get_by_label("Find lines")).to_be_focused()


def test_a_twin_is_found_by_its_name_and_a_short_key_gets_a_hint(server, page):
    module = named("elder")
    key = server.compile(module)["key"]
    page.goto(f"{server.url}/admin/playground")
    compile_text(page, module.replace("elder", "Younger"))
    expect(page.locator("#output")).to_contain_text("Younger shares this entry")
    wait_for(lambda: server.get("/entries?search=younger").json()["entries"])
    page.goto(f"{server.url}/admin/artifacts?search=younger")
    explanation = "Also sent as Younger. Modules that differ only in names share one entry."
    expect(row(page, "elder")).to_contain_text(explanation)

    page.get_by_label("Name or key").fill(key[:5])
    expect(page.locator("#entries")).to_contain_text("To find a key, type at least 6 of its digits")
    page.get_by_label("Name or key").fill(key[:6])
    expect(page.locator("#entries")).not_to_contain_text("To find a key")
    link(page, "elder").click()
    expect(page.locator(".twins")).to_have_text(explanation)


def test_a_message_goes_when_the_list_moves_on_and_a_refused_action_updates_its_row(server, page):
    _, kept = (server.compile(named(f"passing_{name}"))["key"] for name in ("gone", "kept"))
    page.goto(f"{server.url}/admin/artifacts?search=passing_")
    button(row(page, "passing_gone"), "Evict").click()
    with page.expect_navigation():
        button(page.get_by_role("dialog"), "Evict").click()
    assert page.locator("#notice").inner_text().startswith("Evicted passing_gone")
    page.get_by_label("Name or key").fill("passing_k")
    assert page.locator("#notice").inner_text() == ""
    expect(page.locator(".pager")).to_contain_text("1 artifact,")

    button(page, "Evict").click()
    server.request("PUT", f"/pins/late/{kept}")
    button(page.get_by_role("dialog"), "Evict").click()
    expect(page.locator("td.name .badge")).to_have_text("pinned")
    expect(page.get_by_role("dialog")).to_contain_text("pinned as late")
    server.request("DELETE", "/pins/late")


def test_pin_download_unpin_and_evict_by_keyboard(server, page):
    key = server.compile(named("kept_safe"))["key"]

    def press(control):
        control.focus()
        page.wait_for_load_state()
        page.keyboard.press("Enter")

    page.goto(f"{server.url}/admin/artifacts?search={key[:8]}")
    press(button(page, "Pin"))
    page.keyboard.press("Control+A")
    page.keyboard.type("release-1\n")
    expect(page.get_by_role("status")).to_have_text(f"Pinned kept_safe ({key[:12]}).")
    assert key in str([pin for pin in server.get("/pins").json()["pins"] if pin["label"] == "release-1"])
    expect(button(page, "Evict")).to_be_disabled()

    with page.expect_download() as download:
        press(link(page, "Download"))
    assert download.value.suggested_filename == f"kept_safe-{key[:12]}.kiln"
    assert Artifact(download.value.path().read_bytes()).key == key

    server.request("PUT", f"/pins/release-2/{key}")
    page.reload()
    press(button(page, "Unpin"))
    expect(page.get_by_label("Pins to remove")).to_have_value("release-1, release-2")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("Unpinned kept_safe")
    expect(button(page, "Pin")).to_be_focused()
    press(link(page, "kept_safe"))
    page.wait_for_url(f"**/{key}")
    press(button(page, "Evict"))
    expect(page.get_by_role("dialog")).to_contain_text(f"Evict kept_safe ({key[:12]})?")
    page.keyboard.press("Enter")  # The focus is on Cancel.
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert server.get(f"/artifacts/{key}").status == 200

    server.request("PUT", f"/pins/meanwhile/{key}")
    for key_press in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key_press)
    expect(page.get_by_role("dialog")).to_contain_text("pinned as meanwhile")
    server.request("DELETE", "/pins/meanwhile")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("Evicted kept_safe")
    assert page.goto(f"{server.url}/admin/artifacts/{key}").status == 404
    expect(page.get_by_text("There is no artifact")).to_be_visible()


def test_markup_in_names_and_errors_stays_text(server, page):
    module = json.loads((ROOT / "examples" / "request.json").read_text())["module"] | {"name": MARKUP}
    entry = module["computations"][-1]["instructions"][0]
    key = [server.compile({"module": module, "target": target}) for target in ("sm_80", "x86-64-v2")][-1]["key"]
    entry |= {"name": MARKUP, "opcode": MARKUP}
    assert server.post({"module": module}).status == 422

    def check():
        expect(page.locator("main")).to_contain_text("<img src=x onerror=alert(1)>")
        expect(page.locator("main :is(img, script)")).to_have_count(0)

    for path in (
        "",
        "/jobs",
        "/artifacts?search=<img",
        f"/artifacts/{key}/hlo?find={MARKUP}",
        "/artifacts/" + MARKUP[:28],
    ):
        page.goto(f"{server.url}/admin{path}")
        check()
    page.goto(f"{server.url}/admin/recompiles")
    link(page, MARKUP).click()
    expect(page.locator("h1")).to_have_text(MARKUP)
    link(page, key[:12]).click()
    expect(page).to_have_title(f"{MARKUP} · hlokiln")
    button(page, "Evict").click()
    expect(page.get_by_role("dialog").locator("h2")).to_have_text(f"Evict {MARKUP} ({key[:12]})?")
    check()

    page.goto(f"{server.url}/admin/playground")
    page.get_by_label("Module").fill(f"\n</textarea>{MARKUP}")
    button(page, "Compile").click()
    expect(page.locator(".code")).to_contain_text(MARKUP)
    expect(page.get_by_label("Module")).to_have_value(f"\n</textarea>{MARKUP}")
    check()
    page.goto(f"{server.url}/admin/warm")
    page.locator("[type=file]").set_input_files(upload(MARKUP[:28], MARKUP))
    check()


def test_no_page_overflows_a_narrow_screen(server, page, transformer):
    server.compile(named("long" * 60))
    page.set_viewport_size({"width": 340, "height": 640})
    artifact = f"/artifacts/{transformer}"
    for path in ("", "/artifacts", artifact, f"{artifact}/llvm", "/recompiles", "/jobs", "/playground", "/warm"):
        page.goto(f"{server.url}/admin{path}")
        assert page.evaluate("document.documentElement.scrollWidth") == 340, path


def test_the_theme_follows_the_system_until_it_is_chosen(server, page):
    light, dark, body = "rgb(245, 245, 243)", "rgb(20, 21, 23)", page.locator("body")
    page.goto(f"{server.url}/admin")
    expect(body).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", dark)
    button(page, "Theme").click()
    page.reload()
    expect(body).to_have_css("background-color", light)


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/nowhere", 404, "no such page"),
        ("?span=1y", 422, "15m, 2h"),
        ("/artifacts?sort=colour", 422, "but sort must be &#39;name&#39;, "),
        ("/artifacts?page=0", 422, "The address has page=0, but page must be 1 or more."),
        ("/artifacts?page=9999999999", 422, "but page must be at most 1,073,741,824."),
        ("/playground?line=top", 422, "but line must be a whole number."),
        ("/jobs?eager=perhaps", 422, "but eager must be 1 or 0."),
        ("/artifacts?page=99999", 200, "Artifacts"),
        ("/playground?draft=0", 404, "kept for a week"),
        ("/warm?batch=0", 404, "kept for an hour"),
    ],
)
def test_a_bad_url_gets_a_page_that_says_why(server, path, status, words):
    reply = server.get(f"/admin{path}")
    assert (reply.status, reply.headers["Content-Type"]) == (status, "text/html; charset=utf-8")
    assert words in reply.data.decode()
