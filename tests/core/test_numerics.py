import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from consilience.core.kernels import exp, log, total_of
from consilience.core.states import StateCoder


def test_exp_and_log_match_numpy_over_their_whole_range():
    rng = np.random.default_rng(0)
    powers = np.concatenate([rng.uniform(-707, 700, 5000), rng.normal(size=5000), [0]])
    assert_allclose([exp(x) for x in powers], np.exp(powers), rtol=1e-15)
    values = np.concatenate([np.exp(powers), 1 + rng.normal(size=1000) * 1e-6, [5e-324, 1e-310, 1.7e308]])
    assert_allclose([log(x) for x in values], np.log(values), rtol=1e-15)


def test_zero_is_exact():
    assert (exp(-np.inf), exp(-1e308), exp(0.0), log(0.0), log(1.0)) == (0, 0, 1, -np.inf, 0)


@pytest.mark.parametrize("length", range(10))
def test_total_takes_every_term(length):
    assert total_of(2.0 ** np.arange(length)) == 2**length - 1


@pytest.mark.parametrize("dtype", [float, np.float32, object])
def test_states_are_found_by_value_whatever_the_dtype(dtype, both_paths):
    values = np.array([5, 0, 2, np.nan, 1, 2.5, -1, 6, 1e30, np.inf, -np.inf], dtype=dtype)
    codes, unknown = StateCoder([2, 0, 5]).encode(values)
    assert_array_equal(codes, [2, 1, 0, -1, *[-2] * 7])
    assert unknown
    assert not StateCoder([2, 0, 5]).encode(values[:4])[1]
