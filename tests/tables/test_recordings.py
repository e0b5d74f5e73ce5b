"""The command line on tables of recordings."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from recordings import recorded
from typer.testing import CliRunner

import consilience as cs
from consilience.cli import app

X, y, RECORDINGS = recorded(600, seed=0, length=150)
X = X.round(4)
X.loc[200:260, "pulse"] = X.loc[200, "pulse"]
WAITS = np.cumsum(np.random.default_rng(0).choice([600, 600, 600, 7200], 600))
TIMES = pd.Series(pd.Timestamp("2024-02-05 20:00") + pd.to_timedelta(WAITS, "s"))
TABLE = X.assign(walker=np.array(["ann", "bo", "cy", "di"])[RECORDINGS], when=TIMES, activity=y)
OPTIONS = "--target", "activity", "--sequence", "walker", "--time", "when"


def run(*arguments, fails=False):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == fails, result.output
    return result.stderr if fails else result.stdout


def answers(model, table, *options):
    table.to_csv("new.csv", index=False)
    return pd.read_csv(io.StringIO(run("predict", model, "new.csv", *options)))


def probabilities(answers):
    return answers[["p_rest", "p_run", "p_walk"]].to_numpy()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    sound = TABLE.assign(pulse=recorded(600, seed=0, length=150)[0]["pulse"].round(4))
    sound.to_csv(folder / "fit.csv", index=False)
    assert "Fitted on recordings" in run("fit", folder / "fit.csv", *OPTIONS, "-o", folder / "model.nc")
    return folder / "model.nc"


@pytest.mark.parametrize("look_ahead", [True, False])
def test_a_table_read_in_runs_gives_what_python_gives(model, look_ahead, monkeypatch):
    monkeypatch.setattr("consilience.tables.formats._CHUNK_CELLS", 900)
    expected = cs.load(model).infer(X, sequences=RECORDINGS, times=TIMES, look_ahead=look_ahead)
    option, mixed = "--look-ahead" if look_ahead else "--no-look-ahead", np.argsort(np.arange(600) % 150, kind="stable")
    found = answers(model, TABLE.iloc[mixed], option).set_axis(mixed).sort_index()
    np.testing.assert_allclose(probabilities(found), expected["probability"], atol=1e-6)
    assert set(found["failed"][205:260]) == {"pulse (frozen)"}
    assert found["walker"].tolist() == TABLE["walker"].tolist()
    TABLE.to_parquet("new.parquet")
    run("predict", model, "new.parquet", option, "-o", "answers.nc")
    saved = cs.load("answers.nc")
    np.testing.assert_allclose(saved["health"], expected["health"], atol=1e-9)
    if look_ahead:
        assert saved["episodes"].values[:, 1:].tolist() == expected["episodes"].values[:, 1:].tolist()


@pytest.mark.parametrize(
    "written",
    [
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M:%S %p",
        "%d.%m.%Y, %H:%M",
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y/%m/%d %H:%M",
        "%a %d %b %Y %H:%M",
        "%B %d, %Y at %I:%M%p",
        "%d-%b-%y %H:%M:%S,000",
        "%H:%M:%S",
        "zoned",
    ],
)
def test_dates_as_people_write_them_give_the_same_answers(model, written):
    if written == "zoned":
        when = [(t + pd.Timedelta(hours=at % 2)).strftime(f"%F %R+0{at % 2}:00") for at, t in enumerate(TIMES)]
    else:
        when = TIMES.dt.strftime(written)
    found, expected = (answers(model, table) for table in (TABLE.assign(when=when), TABLE))
    np.testing.assert_allclose(probabilities(found), probabilities(expected), atol=1e-6)


def test_dates_in_doubt_are_asked_about_unless_it_makes_no_difference(model):
    short = TABLE[:100].assign(when=TIMES[:100].dt.strftime("%m/%d/%Y %H:%M"))
    assert len(answers(model, short[:3])) == 3
    expected, found = answers(model, TABLE[:100]), answers(model, short, "--dates", "month-first")
    np.testing.assert_allclose(probabilities(found), probabilities(expected))
    assert "Use --dates day-first or" in run("predict", model, "new.csv", fails=True)


def test_empty_rows_and_absent_columns(model):
    expected, lines = answers(model, TABLE), Path("new.csv").read_text().splitlines(keepends=True)
    Path("gaps.csv").write_text("".join([*lines[:50], ",,,,,,,,\n", *lines[50:]]))
    found = pd.read_csv(io.StringIO(run("predict", model, "gaps.csv"))).dropna(subset="decision")
    np.testing.assert_allclose(probabilities(found), probabilities(expected))
    for found in (answers(model, X), answers(model, TABLE, "--ignore", "walker,when")):
        np.testing.assert_allclose(probabilities(found), cs.load(model).predict_proba(X), atol=1e-6)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TABLE[::-1], [], "in row 3, which is earlier than the row before it"),
        (TABLE.assign(when=["soon", *TIMES[1:]]), [], "'soon' in row 2"),
        (TABLE.assign(when=[*TIMES[:-1], "2024-02-30 10:00"]), [], "in row 601, which is not a time"),
        (TABLE.assign(when=[*TIMES[:-1], None]), [], "in row 601, which is not a time"),
        (TABLE.assign(when=WAITS), [], "are numbers, but were dates"),
        (TABLE.assign(walker=[None, *TABLE["walker"][1:]]), [], "in row 2, but every row needs"),
        (TABLE, ["--sequence", "runner"], "no column 'runner'"),
        (TABLE, ["--coverage", "0.9"], "only for independent rows"),
    ],
)
def test_bad_recordings_get_a_message_that_names_the_cause(model, table, options, message):
    table.to_csv("new.csv", index=False)
    assert message in run("predict", model, "new.csv", *options, fails=True)


def test_what_answers_row_by_row_refuses_time():
    TABLE.to_csv("table.csv", index=False)
    assert "row by row" in run("fit", "table.csv", *OPTIONS, "--engine", "belief", "-o", "model.nc", fails=True)
    run("fit", "table.csv", "--target", "activity", "--ignore", "walker", "-o", "model.nc")
    assert "fitted row by row" in run("predict", "model.nc", "table.csv", "--sequence", "walker", fails=True)


def test_the_report_has_a_timeline_and_lists_the_failure():
    TABLE.replace({"walker": {"bo": "<b>$o_"}}).to_csv("table.csv", index=False)
    said = run("evaluate", "table.csv", *OPTIONS, "--folds", 4, "-o", "report")
    assert "--sequence walker --time when" in " ".join(said.split())
    page, scores = Path("report/report.html").read_text("utf-8"), pd.read_csv("report/report-time.csv")
    assert page.count('<img class="wide"') == 3
    assert "<b>$o_" not in page
    assert scores["accuracy"][2] > scores["accuracy"][0] + 0.03
    longest = pd.read_csv("report/report-failures.csv").iloc[0]
    assert (longest["sequence"], longest["source"], longest["condition"]) == ("<b>$o_", "pulse", "frozen")
    assert longest["last"] == 262
