from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from samples import forest
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier

import consilience as cs
from consilience.models.sources.classifier import KernelDiscriminant
from consilience.models.sources.quantisers import percentiles
from consilience.models.sources.tables import TablePrior, frequencies


def alone(source, values, y=None, **options):
    y = np.arange(len(values)) % 2 if y is None else y
    return cs.BayesFusion.naive({"s": source}).fit({"s": values}, y, **options)


def levels(fusion, values):
    states = fusion.sources_["s"].states_
    return [states.index(state) for state in fusion.evidence({"s": np.array(values, float)}).evidence["s"]]


def test_the_published_quantiser():
    fusion = alone(cs.Measurement(quantiser="uniform"), np.linspace(0.1, 2.1, 21))
    assert_allclose(fusion.sources_["s"].edges_, np.arange(1, 10) / 5)
    assert levels(fusion, [-1, 0, 0.2, 0.21, 1, 1.8, 1.81, 2, 5]) == [0, 0, 0, 1, 4, 8, 9, 9, 9]
    assert_allclose(alone(cs.Measurement(2, quantiser="uniform", cap=75), np.arange(101)).sources_["s"].edges_, [37.5])


def test_quantile_levels_are_equally_full():
    values = np.random.default_rng(0).lognormal(size=1000)
    assert_array_equal(np.bincount(levels(alone(cs.Measurement(), values), values)), [100] * 10)


def test_weighted_percentiles_are_those_of_repeated_values():
    rng = np.random.default_rng(0)
    values, weights, shares = np.sort(rng.normal(size=30)), rng.integers(1, 4, 30), np.linspace(0, 1, 21)
    assert_allclose(percentiles(values, weights, shares), np.quantile(np.repeat(values, weights), shares))


@pytest.mark.parametrize("quantiser", ["quantile", "uniform"])
@pytest.mark.parametrize(
    ("common", "rare"),
    [(0, [0.4, 0.5, 0.6, 0.7]), (0, [-4, -3, -2, -1]), (1, [0, 0, 0, 0]), (np.linspace(-30, -20, 96), [-50] * 4)],
    ids=["mostly zero", "zero or negative", "mostly one", "negative"],
)
def test_awkward_columns_keep_their_information(quantiser, common, rare):
    values = np.append(np.broadcast_to(common, 96), rare)
    fusion = alone(cs.Measurement(quantiser=quantiser, pseudo_count=0.01), values, [0] * 96 + [1] * 4)
    assert (fusion.predict_proba({"s": rare})[:, 1] > 0.15).all()
    assert fusion.predict_proba({"s": [np.median(values)]})[0, 1] < 0.01


@pytest.mark.parametrize("quantiser", ["quantile", "uniform"])
@pytest.mark.parametrize("value", [0.0, -3.0, 7.0])
def test_a_constant_column_says_nothing(quantiser, value):
    fusion = alone(cs.Measurement(quantiser=quantiser), [value] * 10, [0] * 8 + [1] * 2)
    assert_allclose(fusion.predict_proba({"s": [value, value + 5, value - 5]}), [[0.8, 0.2]] * 3)


def test_an_unseen_value_is_missing_with_one_warning(small_chunks):
    fusion = alone(cs.Category(), ["car", "bus"] * 10)
    with pytest.warns(UserWarning, match=r"Source 's' reported 'van' in 5000 rows \(first: 1\)") as caught:
        result = fusion.infer({"s": ["car", "van"] * 5000})
    assert len(caught) == 1
    assert_allclose(result["probability"][1], 0.5)
    assert_array_equal(result["present"][:2, 0], [True, False])


def test_declared_states_exist_unseen_and_others_are_refused():
    fusion = alone(cs.Category(["van", "car", "bus"]), ["car", "bus"] * 10)
    assert_allclose(fusion.context(0)["s"], np.array([1, 11, 1]) / 13)
    with pytest.raises(ValueError, match="'s' has 'bus' in row 1"):
        alone(cs.Category(["car"]), ["car", "bus"])


