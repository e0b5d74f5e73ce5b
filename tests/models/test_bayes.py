import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from samples import forest, four_kinds, votes
from scipy.stats import entropy
from sklearn.naive_bayes import CategoricalNB

import consilience as cs

X_new = cs.table(forest(12, seed=1, missing=0.3)[0])
NU = {"camera": 0.8, "ranger": 1.3, "height": 0.5, "margin": 1.0}


@pytest.fixture(scope="module")
def fusion():
    return cs.BayesFusion.naive(four_kinds(), nu=NU, fault_rate=0.1).fit(*forest(missing=0.2))


def test_naive_fusion_is_categorical_naive_bayes():
    rng = np.random.default_rng(0)
    y = rng.choice(3, 500, p=[0.6, 0.3, 0.1])
    X = np.column_stack([votes(rng, y, 5, accuracy) for accuracy in (0.4, 0.6, 0.8)])
    weights = rng.random(500) * 3
    ours, theirs = (model.fit(X, y, sample_weight=weights) for model in (cs.BayesFusion.naive(), CategoricalNB()))
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-12)


@pytest.mark.parametrize("normalise", [None, "rest", "all"])
@pytest.mark.parametrize("nu", [None, {"camera": 0}, np.random.default_rng(0).random((12, 4)) * 2])
def test_fusion_agrees_with_pgmpy(fusion, nu, normalise):
    assert cs.cross_check(fusion, X_new, nu, normalise=normalise)["max_error"] < 1e-10


def test_a_corrupted_fusion_is_caught():
    fusion = cs.BayesFusion(four_kinds()).fit(*forest())
    fusion.model_.network.tables[2][0] = fusion.model_.network.tables[2][1]
    assert cs.cross_check(fusion, X_new)["max_error"] > 0.01


def test_the_declaration_is_the_model(fusion):
    network, (evidence, nu) = fusion.to_pgmpy(), fusion.evidence(X_new)
    assert network.check_model()
    assert_allclose(cs.compile(network).infer(evidence, nu=nu)["label"], fusion.predict_proba(X_new), atol=1e-14)


def test_every_variable_follows_its_formula(fusion):
    result, network = fusion.infer(X_new), fusion.to_pgmpy()
    evidence, prior = fusion.evidence(X_new).evidence, network.get_cpds("label").values
    for row in range(12):
        sent = {}
        for name, values in evidence.items():
            value, states = values.to_numpy()[row], network.states[name]
            if not np.all(pd.isna(value)):
                vector = value if np.ndim(value) else np.eye(len(states))[states.index(value)]
                sent[name] = vector @ network.get_cpds(name).get_values()

        def posterior(without=None, sent=sent):
            product = prior * np.prod([m ** NU[name] for name, m in sent.items() if name != without], axis=0)
            return product / product.sum()

        answer, (best, second, _) = result.isel(sample=row), np.argsort(-posterior())
        agreement = np.max(np.prod([(m / m.max()) ** NU[name] for name, m in sent.items()], axis=0))
        assert answer["decision"] == fusion.classes_[best]
        assert_array_equal(answer["present"], [name in sent for name in NU])
        expected = {
            "probability": posterior(),
            "entropy": entropy(posterior()),
            "log_likelihood": np.log(np.sum(prior * np.prod(list(sent.values()), axis=0))),
            "conflict": 1 - agreement ** (1 / (len(sent) - 1)) if len(sent) > 1 else 0,
            "support": [NU[n] * np.log(sent[n][best] / sent[n][second]) if n in sent else 0 for n in NU],
            "fault": [0.1 * (prior @ sent[n]) / (posterior(n) @ sent[n]) if n in sent else 0 for n in NU],
        }
        for variable, value in expected.items():
            assert_allclose(answer[variable], value, atol=1e-12, err_msg=variable)


