"""`compile` and `Graph`: the labelled interface to exact inference and learning."""

from collections.abc import Hashable, Iterable, Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, get_args

import numpy as np
import xarray as xr

from consilience.core.aliases import ExponentsLike, RowValues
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
from consilience.inference.query import Query
from consilience.inference.schedule import Output, Port
from consilience.inference.tempering import Normalisation, normalised, require_normalisation

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from pgmpy.models import DiscreteBayesianNetwork

Evidence: TypeAlias = "Mapping[Any, Any] | pd.DataFrame"

IMPOSSIBLE = (
    "The evidence has probability zero in {rows}. Those rows get the distribution that holds without evidence, "
    "and a log_likelihood of -inf."
)
_CACHED_QUERIES = 32
# A query needs about 8 bytes for each clique state, so this allows some 2 GB.
MAX_STATES = 2**28
# Each thread holds its own tables, so a network with more clique states than this runs on one thread.
_THREADED_STATES = 2**23


def compile(network: "DiscreteBayesianNetwork", *, max_states: int = MAX_STATES) -> "Graph":
    """Compile a Bayesian network to a junction tree, for exact inference on batches of rows.

    Parameters
    ----------
    network : pgmpy.models.DiscreteBayesianNetwork
        A network with a `TabularCPD` for every node. It is copied, so later changes to it do not affect the graph.
    max_states : int, default 2**28
        The largest total number of clique states. A query needs about 8 bytes for each. A network that needs more is
        refused.

    Returns
    -------
    Graph

    Examples
    --------
    >>> from pgmpy.factors.discrete import TabularCPD
    >>> from pgmpy.models import DiscreteBayesianNetwork
    >>> network = DiscreteBayesianNetwork([("rain", "wet")])
    >>> network.add_cpds(
    ...     TabularCPD("rain", 2, [[0.8], [0.2]]), TabularCPD("wet", 2, [[0.75, 0], [0.25, 1]], ["rain"], [2])
    ... )
    >>> compile(network).infer({"wet": [1, 0, None]})["rain"].sel(rain_state=1).values.round(2)
    array([0.5, 0. , 0.2])
    """
    graph = Graph(exchange.from_pgmpy(network), deepcopy(network), max_states)
    graph._labels.prepare(range(len(graph.network.names)))
    return graph


