"""The Bayesian engine, which combines messages by running the compiled graph. `BayesFusion` documents each answer."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from consilience.core.arrays import safe_log
from consilience.core.batch import Batch
from consilience.core.chunks import for_chunks
from consilience.core.exponents import Exponents
from consilience.core.labelled import labels_variable
from consilience.core.numerics import Booleans, Floats, log_of
from consilience.core.states import state_array
from consilience.inference.graph import IMPOSSIBLE, distributions
from consilience.inference.program import Observations, Program
from consilience.inference.schedule import Output
from consilience.inference.tempering import require_normalisation
from consilience.models.engines.base import Engine
from consilience.models.engines.compiled import CompiledModel
from consilience.models.engines.overrides import Overrides, WeightedReports
from consilience.models.engines.result import Result
from consilience.models.model import FittedModel
from consilience.models.trust.explanation import with_terms


class Evidence(NamedTuple):
    """The inputs that a fusion gives its network, in the form that `Graph.infer` takes.

    Attributes
    ----------
    evidence : dict
        For each leaf, a Series of states of shape (rows,), or a DataFrame of likelihoods of shape (rows, states).
    nu : dict
        For each leaf, a Series of tempering exponents of shape (rows,).
    """

    evidence: dict[Hashable, Any]
    nu: dict[Hashable, Any]


_AS_FITTED = Overrides()


class BayesEngine(Engine):
    """Answers queries in chunks, with the compiled programs of one model."""

    def __init__(self, model: FittedModel) -> None:
        self.model = model
        self._compiled = CompiledModel(model)

    def probabilities(self, batch: Batch, present: Booleans | None = None) -> Floats:
        def note_presence(rows: slice, observed: Observations, nu: Floats) -> None:
            if present is not None:
                present[:, rows] = observed.codes[: len(present)] >= 0

        out = np.empty((batch.rows, len(self.model.classes)))
        return self._run(self._compiled.posterior, batch, _AS_FITTED, out, note_presence)

    def fuse_weighted(self, batch: Batch, weighted: WeightedReports, prior: Floats | None = None) -> Floats:
        """Return the probabilities from existing reports, whose exponents are scaled row by row."""
        program = self._compiled.posterior if prior is None else self._compiled.program([Output("posterior", 0)], prior)
        return self._run(program, batch, Overrides(weighted=weighted), np.empty((batch.rows, len(self.model.classes))))

    def infer(self, batch: Batch, overrides: Overrides = _AS_FITTED, prior: Floats | None = None) -> xr.Dataset:
        model, compiled = self.model, self._compiled
        posterior, likelihood = (compiled.program([Output(kind, 0)], prior) for kind in ("posterior", "log_normaliser"))
        log_prior = log_of(model.prior if prior is None else prior)
        result = Result(batch, model)
        log_likelihood = np.empty((batch.rows, 1))
        joint = np.zeros(batch.rows)
        answer = overrides.weighted and overrides.weighted.probability

        def explain(rows: slice, observed: Observations, nu: Floats) -> None:
            likelihood.run(observed, None, log_likelihood[rows])
            sent, faults = compiled.sent_with_dependent(observed, nu, log_prior)
            best, second = result.explain(rows, sent, answer=answer)
            for source, fault in faults.items():
                result.fault[rows, source] = fault
            if model.numeric:
                result.fault[rows] = with_terms(result.fault[rows], model.terms, model.numbers(batch, rows), sent)
            for port in range(len(model.sources), len(compiled.ports)):
                logs = safe_log(observed.likelihoods[:, posterior.spans[port]])
                joint[rows] += nu[port] * (logs[np.arange(len(best)), best] - logs[np.arange(len(best)), second])

        width = 2 * posterior.soft_width + (posterior.cost if model.dependent else 0)
        self._run(posterior, batch, overrides, result.probability, explain, width)
        added = {"joint": ("sample", joint), "log_likelihood": ("sample", log_likelihood[:, 0])}
        return result.dataset(added, self._exponents(batch, overrides))

    def impute(self, batch: Batch, overrides: Overrides) -> xr.Dataset:
        """Return the distribution that the other sources predict for each source."""
        forwards, exponents = self._compiled.forwards(), self._exponents(batch, overrides)
        parts = [np.empty((batch.rows, states)) for states in self.model.network.shape(self.model.leaves)]

        def work(rows: slice) -> None:
            # The program's output is several times as wide as the part that is kept, so it is allocated by chunk.
            out = np.empty((rows.stop - rows.start, forwards.width))
            impossible = forwards.run(*self._compiled.observe(batch, rows, overrides, exponents), out)
            batch.ledger.note(None, IMPOSSIBLE, impossible, rows.start)
            for part, predicted in zip(parts, self._compiled.predicted(forwards, out), strict=True):
                part[rows] = predicted

        # `row_cost` overstates the memory in use here, and short chunks would repeat each source's fixed costs too
        # often.
        for_chunks(work, batch.rows, forwards.row_cost // 4, threaded=self.model.is_threadsafe(batch))
        values = {}
        for (name, source), leaf, part in zip(self.model.sources.items(), self.model.leaves, parts, strict=True):
            typical = state_array(source.typical_readings() if source.states_ else self.model.network.states[leaf])
            values[f"{name}_value"] = labels_variable("sample", typical[part.argmax(axis=1)])
        return self._labelled(parts, "sample").assign(values).assign_coords(batch.coordinate())

    def marginals(self, batch: Batch) -> dict[int, Floats]:
        levels = self.model.hierarchy.levels if self.model.hierarchy else ()
        if not (nodes := [node for node in self.model.hidden if self.model.network.names[node] not in levels]):
            return {}
        program = self._compiled.program([Output("posterior", node) for node in nodes])
        out = self._run(program, batch, _AS_FITTED, np.empty((batch.rows, program.width)))
        return {node: out[:, columns] for node, columns in zip(nodes, program.columns, strict=True)}

    def context(self, certain: Floats) -> xr.Dataset:
        """Return each source's distribution over its states, given the one-hot class `certain`."""
        forwards = self._compiled.forwards(certain)
        out = np.empty((1, forwards.width))
        forwards.run(forwards.blank(1), None, out)
        return self._labelled([part[0] for part in self._compiled.predicted(forwards, out)])

    def evidence(self, batch: Batch, overrides: Overrides) -> Evidence:
        """Return the evidence and the exponent of every leaf, labelled with the batch's index."""
        model = self.model
        observed, nu = self._compiled.observe(batch, slice(0, batch.rows), overrides, self._exponents(batch, overrides))
        given = Evidence({}, {})
        for position, port in enumerate(self._compiled.ports):
            name, states = model.network.names[port.node], model.network.states[port.node]
            if port.soft or port.smoothing or model.trust.allowance[position]:
                vectors = self._compiled.vectors(observed, position)
                given.evidence[name] = pd.DataFrame(vectors, batch.index, pd.Index(state_array(states)))
            else:
                named = np.array([*states, None], dtype=object)[observed.codes[position]]
                given.evidence[name] = pd.Series(named, batch.index, object)
            given.nu[name] = pd.Series(np.broadcast_to(nu[position], batch.rows), batch.index)
        return given

    def _labelled(self, parts: list[Floats], *leading: str) -> xr.Dataset:
        """Label one distribution over the states of each source."""
        names = list(self.model.network.names)
        for leaf, name in zip(self.model.leaves, self.model.sources, strict=True):
            names[leaf] = name
        return distributions(replace(self.model.network, names=tuple(names)), list(self.model.leaves), parts, *leading)

    def _exponents(self, batch: Batch, overrides: Overrides) -> Exponents | None:
        require_normalisation(overrides.normalise)
        return None if overrides.nu is None else Exponents(overrides.nu, list(self.model.sources), batch, "source")

    def _run(
        self,
        program: Program,
        batch: Batch,
        overrides: Overrides,
        out: Floats,
        then: Callable[[slice, Observations, Floats], None] | None = None,
        extra_width: int = 0,
    ) -> Floats:
        """Fill `out` one chunk at a time, and call `then` with each chunk's evidence and exponents."""
        exponents = self._exponents(batch, overrides)

        def work(rows: slice) -> None:
            observed, nu = self._compiled.observe(batch, rows, overrides, exponents)
            impossible = program.run(observed, nu, out[rows])
            # If the answer was given, its impossible rows were noted when it was computed.
            if overrides.weighted is None or overrides.weighted.probability is None:
                batch.ledger.note(None, IMPOSSIBLE, impossible, rows.start)
            if then:
                then(rows, observed, nu)

        threaded = batch.rows > 1 and (overrides.weighted is not None or self.model.is_threadsafe(batch))
        for_chunks(work, batch.rows, program.row_cost + extra_width + self._compiled.terms_width, threaded=threaded)
        return out
