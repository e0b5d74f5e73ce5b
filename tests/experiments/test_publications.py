import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import forest, four_kinds, independent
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
