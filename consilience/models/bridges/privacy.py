"""Keep training rows out of an export, by removing or refusing any statistic of fewer than five rows."""

from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag

from consilience.core.numerics import MISSING, Floats, Integers
from consilience.core.wording import listing, show
from consilience.models.learning.rows import TrainingRows
from consilience.models.model import FittedModel
from consilience.models.sources.answer import Answer
from consilience.models.sources.category import Category
from consilience.models.sources.centres import LEAST_ROWS
from consilience.models.sources.features import Features
from consilience.models.trust.reports import States


class Publishable(NamedTuple):
    """The `model` to export, its validation sample `rows`, which is not exported, and `notes` for the metadata."""

    model: FittedModel
    rows: TrainingRows
    notes: dict[str, dict[str, Any]]


def small_classes(model: FittedModel, rows: TrainingRows) -> list[Any]:
    """List the classes with too few rows overall or in a `Features` source. Sample weights do not count."""
    labelled = (rows.labels >= 0) & (rows.weights > 0)
    stood_for = rows.stands_for[labelled] / rows.weights[labelled]
    sizes = np.bincount(rows.labels[labelled], stood_for, len(model.classes)).round()
    found = model.classes[(sizes > 0) & (sizes < LEAST_ROWS)].tolist()
    for source in model.sources.values():
        if isinstance(source, Features) and source.estimator_ is not None:
            found += source.estimator_.small_classes.tolist()
    return list(dict.fromkeys(found))


def publishable(
    model: FittedModel, rows: TrainingRows, spare: list[str], *, allow_small_classes: bool, allow_rare_values: bool
) -> Publishable:
    """Pool rare categories, and refuse small classes. The `Features` sources in `spare` drop such classes instead."""
    notes = dict[str, dict[str, Any]]()
    for at, (name, source) in enumerate(list(model.sources.items())):
        if isinstance(source, Features) and source.estimator_ is not None:
            if source.estimator_.sizes_ is None:
                raise ValueError(
                    f"Source {show(name)} holds training vectors, as in any model that an earlier version saved, and "
                    "the file would give them away. Fit the model again."
                )
            # The covariance term holds class means too, so dropping a class from the source would not remove it.
            may_drop = name in spare and at not in model.numeric and not allow_small_classes
            if may_drop and len(small := source.estimator_.small_classes):
                notes[name] = {"classes_left_out": small.tolist()}
                model = replace(model, sources={**model.sources, name: source.without_small_classes()})
        elif isinstance(source, Category | Answer) and not allow_rare_values:
            model, rows, count = _pooled(model, rows, at)
            notes[name] = {"pooled_values": count} if count else {}
    if not allow_small_classes and (found := small_classes(model, rows)):
        raise ValueError(
            f"These classes have fewer than {LEAST_ROWS} different training rows, in all or in one source, so the file "
            f"would nearly give those rows away: {listing(found)}. Add rows, or leave the classes out and fit again. "
            "If the rows may be known, give allow_small_classes=True, or --allow-small-classes."
        )
    return Publishable(model, rows, notes)


def contents(model: FittedModel, rows: TrainingRows, *, rare_values: bool) -> list[str]:
    """Say what an exported file holds of the training data."""
    sources = model.sources.values()
    held = {
        "the names of the classes, sources and fields, and tables and weights learned from all rows": True,
        "each number's rounded range, and its median or the edges of its bins": any(
            getattr(source, "range_", None) or source.ordered or source.recognises for source in sources
        ),
        "the classes' means and the covariance of the numbers": bool(model.numeric),
        "every category" + f" that names a class or was seen in at least {LEAST_ROWS} rows" * (not rare_values): any(
            source.known_values() for source in sources
        ),
        f"centres of vectors, each the mean of at least {LEAST_ROWS} rows of one class, and their principal axes": any(
            isinstance(source, Features) for source in sources
        ),
    }
    small = small_classes(model, rows)
    held[f"nearly the rows themselves of the classes {listing(small, len(small))}"] = bool(small)
    return [sentence for sentence, is_held in held.items() if is_held]


