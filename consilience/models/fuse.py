"""Fuse scores and votes as they are, without labels or training."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from consilience.core.aliases import Classes, ClassPrior, SourceData
from consilience.core.readings import Readings
from consilience.core.wording import listing
from consilience.models.constants import AMPLE_ROWS
from consilience.models.data.inputs import all_readings, read_sources
from consilience.models.data.labels import sorted_classes
from consilience.models.data.settings import by_source, read_shares
from consilience.models.engines.bayes import BayesEngine
from consilience.models.model import FittedModel, network_of
from consilience.models.resolution import resolve
from consilience.models.sources.base import Source
from consilience.models.sources.category import Category, distinct_values
from consilience.models.sources.scores import Scores
from consilience.models.sources.tables import with_faults
from consilience.models.trust.parameters import Trust

DEFAULT_RELIABILITY = 0.99


def fuse(
    X: SourceData,
    *,
    reliability: float | Mapping[str, float] = DEFAULT_RELIABILITY,
    prior: ClassPrior = "uniform",
    classes: "Classes | None" = None,
) -> xr.Dataset:
    """Fuse class probabilities and votes by Bayes' rule, assuming that they are calibrated and independent.

    Nothing is learned, so sources with correlated errors give an overconfident result. Fit a `BayesFusion` to correct
    for that. A missing reading drops out of its row.

    Parameters
    ----------
    X : SourceData
        The readings. A source with a column for each class gives probabilities, and a source with one value per row
        gives votes.
    reliability : float or mapping from source to float, default 0.99
        The probability that a report depends on the true class at all. Below 1, no single source can rule a class out.
        A source that the mapping omits gets the default.
    prior : "uniform", mapping or array of shape (classes,), default "uniform"
        The class distribution. The sources are assumed to have been trained on the same one.
    classes : sequence or hierarchy, optional
        As in `BayesFusion.fit`. In a hierarchy, a source may name any level, and the result is over the finest. By
        default, the classes are those that the prior and the sources name.

    Returns
    -------
    Dataset
        As from `BayesFusion.infer`, with `probability` over `sample` and `label`, and `decision` over `sample`.

    Examples
    --------
    The products are 0.8 × 0.7 = 0.56 and 0.2 × 0.3 = 0.06, and 0.56 / 0.62 = 0.903.

    >>> result = fuse({"a": [[0.8, 0.2]], "b": [[0.7, 0.3]]}, reliability=1)
    >>> result["probability"].values.round(3)
    array([[0.903, 0.097]])
    """
    batch = read_sources(X)
    names = list(map(str, batch.columns))
    readings = all_readings(batch, names)
    scored = {name for name in names if readings[name].values.ndim == 2 and readings[name].values.shape[1] > 1}
    votes = [vote for name in names if name not in scored for vote in _votes(readings[name])]
    shown = sorted_classes(prior.keys() if isinstance(prior, Mapping | pd.Series) else [])
    if classes is None:
        _require_shared_classes(readings, scored)
    if classes is None and not any(readings[name].fields for name in scored):
        width = max((readings[name].values.shape[1] for name in scored), default=0)
        if width and isinstance(prior, Mapping | pd.Series) and list(prior.keys()) != shown.tolist():
            raise ValueError(
                f"The scores' columns have no names, and could be in the order of the prior ({listing(prior.keys())}) "
                f"or sorted ({listing(shown)}). Give them as a DataFrame whose columns are the classes."
            )
        shown = shown if len(shown) else sorted_classes(range(width) if set(votes) <= set(range(width)) else votes)
        if len(shown) < 2:
            raise ValueError(
                "The votes name fewer than two classes. List the classes, as in prior={'car': 1, 'bus': 1}."
            )
    kinds: dict[str, Source] = {name: Scores() if name in scored else Category() for name in names}
    named = classes if classes is not None or not len(shown) else shown
    training = resolve(X, None, kinds, classes=named, keep_order=classes is not None, learns=False).training
    labels = training.classes
    shares = read_shares(prior, labels.tolist(), "prior")
    if not shares.all():
        raise ValueError("prior has a share of 0, but the scores are divided by it. Give every class a positive share.")
    training = replace(training, class_shares=shares)
    # A voter in a hierarchy is assumed to name each level equally often.
    levels = np.vstack([labels.astype(object), *(training.hierarchy.ancestors if training.hierarchy else ())])
    codes, distinct = pd.factorize(levels.ravel())
    values = distinct.tolist()
    vote_table = (codes.reshape(*levels.shape, 1) == np.arange(len(values))).mean(axis=0)
    sources = {n: (Scores() if n in scored else Category(values)).fit(readings[n], training) for n in names}
    fault_rate = 1 - np.nan_to_num(by_source(reliability, names, "reliability", most=1), nan=DEFAULT_RELIABILITY)
    tables = [
        with_faults(np.eye(len(labels)) if n in scored else vote_table, rate, shares)
        for n, rate in zip(names, fault_rate, strict=True)
    ]
    trust = Trust.plain(shares, np.isin(names, list(scored)), np.ones(len(names)), fault_rate)
    network = network_of(labels, shares, sources, tables)
    model = FittedModel(sources=sources, classes=labels, network=network, trust=trust)
    with batch:
        return BayesEngine(model).infer(batch)


def _require_shared_classes(readings: Mapping[str, Readings], scored: Collection[str]) -> None:
    """Refuse a source that shares no class with the others, unless it has so few votes that this may be chance."""
    named = {name: set(map(str, readings[name].fields or ())) for name in scored}
    for name in readings.keys() - scored:
        votes = set(map(str, _votes(readings[name])))
        named[name] = votes if len(votes) > 1 and readings[name].present().sum() >= AMPLE_ROWS else set()
    for name in sorted((name for name in readings if named[name]), key=lambda name: len(named[name])):
        others = set().union(*(own for other, own in named.items() if other != name))
        if others and others.isdisjoint(named[name]):
            readings[name].refuse(
                f"names {listing(sorted(named[name]))}, and shares no class with the other sources, which name "
                f"{listing(sorted(others))}. Spell them alike or, if some are coarser classes, give the hierarchy as "
                "classes={coarse: [fine, ...]}."
            )


def _votes(readings: Readings) -> list[Any]:
    values = readings.single()
    if values.dtype.kind == "f":
        mend = "A single value a row is read as a vote. For a detector's score, give two columns: 1 - score and score."
        readings.reject(readings.present() & (values != np.round(values)), mend)
    return distinct_values(values[readings.present()])
