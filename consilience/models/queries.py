"""The questions that a compiled fusion answers about a batch."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from consilience.core.batch import Batch
from consilience.core.chunks import for_chunks
from consilience.core.exponents import Exponents
from consilience.core.numerics import Booleans, Floats, log_of
from consilience.core.states import state_array
from consilience.inference.graph import IMPOSSIBLE
from consilience.inference.program import Observations, Program
from consilience.inference.tempering import Normalisation, require_normalisation
from consilience.models.compiled import CompiledFusion
from consilience.models.joined import explain_joined
from consilience.models.result import Result, labels_variable


class Evidence(NamedTuple):
    """What a fusion feeds to its network, in the form that `Graph.infer` takes."""

    evidence: dict[Hashable, Any]
    nu: dict[Hashable, Any]


class Query:
    """One batch, with any exponents given for it. `BayesFusion` documents each answer."""

    def __init__(
        self, compiled: CompiledFusion, batch: Batch, nu: Any = None, normalise: Normalisation | None = None
    ) -> None:
        require_normalisation(normalise)
        self._compiled, self._batch, self._normalise = compiled, batch, normalise
        self._exponents = None if nu is None else Exponents(nu, list(compiled.sources), batch, "source")

    def probabilities(self, present: Booleans | None = None) -> Floats:
        """Return the class posterior, and fill in the (sources, rows) array `present` if one is given."""

        def note_presence(rows: slice, observed: Observations, nu: Floats) -> None:
            if present is not None:
                present[:, rows] = observed.codes >= 0

        program = self._compiled.posterior()
        return self._run(program, np.empty((self._batch.rows, program.width)), note_presence)

    def infer(self, prior: Floats | None = None) -> xr.Dataset:
        compiled, trust = self._compiled, self._compiled.trust
        posterior, messages, likelihood = compiled.posterior(prior), compiled.messages(), compiled.likelihood(prior)
        forwards = compiled.forwards(prior) if compiled.joined else None
        known = trust.fault_rate, trust.allowance, trust.mix
        log_prior = log_of(compiled.prior if prior is None else prior)
        result = Result(self._batch, list(compiled.sources), compiled.classes)
        log_likelihood = np.empty((self._batch.rows, 1))

        def explain(rows: slice, observed: Observations, nu: Floats) -> None:
            likelihood.run(observed, None, log_likelihood[rows])
            sent = np.empty((rows.stop - rows.start, messages.width))
            messages.run(observed, None, sent)
            sent, present = sent.reshape(len(sent), -1, len(log_prior)), observed.codes.T >= 0
            if forwards is None:
                return result.explain(rows, sent, present, nu.T, *known, log_prior)
            joined = explain_joined(compiled, posterior, forwards, observed, nu, sent, result.probability[rows])
            result.explain(rows, joined.messages, present, joined.nu, *known, joined.log_prior)
            result.fault[rows, compiled.joined] = joined.fault

        extra_width = len(compiled.ports) * len(log_prior) + (forwards.width if forwards else 0)
        self._run(posterior, result.probability, explain, extra_width)
        return result.dataset().assign(log_likelihood=("sample", log_likelihood[:, 0]))

    def impute(self) -> xr.Dataset:
        compiled, forwards = self._compiled, self._compiled.forwards()
        out = self._run(forwards, np.empty((self._batch.rows, forwards.width)))
        parts = [out[:, columns] for columns in forwards.columns]
        values = {}
        for (name, source), part in zip(compiled.sources.items(), parts, strict=True):
            typical = compiled.classes if source.states_ is None else state_array(source.typical_readings())
            values[f"{name}_value"] = labels_variable("sample", typical[part.argmax(axis=1)])
        return compiled.labelled(parts, "sample").assign(values).assign_coords(self._batch.coordinate())

    def evidence(self) -> Evidence:
        compiled, batch = self._compiled, self._batch
        observed, nu = compiled.observe(batch, slice(0, batch.rows), self._exponents, self._normalise)
        batch.ledger.warn()
        given = Evidence({}, {})
        for position, port in enumerate(compiled.ports):
            name, states = compiled.graph.network.names[port.node], compiled.graph.network.states[port.node]
            if port.soft or port.smoothing or port.discount:
                vectors = compiled.vectors(observed, position)
                given.evidence[name] = pd.DataFrame(vectors, batch.index, pd.Index(state_array(states)))
            else:
                named = np.array([*states, None], dtype=object)[observed.codes[position]]
                given.evidence[name] = pd.Series(named, batch.index, object)
            given.nu[name] = pd.Series(np.broadcast_to(nu[position], batch.rows), batch.index)
        return given

    def _run(
        self,
        program: Program,
        out: Floats,
        then: Callable[[slice, Observations, Floats], None] | None = None,
        extra_width: int = 0,
    ) -> Floats:
        """Fill `out` a chunk at a time, and `then` do more with each chunk's evidence and exponents."""
        compiled, batch = self._compiled, self._batch

        def work(rows: slice) -> None:
            observed, nu = compiled.observe(batch, rows, self._exponents, self._normalise)
            batch.ledger.note(None, IMPOSSIBLE, program.run(observed, nu, out[rows]), rows.start)
            if then:
                then(rows, observed, nu)

        threaded = batch.rows > 1 and all(compiled.sources[str(name)].threadsafe for name in batch.columns)
        for_chunks(work, batch.rows, program.row_cost + extra_width, threaded=threaded)
        batch.ledger.warn()
        return out
