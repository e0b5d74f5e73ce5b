"""Turn a fusion's result into a table of answers: a decision for each row, or the reason why there is none."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

import consilience as cs
from consilience.core.labelled import labels_variable
from consilience.core.numerics import Array, Booleans, Floats, Integers
from consilience.models.data.hierarchy import Hierarchy
from consilience.models.trust.explanation import doubt
from consilience.tables.streaming import NewRows

if TYPE_CHECKING:
    from consilience.models.fusion import Fusion

NO_READING, ALL_UNFAMILIAR = "no source has a reading", "every reading is unfamiliar"
ABSTAINED, UNKNOWN = "too uncertain to decide", "it is unlike every training picture"
# Up to this many classes, each has a column of its own.
_FEW_CLASSES = 20
_DECIMALS = 6
_BOUNDS = "estimate", "lower", "upper"
# A source is listed as disagreeing once its fault probability has risen this far from its usual value towards 1.
_HALFWAY = 0.5


@dataclass(frozen=True, kw_only=True)
class Policy:
    """How to decide, and what to list. `cost` and `abstain` are as in `decide`."""

    cost: Mapping[Any, float] = field(default_factory=dict)
    thresholds: Mapping[Any, float] = field(default_factory=dict)
    abstain: float | None = None
    coverage: float | None = None
    by_class: bool = False
    top: int | None = None
    votes: bool = False


def answers(
    fusion: "Fusion",
    rows: NewRows,
    first_row: int,
    policy: Policy,
    over_time: Callable[[Any], xr.Dataset] | None = None,
) -> xr.Dataset:
    """Return the result of `infer` with what the `policy` asks for, indexed by id or else by row number from 0.

    Where `decided` is false, `problem` says why, and `decision` is empty text or a number below every class.
    """
    # Given a batch, `infer` does not check for shift, which `predict` does only once for a whole table.
    read = fusion.model_.classified if policy.votes or policy.top or policy.coverage else fusion.model_.read
    batch = read(rows.X)
    # Detecting a frozen source needs its raw readings, not only its classifier's reports.
    result = fusion.infer(batch) if over_time is None else over_time(rows.X)
    probability, classes = result["probability"].to_numpy(), fusion.classes_
    present = result["present"].to_numpy().any(axis=1)
    best = pd.Index(classes).get_indexer(result["decision"].to_numpy())
    chosen, abstained = _decisions(result, best, policy)
    unfamiliar = result["unfamiliar"].to_numpy().any(axis=1)
    recognised = result["recognised"].to_numpy() if "recognised" in result else np.ones_like(present)
    decided = present & ~abstained & recognised
    # Each reason overrides those before it.
    problem: Array = np.full(len(best), "", dtype=np.object_)
    problem[abstained] = ABSTAINED
    problem[~present] = NO_READING
    problem[~present & unfamiliar] = ALL_UNFAMILIAR
    problem[~recognised] = UNKNOWN
    added = {
        "decision": _marked(classes, np.where(decided, chosen, -1)),
        "decided": decided,
        "problem": problem,
        "suspect": _suspects(fusion, result),
    }
    result = result.assign({name: labels_variable("sample", values) for name, values in added.items()})
    if "health" not in result:
        # A source that often contradicted the others in training is never the suspect, but it is listed here.
        result["disagreeing"] = ("sample", "source"), doubt(result["fault"].to_numpy(), fusion.model_.trust) > _HALFWAY
    # `infer` has already warned of any bad readings.
    batch.ledger.quiet = True
    tied = "belief" in result and _has_ties(probability[present], policy.top or 0)
    own = fusion.source_probabilities(batch).to_numpy() if policy.votes or tied else None
    if policy.coverage is not None:
        result["in_set"] = fusion.predict_set(batch, policy.coverage, by_class=policy.by_class).variable
    if own is not None and policy.votes:
        result["vote"] = ("sample", "source"), np.where(np.isnan(own[..., 0]), "", classes.astype(str)[own.argmax(2)])
        result["vote_probability"] = ("sample", "source"), own.max(axis=2)
    if policy.top is not None:
        order = _ranking(probability, best, own)[:, : policy.top]
        result = result.assign_coords(rank=1 + np.arange(order.shape[1]))
        result["top_label"] = labels_variable(("sample", "rank"), classes[order])
        result["top_probability"] = ("sample", "rank"), np.take_along_axis(probability, order, axis=1)
    if hierarchy := fusion.model_.hierarchy:
        result = _with_levels(result, hierarchy, present & recognised)
    return _named(result, rows, first_row)


def estimates(fusion: "cs.NumberFusion", rows: NewRows, first_row: int, coverage: float) -> xr.Dataset:
    """Return the result of `infer` for a numeric target. A row with no reading has no estimate."""
    result = fusion.infer(rows.X, coverage)
    present = result["present"].any("source")
    added = {
        "decided": present.to_numpy(),
        "problem": np.where(present, "", NO_READING).astype(object),
        "suspect": _suspects(fusion, result),
    }
    result = result.assign({name: labels_variable("sample", values) for name, values in added.items()})
    return _named(result.assign({name: result[name].where(present) for name in _BOUNDS}), rows, first_row)


def _suspects(fusion: "Fusion | cs.NumberFusion", result: xr.Dataset) -> Array:
    return np.array([name or "" for name in fusion.suspect(result).to_numpy()], dtype=str)


def _named(result: xr.Dataset, rows: NewRows, first_row: int) -> xr.Dataset:
    """Add the rows' ids, their ranks for labelling, and the columns that are copied from the input."""
    if rows.to_label is not None:
        result["to_label"] = "sample", rows.to_label
    if rows.carried is not None and rows.carried.shape[1]:
        result = result.assign_coords(column=list(rows.carried.columns))
        result["carried"] = labels_variable(("sample", "column"), rows.carried.to_numpy(object))
    if rows.ids is None:
        return result.assign_coords(sample=first_row + np.arange(result.sizes["sample"]))
    return result.assign_coords(sample=rows.ids.to_numpy(object)).assign_attrs(id=str(rows.ids.name))


