"""The generative model of raters, and the posterior that it gives."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import crowd_answers, faulty, independent
from scipy.stats import beta

import consilience as cs

pyro = pytest.importorskip("pyro")
torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def _short_runs(monkeypatch):
    monkeypatch.setattr("consilience.models.bridges.sampling._SVI_STEPS", 120)
    monkeypatch.setattr("consilience.models.bridges.sampling._HMC_WARMUP", 5)
    monkeypatch.setattr("consilience.models.bridges.sampling._WARMUP", 20)


def holds(bounds, truth):
    return ((bounds.sel(bound="lower") <= truth) & (truth <= bounds.sel(bound="upper"))).mean().item()


def test_summing_the_class_out_equals_enumerating_the_simulation():
    model, answer = cs.RaterModel([0, 0, 1, 1, 1], [0, 1, 0, 1, 1], 3), torch.tensor([0, 2, 1, 1, 0])
    trace = pyro.poutine.trace(model).get_trace(answer)
    sites = {name: trace.nodes[name]["value"] for name in trace.stochastic_nodes}

    def log_chance(labels):
        given = sites | {"label": torch.tensor(labels), "answer": answer}
        return pyro.poutine.trace(pyro.condition(model, given)).get_trace().log_prob_sum()

    assert_allclose(trace.log_prob_sum(), torch.stack(list(map(log_chance, product(range(3), repeat=2)))).logsumexp(0))
    labelled = pyro.poutine.trace(pyro.condition(model, sites)).get_trace(answer, [2, -1]).log_prob_sum()
    assert_allclose(labelled, torch.stack([log_chance((2, other)) for other in range(3)]).logsumexp(0))


def test_a_simulation_follows_the_priors_given():
    pyro.set_rng_seed(0)
    priors = {"prevalence": [0.9, 0.1], "hits": [[0.95, 0.6]]}
    drawn = cs.RaterModel(np.arange(5000), np.zeros(5000, int), priors=priors)()
    counts = pd.crosstab(drawn["label"].numpy(), drawn["answer"].numpy(), normalize=True)
    assert_allclose(counts, [[0.855, 0.045], [0.04, 0.06]], atol=0.015)
    with pytest.raises(ValueError, match=r"prior of prevalence must be .* shape \(2,\)"):
        cs.RaterModel([0], [0], priors={"prevalence": pyro.distributions.Beta(1.0, 1.0)})()


def test_intervals_hold_the_rates_that_the_model_drew():
    pyro.set_rng_seed(0)
    item, rater = np.divmod(np.arange(400 * 15), 15)
    truth = cs.RaterModel(item, rater)()
    answers = pd.DataFrame({"item": item, "rater": rater, "answer": truth["answer"].numpy()})
    fusion = cs.BayesFusion().fit(answers)
    posterior = fusion.posterior(answers, draws=100)
    bounds = fusion.intervals(posterior, answers[:150])
    hits = truth["confusion"].diagonal(dim1=1, dim2=2).numpy()
    assert holds(bounds["sensitivity"], hits) >= 0.75
    assert holds(bounds["specificity"], hits[:, ::-1]) >= 0.75
    assert (bounds["sensitivity"].diff("bound").sum("bound")).mean() < 0.15
    assert holds(bounds["sensitivity"], fusion.raters()["sensitivity"]) == 1
    assert holds(bounds["probability"], fusion.predict_proba(answers[:150])) == 1
    check = fusion.predictive_check(posterior, answers)
    low, high = check["posterior_predictive"]["agreement"].quantile([0.01, 0.99], ["chain", "draw"])
    assert ((low < check["observed_data"]["agreement"]) & (check["observed_data"]["agreement"] < high)).all()


def test_the_predictive_check_shows_raters_who_err_together_and_arviz_reads_it():
    arviz = pytest.importorskip("arviz")
    answers, _ = crowd_answers(500, 7, 7, 3, skills=(0.9, 0.98), clarity=1.5)
    X = answers.pivot(index="item", columns="rater", values="answer").add_prefix("r")
    fusion = cs.BayesFusion().fit(X)
    check = fusion.predictive_check(fusion.posterior(X, draws=50), X)
    assert check["observed_data"]["unanimous"] > check["posterior_predictive"]["unanimous"].max()
    data = arviz.from_datatree(check) if hasattr(arviz, "from_datatree") else check
    assert data["posterior_predictive"]["agreement"].shape == (2, 50, 7)
    # From version 1, ArviZ's summary keeps the name "label" for itself.
    assert_allclose(
        arviz.summary(data["posterior"]["prevalence"].rename(label="class").to_dataset())["mean"], 1 / 3, atol=0.06
    )


def test_with_labels_and_a_flat_prior_the_draws_are_the_exact_beta():
    y, votes = [0] * 30 + [1] * 10, {"ann": [0] * 27 + [1] * 13}
    posterior = cs.BayesFusion().fit(votes, y).posterior(votes, y, priors={"hits": pyro.distributions.Beta(1.0, 1.0)})
    found = posterior["sensitivity"].sel(rater="ann").quantile([0.05, 0.5, 0.95], ["chain", "draw"])
    assert_allclose(found, beta([28, 11], [4, 1]).ppf([[0.05], [0.5], [0.95]]), atol=0.03)


@pytest.mark.parametrize("most_dense", [100, 0], ids=["dense guide", "low-rank guide"])
def test_hmc_corrects_a_skewed_posterior_that_no_normal_guide_fits(monkeypatch, most_dense):
    from consilience.models.bridges.sampling import sample

    monkeypatch.setattr("consilience.models.bridges.sampling._MOST_DENSE", most_dense)
    monkeypatch.setattr("consilience.models.bridges.sampling._HMC_WARMUP", 15)

    def model():
        """The posterior is Exponential(1), from a prior in single precision and a likelihood in double."""
        x = pyro.sample("x", pyro.distributions.Exponential(0.5))
        pyro.factor("likelihood", -0.5 * x.double())

    sites, notes = sample(model, "svi", (2, 2000), 0, batch=100)
    # The best normal guide for log x is Normal(-0.5, 1), which puts 0.6% of its draws below the true 5% quantile.
    assert_allclose((sites["x"] < -np.log(0.95)).double().mean(), 0.05, atol=0.015)
    assert 0.5 < notes["accepted"] <= 1


def test_nuts_heeds_a_prior_on_the_prevalence():
    answers, _ = crowd_answers(20, 3, 3, 2)
    priors = {"prevalence": pyro.distributions.Dirichlet(torch.tensor([900.0, 100.0])), "spread": 0.5, "likeness": 10}
    posterior = cs.BayesFusion().fit(answers).posterior(answers, method="nuts", priors=priors, draws=10, chains=1)
    assert_allclose(posterior["prevalence"].mean(["chain", "draw"]), [0.9, 0.1], atol=0.03)
    assert "raters_divergences" in posterior.attrs


def test_without_labels_agreement_gives_a_classifiers_fault_rate():
    X, _ = independent(600, sources=3, strength=2.5)
    X["s0"] = faulty(np.random.default_rng(0), X["s0"], 0.4)
    fusion = cs.BayesFusion().fit(X)
    bounds = fusion.intervals(fusion.posterior(X, draws=50))
    assert_allclose(bounds["fault_rate"].sel(source="s0"), [0.34, 0.4, 0.46], atol=0.06)
    assert_allclose(bounds["nu"], 1)


def test_rules_alone_have_no_posterior_without_labels():
    fires = np.random.default_rng(0).random((200, 4)) < 0.6
    X = pd.DataFrame(np.where(fires, [0, 0, 1, 1], np.nan)).add_prefix("rule")
    with pytest.raises(ValueError, match="all rules"):
        cs.BayesFusion().fit(X).posterior(X)
