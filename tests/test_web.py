"""The page in examples/web, in a real browser, against Python's answers."""

import shutil
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import numpy as np
import pandas as pd
import pytest
from samples import forest, votes

import consilience as cs

WEB = Path(__file__).parents[1] / "examples" / "web"
BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = [
    pytest.mark.skipif(BROWSER is None, reason="needs Chromium on the PATH"),
    pytest.mark.skipif(not (WEB / "node_modules").is_dir(), reason="needs `npm install` in examples/web"),
]
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def page():
    api = pytest.importorskip("playwright.sync_api")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=WEB)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        with api.sync_playwright() as playwright, playwright.chromium.launch(executable_path=BROWSER) as browser:
            page, address, asked = browser.new_page(viewport={"width": 360, "height": 700}), server.server_port, []
            page.on("request", lambda request: asked.append((request.method, request.url)))
            page.goto(f"http://127.0.0.1:{address}/")
            yield page
        server.shutdown()
    assert all(method == "GET" and url.startswith(f"http://127.0.0.1:{address}/") for method, url in asked)


def load(page, fusion, path):
    cs.export(fusion, path)
    page.set_input_files("#file", path)
    page.locator("legend").get_by_text(next(iter(fusion.sources_)), exact=True).wait_for()


def assert_shows(page, result):
    """Wait for the page to show each class's probability as Python has it."""
    shares = result["probability"].to_series().sort_values(ascending=False)
    page.wait_for_selector(f"#classes >> text='{shares.iloc[0]:.1%}'")
    shown = page.locator("#classes progress").evaluate_all("bars => bars.map(bar => bar.value)")
    np.testing.assert_allclose(shown, shares, atol=1e-3)
    assert page.inner_text("#decision") == str(shares.index[0])


def test_the_page_gives_pythons_answers_and_shows_names_as_text(page, tmp_path):
    X, y = forest(1000)
    fusion = cs.BayesFusion().fit(X | {MARKUP: np.random.default_rng(0).normal(size=1000)}, y)
    load(page, fusion, tmp_path / "trees.onnx")
    record = {"camera": {"ash": 1, "elm": 0, "oak": 0}, "margin": {"teeth": -1, "lobes": -1, "waves": 3}}
    for name, fields in record.items():
        for field, value in fields.items():
            page.get_by_label(f"{name} {field}").fill(str(value))
    page.get_by_label("ranger ranger").select_option(label="oak")
    page.get_by_label("height height").fill("33")
    result = fusion.infer(record | {"ranger": "oak", "height": 33})
    assert_shows(page, result.isel(sample=0))
    assert page.inner_text("#suspect") == f"Suspect: {fusion.suspect(result).item()}" == "Suspect: camera"
    assert page.locator("legend").last.inner_text() == MARKUP
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_label("height height").fill("-999")
    page.get_by_text("unlike any reading in training").wait_for()
    assert_shows(page, fusion.infer(record | {"ranger": "oak"}).isel(sample=0))


def test_the_page_follows_a_model_over_time(page, tmp_path):
    rng = np.random.default_rng(0)
    y = np.repeat(rng.integers(2, size=40), 25)
    X = pd.DataFrame({"pulse": rng.normal(1.0 * y), "vote": votes(rng, y, 2, 0.7)})
    fusion, pulses = cs.BayesFusion().fit(X, y, sequences=np.arange(1000) // 100), [1.5, 2.0, -0.5]
    load(page, fusion, tmp_path / "pulse.onnx")
    expected = fusion.infer({"pulse": pulses}, sequences=[0] * 3, look_ahead=False)
    for row, pulse in enumerate(pulses):
        page.get_by_label("pulse pulse").fill(str(pulse))
        assert_shows(page, expected.isel(sample=row))
        page.click("#advance")
        page.get_by_text(f"Row {row + 2}").wait_for()


def test_another_file_is_refused(page, tmp_path):
    (tmp_path / "notes.txt").write_text("not a model")
    page.set_input_files("#file", tmp_path / "notes.txt")
    page.get_by_text("not a file that consilience export wrote").wait_for()
    assert page.locator("main").is_hidden()
