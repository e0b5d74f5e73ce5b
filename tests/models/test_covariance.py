import numpy as np
import pandas as pd
import pytest
import xarray as xr

import consilience as cs
from consilience.inference import student
from consilience.models.terms import covariance_learning


def rig(rows, seed=0):
    """Four sources follow the weather. A leak shows only in the differences of the outlet and the mast."""
    rng = np.random.default_rng(seed)
    y, weather = rng.integers(2, size=rows), rng.normal(0, 10, rows)
    X = pd.DataFrame(weather[:, None] + rng.normal(0, 0.1, (rows, 5)), columns=["inlet", "air", "outlet", "m.a", "m.b"])
    X["outlet"] += y
    X[["m.a", "m.b"]] -= y[:, None]
    return X.assign(rater=np.where(rng.random(rows) < 0.7, y, 1 - y)), y


def troubled(rows):
    X, y = rig(rows, seed=1)
    X.loc[::3, "inlet"] = X["inlet"].to_numpy()[::-1][::3]
    X.loc[1::4, "outlet"] = np.nan
    X.loc[2::5, ["m.a", "m.b"]] = np.nan
    X.loc[1, ["air", "m.a", "m.b"]] = np.nan
    return X, y


@pytest.fixture(scope="module")
def fusion():
    return cs.BayesFusion().fit(*rig(280))


def test_the_signal_is_a_difference():
    rng = np.random.default_rng(0)
    day = np.arange(1200) // 30
    y, weather = day % 2, rng.normal(0, 10, 40)[day]
    X = pd.DataFrame({"inlet": weather + rng.normal(0, 0.1, 1200), "outlet": weather + y + rng.normal(0, 0.1, 1200)})
    fusion = cs.BayesFusion().fit(X[day < 28], y[day < 28], groups=day[day < 28])
    assert fusion.score(X[day >= 28], y[day >= 28]) > 0.97


def test_the_result_shows_the_terms_share(fusion):
    X, y = rig(300, seed=1)
    result = fusion.infer(X)
    assert fusion.covarying_ == ["inlet", "air", "outlet", "m"]
    assert fusion.joint_
    assert fusion.score(X, y) > 0.99
    assert (result["joint"] > result["support"].sum("source")).mean() > 0.95


def test_independent_sources_get_no_term_and_their_readings_are_not_kept():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=280)
    fusion = cs.BayesFusion().fit(y[:, None] + rng.normal(size=(280, 4)), y)
    assert (fusion.covarying_, fusion.training_.rows.numbers) == ([], {})


