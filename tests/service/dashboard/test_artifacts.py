"""An artifact's pages, the actions on an artifact, and the playground."""

import json

import pytest
from playwright.sync_api import expect

from benchmarks.workloads import WORKLOADS
from hlokiln.runtime.artifact import Artifact
from tests.emitters.support import lower, normal
from tests.service.dashboard.support import button, link, named, row, upload
from tests.service.harness import ROOT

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
    expect(page.locator(".picture .head")).to_contain_text(["12 times"])
    assert page.locator(".picture li").count() < 20
    expect(page.locator(".launch", has_text="tanh")).to_contain_text("matmul")
    expect(page.get_by_label("Time by stage").locator("th")).to_have_text(["simplify", "fuse", "emit", "llvm", "pack"])
    expect(row(page, "results")).to_contain_text("192.0 KiB")
    expect(page.get_by_label("Parameters").locator("li")).to_have_count(97)
    kernel = page.locator(".launch", has_text="exponential").get_by_role("link")
    name = kernel.inner_text()
    kernel.click()
    expect(page.locator(".code :target code")).to_have_text(f"{name} {{")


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
    expect(page.get_by_role("status")).to_have_text("Pinned.")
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
    expect(page.get_by_role("status")).to_have_text("Unpinned.")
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
    expect(page.get_by_role("status")).to_have_text("Evicted.")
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


def test_every_example_compiles(server, page):
    page.goto(f"{server.url}/admin/playground")
    menu = page.locator(".heading").get_by_label("Examples")
    examples = menu.get_by_role("link").all_inner_texts()
    assert len(examples) == len(list((ROOT / "service" / "dashboard" / "examples").iterdir()))
    for example in examples:
        link(menu, example).click()
        expect(link(menu, example)).to_have_attribute("aria-current", "true")
        page.wait_for_load_state()
        button(page, "Compile").click()
        expect(page.locator(".code")).to_contain_text("define void @hlokiln_main")


def test_the_playground_keeps_the_text_the_tab_and_the_target(server, page):
    text, editor = named("toy"), page.get_by_label("Module")
    page.goto(f"{server.url}/admin/playground")
    button(page, "Compile").click()
    expect(page.locator("form .error")).to_contain_text("no module to compile")
    editor.fill(text)
    page.get_by_label("Target").select_option("sm_90")
    editor.press("Control+Enter")
    link(page, "PTX").click()
    expect(page.locator(".code")).to_contain_text(".target sm_90")
    page.wait_for_load_state()
    shared = page.url

    editor.fill(text.replace("add(", "subtract("))
    page.get_by_label("Target").select_option("sm_80")
    link(page, "Kernels").click()
    expect(page.locator(".fused")).to_have_text("add")
    page.reload()
    expect(editor).to_have_value(text.replace("add(", "subtract("))
    button(page, "Compile").click()
    expect(page.locator(".fused")).to_have_text("subtract")
    expect(page.locator("#output .badge")).to_have_text("sm_80")
    page.goto(shared)
    expect(editor).to_have_value(text)


@pytest.mark.parametrize("ending", ["\r\n", "\r"])
@pytest.mark.parametrize(
    ("mistake", "words", "line"), [("add(x, wide", "line 7", "7"), ("add(x, c)", "the same shape", "6")]
)
def test_the_playground_shows_an_error_at_its_line(server, page, mistake, ending, words, line):
    page.goto(f"{server.url}/admin/playground")
    text = named("slip").replace("add(x, wide)", mistake).replace("\n", ending)
    page.locator("[type=file]").set_input_files(upload("slip.hlo", text.encode("utf-16")))
    expect(page.locator("#output .error")).to_contain_text(words)
    expect(page.locator(".gutter mark")).to_have_text(line)
    expect(page.locator(".fault span").first).to_have_text(line)


def test_the_playground_shows_an_error_in_stablehlo_at_its_line(server, page):
    page.goto(f"{server.url}/admin/playground?example=layer_norm_in_StableHLO")
    editor = page.get_by_label("Module")
    editor.fill(editor.input_value().replace("%x, %mean", "%x, %typo"))
    button(page, "Compile").click()
    expect(page.locator("#output .error")).to_contain_text("line 5, column 39: use of undeclared SSA value")
    expect(page.locator(".gutter mark")).to_have_text("5")


def test_the_playground_can_turn_contraction_off(server, page):
    page.goto(f"{server.url}/admin/playground")
    page.get_by_label("Module").fill(named("strict"))
    page.get_by_label("No contraction").check()
    page.reload()
    expect(page.get_by_label("No contraction")).to_be_checked()
    button(page, "Compile").click()
    page.locator("#output .facts a").click()
    expect(page.locator(".facts .badge", has_text="allow_")).to_have_text("allow_contraction: false")


def test_the_playground_takes_a_binary_proto(server, page):
    def cube(x):
        return x * x * x

    proto = lower(cube, normal(7))
    key = server.compile(proto, query="?target=x86-64-v3")["key"]
    page.goto(f"{server.url}/admin/playground")
    page.get_by_label("Target").select_option("x86-64-v3")
    page.locator("[type=file]").set_input_files(upload("model.pb", proto))
    expect(page.locator("#output .facts a")).to_have_attribute("href", f"/admin/artifacts/{key}")
    expect(page.get_by_placeholder("model.pb is binary")).to_be_empty()
    page.get_by_label("Target").select_option("x86-64-v2")
    button(page, "Compile").click()
    expect(page.locator("#output .facts")).to_contain_text("jit_cube x86-64-v2")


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
        ("/artifacts?sort=colour", 422, "sort"),
        ("/artifacts?page=0", 422, "page"),
        ("/artifacts?page=99999", 200, "Artifacts"),
        ("/playground?draft=0", 404, "kept for a week"),
        ("/warm?batch=0", 404, "kept for an hour"),
    ],
)
def test_a_bad_url_gets_a_page_that_says_why(server, path, status, words):
    reply = server.get(f"/admin{path}")
    assert (reply.status, reply.headers["Content-Type"]) == (status, "text/html; charset=utf-8")
    assert words in reply.data.decode()