def _pooled(model: FittedModel, rows: TrainingRows, at: int) -> tuple[FittedModel, TrainingRows, int]:
    """Merge one source's rare values into one state, and return how many. Answers for other values do not change."""
    source = list(model.sources.values())[at]
    category = source.answers_ if isinstance(source, Answer) else source
    assert isinstance(category, Category)
    levels = source.graded_levels or 1
    counts = rows.counts[at].sum(axis=0)
    by_value = counts[: len(category.values_) * levels].reshape(-1, levels).sum(axis=1)
    if not (rare := category.rare(model.classes, by_value)).any():
        return model, rows, 0
    pooled: Any = category.pooled(rare)
    if isinstance(source, Answer):
        pooled, answers = copy(source), pooled
        pooled.answers_ = answers
        pooled._named()
    values = np.where(rare, (~rare).sum(), np.cumsum(~rare) - 1)
    # The new position of each old state. The state for abstention stays last.
    moved = np.append(values[:, None] * levels + np.arange(levels), [len(pooled.states_) - 1] * source.silent_)
    moved = moved.astype(np.intp)
    reports = list(rows.reports)
    reports[at] = States(np.append(moved, MISSING)[reports[at].values])
    model = _with_merged_states(model, at, pooled, moved, counts + 1e-9)
    return model, replace(rows, reports=tuple(reports)), int(rare.sum())


def _with_merged_states(model: FittedModel, at: int, source: Any, moved: Integers, counts: Floats) -> FittedModel:
    """Merge states: their probabilities are summed, and whatever is conditional on them is averaged by `counts`."""
    name, network = list(model.sources)[at], model.network
    sums = 1.0 * (moved == np.arange(len(source.states_))[:, None])
    means = sums * counts / (sums @ counts)[:, None]
    nodes = {network.numbers[name], model.leaves[at]}
    tables = list(network.tables)
    for child in range(len(tables)):
        for axis, node in enumerate(network.family(child)):
            if node in nodes:
                merged = np.tensordot(sums if node == child else means, tables[child], (1, axis))
                tables[child] = np.moveaxis(merged, 0, axis)
    states = tuple(tuple(source.states_) if node in nodes else own for node, own in enumerate(network.states))
    chain, subjects = model.chain, dict(model.subjects)
    if chain is not None:
        blocks = np.split(chain.repeats, chain.repeat_rows[1:])
        blocks[at] = means @ blocks[at]
        chain = replace(chain, repeats=np.vstack(blocks), repeat_rows=np.cumsum([0, *map(len, blocks[:-1])]))
    if at in subjects:
        subjects[at] = replace(subjects[at], **{key: sums @ part for key, part in vars(subjects[at]).items()})
    return replace(
        model,
        sources={**model.sources, name: source},
        network=replace(network, states=states, tables=tuple(tables)),
        declared=None,
        terms=tuple(_term_with_merged_states(term, at, means, len(model.classes)) for term in model.terms),
        chain=chain,
        subjects=subjects,
    )


def _term_with_merged_states(term: Any, at: int, means: Floats, classes: int) -> Any:
    def averaged(tables: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(means @ table if own == at else table for own, table in enumerate(tables))

    if term.name == "pool":
        voices = term.voices
        return replace(term, voices=replace(voices, meanings=averaged(voices.meanings), logs=averaged(voices.logs)))
    if term.name != "joint" or term.descriptions[at] is None:
        return term
    descriptions, first = list(averaged(term.descriptions)), term.weights[0]
    if descriptions[at].shape[1] >= len(means):
        # With one-hot inputs, the first layer's weights for a rare value would reveal its class, so they are merged
        # too.
        blocks = [
            own if other == at else np.eye(own.shape[1]) for other, own in enumerate(descriptions) if own is not None
        ]
        first = (block_diag(np.eye((len(descriptions) + 2) * classes), *blocks) @ first).astype(first.dtype)
        descriptions[at] = np.eye(len(means))
    return replace(term, descriptions=tuple(descriptions), weights=(first, *term.weights[1:]), cross_validated=None)