def test_smoothing_lifts_the_veto_of_an_unseen_pair():
    fusion = alone(cs.Category(pseudo_count=0, smoothing=1e-5), ["car", "bus"])
    assert_allclose(fusion.predict_proba({"s": ["car"]}), [[1 - 1e-5, 1e-5]])
    assert cs.cross_check(fusion, {"s": ["car", None]})["max_error"] < 1e-10


SKEWED = ["car"] * 9 + ["bus"]


@pytest.mark.parametrize(
    ("source", "report", "car"),
    [
        (cs.Scores(), [0.2, 0.8], 0.8),
        (cs.Scores(), [0.1, 0.4], 0.8),
        (cs.Scores(prior="uniform"), [0.2, 0.8], 0.72 / 0.74),
        (cs.Scores(prior={"car": 1, "bus": 4}), [0.8, 0.2], 0.9),
        (cs.Scores("logit"), [1000, 1000 + np.log(4)], 0.8),
        (cs.Scores("logit"), [-np.inf, 0], 1),
        (cs.Scores("likelihood"), [20, 80], 0.72 / 0.74),
        (cs.Scores(positive="car"), 0.8, 0.8),
        (cs.Scores("logit", positive="bus"), -np.log(4), 0.8),
        (cs.Scores("likelihood", positive="car"), 4, 0.72 / 0.74),
    ],
)
def test_scores_count_the_prior_once(source, report, car):
    fusion = alone(source, [report] * 10, SKEWED)
    assert_allclose(fusion.predict_proba({"s": [report, None]})[:, 1], [car, 0.9])


def test_a_detector_leaves_the_other_classes_in_proportion():
    fusion = alone(cs.Scores(positive="a"), [0.5] * 4, ["a", "b", "c", "c"])
    assert_allclose(fusion.predict_proba({"s": [0.7]}), [[0.7, 0.1, 0.2]])


def test_headers_name_integer_classes():
    table = pd.DataFrame({"s.10": [0.9, 0.1], "s.2": [0.1, 0.9]})
    assert_array_equal(cs.BayesFusion.naive().fit(table, [10, 2]).predict(table), [10, 2])


def test_a_class_with_scores_but_no_labels_can_be_answered():
    scores = pd.DataFrame(np.eye(3) * 0.7 + 0.1, columns=["car", "bus", "van"])
    assert_array_equal(alone(cs.Scores(), scores[:2], ["car", "bus"]).predict({"s": scores}), scores.columns)


class Spy(ClassifierMixin, BaseEstimator):
    """Records which groups (in column 0) it was trained on and asked about."""

    asked: ClassVar = []

    def fit(self, X, y):
        self.classes_, self.seen_ = np.unique(y), set(X[:, 0])
        return self

    def predict_proba(self, X):
        self.asked.extend((value, value in self.seen_) for value in X[:, 0])
        return np.full((len(X), len(self.classes_)), 1 / len(self.classes_))


@pytest.mark.parametrize("group_size", [1, 7])
def test_features_report_only_on_rows_and_groups_held_out(group_size):
    Spy.asked.clear()
    groups = np.arange(70) // group_size
    y = np.append(np.arange(69) % 2, 2)
    alone(cs.Features(Spy()), np.column_stack([groups, y]), y, groups=groups if group_size > 1 else None)
    assert sorted(Spy.asked) == [(group, False) for group in groups]


@pytest.mark.parametrize("groups", [2, 3])
def test_held_out_groups_are_reported_with_the_confidence_of_new_ones(groups):
    for rng in map(np.random.default_rng, range(5)):
        group = np.repeat(np.arange(groups + 20), [80] * groups + [25] * 20)
        y, fit = rng.integers(4, size=len(group)), group < groups
        means = rng.normal(0, 0.6, (4, 6)) + rng.normal(0, 0.8, (groups + 20, 4, 6))
        X = rng.normal(means[group, y], 0.6)
        fusion = alone(cs.Features(), X[fit], y[fit], groups=group[fit])
        held_out, new = fusion.training_.held_out().probabilities, fusion.source_probabilities({"s": X[~fit]}).values
        assert held_out.max(axis=2).mean() == pytest.approx(new.max(axis=2).mean(), abs=0.15)


