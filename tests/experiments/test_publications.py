import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from samples import forest, four_kinds, independent
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support
from sklearn.neighbors import KNeighborsClassifier

import consilience as cs
from consilience import experiments
from consilience.experiments import plots


def test_with_shuffled_labels_both_protocols_are_at_chance():
    rng = np.random.default_rng(0)
    data, labels = forest(600)
    data["many"] = rng.integers(100, size=600)
    sources = four_kinds() | {"margin": cs.Features(KNeighborsClassifier(1)), "many": cs.Category(list(range(100)))}
    labels = rng.permutation(labels)
    assert_allclose(experiments.coquin(data, labels, sources=sources, folds=4)["mean"].sel(n=1), 1 / 3, atol=0.07)
    pooled = experiments.buonanno(data, labels, sources=sources, unseen_only=False)
    assert_allclose(pooled["score"].sel(metric="accuracy"), 1 / 3, atol=0.07)


def test_the_filter_drops_records_seen_in_training_or_repeated():
    data = pd.DataFrame({"a": ["x"] * 20 + ["y"] * 20, "b": ["u", None] * 19 + ["u", "v"]})
    sources, labels = {"a": cs.Category(), "b": cs.Category(["u", "v"])}, [0] * 20 + [1] * 20
    assert experiments.buonanno(data, labels, sources=sources, unseen_only=False)["tested"].values.tolist() == [40, 40]
    # Only the last record is unlike every other; and those with a gap, to a model that saw none.
    tested = experiments.buonanno(data, labels, sources=sources)["tested"].values
    assert tested[0] == 1
    assert 7 <= tested[1] <= 11


@pytest.mark.parametrize("may_hit", [True, False])
def test_a_tiny_exponent_matches_a_missing_source_and_the_learned_model_needs_no_telling(may_hit):
    result = experiments.sweep(*forest(600), sources=four_kinds(), may_hit=may_hit, draws=2)
    measures = result.sel(metric=["entropy", "jensen_shannon", "log_loss"])
    assert_allclose(measures["told"].sel(nu=1e-7, normalised=False), measures["missing"], atol=1e-4)
    loss = result.sel(metric="log_loss", k=1)
    assert loss["missing"] < loss["learned"] < loss["wrong"]
    assert result["k"].values.tolist() == [0, 1, 2, 3, 4]
    assert len(plots.sweep(result).axes[0].lines) == 9


def test_rules_and_approximations_are_tabled_with_their_times():
    scores, labels = independent(120, sources=6, classes=8, strength=2)
    rules = experiments.compare_rules(scores, labels, folds=2)
    assert "dpcr" in rules.attrs["skipped"]
    assert (rules["seconds"].sel(model=["dempster", "murphy"]) > 0).all()
    sizes = experiments.compare_approximations(scores, labels, (1, 3), folds=2)
    loss = sizes["score"].sel(metric="log_loss", condition="sound").mean(["repeat", "fold"])
    assert loss.sel(model="summation, k=3") < loss.sel(model="summation, k=1")
    assert len(plots.accuracy_and_time(sizes).axes[1].patches) == 8


def measurements():
    """Three measurements that tell two classes apart, of which the last is missing in the first 150 of 200 rows."""
    rng = np.random.default_rng(0)
    labels = (rng.random(200) < 0.25).astype(int)
    data = pd.DataFrame({name: rng.normal(5 + 2 * labels) for name in "abc"})
    data.loc[:149, "c"] = np.nan
    return data, labels


def test_the_model_of_all_complete_records_is_tested_on_the_incomplete_ones_with_each_cap():
    data, labels = measurements()
    result = experiments.buonanno(data, labels, caps={"a": 75}, test_on="incomplete", unseen_only=False)
    sources = {name: cs.Measurement.published(75 if name == "a" else 95) for name in data}
    decided = cs.BayesFusion.naive(sources, prior="uniform").fit(data[150:], labels[150:]).predict(data[:150])
    once = result.sel(training="complete")
    assert_allclose(once["confusion"], confusion_matrix(labels[:150], decided))
    expected = precision_recall_fscore_support(labels[:150], decided, average=None)[:3]
    assert_allclose([once["precision"], once["recall"], once["f1"]], expected)
    assert result["tested"].values.tolist() == [150, 150]
    complete = experiments.buonanno(data, labels, test_on="complete", unseen_only=False)
    assert complete["tested"].values.tolist() == [50, 50]
    with pytest.raises(ValueError, match="No record is incomplete"):
        experiments.buonanno(data[150:], labels[150:], test_on="incomplete")
    with pytest.raises(ValueError, match="caps names 'A'"):
        experiments.buonanno(data, labels, caps={"A": 75})


def test_the_published_counts_give_the_published_f1_of_each_class():
    counts = [[19, 0, 0, 1], [0, 7, 4, 0], [1, 4, 23, 1], [2, 0, 1, 18]]
    confusion = xr.DataArray(counts, {"truth": list("abcd"), "decision": list("abcd")})
    assert_allclose(experiments.by_class(confusion)["f1"], [0.9048, 0.6364, 0.8070, 0.8780], atol=5e-5)


def test_the_published_sweep_has_a_uniform_prior_and_equal_levels():
    data, labels = measurements()
    result = experiments.sweep(data, labels, published=True, draws=1)
    sources = dict.fromkeys(data, cs.Measurement.published())
    xr.testing.assert_allclose(result, experiments.sweep(data, labels, sources=sources, prior="uniform", draws=1))
    assert result["missing"].sel(k=3, metric="uncertain") == 40


def test_the_published_protocol_trains_on_one_half_and_folds_the_other(monkeypatch):
    sizes, rng, fit = [], np.random.default_rng(0), KNeighborsClassifier.fit
    monkeypatch.setattr(KNeighborsClassifier, "fit", lambda self, X, y: sizes.append(len(X)) or fit(self, X, y))
    labels = np.arange(120) % 3
    data = {name: rng.normal(3 * labels[:, None], size=(120, 2)) for name in "ab"}
    result = experiments.coquin(
        data, labels, sources=dict.fromkeys(data, cs.Features(KNeighborsClassifier())), published=True, folds=3
    )
    assert (max(sizes), sizes.count(60), result.attrs["rows"]) == (60, 2, 60)
    assert result["mean"].sel(n=1, model="fusion").min() > 0.9
    forests = experiments.coquin(data, labels, published=True, folds=2)
    assert forests["mean"].sel(n=1, model="fusion").min() > 0.9
