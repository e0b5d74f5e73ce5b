"""Plans at the edge of their budget, and with services that fail."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import consilience as cs

ROWS = 900


def gauges(gaps):
    rng = np.random.default_rng(3)
    y = rng.integers(2, size=ROWS)
    return pd.DataFrame({name: rng.normal(gap * y) for name, gap in zip("abcdefg", gaps, strict=False)}), y


@pytest.mark.parametrize(
    ("gaps", "prices", "budget", "bought"),
    [
        ([1.5, 2, 2], [1, 4, 4], 1, "a"),
        ([1.5, 2, 2], [0.7, 4, 4], 0.7, "a"),
        ([1.5, 2, 2], [0.1 + 0.2, 4, 4], 0.3, "a"),
        ([0, 1, 5], [1, 1, 1.5], 1, "b"),
        ([0.3, 1.5, 5], [1, 2, 2.5], 2, "b"),
        ([0.8, *[3] * 6], [1, *[1.5] * 6], 1, "a"),
    ],
)
def test_a_budget_that_equals_a_price_buys_that_source(gaps, prices, budget, bought):
    X, y = gauges(gaps)
    result = cs.BayesFusion().fit(X, y).plan(dict(zip(X, prices, strict=True)), budget=budget).run(X)
    assert result["asked"].sel(source=bought).all()
    assert_allclose(result["spent"], budget)


X, y = gauges([2.5, 1])


@pytest.fixture(scope="module")
def plan():
    """It asks `a` in every row."""
    return cs.BayesFusion().fit(X, y).plan({"a": 2, "b": 3}, error_cost=500)


def run_failing(plan, fails, message, **options):
    """Run with a service for `a` that raises where `fails(rows, calls)`. Check the bill, and return the calls."""
    calls = []

    def service(rows):
        calls.append(rows)
        if fails(rows, len(calls)):
            raise TimeoutError("no answer")
        return X["a"][rows]

    with pytest.warns(UserWarning, match=message):
        result = plan.run({"a": service, "b": X["b"]}, **options)
    sent = np.bincount(np.concatenate(calls), minlength=ROWS)
    assert_allclose(result["spent"], 2 * sent + 3 * result["asked"].sel(source="b"))
    return result, calls


@pytest.mark.parametrize(("batch_size", "working_calls"), [(1, 0), (256, 0), (ROWS, 0), (100, 3)])
def test_a_service_that_goes_down_is_given_up(plan, batch_size, working_calls):
    result, calls = run_failing(plan, lambda _, call: call > working_calls, "no answer.*down", batch_size=batch_size)
    assert len(calls) == working_calls + 32
    failed = result["failed"].sel(source="a")
    assert_array_equal(failed, np.arange(ROWS) >= working_calls * batch_size)
    assert result["asked"].sel(source="b")[failed].mean() > 0.9


@pytest.mark.parametrize("bad", [range(120), range(0, ROWS, 5), range(ROWS - 50, ROWS)])
def test_many_bad_rows_are_not_taken_for_an_outage(plan, bad):
    result, _ = run_failing(plan, lambda rows, _: rows.isin(bad).any(), f"failed in {len(bad)} rows")
    assert np.flatnonzero(result["failed"].sel(source="a")).tolist() == list(bad)
    assert_array_equal(result["present"].sel(source="a"), ~X.index.isin(bad))
