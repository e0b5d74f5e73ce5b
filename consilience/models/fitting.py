"""Fit the sources of a fusion, and collect their held-out reports."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils import check_random_state

from consilience.core.arguments import read_weights
from consilience.core.batch import Batch
from consilience.core.numerics import Array
from consilience.core.wording import listing, show
from consilience.models.classes import agreed_labels, find_classes, scored_counts
from consilience.models.inputs import all_readings, read_sources
from consilience.models.sources.base import Source
from consilience.models.sources.kinds import infer_kind
from consilience.models.sources.scores import Scores
from consilience.models.training import (
    Training,
    encode_labels,
    given_classes,
    mix_of,
    read_classes,
    read_groups,
    read_labels,
)

# The dimensions of results, which a variable named after a source would clash with.
_RESERVED = ("label", "sample")


MAX_CLASSES = MAX_SOURCES = 5000
# Each source has a table of classes by states, which for a classifier are the classes again.
MAX_TABLE_ENTRIES = 200_000_000


def require_within_limits(sources: int, classes: int, states: int = 0) -> None:
    if sources > MAX_SOURCES:
        raise ValueError(
            f"There are {sources:,} sources; the limit is {MAX_SOURCES:,}. Group related ones as Features."
        )
    if classes > MAX_CLASSES:
        raise ValueError(f"There are {classes:,} classes; the limit is {MAX_CLASSES:,}. Is the target an identifier?")
    if classes * states > MAX_TABLE_ENTRIES:
        raise ValueError(
            f"The sources' tables would hold {classes * states:,} entries; the limit is {MAX_TABLE_ENTRIES:,}. "
            "Use fewer classes, sources or states."
        )


def fit_sources(
    fusion: Any, X: Any, y: Any, groups: Any, sample_weight: Any, *, classes: Any = None, steady: bool
) -> tuple[Batch, Training, dict[str, Source], dict[str, Array]]:
    """Fit copies of the sources, and return them with their held-out reports on the training rows."""
    declared = _declared(fusion.sources)
    batch = read_sources(X, None if declared is None else list(declared), type(fusion).__name__)
    names = list(map(str, batch.columns) if declared is None else declared)
    for name in set(names).intersection(_RESERVED):
        raise ValueError(f"No source can be called {show(name)}. If it is the target, drop it from X; else rename it.")
    require_within_limits(len(names), 0)
    labels, readings = read_labels(y, batch), all_readings(batch, names)
    shown = read_classes(labels) if classes is None else read_classes(given_classes(classes))
    require_within_limits(len(names), len(shown))
    sources = {name: clone(declared[name]) if declared else infer_kind(readings[name], shown) for name in names}
    classes = find_classes(shown, labels, sources, readings, complete=classes is not None)
    classifiers = sum(isinstance(source, Scores) or source.needs_labels for source in sources.values())
    require_within_limits(len(names), len(classes), classifiers * len(classes))
    fusion._check(len(names), classes)
    seed = int(check_random_state(fusion.random_state).randint(2**31 - 1))
    codes, weights = encode_labels(labels, classes), read_weights(sample_weight, batch)
    if steady:
        # Weights are counts of rows, so ones that were scaled to sum to 1 would leave everything to the priors.
        weights = weights / min(weights[weights > 0].mean(), 1)
    counts = np.bincount(codes[codes >= 0], weights[codes >= 0], len(classes)).astype(float)
    if (codes < 0).any():
        counts += scored_counts(sources, readings, classes, weights * (codes < 0))
    training = Training(classes, codes, weights, read_groups(groups, batch), seed, mix_of(counts, steady=steady))
    taught = [name for name in names if sources[name].needs_labels and not training.labelled.any()]
    reports = {name: sources[name].fit_report(readings[name], training) for name in names if name not in taught}
    if taught:
        guessed = replace(training, labels=agreed_labels(sources, reports, training))
        reports |= {name: sources[name].fit_report(readings[name], guessed) for name in taught}
    require_within_limits(len(names), len(classes), sum(len(source.states_ or classes) for source in sources.values()))
    batch.ledger.warn()
    if unheard := [name for name in names if not readings[name].present().any()]:
        warnings.warn(f"Nothing can be learned of {listing(unheard)}: missing in every training row.", stacklevel=4)
    return batch, training, sources, {name: reports[name] for name in names}


def _declared(sources: Any) -> Mapping[str, Source] | None:
    if sources is not None and not (isinstance(sources, Mapping) and sources):
        raise ValueError(f"sources is {sources!r}. Give a mapping such as {{'camera': Scores()}}, or None.")
    for name, source in (sources or {}).items():
        if not isinstance(name, str) or not isinstance(source, Source):
            raise ValueError(
                f"Source {show(name)} is declared as {source!r}. Map a string to Scores(), Category(), "
                "Measurement() or Features(classifier)."
            )
        if not (0 <= source.smoothing < 1 and 0 <= (source.pseudo_count or 0) < np.inf):
            raise ValueError(f"Source {show(name)} is {source!r}. Give 0 <= smoothing < 1, and pseudo_count >= 0.")
    return sources
