"""Conflict, support and fault against their definitions, written out one source at a time."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import entr, softmax

from consilience.models.trust.explanation import Sent, explain, rank


def plainly(logs, present, nu, prior, trust, best, second):
    voiced, messages = np.flatnonzero(present & (nu > 0)), np.exp(logs)
    tempered = {i: nu[i] * (logs[i] - logs[i].max()) for i in voiced}
    conflict = 1 - np.exp(sum(tempered.values()).max() / (len(voiced) - 1)) if len(voiced) > 1 else 0
    support, fault = np.zeros((2, len(nu)))
    for i in voiced:
        support[i] = nu[i] * (logs[i, best] - logs[i, second]) if logs[i, best] != logs[i, second] else 0
    for i in np.flatnonzero(present):
        rate, doubt = trust.fault_rate[i], trust.allowance[i] * (len(voiced) > 1)
        others = np.log(prior) + sum(message for j, message in tempered.items() if j != i)
        unrelated = rate * trust.class_shares @ messages[i] + (1 - rate) * doubt * trust.failure_shares @ messages[i]
        if rate + doubt > 0:
            with np.errstate(divide="ignore"):
                fault[i] = min(unrelated / (softmax(others) @ messages[i]), 1) if others.max() > -np.inf else rate
    return conflict, support, fault


@pytest.mark.parametrize("classes", [2, 5, 30])
@pytest.mark.parametrize("zeros", ["nowhere", "in infallible sources", "anywhere"])
def test_an_explanation_follows_its_definition(classes, zeros, both_paths):
    rng, rows = np.random.default_rng(classes), 300
    prior, shares, failures = rng.dirichlet(np.ones(classes), 3)
    rates, allowances = np.array([[0, 0, 0.1, 0, 0.2], [0, 0, 0, 0.3, 0.1]])
    trust = SimpleNamespace(fault_rate=rates, allowance=allowances, class_shares=shares, failure_shares=failures)
    table, chosen = rng.normal(size=(5, 4, classes)) * 3, rng.integers(4, size=(rows, 5)) + 4 * np.arange(5)
    vetoing = table[: {"nowhere": 0, "in infallible sources": 2, "anywhere": 5}[zeros]]
    vetoing[(rng.random(vetoing.shape) < 0.7) & (vetoing < vetoing.max(axis=2, keepdims=True))] = -np.inf
    table, present, nu = table.reshape(-1, classes), rng.random((rows, 5)) < 0.6, rng.choice([0, 0.5, 2], (rows, 5))
    best, second = rng.integers(classes, size=(2, rows))
    expected = [plainly(table[chosen[r]], present[r], nu[r], prior, trust, best[r], second[r]) for r in range(rows)]
    dense = np.where(present[..., None], table[chosen], 0)
    for sent in Sent(table, present, nu, np.log(prior), chosen), Sent(dense, present, nu, np.log([prior] * rows)):
        for found, wanted in zip(explain(sent, trust, best, second), zip(*expected, strict=True), strict=True):
            assert_allclose(found, wanted, atol=1e-12)


@pytest.mark.parametrize("classes", [2, 3, 20])
def test_ties_go_to_the_earlier_class(classes, both_paths):
    probability = np.random.default_rng(0).multinomial(6, np.full(classes, 1 / classes), 600) / 6
    best, second, entropy = rank(probability)
    assert_array_equal([best, second], np.argsort(-probability, kind="stable")[:, :2].T)
    assert_allclose(entropy, entr(probability).sum(axis=1), atol=1e-14)
