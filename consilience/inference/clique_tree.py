"""Arrange a network as a junction tree, on which two sweeps of messages give exact marginals.

The blocks are named as in factor graphs in reduced normal form (Palmieri 2016). A diverter is an equality constraint
that joins copies of the same nodes, a SISO (single input, single output) block applies a conditional probability table,
and a source block holds a prior.

Eliminating a node makes a clique of it and its neighbours. All blocks that share the same nodes with a clique are
joined to it through one diverter. If the network is itself a tree, the result is exactly its reduced normal form.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import inf

from consilience.inference.elimination import eliminate
from consilience.inference.network import Network, Scope


@dataclass(eq=False)
class Terminal:
    """The open edge at which a node's evidence enters and its forward message leaves.

    A leaf's terminal includes the leaf's table, so its scope is the leaf's parents.
    """

    scope: Scope
    node: int


@dataclass(eq=False)
class Diverter:
    """An equality constraint on the nodes in `scope`. Each edge sends the product of the messages on the others."""

    scope: Scope
    children: list["Clique | Terminal"] = field(default_factory=list)


@dataclass(eq=False)
class Clique:
    """The product of some nodes' tables, between one diverter above it and any number below."""

    scope: Scope
    tables: list[int] = field(default_factory=list)
    children: list[Diverter] = field(default_factory=list)


def build_tree(network: Network, nodes: Iterable[int], max_states: float = inf, order: Sequence[int] = ()) -> Diverter:
    """Return the root of a junction tree over `nodes` and their ancestors. The other nodes sum out to 1.

    The root has an empty scope, and joins the network's connected components. A total of more than `max_states` clique
    states raises an error. `order` is an elimination order to try first.
    """
    kept = sorted(network.ancestry(nodes))
    ends = [Terminal(network.parents[node] if node in network.leaves else (node,), node) for node in kept]
    cliques = {scope[-1]: Clique(scope) for scope in eliminate(network, kept, max_states, order).cliques}
    turn = {node: position for position, node in enumerate(cliques)}
    diverters = {frozenset[int](): Diverter(())}

    def home(scope: Scope) -> Clique:
        """The clique of the first node to be eliminated holds the whole scope."""
        return cliques[min(scope, key=turn.__getitem__)]

    def diverter(scope: Scope) -> Diverter:
        if frozenset(scope) not in diverters:
            diverters[frozenset(scope)] = Diverter(scope)
            home(scope).children.append(diverters[frozenset(scope)])
        return diverters[frozenset(scope)]

    for node, clique in cliques.items():
        home(network.family(node)).tables.append(node)
        diverter(clique.scope[:-1]).children.append(clique)
    for end in ends:
        diverter(end.scope).children.append(end)
    for clique in cliques.values():
        if len(clique.children) > 1:
            _nest(network, clique)
    return diverter(())


def _nest(network: Network, clique: Clique) -> None:
    """Move each diverter below the smallest sibling that contains its nodes, to avoid a sum over the whole clique."""
    siblings = sorted(clique.children, key=lambda diverter: -len(diverter.scope))
    for position, diverter in enumerate(siblings):
        holders = [other for other in siblings[:position] if set(diverter.scope) < set(other.scope)]
        holder = min(holders, key=lambda other: network.size(other.scope), default=None)
        if holder is not None and len(holder.scope) < len(clique.scope):
            clique.children.remove(diverter)
            holder.children.append(Clique(holder.scope, children=[diverter]))


def blocks_of(root: Diverter) -> list[Diverter | Clique | Terminal]:
    """List the blocks of a tree breadth first, so that each comes after its parent."""
    blocks: list[Diverter | Clique | Terminal] = [root]
    for block in blocks:
        blocks.extend(() if isinstance(block, Terminal) else block.children)
    return blocks
