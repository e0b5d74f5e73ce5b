"""The share of each class, with an interval that holds."""

import numpy as np
import pandas as pd
import pytest
from command_line import said
from numpy.testing import assert_allclose
from samples import forest, judges, long_form, only
from scipy.stats import binomtest

import consilience as cs


def wilson(hits, rows):
    return binomtest(int(hits), rows).proportion_ci(0.9, "wilson")


@pytest.mark.parametrize(("share", "labels"), [(0.3, 30), (0.3, 100), (0.03, 100)])
def test_intervals_cover_the_truth_although_the_judges_are_lenient(share, labels):
    fusion = cs.BayesFusion().fit(judges(300, 5, share, lenient=0.5, shared=0.5)[0])
    held, ratios = [], []
    for seed in range(60):
        X, y = judges(1000, 5, share, lenient=0.5, shared=0.5, seed=seed)
        lower, _, upper = fusion.prevalence(X, only(y, slice(labels))).sel(label=1).values
        held.append(lower <= share <= upper)
        ratios.append((upper - lower) / np.ptp(wilson(y[:labels].sum(), labels)))
    assert np.mean(held) >= 0.83
    assert np.mean(ratios) < (0.85 if share > 0.1 else 1.05)


def test_with_every_label_it_is_wilsons_interval():
    X, y = judges(200, 3, 0.3)
    found = cs.BayesFusion().fit(X, y).prevalence(X, y)
    assert (found.dims, found["bound"].values.tolist()) == (("label", "bound"), ["lower", "estimate", "upper"])
    assert_allclose(found[1, [0, 2]], wilson(y.sum(), 200))


def test_a_classifier_that_memorised_the_labels_does_not_narrow_the_interval():
    rng = np.random.default_rng(0)
    X, y = {"noise": rng.normal(size=(600, 80))}, rng.integers(2, size=600)
    labels = only(y, slice(40))
    found = cs.BayesFusion({"noise": cs.Features()}).fit(X, labels).prevalence(X, labels)
    assert np.ptp(found.values[1]) > 0.9 * np.ptp(wilson(y[:40].sum(), 40))


@pytest.mark.parametrize("engine", [cs.BayesFusion, cs.BeliefFusion])
def test_every_kind_of_source_narrows_it_with_gaps_and_after_saving(engine, tmp_path):
    X, y = forest(800, missing=0.2)
    labels = only(y, slice(100))
    cs.save(engine().fit(X, labels), tmp_path / "model.nc")
    found = cs.load(tmp_path / "model.nc").prevalence(X, labels)
    assert_allclose(found.sel(bound="estimate"), 1 / 3, atol=0.07)
    assert np.ptp(found.values, axis=1).mean() < 0.85 * np.ptp(wilson(33, 100))


def test_a_crowd_gets_the_interval_of_its_columns_and_a_weight_counts_rows():
    X, y = judges(600, 5, 0.3, lenient=0.5)
    labels = only(y, slice(100))
    fusion, crowd = cs.BayesFusion().fit(X), cs.BayesFusion().fit(long_form(X))
    assert_allclose(crowd.prevalence(long_form(X), labels), fusion.prevalence(X, labels), atol=0.002)
    twice = fusion.prevalence(X, labels, sample_weight=np.full(600, 2))
    assert np.ptp(twice.values[1]) == pytest.approx(np.ptp(fusion.prevalence(X, labels).values[1]) / 2**0.5, rel=0.1)


@pytest.mark.parametrize(("flagged", "reason"), [(False, "no row has a label"), (True, "random sample would")])
def test_without_a_random_sample_there_are_no_bounds(flagged, reason):
    X, y = judges(1500, 6, 0.2, shared=0.4)
    labels = only(y, flagged & (X.sum(axis=1) > 2))
    fusion = cs.BayesFusion().fit(X, labels)
    with pytest.warns(UserWarning, match=reason):
        found = fusion.prevalence(X, labels)
    assert reason in found.attrs["note"]
    assert np.isnan(found.sel(bound=["lower", "upper"])).all()
    assert_allclose(found.sel(bound="estimate"), fusion.raters()["prevalence"], atol=0.005)
    assert found[1, 1] == pytest.approx(y.mean(), abs=0.05)


def test_a_hierarchy_gets_bounds_only_from_labels_of_its_finest_level():
    X, y = forest(300)
    families = {"ash": "olive", "elm": "hardwood", "oak": "hardwood"}
    X = {"camera": X["camera"], "ranger": X["ranger"].where(np.arange(300) % 3 > 0, X["ranger"].map(families))}
    labels = only(y, slice(80))
    fusion = cs.BayesFusion().fit(X, labels, classes={"olive": ["ash"], "hardwood": ["elm", "oak"]})
    assert np.isfinite(fusion.prevalence(X, labels)).all()
    assert cs.cross_check(fusion, cs.table(X)[:4])["max_error"] < 1e-9
    with pytest.warns(UserWarning, match="coarser class"):
        found = fusion.prevalence(X, labels.replace({"elm": "hardwood"}))
    assert_allclose(found.sel(bound="estimate"), 1 / 3, atol=0.1)


def test_bad_arguments_are_refused():
    X, y = judges(40, 3, 0.5)
    fusion = cs.BayesFusion().fit(X, y)
    with pytest.raises(ValueError, match="level is 90"):
        fusion.prevalence(X, y, 90)
    with pytest.raises(ValueError, match="'y' has 7"):
        fusion.prevalence(X, np.where(np.arange(40) == 3, 7, y))


def test_credible_intervals_agree_with_it():
    pytest.importorskip("pyro")
    X, y = judges(300, 4, 0.25, lenient=0.9)
    labels = only(y, slice(100))
    fusion = cs.BayesFusion().fit(X, labels)
    bounds = fusion.intervals(fusion.posterior(X, labels, draws=100, chains=1))
    assert_allclose(bounds["prevalence"], fusion.prevalence(X, labels), atol=0.004)
    assert bounds["prevalence"][1, 0] < y.mean() < bounds["prevalence"][1, 2]


def test_the_commands_print_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = judges(300, 3, 0.6, shared=0.5)
    table = X.assign(human=only(y, slice(60))).replace({0: "fail", 1: "pass"})
    table.to_csv("judged.csv", index=False)
    lower, estimate, upper = cs.BayesFusion().fit(table[X.columns]).prevalence(table[X.columns], table["human"])[1]
    expected = f"'pass' {estimate:.1%} ({lower:.1%} to {upper:.1%})"
    assert expected in said("fuse judged.csv --target human -o fused.csv")
    assert "no bounds" in said("fuse judged.csv --ignore human -o fused.csv")
    said("evaluate judged.csv --target human --engine bayes --folds 2 -o report")
    assert expected in cs.load("report/results.nc").attrs["findings"][0]
    assert len(pd.read_csv("fused.csv")) == 300
