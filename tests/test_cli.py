"""From a user's table to answers, through the command line."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from samples import forest
from typer.testing import CliRunner

import consilience as cs
from consilience.cli import app

X, y = forest(90, missing=0.1)
NAMES = {"ash": "frêne", "elm": "NA", "oak": "=oak"}
X["camera"] = X["camera"].rename(columns=NAMES)
TABLE = cs.table(X).round(4).assign(species=y).replace(NAMES)
TABLE.insert(0, "tree", [f"{row:03}" for row in range(90)])
CLEAN = TABLE.to_csv(index=False)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("clean.csv").write_text(CLEAN, encoding="utf-8")


def run(*arguments, fails=False):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == fails, result.output
    assert not fails or len(result.stderr.splitlines()) == 1
    return result.stderr if fails else result.stdout


def answers(*tables, fit=(), predict=()):
    run("fit", *tables, "--target", "species", "-o", "model.nc", *fit)
    return pd.read_csv(io.StringIO(run("predict", "model.nc", *tables, *predict)), dtype=str, keep_default_na=False)


def assert_same(found, expected):
    assert found["decision"].str.lower().tolist() == expected["decision"].str.lower().tolist()
    np.testing.assert_allclose(found["probability"].astype(float), expected["probability"].astype(float), atol=1e-4)


@pytest.mark.parametrize("engine", ["bayes", "belief"])
def test_the_command_line_gives_what_python_gives(engine):
    found = answers("clean.csv", fit=["--engine", engine], predict=["--top", 2])
    sources = TABLE.drop(columns=["tree", "species"])
    fusion = (cs.BayesFusion if engine == "bayes" else cs.BeliefFusion)().fit(sources, TABLE["species"])
    assert found["tree"].tolist() == TABLE["tree"].tolist()
    assert (
        found["decision"].tolist()
        == found["label_1"].tolist()
        == [label.replace("=", "'=") for label in fusion.predict(sources)]
    )
    np.testing.assert_allclose(found["probability"].astype(float), fusion.predict_proba(sources).max(axis=1), atol=1e-5)
    shown = run("show", "model.nc")
    assert all(
        f"{name} {kind}" in " ".join(shown.split())
        for name, kind in zip(X, ["Scores", "Category", "Measurement", "Features"], strict=True)
    )


SAVED_AS = {
    "semicolons and decimal commas": lambda: TABLE.to_csv(index=False, sep=";", decimal=",").encode(),
    "tabs in UTF-16": lambda: TABLE.to_csv(index=False, sep="\t").encode("utf-16"),
    "byte-order mark": lambda: CLEAN.encode("utf-8-sig"),
    "Windows": lambda: CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "decomposed accents": lambda: CLEAN.replace(",frêne\n", ",fre\u0302ne\n").encode(),
    "stray spaces": lambda: CLEAN.replace(",", " , ").encode(),
    "letter case": lambda: (CLEAN[:1500].upper() + CLEAN[1500:]).encode(),
    "title and empty rows": lambda: (
        "Survey of trees, 2026\n\n" + CLEAN.replace("\n010", "\n\n,,,,,,,,,\n010") + "\n"
    ).encode(),
    "words for missing": lambda: TABLE.to_csv(index=False, na_rep="n/a").encode(),
    "an index column": lambda: TABLE.to_csv().encode(),
}


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_a_file_as_people_save_it_gives_the_same_answers(content):
    expected = answers("clean.csv")
    Path("saved.csv").write_bytes(content())
    assert_same(pd.read_csv(io.StringIO(run("predict", "model.nc", "saved.csv")), keep_default_na=False), expected)
    found = answers("saved.csv")
    assert (found["decision"].str.lower() == expected["decision"].str.lower()).mean() > 0.95


def test_every_format_gives_the_same_answers():
    TABLE.to_parquet("table.parquet")
    TABLE.to_csv("table.csv.gz", index=False)
    with pd.ExcelWriter("table.xlsx", engine="openpyxl") as book:
        TABLE.to_excel(book, index=False, startrow=2)
        for cell in (cell for row in book.sheets["Sheet1"] for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
    TABLE.set_index("tree").fillna({"ranger": ""}).astype({"ranger": object, "species": object}).to_xarray().to_netcdf(
        "table.nc"
    )
    expected = answers("clean.csv")
    for path in ("table.parquet", "table.csv.gz", "table.xlsx", "table.nc"):
        found = answers(path)
        assert_same(found, expected)
        assert found.iloc[7, 0] == "007"


def test_one_file_a_source_is_joined_by_id():
    for name in X:
        own = TABLE.set_index("tree").filter(regex=f"^{name}").rename(columns=lambda header: header.rpartition(".")[2])
        own.dropna(how="all")[::-1].to_csv(f"{name}.csv")
    TABLE[["tree", "species"]].to_csv("labels.csv", index=False)
    assert_same(answers("labels.csv", *(f"{name}.csv" for name in X), fit=["--id", "tree"]), answers("clean.csv"))


def test_crowd_labels_come_in_the_long_form_and_need_no_truth():
    rows = [
        (f"{item:03}", f"w.{w}", "cat" if (item % 2) ^ (item % 7 == w) else "Dog")
        for item in range(30)
        for w in range(4)
    ]
    long = pd.DataFrame(rows, columns=["Item", "worker", "answer"])
    long.to_csv("crowd.csv", index=False)
    run("fit", "crowd.csv", "--long", "item,worker,answer", "-o", "model.nc")
    long.rename(columns={"worker": "source"}).to_csv("plain.csv", index=False)
    found = pd.read_csv(io.StringIO(run("predict", "model.nc", "plain.csv")), dtype=str)
    assert (found["decision"].tolist(), found.iloc[7, 0]) == (["Dog", "cat"] * 15, "007")


def test_evaluate_says_what_to_use_and_writes_a_report():
    TABLE.assign(site=np.arange(90) % 3).to_csv("sites.csv", index=False)
    assert "\nUse " in run("evaluate", "sites.csv", "--target", "species", "--group", "site", "-o", "out")
    result = cs.load("out/results.nc")
    assert (result.attrs["grouped"], result.sizes["fold"], list(result.indexes["source"])) == (True, 3, list(X))
    assert "Which fusion to use" in Path("out/report.html").read_text(encoding="utf-8")


def test_kinds_can_be_overridden_or_declared_in_python():
    assert "camera Features" in " ".join(
        run("fit", "clean.csv", "--target", "species", "--kind", "Camera=features", "-o", "m.nc").split()
    ).lower().replace("features", "Features")
    Path("my_declaration.py").write_text(
        "import consilience as cs\nfusion = cs.BayesFusion({'height': cs.Measurement(3)})"
    )
    answers("clean.csv", fit=["--model", "my_declaration.py:fusion"])
    assert [(name, source.levels) for name, source in cs.load("model.nc").sources_.items()] == [("height", 3)]


def test_a_long_file_is_read_and_written_in_runs(monkeypatch):
    expected = answers("clean.csv")
    monkeypatch.setattr("consilience.tables.formats._CHUNK_CELLS", 200)
    TABLE.to_parquet("table.parquet")
    for path in ("clean.csv", "table.parquet"):
        run("predict", "model.nc", path, "-o", "out.csv")
        assert_same(pd.read_csv("out.csv", keep_default_na=False), expected)
        run("predict", "model.nc", path, "-o", "out.nc", "--top", 2)
        whole = cs.load("model.nc").infer(TABLE.drop(columns="species").set_index("tree"))
        xr.testing.assert_allclose(cs.load("out.nc")[list(whole)], whole)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.assign(height=["tall", *TABLE["height"][1:]]), "'height' has 'tall' in row 2"),
        (TABLE.assign(height=["1,250", "2,500"] * 45)[["height", "species"]], "'1,250' in row 2.*--decimal"),
        (TABLE.assign(height=["NA", *TABLE["height"][1:]])[["height", "species"]], "--missing NA.*--keep NA"),
        (TABLE.rename(columns={"species": "kind"}), "no column 'species'"),
        (TABLE.rename(columns={"ranger": "Height"}), "more than one column called 'height'"),
        (TABLE.assign(species=np.linspace(0, 1, 90)), "continuous"),
        (TABLE[:0], "no rows"),
        (pd.DataFrame({"a": np.arange(5001) % 2, "species": np.arange(5001)}), "5,001 classes; the limit is 5,000"),
    ],
)
def test_a_bad_table_gets_one_line_that_names_the_cause(table, message):
    table.to_csv("bad.csv", index=False)
    assert (
        pd.Series([run("fit", "bad.csv", "--target", "species", "-o", "model.nc", fails=True)])
        .str.contains(message)
        .item()
    )
    assert not Path("model.nc").exists()


def test_mistakes_lose_nothing():
    answers("clean.csv")
    Path("link.csv").symlink_to("clean.csv")
    assert "also an input" in run("predict", "model.nc", "clean.csv", "-o", "link.csv", fails=True)
    assert "also an input" in run("predict", "model.nc", "clean.csv", "-o", "model.nc", fails=True)
    assert "also an input" in run("fit", "clean.csv", "--target", "species", "-o", "./clean.csv", fails=True)
    assert "no consilience file" in run("show", "clean.csv", fails=True)
    Path("out.csv").write_text("old")
    for text, message in [
        (CLEAN.replace("height", "heigth"), "lacks 'height'"),
        (CLEAN + "1," * 12, "more cells than its header"),
    ]:
        Path("new.csv").write_text(text, encoding="utf-8")
        assert message in run("predict", "model.nc", "new.csv", "-o", "out.csv", fails=True)
    assert (Path("clean.csv").read_text(encoding="utf-8"), Path("out.csv").read_text()) == (CLEAN, "old")


def test_too_many_sources_or_states_are_refused():
    with pytest.raises(ValueError, match="5,001 sources; the limit is 5,000"):
        cs.BayesFusion().fit(np.zeros((2, 5001)), [0, 1])
    with pytest.raises(ValueError, match="10,001 different values; the limit is 10,000"):
        cs.BayesFusion({"a": cs.Category()}).fit({"a": np.arange(10_001)}, np.arange(10_001) % 2)
