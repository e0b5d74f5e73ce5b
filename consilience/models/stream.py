"""Filter records as they arrive."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from consilience.core.batch import Batch, Column
from consilience.core.numerics import Floats
from consilience.core.readings import Ledger
from consilience.core.wording import show
from consilience.models.data.recordings import read_recordings, read_time
from consilience.models.engines.bayes import BayesEngine
from consilience.models.engines.monitor import Monitor, StreamState
from consilience.models.engines.over_time import TimeEngine, chain_of, follow, lasting_fault, require_clock
from consilience.models.engines.recognition import allowing_for_unknown
from consilience.models.engines.result import labels_variable
from consilience.models.model import FittedModel
from consilience.models.sequences.chain import CONDITIONS

_PLAIN = (float, int, str, np.number, np.bool_)


class Stream:
    """The filter of a fusion, from `BayesFusion.stream`. Its answers are those of `infer(..., look_ahead=False)`.

    It keeps a few small arrays for each recording, however many records it has seen. `save` stores it together with its
    model, and `load` gives a stream that goes on where this one stood. A record that is refused changes nothing.
    """

    def __init__(self, model: FittedModel, states: Mapping[Hashable, StreamState] | None = None) -> None:
        self.model, self.states, self._chain = model, dict(states or {}), chain_of(model)
        self._engine, self._monitor = BayesEngine(model), Monitor(model, self._chain)
        coordinates = {"source": list(model.sources), "label": model.classes, "condition": list(CONDITIONS)}
        self._frame = xr.Dataset(coords=coordinates)

    def update(self, record: Any, *, time: Any = None, sequence: Hashable = None) -> xr.Dataset:
        """Take in one record, and return its `probability`, `decision`, `fault` and `health`.

        Parameters
        ----------
        record : mapping, Series or array
            A value or a vector under each source's name, or a row of a table. A source may be None, or left out.
        time : number or date, optional
            Without it, the record is taken to come after the usual wait.
        sequence : optional
            The id of the record's recording, for a stream that follows several.
        """
        batch, seconds = _one_row(record, self.model), np.nan
        if time is not None:
            seconds, dated = read_time(time)
            require_clock(self._chain, dated=dated)
        steps, heard = np.array([self._steps_to(sequence, seconds)]), self._monitor.hear(batch)
        batch.ledger.warn()
        state = self._state(sequence)
        followed = follow(self._engine, self._monitor, batch, heard, steps, [(slice(0, 1), state)])
        self.states[sequence], state.time = state, seconds
        batch.ledger.warn()
        probability = allowing_for_unknown(np.asarray(followed.judged.probability), self.model, batch)[0]
        return self._labelled(probability, lasting_fault(followed)[0], followed.health[0])

    def infer(self, X: Any, *, sequences: Any = None, times: Any = None) -> xr.Dataset:
        """Take in many records at once, and answer as `BayesFusion.infer` does. Episodes stop at these rows."""
        batch = self.model.read(X, "the stream")
        recordings = read_recordings(sequences, times, batch)
        if times is not None:
            require_clock(self._chain, dated=recordings.dated)
        seconds = np.full(batch.rows, np.nan) if recordings.times is None else recordings.times
        names, steps = recordings.names.tolist(), recordings.steps(self._chain.interval)
        steps[recordings.starts] = list(map(self._steps_to, names, seconds[recordings.starts]))
        spans = zip(names, recordings.starts, recordings.stops, strict=True)
        stretches = [(slice(start, stop), self._state(name)) for name, start, stop in spans]
        result = TimeEngine(self._engine, self._monitor, recordings, steps, stretches).infer(batch)
        for name, (rows, state) in zip(names, stretches, strict=True):
            self.states[name], state.time = state, float(seconds[rows.stop - 1])
        return result

    def end(self, sequence: Hashable = None) -> None:
        """Forget a recording, so that its next record starts a new one."""
        self.states.pop(sequence, None)

    def _labelled(self, probability: Floats, fault: Floats, health: Floats) -> xr.Dataset:
        variables: dict[Hashable, xr.Variable] = {
            "probability": xr.Variable(("label",), probability, fastpath=True),
            "decision": labels_variable((), self.model.classes[probability.argmax(), ...].copy()),
            "fault": xr.Variable(("source",), fault, fastpath=True),
            "health": xr.Variable(("source", "condition"), health, fastpath=True),
        }
        # xarray's public constructors copy and align the coordinates, which takes longer than the filter does.
        return self._frame._replace({**variables, **self._frame.variables})

    def _state(self, sequence: Hashable) -> StreamState:
        return self.states.get(sequence) or StreamState.blank(self._chain)

    def _steps_to(self, sequence: Hashable, seconds: float) -> float:
        """Return the wait since a recording's last record, in usual intervals."""
        if sequence not in self.states:
            return np.inf
        wait = seconds - self.states[sequence].time
        if wait < 0:
            where = "" if sequence is None else f" in {show(sequence)}"
            raise ValueError(f"A record{where} is earlier than the one before it. Give the records in time order.")
        return wait / self._chain.interval if wait >= 0 and self._chain.interval else 1.0


def _one_row(record: Any, model: FittedModel) -> Batch:
    """Read a record. Plain values under the sources' names take a short cut, which spares making a table."""
    if isinstance(record, dict) and record.keys() <= model.sources.keys():
        given = {name: value for name, value in record.items() if value is not None}
        if all(
            isinstance(value, _PLAIN) or (type(value) is np.ndarray and value.ndim == 1) for value in given.values()
        ):
            columns = {
                name: Column(np.array([value], object if isinstance(value, str) else None))
                for name, value in given.items()
            }
            return Batch(columns, 1, Ledger("Source", None))
    if isinstance(record, list | tuple | np.ndarray) and np.ndim(record) == 1:
        return model.read([list(record)], "the stream")
    if not isinstance(record, Mapping | pd.Series | pd.DataFrame):
        raise TypeError(f"A record is a mapping from source to reading, or a row of a table, not {show(record)}.")
    batch = model.read(record if isinstance(record, pd.DataFrame) else [dict(record.items())], "the stream")
    if batch.rows != 1:
        raise ValueError(f"update takes one record, but was given {batch.rows}. Call infer for several.")
    return batch
