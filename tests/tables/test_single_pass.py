import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.naive_bayes import GaussianNB

import consilience as cs
from consilience.tables.answers import Policy, answers
from consilience.tables.streaming import NewRows


@pytest.mark.parametrize("engine", [cs.BayesFusion, cs.BeliefFusion])
def test_ranks_votes_and_sets_share_one_run_of_each_classifier(engine, monkeypatch, small_chunks):
    rng, y = np.random.default_rng(0), np.arange(900) % 3
    X = {"shape": rng.normal(y[:, None], size=(900, 2)), "size": rng.normal(y)}
    fusion = engine({"shape": cs.Features(GaussianNB()), "size": cs.Measurement()}).fit(X, y)
    expected, votes, counts, report = fusion.infer(X), fusion.source_probabilities(X), [], cs.Features.report
    monkeypatch.setattr(
        cs.Features, "report", lambda self, given: counts.append(len(given.values)) or report(self, given)
    )
    result = answers(fusion, NewRows(X, None), 0, Policy(top=2, votes=True, coverage=0.9))
    assert sum(counts) == 900
    assert_allclose(result["probability"], expected["probability"])
    assert_allclose(result["vote_probability"], votes.max("label"))
