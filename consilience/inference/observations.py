"""Check the evidence that a user gives to a graph, and turn it into plain arrays."""

from collections.abc import Hashable, Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd

from consilience.core.batch import Batch, Column, align, column_of
from consilience.core.numerics import MISSING, UNKNOWN, Floats, Integers
from consilience.core.readings import Ledger, Readings
from consilience.core.states import StateCoder
from consilience.core.wording import listing, require_known, show
from consilience.inference.network import Network
from consilience.inference.plan import Observations, side_by_side
from consilience.inference.schedule import Port

Unknown = Literal["error", "missing"]


def read_evidence(evidence: Any, network: Network) -> Batch:
    """Align the nodes' evidence by row. A scalar applies to every row, and empty evidence makes one row."""
    if not isinstance(evidence, Mapping | pd.DataFrame):
        raise TypeError(f"Evidence is a mapping from node to states, or a DataFrame, not a {type(evidence).__name__}.")
    if isinstance(evidence, pd.DataFrame) and evidence.columns.has_duplicates:
        repeated = evidence.columns[evidence.columns.duplicated()]
        raise ValueError(f"The evidence has more than one column for {listing(repeated)}. Keep one for each node.")
    require_known(evidence, network.names, noun="node", where="The evidence")
    if isinstance(evidence, pd.DataFrame) and len(evidence) == 1:
        # With hundreds of nodes, a Series for each would take longer than the inference.
        cells = zip(evidence.columns.tolist(), evidence.to_numpy(object).T, strict=True)
        return Batch({name: Column(cell) for name, cell in cells}, 1, Ledger("Node", evidence.index))
    evidence_items = list(evidence.items())
    bare = {name: value for name, value in evidence_items if pd.api.types.is_scalar(value)}
    columns = {name: column_of(value, f"Node {show(name)}") for name, value in evidence_items if name not in bare}
    for name, column in columns.items():
        states = network.states[network.numbers[name]]
        # pandas numbers unnamed columns 0, 1, ... Those are read as positions, unless they are the node's states.
        if column.fields == tuple(range(len(states))) and set(states) != set(column.fields):
            column.fields = None
    if columns:
        batch = align(columns, "Node")
    else:
        index = evidence.index if isinstance(evidence, pd.DataFrame) else None
        batch = Batch({}, 1 if index is None else len(index), Ledger("Node", index))
    for name, value in bare.items():
        batch.columns[name] = column_of(np.broadcast_to(np.array(value, dtype=object), batch.rows), f"Node {name}")
    return batch


def ports_of(batch: Batch, network: Network, smoothing: float) -> tuple[Port, ...]:
    if not 0 <= smoothing < 1:
        raise ValueError(f"smoothing is {smoothing!r}, but must be at least 0 and below 1. The usual value is 1e-5.")
    return tuple(Port(network.numbers[name], c.values.ndim == 2, smoothing) for name, c in batch.columns.items())


def observe(
    batch: Batch, rows: slice, network: Network, coders: Mapping[Hashable, StateCoder], unknown: Unknown = "error"
) -> Observations:
    """Read one chunk of the evidence, for a program whose ports are the batch's columns."""
    widths = [network.sizes[network.numbers[name]] * (c.values.ndim == 2) for name, c in batch.columns.items()]
    spans, soft_width = side_by_side(widths)
    count = rows.stop - rows.start
    observed = Observations(np.empty((len(spans), count), np.int32), np.empty((count, soft_width)))
    for port, name in enumerate(batch.columns):
        column, states = batch.columns[name], network.states[network.numbers[name]]
        if column.values.ndim == 2:
            likelihoods = _likelihoods(batch.readings(name, rows), states)
            observed.likelihoods[:, spans[port]] = likelihoods
            observed.codes[port] = np.where(np.isnan(likelihoods[:, 0]), MISSING, 0)
        else:
            # pandas finds the distinct values of its own array types far faster than those of objects.
            native = isinstance(column.values, pd.Series) and column.order is None
            values = column.values.array[rows] if native else column.read(rows)
            observed.codes[port], any_unknown = coders[name].encode(values)
            if any_unknown:
                _handle_unknown(batch.readings(name, rows), observed.codes[port], states, unknown)
    return observed


def _handle_unknown(readings: Readings, codes: Integers, states: tuple[Any, ...], unknown: Unknown) -> None:
    is_unknown = codes == UNKNOWN
    if unknown == "error":
        mend = "Use one of those, or None if it is missing, or pass unknown='missing'."
        readings.reject(is_unknown, f"Its states are {listing(states)}. {mend}")
    problem = "has unknown states ({values}) in {rows}. They are treated as missing."
    readings.note(is_unknown, problem, pd.unique(readings.values[is_unknown]).tolist())
    codes[is_unknown] = MISSING


def _likelihoods(readings: Readings, states: tuple[Any, ...]) -> Floats:
    values = readings.numbers()
    if values.shape[1] != len(states) or (readings.fields is not None and set(readings.fields) != set(states)):
        given = f"{values.shape[1]} columns" if readings.fields is None else f"the columns {listing(readings.fields)}"
        readings.refuse(f"has likelihoods in {given}. Give one column for each of its states: {listing(states)}.")
    readings.reject((values < 0) | np.isinf(values), "A likelihood must be finite and not negative.")
    readings.reject(readings.incomplete(), "Fill in the NaN, or make the whole row NaN if it is missing.")
    return values if readings.fields is None else values[:, [readings.fields.index(state) for state in states]]
