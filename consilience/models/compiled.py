"""A fitted fusion's network, compiled, and the way from raw readings to its evidence."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import xarray as xr

from consilience.core.batch import Batch
from consilience.core.exponents import Exponents
from consilience.core.kernels import kernel
from consilience.core.numerics import MISSING, Array, Booleans, Floats, Integers
from consilience.inference import exchange
from consilience.inference.graph import Graph, distributions
from consilience.inference.network import Network
from consilience.inference.program import Observations, Program
from consilience.inference.schedule import Output, Port, smoothed
from consilience.inference.tempering import Normalisation, normalised
from consilience.models.sources.base import Source
from consilience.models.trust.model import Trust, are_alone

CLASS_NODE = "label"


def declare(
    classes: Array, prior: Floats, sources: Mapping[str, Source], tables: list[Floats], inner: Network | None = None
) -> Graph:
    """Declare the class with one leaf for each source in pgmpy, and compile that.

    `inner` holds the class and the nodes that extra edges join. A source among them has its leaf below its node.
    """
    labels = tuple(classes.tolist())
    inner = inner or Network((CLASS_NODE,), (labels,), ((),), (prior,))
    network = Network(
        (*inner.names, *(f"{name}_report" if name in inner.names else name for name in sources)),
        (*inner.states, *(labels if source.states_ is None else tuple(source.states_) for source in sources.values())),
        (*inner.parents, *((inner.numbers.get(name, 0),) for name in sources)),
        (prior, *inner.tables[1:], *tables),
    )
    declared = exchange.to_pgmpy(network, set(inner.names[1:]).difference(sources))
    return Graph(exchange.from_pgmpy(declared), declared)


class CompiledFusion:
    """The graph from `declare`, with its sources. Port i of every program belongs to source i."""

    def __init__(
        self, graph: Graph, classes: Array, prior: Floats, sources: Mapping[str, Source], trust: Trust
    ) -> None:
        self.graph, network = graph, graph.network
        self.joined = [at for at, name in enumerate(sources) if network.numbers[name] not in network.leaves]
        leaves = [f"{name}_report" if at in self.joined else name for at, name in enumerate(sources)]
        numbers = network.numbers
        self.sources, self.trust, self.root = sources, trust, numbers[CLASS_NODE]
        self.classes, self.prior = classes, prior
        self.ports = tuple(
            Port(numbers[name], soft=True) if s.states_ is None else Port(numbers[name], False, s.smoothing, discount)
            for name, s, discount in zip(leaves, sources.values(), trust.allowance, strict=True)
        )
        self._posterior = self.graph.program(self.ports, (Output("posterior", self.root),))
        self._plain_codes = np.array([len(network.states[port.node]) * (port.discount > 0) for port in self.ports])
        self._calibrated = [i for i, port in enumerate(self.ports) if port.soft and trust.changes_scores(i)]
        self._adapts = bool(self._calibrated or trust.allowance.any() or (trust.nu_all != trust.nu_alone).any())
        self._fixed_nu = trust.nu_alone[:, None].copy()

    def posterior(self, prior: Floats | None = None) -> Program:
        """The class posterior, under another `prior` if one is given."""
        return self._posterior if prior is None else self._program([Output("posterior", self.root)], prior)

    def likelihood(self, prior: Floats | None = None) -> Program:
        return self._program([Output("log_normaliser")], prior)

    def messages(self) -> Program:
        """The logarithm of the message of each source that is a child of the class alone, side by side."""
        plain = [port for position, port in enumerate(self.ports) if position not in self.joined]
        return self._program([Output("backward", port.node) for port in plain], None)

    def labelled(self, parts: list[Floats], *leading: str) -> xr.Dataset:
        """Label one distribution over the states of each source."""
        nodes, names = [port.node for port in self.ports], list(self.graph.network.names)
        for node, name in zip(nodes, self.sources, strict=True):
            names[node] = name
        return distributions(replace(self.graph.network, names=tuple(names)), nodes, parts, *leading)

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
        observed, spans = self._posterior.blank(rows.stop - rows.start), self._posterior.spans
        for port, (name, source) in enumerate(self.sources.items()):
            if name in batch.columns:
                reports = source.report(batch.readings(name, rows))
                if source.states_ is None:
                    observed.likelihoods[:, spans[port]] = reports
                    reports = MISSING * np.isnan(reports[:, 0])
                observed.codes[port] = reports
            elif source.states_ is None:
                observed.likelihoods[:, spans[port]] = np.nan
        names, nu = list(self.sources), self._fixed_nu
        nu = nu if exponents is None else exponents.over(nu, names, rows)
        if self._adapts:
            # A silenced source is no company for the others.
            heard = observed.codes >= 0 if nu.all() else (observed.codes >= 0) & (nu > 0)
            alone = are_alone(heard)
            nu = self.trust.exponents(heard, alone)
            nu = nu if exponents is None or not exponents.given else exponents.over(nu, names, rows)
            _undiscount(observed.codes, alone, self._plain_codes)
            for port in self._calibrated:
                self.trust.calibrate(port, observed.likelihoods, spans[port].start, alone)
        return observed, nu if normalise is None else normalised(nu, observed.codes >= 0, normalise)

    def vectors(self, observed: Observations, position: int) -> Floats:
        """Write out the evidence of one source as a likelihood for each of its states, or NaN."""
        port, codes = self.ports[position], observed.codes[position]
        if port.soft:
            vectors = observed.likelihoods[:, self._posterior.spans[position]]
        else:
            table = self.graph.network.tables[port.node]
            state, count = codes % table.shape[1], table.shape[1]
            vectors = smoothed((state[:, None] == np.arange(count)).astype(float), port.smoothing)
            discount = np.where(codes < count, port.discount, 0)[:, None]
            vectors = (1 - discount) * vectors + discount * (vectors @ table.mean(axis=0))[:, None]
        return np.where(codes[:, None] >= 0, vectors, np.nan)


@kernel
def _undiscount(codes: Integers, alone: Booleans, offsets: Integers) -> None:
    """Point the code of a source that is alone at its plain message; see `Port`."""
    for row in range(len(alone)):
        if alone[row]:
            for port in range(len(codes)):
                codes[port, row] += offsets[port] * (codes[port, row] >= 0)
