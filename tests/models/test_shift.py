"""Rows that are unlike those of training: fading, the warning, `adapt` and `to_label`."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from command_line import answers, refusal, run, said
from exported import inputs_of, opened
from numpy.random import default_rng
from numpy.testing import assert_allclose, assert_array_equal

import consilience as cs
from consilience.core import compiling
from consilience.models.engines.bayes import BayesEngine
from consilience.models.shift.batches import ShiftWarning
from consilience.models.shift.fading import FadingTerm, without_fading
from consilience.models.trust.messages import Messages

GASES = np.array(["ammonia", "ethanol", "toluene"])
RESPONSE = 2.2 * default_rng(0).permuted([[-1, 0, 1]] * 8, axis=1)
DRIFT = default_rng(1).normal(size=8)


def array(seed, rows, drift=0.0, mix=None):
    """Eight sensors, each of which drifts by its own amount."""
    rng = default_rng(seed)
    y = rng.choice(3, rows, p=mix)
    return pd.DataFrame(rng.normal(RESPONSE[:, y].T + drift * DRIFT, 1.3)).add_prefix("s"), GASES[y]


def weak(seed, rows, mix=None):
    rng = default_rng(seed)
    y = rng.choice(3, rows, p=mix)
    return pd.DataFrame({name: np.where(rng.random(rows) < 0.4, y, rng.integers(3, size=rows)) for name in "abc"}), y


def only(y, rows):
    return np.where(np.isin(np.arange(len(y)), rows), y, None)


@pytest.fixture(scope="module")
def fusion():
    return cs.BayesFusion(joint=False).fit(*array(0, 600))


@pytest.fixture(scope="module")
def drifted(fusion):
    X, y = array(1, 500, drift=4)
    return X, y, fusion.adapt(X)


def test_rows_unlike_training_get_less_confidence_and_others_keep_theirs(fusion):
    def confidences(X):
        """That of the answer, and that of the same model without its terms."""
        reports = fusion.model_.reports(fusion.model_.read(X))
        plain = Messages(without_fading(fusion.model_.parameters), reports).log_posterior(reports.present)
        return fusion.predict_proba(X).max(axis=1).mean(), np.exp(plain.max(axis=1)).mean()

    faded, plain = confidences(array(1, 900)[0])
    assert faded > plain - 0.01
    faded, plain = confidences(array(1, 900, drift=4)[0])
    assert faded < plain - 0.05


def test_fading_is_checked_and_exported_and_depends_on_the_row_alone(fusion, drifted, tmp_path):
    X = drifted[0][:6].mask(np.eye(6, 8, dtype=bool))
    assert cs.cross_check(fusion, X[:3])["max_error"] < 1e-10
    assert_allclose(fusion.predict_proba(X[:1]), fusion.predict_proba(X)[:1])
    cs.export(fusion, tmp_path / "model.onnx")
    session, about = opened(tmp_path / "model.onnx")
    assert_allclose(session.run(["probability"], inputs_of(about, X))[0], fusion.predict_proba(X), atol=1e-3)


@pytest.mark.parametrize("method", ["predict", "predict_proba", "infer"])
def test_a_long_batch_that_is_unlike_training_draws_one_warning(fusion, method):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        getattr(fusion, method)(array(1, 3000)[0])
        getattr(fusion, method)(array(1, 20, drift=1)[0])
        assert not caught
        getattr(fusion, method)(array(1, 3000, drift=1)[0])
    (warning,) = caught
    assert warning.category is ShiftWarning
    assert "adapt(X)" in str(warning.message)


@pytest.mark.parametrize("seed", range(1, 6))
def test_nothing_is_adapted_where_nothing_has_changed(fusion, seed):
    X = array(seed, 60 * seed**2)[0]
    adapted = fusion.adapt(X)
    assert adapted is not fusion
    assert adapted.shift_ == "none"
    assert_array_equal(adapted.predict_proba(X), fusion.predict_proba(X))


@pytest.mark.parametrize("engine", [cs.BayesFusion, cs.BeliefFusion])
def test_a_new_mix_of_classes_moves_the_prior_and_no_more(engine):
    fusion, (X, y) = engine().fit(*weak(0, 3000)), weak(1, 2000, mix=[0.8, 0.15, 0.05])
    summary, adapted = fusion.summary(X), fusion.adapt(X)
    assert adapted.shift_ == summary.attrs["shift"] == "classes"
    assert_allclose(list(summary.attrs["class_mix"].values()), [0.8, 0.15, 0.05], atol=0.06)
    assert adapted.score(X, y) > fusion.score(X, y) + 0.08
    assert adapted.partial_fit(X[:5], y[:5]).prior_[0] > 0.7
    assert_allclose(adapted.adapt(weak(2, 2000)[0]).prior_, fusion.prior_, atol=0.01)


def test_sources_that_have_moved_are_followed_without_labels(fusion, drifted):
    _, _, adapted = drifted
    test = array(2, 900, drift=4)
    assert adapted.shift_ == "sources"
    assert fusion.score(*test) < 0.9
    assert adapted.score(*test) > 0.96
    assert not hasattr(fusion, "shift_")


def test_pseudo_labels_are_never_taken_for_the_truth(drifted):
    X, _, adapted = drifted
    assert adapted.summary()["accuracy"].isnull().all()
    with pytest.raises(ValueError, match="labelled rows"):
        adapted.predict_set(X)


def test_an_adapted_fusion_is_an_ordinary_one(drifted, tmp_path):
    X, y, adapted = drifted
    assert cs.cross_check(adapted, X[:2])["max_error"] < 1e-10
    assert pd.isna(adapted.suspect(adapted.infer(X)).values).mean() > 0.9
    cs.save(adapted, tmp_path / "model.nc")
    loaded = cs.load(tmp_path / "model.nc")
    assert loaded.adaptation_ == adapted.adaptation_
    later = array(3, 300, drift=4.5)[0]
    assert_allclose(loaded.adapt(later).predict_proba(later), adapted.adapt(later).predict_proba(later))
    assert loaded.partial_fit(X[:30], y[:30]).score(X, y) > 0.96
    assert adapted.adapt(array(4, 300)[0]).shift_ == "none"


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"structure": [("s0", "s1")]}, {}),
        ({}, {"classes": {"base": ["ammonia"], "solvent": ["ethanol", "toluene"]}}),
        ({}, {"sequences": np.arange(240) // 40}),
    ],
    ids=["structure", "hierarchy", "time"],
)
def test_other_kinds_of_model_adapt_with_missing_sources_and_are_saved(settings, options, tmp_path):
    fusion, (X, y) = cs.BayesFusion(**settings).fit(*array(0, 240), **options), array(1, 240, drift=4)
    X = X.mask(default_rng(0).random(X.shape) < 0.05)
    cs.save(fusion.adapt(X, only(y, fusion.to_label(X, 6))), tmp_path / "model.nc")
    adapted = cs.load(tmp_path / "model.nc")
    assert adapted.score(X, y, sequences=options.get("sequences")) > max(fusion.score(X, y), 0.93)


def test_a_batch_of_one_class_is_not_split(fusion):
    X, y = array(5, 300, drift=1, mix=[0, 1, 0])
    assert fusion.adapt(X).score(X, y) > fusion.score(X, y) - 0.02


@pytest.mark.parametrize("engine", [cs.BayesFusion, cs.BeliefFusion])
def test_a_few_labels_mend_what_agreement_cannot(engine):
    def swapped(seed, rows):
        X, y = array(seed, rows, drift=1)
        return X, np.select([y == "ammonia", y == "ethanol"], ["ethanol", "ammonia"], y)

    fusion, (X, y) = engine().fit(*array(0, 280)), swapped(1, 300)
    chosen = fusion.to_label(X, 6)
    assert set(y[chosen]) == set(GASES)
    assert fusion.adapt(X, only(y, chosen)).score(*swapped(2, 900)) > 0.93


def test_weak_sources_that_have_moved_are_left_alone_with_one_warning():
    rng = default_rng(0)
    y = rng.integers(2, size=1000)
    X = pd.DataFrame({"good": rng.normal(2.0 * y), "poor": rng.normal(0.3 * y), "worse": rng.normal(0.2 * y)})
    fusion, later = cs.BayesFusion(joint=False, prior=[0.4, 0.6]).fit(X, y), X.assign(poor=X["poor"] + 1.5)
    with pytest.warns(UserWarning, match="too weak"):
        adapted = fusion.adapt(later)
    assert_allclose(adapted.prior_, fusion.prior_, atol=0.01)
    with warnings.catch_warnings(action="error"):
        probability = adapted.predict_proba(later)
    assert_allclose(probability, fusion.predict_proba(later), atol=0.02)


def test_rows_to_label_are_distinct_and_have_readings():
    X, y = weak(0, 200)
    fusion, X = cs.BayesFusion().fit(X, y), X.mask(pd.Series(np.arange(200) < 50), axis=0)
    assert len(set(fusion.to_label(X, 40))) == 40
    assert sorted(fusion.to_label(X, 500)) == list(range(50, 200))


def test_a_crowd_is_refused():
    table = pd.DataFrame({"item": np.repeat(range(30), 3), "rater": [*"abc"] * 30, "answer": np.repeat([0, 1] * 15, 3)})
    fusion = cs.BayesFusion({"crowd": cs.Crowd()}).fit({"crowd": table})
    with pytest.raises(ValueError, match="is a Crowd"):
        fusion.adapt({"crowd": table})


def test_the_command_line_marks_rows_and_adapts_to_their_labels(fusion, drifted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y, _ = drifted
    cs.save(fusion, "model.nc")
    X.to_csv("new.csv", index=False)
    assert "--adapt" in said("predict model.nc new.csv -o answers.csv")
    marks = answers("predict model.nc new.csv --to-label 6")["to_label"]
    assert sorted(marks[marks != ""]) == list("123456")
    X.assign(Gas=np.where(marks != "", np.char.upper(y), "")).to_csv("new.csv", index=False)
    assert (answers("predict model.nc new.csv --adapt --target gas --save next.nc")["decision"] == y).mean() > 0.96
    assert cs.load("next.nc").shift_ == "sources"
    assert "goes with --adapt" in refusal("predict model.nc new.csv --target gas")
    assert "model.nc" in refusal("predict model.nc new.csv --adapt --save model.nc")
    X.assign(gas="argon").to_csv("new.csv", index=False)
    assert "none of the model's classes" in " ".join(
        run("predict model.nc new.csv --adapt --target gas", True).stderr.split()
    )


def test_the_kernels_for_many_classes_give_the_answers_of_numpy(monkeypatch):
    rng, classes = default_rng(0), 33
    X = {name: rng.dirichlet(np.full(classes, 0.2), 300) for name in "abc"}
    X["a"][::3] = X["b"][::4] = X["c"][::5] = np.nan
    model = cs.BayesFusion.naive(dict.fromkeys(X, cs.Scores()), fault_rate=0.05).fit(X, np.arange(300) % classes).model_
    model = replace(model, trust=replace(model.trust, floor=np.full(3, 1e-3), nu_all=np.array([0.5, 0.7, 0.9])))
    term = FadingTerm(means=rng.normal(size=(3, classes, classes)), precisions=rng.random(3) / 50, least=0.1)
    answers = []
    for worth in (np.inf, 0):
        monkeypatch.setattr(compiling, "WORTH_COMPILING", worth)
        answers.append(BayesEngine(model.with_term(term)).probabilities(model.read(X)))
    assert_allclose(*answers, rtol=1e-10)
    assert np.abs(answers[0] - BayesEngine(model).probabilities(model.read(X))).max() > 0.05


def test_sensors_that_drift_towards_the_next_class_are_not_taken_for_label_shift():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=400)
    before, after = ({name: rng.normal(3.0 * y + drift) for name in "abc"} for drift in (0, 1.5))
    fusion = cs.BayesFusion().fit(before, y)
    adapted = fusion.adapt(after)
    assert adapted.shift_ == "sources"
    assert adapted.score(after, y) > 0.95 > fusion.score(after, y) + 0.1
