import numpy as np
import pytest
import sklearn
from samples import forest, four_kinds
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.utils.estimator_checks import parametrize_with_checks

import consilience as cs


def exemptions(fusion):
    reason = (
        "trust is learned on held-out rows: a row of weight 2 is held out whole, while a repeated row meets its copy"
    )
    return {"check_sample_weight_equivalence_on_dense_data": reason} if fusion.calibrate else {}


@pytest.mark.filterwarnings("ignore:Source .* never did in fit", "ignore:On held-out rows")
@parametrize_with_checks(
    [cs.BayesFusion(), cs.BayesFusion.naive(), cs.BeliefFusion()], expected_failed_checks=exemptions
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_settings_of_sources_can_be_searched():
    X, y = forest()
    fusion = cs.BayesFusion.naive(four_kinds() | {"margin": cs.Features(LogisticRegression())})
    grid = {"height__levels": [1, 5], "margin__estimator__tol": [1e9, 1e-4]}
    search = GridSearchCV(fusion, grid, cv=3, scoring="neg_log_loss").fit(cs.table(X), y)
    assert search.best_params_ == {"height__levels": 5, "margin__estimator__tol": 1e-4}
    assert fusion.sources["height"].levels is None


def test_a_source_can_be_replaced_without_touching_the_declaration():
    sources = four_kinds()
    fusion = cs.BayesFusion(sources).set_params(height=cs.Measurement(3))
    assert (clone(fusion).sources["height"].levels, sources["height"].levels) == (3, None)


def test_groups_reach_fit_by_metadata_routing():
    X, y = forest()
    with sklearn.config_context(enable_metadata_routing=True):
        fusion = cs.BayesFusion().set_fit_request(groups=True)
        # With two groups, each training part holds only one, which fit must notice.
        with pytest.raises(ValueError, match="one group only"):
            cross_val_score(fusion, cs.table(X), y, cv=GroupKFold(2), params={"groups": np.arange(300) % 2})
        scores = cross_val_score(fusion, cs.table(X), y, cv=GroupKFold(2), params={"groups": np.arange(300) % 6})
    assert scores.min() > 0.75