class Graph:
    """A Bayesian network compiled to a factor graph without cycles. Make one with `compile`.

    Attributes
    ----------
    log_likelihoods_ : ndarray, shape (epochs + 1,)
        After `fit`: the log-likelihood of the data at the start, and after each epoch.
    converged_ : bool
        After `fit`: whether the tables converged within `max_epochs`.
    """

    def __init__(
        self, network: Network, declared: Any, max_states: int = MAX_STATES, latents: Iterable[Hashable] = ()
    ) -> None:
        # Eliminating here refuses a network that is too large at once, and not at its first query.
        self._elimination = eliminate(network, range(len(network.names)), max_states)
        self.network, self.max_states = network, max_states
        # `declared` is the user's pgmpy network. A graph that was loaded from a file has none, and is given `latents`.
        self.latents = set(latents if declared is None else declared.latents)
        self._declared, self._labels = declared, Labels(network)
        self._coders = {name: StateCoder(states) for name, states in zip(network.names, network.states, strict=True)}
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
            f"all marginals cost about {cost:,} operations per row>"
        )

    def draw(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the factor graph: its source blocks (priors), SISO blocks (tables) and diverters (equality nodes).

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
        """
        from consilience.inference.drawing import draw

        return draw(self.network, ax)

    def fit(
        self,
        data: Evidence,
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
        sample_weight: "RowValues | None" = None,
        random_state: int | None = 0,
    ) -> Self:
        """Learn the conditional probability tables from data, in place.

        Parameters
        ----------
        data : mapping or DataFrame
            In any form that `infer` takes as evidence. A node that is absent from it is latent.
        rule : {"ml", "kl", "vit", "var"}, default "ml"
            The local update rule (Palmieri 2016). "ml" with one inner cycle is EM, and is the only choice for a network
            with loops.
        inner_cycles : int, default 1
            How many times "ml" or "kl" is applied in each epoch, with the messages fixed. With more than one, the
            likelihood may fall if there are latent nodes.
        max_epochs : int, default 100
            The largest number of passes over the data.
        tolerance : float, default 1e-8
            Learning stops when no table entry changes by more than this.
        pseudo_count : float, default 0
            Added to every count. With 0, a combination of states that the data lacks gets probability 0.
        delta : float, default 1e-6
            The smoothing constant of "vit" and "var".
        smoothing : float, default 0
            As in `infer`.
        unknown : {"error", "missing"}, default "error"
            As in `infer`.
        start : {"current", "uniform", "random"}, default "current"
            The initial tables. Under "ml" and "kl" an initial zero stays zero. If a latent node's states start out
            indistinguishable, noise is added to its children's tables to break the symmetry.
        sample_weight : array, shape (rows,), optional
            The weight of each row. By default, 1.
        random_state : int or None, default 0
            The seed of the random start and of that noise.

        Returns
        -------
        Graph
            This graph.
        """
        options = Options(rule, inner_cycles, max_epochs, tolerance, delta, pseudo_count)
        require_choice(unknown, get_args(Unknown), "unknown")
        options.check(self.network)
        batch = read_evidence(data, self.network)
        ports = ports_of(batch, self.network, smoothing)
        weights = read_weights(sample_weight, batch)
        observed = observe(batch, slice(0, batch.rows), self.network, self._coders, unknown)
        batch.ledger.warn()
        seen = {port.node for port, codes in zip(ports, observed.codes, strict=True) if (codes >= 0).any()}
        if not seen:
            raise ValueError("The data holds no observation. Give at least one row with a value.")
        network = starting_point(self.network, start, seen, np.random.default_rng(random_state))
        learned = learn(network, ports, observed, weights, options, self._elimination.order)
        if learned.impossible.any():
            raise ValueError(
                f"Row {batch.ledger.row(int(learned.impossible.argmax()))} has probability zero under the starting "
                "tables, so nothing can be learned from it. Use start='uniform', or smoothing=1e-5."
            )
        self.network, self._declared, self._queries = learned.network, None, {}
        self.log_likelihoods_, self.converged_ = learned.log_likelihoods, learned.converged
        return self

    def to_pgmpy(self) -> "DiscreteBayesianNetwork":
        """Return a copy of the network, with the declared tables or, after `fit`, the learned ones.

        Returns
        -------
        pgmpy.models.DiscreteBayesianNetwork
        """
        return exchange.to_pgmpy(self.network, self.latents) if self._declared is None else deepcopy(self._declared)

    def infer(
        self,
        evidence: Evidence,
        targets: Hashable | Iterable[Hashable] | None = None,
        nu: "ExponentsLike | None" = None,
        *,
        normalise: Normalisation | None = None,
        smoothing: float = 0.0,
        unknown: Unknown = "error",
    ) -> xr.Dataset:
        """Compute the posterior of each target in each row, and the log-likelihood of the row's evidence.

        Parameters
        ----------
        evidence : mapping or DataFrame
            For each observed node: its states, of shape (rows,); one state for all rows; or likelihoods, of shape
            (rows, states). None, NaN or a row of NaN is missing.
        targets : node or list of nodes, optional
            By default, all nodes.
        nu : float or mapping, optional
            Tempering exponents of the leaves, each a number or of shape (rows,). The default is 1. A leaf with the
            table T and the evidence e sends `(T @ e) ** nu` to its parents, so 0 removes its influence. Its own
            posterior is its forward message times e.
        normalise : {"rest", "all"}, optional
            Rescale the exponents of the N leaves observed in a row to sum to N, by changing only those that are 1
            ("rest") or all of them. By default they stay as given.
        smoothing : float, default 0
            The probability that an observed state is really one of the others.
        unknown : {"error", "missing"}, default "error"
            How to treat a value that is not one of its node's states. With "missing", a warning counts the rows.

        Returns
        -------
        xarray.Dataset
            A variable over (sample, `<target>_state`) for each target, and the untempered `log_likelihood` over
            `sample`. A row with impossible evidence gets the prior marginals, -inf, and a warning.
        """
        return self._answer("posterior", evidence, targets, nu, normalise, smoothing, unknown)

    def forward(
        self,
        evidence: Evidence,
        targets: Hashable | Iterable[Hashable] | None = None,
        nu: "ExponentsLike | None" = None,
        *,
        normalise: Normalisation | None = None,
        smoothing: float = 0.0,
        unknown: Unknown = "error",
    ) -> xr.Dataset:
        """Predict each target from the evidence on the other nodes, ignoring its own.

        Parameters
        ----------
        evidence, targets, nu, normalise, smoothing, unknown
            As in `infer`, with the same defaults.

        Returns
        -------
        xarray.Dataset
            With the same variables as the result of `infer`.
        """
        return self._answer("forward", evidence, targets, nu, normalise, smoothing, unknown)

    def _query(self, ports: tuple[Port, ...], marginals: tuple[Output, ...], tempered: frozenset[int]) -> Query:
        key = ports, marginals, tempered
        query = self._queries.get(key)
        if query is None:
            query = Query(self.network, self._elimination, *key)
            # The cache is replaced and not changed, because another thread may be reading it.
            self._queries = dict([*list(self._queries.items())[1 - _CACHED_QUERIES :], (key, query)])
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


def distributions(network: Network, nodes: list[int], values: list[Any], *leading: str) -> xr.Dataset:
    """Label one array for each node, whose last axis runs over the node's states."""
    return Labels(network).dataset(nodes, values, leading, xr.Coordinates(), {})
