"""Crowds and raters on the command line."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import answers, refusal, run, said
from numpy.testing import assert_allclose
from samples import crowd_answers

import consilience as cs

WORDS = np.array(["cat", "dog", "fox"])


def crowd(items=200, raters=6, each=4, **options):
    long, y = crowd_answers(items, raters, each, 3, **options)
    long = long.assign(item="i" + long["item"].astype(str), rater="w" + long["rater"].astype(str))
    long = long.assign(answer=WORDS[long["answer"]])
    long.to_csv("crowd.csv", index=False)
    return long, pd.Series(WORDS[y], long["item"].unique())


def test_the_long_form_is_a_crowd_and_answers_as_in_python():
    long, _ = crowd()
    assert "Prevalence: cat" in said("fit crowd.csv -o model.nc")
    new = long[:40].replace({"rater": {"w0": "newcomer"}})
    expected = cs.BayesFusion().fit(long).predict_proba(new)
    new.assign(rater=new["rater"].str.upper(), answer=new["answer"].str.title()).to_csv("new.csv", index=False)
    found = answers("predict model.nc new.csv")
    assert found["item"].tolist() == new["item"].unique().tolist()
    assert_allclose(found[["p_cat", "p_dog", "p_fox"]].astype(float), expected, atol=1e-6)
    assert "sensitivity specificity says cat" in said("show model.nc")
    pd.DataFrame({"w0": ["cat"], "w1": ["dog"]}).to_csv("wide.csv", index=False)
    assert "one answer a row" in refusal("predict model.nc wide.csv")


def test_a_crowd_joins_labels_and_a_classifier_from_other_files():
    long, y = crowd()
    y[:60].rename("truth").to_csv("gold.csv", index_label="item")
    scores = pd.get_dummies(y.mask(np.arange(200) % 4 == 0, "cat"), dtype=float) * 0.7 + 0.1
    scores[::-1].to_csv("camera.csv", index_label="item")
    run("fit crowd.csv camera.csv gold.csv --target truth -o model.nc")
    expected = cs.BayesFusion().fit({"crowd": long, "camera": scores}, y[:60])
    assert_allclose(cs.load("model.nc").raters()["confusion"], expected.raters()["confusion"], atol=1e-6)
    assert (answers("predict model.nc crowd.csv camera.csv").set_index("item")["decision"][y.index] == y).mean() > 0.9


def test_a_crowd_with_labels_can_be_evaluated():
    long, y = crowd(60)
    long.assign(truth=y[long["item"]].to_numpy()).to_csv("crowd.csv", index=False)
    assert "'crowd' (Crowd)" in said("evaluate crowd.csv --target truth --folds 2 --engine bayes -o report")


def test_a_model_from_python_reads_the_long_form_whatever_its_crowd_is_called():
    long, _ = crowd_answers(100, 5, 3, 2)
    fusion = cs.BayesFusion().fit({"judges": long})
    cs.save(fusion, "model.nc")
    long.to_csv("new.csv", index=False)
    assert_allclose(
        answers("predict model.nc new.csv")["p_1"].astype(float), fusion.predict_proba(long)[:, 1], atol=1e-6
    )


def test_measurements_in_the_long_form_stay_sources_of_their_own():
    rng, y = np.random.default_rng(0), np.arange(60) % 2
    wide = pd.DataFrame({"a": rng.normal(3.0 * y), "b": rng.normal(3.0 * y), "truth": y})
    long = wide.rename_axis("item").reset_index().melt(["item", "truth"], var_name="source", value_name="answer")
    long.to_csv("long.csv", index=False)
    run("fit long.csv --target truth -o model.nc")
    assert list(cs.load("model.nc").sources_) == ["a", "b"]


def test_the_report_on_raters_names_the_guesser_and_the_items_in_doubt(monkeypatch):
    pytest.importorskip("pyro")
    monkeypatch.setattr("consilience.models.bridges.sampling._SVI_STEPS", 60)
    monkeypatch.setattr("consilience.models.bridges.sampling._HMC_WARMUP", 3)
    long, _ = crowd(300, 5, 5, skills=np.array([0.95, 0.8, 0.8, 0.7, 0.33]))
    alone = pd.DataFrame({"item": ["lonely"], "rater": "w4", "answer": "cat"})
    pd.concat([long, alone]).replace({"rater": {"w0": "<b>=ann"}}).to_csv("crowd.csv", index=False)
    text = said("evaluate crowd.csv -o report")
    assert "most skilled is '<b>=ann'" in text
    assert "guessing, or hardly: 'w4'" in text
    assert "<b>" not in Path("report/report.html").read_text(encoding="utf-8")
    raters, items = (pd.read_csv(f"report/report-{name}.csv") for name in ("raters", "items"))
    assert raters["accuracy"].between(raters["accuracy from"], raters["accuracy to"]).all()
    assert items.set_index("item")["needs"]["lonely"] == "another answer"
    assert (items["needs"][items["probability"] < 0.8][1:] == "an expert").mean() > 0.9
    assert "Krippendorff" in said("show report/results.nc")


def test_without_pyro_the_report_says_how_to_get_intervals_and_alpha_is_krippendorffs(monkeypatch):
    monkeypatch.setattr("consilience.experiments.rater_report.find_spec", lambda name: None)
    # Of 20 values, 14 are 0, and 4 of the 10 pairs differ: alpha = 1 - 19 * 4 / (14 * 6).
    pd.DataFrame({"a": [0, 1, 0, 0, 0, 0, 0, 0, 1, 0], "b": [1, 1, 1, 0, 0, 1, 0, 0, 0, 0]}).to_csv(
        "two.csv", index=False
    )
    text = said("evaluate two.csv -o report")
    assert "agree 60% of the time. Krippendorff's alpha is 0.10" in text
    assert 'pip install ".[pyro]"' in text
    assert "cannot be identified" in Path("report/report.html").read_text(encoding="utf-8")
