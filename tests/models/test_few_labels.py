"""Learning with no labels, with a few, and with more that come later."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from samples import TREES, faulty, forest, four_kinds, independent, votes

import consilience as cs


def crowd(rows=600, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=rows)
    skills = [0.9, 0.85, 0.45, 0.4, 0.4, 0.33, 0.33]
    return pd.DataFrame({f"w{i}": TREES[votes(rng, y, 3, skill)] for i, skill in enumerate(skills)}), TREES[y]


def test_agreement_alone_finds_the_good_voters_and_keeps_the_class_names():
    X, y = crowd()
    X = X.mask(np.random.default_rng(1).random(X.shape) < 0.1).assign(weather=["wet", "dry"] * 300)
    fusion = cs.BayesFusion().fit(X)
    assert_array_equal(fusion.classes_, TREES)
    assert fusion.score(X, y) > max(0.85, np.mean(X.mode(axis=1)[0] == y) + 0.08)
    assert fusion.fault_rate_[:2].max() < 0.35 < 0.7 < fusion.fault_rate_[2:].min()
    assert_array_equal(fusion.nu_, 1)


def test_agreement_finds_a_faulty_classifier():
    X, y = independent(2000, sources=4, strength=2.5)
    X["s0"] = faulty(np.random.default_rng(0), X["s0"], 0.4)
    fusion = cs.BayesFusion().fit(X)
    assert_allclose(fusion.fault_rate_, [0.4, 0, 0, 0], atol=0.05)
    assert fusion.score(X, y) > 0.99


def test_without_labels_the_prior_comes_from_the_scores():
    X, _ = independent(3000, prior=[0.8, 0.15, 0.05])
    table = cs.table({name: pd.DataFrame(values) for name, values in X.items()})
    fusion = cs.BayesFusion().fit(table)
    assert fusion.classes_.tolist() == [0, 1, 2]
    assert_allclose(fusion.prior_, [0.8, 0.15, 0.05], atol=0.02)


@pytest.mark.parametrize("labelled", [0, 2, 12])
def test_every_kind_learns_from_few_labels_or_none(labelled):
    (X, y), (new, truth) = forest(600), forest(1000, seed=1)
    fusion = cs.BayesFusion(four_kinds()).fit(X, pd.Series(y[:labelled]) if labelled else None)
    assert fusion.score(new, truth) > cs.BayesFusion(four_kinds()).fit(X, y).score(new, truth) - 0.04
    assert cs.cross_check(fusion, cs.table(new)[:3])["max_error"] < 1e-10


def test_rows_without_labels_add_to_a_few_with():
    X, y = crowd()
    partly = np.where(np.arange(600) < 9, y, None)
    assert cs.BayesFusion().fit(X, partly).score(X, y) > cs.BayesFusion().fit(X[:9], y[:9]).score(X, y)


def test_no_labels_and_no_class_names_is_an_error():
    with pytest.raises(ValueError, match="no source names the classes"):
        cs.BayesFusion().fit({"height": np.linspace(0, 1, 50)})
    with pytest.raises(ValueError, match="calibrates on labelled rows"):
        cs.BayesFusion().fit(crowd()[0]).predict_set(crowd()[0])


def test_the_crowd_of_bird_watchers(shared_data):
    tables = {path.name[:11]: pd.read_csv(path) for path in shared_data("crowd_birds").glob("*.csv.gz")}
    X = pd.DataFrame({name: table["answer"] for name, table in tables.items()})
    assert cs.BayesFusion().fit(X).score(X, tables["annotator01"]["label"]) >= 0.83, "The majority has 0.76."


def test_batches_add_up_to_one_fit():
    X, y = crowd()
    fusion = cs.BayesFusion.naive()
    for rows in np.array_split(np.arange(600), 4):
        fusion.partial_fit(X.iloc[rows], y[rows], classes=TREES, forget=0)
    assert_allclose(fusion.predict_proba(X), cs.BayesFusion.naive().fit(X, y).predict_proba(X))


def test_the_first_batch_may_lack_classes():
    X, y = crowd()
    fusion = cs.BayesFusion()
    for label in TREES:
        fusion.partial_fit(X[y == label], y[y == label], classes=TREES)
    assert fusion.score(X, y) > 0.88
    with pytest.raises(ValueError, match="'y' has 'yew' in row 0"):
        fusion.partial_fit(X[:1], ["yew"])


def test_classifiers_and_quantisers_stay_as_they_are():
    fusion = cs.BayesFusion(four_kinds()).fit(*forest())
    classifier, edges = fusion.sources_["margin"].estimator_, fusion.sources_["height"].edges_.copy()
    fusion.partial_fit(*forest(seed=1))
    assert fusion.sources_["margin"].estimator_ is classifier
    assert_array_equal(fusion.sources_["height"].edges_, edges)
    assert_allclose(fusion.training_.rows.class_counts.sum(), 600)


@pytest.mark.filterwarnings("ignore:On held-out rows")
def test_training_rows_that_come_again_are_still_held_out():
    noise, y = np.random.default_rng(0).normal(size=(300, 40)), np.arange(300) % 2
    fusion = cs.BayesFusion({"s": cs.Features()}).fit({"s": noise}, y)
    assert fusion.partial_fit({"s": noise[:150]}, y[:150], forget=1).summary()["accuracy"] < 0.7


@pytest.mark.parametrize(("forget", "adapts"), [("auto", True), (1, True), (0, False)])
def test_a_source_that_has_changed_is_learned_anew(forget, adapts):
    def later(rows, seed):
        X, y = independent(rows, sources=2, strength=2, seed=seed)
        return X | {"s0": np.roll(X["s0"], 1, axis=1)}, y

    fusion = cs.BayesFusion().fit(*independent(3000, sources=2, strength=2))
    assert (fusion.partial_fit(*later(100, 1), forget=forget).score(*later(1000, 2)) > 0.88) == adapts
