"""Determine the kinds of the sources and the classes: the first step of every fit, experiment and command."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from consilience.core.arguments import read_weights
from consilience.core.numerics import Array, Booleans, Floats, Integers
from consilience.core.readings import Readings
from consilience.core.states import state_array
from consilience.core.wording import show
from consilience.models.constants import AMPLE_ROWS, FEW_SHARE, NOTABLE_SHARE, TELLING_ROWS
from consilience.models.data.hierarchy import Hierarchy
from consilience.models.data.inputs import all_readings, read_sources
from consilience.models.data.labels import encode_labels, read_classes, read_groups, read_labels, sorted_classes
from consilience.models.data.long_form import require_labels_by_item
from consilience.models.data.training import Training, shares_of
from consilience.models.registry import SOURCES
from consilience.models.sources.base import Source
from consilience.models.sources.classes import find_classes, require_something_to_learn, scored_counts
from consilience.models.sources.kinds import infer_kind, is_classifier, reconsidered
from consilience.models.sources.problem import Problem, require_within_limits

# The dimensions of results, with which a variable named after a source would clash.
RESERVED = ("label", "sample")


def resolve(
    X: Any,
    y: Any = None,
    declared: Mapping[str, Source] | None = None,
    *,
    classes: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    infer_rest: bool = False,
    seed: int = 0,
    keep_order: bool = False,
    calibrate: bool = True,
    owner: str = "the fusion",
    subjects: Callable[[Mapping[str, Readings], Array], Mapping[str, Array]] | None = None,
    learns: bool = True,
) -> Problem:
    """Parse and align the training data, infer the kind of each source that is not `declared`, and find the classes.

    - `infer_rest` allows undeclared sources beside declared ones, which is otherwise an error.
    - `keep_order` keeps the order of the given `classes` instead of sorting them. A hierarchy always keeps its order,
      and its coarse labels count as missing here.
    - `calibrate=False`, as in naive Bayes, takes the weights as they are, and does not merge duplicate rows.
    - `subjects` maps the readings and the classes to the states of each source that reports on another node.
    - `learns=False` skips the check that the sources' tables can be learned from the data.
    """
    _require_declaration(declared or None if infer_rest else declared)
    known = declared or {}
    declared = None if infer_rest else declared
    require_labels_by_item(X, y, None if declared is None else list(declared))
    batch = read_sources(X, None if declared is None else list(declared), owner)
    names = list(map(str, batch.columns) if declared is None else declared)
    for name in set(names).intersection(RESERVED):
        raise ValueError(f"No source can be called {show(name)}. If it is the target, drop it from X; else rename it.")
    require_within_limits(len(names), 0)
    labels = read_labels(y, batch)
    readings = all_readings(batch, names)
    if hierarchy := Hierarchy.of(classes):
        classes, keep_order = hierarchy.classes, True
        # A coarse label with only one class under it is dropped too, or the labelled rows would favour such classes.
        labels = replace(labels, values=np.where(hierarchy.is_coarse(labels.values), np.array(None), labels.values))
    shown = read_classes(labels) if classes is None else sorted_classes(classes)
    order = pd.Index(shown).get_indexer(list(dict.fromkeys(classes))) if keep_order and classes is not None else None
    require_within_limits(len(names), len(shown))
    named = state_array([*shown.tolist(), *hierarchy.coarse_names]) if hierarchy else shown
    other_nodes = subjects(readings, shown) if subjects else {}
    sources = {
        name: clone(known[name]) if name in known else infer_kind(readings[name], other_nodes.get(name, named), SOURCES)
        for name in names
    }
    of_the_class = {name: source for name, source in sources.items() if name not in other_nodes}
    classes = shown if hierarchy else find_classes(shown, labels, of_the_class, readings, complete=classes is not None)
    if order is not None:
        classes = np.concatenate([shown[order].astype(classes.dtype), classes[~pd.Index(classes).isin(shown)]])
    classifiers = sum(map(is_classifier, sources.values()))
    require_within_limits(len(names), len(classes), classifiers * len(classes))
    codes = encode_labels(labels, classes)
    weights = read_weights(sample_weight, batch)
    for name in [name for name in of_the_class if name not in known]:
        sources[name] = reconsidered(sources[name], readings[name], named if hierarchy else classes, codes)
    if learns and not (subjects or hierarchy or (codes >= 0).any()):
        require_something_to_learn(classes, sources, readings)
    if calibrate:
        # Weights act as row counts, so weights that sum to 1 would be swamped by the priors. Raise their mean to 1.
        weights = weights / min(weights[weights > 0].mean(), 1)
    groups = read_groups(groups, batch)
    weighted = bool(np.ptp(weights) > 0)
    continuous = [readings[n].present() for n, s in sources.items() if s.needs_labels or s.ordered]
    if calibrate and groups is None and continuous:
        weights = _merged_copies(list(readings.values()), np.any(continuous, axis=0), codes, weights)
    counts = np.bincount(codes[codes >= 0], weights[codes >= 0], len(classes)).astype(float)
    if (codes < 0).any():
        counts += scored_counts(of_the_class, readings, classes, weights * (codes < 0), hierarchy)
    shares = shares_of(counts, shrink=calibrate)
    training = Training(
        classes=classes,
        labels=codes,
        weights=weights,
        groups=groups,
        weighted=weighted,
        steady=calibrate,
        seed=seed,
        class_shares=shares,
        hierarchy=hierarchy,
    )
    return Problem(batch=batch, readings=readings, sources=sources, training=training)


def _merged_copies(readings: list[Readings], continuous: Booleans, labels: Integers, weights: Floats) -> Floats:
    """Move the weight of duplicate rows, as in a bootstrap sample, onto the first. In different folds they would leak.

    Only `continuous` rows, which hold a number or a vector, are merged, since other rows are often equal by chance. For
    the same reason, a row with very many copies is not merged.
    """
    hashes = pd.util.hash_pandas_object(pd.DataFrame(dict(enumerate(map(Readings.hashes, readings)))), index=False)
    _, first, group, sizes = np.unique(hashes.to_numpy(), True, True, True)
    rows = np.arange(len(labels))
    original = np.where(continuous & (sizes[group] <= AMPLE_ROWS), first[group], rows)
    repeats, alike = original != rows, labels[original] == labels
    few = len(first) < max(NOTABLE_SHARE * len(rows), TELLING_ROWS)
    if few or not repeats.any() or alike[repeats].mean() < 1 - FEW_SHARE:
        return weights
    merged = np.bincount(np.where(alike, original, rows), weights, len(rows))
    return merged * (np.count_nonzero(merged) / np.count_nonzero(weights))


def _require_declaration(sources: Any) -> None:
    if sources is not None and not (isinstance(sources, Mapping) and sources):
        raise ValueError(f"sources is {sources!r}. Give a mapping such as {{'camera': Scores()}}, or None.")
    for name, source in (sources or {}).items():
        if not isinstance(name, str) or not isinstance(source, Source):
            raise ValueError(
                f"Source {show(name)} is declared as {source!r}. Map a string to Scores(), Category(), "
                "Measurement() or Features(classifier)."
            )
        if not (0 <= source.smoothing < 1 and 0 <= (source.flat_count or 0) < np.inf):
            raise ValueError(f"Source {show(name)} is {source!r}. Give 0 <= smoothing < 1, and pseudo_count >= 0.")