def _with_levels(result: xr.Dataset, hierarchy: Hierarchy, answered: Booleans) -> xr.Dataset:
    """Add the most probable name at each coarser level. A row that abstains on its class still gets these."""
    levels, names, chances = [], [], []
    for level, own, table in hierarchy.tables():
        probability = result["probability"].to_numpy() @ table
        levels.append(level)
        names.append(np.where(answered, np.array(own, dtype=str)[probability.argmax(axis=1)], ""))
        chances.append(np.where(answered, probability.max(axis=1), np.nan))
    return result.assign_coords(level=levels).assign(
        level_decision=(("sample", "level"), np.column_stack(names)),
        level_probability=(("sample", "level"), np.column_stack(chances)),
    )


def _decisions(result: xr.Dataset, best: Integers, policy: Policy) -> tuple[Integers, Booleans]:
    """Return the position of each row's class, and whether to abstain there."""
    labels, probability = result.indexes["label"], result["probability"].to_numpy()
    if policy.thresholds:
        # Classes that reach their threshold rank first, then those without one, and last those that fall short.
        least = np.array([policy.thresholds.get(label, np.nan) for label in labels])
        best = (probability + 2 * (probability >= least) - 2 * (probability < least)).argmax(axis=1)
    elif policy.cost or policy.abstain is not None:
        choice = cs.decide(result, policy.cost or None, policy.abstain)
        best = labels.get_indexer(choice["decision"].to_numpy()) if policy.cost else best
        return best, choice["abstained"].to_numpy()
    return best, np.zeros(len(best), dtype=bool)


def _marked(classes: Array, positions: Integers) -> Array:
    """Look up the classes. Position -1 gets a placeholder of their type, since a netCDF variable has one type."""
    if classes.dtype.kind in "fiub":
        signed, below_all = classes.astype(np.result_type(classes, np.int8)), min(classes.min().item(), 0) - 1
        return np.append(signed, below_all)[positions]
    return np.append(classes.astype(object), "")[positions]


def _has_ties(probability: Floats, ranks: int) -> bool:
    """Return whether any of the top `ranks` classes after the first ties with the next."""
    return ranks > 1 and bool((np.diff(np.sort(-probability, axis=1)[:, 1 : ranks + 1]) == 0).any())


def _ranking(probability: Floats, best: Integers, own: Floats | None) -> Integers:
    """Order the classes of each row. Ties go to the engine's choice, and then by the sources' `own` probabilities."""
    support = np.zeros_like(probability) if own is None else np.nansum(own, axis=1)
    return np.lexsort((-support, -probability, np.arange(probability.shape[1]) != best[:, None]), axis=1)


def as_table(result: xr.Dataset) -> pd.DataFrame:
    """Lay out a result with one row per sample. Its columns depend on the model and options, not on the rows."""
    columns = _of_a_number(result) if "estimate" in result else _of_classes(result)
    for name in result.indexes.get("column", ()):
        columns[_unused(name, columns)] = result["carried"].sel(column=name).to_numpy()
    if "id" in result.attrs:
        name = "id" if result.attrs["id"] in columns else result.attrs["id"]
        columns = {_unused(name, columns): result["sample"].to_numpy()} | columns
    return pd.DataFrame({name: _typed_series(values) for name, values in columns.items()})


