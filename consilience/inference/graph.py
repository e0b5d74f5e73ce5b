"""The compiled graph: labelled evidence in, labelled answers out."""

from collections.abc import Hashable, Iterable
from copy import deepcopy
from typing import Any, Literal, Self, get_args

import numpy as np
import xarray as xr

from consilience.core.arguments import read_weights
from consilience.core.chunks import for_chunks
from consilience.core.exponents import Exponents
from consilience.core.states import StateCoder
from consilience.core.wording import require_choice, require_known, show
from consilience.inference import exchange
from consilience.inference.elimination import eliminate
from consilience.inference.labels import Labels
from consilience.inference.learning import LearningRule, Options, learn, starting_point
from consilience.inference.network import Network
from consilience.inference.observations import Unknown, observe, ports_of, read_evidence
from consilience.inference.plan import Plan
from consilience.inference.program import Program
from consilience.inference.query import Query
from consilience.inference.schedule import Output, Port
from consilience.inference.tempering import Normalisation, normalised, require_normalisation

IMPOSSIBLE = (
    "The evidence has probability zero in {rows}. Those rows get the distribution that holds without evidence, "
    "and a log_likelihood of -inf."
)
_KEPT_PROGRAMS = 32
# A query needs about 8 bytes for each clique state, so this allows some 2 GB.
MAX_STATES = 2**28
# Each thread holds tables of its own, so a network with more clique states than this runs on one.
_THREADED_STATES = 2**23


def compile(network: Any, *, max_states: int = MAX_STATES) -> "Graph":
    """Compile a pgmpy `DiscreteBayesianNetwork` for exact inference on batches.

    The graph keeps a copy, so later changes to `network` do not reach it. A network whose cliques have more than
    `max_states` states in all is refused.
    """
    graph = Graph(exchange.from_pgmpy(network), deepcopy(network), max_states)
    graph._labels.prepare(range(len(graph.network.names)))
    return graph