@pytest.mark.filterwarnings("ignore:On held-out rows")
def test_it_is_not_tried_without_joint_or_over_time():
    X, y = rig(200)
    assert not cs.BayesFusion(joint=False).fit(X, y).covarying_
    assert not cs.BayesFusion().fit(X, y, sequences=np.arange(200) // 50).covarying_


@pytest.mark.parametrize("source", ["inlet", "outlet", "m"])
def test_it_holds_without_a_source(fusion, source):
    X, y = rig(300, seed=1)
    assert fusion.score(X.drop(columns=X.filter(regex=f"^{source}").columns), y) > 0.98


def test_without_the_sources_that_differ_it_is_as_unsure_as_the_rater(fusion):
    X, y = rig(1000, seed=1)
    probability = fusion.predict_proba(X[["inlet", "air", "rater"]])
    assert (probability.argmax(axis=1) == y).mean() == pytest.approx(0.7, abs=0.05)
    assert probability.max(axis=1).mean() == pytest.approx(0.7, abs=0.08)


@pytest.mark.parametrize("source", ["inlet", "outlet"])
def test_a_wrong_source_does_no_harm_and_is_the_suspect(fusion, source):
    X, y = rig(300, seed=1)
    assert pd.notna(fusion.suspect(fusion.infer(X)).values).mean() < 0.06
    X[source] = X[source].to_numpy()[::-1]
    assert fusion.score(X, y) > 0.97
    assert (fusion.suspect(fusion.infer(X)) == source).mean() > 0.8


def test_when_all_sources_are_unrelated_it_is_not_confident(fusion):
    X, y = rig(300, seed=1)
    for seed, column in enumerate(X.columns[:5]):
        X[column] = np.random.default_rng(seed).permutation(X[column])
    probability = fusion.predict_proba(X)
    assert probability.max(axis=1).mean() < (probability.argmax(axis=1) == y).mean() + 0.1


def test_it_learns_from_rows_with_gaps_and_faults():
    X, y = rig(290)
    X = X.mask((np.random.default_rng(0).random(X.shape) < 0.2) & ~X.columns.str.startswith("m."))
    X.loc[::20, "air"] = 3.0
    assert cs.BayesFusion().fit(X, y).score(*rig(300, seed=1)) > 0.98


def test_a_batch_is_its_rows_and_the_order_of_columns_is_irrelevant(fusion, monkeypatch):
    X, _ = troubled(12)
    whole = fusion.predict_proba(X)
    assert np.vstack([fusion.predict_proba(X[at : at + 1]) for at in range(12)]) == pytest.approx(whole)
    monkeypatch.setattr(student, "_CELLS", 50)
    assert fusion.predict_proba(X.iloc[:, ::-1]) == pytest.approx(whole)


def test_the_narrowest_sources_are_read_within_the_limit(monkeypatch):
    monkeypatch.setattr(covariance_learning, "MOST_COLUMNS", 4)
    assert cs.BayesFusion().fit(*rig(200)).covarying_ == ["inlet", "air", "outlet"]


def test_it_matches_the_plain_path(fusion):
    X, _ = troubled(6)
    assert cs.cross_check(fusion, X)["max_error"] < 1e-8
    assert cs.cross_check(fusion, X[:3], {"air": 0.0, "outlet": 0.01})["max_error"] < 1e-8


def test_it_is_stored_and_survives_partial_fit(fusion, tmp_path):
    X, _ = troubled(100)
    cs.save(fusion, tmp_path / "model.nc")
    loaded = cs.load(tmp_path / "model.nc")
    assert loaded.infer(X).identical(fusion.infer(X))
    loaded.partial_fit(*rig(15, seed=2))
    assert len(loaded.training_.rows.numbers[0]) == 295
    assert np.isfinite(loaded.training_.rows.numbers[0]).all()
    assert loaded.score(*rig(300, seed=1)) > 0.99


def test_partial_fit_can_find_the_term():
    fusion = cs.BayesFusion().fit(*rig(40))
    assert not fusion.covarying_
    assert fusion.partial_fit(*rig(250, seed=2)).score(*rig(300, seed=1)) > 0.98


def test_sets_summaries_and_plans_come_from_the_same_model(fusion):
    X, y = rig(200, seed=1)
    assert fusion.predict_set(X).sum("label").mean() < 1.1
    assert fusion.summary()["gain"].sel(source="rater") < 0.05
    plan = fusion.plan(dict.fromkeys(fusion.sources_, 1), error_cost=100)
    assert plan.expected_accuracy > 0.97
    assert (plan.run(X)["decision"] == y).mean() > 0.97


def test_intervals_from_a_draw_at_the_fitted_values_are_the_prediction(fusion):
    trust, X = fusion.model_.trust, troubled(20)[0]
    fitted = {"nu": trust.nu_all, "fault_rate": trust.fault_rate, "sharpness": trust.sharpness_alone}
    draw = {name: (("chain", "draw", "source"), values[None, None]) for name, values in fitted.items()}
    bounds = fusion.intervals(xr.Dataset(draw, {"source": list(fusion.sources_)}), X)
    np.testing.assert_allclose(bounds["probability"].sel(bound="median"), fusion.predict_proba(X), atol=1e-9)


def test_the_exported_graph_gives_the_same_answers(fusion, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    X, _ = troubled(60)
    X = X.astype(np.float32).assign(rater=np.nan)
    cs.export(fusion, tmp_path / "model.onnx")
    inputs = {name: X.filter(regex=f"^{name}").to_numpy(np.float32) for name in fusion.sources_}
    found = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["probability", "fault"], inputs)
    expected = fusion.infer(X)
    assert found[0] == pytest.approx(expected["probability"].values, abs=1e-3)
    assert found[1] == pytest.approx(expected["fault"].values, abs=1e-3)


@pytest.fixture
def module(fusion):
    pytest.importorskip("torch")
    return fusion.to_torch()


def test_the_torch_module_gives_the_same_answers(fusion, module):
    X, _ = troubled(30)
    for given in (X, X[["outlet", "air", "rater"]], X[["rater"]]):
        assert module(module.inputs(given)).exp().numpy() == pytest.approx(fusion.predict_proba(given), abs=1e-9)
    logs = module.float().requires_grad_()(module.inputs(X))
    assert logs.exp().detach().numpy() == pytest.approx(fusion.predict_proba(X), abs=1e-4)
    logs[:, 0].sum().backward()
    assert module.trust_nu_all.grad.isfinite().all()


def test_the_torch_module_asks_for_readings_only_where_the_answer_depends_on_them(fusion, module):
    X, _ = rig(5)
    inputs = module.inputs(X)
    found = module({name: inputs[name] for name in ("outlet", "rater")}).exp().numpy()
    assert found == pytest.approx(fusion.predict_proba(X[["outlet", "rater"]]))
    with pytest.raises(ValueError, match=r"also needs 'air\.readings'.*module\.inputs\(X\)"):
        module({name: inputs[name] for name in ("air", "outlet", "outlet.readings")})
    with pytest.raises(ValueError, match=r"'m\.readings' has the shape \(5, 1\), but \(5, 2\)"):
        module(inputs | {"m.readings": inputs["air.readings"]})


@pytest.mark.parametrize("seed", [0, 1], ids=["training rows", "new rows"])
def test_the_posterior_and_its_intervals_include_the_term(fusion, monkeypatch, seed):
    bridge = pytest.importorskip("consilience.models.bridges.posterior")
    trace, scores = bridge.pyro.poutine.trace, []

    def sample_the_prior(likelihood, method, shape, seed):
        scores.append(trace(likelihood).get_trace().nodes["together"]["fn"].log_factor.item())
        priors = {f"{name}{at}": prior for name, free in likelihood.priors.items() for at, prior in free.items()}
        return {site: prior.sample(shape) for site, prior in priors.items()}, {}

    monkeypatch.setattr(bridge, "sample", sample_the_prior)
    bridge.pyro.set_rng_seed(0)
    X, y = rig(280, seed)
    posterior = fusion.posterior(X, y, draws=5)
    # Without the term only the rater is informative, with a log loss of 0.6.
    assert -scores[0] / len(y) < 0.2
    median = fusion.intervals(posterior, X[:50])["probability"].sel(bound="median")
    assert (median.argmax("label") == y[:50]).mean() > 0.95


@pytest.fixture(scope="module")
def pair():
    X, y = rig(280)
    return cs.BayesFusion().fit(X[["inlet", "outlet"]], y)


@pytest.mark.filterwarnings("ignore:The reports of")
@pytest.mark.parametrize(("offset", "labels"), [(5, 0), (5, 10), (1, 16)])
def test_drift_in_the_difference_does_not_make_adapt_confidently_wrong(pair, offset, labels):
    X, y = rig(400, seed=1)
    X = X[["inlet", "outlet"]].assign(outlet=X["outlet"] + offset)
    adapted = pair.adapt(X, np.where(np.arange(400) < labels, y, None))
    assert adapted.shift_ == "sources"
    assert adapted.predict_proba(X).max(axis=1).mean() < adapted.score(X, y) + 0.15


def test_label_shift_is_not_taken_for_drift_in_the_difference(pair):
    X, y = rig(400, seed=1)
    assert pair.adapt(X.loc[(y == 1) | (X.index < 60), ["inlet", "outlet"]]).shift_ == "classes"
