"""The page of `--html`, in headless Chromium."""

import contextlib
import shutil

import pytest
from debug_sources import change_constant, cnn, mismatch, node_of
from helpers import parse
from playwright.sync_api import expect, sync_playwright

import irconv

HOSTILE = "</title></svg></script><img src=x onerror=\"document.title='run'\">&amp;"


@pytest.fixture(scope="module")
def browser():
    names = "chromium", "chromium-browser", "google-chrome"
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@contextlib.contextmanager
def opened(browser, path):
    """The page must ask for nothing else, and raise no error."""
    page, events = browser.new_page(offline=True), []
    page.on("request", lambda request: events.append(request.url))
    page.on("pageerror", events.append)
    page.on("console", lambda message: events.append(message.text))
    page.goto(path.as_uri())
    yield page
    assert events == [path.as_uri()]
    page.close()


def test_a_mismatch_is_marked_in_the_plot_the_graph_and_the_source(browser, tmp_path):
    source, faulty = cnn(6), cnn(6)
    change_constant(faulty, "wb4", lambda w: w.fill(0.1))
    irconv.build(faulty, "torch", tmp_path / "out", verify=False)
    found = mismatch(source, tmp_path / "out", html=tmp_path / "new/page.html").divergence
    with opened(browser, tmp_path / "new/page.html") as page:
        expect(page.locator("#verdict")).to_contain_text("first tensor that differs is 'conv_b4'")
        expect(page.locator("circle.first title")).to_contain_text("conv_b4")
        heights = [
            page.locator(f"circle.{x}").first.bounding_box()["y"] for x in ("first", "agrees")
        ]
        assert heights == sorted(heights)
        expect(page.locator("li.first")).to_have_text(found.code)

        node = page.locator(".node.first")
        expect(node).to_be_visible()
        expect(node).to_contain_text("conv_b4")
        page.locator("#view0 .block:not(.first)").first.click()
        expect(node).to_be_hidden()
        expect(page.locator("figure:visible")).to_have_count(2)

        removed = page.locator("details", has_text="fold-batchnorm").locator("del")
        expect(removed.first).to_be_hidden()
        page.get_by_text("fold-batchnorm").click()
        expect(removed.filter(has_text="= BatchNormalization(").first).to_be_visible()


def test_text_from_a_model_stays_text(browser, tmp_path):
    model = parse("(float[N,4] x) => (float[N,4] y) { a = Neg(x)  b = Identity(a)  y = Exp(b) }")
    node_of(model, "a").name = node_of(model, "b").name = model.graph.output[0].name = HOSTILE
    node_of(model, "y").output[0] = HOSTILE
    irconv.build(model, "torch", tmp_path / "out", html=tmp_path / "page.html")
    with opened(browser, tmp_path / "page.html") as page:
        assert page.title() == "passed: model to torch"
        expect(page.locator("img")).to_have_count(0)
        for part in ("#errors", "#graph"):
            expect(page.locator(part)).to_contain_text(HOSTILE)


def test_an_unverified_build_says_so_and_is_the_same_build(tmp_path):
    plain = irconv.build(cnn(1), "torch", tmp_path / "out", verify=False)
    shown = irconv.build(cnn(1), "torch", tmp_path / "out", verify=False, html=tmp_path / "a.html")
    assert plain.files == shown.files
    assert "not verified" in (tmp_path / "a.html").read_text()


def test_the_page_replaces_nothing_else(tmp_path):
    (tmp_path / "net.onnx").write_bytes(cnn(1).SerializeToString())
    for path, words in (("net.onnx", "no web page"), ("out/a.html", "holds the --html page")):
        with pytest.raises(irconv.UsageError, match=words):
            irconv.build(tmp_path / "net.onnx", "onnx", tmp_path / "out", html=tmp_path / path)
