"""Convert networks to and from pgmpy, which is imported on first use because it takes seconds to load."""

from collections.abc import Hashable, Iterable
from graphlib import TopologicalSorter
from typing import Any

import numpy as np

from consilience.core.numerics import Floats
from consilience.core.wording import listing, show
from consilience.inference.network import Network

# pgmpy accepts a distribution whose sum misses 1 by this much, as typed tables often do. Those are renormalised.
SUM_TOLERANCE = 0.01


def from_pgmpy(model: Any) -> Network:
    """Check a pgmpy network, and copy its tables."""
    from pgmpy.factors.discrete import TabularCPD
    from pgmpy.models import DiscreteBayesianNetwork, LinearGaussianBayesianNetwork

    if not isinstance(model, DiscreteBayesianNetwork):
        continuous = (
            f" Its nodes {listing(model)} are continuous: discretise them."
            if isinstance(model, LinearGaussianBayesianNetwork)
            else ""
        )
        raise TypeError(
            f"Only a pgmpy DiscreteBayesianNetwork can be compiled, not a {type(model).__name__}.{continuous}"
        )
    if not len(model):
        raise ValueError("The network has no nodes. Add nodes and their tables first.")
    cpds = {cpd.variable: cpd for cpd in model.get_cpds()}
    names = tuple(TopologicalSorter({name: list(model.predecessors(name)) for name in model}).static_order())
    for name in names:
        if not isinstance(cpds.get(name), TabularCPD):
            raise ValueError(
                f"Node {show(name)} has no table. Add a TabularCPD for it with add_cpds, or fit the model."
            )
        if set(cpds[name].variables[1:]) != set(model.predecessors(name)):
            raise ValueError(
                f"Node {show(name)} has the parents [{listing(model.predecessors(name))}], but its table is given "
                f"[{listing(cpds[name].variables[1:])}]. Make the table's evidence match the edges."
            )
    numbers = {name: node for node, name in enumerate(names)}
    states = {name: tuple(cpds[name].state_names[name]) for name in names}
    return Network(
        names,
        tuple(states.values()),
        tuple(tuple(numbers[parent] for parent in cpds[name].variables[1:]) for name in names),
        tuple(_table(cpds[name], states) for name in names),
    )


def _table(cpd: Any, states: dict[Hashable, tuple[Any, ...]]) -> Floats:
    name = show(cpd.variable)
    for parent in cpd.variables[1:]:
        if tuple(cpd.state_names[parent]) != states[parent]:
            raise ValueError(
                f"The table of node {name} gives {show(parent)} the states {listing(cpd.state_names[parent])}, but "
                f"that node has {listing(states[parent])}. Use the same state_names, in the same order, in both."
            )
    table = np.moveaxis(np.asarray(cpd.values).astype(np.float64), 0, -1)
    totals = table.sum(axis=-1, keepdims=True)
    if not ((table >= 0).all() and np.allclose(totals, 1, atol=SUM_TOLERANCE)):
        raise ValueError(f"The table of node {name} is invalid. Each column must be non-negative and sum to 1.")
    return np.ascontiguousarray(table / totals)


def to_pgmpy(network: Network, latents: Iterable[Hashable] = ()) -> Any:
    """Declare a network in pgmpy."""
    from pgmpy.factors.discrete import TabularCPD
    from pgmpy.models import DiscreteBayesianNetwork

    model = DiscreteBayesianNetwork()
    model.add_nodes_from(network.names)
    model.latents = set(latents)
    for node, name in enumerate(network.names):
        parents = [network.names[parent] for parent in network.parents[node]]
        model.add_edges_from([(parent, name) for parent in parents])
        count = len(network.states[node])
        cpd = TabularCPD(
            name,
            count,
            network.tables[node].reshape(-1, count).T,
            evidence=parents or None,
            evidence_card=network.shape(network.parents[node]) or None,
            state_names={network.names[member]: list(network.states[member]) for member in network.family(node)},
        )
        # add_cpds searches all earlier tables for one to replace, which is quadratic in the number of nodes.
        model.cpds.append(cpd)
    return model
