"""Learn the tables that a declared network lacks, by expectation maximisation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from consilience.core.chunks import CHUNK_VALUES
from consilience.core.numerics import MISSING, Array, Floats
from consilience.inference.learning import starting_point
from consilience.inference.network import Network
from consilience.inference.program import Program
from consilience.inference.schedule import Output, Port
from consilience.models.constants import USUAL_FAULT_RATE
from consilience.models.sources.tables import likeliest_prior

_MOST_EPOCHS, _TOLERANCE = 200, 1e-4
# EM may stop at a poor local optimum. With latent nodes, several starts run for a few epochs, and the best continues.
_STARTS, _TRIAL_EPOCHS = 3, 15

#: A function from a table's expected counts to its pseudo-counts.
Prior = Callable[[Floats], Any]


@dataclass(frozen=True)
class NodeEvidence:
    """The evidence on each observed node: states with -1 for missing, or likelihoods with NaN. `weights` is by row."""

    by_node: Mapping[int, Array]
    weights: Floats

    def run(self, network: Network, outputs: Sequence[Output]) -> Iterator[tuple[slice, list[Floats]]]:
        """Yield the `outputs`, followed by the log-likelihood, for one chunk of rows at a time."""
        ports = tuple(Port(node, soft=values.ndim == 2) for node, values in self.by_node.items())
        program = Program(network, ports, (*outputs, Output("log_normaliser")))
        size = max(CHUNK_VALUES // program.row_cost, 1)
        for start in range(0, len(self.weights), size):
            rows = slice(start, start + size)
            observed = program.blank(len(self.weights[rows]))
            for port, values in enumerate(self.by_node.values()):
                if values.ndim == 2:
                    observed.likelihoods[:, program.spans[port]] = values[rows]
                observed.codes[port] = values[rows] if values.ndim == 1 else MISSING * np.isnan(values[rows, 0])
            program.run(observed, None, out := np.empty((len(self.weights[rows]), program.width)))
            yield rows, [out[:, columns] for columns in program.columns]

    def posterior(self, network: Network, node: int) -> Floats:
        return np.vstack([answers[0] for _, answers in self.run(network, [Output("posterior", node)])])

    def counts(self, network: Network, nodes: Sequence[int]) -> tuple[list[Floats], float]:
        """Return the expected counts of some nodes' tables, and the log-likelihood, over the possible rows."""
        counts, total = [np.zeros(network.tables[node].size) for node in nodes], 0.0
        for rows, (*cavities, log_likelihood) in self.run(network, [Output("cavity", node) for node in nodes]):
            possible = np.isfinite(log_likelihood[:, 0])
            total += self.weights[rows][possible] @ log_likelihood[possible, 0]
            for seen, node, cavity in zip(counts, nodes, cavities, strict=True):
                table = network.tables[node].ravel()
                counted = possible & self._informs(network, node, rows)
                seen += table * (self.weights[rows] * counted / np.maximum(cavity @ table, 1e-300) @ cavity)
        return [seen.reshape(network.tables[node].shape) for seen, node in zip(counts, nodes, strict=True)], total

    def _informs(self, network: Network, node: int, rows: slice) -> Any:
        """Mark the rows that count for a node. A leaf skips those where it is missing, which would only slow EM."""
        values = self.by_node.get(node)
        if node not in network.leaves or values is None:
            return True
        return values[rows] >= 0 if values.ndim == 1 else ~np.isnan(values[rows, 0])


def learn_tables(network: Network, evidence: NodeEvidence, priors: Mapping[int, Prior], seed: int | None) -> Network:
    """Learn the tables that have `priors`, starting from their own. With a `seed`, latent nodes get several starts."""
    latents = set(range(len(network.names))).difference(evidence.by_node)
    if seed is not None and latents:
        rng = np.random.default_rng(seed)
        starts = [starting_point(network, "current", set(evidence.by_node), rng) for _ in range(_STARTS)]
        starts = [_with_tables(network, {node: start.tables[node] for node in priors}) for start in starts]
        network = max((_run(start, evidence, priors, _TRIAL_EPOCHS) for start in starts), key=lambda found: found[1])[0]
    return _run(network, evidence, priors, _MOST_EPOCHS)[0]


def _run(network: Network, evidence: NodeEvidence, priors: Mapping[int, Prior], epochs: int) -> tuple[Network, float]:
    log_likelihood = 0.0
    for _ in range(epochs if priors else 0):
        counts, log_likelihood = evidence.counts(network, list(priors))
        tables, change = {}, 0.0
        for (node, prior), seen in zip(priors.items(), counts, strict=True):
            seen = seen + prior(seen)
            totals = seen.sum(axis=-1, keepdims=True)
            tables[node] = np.divide(seen, totals, out=np.array(network.tables[node]), where=totals > 0)
            change = max(change, np.abs(tables[node] - network.tables[node]).max())
        network = _with_tables(network, tables)
        if change <= _TOLERANCE:
            break
    return network, log_likelihood


def _with_tables(network: Network, tables: Mapping[int, Floats]) -> Network:
    return replace(network, tables=tuple(tables.get(node, table) for node, table in enumerate(network.tables)))


def towards(pattern: Floats) -> Prior:
    """Return a prior that shrinks a table towards a `pattern`, with the strength that empirical Bayes gives."""
    return lambda counts: likeliest_prior(counts, np.broadcast_to(pattern, counts.shape))


def towards_faults(shares: Floats) -> Prior:
    """Return a prior that shrinks a classifier's table towards the identity, mixed with faults.

    One fault rate is estimated for each state of the classifier's other parents.
    """

    def prior(counts: Floats) -> Floats:
        right = np.eye(len(shares)).reshape(len(shares), *[1] * (counts.ndim - 2), len(shares))
        wrong = (counts * (1 - right)).sum(axis=(0, -1)) + USUAL_FAULT_RATE
        # A report that is at fault is still right by chance.
        rate = np.minimum(
            wrong / ((1 - shares) @ counts.sum(axis=-1).reshape(len(shares), -1) + 1).reshape(wrong.shape), 1
        )
        return likeliest_prior(counts, (1 - rate[..., None]) * right + rate[..., None] * shares)

    return prior
