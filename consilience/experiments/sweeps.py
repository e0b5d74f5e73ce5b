"""Measure robustness as more and more sources fail, as in Buonanno et al. (2021)."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import combinations
from math import comb
from typing import Any

import numpy as np
import xarray as xr

from consilience.core.aliases import ClassPrior, RowValues, SourceData, Targets
from consilience.core.numerics import Array, Floats, Integers
from consilience.core.states import state_array
from consilience.experiments.folds import Fold, Inputs, Study, replaced, take
from consilience.experiments.metrics import METRICS, measure
from consilience.experiments.protocols import with_published_bins
from consilience.models.bayes import BayesFusion
from consilience.models.data.inputs import read_sources
from consilience.models.sources.base import Source

_MOST_SIZES = 11


def sweep(
    X: SourceData,
    y: Targets,
    *,
    sources: Mapping[str, Source] | None = None,
    groups: "RowValues | None" = None,
    nu: Sequence[float] = (1e-7, 0.1, 0.5),
    max_subsets: int = 20,
    draws: int = 5,
    may_hit: bool = True,
    prior: "ClassPrior | None" = None,
    published: bool = False,
    caps: Mapping[str, float] | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """Fit on four fifths of the rows, and score the rest with each subset of k sources missing or wrong.

    A wrong discrete source reports a random state, and a wrong classifier repeats its report from another row. All
    models see the same failures, and see only a classifier's reports. At most eleven values of k are tried.

    Parameters
    ----------
    X : SourceData
        The sources' readings.
    y : array, shape (rows,)
        The true classes.
    sources : mapping from str to Source, optional
        The kind of each source. By default it is inferred.
    groups : array, shape (rows,), optional
        Rows of one group stay on one side of the split.
    nu : sequence of float, default (1e-7, 0.1, 0.5)
        The tempering exponents to try on the sources that are known to be wrong.
    max_subsets : int, default 20
        If there are more subsets of one size, this many are sampled.
    draws : int, default 5
        How many times the wrong reports are drawn for each subset.
    may_hit : bool, default True
        Whether a random state may happen to be the real one.
    prior : ClassPrior, optional
        The class prior. By default "learn", or "uniform" if `published`.
    published : bool, default False
        Whether to bin undeclared measurements as `buonanno` does, and not by quantiles.
    caps : mapping from str to float, optional
        As in `buonanno`. This needs `published`.
    seed : int, default 0
        The seed of the split and of the failures.

    Returns
    -------
    xarray.Dataset
        Scores over (k, metric). For naive Bayes: with the sources `missing`; with them `wrong`; and `told`, in which
        the wrong sources get each exponent `nu`, and the others' exponents stay 1 or are `normalised`. `learned` is the
        default `BayesFusion`, which does not know which sources are wrong.
    """
    study = Study.of(X, y, groups, sources)
    if published:
        study = with_published_bins(study, sources, caps)
    elif caps:
        raise ValueError("caps apply only to the published binning. Set published=True too.")
    if prior is None:
        prior = "uniform" if published else "learn"
    parts = 5 if study.groups is None else min(5, len(np.unique(study.groups)))
    settings: dict[str, Any] = {"max_subsets": max_subsets, "draws": draws, "may_hit": may_hit, "prior": prior}
    return _sweep_fold(next(study.folds(parts, seed)), nu, **settings).assign_attrs(
        study.notes(parts, seed, **settings)
    )


def _sweep_fold(
    fold: Fold, nu: Sequence[float], *, max_subsets: int, draws: int, may_hit: bool, prior: Any
) -> xr.Dataset:
    if max_subsets < 1 or draws < 1:
        raise ValueError(f"max_subsets is {max_subsets} and draws is {draws}. Each must be at least 1.")
    naive, test = fold.fit(BayesFusion.naive(prior=prior))
    learned, _ = fold.fit(BayesFusion(prior=prior), share_all=True)
    names, rng, rows = list(test), np.random.default_rng(fold.seed), len(fold.truth)
    sizes = np.unique(np.linspace(0, len(names), _MOST_SIZES).round().astype(int))
    found: dict[str, list[Any]] = {"missing": [], "wrong": [], "told": [], "learned": []}
    for k in sizes.tolist():
        subsets = _subsets(len(names), k, max_subsets, rng)
        # All subsets and draws of one size make one long batch.
        failed = dict(zip(names, np.repeat(subsets, draws * rows, axis=0).T, strict=True))
        repeated = np.tile(np.arange(rows), len(subsets) * draws)
        clean, truth = take(test, repeated), fold.truth[repeated]
        wrong = replaced(clean, failed, {name: _errors(naive, name, clean, may_hit, rng) for name in names})
        score = partial(_score, truth=truth, copies=len(subsets) * draws)
        exponents = [{name: np.where(bad, value, 1.0) for name, bad in failed.items()} for value in nu]
        found["missing"].append(score(naive, replaced(clean, failed, None)))
        found["wrong"].append(score(naive, wrong))
        found["told"].append([[score(naive, wrong, nu=d, normalise=how) for how in (None, "rest")] for d in exponents])
        found["learned"].append(score(learned, wrong))
    variables = {
        name: (("k", "nu", "normalised", "metric") if name == "told" else ("k", "metric"), values)
        for name, values in found.items()
    }
    return xr.Dataset(variables, {"k": sizes, "nu": list(nu), "normalised": [False, True], "metric": METRICS})


def _score(model: BayesFusion, X: Inputs, *, truth: Integers, copies: int, **options: Any) -> Floats:
    """Score a batch that holds `copies` of the test rows. The only count, `uncertain`, is given per copy."""
    # These rows are corrupted on purpose. A batch that has already been read draws no `ShiftWarning`.
    result = model.infer(model.model_.read(X), **options)
    scores = measure(truth, result["probability"].to_numpy(), None, result["log_likelihood"].to_numpy())
    return scores.to_numpy() / np.where(scores["metric"] == "uncertain", copies, 1)


def _subsets(sources: int, k: int, most: int, rng: np.random.Generator) -> Array:
    """Return a (subsets, sources) mask of every subset of size k, or of `most` distinct random ones."""
    chosen = set(combinations(range(sources), k)) if comb(sources, k) <= most else set()
    while len(chosen) < min(most, comb(sources, k)):
        chosen.add(tuple(sorted(rng.choice(sources, k, replace=False).tolist())))
    return np.array([np.isin(np.arange(sources), subset) for subset in sorted(chosen)])


def _errors(fusion: BayesFusion, name: str, X: Inputs, may_hit: bool, rng: np.random.Generator) -> Any:
    """Draw a wrong reading of one source for every row."""
    source, rows = fusion.sources_[name], len(X[name])
    if source.states_ is None:
        return np.asarray(X[name])[rng.permutation(rows)]
    real, count = source.report(read_sources({name: X[name]}).readings(name)), len(source.states_)
    drawn = rng.integers(count, size=rows)
    if not may_hit and count > 1:
        drawn = np.where(real >= 0, (real + rng.integers(1, count, rows)) % count, drawn)
    return state_array(source.typical_readings())[drawn].reshape(np.shape(X[name]))
