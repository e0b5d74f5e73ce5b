"""Fuse scores and votes as they stand, with no labels and no fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from consilience.core.numerics import MISSING
from consilience.core.readings import Readings
from consilience.models.classes import find_classes
from consilience.models.compiled import CompiledFusion, declare
from consilience.models.fitting import require_within_limits
from consilience.models.inputs import all_readings, read_sources
from consilience.models.queries import Query
from consilience.models.settings import by_source, class_mix
from consilience.models.sources.base import Source
from consilience.models.sources.category import Category, distinct_values
from consilience.models.sources.scores import Scores
from consilience.models.training import Training, given_classes, read_classes, read_labels
from consilience.models.trust.learning import plain_trust
from consilience.models.trust.tables import with_faults

DEFAULT_RELIABILITY = 0.99


def fuse(X: Any, *, reliability: Any = DEFAULT_RELIABILITY, prior: Any = "uniform") -> xr.Dataset:
    """Fuse class probabilities and votes, taking them as calibrated and independent.

    Parameters
    ----------
    X : any form that `BayesFusion` takes
        A source with a column for each class gives probabilities, and one with a single value a row gives votes.
    reliability : float or mapping
        The chance that a report is about the class at all. It is below 1 by default, so that no source has a veto.
    prior : "uniform" or mapping
        The mix of classes, which the sources are taken to have been trained on too.

    Returns
    -------
    Dataset
        As from `BayesFusion.infer`.

    Examples
    --------
    >>> result = fuse({"a": [[0.8, 0.2]], "b": [[0.7, 0.3]]}, reliability=1)
    >>> result["probability"].values.round(3)
    array([[0.903, 0.097]])
    """
    batch = read_sources(X)
    names = list(map(str, batch.columns))
    readings = all_readings(batch, names)
    scored = {name for name, own in readings.items() if own.values.ndim == 2 and own.values.shape[1] > 1}
    votes = [vote for name in names if name not in scored for vote in _votes(readings[name])]
    shown = read_classes(given_classes(prior.keys() if isinstance(prior, Mapping | pd.Series) else []))
    if not len(shown) and not any(readings[name].fields for name in scored):
        width = max((readings[name].values.shape[1] for name in scored), default=0)
        shown = read_classes(given_classes(range(width) if set(votes) <= set(range(width)) else votes))
    kinds: dict[str, Source] = {name: Scores() if name in scored else Category() for name in names}
    if len(shown) < 2 and not any(readings[name].fields for name in scored):
        raise ValueError("The votes name fewer than two classes. List the classes, as in prior={'car': 1, 'bus': 1}.")
    classes = find_classes(shown, read_labels(None, batch), kinds, readings, complete=bool(len(shown)))
    require_within_limits(len(names), len(classes))
    mix = class_mix(prior, classes.tolist(), "prior")
    if not mix.all():
        raise ValueError("prior has a share of 0, but the scores are divided by it. Give every class a positive share.")
    training = Training(classes, np.full(batch.rows, MISSING), np.ones(batch.rows), None, 0, mix)
    sources = {n: (Scores() if n in scored else Category(classes.tolist())).fit(readings[n], training) for n in names}
    fault_rate = 1 - np.nan_to_num(by_source(reliability, names, "reliability", most=1), nan=DEFAULT_RELIABILITY)
    tables = [with_faults(np.eye(len(classes)), rate, mix) for rate in fault_rate]
    compiled = CompiledFusion(
        declare(classes, mix, sources, tables), classes, mix, sources, plain_trust(mix, np.ones(len(names)), fault_rate)
    )
    return Query(compiled, batch).infer()


def _votes(readings: Readings) -> list[Any]:
    values = readings.single()
    if values.dtype.kind == "f":
        mend = "A single value a row is read as a vote. For a detector's score, give two columns: 1 - score and score."
        readings.reject(readings.present() & (values != np.round(values)), mend)
    return distinct_values(values[readings.present()])
