"""A fitted fusion's network, compiled, and the way from raw readings to its evidence."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from consilience.core.batch import Batch
from consilience.core.exponents import Exponents
from consilience.core.numerics import MISSING, Array, Floats
from consilience.inference import exchange
from consilience.inference.graph import Graph
from consilience.inference.network import Network
from consilience.inference.program import Observations, Program
from consilience.inference.schedule import Output, Port
from consilience.inference.tempering import Normalisation, normalised
from consilience.models.sources.base import Source

CLASS_NODE = "label"


class CompiledFusion:
    """The class node with one leaf for each source. Port i of every program belongs to source i."""

    def __init__(
        self, classes: Array, prior: Floats, sources: Mapping[str, Source], tables: list[Floats], nu: Floats
    ) -> None:
        labels = tuple(classes.tolist())
        states = [labels if source.states_ is None else tuple(source.states_) for source in sources.values()]
        star = Network((CLASS_NODE, *sources), (labels, *states), ((), *[(0,)] * len(sources)), (prior, *tables))
        declared = exchange.to_pgmpy(star)
        self.graph = Graph(exchange.from_pgmpy(declared), declared)
        numbers = self.graph.network.numbers
        self.sources, self.root = sources, numbers[CLASS_NODE]
        self.ports = tuple(Port(numbers[name], s.states_ is None, s.smoothing) for name, s in sources.items())
        self._nu = nu[:, None].copy()
        self._posterior = self.graph.program(self.ports, (Output("posterior", self.root),))

    def posterior(self, prior: Floats | None = None) -> Program:
        """The class posterior, under another `prior` if one is given."""
        return self._posterior if prior is None else self._program([Output("posterior", self.root)], prior)

    def likelihood(self, prior: Floats | None = None) -> Program:
        return self._program([Output("log_normaliser")], prior)

    def messages(self) -> Program:
        """The logarithm of each source's message about the class, side by side."""
        return self._program([Output("backward", port.node) for port in self.ports], None)

    def forwards(self, prior: Floats | None = None) -> Program:
        """What the other sources predict for each source."""
        return self._program([Output("forward", port.node) for port in self.ports], prior)

    def _program(self, outputs: list[Output], prior: Floats | None) -> Program:
        if prior is None:
            return self.graph.program(self.ports, tuple(outputs))
        network = self.graph.network
        tables = tuple(prior if node == self.root else table for node, table in enumerate(network.tables))
        return Program(replace(network, tables=tables), self.ports, tuple(outputs))

    def observe(
        self, batch: Batch, rows: slice, exponents: Exponents | None = None, normalise: Normalisation | None = None
    ) -> tuple[Observations, Floats]:
        """Return the evidence and the exponents of one chunk."""
        observed = self._posterior.blank(rows.stop - rows.start)
        for port, (name, source) in enumerate(self.sources.items()):
            if name in batch.columns:
                reports: Any = source.report(batch.readings(name, rows))
                if source.states_ is None:
                    observed.likelihoods[:, self._posterior.spans[port]] = reports
                    reports = MISSING * np.isnan(reports[:, 0])
                observed.codes[port] = reports
        nu = self._nu if exponents is None else exponents.over(self._nu, list(self.sources), rows)
        return observed, nu if normalise is None else normalised(nu, observed.codes >= 0, normalise)
