import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import consilience as cs

RESULT = xr.Dataset(
    {"probability": (("sample", "label"), [[0.02, 0.98], [0.2, 0.8], [0.6, 0.4]])},
    {"sample": ["a", "b", "c"], "label": ["ill", "well"]},
)


def test_by_default_the_most_probable_label_wins():
    decided = cs.decide(RESULT)
    assert decided["decision"].to_series().to_dict() == {"a": "well", "b": "well", "c": "ill"}
    assert_allclose(decided["expected_cost"], [0.02, 0.2, 0.4])
    assert cs.decide(RESULT.sel(sample="c"))["decision"].item() == "ill"


@pytest.mark.parametrize(
    "cost",
    [
        {("ill", "well"): 10},
        {"ill": {"well": 10}},
        {"ill": 10},
        [[0, 10], [1, 0]],
        pd.DataFrame([[0, 1], [10, 0]], index=["well", "ill"], columns=["well", "ill"]),
    ],
)
def test_a_costly_error_is_avoided(cost):
    decided = cs.decide(RESULT, cost=cost)
    assert decided["decision"].values.tolist() == ["well", "ill", "ill"]
    assert_allclose(decided["expected_cost"], [0.2, 0.8, 0.4])


def test_abstaining_is_chosen_where_it_is_cheaper():
    decided = cs.decide(RESULT, abstain=0.1)
    assert decided["decision"].values.tolist() == ["well", None, None]
    assert decided["abstained"].values.tolist() == [False, True, True]
    assert_allclose(decided["expected_cost"], [0.02, 0.1, 0.1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cost": {("il", "well"): 1}}, "Did you mean 'ill'"),
        ({"cost": np.ones((3, 3))}, "shape"),
        ({"cost": {"ill": np.nan}}, "'well' for 'ill' is not finite"),
        ({"abstain": -1}, "abstain is -1"),
    ],
)
def test_bad_costs_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        cs.decide(RESULT, **options)
