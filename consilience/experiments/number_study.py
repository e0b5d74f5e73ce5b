"""Cross-validate a `NumberFusion` and its baselines on clean rows, and with one source missing or wrong."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GroupKFold, KFold

from consilience.core.numerics import Floats, Integers
from consilience.experiments.baselines import alone
from consilience.experiments.failing import CONDITIONS, Failures
from consilience.experiments.folds import training_groups
from consilience.models.number import NumberFusion

FUSION, FLOOR, COMBINED = "NumberFusion", "no source", ["mean", "median", "stacking"]
LEVEL, BOUNDS = 0.9, ["estimate", "lower", "upper"]


def held_out_answers(
    fusion: NumberFusion,
    X: pd.DataFrame,
    y: Floats,
    groups: Integers | None,
    folds: int,
    progress: Callable[[str], None],
) -> xr.Dataset:
    """Return the `truth`, each model's `answer`, and the fusion's `suspect` and estimate `without` each source.

    The coordinate `sample` is the position of each row that has a label. Unlabelled rows are only trained on.
    """
    parts = []
    for number, (train, test) in enumerate(_splits(y, groups, folds), start=1):
        progress(f"Fold {number} of {folds}")
        fitted = clone(fusion).fit(X.iloc[train], y[train], groups=training_groups(groups, train))
        known = train[~np.isnan(y[train])]
        baselines = Baselines(X.to_numpy()[known], y[known])
        clean = {name: values.to_numpy()[test] for name, values in X.items()}
        answers = []
        for corrupt in Failures(clean, np.random.default_rng(number)).conditions():
            rows = pd.DataFrame(corrupt(clean))
            answers.append([fitted.infer(rows, LEVEL)[BOUNDS].to_dataarray(), *baselines.answers(rows.to_numpy())])
        variables = {
            "truth": ("sample", y[test]),
            "answer": (("condition", "model", "bound", "sample"), np.array(answers)),
            "without": (("source", "sample"), [fitted.predict(clean | {name: y[test] * np.nan}) for name in X]),
            "suspect": ("sample", fitted.suspect(fitted.infer(clean)).fillna("").to_numpy().astype(str)),
        }
        parts.append(xr.Dataset(variables, {"sample": test}))
    models = [FUSION, *COMBINED, FLOOR, *map(alone, X)]
    result = xr.concat(parts, "sample").sortby("sample")
    return result.assign_coords(condition=CONDITIONS, model=models, bound=BOUNDS, source=list(X))


def _splits(y: Floats, groups: Integers | None, folds: int) -> Iterator[tuple[Integers, Integers]]:
    """Hold out whole groups, or else blocks of rows since neighbours are often correlated. Shuffle if sorted by y."""
    labelled = np.flatnonzero(~np.isnan(y))
    units = len(labelled) if groups is None else len(np.unique(groups[labelled]))
    if not 2 <= folds <= units:
        noun = "rows" if groups is None else "groups"
        raise ValueError(f"Cannot make {folds} folds of {units} {noun} with a label. Ask for at least 2, and no more.")
    if groups is not None:
        splits = GroupKFold(folds).split(labelled, groups=groups[labelled])
    elif (np.diff(y[labelled]) >= 0).all() or (np.diff(y[labelled]) <= 0).all():
        splits = KFold(folds, shuffle=True, random_state=0).split(labelled)
    else:
        splits = KFold(folds).split(labelled)
    unit = np.arange(len(y)) if groups is None else groups
    return ((np.flatnonzero(~np.isin(unit, unit[labelled[test]])), labelled[test]) for _, test in splits)


class Baselines:
    """Baselines that calibrate each source linearly, and then regress y on their mean, their median, or all of them.

    Each interval comes from the quantiles of the training residuals.
    """

    def __init__(self, values: Floats, y: Floats) -> None:
        self._median = float(np.median(y))
        self._lines = np.array([_line(own, y) for own in values.T])
        self._regressions = [LinearRegression(positive=True).fit(own, y) for own in self._inputs(values)[:3]]
        self._margins = np.quantile(y - self._estimates(values), [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=1).T

    def answers(self, values: Floats) -> Floats:
        """Return (baselines, BOUNDS, rows) predictions: the COMBINED ones, the FLOOR, and then each single source."""
        return self._estimates(values)[:, None] + np.pad(self._margins, [(0, 0), (1, 0)])[..., None]

    def _inputs(self, values: Floats) -> list[Any]:
        """Return the calibrated sources' mean, their median, their values imputed by that mean, and their values."""
        scaled = self._lines[:, 0] * values + self._lines[:, 1]
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            mean, median = (average(scaled, axis=1, keepdims=True) for average in (np.nanmean, np.nanmedian))
        inputs = mean, median, np.where(np.isnan(scaled), mean, scaled), scaled
        return [np.nan_to_num(own, nan=self._median) for own in inputs]

    def _estimates(self, values: Floats) -> Floats:
        *inputs, scaled = self._inputs(values)
        combined = [regression.predict(own) for regression, own in zip(self._regressions, inputs, strict=True)]
        return np.vstack([*combined, np.full(len(values), self._median), scaled.T])


def _line(x: Floats, y: Floats) -> Floats:
    """Return the slope and the intercept by least squares, or NaN for a source that never varies."""
    known = ~np.isnan(x)
    if len(np.unique(x[known])) < 2:
        return np.full(2, np.nan)
    line = LinearRegression().fit(x[known, None], y[known])
    return np.array([line.coef_[0], line.intercept_])
