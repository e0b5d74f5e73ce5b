"""Find the classes, and a first guess at their shares, when `y` does not give them all."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from consilience.core.numerics import MISSING, Array, Floats
from consilience.core.readings import Readings
from consilience.core.wording import listing
from consilience.models.constants import AMPLE_ROWS, RARE_SHARE
from consilience.models.data.hierarchy import Hierarchy
from consilience.models.data.labels import sorted_classes
from consilience.models.data.training import Training
from consilience.models.sources.base import Source
from consilience.models.sources.category import distinct_values
from consilience.models.sources.columns import class_named
from consilience.models.sources.scores import Scores


def find_classes(
    shown: Array, y: Readings, sources: Mapping[str, Source], readings: Mapping[str, Readings], *, complete: bool
) -> Array:
    """Return the classes `shown` by the labels and those that scores name; with few labels, also those of votes."""
    found = {label for name, source in sources.items() for label in source.classes_named(readings[name], shown)}
    labels = int(y.present().sum())
    if labels < len(y.values) and not complete:
        given = [voter for name, source in sources.items() for voter in source.votes(readings[name])]
        votes = [set(distinct_values(voter.single()[voter.present()])) for voter in given]
        abstentions = set() if found else _abstentions(given, set().union(*votes), shown, labels)
        votes = [values - abstentions for values in votes]
        # A categorical reading that is no vote has values of its own, which no other source gives.
        shared = {value for value, count in Counter(v for values in votes for v in values).items() if count > 1}
        # A voter, most of whose answers are shared, may be the only one to have seen a rare class.
        alone = [(values, voter) for values, voter in zip(votes, given, strict=True) if values - shared]
        shared = shared.union(*(values for values, voter in alone if _mostly(voter, shared)))
        if not found and labels < AMPLE_ROWS / 2 * len(shared) and shared.issuperset(shown.tolist()):
            found = shared
        elif not labels and found:
            found = _typed_like(found, [value for values in votes for value in values])
        if not labels and not found:
            widths = [
                r.values.shape[1] for n, r in readings.items() if isinstance(sources[n], Scores) and r.values.ndim > 1
            ]
            found = set(range(max(widths, default=0))) or (votes[0] if len(votes) == 1 else set())
    extra = found.difference(shown.tolist())
    classes = sorted_classes([*shown.tolist(), *extra]) if extra else shown
    if not len(classes):
        raise ValueError(
            "The fusion requires y to be passed, but the target y is None and no source names the classes. Give some "
            "labels, or sources that report votes or Scores."
        )
    if len(classes) < 2 or (len(shown) < 2 and labels == len(y.values)):
        y.refuse(f"holds one class only ({listing(shown if len(shown) else classes)}). Give at least two classes.")
    return classes


def _mostly(voter: Readings, values: set[Any]) -> bool:
    return bool(pd.Series(voter.single()).dropna().isin(values).mean() > 0.5)


def _abstentions(voters: list[Readings], values: set[Any], shown: Array, labels: int) -> set[Any]:
    """Find the values that are no class: -1 beside 0 and 1, and any too common to have escaped the labels."""
    unshown = values.difference(shown.tolist())
    found = {-1} & unshown if values >= {0, 1} else set()
    if found and not labels:
        remark = "A vote of -1 is read as an abstention. To settle whether it is a class, give classes=."
        voters[0].ledger.remarks.append(remark)
    if labels and unshown:
        shares = pd.concat([pd.Series(voter.single()) for voter in voters]).value_counts(normalize=True)
        found |= unshown.intersection(shares.index[(1 - shares) ** labels < RARE_SHARE])
    return found


def _typed_like(names: set[Any], votes: list[Any]) -> set[Any]:
    """Headers are text, so with no labels to go by, "camera.3" names the integer 3."""
    numbers = {class_named(name, np.zeros(1, dtype=int)) for name in names}
    spelt_out = any(isinstance(value, str) for value in numbers) or not names.isdisjoint(votes)
    return names if spelt_out or len(numbers) < len(names) else numbers


def scored_counts(
    sources: Mapping[str, Source],
    readings: Mapping[str, Readings],
    classes: Array,
    weights: Floats,
    hierarchy: Hierarchy | None = None,
) -> Floats:
    """Estimate the class counts of rows without labels: a calibrated classifier's probabilities average to them."""
    flat = np.full(len(classes), 1 / len(classes))
    blank = Training(
        classes=classes, labels=np.full(len(weights), MISSING), weights=weights, class_shares=flat, hierarchy=hierarchy
    )
    means = []
    for name, source in sources.items():
        heard = readings[name].present() & (weights > 0)
        if isinstance(source, Scores) and source.kind != "likelihood" and heard.any():
            ratios = Scores(source.kind, positive=source.positive).fit_report(readings[name], blank)
            means.append(np.average(ratios[heard] * flat, axis=0, weights=weights[heard]))
    return weights.sum() * np.mean(means, axis=0) if means else flat * 0
