"""The playground."""

import json

import pytest
from playwright.sync_api import expect

from tests.emitters.support import lower, normal
from tests.service.dashboard.support import button, compile_text, link, named, upload
from tests.service.harness import ROOT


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
def test_the_playground_shows_an_error_in_a_saved_file_at_its_line(server, page, ending):
    page.goto(f"{server.url}/admin/playground")
    text = named("slip").replace("add(x, wide)", "add(x, c)").replace("\n", ending)
    page.locator("[type=file]").set_input_files(upload("slip.hlo", text.encode("utf-16")))
    expect(page.locator("#output .error")).to_contain_text("the same shape")
    expect(page.locator(".gutter mark")).to_have_text("6")
    expect(page.locator(".fault span").first).to_have_text("6")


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


def test_each_mistake_is_selected_in_the_editor(server, page):
    module = named("slip").replace("  ROOT", "  /* 🔥 */ ROOT")
    mistakes = [
        module.replace("add(x, wide)", "add(x, wide«»"),
        module.replace("add(x, wide)", "add(x, «typo»)"),
        module.replace("y = f32[4]", "y = «f32[5]»"),
        json.dumps({"module": module.replace("add(", "«plus»(")}, indent=1, ensure_ascii=False),
    ]
    marked = (
        "({value, selectionStart: a, selectionEnd: b}) => `${value.slice(0, a)}«${value.slice(a, b)}»${value.slice(b)}`"
    )
    page.goto(f"{server.url}/admin/playground")
    for expected in mistakes:
        compile_text(page, expected.replace("«", "").replace("»", ""))
        assert page.get_by_label("Module").evaluate(marked) == expected
        expect(page.locator(".gutter mark")).to_have_text(str(expected[: expected.index("«")].count("\n") + 1))
    assert page.locator(".fault code").last.inner_text().strip() == "^^^^"


def test_the_text_always_belongs_to_the_output_or_the_output_says_so(server, page):
    first, second, editor = named("first"), named("second"), page.get_by_label("Module")
    stale = page.get_by_text("Out of date")
    page.goto(f"{server.url}/admin/playground")
    compile_text(page, first)
    page.get_by_label("Target").select_option("sm_90")
    expect(stale).to_be_visible()
    compile_text(page, second)
    expect(stale).to_be_hidden()
    page.go_back()
    expect(page.locator("#output .facts a")).to_have_text("first")
    assert (editor.input_value(), page.get_by_label("Target").input_value(), stale.is_visible()) == (
        first,
        "host",
        False,
    )

    editor.fill("abandoned")
    expect(stale).to_be_visible()
    link(page, "Warm").click()
    page.wait_for_url("**/warm")
    page.go_back()
    assert (editor.input_value(), stale.is_visible()) == (first, False)
    button(page, "Restore the edit").click()
    assert (editor.input_value(), stale.is_visible()) == ("abandoned", True)
    editor.fill(first)
    expect(stale).to_be_hidden()


def test_the_controls_follow_a_pasted_request(server, page):
    page.goto(f"{server.url}/admin/playground")
    page.get_by_label("Target").select_option("aarch64")
    page.get_by_label("Excess precision").check()
    compile_text(
        page, json.dumps({"module": named("sent"), "target": "sm_80", "options": {"allow_contraction": False}})
    )
    expect(page.locator("#output .badge")).to_have_text("sm_80")
    expect(page.get_by_label("Target")).to_have_value("sm_80")
    for box in ("Excess precision", "No contraction"):
        expect(page.get_by_label(box)).to_be_checked()
    expect(page.get_by_text("The request sets its own target and allow_contraction")).to_be_visible()


def test_a_change_of_tab_keeps_the_focus_and_the_scroll_on_a_phone(server, page):
    def switch_to(title):
        tab = link(page.locator(".tabs"), title)
        tab.focus()
        tab.evaluate("tab => scrollTo(0, tab.getBoundingClientRect().top + scrollY - 150)")
        before = tab.bounding_box()
        assert page.evaluate("scrollY") > 0
        with page.expect_navigation():
            page.keyboard.press("Enter")
        expect(tab).to_have_attribute("aria-current", "page")
        expect(tab).to_be_focused()
        assert tab.bounding_box() == before

    page.set_viewport_size({"width": 390, "height": 500})
    page.goto(f"{server.url}/admin/playground")
    compile_text(page, named("narrow") + "\n" * 99)
    page.get_by_label("Module").evaluate("editor => editor.scrollTo(0, 300)")
    switch_to("Kernels")  # This view is much shorter than the one before.
    assert page.get_by_label("Module").evaluate("editor => editor.scrollTop") == 300
    with page.expect_navigation():
        link(page, "narrow").click()
    switch_to("HLO")
