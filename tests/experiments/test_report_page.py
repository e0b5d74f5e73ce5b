"""What the report's page shows, on paper and on a phone too."""

import html
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import answers, run
from samples import crowd_answers
from sklearn.metrics import log_loss, precision_recall_fscore_support

import consilience as cs
from consilience import experiments
from consilience.experiments import plots
from consilience.experiments.failing import MISSING, WRONG, Failures
from consilience.experiments.reporting import page, rater_sections
from consilience.experiments.reporting.glossary import terms_in
from consilience.experiments.reporting.rater_study import RaterStudy

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
NAIVE = {"BayesFusion": cs.BayesFusion.naive(calibrate=True)}
# The width of A4 between the page's margins, in CSS pixels.
A4 = int((210 - 2 * 14) / 25.4 * 96)


def voter(y, rng, right, classes=2):
    return np.where(rng.random(len(y)) < right, y, (y + rng.integers(1, classes, len(y))) % classes)


def text_of(folder):
    return re.sub('"data:[^"]*"', '""', (folder / "report.html").read_text(encoding="utf-8"))


def rows_of(folder, name):
    """Return each row of a table on the page, as whether it is bold and its cells."""
    body = text_of(folder).partition(f"Figures: report-{name}.csv")[0].rpartition("<tbody>")[2]
    rows = re.findall("<tr(.*?)</tr>", body)
    return [("marked" in row, [html.unescape(c) for c in re.findall(">([^<]*)</td>", row)]) for row in rows]


