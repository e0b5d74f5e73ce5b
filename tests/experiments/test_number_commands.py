"""The commands, and the report, when the target is a number."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import answers, refusal, run, said
from numpy.testing import assert_allclose

import consilience as cs
from consilience import experiments

FIT = "fit lab.csv --target truth --engine number -o model.nc"
SOURCES = ["probe", "old.probe", "camera"]


@pytest.fixture(autouse=True)
def lab(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    truth = rng.normal(20, 5, 200)
    noise = rng.normal(0, 0.5, (3, 200))
    readings = dict(zip(SOURCES, [truth + noise[0], 32 + 1.8 * (truth + noise[1]), truth - 2 + noise[2]], strict=True))
    table = pd.DataFrame({"id": [f"S{row}" for row in range(200)], **readings, "truth": truth}).round(3)
    table.to_csv("lab.csv", index=False)
    return table


@pytest.mark.parametrize("unit", [1, 1e-9])
def test_the_commands_give_pythons_answers_in_any_unit(lab, unit):
    lab[[*SOURCES, "truth"]] *= unit
    lab.to_csv("lab.csv", index=False)
    expected = cs.NumberFusion().fit(lab[SOURCES], lab["truth"]).infer(lab[SOURCES], 0.8)
    assert "200 labelled rows" in said(FIT)
    for line in ("predict model.nc lab.csv", "fuse lab.csv --target truth --engine number"):
        found = answers(f"{line} --coverage 0.8 --carry truth")
        assert list(found) == ["id", "estimate", "lower", "upper", "sources", "suspect", "problem", "truth"]
        for name in ("estimate", "lower", "upper"):
            assert_allclose(found[name].astype(float), expected[name], rtol=1e-5)


def test_gaps_and_a_failed_source_in_every_kind_of_output():
    run(FIT)
    Path("new.csv").write_text("id,camera,probe,old.probe\nA,18,20,68\nB,18,95,68\nC,,,\nD,NA,20,\n")
    found = answers("predict model.nc new.csv").set_index("id")
    assert_allclose(found["estimate"][["A", "B", "D"]].astype(float), 20, atol=0.3)
    assert found["suspect"].tolist() == ["", "probe", "", ""]
    assert found.loc["C"].tolist() == ["", "", "", "0", "", "no source has a reading"]
    for name in ("answers.xlsx", "answers.nc"):
        assert "No estimate in 1 of 4 rows" in said(f"predict model.nc new.csv -o {name}")
    assert_allclose(cs.load("answers.nc")["estimate"], pd.to_numeric(found["estimate"]), rtol=1e-5)
    assert found["estimate"]["B"] in said("show answers.nc")
    assert re.search(r"old\.probe 200 3[12]\.\d+ 1\.[78]", said("show model.nc"))


def test_with_no_target_it_gives_the_consensus(lab):
    found = answers("fuse lab.csv --ignore truth,old.probe --engine number")
    assert np.corrcoef(found["estimate"].astype(float), lab["truth"])[0, 1] > 0.99
    assert "--target" in refusal("evaluate lab.csv --ignore truth --engine number -o out")


def test_a_model_may_be_declared_in_python():
    Path("my_number.py").write_text("import consilience as cs\nfusion = cs.NumberFusion(robustness=0.05)")
    run("fit lab.csv --target truth --model my_number.py:fusion -o model.nc")
    assert cs.load("model.nc").robustness == 0.05


def test_options_that_make_no_sense_for_a_number_are_refused():
    run(FIT)
    learning = ["--classes a,b", "--hierarchy lab.csv", "--kind probe=category", "--preset published", "--time id"]
    answering = ["--top 2", "--threshold a=0.2", "--cost a=2", "--abstain 0", "--by-class", "--no-look-ahead"]
    commands = {
        FIT: [*learning, "--read leaves"],
        "predict model.nc lab.csv": [*answering, "--sequence id", "--read leaves", "--coverage 90"],
        "fuse lab.csv --engine number": ["--top 2", "--classes a,b"],
        "evaluate lab.csv --target truth --engine number -o out": [*learning, "--prices lab.csv"],
    }
    for command, options in commands.items():
        for option in options:
            assert option.split()[0] in refusal(f"{command} {option}")


def test_the_report_s_figures_are_those_of_held_out_rows_and_its_commands_run(lab):
    lab.assign(truth=lab["truth"].mask(lab.index >= 180)).to_csv("lab.csv", index=False)
    printed = said("evaluate lab.csv --target truth --engine number --folds 2 -o out")
    rows, models = (pd.read_csv(f"out/report-{name}.csv", index_col=0) for name in ("rows", "models"))
    taught = lab[90:].assign(truth=lab["truth"][:180])
    expected = cs.NumberFusion().fit(taught[SOURCES], taught["truth"]).predict(lab[SOURCES][:90])
    assert_allclose(rows["estimate"][lab["id"][:90]], expected, atol=1e-5)
    error, own = (rows["estimate"] - rows["truth"]).abs(), models.loc["NumberFusion"]
    assert error.is_monotonic_decreasing
    assert own["error"] == pytest.approx(error.mean(), abs=1e-5)
    assert own["coverage"] == pytest.approx(rows["truth"].between(rows["lower"], rows["upper"]).mean(), abs=1e-5)
    assert f"was off by {error.mean():.3g} on average, on 180 rows" in printed
    assert re.search("The best single source, '.*', is worse", printed)
    # Three independent errors of 0.5 leave 0.5 / sqrt(3), of which the mean absolute value is 0.8.
    assert_allclose(models["error"][["mean", "stacking"]], 0.23, rtol=0.2)
    assert_allclose(models["coverage"], 0.9, atol=0.07)
    assert own["one wrong"] < models["one wrong"]["mean"] / 2
    assert 'alt="The estimates against the truth"' in Path("out/report.html").read_text(encoding="utf-8")
    assert "was off by" in said("show out/results.nc")
    shutil.copy("lab.csv", "new.csv")
    for command in cs.load("out/results.nc").attrs["commands"].values():
        run(shlex.split(command)[1:])
    assert len(pd.read_csv("answers.csv")) == 200


def test_the_report_says_when_sources_drift_leak_or_know_nothing(lab):
    def findings(X, **options):
        return " ".join(experiments.evaluate_numbers(X, lab["truth"], "out", folds=2, **options).attrs["findings"])

    site = lab.index % 2
    assert "too narrow" in findings(lab[SOURCES].add(6 * site, axis=0), groups=site)
    assert findings({"copy": 2 * lab["truth"], "probe": lab["probe"]}).startswith("'copy' is likely a leak")
    assert "do not help significantly" in findings(np.random.default_rng(1).normal(size=(200, 2)))
