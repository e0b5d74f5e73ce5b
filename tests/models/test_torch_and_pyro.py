import arviz
import numpy as np
import pyro
import pytest
import torch
from numpy.testing import assert_allclose
from pyro import distributions
from samples import faulty, forest, four_kinds, independent, votes

import consilience as cs

X_new = forest(60, seed=1, missing=0.4)[0]


@pytest.mark.parametrize(
    "model",
    [
        cs.BayesFusion(four_kinds()),
        cs.BayesFusion.naive(four_kinds()),
        cs.BayesFusion(four_kinds(), nu={"height": 0}, fault_rate=0.2, prior={"ash": 1, "elm": 2, "oak": 0}),
        cs.BayesFusion(four_kinds()).set_params(camera__prior={"ash": 5, "elm": 2, "oak": 1}, ranger__smoothing=0.1),
    ],
)
def test_the_module_equals_the_fusion(model):
    module = model.fit(*forest(missing=0.1)).to_torch()
    assert_allclose(module(module.inputs(X_new)).exp(), model.predict_proba(X_new), atol=1e-9)
    raw = module({"camera": torch.tensor(X_new["camera"].to_numpy())})
    assert_allclose(raw.exp(), model.predict_proba({"camera": X_new["camera"]}), atol=1e-9)


def test_gradients_reach_scores_and_trust_past_gaps_and_zeros():
    module = cs.BayesFusion().fit(*independent(200)).to_torch()
    logits = torch.randn(4, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    other = torch.tensor([[1, 0, 0], [0.2, 0.3, 0.5], [np.nan] * 3, [0, 0.5, 0.5]], requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: module({"s0": x.softmax(dim=1), "s1": other}), logits)
    module.requires_grad_()({"s0": logits.softmax(dim=1), "s1": other})[:, 0].sum().backward()
    assert all(tensor.grad.isfinite().all() and tensor.grad.any() for tensor in [other, *module.parameters()])


def test_the_module_moves_to_another_type_and_device():
    fusion = cs.BayesFusion(four_kinds()).fit(*forest())
    module = fusion.to_torch().float()
    assert_allclose(module(module.inputs(X_new)).exp(), fusion.predict_proba(X_new), atol=1e-5)
    # The meta device holds no data, and refuses any tensor that was left behind on the CPU.
    module.to("meta")
    assert module({"ranger": module.inputs(X_new)["ranger"]}).device.type == "meta"


@pytest.fixture(scope="module")
def known():
    """Two copies of a sound classifier, one with 30% faults, and a voter with 20%."""
    rng = np.random.default_rng(0)
    X, y = independent(1000, sources=2, strength=1.8)
    X = {
        "a": X["s0"],
        "copy": X["s0"],
        "faulty": faulty(rng, X["s1"], 0.3),
        "voter": faulty(rng, votes(rng, y, 3, 1), 0.2),
    }
    fusion = cs.BayesFusion().fit(X, y)
    return fusion, X, y, fusion.posterior(X, y)


def test_the_posterior_holds_the_truth_and_the_trade_off_between_copies(known):
    fusion, _, _, posterior = known
    bounds = fusion.intervals(posterior, level=0.98)["reliability"]
    for source, truth in [("faulty", 0.7), ("voter", 0.8)]:
        lower, _, upper = bounds.sel(source=source)
        assert truth - 0.2 < lower < truth < upper < truth + 0.2
    a, copy = (posterior["nu"].sel(source=name).values.ravel() for name in ("a", "copy"))
    assert np.mean(a + copy) == pytest.approx(1, abs=0.3)
    assert_allclose(posterior["voter_table"].mean(["chain", "draw"]), 0.8 * np.eye(3) + 0.2 / 3, atol=0.04)


def test_arviz_reads_the_posterior(known):
    posterior = known[-1]
    assert arviz.summary(posterior, var_names=["nu", "fault_rate"]).shape[0] == 8
    assert (posterior["r_hat"] < 1.05).all()
    assert (posterior["ess"] > 300).all()


def test_intervals_on_probabilities_narrow_with_more_rows(known):
    fusion, X, y, posterior = known
    few = {name: values[:40] for name, values in X.items()}
    small = cs.BayesFusion().fit(few, y[:40])
    wide, narrow = small.intervals(small.posterior(few, y[:40]), few), fusion.intervals(posterior, few)
    assert narrow["probability"].dims == ("sample", "label", "bound")
    assert (narrow["probability"].diff("bound") >= 0).all()
    assert wide["probability"].diff("bound").mean() > 2 * narrow["probability"].diff("bound").mean()
    assert np.abs(narrow["probability"].sel(bound="median") - fusion.predict_proba(few)).mean() < 0.03


def test_nuts_agrees_with_svi_and_follows_a_given_prior():
    X, y = independent(200, sources=2)
    fusion = cs.BayesFusion(calibrate=False).fit(X, y)
    priors = {"fault_rate": {"s0": distributions.Beta(400.0, 600.0)}, "nu": distributions.LogNormal(0.0, 0.5)}
    pyro.param("mine", torch.ones(1))
    state = torch.random.get_rng_state()
    nuts, svi = (
        fusion.posterior(X, y, method=method, priors=priors, chains=1, draws=200) for method in ("nuts", "svi")
    )
    assert nuts["fault_rate"].sel(source="s0").mean() == pytest.approx(0.4, abs=0.03)
    assert_allclose(nuts["nu"].mean("draw"), svi["nu"].mean("draw"), rtol=0.15)
    assert nuts.attrs["divergences"] == 0
    assert list(pyro.get_param_store().keys()) == ["mine"]
    assert torch.equal(torch.random.get_rng_state(), state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gibbs"}, "'svi' or 'nuts'"),
        ({"priors": {"mu": None}}, "'mu', which is not a quantity"),
        ({"priors": {"nu": 1.0}}, "must be a Pyro distribution"),
    ],
)
def test_bad_requests_are_named(known, options, message):
    with pytest.raises(ValueError, match=message):
        known[0].posterior(*known[1:3], **options)