def _of_a_number(result: xr.Dataset) -> dict[str, Any]:
    # Round to about a hundred-thousandth of the interval's width, so that the precision suits any units.
    width = (result["upper"] - result["lower"]).to_numpy()
    scale = 10 ** np.maximum(_DECIMALS - 1 - np.floor(np.log10(np.where(width > 0, width, 1))), 0)
    columns = {name: np.round(result[name].to_numpy() * scale) / scale for name in _BOUNDS}
    columns["sources"] = result["present"].to_numpy().sum(axis=1)
    return columns | {name: result[name].to_numpy() for name in ("suspect", "problem") if name in result}


def _of_classes(result: xr.Dataset) -> dict[str, Any]:
    labels, sources = result.indexes["label"], result.indexes["source"]
    probability, present = result["probability"].to_numpy(), result["present"].to_numpy().sum(axis=1)
    chosen = labels.astype(object).get_indexer(result["decision"].to_numpy().astype(object))
    decided = (chosen >= 0) & (present > 0)

    def numbers(values: Floats, shown: Booleans = present > 0) -> Floats:
        return np.where(shown, values.round(_DECIMALS), np.nan)

    def classes(positions: Integers, shown: Booleans = present > 0) -> Any:
        return pd.array(labels.tolist()).take(np.where(shown, positions, -1), allow_fill=True)

    columns: dict[str, Any] = {
        "decision": classes(chosen, decided),
        "probability": numbers(probability[np.arange(len(chosen)), chosen], decided),
        "conflict": numbers(result["conflict"].to_numpy()),
        "sources": present,
    }
    if "suspect" in result:
        columns["suspect"] = result["suspect"].to_numpy()
    for rank in result.indexes.get("rank", ()):
        columns[f"label_{rank}"] = classes(labels.get_indexer(result["top_label"].sel(rank=rank).to_numpy()))
        columns[f"probability_{rank}"] = numbers(result["top_probability"].sel(rank=rank).to_numpy())
    for source in sources if "vote" in result else ():
        columns[f"{source}_says"] = result["vote"].sel(source=source).to_numpy()
        columns[f"{source}_says_probability"] = numbers(result["vote_probability"].sel(source=source).to_numpy())
    if "problem" in result:
        columns["problem"] = result["problem"].to_numpy()
    for name in ("unfamiliar", "disagreeing"):
        if name in result:
            columns[name] = _listed(result[name].to_numpy(), sources)
    if "to_label" in result:
        columns["to_label"] = pd.array(np.where(result["to_label"] > 0, result["to_label"], np.array(None)), "Int64")
    if "health" in result:
        columns["failed"] = failures(result)
    if "in_set" in result:
        columns["set"] = _listed(result["in_set"].to_numpy() & (present > 0)[:, None], labels)
    if len(labels) <= _FEW_CLASSES:
        columns |= {f"p_{label}": numbers(probability[:, at]) for at, label in enumerate(labels)}
    for level in result.indexes.get("level", ()):
        name = level if level not in columns else f"{level}_level"
        columns[name] = result["level_decision"].sel(level=level).to_numpy()
        columns[f"{name}_probability"] = numbers(result["level_probability"].sel(level=level).to_numpy())
    return columns


def failures(result: xr.Dataset) -> Array:
    """List the sources that have a lasting failure in each row of a result over time, with its kind."""
    health, failed = result["health"].to_numpy(), result["fault"].to_numpy() > 0.5
    frozen = health[..., 2] > health[..., 1]
    names = [f"{source} ({kind})" for kind in ("frozen", "unrelated") for source in result.indexes["source"]]
    return _listed(np.hstack([failed & frozen, failed & ~frozen]), pd.Index(names))


def _typed_series(values: Any) -> pd.Series:
    """Keep the type of a column, which pandas would otherwise infer anew for each chunk."""
    return pd.Series(values, dtype=object if values.dtype.kind == "U" else values.dtype, copy=False)


def _unused(name: str, taken: Mapping[str, Any]) -> str:
    """Prefix an input column's name until it differs from those that are `taken`."""
    return _unused(f"input_{name}", taken) if name in taken else name


def _listed(marks: Booleans, names: pd.Index) -> Array:
    """Join the names that are marked in each row with vertical bars. Each distinct row is formatted once."""
    packed = np.ascontiguousarray(np.packbits(marks, axis=1))
    _, first, which = np.unique(packed.view(f"S{packed.shape[1]}").ravel(), return_index=True, return_inverse=True)
    words = np.array(list(map(str, names)), dtype=object)
    return np.array(["|".join(words[own]) for own in marks[first]], dtype=object)[which]
