"""What the report says, and that its figures are those of the rows."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import answers, run, votes
from sklearn.dummy import DummyClassifier
from sklearn.metrics import average_precision_score

import consilience as cs
from consilience import experiments
from consilience.experiments.reporting.ranking import Decisions, RankingMetric, average_precision, rare_classes


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def evaluated(X, y, models=None):
    result = experiments.evaluate(X, y, "out", folds=2, models=models or {"BayesFusion": cs.BayesFusion()})
    return " ".join(result.attrs["findings"])


def noisy(y, rng, right):
    return np.where(rng.random(len(y)) < right, y, 1 - y)


def test_average_precision_is_scikit_learn_s():
    rng = np.random.default_rng(0)
    wanted, score, kept = rng.random(200) < 0.2, rng.random(200).round(1), rng.random((3, 200)) < 0.8
    expected = [average_precision_score(wanted[rows], score[rows]) for rows in kept]
    np.testing.assert_allclose(average_precision(wanted, score, kept), expected)


def test_the_error_of_a_gap_is_near_the_textbook_s():
    rng = np.random.default_rng(0)
    truth = rng.integers(2, size=4000)
    first, second = (Decisions(noisy(truth, rng, right), None, None) for right in (0.9, 0.8))
    gap = RankingMetric.of(truth, np.array([], dtype=int), None).difference(first, second)
    differences = (first.decision == truth).astype(int) - (second.decision == truth)
    assert gap.size == pytest.approx(differences.mean())
    assert gap.error == pytest.approx(differences.std() / np.sqrt(4000), rel=0.35)


@pytest.mark.parametrize(
    ("counts", "rare"),
    [([970, 30], [1]), ([20, 930, 50], [2, 0]), ([490, 490, 20], [2]), ([600, 400], []), ([9] * 99, [])],
)
def test_which_classes_are_rare(counts, rare):
    assert rare_classes(np.array(counts)).tolist() == rare


def test_with_a_rare_class_it_opens_with_catches_and_its_commands_run():
    rng = np.random.default_rng(0)
    y = rng.random(1200) < 0.05
    table = pd.DataFrame({name: rng.normal(1.0 * y).round(2) for name in ("heat", "hum", "load")})
    table.assign(state=np.where(y, "worn out", "fine"), id=[f"M{row}" for row in range(1200)]).to_csv("my table.csv")
    printed = run("evaluate 'my table.csv' --target state --id id --folds 2 -o out")
    notes, rows = cs.load("out/results.nc").attrs, pd.read_csv("out/report-rows.csv")
    assert "Fold 2 of 2" in printed.stderr
    assert set(rows["id"][rows["truth"] == "worn out"]) == {f"M{row}" for row in np.flatnonzero(y)}
    assert rows["conflict"].is_monotonic_decreasing
    alarms = rows["truth"][rows["decision"] == "worn out"]
    caught = (alarms == "worn out").sum()
    assert (
        f"caught {caught} of {y.sum()} rows of class 'worn out', at the cost of {len(alarms) - caught}"
        in notes["findings"][0]
    )
    assert f"catches none and is right on {1 - y.mean():.1%}" in notes["findings"][0]
    assert notes["measure"] == "average precision"
    assert pd.read_csv("out/report-classes.csv")["recall"][0] == pytest.approx(caught / y.sum(), abs=1e-6)
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "Precision against recall" in page
    assert not re.search(r"ν|\btold\b|Listing more", re.sub('"data:[^"]*"', "", page))

    fit, predict = (shlex.split(command)[1:] for command in notes["commands"].values())
    run(fit)
    assert type(cs.load("model.nc")).__name__ == notes["best"]
    shutil.copy("my table.csv", "new.csv")
    run(predict)
    assert "--threshold" in predict
    assert (pd.read_csv("answers.csv")["decision"] == "worn out").sum() > (
        answers("predict model.nc new.csv")["decision"] == "worn out"
    ).sum()


@pytest.mark.parametrize(
    "leak",
    [
        lambda y, rng: np.where(y, "antibiotic", "discharged"),
        lambda y, rng: y + rng.random(len(y)),
        lambda y, rng: np.where(y, rng.random(len(y)), np.nan),
    ],
    ids=["words", "a number", "filled in afterwards"],
)
def test_a_leak_is_named_first(leak):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=200)
    assert evaluated({"a": noisy(y, rng, 0.95), "treated": leak(y, rng)}, y).startswith("'treated' is likely a leak")


def test_it_says_when_fusing_does_not_help():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=600)
    said = evaluated({"a": noisy(y, rng, 0.95), "b": noisy(y, rng, 0.55)}, y)
    assert "Fusing does not help" in said
    assert "leak" not in said
    said = evaluated({"a": noisy(y, rng, 0.5), "b": noisy(y, rng, 0.5)}, y)
    assert "nor does any source alone" in said
    assert not re.search("Use |depends|dropped", said)


def test_one_sharp_number_is_not_credited_to_fusing():
    rng = np.random.default_rng(0)
    y = (np.arange(2000) % 50 == 0).astype(int)
    assert not re.search("Fusing helps|leak", evaluated({"a": rng.normal(4 * y), "b": rng.normal(size=2000)}, y))


def test_a_flag_that_marks_part_of_a_rare_class_is_a_leak():
    y = (np.arange(1000) % 20 == 0).astype(int)
    X = {"a": np.random.default_rng(0).normal(y), "repaired": y * (np.arange(1000) < 600)}
    assert evaluated(X, y).startswith("'repaired' is likely a leak")


def test_it_says_when_a_baseline_wins():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=300)
    said = evaluated({name: noisy(y, rng, 0.8) for name in "abc"}, y, {"mine": DummyClassifier()})
    assert "A baseline wins" in said
    assert "Use mine" not in said


def test_sources_that_repeat_each_other_are_not_all_dropped():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=600)
    twin = noisy(y, rng, 0.9)
    said = evaluated({"a": twin, "b": twin, "noise": rng.integers(2, size=600)}, y)
    verdicts = pd.read_csv("out/report-sources.csv", index_col=0)["verdict"]
    assert (verdicts[["a", "b"]] == "can be dropped").sum() == 1
    assert "depends most" not in said


def test_counts_are_evaluated_as_rows_and_old_tables_do_not_linger():
    votes(100).groupby(["a", "b", "truth"]).size().rename("n").to_csv("counts.csv")
    Path("out").mkdir()
    Path("out/report-thresholds.csv").write_text("old")
    run("evaluate counts.csv --target truth --weight n --folds 2 --engine bayes -o out")
    assert cs.load("out/results.nc").attrs["rows"] == 100
    assert {path.name for path in Path("out").iterdir()} <= set(experiments.report.OUTPUTS) - {"report-thresholds.csv"}


def test_a_table_of_the_report_on_raters_does_not_linger_beside_one_with_labels():
    Path("out").mkdir()
    Path("out/report-raters.csv").write_text("old")
    table = votes()
    evaluated(table[["a", "b", "c"]], table["truth"])
    assert not Path("out/report-raters.csv").exists()


def test_a_report_on_raters_never_removes_its_own_input():
    Path("out").mkdir()
    votes(name="out/report-rows.csv")
    refused = run("evaluate out/report-rows.csv --id id -o out", fails=True)
    assert "is also an input" in refused.stderr
    assert Path("out/report-rows.csv").exists()


def test_a_hierarchy_lets_a_voter_name_a_family_and_each_level_is_scored():
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=400)
    species, families = np.array(["oak", "elm", "fir", "yew"]), np.array(["broadleaf", "conifer"])
    pd.DataFrame({"family": families.repeat(2), "species": species}).to_csv("tree.csv", index=False)
    columns = {"bark": families[noisy(y // 2, rng, 0.9)], "leaf": species[2 * (y // 2) + noisy(y % 2, rng, 0.7)]}
    table = pd.DataFrame(columns | {"truth": np.where(np.arange(400) < 40, families[y // 2], species[y])})
    table.rename_axis("id").to_csv("trees.csv")
    printed = run("evaluate trees.csv --target truth --hierarchy tree.csv --folds 2 -o out")
    rows = pd.read_csv("out/report-rows.csv", index_col="id").sort_index()
    assert "40 rows have no label at the finest level" in printed.stderr
    assert rows["truth"].tolist() == table["truth"][40:].tolist()
    assert (rows["truth"] == rows["decision"]).mean() == pytest.approx(0.7, abs=0.06)
    assert "its accuracy is 100.0% for 'family'" in printed.stdout
    assert "--hierarchy tree.csv" in printed.stdout


def test_a_fold_s_fusion_sees_the_numbers_that_fit_would():
    rng = np.random.default_rng(0)
    y, weather = rng.integers(2, size=800), rng.normal(0, 30, (800, 2))
    X = {"inside": weather + y[:, None] + rng.normal(0, 0.2, (800, 2)), "outside": weather}
    assert re.match(r"Use BayesFusion. It was right on (9\d|100)", evaluated(X, y))
