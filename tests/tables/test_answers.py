"""What `predict` and `fuse` write, and what the commands print."""

import gc
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import answers, refusal, run, said, votes, write
from numpy.testing import assert_allclose
from openpyxl import load_workbook
from typer.testing import CliRunner

import consilience as cs
from consilience.cli import app
from consilience.tables.cells import Column


@pytest.fixture
def table():
    table = votes(120, ("ash", "elm", "oak"))
    run("fit table.csv --target truth -o model.nc")
    return table


def inferred(table):
    return cs.load("model.nc").infer(table[["a", "b", "c"]])


def test_each_class_has_a_column_and_inputs_can_be_carried(table):
    found = answers("predict model.nc table.csv --carry truth,a")
    assert_allclose(found[["p_ash", "p_elm", "p_oak"]].astype(float), inferred(table)["probability"], atol=1e-6)
    pd.testing.assert_frame_equal(found[["id", "a", "truth"]], table[["id", "a", "truth"]], check_dtype=False)
    table.assign(decision="mine").to_csv("new.csv", index=False)
    assert answers("predict model.nc new.csv --carry all")["input_decision"][0] == "mine"


def test_costs_thresholds_and_abstention(table):
    result = inferred(table)
    found = answers("predict model.nc table.csv --cost ELM=20 --cost oak:ash=5 --abstain 0.4")
    expected = cs.decide(result, {"elm": 20, ("oak", "ash"): 5}, abstain=0.4)
    assert found["decision"].tolist() == [label or "" for label in expected["decision"].values]
    assert 0 < expected["abstained"].sum() == (found["problem"] == "too uncertain to decide").sum()
    found = answers("predict model.nc table.csv --threshold elm=1%")
    is_elm = found["decision"] == "elm"
    assert is_elm.tolist() == (result["probability"].sel(label="elm") >= 0.01).values.tolist()
    assert found["probability"][is_elm].equals(found["p_elm"][is_elm])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--threshold 0.2", "oak=0.2"),
        ("--cost pine=3", "The classes are"),
        ("--abstain 0.9", "no row is ever left"),
        ("--coverage 95", "between 0 and 1"),
        ("--carry height", "no column 'height'"),
    ],
)
def test_a_bad_option_is_explained(table, options, cause):
    assert cause in refusal(f"predict model.nc table.csv {options}")


@pytest.mark.parametrize("option", ["", "--by-class"])
def test_sets_are_those_of_python(table, option):
    sets = cs.load("model.nc").predict_set(table[["a", "b", "c"]], 0.97, by_class=bool(option))
    expected = ["|".join(sets["label"].values[row]) for row in sets.values]
    assert answers(f"predict model.nc table.csv --coverage 0.97 {option}")["set"].tolist() == expected


def test_the_best_classes_come_from_one_pass(table, monkeypatch):
    # These rows are too few for the check on drift, which has the sources report on a sample again.
    table = table[:40]
    table.to_csv("table.csv", index=False)
    expected = cs.load("model.nc").top(table[["a", "b", "c"]], 2)
    reports, report = [], cs.Category.report
    monkeypatch.setattr(cs.Category, "report", lambda *arguments: reports.append(1) or report(*arguments))
    found = answers("predict model.nc table.csv --top 2")
    assert len(reports) == 3
    assert found[["label_1", "label_2"]].to_numpy().tolist() == expected["label"].values.tolist()


def test_without_ids_every_row_keeps_its_place(table):
    write("a,b,c\nash,ash,ash\n,,\n\npine,pine,pine\noak,oak,oak\nNA,,\n")
    assert answers("predict model.nc table.csv")["decision"].tolist() == ["ash", "", "", "oak", ""]
    run("predict model.nc table.csv -o out.nc")
    assert cs.load("out.nc")["decision"].values.tolist() == ["ash", "", "", "oak", ""]
    write("a\nash\n\noak\n")
    assert answers("predict model.nc table.csv")["decision"].tolist() == ["ash", "", "oak"]


@pytest.mark.parametrize("engine", ["bayes", "belief"])
def test_unfamiliar_readings_are_named(engine):
    votes(temp=np.arange(60) % 2 + np.linspace(20, 21, 60))
    run(f"fit table.csv --target truth --engine {engine} -o model.nc")
    write("a,temp\nyes,21.5\nyes,-999\nfog,294.2\n")
    found = answers("predict model.nc table.csv")
    assert found["unfamiliar"].tolist() == ["", "temp", "a|temp"]
    assert found["decision"].tolist() == ["yes", "yes", ""]
    assert found["problem"][2] == "every reading is unfamiliar"


def test_answers_with_confidences_and_rules_are_read_as_in_fit():
    table = votes(words=("None", "some"))
    table = table.assign(**{"gpt.answer": table["a"], "gpt.confidence": np.linspace(0.5, 1, 60)}).drop(columns="a")
    table["c"] = table["c"].where(table["c"] == "some")
    table.to_csv("table.csv", index=False)
    assert "gpt Answer" in said("fit table.csv --target truth -o model.nc")
    table.assign(**{"gpt.answer": table["gpt.answer"].str.upper()}).to_csv("new.csv", index=False)
    expected = cs.load("model.nc").predict_proba(table.drop(columns=["id", "truth"]))
    assert_allclose(answers("predict model.nc new.csv")[["p_None", "p_some"]].astype(float), expected, atol=1e-6)