@pytest.fixture(scope="module")
def ordinary(tmp_path_factory):
    """Twelve classes and 34 sources, most of them noise, with long names."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("ordinary")
    y = rng.integers(12, size=720)
    classes = np.array([f"Quercus_species_{number}" for number in range(11)] + ["W" * 60])
    X = {f"a_camera_with_a_very_long_name_indeed_{n}": classes[voter(y, rng, 0.9, 12)] for n in range(4)}
    X |= {f"noise {n}": rng.choice(["on", "off"], len(y)) for n in range(30)}
    ids = [f"/survey/2026/photographs/{row:08}.jpg" for row in range(len(y))]
    return folder, experiments.evaluate(X, classes[y], folder, models=NAIVE, folds=2, ids=ids)


@pytest.fixture(scope="module")
def raters(tmp_path_factory):
    """Forty raters, of whom the last three guess."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("raters")
    y = rng.integers(3, size=400)
    votes = pd.DataFrame({f"rater_{n}": voter(y, rng, 0.8 if n < 37 else 1 / 3, 3) for n in range(40)})
    long = votes.rename_axis("item").reset_index().melt("item", var_name="rater", value_name="answer")
    long.sample(frac=0.22, random_state=0).to_csv(folder / "crowd.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("consilience.experiments.rater_report.find_spec", lambda name: None)
        run(["evaluate", str(folder / "crowd.csv"), "-o", str(folder)])
    return folder, cs.load(folder / "results.nc")


def test_the_raters_report_opens_with_the_fused_answers_and_how_to_get_them(raters, monkeypatch):
    folder, result = raters
    headline, basis, *rest = result.attrs["findings"]
    monkeypatch.chdir(folder)
    run(shlex.split(result.attrs["commands"]["To get the fused answers:"])[1:])
    fused = pd.read_csv("answers.csv")
    claimed = float(re.search(r"([\d.]+)% of the fused answers are right", headline)[1]) / 100
    assert claimed == pytest.approx(fused["probability"].mean(), abs=0.001)
    assert claimed > 0.9
    assert "rests on how the raters agree" in basis
    assert re.search(r"Before they are fused, about 7\d%", " ".join(rest))


@pytest.mark.parametrize(("options", "reported"), [({}, False), ({"skills": (0.75, 0.98), "clarity": 1.5}, True)])
def test_correlated_errors_are_reported_only_for_raters_who_have_them(options, reported):
    long, _ = crowd_answers(400, 40, 9, 3, seed=10, **options)
    study = RaterStudy(cs.BayesFusion().fit({"crowd": long}), {"crowd": long}, None, None, None)
    # The fit tempers the independent raters too, to offset the noise in their confusion matrices.
    assert study.fusion.sources_["crowd"].correlation_ > 0
    assert ("errors are correlated" in " ".join(rater_sections.findings(study, ""))) == reported


@pytest.mark.parametrize("table", ["raters", "sensitivity", "rates"])
def test_the_raters_that_the_findings_name_come_first(raters, table):
    folder, result = raters
    named = set(re.findall(r"'(rater_\d+)'", " ".join(result.attrs["findings"])))
    shown = list(dict.fromkeys(cells[0] for _, cells in rows_of(folder, table)))
    assert {"rater_37", "rater_38", "rater_39"} < named == set(shown[: len(named)])
    assert all(bold == (cells[-1] == "guessing") for bold, cells in rows_of(folder, "raters"))


def test_the_sources_that_the_findings_name_come_first(ordinary):
    folder, result = ordinary
    named = set(re.findall(r"'((?:noise|a_camera).*?)'", " ".join(result.attrs["findings"])))
    shown = [cells[0] for _, cells in rows_of(folder, "sources")]
    assert len(shown) < 34
    assert len(named) > 3
    assert named == set(shown[: len(named)])


def test_an_ordinary_report_has_both_charts_and_their_figures_agree(ordinary):
    folder, _ = ordinary
    charts = re.findall('alt="(.*?)"', text_of(folder))
    assert charts == ["The accuracy as more sources go missing or wrong", "Accuracy against confidence"]
    failing, models = (pd.read_csv(folder / f"report-{name}.csv", index_col=0) for name in ("failing", "models"))
    own = models.loc["BayesFusion"]
    assert failing["BayesFusion, wrong"][:2].tolist() == [own["accuracy"], own["one wrong"]]
    assert failing["BayesFusion, missing"][1] == own["one missing"]
    assert failing["BayesFusion, wrong"].is_monotonic_decreasing
    assert failing.loc[34].max() < 0.15


def test_the_chart_of_confidence_puts_an_honest_model_on_the_diagonal():
    rng = np.random.default_rng(0)
    confidence = rng.uniform(0.5, 1, 20_000)
    right = rng.random(20_000) < confidence
    honest, vain, _ = plots.reliability({"honest": (confidence, right), "vain": (confidence**0.2, right)}).axes[0].lines
    np.testing.assert_allclose(*honest.get_data(), atol=0.03)
    assert (vain.get_xdata() > vain.get_ydata()).all()


def test_just_so_many_of_the_sources_that_reported_fail():
    rng = np.random.default_rng(0)
    values = np.where(rng.random((5, 300)) < 0.6, rng.random((5, 300)), np.nan)
    X, present = dict(zip("abcde", values, strict=True)), ~np.isnan(values)
    missing, wrong = (np.array(list(Failures(X, rng).corrupt(X, how, 2).values())) for how in (MISSING, WRONG))
    assert ((~np.isnan(missing)).sum(axis=0) == np.maximum(present.sum(axis=0) - 2, 0)).all()
    assert (np.isnan(wrong) == ~present).all()
    assert np.mean(((wrong != values) & present).sum(axis=0) == np.minimum(present.sum(axis=0), 2)) > 0.97


def test_the_measures_are_scikit_learn_s():
    rng = np.random.default_rng(0)
    truth, probability = rng.choice([0, 1, 3], 200), np.c_[rng.dirichlet([1] * 3, 200), np.zeros((200, 2))]
    shares = precision_recall_fscore_support(truth, probability.argmax(axis=1), average="macro", zero_division=0)[:3]
    found = experiments.measure(truth, probability).sel(metric=["precision", "recall", "f1_macro", "log_loss"])
    np.testing.assert_allclose(found, [*shares, log_loss(truth, probability, labels=range(5))])


def test_the_opening_box_explains_its_terms(ordinary, raters):
    for folder, terms in [(ordinary[0], ["BayesFusion", "baseline", "silently wrong"]), (raters[0], ["Krippendorff"])]:
        box = text_of(folder).partition('class="findings"')[2].partition("</dl>")[0]
        assert all(f"<dt>{term}" in box for term in terms)
    assert list(terms_in(["Stacking had 2 false alarms on 'product'."])) == ["stacking", "false alarm"]


@pytest.mark.parametrize(("apart", "advice"), [(1.0, "best balance"), (2.6, "no threshold")])
def test_a_rare_class_gets_one_piece_of_advice_and_its_missed_rows(tmp_path, apart, advice):
    rng = np.random.default_rng(1)
    y = (np.arange(2000) % 16 == 0).astype(int)
    result = experiments.evaluate({name: rng.normal(apart * y) for name in "ab"}, y, tmp_path, models=NAIVE, folds=2)
    (bold,) = [cells for is_bold, cells in rows_of(tmp_path, "thresholds") if is_bold]
    assert bold[1] == advice
    assert result.attrs["findings"][1].startswith(
        f"For a better balance, use a threshold: {bold[2]} for class 1 catches {bold[3]}" if bold[2] else "Use no thr"
    )
    rows, missed = (pd.read_csv(tmp_path / f"report-{name}.csv") for name in ("rows", "missed"))
    assert set(missed["id"]) == set(rows.query("truth == 1 and decision == 0")["id"])
    assert (missed.get("with the threshold", missed["decision"]).isin(["missed", 0])).sum() == y.sum() - int(bold[3])
    assert rows_of(tmp_path, "missed")[0][1][0] == str(missed["id"][0])


def test_it_says_what_the_split_into_sources_costs(tmp_path):
    rng = np.random.default_rng(0)
    y, weather = rng.integers(2, size=400), rng.normal(0, 100, 400)
    X = {"inside": weather + y + rng.normal(0, 0.1, 400), "outside": weather, "sky": rng.choice(["a", "b", None], 400)}
    result = experiments.evaluate(X, y, tmp_path, models=NAIVE, folds=2)
    assert re.match(r"The split into sources costs [45]\d", result.attrs["findings"][1])
    assert not re.search("Use |can be dropped", text_of(tmp_path))
    assert pd.read_csv(tmp_path / "report-models.csv", index_col=0)["accuracy"]["LDA on all columns"] > 0.99


def test_the_answers_name_a_voter_who_is_often_alone_against_the_others(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=600)
    pd.DataFrame({name: voter(y, rng, 0.88) for name in "abcdef"} | {"truth": y}).to_csv("table.csv", index=False)
    Path("new.csv").write_text("a,b,c,d,e,f\n0,0,0,0,0,1\n1,1,1,1,1,1\n0,1,1,0,1,1\n")
    run("fit table.csv --target truth -o model.nc")
    assert answers("predict model.nc new.csv")["disagreeing"].tolist() == ["f", "", "a|d"]


@pytest.fixture(scope="module")
def browser():
    if BROWSER is None:
        pytest.skip("needs Chromium on the PATH")
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as playwright, playwright.chromium.launch(executable_path=BROWSER) as browser:
        yield browser


OVERFLOWING = """width => [...document.querySelectorAll("td, th, img, pre, p, dd")]
    .filter(part => part.getBoundingClientRect().right > width || part.scrollWidth > part.clientWidth + 1)
    .map(part => part.outerHTML.slice(0, 200))"""
WITHOUT_HEADER = """() => [...document.querySelectorAll("td:not(:empty)")].filter(cell =>
    !cell.checkVisibility() || !(cell.closest("table").tHead.checkVisibility()
    || getComputedStyle(cell, "::before").content.includes(cell.dataset.header))).length"""


@pytest.mark.parametrize(("media", "width"), [("screen", 390), ("print", A4)])
def test_every_cell_is_in_sight_under_its_header(browser, ordinary, raters, media, width):
    with browser.new_page(viewport={"width": width, "height": 800}) as tab:
        tab.emulate_media(media=media)
        for folder in (ordinary[0], raters[0]):
            tab.goto((folder / page.PAGE).as_uri())
            assert tab.locator("td").count() > 300
            assert tab.evaluate(OVERFLOWING, width) == []
            assert tab.evaluate(WITHOUT_HEADER) == 0
            assert tab.evaluate("document.documentElement.scrollWidth") <= width
        # On paper the raters' long tables stay tables, whose heads a browser repeats on each sheet.
        assert (tab.locator("thead:visible").count() == tab.locator("table").count()) == (media == "print")
