import re
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from samples import forest, four_kinds, independent
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import consilience as cs
from consilience import experiments
from consilience.experiments.folds import Study

X, y = forest(240, missing=0.1)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        (
            [[19, 0, 0, 1], [0, 7, 4, 0], [1, 4, 23, 1], [2, 0, 1, 18]],
            [67 / 81, 0.805357, 0.809152, 0.807250, 0.806548],
        ),
        (
            [[15, 0, 0, 4], [0, 12, 8, 2], [1, 10, 37, 0], [2, 0, 2, 29]],
            [93 / 122, 0.748648, 0.746137, 0.747391, 0.747038],
        ),
    ],
)
def test_the_published_confusion_matrices_give_the_published_figures(counts, expected):
    truth, decision = np.divmod(np.repeat(np.arange(16), np.ravel(counts)), 4)
    scores = experiments.measure(truth, np.eye(4)[decision])
    assert_allclose(
        scores.sel(metric=["accuracy", "precision", "recall", "f1_of_means", "f1_macro"]), expected, atol=1e-6
    )


def test_the_other_measures_by_hand():
    scores = experiments.measure([1, 1], np.array([[0.421687, 0.578313], [0.5, 0.5]])).to_series()
    assert scores["uncertain"] == 1
    assert scores["entropy"] == pytest.approx((0.680831 + np.log(2)) / 2, abs=1e-6)
    assert scores["log_loss"] == pytest.approx(-np.log(0.578313 * 0.5) / 2)
    assert scores["calibration_error"] == pytest.approx((0.421687 + 0.5) / 2)


def test_scores_match_scikit_learn_s_and_survive_storage(tmp_path):
    scores, labels = independent(200)
    models = {"naive": cs.BayesFusion.naive(), "boosting": HistGradientBoostingClassifier(max_iter=5)}
    result = experiments.cross_validate(scores, labels, models, repeats=2, seed=3)
    accuracy = result["score"].sel(metric="accuracy", condition="sound")
    for name, model in models.items():
        expected = cross_val_score(model, cs.table(scores), labels, cv=StratifiedKFold(5, shuffle=True, random_state=4))
        assert_allclose(accuracy.sel(model=name, repeat=1), expected)
    mean = accuracy.mean(["repeat", "fold"])
    assert mean.sel(model="mean") == pytest.approx(np.mean(sum(scores.values()).argmax(axis=1) == labels))
    assert mean.sel(model="s1 alone") == pytest.approx(np.mean(scores["s1"].argmax(axis=1) == labels))
    assert_allclose(result["top_n"].sel(n=1), accuracy)
    assert (result["confusion"].sum(["truth", "decision"]) == 400).all()
    gap = experiments.paired_differences(accuracy, "s0 alone").sel(model="naive")
    assert gap["difference"] > 2 * gap["error"] > 0
    assert result.attrs["seed"] == 3
    cs.save(result, tmp_path / "result.nc")
    xr.testing.assert_identical(cs.load(tmp_path / "result.nc"), result)


class Counted(LogisticRegression):
    fits: ClassVar = []

    def fit(self, X, y):
        self.fits.append(len(X))
        return super().fit(X, y)


def test_a_base_classifier_is_fitted_once_a_fold_for_all_models():
    experiments.cross_validate(X, y, sources=four_kinds() | {"margin": cs.Features(Counted())}, folds=2)
    # In each fold: once on all its training rows, and five times for the held-out reports.
    assert len(Counted.fits) == 2 * 6


@pytest.mark.filterwarnings("ignore:On held-out rows")
def test_with_shuffled_labels_every_pipeline_is_at_chance():
    rng = np.random.default_rng(0)
    data, labels = forest(600)
    data["many"] = rng.integers(100, size=600)
    sources = four_kinds() | {"margin": cs.Features(KNeighborsClassifier(1)), "many": cs.Category(list(range(100)))}
    labels = rng.permutation(labels)
    result = experiments.cross_validate(data, labels, sources=sources)
    assert_allclose(result["score"].sel(metric="accuracy").mean(["repeat", "fold"]), 1 / 3, atol=0.07)


def test_groups_stay_whole():
    groups = np.arange(240) // 20
    for fold in Study.of(X, y, groups, None).folds(4, seed=0):
        assert not set(groups[fold.train]) & set(groups[fold.test])


def test_a_class_with_fewer_rows_than_folds_is_handled_and_reported():
    scores, labels = independent(100, classes=4)
    rows = np.append(np.flatnonzero(labels < 3), labels.argmax())
    with pytest.warns(UserWarning, match="fewer rows than the 5 folds: 3"):
        result = experiments.cross_validate({name: own[rows] for name, own in scores.items()}, labels[rows])
    assert result.attrs["rare_classes"] == [3]
    assert (result["confusion"].sel(truth=3).sum("decision") == 1).all()


def test_the_report_stands_alone_and_keeps_names_as_text(tmp_path):
    names = {"ash": "<script>alert(1)</script>", "elm": "$5 to $\\frac", "oak": "a&b"}
    data = {"<b>$x^$": X["camera"].rename(columns=names), "_ranger": X["ranger"].replace(names), "height": X["height"]}
    result = experiments.evaluate(data, pd.Series(y).replace(names), tmp_path / "out", folds=3)
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert result.attrs["findings"][0].startswith("Use ")
    assert "&lt;b&gt;$x^$" in page
    assert not any(text in page for text in ("<script", "<b>", "http://", "https://"))
    assert not re.search(r'(src|href)="(?!data:)', page)
    xr.testing.assert_identical(cs.load(tmp_path / "out" / "results.nc"), result)


def test_the_source_that_goes_missing_is_one_that_reported():
    y = np.arange(60) % 2
    with pytest.warns(UserWarning, match="Nothing can be learned"):
        result = experiments.cross_validate({"a": y, "b": np.full(60, np.nan)}, y, {"naive": cs.BayesFusion.naive()})
    accuracy = result["score"].sel(model="naive", metric="accuracy").mean(["repeat", "fold"])
    assert accuracy.values.tolist()[:2] == [1, 0.5]