def test_tied_classes_are_listed_as_the_belief_engine_ranks_them():
    rng = np.random.default_rng(0)
    X = cs.table({name: pd.DataFrame(rng.dirichlet([0.2] * 12, 60)) for name in "ab"})
    fusion = cs.BeliefFusion.published().fit(X, np.arange(60) % 12)
    cs.save(fusion, "model.nc")
    X.to_csv("new.csv", index=False)
    found = answers("predict model.nc new.csv --top 12").filter(like="label_").astype(int)
    assert found.to_numpy().tolist() == fusion.top(X, 12)["label"].values.tolist()


def test_text_stays_text_in_a_workbook_and_in_a_csv():
    notes = ["=1+1", "007", "http://example.org", "@x"] * 15
    votes(words=("=no", "+"), **{"=notes": notes})
    run("fuse table.csv --target truth --ignore =notes --carry =notes -o out.xlsx")
    header, *rows = load_workbook("out.xlsx").active.iter_rows()
    assert [row[-1].value for row in (header, *rows)] == ["=notes", *notes]
    assert {row[1].value for row in rows} == {"=no", "+"}
    assert {cell.data_type for row in (header, *rows) for cell in row} == {"s", "n"}
    assert isinstance(rows[0][2].value, float)
    found = answers("fuse table.csv --target truth --ignore =notes --carry =notes")
    assert (set(found["decision"]), found["'=notes"][0]) == ({"'=no", "+"}, "'=1+1")


def test_fuse_is_fit_and_predict(table):
    pd.testing.assert_frame_equal(answers("fuse table.csv --target truth"), answers("predict model.nc table.csv"))


def test_a_weight_counts_as_so_many_rows():
    table = votes(200)
    table.groupby(["a", "b", "c", "truth"]).size().rename("n").to_csv("counts.csv")
    run("fit counts.csv --target truth --weight n -o model.nc")
    counts = pd.read_csv("counts.csv")
    expected = cs.BayesFusion().fit(counts[["a", "b", "c"]], counts["truth"], sample_weight=counts["n"])
    assert_allclose(inferred(table)["probability"], expected.predict_proba(table[["a", "b", "c"]]))


def test_classes_can_be_listed():
    votes()
    run("fit table.csv --target truth --classes yes,no,maybe -o model.nc")
    assert cs.load("model.nc").classes_.tolist() == ["yes", "no", "maybe"]
    assert "'no' in row 2" in refusal("fit table.csv --target truth --classes yes,maybe -o model.nc")


def test_show_explains_every_column_and_prints_a_result_as_a_table(table):
    shown = run("show model.nc").stdout
    assert all(f"\n{name}: " in shown for name in cs.load("model.nc").summary())
    run("predict model.nc table.csv -o out.nc")
    shown = said("show out.nc")
    assert "id decision probability conflict sources" in shown
    assert "S1 elm 0." in shown
    assert "The first 20 of 120 rows" in shown


def test_a_name_that_the_terminal_cannot_print_is_escaped():
    votes(words=("frêne", "橡树"))
    result = CliRunner(charset="ascii").invoke(app, "fit table.csv --target truth -o model.nc", catch_exceptions=False)
    assert "fr\\xeane" in result.stdout, result.output


def test_an_error_of_ours_is_shown_as_ours(table, monkeypatch):
    monkeypatch.setattr(cs.BayesFusion, "infer", lambda self, X: len(3))
    error = refusal("predict model.nc table.csv")
    assert "consilience itself failed (TypeError" in error
    assert "CONSILIENCE_TRACEBACK=1" in error
    monkeypatch.setenv("CONSILIENCE_TRACEBACK", "1")
    with pytest.raises(TypeError):
        run("predict model.nc table.csv")


def test_warnings_name_every_source_and_add_up_over_a_long_file(monkeypatch):
    names = [f"cam{number}" for number in range(1, 6)]
    table = votes(**dict.fromkeys(names, np.resize(["no", "yes", "yes"], 60)))
    run("fit table.csv --target truth -o model.nc")
    table.assign(**dict.fromkeys(["cam1", "cam3", "cam4", "cam5"], "fog")).to_csv("new.csv", index=False)
    monkeypatch.setattr("consilience.tables.formats._CHUNK_CELLS", 200)
    lines = run("predict model.nc new.csv -o out.csv").stderr.splitlines()
    assert [line.split()[2] for line in lines[:2]] == ["'cam1'", "'cam3'"]
    assert "60 rows" in lines[0]
    assert lines[1].endswith("Likewise for 'cam4', 'cam5'.")
    assert lines[2:] == ["Wrote 60 rows to out.csv."]


def test_a_run_of_rows_is_freed_without_the_garbage_collector(table, monkeypatch):
    monkeypatch.setattr("consilience.tables.formats._CHUNK_CELLS", 50)
    gc.collect()
    gc.disable()
    try:
        run("predict model.nc table.csv -o out.csv")
        assert not any(type(thing) is Column for thing in gc.get_objects())
    finally:
        gc.enable()


def test_a_small_table_loads_only_what_it_needs(table):
    code = "import sys; from consilience.cli import app; app(sys.argv[1:], standalone_mode=False); print(*sys.modules)"
    line = [sys.executable, "-c", code, "predict", "model.nc", "table.csv", "-o", "out.csv"]
    root = {"PYTHONPATH": str(Path(cs.__file__).parents[1])}
    loaded = subprocess.run(line, capture_output=True, text=True, check=True, env=root).stdout.split()
    assert not {"numba", "pgmpy", "matplotlib", "xlsxwriter", "consilience.experiments"} & set(loaded)
