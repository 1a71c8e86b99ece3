"""The rendered book, opened from disk in Chromium with no network: `make test-site`."""

import doctest
import re
import shutil
from urllib.parse import urlencode

import pytest
from playwright.sync_api import sync_playwright

import shardwise as sw
from scripts.versions import ROOT

SITE = ROOT / "_build" / "html"
PAGES = sorted(path.stem for path in (ROOT / "book").iterdir() if path.suffix in (".md", ".ipynb"))

# What is cut off or scrolls sideways. A displayed formula may scroll, since it cannot wrap.
TOO_WIDE = """() => [...document.querySelectorAll(".bd-article, .bd-article *")]
    .filter((e) => !e.closest("math, .math, .toggle-button, .copybtn") && e.clientWidth > 0)
    .filter((e) => e.scrollWidth > e.clientWidth + 1)
    .map((e) => `${e.tagName}.${e.className}: ${e.innerText.slice(0, 60)}`)"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "These tests need `chromium` on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    with browser.new_context(offline=True, permissions=["clipboard-read"]) as context:
        yield context.new_page()


def visit(page, name, query=""):
    page.goto(f"{(SITE / name).as_uri()}.html{query}")


def search(page, text):
    visit(page, "search", "?" + urlencode({"q": text}))
    page.wait_for_selector("p.search-summary:has-text('Search finished'), :text('did not match')")
    return page.locator("ul.search > li > a")


@pytest.mark.parametrize(
    ("text", "entry"),
    [
        ("Mismatch in result shapes", "a-block-of-the-wrong-shape"),
        ("custom emitter for", "tpu"),
        ("  CUSTOM EMITTER for CustomSPMDPartitioning not found\n", "tpu"),
        (
            "jax._src.core.ShardingTypeError: Contracting dimensions are sharded and it is "
            "ambiguous how the output should be sharded. Please specify the output sharding via "
            "the `out_sharding` parameter. Got lhs_contracting_spec=('y',)",
            "an-ambiguous-result",
        ),
        (
            "ValueError: The FFI call to `my_<img src=x>` cannot be differentiated. You can use",
            "transforming-a-custom-call-or-a-composite",
        ),
    ],
)
def test_a_search_for_a_message_lands_on_its_entry(page, text, entry):
    search(page, text).first.click()
    page.wait_for_url(f"**/book/errors.html#{entry}")
    page.wait_for_function(f"document.getElementById('{entry}').getBoundingClientRect().top < 200")


def test_each_quoted_message_finds_its_own_entry_first(page):
    visit(page, "search")
    messages = page.evaluate("ERROR_MESSAGES")
    assert len(messages) == (ROOT / "book" / "errors.md").read_text().count("\n> `")
    for message in messages:
        quoting = {other["anchor"] for other in messages if other["text"] == message["text"]}
        assert (
            page.evaluate("(text) => matchingEntries(text)[0].anchor", message["text"]) in quoting
        )


@pytest.mark.parametrize(
    ("text", "entry"),
    [("CustomSPMDPartitioning", "tpu"), ("DuplicateSpecError", "one-axis-on-two-dimensions")],
)
def test_one_word_of_a_message_lists_its_entry_in_place_of_the_page(page, text, entry):
    links = search(page, text).evaluate_all("(links) => links.map((link) => link.href)")
    assert [link.split("/")[-1] for link in links if "errors" in link] == [f"errors.html#{entry}"]


@pytest.mark.parametrize("text", ["halo", "custom_partitioning", "ring attention", "?"])
def test_a_search_for_a_subject_does_not_start_with_an_error(page, text):
    links = search(page, text).evaluate_all("(links) => links.map((link) => link.href)")
    assert not any("errors.html#" in link for link in links[:1])


def test_a_chapters_notebook_downloads(page):
    name = "03-a-rule-and-a-callback"
    visit(page, f"book/{name}")
    page.click(".dropdown-download-buttons > button")
    with page.expect_download() as started:
        page.click(".btn-download-source-button")
    assert started.value.suggested_filename == f"{name}.ipynb"
    assert started.value.path().read_bytes() == (ROOT / "book" / f"{name}.ipynb").read_bytes()


def test_the_copy_button_copies_an_examples_code_alone(page):
    visit(page, "book/api")
    page.locator("dl:has(> [id='shardwise.partitioned']) .copybtn").last.click()
    copied = page.evaluate("navigator.clipboard.readText()")
    examples = doctest.DocTestParser().get_examples(sw.partitioned.__doc__)
    assert re.sub(r"\n+", "\n", copied).strip() == "".join(e.source for e in examples).strip()


@pytest.mark.parametrize("name", PAGES)
def test_formulas_are_mathml_with_no_tex_left_in_them(page, name):
    """latex2mathml passes on what it does not know, such as the `&` of `aligned`, as text."""
    visit(page, f"book/{name}")
    assert not page.locator("script[src*='mathjax'], .math:not(:has(math))").count()
    formulas = page.locator(".bd-article math").all_text_contents()
    assert not [formula for formula in formulas if re.search(r"[\\&]", formula)]


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_a_fraction_is_stacked_and_has_the_colour_of_the_text(page, theme):
    page.emulate_media(color_scheme=theme)
    visit(page, "book/09-an-sdpa-custom-call")
    assert page.get_attribute("html", "data-theme") == theme
    fraction = page.locator("div.math mfrac").first
    above, below = (part.bounding_box() for part in fraction.locator("> *").all())
    assert above["y"] + above["height"] <= below["y"]
    colour = "(element) => getComputedStyle(element).color"
    assert fraction.evaluate(colour) == page.locator(".bd-article p").last.evaluate(colour)


@pytest.mark.parametrize("width", [360, 1280])
@pytest.mark.parametrize("name", PAGES)
def test_nothing_is_cut_off(page, name, width):
    page.set_viewport_size({"width": width, "height": 800})
    visit(page, f"book/{name}")
    page.evaluate("document.querySelectorAll('details').forEach((folded) => (folded.open = true))")
    assert page.evaluate(TOO_WIDE) == []
