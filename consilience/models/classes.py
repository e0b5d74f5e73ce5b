"""Find the classes, and a first guess at the labels, when `y` does not give them all."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from consilience.core.numerics import MISSING, Array, Floats, Integers
from consilience.core.readings import Readings
from consilience.core.wording import listing
from consilience.models.sources.base import Source
from consilience.models.sources.category import Category, distinct_values
from consilience.models.sources.columns import class_named
from consilience.models.sources.scores import Scores
from consilience.models.training import Training, given_classes, read_classes
from consilience.models.trust.agreement import consensus
from consilience.models.trust.tables import TablePrior, is_present

# Labels that number fewer than this for each value of the votes may well have missed a class.
_FEW_LABELS = 10


def find_classes(
    shown: Array, y: Readings, sources: Mapping[str, Source], readings: Mapping[str, Readings], *, complete: bool
) -> Array:
    """Return the classes `shown` by the labels and those that scores name; with few labels, also those of votes."""
    found = {label for name, source in sources.items() for label in source.classes_named(readings[name], shown)}
    labels = int(y.present().sum())
    if labels < len(y.values) and not complete:
        votes = [
            set(distinct_values(r.single()[r.present()])) for n, r in readings.items() if type(sources[n]) is Category
        ]
        # A categorical reading that is no vote has values of its own, which no other source gives.
        shared = {value for value, count in Counter(v for own in votes for v in own).items() if count > 1}
        if not found and labels < _FEW_LABELS * len(shared) and shared.issuperset(shown.tolist()):
            found = shared
        elif not labels and found:
            found = _typed_like(found, [value for own in votes for value in own])
        if not labels and not found:
            widths = [
                r.values.shape[1] for n, r in readings.items() if isinstance(sources[n], Scores) and r.values.ndim > 1
            ]
            found = set(range(max(widths, default=0))) or (votes[0] if len(votes) == 1 else set())
    extra = found.difference(shown.tolist())
    classes = read_classes(given_classes([*shown.tolist(), *extra])) if extra else shown
    if not len(classes):
        raise ValueError(
            "The fusion requires y to be passed, but the target y is None and no source names the classes. Give some "
            "labels, or sources that report votes or Scores."
        )
    if len(classes) < 2 or (len(shown) < 2 and labels == len(y.values)):
        y.refuse(f"holds one class only ({listing(shown if len(shown) else classes)}). Give at least two classes.")
    return classes


def _typed_like(names: set[Any], votes: list[Any]) -> set[Any]:
    """Headers are text, so with no labels to go by, "camera.3" names the integer 3."""
    numbers = {class_named(name, np.zeros(1, dtype=int)) for name in names}
    spelt_out = any(isinstance(value, str) for value in numbers) or not names.isdisjoint(votes)
    return names if spelt_out or len(numbers) < len(names) else numbers


def scored_counts(
    sources: Mapping[str, Source], readings: Mapping[str, Readings], classes: Array, weights: Floats
) -> Floats:
    """Estimate the class counts of rows without labels: a calibrated classifier's probabilities average to them."""
    flat = np.full(len(classes), 1 / len(classes))
    blank = Training(classes, np.full(len(weights), MISSING), weights, None, 0, flat)
    means = []
    for name, source in sources.items():
        heard = readings[name].present() & (weights > 0)
        if isinstance(source, Scores) and source.kind != "likelihood" and heard.any():
            ratios = Scores(source.kind, positive=source.positive).fit_report(readings[name], blank)
            means.append(np.average(ratios[heard] * flat, axis=0, weights=weights[heard]))
    return weights.sum() * np.mean(means, axis=0) if means else flat * 0


def table_priors(sources: Mapping[str, Source], classes: Array, *, learned: bool) -> list[TablePrior | None]:
    """Say what is assumed of the table of each source that has one. Unless it is `learned`, that is one row a cell."""
    positions = {label: position for position, label in enumerate(classes.tolist())}
    return [
        None
        if source.states_ is None
        else TablePrior(
            np.array([positions.get(state, MISSING) for state in source.states_]),
            1.0 if source.pseudo_count is None and not learned else source.pseudo_count,
            source.smoothing,
            source.ordered,
        )
        for source in sources.values()
    ]


def agreed_labels(sources: Mapping[str, Source], reports: Mapping[str, Array], training: Training) -> Integers:
    """Label each row as the sources that have `reports` agree, or leave it unlabelled if they are all missing."""
    priors = table_priors({name: sources[name] for name in reports}, training.classes, learned=True)
    own, nu = list(reports.values()), np.ones(len(reports))
    beliefs, _ = consensus(own, priors, training.labels, training.weights, training.mix, nu)
    heard = np.any([is_present(one) for one in own], axis=0)
    return np.where(heard, beliefs.argmax(axis=1), MISSING)
