"""Arrange a network as a tree of blocks, on which two sweeps of messages are exact.

Eliminating a node makes a clique of it and its neighbours. Everything that meets a clique on the same nodes first
meets at a diverter. If the network is itself a tree, the result is its reduced normal form: the clique of the root is
a source block, every other clique is a SISO block, and each inner node has one diverter.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import inf

from consilience.inference.elimination import eliminate
from consilience.inference.network import Network, Scope


@dataclass(eq=False)
class Terminal:
    """The open end at which a node's evidence enters and its forward message leaves.

    That of a leaf includes the leaf's SISO block, and so has the leaf's parents as its scope.
    """

    scope: Scope
    node: int


@dataclass(eq=False)
class Diverter:
    """Equal copies of the nodes in `scope`. Each port sends out the product of what enters at the others."""

    scope: Scope
    children: list["Clique | Terminal"] = field(default_factory=list)


@dataclass(eq=False)
class Clique:
    """The product of the tables of some nodes, between a diverter above and those below."""

    scope: Scope
    tables: list[int] = field(default_factory=list)
    children: list[Diverter] = field(default_factory=list)


def build_tree(network: Network, nodes: Iterable[int], max_states: float = inf, order: Sequence[int] = ()) -> Diverter:
    """Return the root of a tree over `nodes` and their ancestors; the other nodes sum to 1 and are left out.

    The root has an empty scope, and joins the disconnected parts of the network. If the cliques together would have
    more than `max_states` states, the search stops with an error. It starts from an `order` of elimination, if given.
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
    """Hang each diverter below the smallest sibling that holds its nodes, which spares it a sum over the clique."""
    siblings = sorted(clique.children, key=lambda diverter: -len(diverter.scope))
    for position, diverter in enumerate(siblings):
        holders = [other for other in siblings[:position] if set(diverter.scope) < set(other.scope)]
        holder = min(holders, key=lambda other: network.size(other.scope), default=None)
        if holder is not None and len(holder.scope) < len(clique.scope):
            clique.children.remove(diverter)
            holder.children.append(Clique(holder.scope, children=[diverter]))


def blocks_of(root: Diverter) -> list[Diverter | Clique | Terminal]:
    """List the blocks of a tree, each after the one above it."""
    blocks: list[Diverter | Clique | Terminal] = [root]
    for block in blocks:
        blocks.extend(() if isinstance(block, Terminal) else block.children)
    return blocks