def test_a_classifier_that_memorises_noise_is_seen_to_be_useless():
    noise = np.random.default_rng(0).normal(size=(400, 5))
    assert alone(cs.Features(KNeighborsClassifier(1)), noise).summary()["accuracy"] < 0.6


@pytest.mark.parametrize("classifier", [RidgeClassifier(), RandomForestClassifier(20, min_samples_leaf=5)])
def test_any_classifier_serves_and_is_seeded(classifier):
    (X, y), (X_new, y_new) = forest(), forest(seed=1)
    first, second = (alone(cs.Features(classifier), X["margin"], y) for _ in range(2))
    assert first.score({"s": X_new["margin"]}, y_new) > 0.55
    assert_array_equal(first.predict_proba({"s": X_new["margin"]}), second.predict_proba({"s": X_new["margin"]}))
    assert not hasattr(classifier, "classes_")


def test_gaps_in_a_vector_are_filled_with_a_warning():
    X, y = forest()
    fusion = alone(cs.Features(), X["margin"].to_numpy(), y)
    with pytest.warns(UserWarning, match=r"'s' lacks some features in 1 row \(first: 0\)"):
        answers = fusion.predict_proba({"s": [[np.nan, 1, 0], [X["margin"]["teeth"].median(), 1, 0]]})
    assert_allclose(answers[0], answers[1])


def test_kinds_are_inferred():
    X, y = forest(missing=0.1)
    X |= {"code": np.arange(300) % 4, "count": np.arange(300), "flag": np.arange(300) > 9}
    kinds = ["Scores", "Category", "Measurement", "Features", "Category", "Measurement", "Category"]
    assert cs.BayesFusion().fit(X, y).summary()["kind"].values.tolist() == kinds


def test_a_new_kind_is_one_small_class():
    class Compass(cs.Source):
        def fit(self, readings, training):
            self.states_ = ["north", "east", "south", "west"]
            return self

        def report(self, readings):
            degrees = readings.numbers()[:, 0]
            return np.nan_to_num((degrees + 45) % 360 // 90, nan=-1).astype(int)

    fusion = cs.BayesFusion({"s": Compass()}).fit({"s": [350, 10, 170, 190] * 10}, ["up", "up", "down", "down"] * 10)
    assert fusion.predict({"s": [359, 181]}).tolist() == ["up", "down"]
    assert cs.cross_check(fusion, {"s": [359, None]})["max_error"] < 1e-10


def test_neighbouring_levels_share_their_counts_only_where_that_helps():
    def error(truth, ordered):
        rng, prior = np.random.default_rng(0), TablePrior(np.full(10, -1), None, 0.0, ordered)
        counts = [rng.multinomial(30, truth).astype(float) for _ in range(40)]
        return np.mean([np.abs(frequencies(own, prior.pseudo_counts(own)) - truth).sum() for own in counts])

    bells = np.exp(-((np.arange(10) - np.array([[2], [4.5], [7]])) ** 2) / 8)
    combs = np.array([np.arange(10) % 3 == shift for shift in range(3)]) + 0.02
    bells, combs = (own / own.sum(axis=1, keepdims=True) for own in (bells, combs))
    assert error(bells, True) < 0.8 * error(bells, False)
    assert error(combs, True) < 1.05 * error(combs, False)


def test_the_default_classifier_is_unsure_far_from_its_training_rows():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=200)
    classifier = KernelDiscriminant().fit(rng.normal(2.0 * y[:, None], size=(200, 5)), y)
    near, far = classifier.predict_proba([[2.5] * 5, [300] * 5])[:, 1]
    assert near > 0.99
    assert 0.3 < far < 0.7


def test_the_default_classifier_takes_the_root_of_long_tails_only():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.exponential(size=300), rng.uniform(size=300), rng.exponential(size=300) - 1, np.ones(300)])
    assert KernelDiscriminant().fit(X, X[:, 1] > 0.5).rooted_.tolist() == [True, False, False, False]
