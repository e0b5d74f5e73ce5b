"""Learn the tables of a network by local rules, each of which uses only the messages that reach one table.

In each row, a block with the table T sees the forward message f at its input and the backward message b at its output.
A rule adds up U over the rows, and the rows of U, normalised, become T (Palmieri 2016; Di Gennaro et al. 2021):

    ml   U[l, m] = T[l, m] * sum f[l] b[m] / (f @ T @ b)
    kl   U[l, m] = T[l, m] * sum f[l] b[m] / (f @ T)[m]
    vit  U[l, m] = sum (onehot(argmax f)[l] + delta) * (onehot(argmax b)[m] + delta)
    var  U[l, m] = delta + sum f[l] b[m]

The product f[l] b[m] is the block's cavity distribution: the product of all factors but its own table. With loops the
cavity does not factorise in that way. "ml" needs only the cavity, so it still applies, and is then EM.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

import numpy as np

from consilience.core.chunks import for_chunks
from consilience.core.numerics import Booleans, Floats
from consilience.core.wording import require_choice, require_count, show
from consilience.inference.network import Network
from consilience.inference.plan import Observations
from consilience.inference.program import Program
from consilience.inference.schedule import Output, Port

LearningRule = Literal["ml", "kl", "vit", "var"]
# If a latent node's states differ by less than _ALIKE in every table, log-normal noise of scale _NOISE parts them.
_ALIKE, _NOISE = 1e-12, 0.3


@dataclass(frozen=True)
class Options:
    """The settings of `Graph.fit`."""

    rule: LearningRule
    inner_cycles: int
    max_epochs: int
    tolerance: float
    delta: float
    pseudo_count: float

    def check(self, network: Network) -> None:
        require_choice(self.rule, get_args(LearningRule), "rule")
        require_count(self.inner_cycles, "inner_cycles")
        require_count(self.max_epochs, "max_epochs")
        for name in ("tolerance", "delta", "pseudo_count"):
            if not 0 <= (value := getattr(self, name)) < np.inf:
                raise ValueError(f"{name} is {show(value)}. Give a finite number, at least 0.")
        if network.has_loops and (self.rule != "ml" or self.inner_cycles > 1):
            raise ValueError("This network has loops, so it can learn by EM only. Use rule='ml' and inner_cycles=1.")


class Learned(NamedTuple):
    """The result of `learn`. If any row is `impossible` under the initial tables, nothing was learned."""

    network: Network
    log_likelihoods: Floats
    converged: bool
    impossible: Booleans


def starting_point(network: Network, start: str, observed: set[int], rng: np.random.Generator) -> Network:
    """Return the network with its initial tables. A node that is not among the `observed` is latent."""
    require_choice(start, ("current", "uniform", "random"), "start")
    tables = list(network.tables)
    if start != "current":
        tables = [np.ones(t.shape) if start == "uniform" else rng.exponential(size=t.shape) for t in tables]
    for latent in sorted(set(range(len(tables))) - observed):
        children = {node: own.index(latent) for node, own in enumerate(network.parents) if latent in own}
        alike = all(np.ptp(tables[node], axis=axis).max() < _ALIKE for node, axis in children.items())
        if alike and network.sizes[latent] > 1:
            for node in children:
                tables[node] = tables[node] * rng.lognormal(0, _NOISE, tables[node].shape)
    return replace(network, tables=tuple(table / table.sum(axis=-1, keepdims=True) for table in tables))


def learn(
    network: Network,
    ports: tuple[Port, ...],
    observed: Observations,
    weights: Floats,
    options: Options,
    order: Sequence[int],
) -> Learned:
    """Update the tables until they converge, or until the epochs run out."""
    nodes = range(len(network.names))
    outputs = (*(Output("cavity", node) for node in nodes), Output("log_normaliser"))
    informed = _informed(network, ports, observed, leaves_only=options.rule == "ml")
    log_likelihoods, history, converged = np.empty(len(weights)), [], False
    for epoch in range(options.max_epochs + 1):
        program, tables = Program(network, ports, outputs, order), list(network.tables)
        for _ in range(options.inner_cycles if options.rule in ("ml", "kl") else 1):
            sums = _sum_over_rows(program, observed, weights, informed, tables, options, log_likelihoods)
            tables = [_normalised(u + options.pseudo_count, old) for u, old in zip(sums, tables, strict=True)]
        impossible = (log_likelihoods == -np.inf) & (weights > 0) & (epoch == 0)
        history.append(weights[weights > 0] @ log_likelihoods[weights > 0])
        if converged or epoch == options.max_epochs or impossible.any():
            break
        change = max(np.abs(new - old).max() for new, old in zip(tables, network.tables, strict=True))
        converged = change <= options.tolerance
        network = replace(network, tables=tuple(tables))
    return Learned(network, np.array(history), bool(converged), impossible)


def _informed(network: Network, ports: tuple[Port, ...], observed: Observations, *, leaves_only: bool) -> Booleans:
    """Mark the (nodes, rows) with evidence at or below the node. Any other block sees a flat b, and skips the row.

    With `leaves_only`, every node that has children is marked in every row.
    """
    informed = np.zeros((len(network.names), observed.codes.shape[1]), dtype=bool)
    informed[[port.node for port in ports]] = observed.codes >= 0
    for node in reversed(range(len(informed))):
        informed[list(network.parents[node])] |= True if leaves_only else informed[node]
    return informed


def _sum_over_rows(
    program: Program,
    observed: Observations,
    weights: Floats,
    informed: Booleans,
    tables: list[Floats],
    options: Options,
    log_likelihoods: Floats,
) -> list[Floats]:
    """Return U for each block, from the messages of `program` and the current `tables`."""
    sums = [np.full(table.shape, options.delta if options.rule == "var" else 0, dtype=float) for table in tables]

    def work(rows: slice) -> None:
        out = np.empty((rows.stop - rows.start, program.width))
        program.run(observed.take(rows), None, out)
        log_likelihoods[rows] = out[:, -1]
        for node, table in enumerate(tables):
            cavity, own = out[:, program.columns[node]], weights[rows] * informed[node, rows]
            sums[node] += _update(cavity, own, table.reshape(-1, table.shape[-1]), options).reshape(table.shape)

    # A single thread adds the chunks in a fixed order, so that the result is reproducible.
    for_chunks(work, len(weights), program.row_cost, threaded=False)
    return sums


def _update(cavity: Floats, weights: Floats, table: Floats, options: Options) -> Floats:
    if options.rule == "ml":
        return table * (_ratio(weights, cavity @ table.ravel()) @ cavity).reshape(table.shape)
    pairs = cavity.reshape(len(cavity), *table.shape)
    forward, backward = pairs.sum(axis=2), pairs.sum(axis=1)
    if options.rule == "kl":
        return table * ((forward.T * weights) @ _ratio(backward, forward @ table))
    if options.rule == "vit":
        # Rounding keeps an exact tie from being decided by the last bit.
        forward, backward = (
            np.eye(m.shape[1])[m.round(12).argmax(axis=1)] + options.delta for m in (forward, backward)
        )
    return (forward.T * weights) @ backward


def _ratio(above: Floats, below: Floats) -> Floats:
    return np.divide(above, below, out=np.zeros(below.shape), where=below > 0)


def _normalised(sums: Floats, old: Floats) -> Floats:
    """Normalise the rows of `sums`. A row with no counts keeps its old value."""
    totals = sums.sum(axis=-1, keepdims=True)
    return np.divide(sums, totals, out=old.copy(), where=totals > 0)
