"""The compiled graph: labelled evidence in, labelled answers out."""

from collections.abc import Hashable, Iterable
from copy import deepcopy
from typing import Any, Literal

import numpy as np
import xarray as xr

from consilience.core.chunks import for_chunks
from consilience.core.exponents import Exponents
from consilience.core.states import StateCoder, state_array
from consilience.core.wording import require_known, show
from consilience.inference import exchange
from consilience.inference.clique_tree import build_tree
from consilience.inference.network import Network
from consilience.inference.observations import observe, ports_of, read_evidence
from consilience.inference.program import Program
from consilience.inference.schedule import Output, Port
from consilience.inference.tempering import Normalisation, normalised, require_normalisation

IMPOSSIBLE = (
    "The evidence has probability zero in {rows}. Those rows get the distribution that holds without evidence, "
    "and a log_likelihood of -inf."
)
_KEPT_PROGRAMS = 32


def compile(network: Any) -> "Graph":
    """Compile a pgmpy `DiscreteBayesianNetwork` for exact inference on batches.

    The graph keeps a copy, so later changes to `network` do not reach it.
    """
    return Graph(exchange.from_pgmpy(network), deepcopy(network))


class Graph:
    """A Bayesian network compiled to a factor graph without cycles. Make one with `compile`."""

    def __init__(self, network: Network, declared: Any) -> None:
        # A network that is too wide is refused now, and not at its first query.
        build_tree(network, range(len(network.names)))
        self.network = network
        self._declared = declared
        self._coders = {name: StateCoder(states) for name, states in zip(network.names, network.states, strict=True)}
        self._programs: dict[tuple[tuple[Port, ...], tuple[Output, ...]], Program] = {}

    def __repr__(self) -> str:
        return f"<Graph of {len(self.network.names)} nodes and {sum(map(len, self.network.parents))} edges>"

    def to_pgmpy(self) -> Any:
        """Return a copy of the network as it was declared."""
        return deepcopy(self._declared)

    def infer(
        self,
        evidence: Any,
        targets: Hashable | Iterable[Hashable] | None = None,
        nu: Any = None,
        *,
        normalise: Normalisation | None = None,
        smoothing: float = 0.0,
    ) -> xr.Dataset:
        """Return the posterior of each target in each row, and the log-likelihood of the row's evidence.

        Parameters
        ----------
        evidence : mapping or DataFrame
            For each observed node, its state in each row (None or NaN where missing), or a (sample, state) array of
            likelihoods (a row of NaN where missing).
        targets : node or list of nodes, optional
            By default, all.
        nu : mapping, optional
            For a leaf, an exponent or one exponent a row. A leaf with the table T and the evidence e sends
            `(T @ e) ** nu` to its parents, so 0 silences it. Its own posterior is its forward message times e.
        normalise : {"rest", "all"}, optional
            Make the exponents of the N leaves observed in a row sum to N, by changing those that are 1, or all.
        smoothing : float
            Read an observed state as having this chance to be any of the others.

        Returns
        -------
        Dataset
            For each target, a variable over `sample` and `<target>_state`; and `log_likelihood`, which is never
            tempered. A row whose evidence is impossible gets -inf there, the prior marginals, and a warning.
        """
        return self._answer("posterior", evidence, targets, nu, normalise, smoothing)

    def forward(
        self,
        evidence: Any,
        targets: Hashable | Iterable[Hashable] | None = None,
        nu: Any = None,
        *,
        normalise: Normalisation | None = None,
        smoothing: float = 0.0,
    ) -> xr.Dataset:
        """Like `infer`, but each target ignores its own evidence: this is what the other nodes predict for it."""
        return self._answer("forward", evidence, targets, nu, normalise, smoothing)

    def program(self, ports: tuple[Port, ...], outputs: tuple[Output, ...]) -> Program:
        """Return the schedule for one kind of query, on plain arrays. Recent ones are kept."""
        program = self._programs.get((ports, outputs))
        if program is None:
            program = Program(self.network, ports, outputs)
            self._programs = dict([*list(self._programs.items())[1 - _KEPT_PROGRAMS :], ((ports, outputs), program)])
        return program

    def _answer(
        self,
        kind: Literal["posterior", "forward"],
        evidence: Any,
        targets: Any,
        nu: Any,
        normalise: Normalisation | None,
        smoothing: float,
    ) -> xr.Dataset:
        network = self.network
        require_normalisation(normalise)
        nodes = self._targets(targets)
        batch = read_evidence(evidence, network)
        ports = ports_of(batch, network, smoothing)
        exponents = Exponents(nu, [network.names[leaf] for leaf in sorted(network.leaves)], batch, "leaf")
        on_leaf = np.array([port.node in network.leaves for port in ports], dtype=bool)[:, None]
        program = self.program(ports, (*(Output(kind, node) for node in nodes), Output("log_normaliser")))
        untempered = self.program(ports, (Output("log_normaliser"),)) if exponents.given else None
        out = np.empty((batch.rows, program.width))

        def work(rows: slice) -> None:
            observed = observe(batch, rows, network, self._coders, program)
            nu = exponents.over(np.ones((len(ports), 1)), list(batch.columns), rows)
            if normalise:
                nu = normalised(nu, (observed.codes >= 0) & on_leaf, normalise)
            batch.ledger.note(None, IMPOSSIBLE, program.run(observed, nu, out[rows]), rows.start)
            if untempered:
                log_likelihood = np.empty((rows.stop - rows.start, 1))
                untempered.run(observed, None, log_likelihood)
                out[rows, -1:] = log_likelihood

        for_chunks(work, batch.rows, program.row_cost)
        batch.ledger.warn()
        answers = distributions(network, nodes, [out[:, columns] for columns in program.columns[:-1]], "sample")
        return answers.assign(log_likelihood=("sample", out[:, -1])).assign_coords(batch.coordinate())

    def _targets(self, targets: Any) -> list[int]:
        names = self.network.names
        if targets is None:
            targets = names
        elif isinstance(targets, str) or not isinstance(targets, Iterable) or any(targets is name for name in names):
            targets = [targets]
        targets = list(dict.fromkeys(targets))
        require_known(targets, names, noun="node", where="targets")
        taken = {"sample", "log_likelihood", *(f"{name}_state" for name in targets)}
        for name in taken.intersection(targets):
            raise ValueError(
                f"Node {show(name)} has a name that the result needs. Rename it, or leave it out of targets."
            )
        return [self.network.numbers[name] for name in targets]


def distributions(network: Network, nodes: list[int], values: list[Any], *leading: str) -> xr.Dataset:
    """Label one array for each node, whose last axis runs over the node's states."""
    dimensions = {node: f"{network.names[node]}_state" for node in nodes}
    return xr.Dataset(
        {network.names[node]: ((*leading, dimensions[node]), array) for node, array in zip(nodes, values, strict=True)},
        {dimensions[node]: state_array(network.states[node]) for node in nodes},
    )
