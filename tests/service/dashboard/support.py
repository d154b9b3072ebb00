"""Modules to compile, and locators for the parts of a page."""

import json
import re

from playwright.sync_api import expect

from tests.service.harness import new_module, renamed

ACTION = {"Hlokiln-Dashboard": "1"}


def named(name, length=4):
    """Return the text of a module that no server has seen, with this name and this length of array."""
    return renamed(new_module(), name).replace("f32[4]", f"f32[{length}]")


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def link(within, name):
    return within.get_by_role("link", name=name, exact=True)


def row(page, text):
    return page.get_by_role("row").filter(has_text=text)


def tile(page, title):
    """Return the main figure of the overview's tile that has this title."""
    return page.locator(".tiles div").filter(has=page.get_by_text(title, exact=True)).locator("dd").first


def chart(page, title):
    """Return the values of each series of a chart, without the gaps."""
    figure = page.locator("figure").filter(has_text=re.compile(f"^\\s*{title}"))
    expect(figure.locator("canvas")).to_be_visible()
    series = json.loads(figure.get_attribute("data-chart"))["series"]
    return {each["label"]: [value for value in each["values"] if value is not None] for each in series}


def upload(name, content):
    return {"name": name, "mimeType": "text/plain", "buffer": content.encode() if isinstance(content, str) else content}


def sign_in(page, secret):
    page.get_by_label("Admin token").fill(secret)
    page.wait_for_load_state()
    page.keyboard.press("Enter")


def compile_text(page, text):
    """Compile a text in the playground, and wait for the page of its result."""
    page.get_by_label("Module").fill(text)
    with page.expect_navigation():
        button(page, "Compile").click()