def test_exponents_may_be_given_in_any_form(fusion):
    nu = pd.DataFrame(np.random.default_rng(0).random((12, 4)), columns=list(NU))
    expected = fusion.infer(X_new, nu.to_numpy())
    turned = nu.iloc[::-1, ::-1]
    for form in [turned, dict(nu.items()), xr.DataArray(turned.T, dims=("source", "sample"))]:
        xr.testing.assert_allclose(fusion.infer(X_new, form), expected)


def test_a_silenced_source_is_as_good_as_missing(fusion):
    expected = fusion.infer(X_new.drop(columns="ranger"))[["probability", "conflict", "support"]]
    xr.testing.assert_allclose(fusion.infer(X_new, {"ranger": 0})[list(expected)], expected)


def test_a_prior_may_be_changed_after_fit(fusion):
    prior = {"oak": 3, "elm": 1, "ash": 0}
    refitted = cs.BayesFusion.naive(four_kinds(), nu=NU, fault_rate=0.1, prior=prior).fit(*forest(missing=0.2))
    xr.testing.assert_allclose(fusion.infer(X_new, prior=prior), refitted.infer(X_new))
    assert_allclose(refitted.predict_proba({"height": [None]}), [[0, 0.25, 0.75]])
    xr.testing.assert_allclose(refitted.context("ash"), fusion.context("ash"))


def test_the_order_of_sources_is_irrelevant(fusion):
    turned = cs.BayesFusion.naive(dict(reversed(four_kinds().items())), nu=NU, fault_rate=0.1).fit(*forest(missing=0.2))
    xr.testing.assert_allclose(turned.infer(X_new).sel(source=list(NU)), fusion.infer(X_new))


def test_top_ranks_the_classes(fusion):
    top, probability = fusion.top(X_new, 2), fusion.predict_proba(X_new)
    assert_array_equal(top["label"].sel(rank=1), fusion.predict(X_new))
    assert_allclose(top["probability"], -np.sort(-probability)[:, :2])
    assert fusion.top(X_new, 10).sizes["rank"] == 3


def test_impute_ignores_a_source_s_own_report_and_follows_the_others(fusion):
    sure = {"camera": [[0.98, 0.01, 0.01], [0.01, 0.01, 0.98]]}
    imputed = fusion.impute(sure)
    assert_allclose(fusion.impute(sure | {"height": [40.0, 5.0]})["height"], imputed["height"])
    assert imputed["ranger_value"].values.tolist() == ["ash", "oak"]
    assert imputed["height_value"][0] < 22 < 26 < imputed["height_value"][1]


def test_context_is_a_row_of_each_table(fusion):
    for name in NU:
        assert_allclose(fusion.context("elm")[name], fusion.to_pgmpy().get_cpds(name).get_values()[:, 1])


def test_summary_counts_rows_and_measures_accuracy():
    X, y = forest(3000, missing=0.2)
    ranger = cs.BayesFusion(four_kinds()).fit(X, y).summary().sel(source="ranger")
    assert ranger["rows"] == X["ranger"].count()
    assert ranger["accuracy"].item() == pytest.approx((X["ranger"] == y).sum() / X["ranger"].count())


def test_two_thousand_sources():
    training = np.repeat([[0], [0], [0], [1], [1], [1], [1], [0]], 2001, axis=1)
    sources = {f"s{i}": cs.Category(pseudo_count=0) for i in range(2001)}
    fusion = cs.BayesFusion.naive(sources, fault_rate=0.1).fit(training, [0] * 4 + [1] * 4)
    result = fusion.infer([[0] * 1000 + [1] * 1001])
    assert_allclose(result["probability"], [[0.275, 0.725]], atol=1e-10)
    assert all(np.isfinite(result[name]).all() for name in result)


def test_a_query_changes_neither_model_nor_input(fusion):
    before, first = X_new.copy(), fusion.infer(X_new)
    fusion.infer(X_new, nu=0.1, prior="uniform")
    fusion.summary()["nu"].values[:] = 0
    xr.testing.assert_identical(fusion.infer(X_new), first)
    xr.testing.assert_identical(pickle.loads(pickle.dumps(fusion)).infer(X_new), first)
    pd.testing.assert_frame_equal(X_new, before)
