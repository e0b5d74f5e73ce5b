"""The pool and its correction: labels that are few, chosen or absent."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import answers as answered
from numpy.testing import assert_allclose
from samples import calibrated_scores, crowd_answers, forest, judges, long_form, majority_accuracy, only, votes
from scipy.special import expit
from sklearn.metrics import log_loss

import consilience as cs
from consilience.models.learning.selection import looks_chosen

FORMS = pytest.mark.parametrize("form", [lambda X: X, long_form], ids=["wide", "long"])


def voters(rows=1500, accuracy=0.78):
    rng = np.random.default_rng(1)
    y = rng.integers(2, size=rows)
    return pd.DataFrame({name: votes(rng, y, 2, accuracy) for name in "abc"}), y


def has_pool(fusion):
    return "(pool)" in fusion.model_.network.names


@FORMS
def test_labels_on_flagged_rows_do_not_spoil_the_others(form):
    X, y = voters()
    flagged = X.sum(axis=1).to_numpy() > 1
    fusion = cs.BayesFusion().fit(form(X), only(y, flagged))
    assert np.mean((fusion.predict(form(X)) == y)[~flagged]) >= np.mean(y[~flagged] == 0) - 0.01
    assert_allclose(fusion.raters()["prevalence"], 0.5, atol=0.04)


@FORMS
def test_labels_on_disputed_rows_do_not_make_the_raters_look_bad(form):
    X, y = voters()
    fusion = cs.BayesFusion().fit(form(X), only(y, X.std(axis=1) > 0))
    assert_allclose(fusion.raters()["accuracy"], 0.78, atol=0.04)


def test_labels_on_the_closest_votes_leave_the_prevalence_right():
    X, y = judges(2500, 8, 0.15, shared=0.5)
    fusion = cs.BayesFusion().fit(X, only(y, np.argsort(abs(X.mean(axis=1).to_numpy() - 0.5))[:200]))
    assert fusion.raters()["prevalence"][1] == pytest.approx(y.mean(), abs=0.04)
    assert fusion.score(X, y) > np.mean((X.mean(axis=1) > 0.5) == y) - 0.01


@FORMS
def test_sixty_labels_correct_lenient_judges_whatever_the_unlabelled_rows_say(form):
    X, y = judges(3000, 12, 0.25, lenient=0.8)
    alone = cs.BayesFusion().fit(X[:60], y[:60]).score(X, y)
    beside = cs.BayesFusion().fit(form(X), only(y, slice(60))).score(form(X), pd.Series(y))
    assert beside > max(alone - 0.01, np.mean((X.mean(axis=1) > 0.5) == y) + 0.08)


def test_later_labels_outrank_the_rows_that_had_none():
    X, y = judges(3000, 8, 0.25, lenient=0.8)
    later = cs.BayesFusion().fit(X[100:]).partial_fit(X[:50], y[:50]).partial_fit(X[50:100], y[50:100])
    at_once = cs.BayesFusion().fit(X, only(y, slice(100)))
    assert later.score(X, y) > at_once.score(X, y) - 0.015
    assert later.training_.rows.class_counts.sum() == pytest.approx(3000)
    assert_allclose(later.raters()["prevalence"], at_once.raters()["prevalence"], atol=0.02)


def test_unlabelled_measurements_change_nothing():
    rng = np.random.default_rng(0)
    y = rng.choice(3, 1000, p=[0.1, 0.1, 0.8])
    X = pd.DataFrame({"level": rng.lognormal(-y), "weight": rng.normal(y / 2)})
    new = X[:50]
    alone, beside = cs.BayesFusion().fit(new, y[:50]), cs.BayesFusion().fit(X, only(y, slice(50)))
    assert_allclose(beside.predict_proba(new), alone.predict_proba(new), atol=0.05)


def test_with_ample_random_labels_the_pool_is_left_out():
    X, y = judges(1500, 4, 0.4)
    few = cs.BayesFusion().fit(X, only(y, slice(50)))
    ample = cs.BayesFusion().fit(X, only(y, slice(1000)))
    assert has_pool(few)
    assert not few.joint_
    assert not has_pool(ample)
    assert_allclose(ample.predict_proba(X), cs.BayesFusion().fit(X[:1000], y[:1000]).predict_proba(X), atol=0.05)


@pytest.mark.parametrize("labels", [0, 150])
def test_the_long_and_the_wide_form_give_nearly_the_same_answers(labels):
    X, y = judges(1000, 7, 0.3, lenient=0.5)
    wide, long = (cs.BayesFusion().fit(own, only(y, slice(labels))).predict_proba(own) for own in (X, long_form(X)))
    assert np.abs(wide - long).mean() < 0.04


@FORMS
def test_labels_find_the_one_rater_who_escapes_the_trap(form):
    rng = np.random.default_rng(2)
    y, trapped = rng.integers(2, size=1000), rng.random(1000) < 0.3
    X = pd.DataFrame({f"r{at}": votes(rng, y ^ trapped, 2, 0.9) for at in range(7)} | {"best": votes(rng, y, 2, 0.96)})
    assert cs.BayesFusion().fit(form(X), only(y, slice(150))).score(form(X), pd.Series(y)) > 0.93


def test_many_weak_raters_do_as_well_as_their_majority():
    answers, y = crowd_answers(200, 300, 21, 2, skills=(0.6, 0.64))
    fusion = cs.BayesFusion().fit(answers)
    accuracy = fusion.score(answers, y)
    assert accuracy > majority_accuracy(answers, y) - 0.02
    assert fusion.predict_proba(answers).max(axis=1).mean() < accuracy + 0.07


@pytest.mark.parametrize("classes", [2, 4])
def test_raters_who_guess_leave_the_answer_unsure(classes):
    answers, _ = crowd_answers(400, 15, 5, classes, skills=(1 / classes, 1 / classes))
    for X in (answers, answers.pivot(index="item", columns="rater", values="answer").add_prefix("r")):
        assert cs.BayesFusion().fit(X).predict_proba(X).max(axis=1).mean() < 1 / classes + 0.12


@pytest.mark.parametrize("seed", range(12))
def test_raters_errors_do_not_become_a_rare_class(seed):
    rng = np.random.default_rng(seed)
    y = 1 * (np.arange(1200) < 6)
    answers = long_form(pd.DataFrame({name: votes(rng, y, 2, 0.9) for name in "abc"}))
    assert cs.BayesFusion().fit(answers).predict(answers).mean() < 0.04


def test_near_copies_of_a_score_count_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    logits = np.append(0, rng.normal(-1.3, 1, 399))
    table = pd.DataFrame(expit(logits[:, None] + rng.normal(0, 0.1, (400, 3))), columns=["a", "b", "c"]).round(3)
    Path("scores.csv").write_text(table.to_csv(index_label="id"))
    assert_allclose(answered("fuse scores.csv")["p_1"].astype(float), table.mean(axis=1), atol=0.04)


def test_independent_scores_still_add_up():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=1000)
    X = {name: pd.DataFrame(calibrated_scores(rng, y, 2, 1.0)) for name in "abc"}
    fusion = cs.BayesFusion().fit(X)
    assert_allclose(fusion.nu_, 1)
    assert fusion.predict_proba(X).max(axis=1).mean() == pytest.approx(fusion.score(X, y), abs=0.05)


@pytest.mark.parametrize("rows", [4, 6, 10])
def test_a_handful_of_rows_is_seldom_surely_wrong(rows):
    rng = np.random.default_rng(rows)
    y, truth = np.arange(rows) % 2, np.arange(400) % 2
    new = {name: rng.normal(truth) for name in "abc"}
    fused = np.array([cs.BayesFusion().fit({n: rng.normal(y) for n in new}, y).predict_proba(new) for _ in range(6)])
    assert np.mean((fused.max(axis=2) > 0.99) & (fused.argmax(axis=2) != truth)) < 0.004


def test_only_a_useless_fit_is_called_useless():
    for seed in range(6):
        X, y = judges(50, 6, 0.5, seed=seed)
        with warnings.catch_warnings(action="error"):
            cs.BayesFusion().fit(X, y)
    X, y = judges(400, 6, 0.5)
    with pytest.warns(UserWarning, match="no better"):
        cs.BayesFusion().fit(X, y[::-1])


def test_rows_in_runs_are_held_out_together():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=600)
    X = pd.DataFrame({name: rng.normal(np.repeat(rng.normal(1, 1, 10), 60) * (2 * y - 1)) for name in "ab"})
    shuffled, by_class = rng.permutation(600), np.argsort(y, kind="stable")

    def folds(order):
        return cs.BayesFusion(joint=False).fit(X.iloc[order], y[order]).training_.rows.folds

    assert np.count_nonzero(np.diff(folds(np.arange(600)))) == 4
    assert np.count_nonzero(np.diff(folds(shuffled))) > 400
    assert pd.crosstab(folds(by_class), y[by_class]).to_numpy().min() > 20


def test_new_queries_are_answered_as_well_as_with_groups(shared_data):
    table, parts = (pd.read_csv(shared_data("panels") / f"relevance{end}.csv.gz") for end in ("", ".queries"))
    X, y, test = table.drop(columns="label"), table["label"], parts["part"] == "test"
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        assert cs.BayesFusion().fit(X[~test], y[~test]).score(X[test], y[test]) > 0.55


def test_a_random_sample_is_seldom_taken_for_a_chosen_one():
    rng = np.random.default_rng(0)
    described, weights = rng.lognormal(size=(1000, 3)), np.ones(1000)
    assert sum(looks_chosen(described, rng.permutation(1000) < 25, weights) for _ in range(300)) <= 2
    assert looks_chosen(described, (described[:, 0] > 2) & (np.arange(1000) < 200), weights)


@pytest.fixture(scope="module", params=["none", "random", "chosen", "rules", "every kind"])
def pooled(request):
    """A fusion with a pool, and a table with gaps."""
    X, y = judges(500, 5, 0.3, lenient=0.5)
    X = X.mask(np.random.default_rng(0).random(X.shape) < 0.25)
    labels = only(y, {"none": slice(0), "chosen": X.mean(axis=1) > 0.6}.get(request.param, slice(40)))
    if request.param == "rules":
        X = X.where(X == [0, 1, 0, 1, 1])
    if request.param == "every kind":
        X, y = forest(300, missing=0.2)
        X, labels = cs.table(X), only(y, slice(40))
    fusion = cs.BayesFusion().fit(X, labels)
    assert has_pool(fusion)
    return fusion, X[:60]


def test_the_pool_passes_the_cross_check_and_is_saved(pooled, tmp_path):
    fusion, X = pooled
    assert cs.cross_check(fusion, X[:8])["max_error"] < 1e-9
    assert cs.cross_check(fusion, X[:4], nu={X.columns[-1].split(".")[0]: 0.1})["max_error"] < 1e-9
    cs.save(fusion, tmp_path / "model.nc")
    assert np.array_equal(cs.load(tmp_path / "model.nc").predict_proba(X), fusion.predict_proba(X))


def test_a_silenced_source_has_no_say_in_the_pool(pooled):
    fusion, X = pooled
    name = next(iter(fusion.sources_))
    without = X.loc[:, ~X.columns.str.startswith(name)]
    assert_allclose(fusion.infer(X, nu={name: 0})["probability"], fusion.predict_proba(without), atol=1e-9)


def test_a_changed_prior_moves_the_pool_by_bayes_rule(pooled):
    fusion, X = pooled
    expected = fusion.predict_proba(X) / fusion.prior_
    assert_allclose(fusion.infer(X, prior="uniform")["probability"], expected / expected.sum(axis=1, keepdims=True))


@pytest.mark.parametrize("pooled", ["chosen"], indirect=True)
def test_the_pool_goes_through_torch_and_onnx(pooled, tmp_path):
    pytest.importorskip("torch")
    exported = pytest.importorskip("exported")
    fusion, X = pooled
    module = fusion.to_torch()
    assert_allclose(module(module.inputs(X)).exp().detach(), fusion.predict_proba(X), atol=1e-9)
    cs.export(fusion, tmp_path / "model.onnx")
    session, about = exported.opened(tmp_path / "model.onnx")
    assert_allclose(session.run(["probability"], exported.inputs_of(about, X))[0], fusion.predict_proba(X), atol=1e-4)


def test_the_belief_engine_is_not_misled_by_flagged_rows():
    X, y = voters()
    flagged = X.sum(axis=1).to_numpy() > 1
    assert cs.BeliefFusion().fit(X, only(y, flagged)).score(X[~flagged], y[~flagged]) > np.mean(y[~flagged] == 0) - 0.02


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (cs.BeliefFusion(), {}),
        (cs.BayesFusion(structure=[("judge0", "judge1")]), {}),
        (cs.BayesFusion(), {"sequences": np.arange(1500) // 250}),
    ],
    ids=["belief", "network", "recordings"],
)
def test_without_labels_every_kind_of_fusion_is_as_cautious_as_the_default(model, options):
    X, y = judges(1500, 12, 0.2, lenient=0.4)
    usual = log_loss(y, cs.BayesFusion().fit(X).predict_proba(X))
    assert has_pool(model.fit(X, **options))
    assert log_loss(y, model.predict_proba(X, **options)) < 1.1 * usual


def test_a_network_that_explains_the_shared_errors_is_not_overruled_by_the_pool():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=2000)
    X = pd.DataFrame({name: votes(rng, y, 2, 0.8) for name in "abcd"})
    X["copy"] = np.where(rng.random(2000) < 0.97, X["a"], 1 - X["a"])
    assert not has_pool(cs.BayesFusion(structure=[("a", "copy")]).fit(X))
