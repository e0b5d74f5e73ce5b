"""Filter records as they arrive."""

from collections.abc import Hashable, Mapping
from datetime import date, timedelta

import numpy as np
import xarray as xr

from consilience.core.aliases import RowValues, SourceData, Times
from consilience.core.labelled import labels_variable
from consilience.core.numerics import Floats
from consilience.core.records import RECORDS, Record
from consilience.core.wording import show
from consilience.models.data.inputs import as_one_row, plain_record
from consilience.models.engines.bayes import BayesEngine
from consilience.models.engines.recognition import allowing_for_unknown
from consilience.models.model import FittedModel
from consilience.models.time.chain import CONDITIONS
from consilience.models.time.engine import (
    PACE_WAITS,
    TimeEngine,
    chain_of,
    lasting_fault,
    remarks_on_pace,
    require_clock,
    run_chain,
)
from consilience.models.time.monitor import Monitor, StreamState
from consilience.models.time.recordings import read_recordings, read_time

TimeStamp = float | date | timedelta | np.datetime64 | np.timedelta64


class Stream:
    """An online hidden Markov filter, which takes records as they arrive. Make one with `BayesFusion.stream`.

    Its answers are those of `infer(..., look_ahead=False)`. It keeps a few small arrays for each recording, however
    many records it has seen. `save` stores it with its model, and `load` returns a stream that continues from the same
    state. A record that raises an error leaves the state unchanged.

    Parameters
    ----------
    model : FittedModel
        The `model_` of a fusion that was fitted with `sequences` or `times`.
    states : mapping, optional
        The filter's state in each recording, by id. By default no recording has begun.

    Examples
    --------
    >>> import consilience as cs
    >>> y = ["off"] * 8 + ["on"] * 8
    >>> fusion = cs.BayesFusion().fit({"switch": y}, y, sequences="monday")
    >>> stream = fusion.stream()
    >>> stream.update({"switch": "on"})["decision"].item()
    'on'

    A record with no reading is answered from the earlier ones:

    >>> stream.update({"switch": None})["decision"].item()
    'on'
    """

    def __init__(self, model: FittedModel, states: Mapping[Hashable, StreamState] | None = None) -> None:
        self.model = model
        self.states = dict(states or {})
        self._chain = chain_of(model)
        self._engine = BayesEngine(model)
        self._monitor = Monitor(model, self._chain)
        self._first_waits: list[float] = []
        self._templates: dict[int, xr.Dataset] = {}

    def update(self, record: SourceData, *, time: TimeStamp | None = None, sequence: Hashable = None) -> xr.Dataset:
        """Filter one record.

        Parameters
        ----------
        record : mapping, Series or array
            A value or a vector under each source's name, or one row of a table. A source may be None, or left out.
        time : number, date or duration, optional
            The record's time stamp. By default it follows the last record by the median interval of `fit`.
        sequence : hashable, optional
            The id of the record's recording, for a stream that follows several.

        Returns
        -------
        Dataset
            `probability` (label), the scalar `decision`, `fault` (source) and `health` (source, condition).
        """
        batch = plain_record(record, self.model.sources) or self.model.read(as_one_row(record), "the stream")
        if batch.rows != 1:
            raise ValueError(f"update takes one record, but was given {batch.rows}. Call infer for several.")
        seconds = np.nan
        if time is not None:
            seconds, dated = read_time(time)
            require_clock(self._chain, dated=dated)
        steps = np.array([self._steps_to(sequence, seconds)])
        with batch:
            observed = self._monitor.observe(batch)
            if len(self._first_waits) < PACE_WAITS and 0 < steps[0] < np.inf:
                self._first_waits.append(steps[0])
                batch.ledger.remarks += remarks_on_pace(np.array(self._first_waits))
            state = self.states[sequence] = self._state(sequence)
            trace = run_chain(self._engine, self._monitor, batch, observed, steps, [(slice(0, 1), state)])
            state.time = seconds
            probability = allowing_for_unknown(np.asarray(trace.weighted.probability), self.model, batch)[0]
        return self._labelled(probability, lasting_fault(trace)[0], trace.health[0])

    def infer(
        self, X: SourceData, *, sequences: "RowValues | Hashable" = None, times: "Times | None" = None
    ) -> xr.Dataset:
        """Filter many records at once.

        Parameters
        ----------
        X : SourceData
            The readings, in time order within each recording.
        sequences : array-like of shape (rows,), or one id, optional
            Each row's recording. By default the rows continue the one that `update` uses by default.
        times : array-like of shape (rows,) or DataFrame, optional
            The time stamps, as in `BayesFusion.infer`. By default the rows are one median interval apart.

        Returns
        -------
        Dataset
            That of `BayesFusion.infer` over time, with the dimensions `sample`, `label` and `source`. Its `episodes`
            cover only these rows.
        """
        batch = self.model.read(X, "the stream")
        recordings = read_recordings(sequences, times, batch)
        if times is not None:
            require_clock(self._chain, dated=recordings.dated)
        seconds = np.full(batch.rows, np.nan) if recordings.times is None else recordings.times
        names = recordings.names.tolist()
        steps = recordings.steps(self._chain.interval)
        steps[recordings.starts] = list(map(self._steps_to, names, seconds[recordings.starts]))
        spans = zip(names, recordings.starts, recordings.stops, strict=True)
        stretches = [(slice(start, stop), self._state(name)) for name, start, stop in spans]
        with batch:
            batch.ledger.remarks += remarks_on_pace(steps)
            result = TimeEngine(self._engine, self._monitor, recordings, steps, stretches).infer(batch)
            for name, (rows, state) in zip(names, stretches, strict=True):
                state.time = float(seconds[rows.stop - 1])
                self.states[name] = state
        return result

    def end(self, sequence: Hashable = None) -> None:
        """Forget a recording, so that the next record with its id starts a new one.

        Parameters
        ----------
        sequence : hashable, optional
            The id of the recording. The default is the one that `update` uses by default.
        """
        self.states.pop(sequence, None)

    def _labelled(self, probability: Floats, fault: Floats, health: Floats) -> xr.Dataset:
        """Copy and fill a cached Dataset. That is far faster than building one, which aligns its coordinates."""
        model, best = self.model, int(probability.argmax())
        if best not in self._templates:
            decision = model.classes[best, ...].copy()
            decision.flags.writeable = False
            variables = {
                "probability": ("label", probability),
                "decision": labels_variable((), decision),
                "fault": ("source", fault),
                "health": (("source", "condition"), health),
            }
            coordinates = {"source": list(model.sources), "label": model.classes, "condition": list(CONDITIONS)}
            self._templates[best] = xr.Dataset(variables, coordinates)
        result = self._templates[best].copy()
        for name, values in (("probability", probability), ("fault", fault), ("health", health)):
            result.variables[name].data = values
        return result

    def _state(self, sequence: Hashable) -> StreamState:
        return self.states.get(sequence) or StreamState.blank(self._chain)

    def _steps_to(self, sequence: Hashable, seconds: float) -> float:
        """Return the time since a recording's last record, in usual intervals."""
        if sequence not in self.states:
            return np.inf
        wait = seconds - self.states[sequence].time
        if wait < 0:
            where = "" if sequence is None else f" in {show(sequence)}"
            raise ValueError(f"A record{where} is earlier than the one before it. Give the records in time order.")
        return wait / self._chain.interval if wait >= 0 and self._chain.interval else 1.0


RECORDS["Stream"] = Record(
    Stream,
    lambda stream: {"model": stream.model, "memories": stream.states},
    lambda parts: Stream(parts["model"], parts["memories"]),
    {"model": "", "states": ""},
)
