"""The coverage of the 90% credible intervals, on simulated sources."""

from unittest.mock import patch

import numpy as np
import pyro
from reporting import mean_and_error, table
from scipy.special import softmax

import consilience as cs

TRIALS, ROWS, CLASSES, STRENGTH = 40, 400, 3, 2.0


def trial(rng):
    """Three calibrated classifiers and a voter, all independent, each with a fault rate drawn afresh."""
    y, rates = rng.integers(CLASSES, size=ROWS), rng.uniform(0.05, 0.4, 4)
    seen = np.where(rng.random((4, ROWS)) < rates[:, None], rng.integers(CLASSES, size=(4, ROWS)), y)
    scores = softmax(STRENGTH * (STRENGTH * np.eye(CLASSES)[seen[:3]] + rng.normal(size=(3, ROWS, CLASSES))), axis=2)
    X = {"a": scores[0], "b": scores[1], "c": scores[2], "voter": seen[3]}
    exact = cs.fuse(X, reliability=dict(zip(X, 1 - rates, strict=True)))["probability"]
    fusion = cs.BayesFusion(robustness=0).fit(X, y)
    # Most of the time would go to the voter's sensitivity and specificity, which the other draws do not depend on.
    with patch.object(fusion, "raters", return_value=None):
        posterior = fusion.posterior(X, y)
    bounds = fusion.intervals(posterior, X)
    truths = {"fault_rate": rates, "nu": 1, "probability": exact}
    lower, upper = bounds.sel(bound="lower"), bounds.sel(bound="upper")
    return {name: float(((lower[name] <= t) & (t <= upper[name])).mean()) for name, t in truths.items()}


def tables(data):
    # Validating every distribution takes much of the time, and changes no draw.
    pyro.enable_validation(False)
    cells = mean_and_error([trial(np.random.default_rng(seed)) for seed in range(TRIALS)])
    yield "credible", table({"Coverage, %": cells}, "")