class Graph:
    """A Bayesian network compiled to a factor graph without cycles. Make one with `compile`.

    Attributes
    ----------
    log_likelihoods_ : array
        After `fit`: the log-likelihood of its data at the start, and after each epoch.
    converged_ : bool
        After `fit`: whether the tables settled within the epochs allowed.
    """

    def __init__(
        self, network: Network, declared: Any, max_states: int = MAX_STATES, latents: Iterable[Hashable] = ()
    ) -> None:
        """`declared` is the pgmpy network. A graph that was loaded has none, and knows its `latents` by itself."""
        # A network that is too wide is refused now, and not at its first query.
        self._elimination = eliminate(network, range(len(network.names)), max_states)
        self.network, self.max_states = network, max_states
        self.latents = set(latents if declared is None else declared.latents)
        self._declared, self._labels = declared, Labels(network)
        self._coders = {name: StateCoder(states) for name, states in zip(network.names, network.states, strict=True)}
        self._programs: dict[tuple[tuple[Port, ...], tuple[Output, ...]], Program] = {}
        self._queries: dict[Hashable, Query] = {}

    def __repr__(self) -> str:
        network, nodes = self.network, range(len(self.network.names))
        ports, outputs = tuple(map(Port, nodes)), tuple(Output("posterior", node) for node in nodes)
        entries, cliques = sum(t.size for t in network.tables), list(map(network.size, self._elimination.cliques))
        cost = Plan(network, ports, outputs, self._elimination.order).cost
        return (
            f"<Graph: {len(nodes)} nodes, {sum(map(len, network.parents))} edges, "
            f"{'with' if network.has_loops else 'no'} loops, {entries:,} table entries; "
            f"{len(cliques)} cliques of {sum(cliques):,} states, at most {max(cliques, default=0):,} in one; "
            f"all marginals cost about {cost:,} operations a row>"
        )

    def draw(self, ax: Any = None) -> Any:
        """Draw the source, SISO and diverter blocks on Matplotlib axes, and return those."""
        from consilience.inference.drawing import draw

        return draw(self.network, ax)

    def fit(
        self,
        data: Any,
        rule: LearningRule = "ml",
        *,
        inner_cycles: int = 1,
        max_epochs: int = 100,
        tolerance: float = 1e-8,
        pseudo_count: float = 0.0,
        delta: float = 1e-6,
        smoothing: float = 0.0,
        unknown: Unknown = "error",
        start: Literal["current", "uniform", "random"] = "current",
        sample_weight: Any = None,
        random_state: int | None = 0,
    ) -> Self:
        """Learn the tables from `data`, which has any form of `infer`'s evidence. A node that it lacks is latent.

        Parameters
        ----------
        rule : {"ml", "kl", "vit", "var"}
            The local rule of each block. "ml" with one inner cycle is EM, and the only choice for a graph with loops.
        inner_cycles : int
            How often "ml" or "kl" is applied in each epoch, with the messages held still. With more than one, the
            likelihood may fall if there are latent nodes.
        max_epochs, tolerance
            Learning stops when no entry of a table changes by more than `tolerance`.
        pseudo_count : float
            Added to every count. With 0, a pair of states that the data lacks becomes impossible.
        delta : float
            The small constant of "vit" and "var".
        start : {"current", "uniform", "random"}
            Under "ml" and "kl", a zero in a starting table stays zero. If the states of a latent node start alike,
            its children's tables are shaken a little, or they would stay alike for ever.
        """
        options = Options(rule, inner_cycles, max_epochs, tolerance, delta)
        require_choice(unknown, get_args(Unknown), "unknown")
        options.check(self.network, pseudo_count)
        batch = read_evidence(data, self.network)
        ports = ports_of(batch, self.network, smoothing)
        weights = read_weights(sample_weight, batch)
        observed = observe(batch, slice(0, batch.rows), self.network, self._coders, unknown)
        batch.ledger.warn()
        seen = {port.node for port, codes in zip(ports, observed.codes, strict=True) if (codes >= 0).any()}
        if not seen:
            raise ValueError("The data holds no observation. Give at least one row with a value.")
        network = starting_point(self.network, start, seen, np.random.default_rng(random_state))
        pseudo_counts = [pseudo_count] * len(network.names)
        learned = learn(network, ports, observed, weights, pseudo_counts, options, self._elimination.order)
        if learned.impossible.any():
            raise ValueError(
                f"Row {batch.ledger.row(int(learned.impossible.argmax()))} has probability zero under the starting "
                "tables, so nothing can be learned from it. Use start='uniform', or smoothing=1e-5."
            )
        self.network, self._declared, self._programs, self._queries = learned.network, None, {}, {}
        self.log_likelihoods_, self.converged_ = learned.log_likelihoods, learned.converged
        return self

    def to_pgmpy(self) -> Any:
        """Return a copy of the network as it was declared or, after `fit`, as it was learned."""
        return exchange.to_pgmpy(self.network, self.latents) if self._declared is None else deepcopy(self._declared)

    def infer(
        self,
        evidence: Any,
        targets: Hashable | Iterable[Hashable] | None = None,
        nu: Any = None,
        *,
        normalise: Normalisation | None = None,
        smoothing: float = 0.0,
        unknown: Unknown = "error",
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
        unknown : {"error", "missing"}
            What a value is that is none of its node's states. If missing, a warning counts the rows.

        Returns
        -------
        Dataset
            For each target, a variable over `sample` and `<target>_state`; and `log_likelihood`, which is never
            tempered. A row whose evidence is impossible gets -inf there, the prior marginals, and a warning.
        """
        return self._answer("posterior", evidence, targets, nu, normalise, smoothing, unknown)

    def forward(
        self,
        evidence: Any,
        targets: Hashable | Iterable[Hashable] | None = None,
        nu: Any = None,
        *,
        normalise: Normalisation | None = None,
        smoothing: float = 0.0,
        unknown: Unknown = "error",
    ) -> xr.Dataset:
        """Like `infer`, but each target ignores its own evidence: this is what the other nodes predict for it."""
        return self._answer("forward", evidence, targets, nu, normalise, smoothing, unknown)

    def program(self, ports: tuple[Port, ...], outputs: tuple[Output, ...]) -> Program:
        """Return the schedule for one kind of query, on plain arrays. Recent ones are kept."""
        program = self._programs.get((ports, outputs))
        if program is None:
            program = Program(self.network, ports, outputs, self._elimination.order)
            self._programs = _with_newest(self._programs, (ports, outputs), program)
        return program

    def _query(self, ports: tuple[Port, ...], marginals: tuple[Output, ...], tempered: frozenset[int]) -> Query:
        query = self._queries.get((ports, marginals, tempered))
        if query is None:
            query = Query(self.network, self._elimination, ports, marginals, tempered)
            self._queries = _with_newest(self._queries, (ports, marginals, tempered), query)
        return query

    def _answer(
        self,
        kind: Literal["posterior", "forward"],
        evidence: Any,
        targets: Any,
        nu: Any,
        normalise: Normalisation | None,
        smoothing: float,
        unknown: Unknown,
    ) -> xr.Dataset:
        network = self.network
        require_normalisation(normalise)
        require_choice(unknown, get_args(Unknown), "unknown")
        nodes = self._targets(targets)
        batch = read_evidence(evidence, network)
        ports = ports_of(batch, network, smoothing)
        exponents = Exponents(nu, [network.names[leaf] for leaf in sorted(network.leaves)], batch, "leaf")
        on_leaf = np.array([port.node in network.leaves for port in ports], dtype=bool)[:, None]
        tempered = network.leaves if normalise else frozenset(network.numbers[name] for name in exponents.given)
        query = self._query(ports, tuple(Output(kind, node) for node in nodes), tempered)
        untempered = self._query(ports, (), frozenset()) if exponents.given else None
        out = np.empty((batch.rows, query.width))

        def work(rows: slice) -> None:
            observed = observe(batch, rows, network, self._coders, unknown)
            nu = exponents.over(np.ones((len(ports), 1)), list(batch.columns), rows)
            if normalise:
                nu = normalised(nu, (observed.codes >= 0) & on_leaf, normalise)
            batch.ledger.note(None, IMPOSSIBLE, query.run(observed, nu, out[rows], batch.rows), rows.start)
            if untempered:
                log_likelihood = np.empty((rows.stop - rows.start, 1))
                untempered.run(observed, None, log_likelihood, batch.rows)
                out[rows, -1:] = log_likelihood

        row_values = query.width + sum(network.sizes[port.node] if port.soft else 1 for port in ports)
        for_chunks(work, batch.rows, row_values, threaded=self._elimination.states <= _THREADED_STATES)
        batch.ledger.warn()
        values = [out[:, columns] for columns in query.columns[:-1]]
        return self._labels.dataset(nodes, values, ("sample",), batch.coordinate(), {"log_likelihood": out[:, -1]})

    def _targets(self, targets: Any) -> list[int]:
        names = self.network.names
        if targets is None:
            targets = names
        elif isinstance(targets, str) or not isinstance(targets, Iterable):
            targets = [targets]
        elif isinstance(targets, tuple | frozenset) and targets in self.network.numbers:
            # A collection may itself be the name of a node.
            targets = [targets]
        targets = list(dict.fromkeys(targets))
        require_known(targets, names, noun="node", where="targets")
        taken = {"sample", "log_likelihood", *(f"{name}_state" for name in targets)}
        if clashing := [name for name in targets if name in taken]:
            raise ValueError(
                f"Node {show(clashing[0])} has a name that the result needs. Rename it, or leave it out of targets."
            )
        return [self.network.numbers[name] for name in targets]


def _with_newest(kept: dict[Any, Any], key: Hashable, value: Any) -> dict[Any, Any]:
    """Return a new dictionary, so that another thread may go on reading the old one."""
    return dict([*list(kept.items())[1 - _KEPT_PROGRAMS :], (key, value)])


def distributions(network: Network, nodes: list[int], values: list[Any], *leading: str) -> xr.Dataset:
    """Label one array for each node, whose last axis runs over the node's states."""
    return Labels(network).dataset(nodes, values, leading, xr.Coordinates(), {})
